"""What is stored of a load test, and of the search for a server's capacity."""

from typing import Literal

from veribench.core.schema.base_models import BaseSchema

Phase = Literal["ramp-up", "steady", "drain"]
RequestError = Literal[
    "error event",
    "unfinished stream",
    "empty reply",
    "cut prompt",
    "rate limited",
    "timeout",
    "HTTP error",
    "connection error",
    "bad stream",
    "no usage",
]


class Request(BaseSchema):
    """One request of a load test. Its times count from when it was due, and its token counts are the server's."""

    phase: Phase = "steady"
    due_ms: float = 0  # when it was scheduled, counted from the start of the round's load
    ttft_ms: float | None = None  # the time to the first token
    latency_ms: float = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    later_tokens: int | None = None  # the tokens after the first chunk; 0 if the stream does not show how many
    error: RequestError | None = None
    detail: str | None = None  # describes the error or the missed question, and never quotes the server
    is_right: bool | None = None  # only set for a known-answer question, which counts towards no metric

    @property
    def tpot_ms(self) -> float | None:
        """Return the time per output token after the first chunk, or None if the stream does not show it."""
        tokens = (self.output_tokens or 1) - 1 if self.later_tokens is None else self.later_tokens
        if self.ttft_ms is None or self.ttft_ms >= self.latency_ms or not tokens:
            return None
        return (self.latency_ms - self.ttft_ms) / tokens


class Tally(BaseSchema):
    """A summary of a round's requests, which the history keeps in their place."""

    sent: int = 0  # in all phases, not counting known-answer questions
    errors: dict[str, int] = {}  # how many of those failed, by kind of error
    goodput_per_sec: float | None = None

    @property
    def failed(self) -> int:
        """Return the number of requests that failed."""
        return sum(self.errors.values())

    @property
    def error_percent(self) -> float:
        """Return the percentage of the sent requests that failed."""
        return 100 * self.failed / max(1, self.sent)


class Probe(BaseSchema):
    """The measurement at one concurrency, in the search for a server's capacity."""

    concurrency: int
    metrics: dict[str, float] = {}
    unsupported: list[str] = []  # percentile metrics that rest on too few requests
    broke: str | None = None  # the limit that it exceeded, with the measured value and the limit


class Capacity(BaseSchema):
    """How many concurrent users a server can handle within its limits, and the probes that showed it."""

    users: int  # the highest concurrency that stayed within the limits
    probes: list[Probe]  # in ascending order of concurrency

    @property
    def next_probe(self) -> Probe | None:
        """Return the lowest probe above the capacity that exceeded a limit, or None if there is none."""
        return next((probe for probe in self.probes if probe.broke and probe.concurrency > self.users), None)
