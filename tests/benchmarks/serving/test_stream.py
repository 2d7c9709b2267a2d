"""Reading a streamed reply: failed requests, truncated prompts and the time per output token."""

from veribench.benchmarks.serving.stream import Reply, _EventReader
from veribench.core.analysis.metrics.load import SteadyWindow, steady_state_rates
from veribench.core.schema import Spec
from veribench.core.schema.serving import Request

import pytest

from load_helpers import QUICK, is_long, loaded, steady
from openai_mock import running

REASONING = {"completion_tokens_details": {"reasoning_tokens": 48}}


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


def test_the_allowed_error_share_can_be_set_but_all_requests_failing_never_passes():
    with running(fault="429", **QUICK) as mock:
        result = loaded(mock, max_error_percent=25)
        assert (result.status, "failed requests" in result.warning_kinds.values()) == ("PASS", True)
        mock.every = 1
        assert loaded(mock, max_error_percent=100).reason.startswith("check failed: whole_replies")


def test_a_slightly_truncated_prompt_is_detected():
    with running(context=124, **QUICK) as mock:
        assert "cut prompt" in loaded(mock).reason
        mock.context = 129
        assert loaded(mock).status == "PASS"
        mock.context, mock.cuts_to = 140, 70  # only a trial prompt is that long
        assert loaded(mock).status == "PASS"
        mock.context = 124
        assert "cut prompt" in loaded(mock).reason


def test_the_first_token_may_be_a_reasoning_token():
    with running(reasons=True, ttft_s=0, gap_s=0.02) as mock:
        requests = steady(loaded(mock, iterations=4))
    assert all(each.latency_ms - each.ttft_ms > 20 for each in requests)  # the content comes last, with the end


def tpot_of(chunks, tokens, **usage):
    """Each chunk is its text, and the number of the token with which it arrives. A token takes 10 ms."""
    events, reply = _EventReader(), Reply(Request())
    for text, token in chunks:
        events._add_event({"choices": [{"delta": {"content": text}}]}, 0.01 * token)
    counts = {"prompt_tokens": 9, "completion_tokens": tokens} | usage
    events._add_event({"choices": [{"finish_reason": "length"}], "usage": counts}, 0.01 * token)
    events.complete(reply)
    reply.record.ttft_ms, reply.record.latency_ms = 1000 * events.times[0], 1000 * events.last_at
    return reply.record.tpot_ms


def singly(first, last):
    return [(" word", token) for token in range(first, last + 1)]


@pytest.mark.parametrize(
    ("chunks", "tokens", "usage", "tpot_ms"),
    [
        (singly(1, 64), 64, {}, 10),
        (singly(49, 64), 64, REASONING, 10),
        (singly(49, 64), 16, REASONING | {"total_tokens": 9 + 16 + 48}, 10),  # counted beside the completion
        ([(" word" * 20, 20), *singly(21, 256)], 256, {}, 10),
        ([(" word", 20)] * 20 + singly(21, 40), 40, {}, 10),  # twenty events in one packet
        ([(" word", 1), *((" word" * 3, token) for token in range(4, 65, 3))], 64, {}, 10),
        ([*singly(1, 8), *(("", token) for token in range(9, 65))], 64, {}, 10),  # special tokens have no text
        ([(" word" * 20, 20), (" word" * 20, 40)], 40, {}, None),
    ],
)
def test_time_per_output_token_is_right_or_missing(chunks, tokens, usage, tpot_ms):
    assert tpot_of(chunks, tokens, **usage) == pytest.approx(tpot_ms)


def test_a_reply_that_is_not_streamed_leaves_a_tpot_budget_unproven():
    with running(buffers=True, **QUICK) as mock:
        result = loaded(mock, budget={"tpot_p50_ms": 5})
    assert (result.fault, "tpot_p50_ms" in result.metrics) == ("budget unproven", False)
    assert "not streamed" in result.warning_kinds.values()


@pytest.mark.parametrize(
    ("server", "later_tokens"),
    [
        ({"hidden": 12}, 11),
        ({"hidden": 12, "admits_hiding": False}, 0),
        ({"first_chunk": 5}, 19),
        ({"first_chunk": 12}, 0),
    ],
)
def test_a_budget_is_never_met_by_tokens_that_were_not_streamed(server, later_tokens):
    with running(ttft_s=0.002, gap_s=0.004, **server) as mock:
        result = loaded(mock, {"max_tokens": 24}, iterations=4, concurrency=1, budget={"tpot_p50_ms": 0.01})
    assert max(each.later_tokens for each in steady(result)) == later_tokens
    assert result.fault == ("over budget" if later_tokens else "budget unproven")


def test_a_request_without_a_tpot_does_not_count_as_goodput():
    requests = [Request(ttft_ms=1, latency_ms=1000, output_tokens=9, later_tokens=later) for later in (8, 0)]
    found = steady_state_rates(requests, SteadyWindow(0, 1000), Spec(concurrency=2, budget={"tpot_p95_ms": 500}))
    assert (found.requests, found.good_requests) == (2, 1)


def test_tokens_that_are_hidden_only_under_load_give_no_tpot():
    with running(admits_hiding=False, varies=True, ttft_s=0.002, gap_s=0.002) as mock:
        mock.garbles = lambda prompt, busy: setattr(
            mock, "hidden", 12 if mock.most_in_flight > 1 and is_long(prompt) else 0
        )
        result = loaded(mock, {"max_tokens": 24}, no_known_answers=True, budget={"tpot_p50_ms": 1000})
    assert (result.fault, "tpot_p50_ms" in result.metrics) == ("budget unproven", False)
