"""The metrics and checks that all text generation backends share."""

from veribench.core.analysis.metrics.assemble import prefill_checks
from veribench.core.harness import Generation, GenerationHarness
from veribench.core.schema import Ran, Report, Round, Series
from veribench.core.worker.runtime import Clock

import pytest

from helpers import measure_here


class Scripted(GenerationHarness):
    """100 ms to the first token, then 10, 10, 10 and 50."""

    requested_tokens = (20, 5)
    load_model = prepare_inputs = validate_result = lambda *_: None

    def make_clock(self):
        class FakeClock(Clock):
            now = 0

            def start(self):
                return self.now

            def stop(self, started):
                return self.now - started

        return FakeClock()

    def run_step(self, model, inputs):
        timer = self.token_timer()
        for milliseconds in (100, 10, 10, 10, 50):
            self.clock.now += milliseconds
            timer.tick()
        return timer.generation(prompt_tokens=20)


def test_token_timings_give_the_generation_metrics():
    result = measure_here(Scripted, batch_size=8)
    names = ["ttft_ms", "prefill_tokens_per_sec", "decode_tokens_per_sec", "token_gap_p50_ms", "token_gap_p99_ms"]
    assert [result.metrics[name] for name in names] == [100, 8 * 20 / 0.1, 8 * 4 / 0.08, 10, 50]
    assert (result.metrics["prompt_tokens"], result.metrics["generated_tokens"]) == (20, 5)
    assert [name for name, figure in result.figures.items() if figure.gated] == ["decode_tokens_per_sec", "ttft_ms"]


@pytest.mark.parametrize(
    ("odd_one", "failed"),
    [((19, 5, 0), "prompt_length"), ((20, 4, 0), "reply_length"), ((20, 5, 19), "no_prompt_cache")],
)
def test_one_wrong_length_or_cached_request_fails_the_cell(odd_one, failed):
    replies = [Generation(p, n, 1, 1, cached_tokens=c) for p, n, c in [(20, 5, 0)] * 2 + [odd_one] + [(20, 5, 0)] * 2]
    odd = type("Odd", (Scripted,), {"run_step": lambda *_: replies.pop(0)})
    assert measure_here(odd, iterations=3).reason.startswith(f"check failed: {failed}")


def test_a_machine_that_slows_down_is_not_taken_for_a_cache():
    def report(slowness):
        series = {"ttft": Series(samples_ms=[80 * slowness]), "decode_step": Series(samples_ms=[10 * slowness])}
        return Report(use_case="text_generation", ran=Ran(server="s"), round=Round(series=series))

    assert [check.passed for check in prefill_checks([report(9), report(1)])] == [True]
