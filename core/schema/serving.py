"""What is stored of a load of requests, and of the search for a server's capacity."""

from typing import Literal

from veribench.core.schema.base_models import Model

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


class Request(Model):
    """Its times count from when it was due. Its tokens are the server's own counts."""

    phase: Phase = "steady"
    due_ms: float = 0  # since the round's load began
    ttft_ms: float | None = None
    latency_ms: float = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    later_tokens: int | None = None  # streamed after the first chunk. 0 if the stream does not show how many
    error: RequestError | None = None
    detail: str | None = None  # of the error, or the question that was missed. It never quotes the server
    is_right: bool | None = None  # only a question with a known answer has this, and is in no figure

    @property
    def tpot_ms(self) -> float | None:
        """The time for each token after the first chunk. It is None if the stream does not show it."""
        tokens = (self.output_tokens or 1) - 1 if self.later_tokens is None else self.later_tokens
        if self.ttft_ms is None or self.ttft_ms >= self.latency_ms or not tokens:
            return None
        return (self.latency_ms - self.ttft_ms) / tokens


class Tally(Model):
    """A round's requests in a few numbers, which the history keeps."""

    sent: int = 0  # in every phase, without the questions
    errors: dict[str, int] = {}  # of those, by kind
    goodput_per_sec: float | None = None

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def error_percent(self) -> float:
        return 100 * self.failed / max(1, self.sent)


class Probe(Model):
    concurrency: int
    metrics: dict[str, float] = {}
    unsupported: list[str] = []
    broke: str | None = None  # the limit, with both numbers


class Capacity(Model):
    users: int
    probes: list[Probe]  # in ascending order

    @property
    def next_probe(self) -> Probe | None:
        return next((probe for probe in self.probes if probe.broke and probe.concurrency > self.users), None)
