"""Verdicts, and the rules that both kinds of comparison share."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from veribench.core.analysis.gate.quality_changes import (
    comparable_values,
    gated_measure,
    on_the_same_data,
    shared_outcomes,
)
from veribench.core.analysis.metrics.definitions import METRICS, OF_QUALITY
from veribench.core.analysis.metrics.readings import (
    Reading,
    ask_for_direction,
    depends_on_isolation,
    directions,
    metrics_of,
    metrics_to_judge,
    read,
    split_direction,
    with_direction,
)
from veribench.core.common.errors import suggestion
from veribench.core.schema import Model, Result, Run, Status, System

from pydantic import Field

# MERGED: A large rise in memory, which a reader must hear of even where only speed is gated.


LARGE_RISE = 1.25
SMALLEST_RISE_GB = 0.02


def memory_rises(before: Result, after: Result, gated: Sequence[str]) -> Iterator[str]:
    are_isolated_alike = len({round_.isolation for result in (before, after) for round_ in result.rounds}) <= 1
    chosen = {split_direction(request)[0] for request in gated}
    for name, metric in METRICS.items():
        if not metric.memory or name in chosen or (depends_on_isolation(name) and not are_isolated_alike):
            continue
        if name in before.metrics and (old := read(before, name)) and (new := read(after, name)):
            is_large = new.typical > max(LARGE_RISE * old.typical, old.typical + SMALLEST_RISE_GB)
            if is_large and min(new.values) > max(old.values):
                sizes = f"from {1000 * old.typical:,.0f} MB to {1000 * new.typical:,.0f} MB"
                yield f"its {metric.memory} is larger, {sizes}. That is not gated; --metric {name} would gate it"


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
WORST_FIRST: tuple[Verdict, ...] = Verdict.__args__  # type: ignore[attr-defined]
FAILING = {"slower", "newly_failing", "newly_skipped", "device_changed", "quality_lost"}
FAILING_IF_STRICT = FAILING | {"inconclusive", "missing", "not_comparable"}


class Change(Model):
    """One metric of one cell. Percentages are of the metric itself, whichever way is better."""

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
    """A cell is as bad as its worst metric, whose fields it repeats."""

    id: str
    baseline_id: str | None = None  # where live pairs joined cells of different names
    metrics: list[Change] = []
    pairs: int | None = None
    notes: list[str] = []
    rounds_to_settle: int | None = None
    settle: str | None = None
    skipped_in_both: bool = False
    baseline_status: Status | None = None

    @property
    def is_measured(self) -> bool:
        return self.change_percent is not None or self.points_lost is not None

    def fails(self, strict: bool) -> bool:
        return not self.skipped_in_both and self.verdict in (FAILING_IF_STRICT if strict else FAILING)


class Difference(Model):
    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.name} {self.before or 'none'} -> {self.after or 'none'}"


class Comparison(Model):
    baseline: str
    candidate: str
    threshold_percent: float
    cells: list[CellVerdict]
    system_differences: list[Difference] = []
    notes: list[str] = []
    runs: tuple[Run, Run] | None = Field(None, exclude=True, repr=False)  # for naming them and their cells

    def exit_code(self, strict: bool) -> int:
        if any(cell.fails(strict=False) for cell in self.cells):
            return 1
        if any(change.lacks_direction for cell in self.cells for change in cell.metrics):
            return 2
        if not any(
            cell.is_measured or (cell.verdict, cell.baseline_status) == ("fixed", "FAIL") for cell in self.cells
        ):
            return 2
        return int(any(cell.fails(strict) for cell in self.cells))


def percent(log_change: float) -> float:
    return 100 * math.expm1(min(log_change, 100))


def judge(
    before: Reading,
    after: Reading,
    threshold: float,
    change: float,
    interval: tuple[float, float] | None = None,
    significant: bool = True,
) -> Change:
    """`change` and `interval` are logarithms. With no interval, the plain threshold decides."""
    sign = -1 if after.higher_is_better else 1
    # On the cost, so that 5% means 5% more time for a rate just as for a latency.
    limit = math.log1p(threshold / 100) + 1e-12
    bounds = (percent(interval[0]), percent(interval[1])) if interval else None
    verdict: Verdict
    if significant and abs(change) > limit:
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
        change_percent=percent(change),
        interval_percent=bounds,
    )


def worst_of(cell_id: str, changes: Sequence[Change], notes: list[str]) -> CellVerdict:
    def rank(change: Change) -> tuple[float, float]:
        if change.verdict == "not_comparable" and change.metric in OF_QUALITY:  # noisy timings must not hide that
            return WORST_FIRST.index("slower") + 0.5, 0
        return WORST_FIRST.index(change.verdict), -abs(change.change_percent or 0)

    return CellVerdict(**dict(min(changes, key=rank)), id=cell_id, metrics=list(changes), notes=notes)


def by_status(before: Result, after: Result) -> CellVerdict | None:
    """The verdict where the statuses alone decide it; None where both passed."""
    why = [f"{side}: {r.status}, {r.reason}" for side, r in (("baseline", before), ("candidate", after)) if r.reason]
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
        notes=why[1:] if both_skipped else why,
        skipped_in_both=both_skipped,
        baseline_status=before.status,
    )


def paired_readings(
    before: Result,
    after: Result,
    chosen: Sequence[str],
    notes: list[str],
    threshold: float = 0,
    max_quality_loss: float | None = None,
) -> tuple[list[tuple[Reading, Reading]], list[Change]]:
    """The metrics that both results have, and a verdict for each that no statistics can compare."""
    readings, refused = [], []
    modes = {round_.isolation for result in (before, after) for round_ in result.rounds}
    for request in dict.fromkeys(metrics_to_judge(before, chosen) + metrics_to_judge(after, chosen)):
        metric, ways = split_direction(request)[0], directions(request, before, after)
        a, b = (read(result, with_direction(metric, True in ways)) for result in (before, after))
        if not a and not b:
            continue
        if change := _in_points(before, after, metric, max_quality_loss) or _in_users(a, b, threshold):
            refused.append(change)
            continue
        if not b and metric in after.recorded:
            notes.append(f"{metric} is no longer a finite number")
            refused.append(Change(verdict="newly_failing", metric=metric))
            continue
        if not a or not b:
            notes.append(f"only the {'baseline' if a else 'candidate'} has {metric}")
        elif metric in OF_QUALITY and not on_the_same_data(before, after):
            notes.append(f"{metric} is not compared between runs on different data")
        elif len(ways) != 1:
            notes.append(ask_for_direction(metric))
        elif depends_on_isolation(metric) and len(modes) > 1:
            notes.append(f"{metric} is not compared between forked and fresh workers; set --isolation on both")
        elif min(a.values + b.values) < 0:
            notes.append(f"{metric} is negative, so a percentage of it means nothing")
            if worse := _plainly_worse(a, b, threshold):
                refused.append(worse)
                continue
        else:
            readings.append((a, b))
            continue
        refused.append(
            Change(verdict="not_comparable", metric=metric, lacks_direction=bool(a and b) and len(ways) != 1)
        )
    if not readings and not refused:
        notes.append(
            f"neither side has {', '.join(chosen) or 'timings'}.{suggestion(''.join(chosen), metrics_of(after))}"
        )
        refused.append(Change(verdict="not_comparable"))
    if (measure := gated_measure(before, after)) and all(change.metric != measure for change in refused):
        unknown = Change(
            verdict="not_comparable",
            metric=measure,
            baseline=before.metrics[measure],
            candidate=after.metrics.get(measure),
        )
        refused.append(_in_points(before, after, measure, max_quality_loss) or unknown)
    return readings, refused


def _in_points(before: Result, after: Result, metric: str, limit: float | None) -> Change | None:
    if not (values := comparable_values(before, after, metric)):
        return None
    points = OF_QUALITY[metric].points
    assert after.quality and points
    lost = points(*values)
    return Change(
        verdict="quality_lost" if lost > (after.quality.limit if limit is None else limit) + 1e-9 else "same",
        metric=metric,
        unit=OF_QUALITY[metric].unit,
        higher_is_better=OF_QUALITY[metric].better == "higher",
        baseline=values[0],
        candidate=values[1],
        points_lost=lost,
        method="points",
    )


def _in_users(before: Reading | None, after: Reading | None, threshold: float) -> Change | None:
    """A search ends between two whole numbers, so one user more or less may be no change at all."""
    if not before or not after or after.metric != "capacity_users" or not min(before.values + after.values):
        return None
    old, new = before.values[0], after.values[0]
    change = judge(before, after, threshold, math.log(new / old), significant=abs(new - old) > 1)
    change.method = "threshold"
    return change


def _plainly_worse(before: Reading, after: Reading, threshold: float) -> Change | None:
    """For values without logarithms: all are worse than all of the baseline's, by the threshold's share of its size."""
    sign = -1 if after.higher_is_better else 1
    gap = min(sign * value for value in after.values) - max(sign * value for value in before.values)
    if gap <= abs(before.typical) * threshold / 100:
        return None
    return Change(
        verdict="slower",
        metric=after.metric,
        unit=after.unit,
        higher_is_better=after.higher_is_better,
        baseline=before.typical,
        candidate=after.typical,
        method="threshold",
    )


def what_changed(before: Result, after: Result) -> list[str]:
    """Whatever else differs between two results, which a reader of the verdict must know."""
    notes = []
    for name, phrase in {
        "device": "on",
        "device_name": "on",
        "precision": "in",
        "provider": "on",
        "server": "on",
        "threads": "with threads:",
    }.items():
        old, new = (getattr(result.ran, name) or getattr(result, name, None) for result in (before, after))
        if old and new and old != new:
            notes.append(f"now runs {phrase} {new}, was {old}")
    if before.ran.model and after.ran.model and before.ran.model != after.ran.model:
        notes.append(f"the server now answers as {after.ran.model}, was {before.ran.model}")
    if before.weights_digest != after.weights_digest:
        notes.append("the weights changed")
    if not on_the_same_data(before, after):
        notes.insert(
            0,
            f"the data changed, so accuracy is compared on the {len(shared):,} samples that both were scored on"
            if (shared := shared_outcomes(before, after))
            else "the two were not scored on the same samples, so their quality is not compared",
        )
    if "random" in (before.spec.weights, after.spec.weights) and "weights=random" not in after.id:
        notes.append("the baseline has random weights")
    return notes


def _facts(system: System) -> dict[str, str | None]:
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


def system_differences(before: System, after: System) -> list[Difference]:
    old, new = _facts(before), _facts(after)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return [Difference(name=name, before=old.get(name), after=new.get(name)) for name in changed]


def hardware_differences(before: System, after: System) -> list[Difference]:
    """A GPU that is no longer seen is none: that is a broken driver or a wrong wheel, which the gate must catch."""
    found = [each for each in system_differences(before, after) if each.name in ("CPU", "cores", "GPU", "machine")]
    names, has_gpus = {each.name for each in found}, (bool(before.gpus), bool(after.gpus))
    if has_gpus == (True, False) and before.memory_gb == after.memory_gb:
        names.discard("machine")  # whose digest changes where a card has left the bus
    return [] if names == {"GPU"} and not all(has_gpus) else found
