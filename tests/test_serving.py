"""A load of requests, against a loopback mock in each server's dialect and with each fault."""

import itertools
import json
import random
from pathlib import Path

from veribench import api
from veribench.benchmarks.backends import BACKENDS
from veribench.benchmarks.serving import load_warnings
from veribench.core.analysis.metrics.assemble import assemble
from veribench.core.analysis.metrics.load import Window, load_size, rates
from veribench.core.analysis.metrics.readings import read
from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.process.credentials import headers_for, query_for, without_secrets
from veribench.core.scheduler.capacity import CapacitySearch
from veribench.core.schema import Cell, Check, Report, Round, Spec
from veribench.core.schema.serving import Request, Tally
from veribench.utils.planning.plan import server_system

import pytest

from helpers import check, made_up_system, plan, read_history
from load_helpers import QUICK, SMALL, loaded, steady
from openai_mock import prompt_of, running, shared


def test_it_keeps_its_users_in_flight_and_to_the_number_that_it_told():
    with running() as mock:
        result = loaded(mock)
    assert (result.status, result.check_level, mock.most_in_flight, len(steady(result))) == (
        "PASS",
        "known_answer",
        4,
        20,
    )
    assert 20 < len(mock.bodies) <= load_size(result.spec).most
    assert (result.metrics["prompt_tokens"], result.metrics["generated_tokens"]) == (128, 8)
    assert len(result.rounds[0].samples_ms) == 20
    assert [each.is_right for each in result.rounds[0].requests if each.is_right is not None] == [True] * 4
    assert min(each.ttft_ms for each in steady(result)) >= 20  # the first chunk, which comes at once, is empty
    assert set(result.unsupported) == {f"{name}_p{n}_ms" for name in ("ttft", "tpot", "latency") for n in (95, 99)}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("error event", "error event"),
        ("abort", "error event"),
        ("aborted", "error event"),
        ("insufficient_system_resource", "error event"),
        ("cut", "unfinished stream"),
        ("reset", "unfinished stream"),
        ("empty", "empty reply"),
        ("cut prompt", "cut prompt"),
        ("429", "rate limited"),
        ("500", "HTTP error"),
        ("stall", "timeout"),
        ("rubbish", "bad stream"),
        ("no usage", "no usage"),
    ],
)
def test_each_fault_is_counted_by_its_kind_and_never_as_a_success(fault, kind):
    with running(fault=fault, **QUICK) as mock:
        result = loaded(mock, request_timeout_s=1 if fault == "stall" else 60)
    whole = [body for body in mock.bodies if body["max_tokens"] == 8]
    tally = result.rounds[0].tally
    assert (tally.sent, tally.errors) == (len(whole) - 1, {kind: len(whole) // 5})  # one went to the idle server
    assert (result.status, result.fault, f"{kind})" in result.reason) == ("FAIL", "requests failed", True)
    assert result.metrics["error_percent"] == pytest.approx(100 * tally.errors[kind] / tally.sent)
    assert len(result.rounds[0].samples_ms) == sum(not each.error for each in steady(result)) < 20
    assert (result.metrics["generated_tokens"], result.metrics["output_tokens_per_sec"] > 0) == (8, True)


def test_the_share_of_errors_is_settable_and_all_of_them_never_pass():
    with running(fault="429", **QUICK) as mock:
        result = loaded(mock, max_error_percent=25)
        assert (result.status, "failed requests" in result.warning_kinds.values()) == ("PASS", True)
        mock.every = 1
        assert loaded(mock, max_error_percent=100).reason.startswith("check failed: whole_replies")


@pytest.mark.parametrize(
    ("dialect", "tokens"),
    [
        ({"tokens_a_chunk": 3}, 8),  # vLLM
        ({"refuses": ["ignore_eos"], "says_done": False}, 8),  # transformers serve
        ({"stops_after": 5}, 5),  # Ollama, which ignores ignore_eos
        ({"refuses": ["max_tokens", "ignore_eos", "temperature"], "reads": "max_completion_tokens"}, 8),
        ({"reads": "max_completion_tokens"}, 8),
        ({"routes": ["completions"]}, 8),
        ({"reasons": True}, 8),
        ({"ending": "eos_token"}, 8),  # TGI
        ({"refuses": ["stream_options"], "always_counts": True}, 8),
        ({"lists": False}, 8),
    ],
)
def test_each_dialect(dialect, tokens):
    with running(**QUICK | dialect) as mock:
        result = loaded(mock)
    assert (result.status, result.metrics["generated_tokens"]) == ("PASS", tokens), result.reason
    assert ("stopped early" in result.warning_kinds.values()) == (tokens < 8)


def test_a_prompt_that_loses_only_a_little_is_cut_too():
    with running(context=124, **QUICK) as mock:
        assert "cut prompt" in loaded(mock).reason
        mock.context = 129
        assert loaded(mock).status == "PASS"
        mock.context, mock.cuts_to = 140, 70  # only a trial prompt is that long
        assert loaded(mock).status == "PASS"
        mock.context = 124
        assert "cut prompt" in loaded(mock).reason


def test_a_reply_that_comes_all_at_once_proves_no_budget_for_its_tokens():
    with running(buffers=True, **QUICK) as mock:
        result = loaded(mock, budget={"tpot_p50_ms": 5})
    assert (result.fault, "tpot_p50_ms" in result.metrics) == ("budget unproven", False)
    assert "not streamed" in result.warning_kinds.values()


def test_a_user_who_is_turned_away_does_not_use_up_the_round():
    with running(admits=4, ttft_s=0.1) as mock:
        result = loaded(mock, concurrency=5)
    assert (result.fault, len(result.rounds[0].samples_ms) >= 8) == ("requests failed", True)


def test_urls_that_differ_only_in_their_query_are_two_servers():
    old, new = (without_secrets(f"http://host/v1?deployment={name}") for name in ("first", "second"))
    assert [query_for(url) for url in (old, new)] == [{"deployment": "first"}, {"deployment": "second"}]
    assert (without_secrets(old), "first" in old) == (old, False)
    assert len({server_system(url, made_up_system(), BACKENDS).machine for url in (old, new)}) == 2
    with pytest.raises(Skip, match="which was not stored"):
        headers_for("http://other/v1#3fa2")


def test_the_first_token_may_be_one_of_reasoning():
    with running(reasons=True, ttft_s=0, gap_s=0.02) as mock:
        requests = steady(loaded(mock, iterations=4))
    assert all(each.latency_ms - each.ttft_ms > 20 for each in requests)  # the content comes last, with the end


def test_a_server_that_fails_every_request_or_refuses_us():
    with running(refuses=["stream"]) as mock, pytest.raises(Failure, match="accepts no request format: HTTP 422"):
        loaded(mock)
    with running(key="Bearer right") as mock, pytest.raises(Skip, match="Put its key in VERIBENCH_API_KEY"):
        loaded(mock)


def test_wrong_answers_fail_and_it_says_if_they_were_right_when_idle():
    with running(wrong_from=2) as mock:
        assert "though it got the same questions right when idle" in loaded(mock, concurrency=8).reason
        mock.wrong_from = 1
        assert "--no-known-answers" in check(loaded(mock).to_dict(), "known_answer")["detail"]
        narrow = loaded(mock, no_known_answers=True)
    assert (narrow.status, narrow.check_level) == ("PASS", "finite")


def test_a_server_that_answers_no_question_does_not_escape_the_check():
    with running(wrong_from=1, failed_questions=5, **QUICK) as mock:  # three questions, and two tried again
        result = loaded(mock)
    assert result.status == "FAIL"
    assert "known_answer (none of 3 questions was answered with no load: HTTP error" in result.reason


@pytest.mark.parametrize("field", ["reasoning_content", "content"])
def test_an_answer_is_what_follows_the_reasoning(field, capsys):
    with running(thinks_aloud=field, **QUICK) as mock:
        assert loaded(mock).status == "PASS"
        mock.wrong_from = 1
        assert "0 of 3 right with no load. It missed 'What is the capital of France?'" in loaded(mock).reason
    assert capsys.readouterr().err == "The server said: banana\n"


@pytest.mark.server
def test_slips_add_up_over_the_rounds(bench):
    with running(wrong_every=10, **QUICK) as mock:  # the last of each round's 6 idle questions and 4 under load
        one, three = (bench("--server", mock.url, "--max_tokens", 8, "--rounds", n).result for n in (1, 3))
    assert (one["status"], three["status"]) == ("PASS", "FAIL")
    assert "right under load, though it got the same questions right when idle: 'What is" in three["reason"]


@pytest.mark.server
def test_no_prompt_returns_in_another_round_or_cell(bench):
    with running(**QUICK) as mock:
        bench("--server", mock.url, "--concurrency", 1, 2, "--max_tokens", 8, "--rounds", 2).passed()
    sent = [prompt_of(body) for body in mock.bodies]
    assert len(set(sent)) == len(sent) > 80


def test_sizes_are_means_over_all_the_rounds():
    def report(prompt, output, cached):
        requests = [Request(prompt_tokens=prompt, output_tokens=output, cached_tokens=cached)]
        round_ = Round(samples_ms=[1], requests=[*requests, Request(phase="drain", prompt_tokens=999)])
        return Report(use_case="serving", round=round_, metrics={"prompt_tokens": prompt})

    metrics = assemble(Cell(id="load", spec=Spec()), [report(10, 2, 10), report(30, 8, 0)]).metrics
    assert (metrics["prompt_tokens"], metrics["generated_tokens"], metrics["cached_prompt_percent"]) == (20, 5, 25)


def test_no_two_prompts_share_a_prefix_unless_asked():
    with running(caches=True, **QUICK) as mock:
        assert [loaded(mock).metrics["cached_prompt_percent"] < 1 for _ in range(2)] == [True, True]
        pairs = itertools.combinations([prompt_of(body).split() for body in mock.bodies], 2)
        assert max(shared(*pair) for pair in pairs) < 5
        result = loaded(mock, {"shared_prefix_tokens": 64})
    assert (result.metrics["cached_prompt_percent"], result.metrics["prompt_tokens"]) == (pytest.approx(50, abs=1), 128)


def test_at_a_rate_a_queue_cannot_hide():
    with running(slots=1, ttft_s=0.03, gap_s=0) as mock:
        first, second = (loaded(mock, rate=200, warmup=0, no_known_answers=True) for _ in range(2))
    assert [each.due_ms for each in steady(first)] == pytest.approx([each.due_ms for each in steady(second)])
    assert steady(first)[-1].due_ms < 100  # 20 arrivals, however slow the server
    assert max(each.ttft_ms for each in steady(first)) >= 20 * 30 - 100


def test_rates_count_only_the_window():
    def request(due, first, end, **more):
        return Request(due_ms=due, ttft_ms=first - due, latency_ms=end - due, output_tokens=10, **more)

    requests = [request(-500, -400, 500), request(500, 900, 1500), request(1500, 2500, 3500)]
    requests += [request(0, 1, 900, error="timeout"), request(0, 1, 900, is_right=True)]
    users = rates(requests, Window(0, 2000), Spec(concurrency=1, budget={"ttft_p95_ms": 300}))
    assert (users.tokens, users.requests, users.good_requests) == (8.75, 0.875, 0.25)
    assert rates(requests, Window(0, 2000), Spec(rate=1)).tokens == pytest.approx((10 * 500 / 900 + 10) / 2)
    assert requests[1].tpot_ms == 600 / 9


def test_the_clients_own_lag_is_told_where_it_matters():
    def warned(lag_ms, ttft_ms):
        return bool(list(load_warnings.client_lag_warnings([lag_ms] * 9, [Request(ttft_ms=ttft_ms)] * 9)))

    assert [warned(1, 5), warned(10, 50), warned(10, 5000)] == [False, True, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model resnet18 --concurrency 2", "needs --server, a GGUF file or an Ollama model"),
        ("--framework openai", "needs --server URL"),
        ("--server ftp://me:secret@host", "should be an http or https URL"),
        ("--server {url}", "has a, b. Name one with --model"),
        ("--server {url} --model a --batch_size 2", "--batch_size applies to no cell"),
        ("--server {url} --model a --device cpu", "chooses its own"),
        ("--server {url} --model a --route v2", "chat or completions"),
        ("--server {url} --model a --find-capacity --budget output_tokens_per_sec=9", "that more users would break"),
        ("--server {url} --model a --find-capacity --rate 2 --budget ttft_p95_ms=9", "takes no --rate"),
        ("--server {url} --model a --budget peak_host_memory_gb=1", "applies to no cell"),
    ],
)
def test_bad_usage(words, message):
    with running(models=("a", "b")) as mock, pytest.raises(UsageError, match=message) as raised:
        plan(words.format(url=mock.url))
    assert "secret" not in str(raised.value)


def test_each_server_has_a_series_of_its_own_and_none_of_the_clients_hardware():
    with running() as one, running() as other:
        spellings = [one.url, f"{one.url}/v1/", f"{one.url.removeprefix('http://')}/v1/chat/completions", other.url]
        plans = [plan(["--server", url, "--concurrency", 4, 1, "--rate", 0.5]) for url in spellings]
    assert [each.system.machine == plans[0].system.machine for each in plans] == [True, True, True, False]
    assert "Test CPU" not in plans[0].system.to_json()
    assert [cell.id.rpartition("/")[2] for cell in plans[0].cells] == ["concurrency=1", "concurrency=4", "rate=0.5"]
    assert "no server answers" in plan(["--server", one.url, "--model", "mock"]).cells[0].skip


@pytest.mark.server
@pytest.mark.parametrize("in_the_url", [False, True])
def test_no_secret_is_stored_or_shown(bench, in_the_url):
    key = "Basic bWU6aHVudGVyMg==" if in_the_url else "Bearer hunter2"
    with running(key=key, fault="500", **QUICK) as mock:
        url = f"{mock.url.replace('//', '//me:hunter2@')}?token=sesame" if in_the_url else mock.url
        outcome = bench("--server", url, *SMALL, env={"VERIBENCH_API_KEY": "" if in_the_url else "hunter2"})
    assert "not now, " in outcome.err  # it was let in, and the server echoed its key
    written = [file.read_text(errors="replace") for file in bench.cwd.rglob("*") if file.is_file()]
    for secret in ("hunter2", "sesame", key.split()[1]):
        assert not [text for text in (*written, outcome.out, outcome.err) if secret in text]
    assert "It will send up to" in outcome.err


@pytest.mark.server
def test_prompts_from_data_and_one_that_the_server_cuts(bench):
    Path("prompts.txt").write_text("".join(f"Tell of {'cats ' * length}\n" for length in (10, 20, 30, 52)))
    with running(context=60, **QUICK) as mock:
        result = bench("--server", mock.url, "--data", "prompts.txt", *SMALL).result
    requests = [each for each in result["rounds"][0]["requests"] if each["phase"] == "steady"]
    assert sorted((each["prompt_tokens"], each.get("error", "")) for each in requests) == sorted(
        [(20, ""), (30, ""), (40, ""), (60, "cut prompt")] * 5
    )


@pytest.mark.server
def test_the_capacity_is_found_confirmed_and_drawn(bench):
    with running(admits=5, ttft_s=0.2) as mock:
        words = ["--server", mock.url, "--max_tokens", 4, "--iterations", 6, "--rounds", 2, "--warmup", 0]
        outcome = bench(*words, "--find-capacity", "--budget", "latency_mean_ms=9000")
    (result,) = outcome.passed()
    probes = {probe["concurrency"]: "broke" in probe for probe in result["capacity"]["probes"]}
    assert probes == {1: False, 2: False, 4: False, 5: False, 6: True, 8: True}
    assert (result["metrics"]["capacity_users"], len(result["rounds"])) == (5, 2)
    assert "holds 5 users within latency_mean_ms=9000" in outcome.out and "With 6, requests failed" in outcome.out
    assert "Latency against throughput" in outcome.run_file.with_suffix(".html").read_text(encoding="utf-8")


class ScriptedBench:
    """A latency of 10 ms for each user, times the next of that number's `luck`."""

    def __init__(self, luck):
        self.luck, self.tried = luck, []

    def measure(self, cell):
        self.tried.append(users := cell.spec.concurrency)
        milliseconds = 10 * users * (self.luck.get(users) or [1]).pop(0)
        checks = [Check(name="whole_replies", passed=True)]
        return Report(use_case="serving", round=Round(samples_ms=[milliseconds] * 20), checks=checks)

    def result(self, cell, reports, ended):
        return assemble(cell, reports)


@pytest.mark.parametrize(
    ("luck", "users", "tried"),
    [
        ({}, 5, [1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5]),
        ({5: [1, 1.2, 1.2, 1.2]}, 4, [1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5, 4, 4, 4]),  # it does not hold when confirmed
        ({5: [1.15, 0.9]}, 5, [1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5, 5]),  # a near miss gets another round
        ({1: [9]}, 5, [1, 1, 1, 1, 2, 4, 8, 6, 6, 6, 5, 5, 5, 5]),  # a cold start does not end it
    ],
)
def test_the_search(luck, users, tried):
    cell = Cell(id="search", spec=Spec(find_capacity=True, budget={"latency_mean_ms": 55}))
    result = CapacitySearch(cell, bench := ScriptedBench(luck), lambda _: None).run()
    assert (result.status, result.capacity.users, len(result.rounds), bench.tried) == ("PASS", users, 3, tried)
    assert result.capacity.next_probe.broke == "latency_mean_ms is 60, and the budget is at most 55"


class UnevenBench(ScriptedBench):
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
    found = [CapacitySearch(cell, UnevenBench(seed, **trouble), lambda _: None).run().capacity for seed in range(50)]
    assert sum(each.users == users for each in found) >= 45


@pytest.mark.server
def test_a_search_that_holds_nobody_or_everybody():
    with running() as mock:
        settings = {"server": mock.url, "find_capacity": True, "script_args": "--max_tokens 4", "rounds": 1}
        (nobody,) = api.run(**settings, budget={"ttft_p50_ms": 1}).results
        (everybody,) = api.run(**settings, budget="ttft_p50_ms=9000", concurrency=3).results
    assert (nobody.status, nobody.fault, nobody.capacity.users) == ("FAIL", "over budget", 0)
    assert (everybody.status, everybody.capacity.users, everybody.capacity.next_probe) == ("PASS", 3, None)


@pytest.mark.server
def test_runs_are_gated_and_the_history_keeps_their_tails(bench, compare):
    with running(ttft_s=0.01, gap_s=0.02) as mock, running(ttft_s=0.4, gap_s=0.02) as slow:
        words = ["--concurrency", "4", "--max_tokens", "4", "--iterations", "4"]
        bench("--server", mock.url, *words).passed()
        mock.ttft_s = 0.4
        bench("--server", mock.url, *words).passed()
        (cell,) = json.loads((gated := compare("previous", "last", "--format", "json")).out)["cells"]
        assert (gated.code, cell["verdict"]) == (1, "slower")
        assert {each["metric"] for each in cell["metrics"]} >= {"output_tokens_per_sec", "ttft_p95_ms"}
        (result,), entry = api.load().results, list(read_history(bench.folder / "history.jsonl", pytest.fail))[-1]
        assert entry.rounds[0].requests is None
        for metric in ("ttft_p95_ms", "tpot_p99_ms", "latency_p95_ms", "error_percent", "output_tokens_per_sec"):
            assert read(entry, metric).values == read(result, metric).values and len(read(entry, metric).values) == 3

        bench("--server", slow.url, *words, "--rounds", 1).passed()
        assert "different servers" in compare("previous", "last").err
        mock.ttft_s = 0.01
        sides = [f"--server {each.url} {' '.join(words)}" for each in (mock, slow)]
        paired = compare("--baseline", sides[0], "--candidate", sides[1], "--max-pairs", 5)
    assert (paired.code, "slower" in paired.out, "It will send" in paired.err) == (1, True, True)
