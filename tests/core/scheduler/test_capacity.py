"""The search for the most users that a server holds within a budget."""

import random

from veribench import api
from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.scheduler.capacity import CapacitySearch
from veribench.core.schema import Cell, Check, Report, Round, Spec
from veribench.core.schema.serving import Tally

import pytest

from openai_mock import running


@pytest.mark.server
def test_the_capacity_is_found_confirmed_and_charted(bench):
    with running(admits=5, ttft_s=0.2) as mock:
        words = ["--server", mock.url, "--max_tokens", 4, "--iterations", 6, "--rounds", 2, "--warmup", 0]
        outcome = bench(*words, "--find-capacity", "--budget", "latency_mean_ms=9000")
    (result,) = outcome.passed()
    probes = {probe["concurrency"]: "broke" in probe for probe in result["capacity"]["probes"]}
    assert probes == {1: False, 2: False, 4: False, 5: False, 6: True, 8: True}
    assert (result["metrics"]["capacity_users"], len(result["rounds"])) == (5, 2)
    assert "holds 5 users within latency_mean_ms=9000" in outcome.out and "With 6, requests failed" in outcome.out
    assert "Latency against throughput" in outcome.run_file.with_suffix(".html").read_text(encoding="utf-8")


class ScriptedRunner:
    """A latency of 10 ms for each user, times the next of that number's `luck`."""

    def __init__(self, luck):
        self.luck, self.tried = luck, []

    def measure(self, cell):
        self.tried.append(users := cell.spec.concurrency)
        milliseconds = 10 * users * (self.luck.get(users) or [1]).pop(0)
        checks = [Check(name="whole_replies", passed=True)]
        return Report(use_case="serving", round=Round(samples_ms=[milliseconds] * 20), checks=checks)

    def result(self, cell, reports, ended):
        return assemble_result(cell, reports)


@pytest.mark.parametrize(
    ("luck", "users", "tried"),
    [
        ({}, 5, [1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5]),
        ({5: [1, 1.2, 1.2, 1.2]}, 4, [1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5, 4, 4, 4]),  # it does not hold when confirmed
        ({5: [1.15, 0.9]}, 5, [1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5, 5]),  # a near miss gets another round
        ({1: [9]}, 5, [1, 1, 1, 1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5]),  # a cold start does not end it
    ],
)
def test_the_search_doubles_then_bisects_and_confirms_its_result(luck, users, tried):
    cell = Cell(id="search", spec=Spec(find_capacity=True, budget={"latency_mean_ms": 55}))
    result = CapacitySearch(cell, bench := ScriptedRunner(luck), lambda _: None).run()
    assert (result.status, result.capacity.users, len(result.rounds), bench.tried) == ("PASS", users, 3, tried)
    assert result.capacity.next_probe.broke == "latency_mean_ms is 60, and the budget is at most 55"


class UnevenRunner(ScriptedRunner):
    """It holds 16 users. At any load, a share of its requests stall and a share fail."""

    def __init__(self, seed, stalls=0.0, fails=0.0):
        self.rng, self.stalls, self.fails = random.Random(seed), stalls, fails

    def measure(self, cell):
        users = cell.spec.concurrency
        count = max(20, 3 * users)
        samples = [2000 if self.rng.random() < self.stalls else 10 * users for _ in range(count)]
        tally = Tally(sent=count, errors={"timeout": sum(self.rng.random() < self.fails for _ in range(count))})
        checks = [Check(name="whole_replies", passed=True)]
        return Report(use_case="serving", round=Round(samples_ms=samples, tally=tally), checks=checks)


@pytest.mark.parametrize(
    ("trouble", "users"), [({"stalls": 0.02}, 16), ({"fails": 0.002}, 16), ({"stalls": 0.15}, 0), ({"fails": 0.05}, 0)]
)
def test_a_few_bad_requests_end_a_search_only_if_they_are_too_many(trouble, users):
    cell = Cell(id="search", spec=Spec(find_capacity=True, budget={"latency_p95_ms": 165}))
    found = [CapacitySearch(cell, UnevenRunner(seed, **trouble), lambda _: None).run().capacity for seed in range(50)]
    assert sum(each.users == users for each in found) >= 45


@pytest.mark.server
def test_a_search_may_end_at_zero_users_or_at_the_upper_limit():
    with running() as mock:
        settings = {"server": mock.url, "find_capacity": True, "script_args": "--max_tokens 4", "rounds": 1}
        (nobody,) = api.run(**settings, budget={"ttft_p50_ms": 1}).results
        (everybody,) = api.run(**settings, budget="ttft_p50_ms=9000", concurrency=3).results
    assert (nobody.status, nobody.fault, nobody.capacity.users) == ("FAIL", "over budget", 0)
    assert (everybody.status, everybody.capacity.users, everybody.capacity.next_probe) == ("PASS", 3, None)
