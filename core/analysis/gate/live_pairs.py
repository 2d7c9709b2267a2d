"""Judges live pairs. The pair is the statistical unit, and the verdict is looked at only a few times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from veribench.core.analysis.gate import significance
from veribench.core.analysis.gate.stored_runs import Gate
from veribench.core.analysis.gate.verdicts import (
    CellVerdict,
    Change,
    by_status,
    judge,
    memory_rises,
    paired_readings,
    what_changed,
    worst_of,
)
from veribench.core.analysis.metrics.readings import Reading, figures_of
from veribench.core.schema import Result

FEWEST_PAIRS = 5
MOST_PAIRS = 14

# A slice's median for each series; the round's own samples are under "".
Slice = dict[str, float]
# One pair of live workers: the baseline's and the candidate's slice from each turn.
Pair = list[tuple[Slice, Slice]]


@dataclass(frozen=True)
class Schedule:
    """After how many pairs the verdict is looked at. The looks share one budget of false alarms."""

    fewest: int = FEWEST_PAIRS
    most: int = MOST_PAIRS
    cells: int = 1

    @property
    def looks(self) -> list[int]:
        return sorted({round(self.fewest * (self.most / self.fewest) ** (step / 3)) for step in range(4)})

    def alpha(self, metrics: int) -> float:
        """Two-sided, so that a false `slower` has a chance of at most significance.ALPHA in all."""
        return min(significance.ALPHA, 2 * significance.ALPHA / (len(self.looks) * self.cells * metrics))


def judge_pairs(before: Result, after: Result, pairs: Sequence[Pair], gate: Gate, schedule: Schedule) -> CellVerdict:
    cell = by_status(before, after) or _measured(before, after, pairs, gate, schedule)
    cell.baseline_id = before.id if before.id != after.id else None
    cell.pairs = len(pairs)
    return cell


def _measured(before: Result, after: Result, pairs: Sequence[Pair], gate: Gate, schedule: Schedule) -> CellVerdict:
    notes = what_changed(before, after)
    if before.workload != after.workload:
        notes.append("the two sides do different workloads")
    readings, changes = paired_readings(before, after, gate.metrics, notes, gate.threshold, gate.max_quality_loss)
    for a, b in readings:
        differences = log_ratios(before, after, a, b, pairs)
        if len(differences) < 2 or gate.plain_threshold:
            change = judge(a, b, gate.threshold, median(differences))
            change.method = "threshold"
        else:
            change = _tested(a, b, differences, gate.threshold, schedule.alpha(len(readings)))
        changes.append(change)
    return worst_of(after.id, changes, [*notes, *memory_rises(before, after, gate.metrics)])


def _tested(a: Reading, b: Reading, differences: list[float], threshold: float, alpha: float) -> Change:
    estimate = significance.mean_of(differences)
    change = judge(a, b, threshold, estimate.change, estimate.interval(alpha), estimate.p_value < alpha)
    change.method = "pairs"
    return change


def log_ratios(before: Result, after: Result, a: Reading, b: Reading, pairs: Sequence[Pair]) -> list[float]:
    """One logarithm of candidate over baseline for each pair, from neighbouring slices where there are any."""
    old, new = figures_of(before).get(a.metric), figures_of(after).get(b.metric)
    by_pair = []
    if old and new and new.percentile in (None, 50):
        for pair in pairs:
            times = [(x.get(old.series or ""), y.get(new.series or "")) for x, y in pair]
            if ratios := [math.log(new.value(y) / old.value(x)) for x, y in times if x and y]:
                by_pair.append(median(ratios))
    return by_pair or [y - x for x, y in zip(a.logs, b.logs, strict=False)]
