"""Decodes only the fields that a reader needs. Skipping the rest of a line is what makes a long history quick."""

import operator
from collections.abc import Callable, Iterator
from functools import cache, reduce
from pathlib import Path
from statistics import fmean
from types import FunctionType, UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.schema import FORMAT, HistoryEntry, Milliseconds, Model, Result, Round, Run, Status, Timings
from veribench.utils.results import history_lines, report_unreadable

import msgspec

# MERGED: A result without its samples, as the history and a baseline keep it.


def without_samples(result: Result, with_every_statistic: bool = False) -> Result:
    """Each round keeps its median, and a load's its tails."""
    result = result.model_copy(deep=True)
    for round_ in result.rounds:
        if with_every_statistic and round_.samples_ms:
            round_.mean_ms = fmean(round_.samples_ms)
        timings: list[Timings] = [round_, *(round_.series or {}).values()]
        for timing in timings:
            if timing.samples_ms and (with_every_statistic or (round_.tally and len(timing.samples_ms) > 1)):
                ordered = sorted(timing.samples_ms)
                timing.tails_ms = {str(percent): percentile(ordered, percent) for percent in (95, 99)}
            timing.median_ms, timing.samples_ms = timing.median(), None
        round_.warmup_ms = round_.outliers = round_.requests = None
    return result


def entry_of(result: Result, run: Run, time: str) -> HistoryEntry:
    return HistoryEntry(
        **dict(without_samples(result)),
        **{name: getattr(run, name) for name in ("run_id", "tag", "commit", "has_local_changes", "paired_with")},
        **{name: getattr(run.system, name) for name in ("machine", "machine_name", "given_name")},
        time=time,
        system=run.system,
    )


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


# Only these are not decoded, so a field that the schema gains is there for the analysis to read.
SKIPPED_IN_A_ROUND = {
    "pid",
    "started_at",
    "clock",
    "warmup_ms",
    "warmup_settled",
    "outliers",
    "requests",
    "device_state",
}
FIGURES_OF_A_RESULT = ("batch_size", "headline", "figures", "recorded", "metrics", "rounds")


def _quick_type(annotation: Any) -> Any:
    """Return the type with a msgspec struct in place of each model of the schema."""
    if annotation == Milliseconds:
        return Annotated[float, msgspec.Meta(ge=0)]
    if isinstance(annotation, type) and issubclass(annotation, Model):
        skipped = SKIPPED_IN_A_ROUND if annotation is Round else set()
        return _struct_like(annotation, tuple(name for name in annotation.model_fields if name not in skipped))
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _quick_type(arguments[0])
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_quick_type, arguments))
    return origin[tuple(map(_quick_type, arguments))] if origin in (list, dict) else annotation


@cache
def _struct_like(model: type[Model], names: tuple[str, ...], *bases: type) -> Any:
    """Return a struct with those fields of the model, and with its methods and properties."""
    fields: list[Any] = []
    for name in names:
        field = model.model_fields[name]
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Model):
            default = msgspec.field(default_factory=_quick_type(type(default)))
        fields.append((name, _quick_type(field.annotation), *([] if field.is_required() else [default])))
    members = {
        name: member
        for parent in reversed(model.__mro__[: model.__mro__.index(Model)])
        for name, member in vars(parent).items()
        if isinstance(member, property | FunctionType) and not name.startswith(("_", "model_"))
    }
    return msgspec.defstruct(model.__name__, fields, bases=bases, namespace=members, gc=False, kw_only=True)


@cache
def measured_line() -> type[Head]:
    """Return the struct of a line's figures, which the analysis reads as it would a whole `HistoryEntry`."""
    return cast(type[Head], _struct_like(Result, FIGURES_OF_A_RESULT, Head))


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
