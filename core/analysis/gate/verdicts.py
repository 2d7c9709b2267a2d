"""The gate's verdicts, and the rules that comparisons of stored runs and of live pairs share."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from veribench.core.analysis.metrics.definitions import QUALITY_METRICS
from veribench.core.analysis.metrics.layers import LayerChange, compare_layers
from veribench.core.analysis.metrics.readings import MetricReading
from veribench.core.analysis.significance import log_change
from veribench.core.schema import BaseSchema, Result, Run, Status, System

from pydantic import Field

Verdict = Literal[
    "newly_failing",
    "newly_skipped",
    "device_changed",
    "quality_lost",
    "slower",
    "inconclusive",
    "not_comparable",
    "missing",
    "faster",
    "fixed",
    "added",
    "same",
]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
# Among a cell's metrics, quality that was not compared comes before `inconclusive`, or noisy timings would hide it.
_UNCOMPARED_QUALITY = "uncompared_quality"
_METRICS_WORST_FIRST: list[str] = list(WORST_FIRST)
_METRICS_WORST_FIRST.insert(WORST_FIRST.index("inconclusive"), _UNCOMPARED_QUALITY)
FAILING = {"slower", "newly_failing", "newly_skipped", "device_changed", "quality_lost"}
FAILING_IF_STRICT = FAILING | {"inconclusive", "missing", "not_comparable"}


class Change(BaseSchema):
    """The verdict on one metric of one cell. A positive percentage is a rise in the metric, be that better or worse."""

    verdict: Verdict
    metric: str | None = None
    unit: str | None = None
    higher_is_better: bool | None = None
    baseline: float | None = None
    candidate: float | None = None
    change_percent: float | None = None
    interval_percent: tuple[float, float] | None = None
    points_lost: float | None = None  # for a measure of quality, in place of the percentages
    method: Literal["rounds", "rounds+history", "pairs", "threshold", "points"] | None = None
    lacks_direction: bool = False  # nothing says which way is better, so it could not be judged


class CellVerdict(Change):
    """The verdict on one cell. It is that of the cell's worst metric, whose fields it repeats."""

    id: str
    baseline_id: str | None = None  # where live pairs joined cells of different names
    metrics: list[Change] = []
    pairs: int | None = None
    notes: list[str] = []
    layers: list[LayerChange] | None = None  # for a change in speed between two profiles, with the largest change first
    rounds_to_settle: int | None = None
    settle: str | None = None  # the command that would decide an inconclusive verdict
    skipped_in_both: bool = False
    baseline_status: Status | None = None

    @property
    def is_measured(self) -> bool:
        """Return whether the verdict rests on figures from both sides."""
        return self.change_percent is not None or self.points_lost is not None

    @property
    def has_changed_speed(self) -> bool:
        """Return whether some metric is shown to be slower or faster."""
        return any(change.verdict in ("slower", "faster") for change in self.metrics)

    def fails(self, strict: bool) -> bool:
        """Return whether this cell fails the gate. With `strict`, so does any verdict in FAILING_IF_STRICT."""
        return not self.skipped_in_both and self.verdict in (FAILING_IF_STRICT if strict else FAILING)


class SystemDifference(BaseSchema):
    """One property of the system, such as a library's version, that differs between two runs."""

    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.name} {self.before or 'none'} -> {self.after or 'none'}"


class Comparison(BaseSchema):
    """The gate's verdicts on all the cells of a candidate run against a baseline run."""

    baseline: str
    candidate: str
    threshold_percent: float
    cells: list[CellVerdict]
    system_differences: list[SystemDifference] = []
    notes: list[str] = []
    runs: tuple[Run, Run] | None = Field(None, exclude=True, repr=False)  # for naming them and their cells

    def exit_code(self, strict: bool) -> int:
        """Return 1 if the gate fails, 2 if a metric has no direction or nothing could be compared, and otherwise 0."""
        if any(cell.fails(strict=False) for cell in self.cells):
            return 1
        if any(change.lacks_direction for cell in self.cells for change in cell.metrics):
            return 2
        if not any(
            cell.is_measured or (cell.verdict, cell.baseline_status) == ("fixed", "FAIL") for cell in self.cells
        ):
            return 2
        return int(any(cell.fails(strict) for cell in self.cells))


def _to_percent(change: float) -> float:
    """Return a change in logarithms as a percentage. It is capped so that it cannot overflow."""
    return 100 * math.expm1(min(change, 100))


def judge_change(
    before: MetricReading,
    after: MetricReading,
    threshold: float,
    change: float,
    interval: tuple[float, float] | None = None,
    is_significant: bool = True,
) -> Change:
    """Return the verdict on one metric, given its `change` and confidence `interval` in logarithms.

    It is `slower` or `faster` if the change is significant and over `threshold` percent, and `same` if the interval
    rules out a regression of that size. Without an interval, the change alone is held to the threshold.
    """
    sign = -1 if after.higher_is_better else 1
    # The threshold applies to the cost, so that 5% means 5% more time for a rate just as for a latency.
    limit = log_change(threshold) + 1e-12
    bounds = (_to_percent(interval[0]), _to_percent(interval[1])) if interval else None
    verdict: Verdict
    if is_significant and abs(change) > limit:
        verdict = "slower" if sign * change > 0 else "faster"
    else:
        verdict = "same" if max(sign * bound for bound in interval or [change]) <= limit else "inconclusive"
    return Change(
        verdict=verdict,
        metric=after.metric,
        unit=after.unit,
        higher_is_better=after.higher_is_better,
        baseline=before.typical,
        candidate=after.typical,
        change_percent=_to_percent(change),
        interval_percent=bounds,
    )


def worst_verdict(cell_id: str, changes: Sequence[Change], notes: list[str]) -> CellVerdict:
    """Return a cell's verdict, which is that of its worst metric. Of equal verdicts, the largest change is taken."""

    def rank(change: Change) -> tuple[int, float]:
        is_uncompared_quality = change.verdict == "not_comparable" and change.metric in QUALITY_METRICS
        kind = _UNCOMPARED_QUALITY if is_uncompared_quality else change.verdict
        return _METRICS_WORST_FIRST.index(kind), -abs(change.change_percent or 0)

    return CellVerdict(**dict(min(changes, key=rank)), id=cell_id, metrics=list(changes), notes=notes)


def add_layer_changes(cell: CellVerdict, before: Result, after: Result) -> None:
    """Give a cell that changed its speed the change in each layer, if both results have a profile."""
    if cell.has_changed_speed:
        cell.layers = compare_layers(before, after) or None


def verdict_from_statuses(before: Result, after: Result) -> CellVerdict | None:
    """Return the verdict that the two statuses alone decide, or None if both results passed."""
    reasons = [
        f"{side}: {result.status}, {result.reason}"
        for side, result in (("baseline", before), ("candidate", after))
        if result.reason
    ]
    verdict: Verdict
    match before.status, after.status:
        case "PASS", "PASS":
            return None
        case "PASS" | "SKIP", "FAIL":
            verdict = "newly_failing"
        case "PASS", "SKIP":
            verdict = "newly_skipped"
        case _, "PASS":
            verdict = "fixed"
        case _:
            verdict = "not_comparable"
    both_skipped = before.status == after.status == "SKIP"
    return CellVerdict(
        id=after.id,
        verdict=verdict,
        notes=reasons[1:] if both_skipped else reasons,
        skipped_in_both=both_skipped,
        baseline_status=before.status,
    )


def _system_properties(system: System) -> dict[str, str | None]:
    return {
        "CPU": system.cpu.name,
        "cores": (system.cpu.cores and str(system.cpu.cores)) or None,
        "GPU": ", ".join(gpu.name for gpu in system.gpus) or None,
        "machine": system.machine,
        "machine's name": system.given_name,
        "driver": system.driver,
        "GPU toolkit": system.gpu_toolkit,
        "OS": system.os,
        "Python": system.python,
        **system.libraries,
        **system.environment,
    }


def system_differences(before: System, after: System) -> list[SystemDifference]:
    """Return each property of the hardware, the software or the environment that differs between two systems."""
    old, new = _system_properties(before), _system_properties(after)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return [SystemDifference(name=name, before=old.get(name), after=new.get(name)) for name in changed]


def hardware_differences(before: System, after: System) -> list[SystemDifference]:
    """Return the differences that show two runs to come from different hardware.

    A GPU that only one run sees is no such difference by itself: that is a broken driver or a wrong wheel, which the
    gate must catch.
    """
    hardware = ("CPU", "cores", "GPU", "machine")
    differences = [difference for difference in system_differences(before, after) if difference.name in hardware]
    names = {difference.name for difference in differences}
    if before.gpus and not after.gpus and before.memory_gb == after.memory_gb:
        names.discard("machine")  # the machine's digest changes when a GPU drops off the bus
    return [] if names == {"GPU"} and not (before.gpus and after.gpus) else differences
