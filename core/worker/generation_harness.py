"""The harness for text generation, which defines each metric once for every runtime."""

import itertools
from dataclasses import dataclass, field
from typing import Any, ClassVar

from veribench.core.analysis.metrics.definitions import figure_for, headline_for
from veribench.core.common.errors import Failure
from veribench.core.common.notices import WarningKind
from veribench.core.schema import Figure, Headline, ShapeOrigin, TimedInput
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.checks import Validator
from veribench.core.worker.loop import Sample
from veribench.core.worker.runtime import Clock

DECODE_HEADLINE = headline_for("decode_tokens_per_sec")


@dataclass(frozen=True)
class Generation:
    """The timings and output of one request. The token counts are the actual ones, for one sequence of the batch."""

    prompt_tokens: int
    generated_tokens: int
    ttft_ms: float  # prefill and the first token
    decode_ms: float  # all that follows the first token
    gaps_ms: list[float] = field(default_factory=list)  # between consecutive tokens
    cached_tokens: int | None = None  # prompt tokens that the runtime reused, if it reports them
    output: Any = None


class TokenTimer:
    """Times the tokens of one request. Create it just before the request, and call `tick()` as each token arrives."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._started = clock.start()
        self._arrivals: list[float] = []

    def tick(self) -> None:
        """Record that a token has just arrived."""
        self._arrivals.append(self._clock.stop(self._started))

    @property
    def arrivals_ms(self) -> list[float]:
        """Return the time from the start of the request to each token."""
        return self._arrivals

    @property
    def gaps_ms(self) -> list[float]:
        """Return the time between each token and the next."""
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_ms)]

    def generation(self, prompt_tokens: int, output: Any = None) -> Generation:
        """Return the `Generation` for the tokens recorded so far."""
        arrivals = self.arrivals_ms
        first, last = (arrivals[0], arrivals[-1]) if arrivals else (0, 0)
        return Generation(prompt_tokens, len(arrivals), first, last - first, self.gaps_ms, output=output)


class GenerationHarness(Harness):
    """A harness for text generation, whose `run_step` returns a `Generation` such as `token_timer` gives."""

    use_case = "text_generation"
    min_samples = 3
    may_stop_early: ClassVar[bool] = False  # the runtime cannot be made to ignore the end-of-sequence token

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_counts: list[tuple[int, int, int | None]] = []  # prompt, generated and cached, for each request

    @property
    def requested_tokens(self) -> tuple[int | None, int | None]:
        """Return the requested lengths of the prompt and of the reply. Each is None if it is not fixed."""
        return getattr(self.args, "prompt_tokens", None), getattr(self.args, "max_tokens", None)

    def token_timer(self) -> TokenTimer:
        """Start and return a timer for one request."""
        return TokenTimer(self.clock)

    def sample(self, model: Any, inputs: Any) -> Sample:
        """Time one request, with series for the first token, the decode step and the gaps between tokens."""
        milliseconds, reply, _ = super().sample(model, inputs)
        if not isinstance(reply, Generation):
            raise Failure("run_step() must return a Generation, such as self.token_timer().generation(...)")
        if reply.generated_tokens < 2:
            raise Failure(f"the model stopped after {reply.generated_tokens} token(s), and decoding needs 2")
        if not (reply.ttft_ms > 0 and reply.decode_ms > 0):
            raise Failure(f"impossible timings: {reply.ttft_ms} ms to the first token, {reply.decode_ms} ms after it")
        self._token_counts.append((reply.prompt_tokens, reply.generated_tokens, reply.cached_tokens))
        step_ms = reply.decode_ms / (reply.generated_tokens - 1)
        series = {"ttft": [reply.ttft_ms], "decode_step": [step_ms], "token_gap": reply.gaps_ms}
        return milliseconds, reply, {name: values for name, values in series.items() if values}

    def check(self, model: Any, inputs: Any, output: Any, v: Validator, final: bool) -> None:
        """Check the token counts of every request so far, and then call `validate_result` on this output."""
        prompts, replies, reused = zip(*self._token_counts, strict=True)
        prompt_tokens, max_tokens = self.requested_tokens
        v.record("prompt_tokens", min(prompts))
        v.record("generated_tokens", min(replies))
        if prompt_tokens:
            detail = f"{_format_range(prompts)} of {prompt_tokens} tokens"
            v.expect("prompt_length", set(prompts) == {prompt_tokens}, detail, "finite")
        if max_tokens and not self.may_stop_early:
            v.expect(
                "reply_length",
                set(replies) == {max_tokens},
                f"{_format_range(replies)} of {max_tokens} tokens",
                "finite",
            )
        elif max_tokens and final and min(replies) < max_tokens:
            detail = f"{_format_range(replies)} of {max_tokens} tokens; figures use the real count"
            self.warnings.append(WarningKind.STOPPED_EARLY.message(detail))
        if None not in reused:
            v.expect("no_prompt_cache", not any(reused), f"{_format_range(reused)} prompt tokens were reused", "finite")
        self.validate_result(model, inputs, output, v)

    def headline(self) -> Headline:
        return DECODE_HEADLINE

    def figures(self) -> dict[str, Figure]:
        amounts = {
            DECODE_HEADLINE.name: self.batch_size,
            "ttft_ms": 1,
            "prefill_tokens_per_sec": self.batch_size * self.metrics["prompt_tokens"],
            "token_gap_p50_ms": 1,
            "token_gap_p99_ms": 1,
        }
        return {name: figure_for(name, amount) for name, amount in amounts.items()}

    def workload(self, inputs: Any) -> Any:
        return [self.metrics["prompt_tokens"], self.requested_tokens[1] or self.metrics["generated_tokens"]]

    def timed_inputs(self, inputs: Any) -> list[TimedInput]:
        shape = [self.batch_size, int(self.metrics["prompt_tokens"])]
        origin: ShapeOrigin = "user" if self.spec.script or "prompt_tokens" in self.spec.params else "guess"
        return [TimedInput(name="prompt", shape=shape, shape_from=origin, batch_axis=0)]

    def energy_units(self) -> dict[str, float]:
        return {"token": self.batch_size * self._token_counts[-1][1]}


def _format_range(counts: tuple[int, ...]) -> str:
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
