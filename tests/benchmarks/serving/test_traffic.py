"""The requests that a load test sends to a mock server, and the metrics that are computed from them."""

import itertools
import json
from pathlib import Path

from veribench import api
from veribench.benchmarks.serving import load_warnings
from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.analysis.metrics.load import SteadyWindow, load_size, steady_state_rates
from veribench.core.analysis.metrics.readings import read_metric
from veribench.core.schema import Cell, Report, Round, Spec
from veribench.core.schema.serving import Request

import pytest

from helpers import read_history
from load_helpers import QUICK, SMALL, loaded, steady
from openai_mock import prompt_of, running, shared


def test_a_load_test_keeps_its_concurrency_and_stays_within_the_announced_requests():
    with running() as mock:
        result = loaded(mock)
    assert (result.status, result.check_level, mock.most_in_flight, len(steady(result))) == (
        "PASS",
        "known_answer",
        4,
        20,
    )
    assert 20 < len(mock.bodies) <= load_size(result.spec).max_requests
    assert (result.metrics["prompt_tokens"], result.metrics["generated_tokens"]) == (128, 8)
    assert len(result.rounds[0].samples_ms) == 20
    assert [each.is_right for each in result.rounds[0].requests if each.is_right is not None] == [True] * 4
    assert min(each.ttft_ms for each in steady(result)) >= 20  # the first chunk, which comes at once, is empty
    assert set(result.unsupported) == {f"{name}_p{n}_ms" for name in ("ttft", "tpot", "latency") for n in (95, 99)}


def test_a_rejected_user_does_not_use_up_the_rounds_requests():
    with running(admits=4, ttft_s=0.1) as mock:
        result = loaded(mock, concurrency=5)
    assert (result.fault, len(result.rounds[0].samples_ms) >= 8) == ("requests failed", True)


def test_queueing_time_counts_at_a_fixed_request_rate():
    with running(slots=1, ttft_s=0.03, gap_s=0) as mock:
        first, second = (loaded(mock, rate=200, warmup=0, no_known_answers=True) for _ in range(2))
    assert [each.due_ms for each in steady(first)] == pytest.approx([each.due_ms for each in steady(second)])
    assert steady(first)[-1].due_ms < 100  # 20 arrivals, however slow the server
    assert max(each.ttft_ms for each in steady(first)) >= 20 * 30 - 100


def test_rates_count_only_the_measurement_window():
    def request(due, first, end, **more):
        return Request(due_ms=due, ttft_ms=first - due, latency_ms=end - due, output_tokens=10, **more)

    requests = [request(-500, -400, 500), request(500, 900, 1500), request(1500, 2500, 3500)]
    requests += [request(0, 1, 900, error="timeout"), request(0, 1, 900, is_right=True)]
    users = steady_state_rates(requests, SteadyWindow(0, 2000), Spec(concurrency=1, budget={"ttft_p95_ms": 300}))
    assert (users.tokens, users.requests, users.good_requests) == (8.75, 0.875, 0.25)
    assert steady_state_rates(requests, SteadyWindow(0, 2000), Spec(rate=1)).tokens == pytest.approx(
        (10 * 500 / 900 + 10) / 2
    )
    assert requests[1].tpot_ms == 600 / 9


def test_token_counts_are_averaged_over_all_rounds():
    def report(prompt, output, cached):
        requests = [Request(prompt_tokens=prompt, output_tokens=output, cached_tokens=cached)]
        round_ = Round(samples_ms=[1], requests=[*requests, Request(phase="drain", prompt_tokens=999)])
        return Report(use_case="serving", round=round_, metrics={"prompt_tokens": prompt})

    metrics = assemble_result(Cell(id="load", spec=Spec()), [report(10, 2, 10), report(30, 8, 0)]).metrics
    assert (metrics["prompt_tokens"], metrics["generated_tokens"], metrics["cached_prompt_percent"]) == (20, 5, 25)


def test_client_lag_gives_a_warning_only_where_it_matters():
    def warned(lag_ms, ttft_ms):
        return bool(list(load_warnings.client_lag_warnings([lag_ms] * 9, [Request(ttft_ms=ttft_ms)] * 9)))

    assert [warned(1, 5), warned(10, 50), warned(10, 5000)] == [False, True, False]


@pytest.mark.server
def test_no_prompt_repeats_in_another_round_or_cell(bench):
    with running(**QUICK) as mock:
        bench("--server", mock.url, "--concurrency", 1, 2, "--max_tokens", 8, "--rounds", 2).passed()
    sent = [prompt_of(body) for body in mock.bodies]
    assert len(set(sent)) == len(sent) > 80


def test_no_two_prompts_share_a_prefix_unless_asked():
    with running(caches=True, **QUICK) as mock:
        assert [loaded(mock).metrics["cached_prompt_percent"] < 1 for _ in range(2)] == [True, True]
        pairs = itertools.combinations([prompt_of(body).split() for body in mock.bodies], 2)
        assert max(shared(*pair) for pair in pairs) < 5
        result = loaded(mock, {"shared_prefix_tokens": 64})
    assert (result.metrics["cached_prompt_percent"], result.metrics["prompt_tokens"]) == (pytest.approx(50, abs=1), 128)


@pytest.mark.server
def test_prompts_come_from_data_and_a_truncated_one_is_an_error(bench):
    Path("prompts.txt").write_text("".join(f"Tell of {'cats ' * length}\n" for length in (10, 20, 30, 52)))
    with running(context=60, **QUICK) as mock:
        result = bench("--server", mock.url, "--data", "prompts.txt", *SMALL).result
    requests = [each for each in result["rounds"][0]["requests"] if each["phase"] == "steady"]
    assert sorted((each["prompt_tokens"], each.get("error", "")) for each in requests) == sorted(
        [(20, ""), (30, ""), (40, ""), (60, "cut prompt")] * 5
    )


@pytest.mark.server
def test_load_tests_are_gated_and_the_history_keeps_their_percentiles(bench, compare):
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
            assert (
                read_metric(entry, metric).values == read_metric(result, metric).values
                and len(read_metric(entry, metric).values) == 3
            )

        bench("--server", slow.url, *words, "--rounds", 1).passed()
        assert "different servers" in compare("previous", "last").err
        mock.ttft_s = 0.01
        sides = [f"--server {each.url} {' '.join(words)}" for each in (mock, slow)]
        paired = compare("--baseline", sides[0], "--candidate", sides[1], "--max-pairs", 5)
    assert (paired.code, "slower" in paired.out, "It will send" in paired.err) == (1, True, True)
