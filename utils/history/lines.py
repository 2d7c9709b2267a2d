"""Decodes only the fields that a reader needs. Skipping the rest of a line is what makes a long history quick."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal, TypeVar, cast

from veribench.core.schema import FORMAT, Direction, Figure, HistoryEntry, Result, Round, Status, Timings
from veribench.utils.results import history_lines, report_unreadable

import msgspec


class Head(msgspec.Struct, gc=False, kw_only=True):
    """Which series a line belongs to."""

    id: str
    run_id: str
    time: str
    status: Status
    machine: str | None = None
    paired_with: str | None = None
    workload: str | None = None
    format: int = FORMAT

    @property
    def counts(self) -> bool:
        """Towards its series."""
        return self.status == "PASS" and not self.paired_with


# These mirror the schema as far as core/analysis/readings.py reads a result, and borrow its methods.


class _Headline(msgspec.Struct, gc=False, frozen=True):
    name: str = "throughput"
    unit: str = "samples/s"
    higher_is_better: bool = True


class _Figure(msgspec.Struct, gc=False):
    kind: Literal["rate", "time"]
    unit: str
    amount: float = 1.0
    series: str | None = None
    percentile: int | None = None
    gated: bool = False

    value = Figure.value


class _Recorded(msgspec.Struct, gc=False):
    unit: str | None = None
    direction: Direction | None = None


class _Timings(msgspec.Struct, gc=False):
    samples_ms: list[Annotated[float, msgspec.Meta(ge=0)]] | None = None
    median_ms: Annotated[float, msgspec.Meta(ge=0)] | None = None
    tails_ms: dict[str, float] | None = None
    mean_ms: float | None = None

    median = Timings.median


class _Tally(msgspec.Struct, gc=False):
    sent: int = 0
    errors: dict[str, int] = {}
    goodput_per_sec: float | None = None


class _Round(_Timings, gc=False):
    load_s: float | None = None
    compile_s: float | None = None
    first_call_ms: float | None = None
    series: dict[str, _Timings] | None = None
    memory: dict[str, float] | None = None
    energy: dict[str, float] | None = None
    tally: _Tally | None = None

    timings = Round.timings


class Measured(Head, gc=False, kw_only=True):
    """A line's figures, which the analysis reads as it would a whole result."""

    batch_size: int | None = None
    headline: _Headline = _Headline()
    figures: dict[str, _Figure] = {}
    recorded: dict[str, _Recorded] = {}
    metrics: dict[str, float] = {}
    rounds: list[_Round] = []

    shapes_of = Result.shapes_of

    def as_entry(self) -> HistoryEntry:
        return cast(HistoryEntry, self)


Part = TypeVar("Part", bound=Head)


def scan(path: Path, part: type[Part], warn: Callable[[str], object]) -> Iterator[tuple[Part, int]]:
    """That part of each line, and where the line starts. As in `read_history`, a bad line is a warning."""
    decode = msgspec.json.Decoder(part, strict=False).decode
    for number, offset, line in history_lines(path):
        try:
            found = decode(line)
        except (ValueError, RecursionError):
            found = None
        if found and found.format <= FORMAT:
            yield found, offset
        else:
            report_unreadable(line, number, path, warn)
