"""Compares two stored runs, cell by cell, with false alarms controlled over the whole matrix."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median

from veribench.core.analysis.gate import significance
from veribench.core.analysis.gate.drift import CAUTIOUS, Drift, drift_between
from veribench.core.analysis.gate.verdicts import (
    CellVerdict,
    Change,
    Comparison,
    by_status,
    judge,
    memory_rises,
    paired_readings,
    system_differences,
    what_changed,
    worst_of,
)
from veribench.core.analysis.metrics.readings import Reading, family_of, figures_of, read
from veribench.core.common.formatting import counted
from veribench.core.schema import HistoryEntry, Result, Run
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.cell_id import options

# MERGED: Cells that only the baseline has, and where they went. An id holds the device, so losing one renames cells.


MOST_NAMED = 3


class Moves:
    def __init__(self, baseline: Run, candidate: Run) -> None:
        known = {result.id for result in baseline.results}
        self._twins: defaultdict[tuple[object, ...], list[Result]] = defaultdict(list)
        self._new_devices: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for result in candidate.results:
            if result.id not in known:
                self._twins[_but_for_device_and_precision(result)].append(result)
                self._new_devices[result.framework, *result.model_key].add(result.device)
        before, after = ({kind_of_device(gpu.device) for gpu in run.system.gpus} for run in (baseline, candidate))
        self._lost_kinds = before - after

    def verdict(self, before: Result) -> CellVerdict:
        twins = self._twins[_but_for_device_and_precision(before)]
        moved = (each for each in twins if (each.device, each.precision) != (before.device, before.precision))
        notes = [f"now runs on {each.device} in {each.precision}, as {each.id}" for each in islice(moved, MOST_NAMED)]
        if before.status == "PASS" and (change := self._lost_device(before)):
            return CellVerdict(id=before.id, verdict="device_changed", notes=notes or [change])
        return CellVerdict(id=before.id, verdict="missing", notes=notes, skipped_in_both=before.status == "SKIP")

    def _lost_device(self, before: Result) -> str | None:
        """A CPU's default batches, precisions and even models are not a GPU's, so there may be no twin."""
        kind = kind_of_device(before.device)
        if kind in self._lost_kinds:
            return f"it ran on {before.device}, which the candidate's system no longer sees"
        now = self._new_devices[before.framework, *before.model_key]
        if kind != "cpu" and now and kind not in map(kind_of_device, now):
            return f"the model now runs on {', '.join(sorted(now))}, and ran on {before.device}"
        return None


def _but_for_device_and_precision(result: Result) -> tuple[object, ...]:
    return result.framework, result.model_key, result.variant, result.batch_size, *options(result.spec)


RECENT_RUNS = 20
FEWEST_RUNS_TO_TRUST = 4
MOST_ROUNDS = 50


@dataclass(frozen=True)
class Gate:
    threshold: float = 5.0
    metrics: Sequence[str] = ()
    plain_threshold: bool = False
    max_quality_loss: float | None = None  # by default, the candidate's own


@dataclass
class _Test:
    cell: str
    family: str
    before: Reading
    after: Reading
    between: significance.Variance | None
    other_runs: int  # of the cell, in the history
    is_timed: bool
    drift: Drift | None
    rounds_to_settle: int | None = None

    @property
    def run_variance(self) -> significance.Variance | None:
        """What a whole run adds to the noise of its rounds. A short history says too little to replace caution."""
        if not self.is_timed or (self.between and not self.drift and self.other_runs >= FEWEST_RUNS_TO_TRUST):
            return self.between
        known = filter(None, [self.between, self.drift.variance if self.drift else CAUTIOUS])
        return max(known, key=lambda each: each.value)

    @property
    def allowance(self) -> float:
        """The most of the metric's change, in logarithms, that the machine may explain."""
        of_the_time = self.drift.allowance if self.drift and self.is_timed else 0
        return -of_the_time if self.after.higher_is_better else of_the_time


def compare_runs(baseline: Run, candidate: Run, gate: Gate, history: Iterable[HistoryEntry] = ()) -> Comparison:
    old, new = ({result.id: result for result in run.results} for run in (baseline, candidate))
    earlier, moves = _other_results(history, baseline, candidate), Moves(baseline, candidate)
    cells: dict[str, CellVerdict] = {}
    tests: list[_Test] = []
    changes: dict[str, list[Change]] = {}
    notes: dict[str, list[str]] = {}
    for name in old | new:
        if decided := _without_statistics(old.get(name), new.get(name), moves):
            cells[name] = decided
            continue
        notes[name] = what_changed(old[name], new[name])
        readings, changes[name] = paired_readings(
            old[name], new[name], gate.metrics, notes[name], gate.threshold, gate.max_quality_loss
        )
        notes[name] += memory_rises(old[name], new[name], gate.metrics)
        others = [entry for entry in earlier[name] if entry.workload == old[name].workload]
        drift = drift_between(old[name], new[name], candidate.system.cpu.cores)
        for a, b in readings:
            between, is_timed = _between_runs(others, a, baseline), _is_timed(new[name], b)
            tests.append(_Test(name, family_of(new[name], b.metric), a, b, between, len(others), is_timed, drift))
    for test, change in zip(tests, _judge_all(tests, gate), strict=True):
        changes[test.cell].append(change)
        if change.verdict == "inconclusive" and test.drift and abs(test.allowance) > _limit(gate):
            note = f"the machine's speed changed, which widens the interval: {test.drift.cause}"
            notes[test.cell] += [] if note in notes[test.cell] else [note]
    cells |= {name: worst_of(name, found, notes[name]) for name, found in changes.items()}
    for test in tests:
        if test.rounds_to_settle and (cell := cells[test.cell]).verdict == "inconclusive":
            cell.rounds_to_settle = max(test.rounds_to_settle, cell.rounds_to_settle or 0)
    ordered = [cells[name] for name in old | new]
    return Comparison(
        baseline=baseline.run_id,
        candidate=candidate.run_id,
        threshold_percent=gate.threshold,
        cells=ordered,
        runs=(baseline, candidate),
        system_differences=system_differences(baseline.system, candidate.system),
        notes=_general_notes(ordered, tests, gate) + _about_the_runs(baseline, candidate),
    )


def _without_statistics(before: Result | None, after: Result | None, moves: Moves) -> CellVerdict | None:
    if before and not after:
        return moves.verdict(before)
    assert after
    if not before:
        notes = [f"{after.status}, {after.reason}"] if after.reason else []
        return CellVerdict(id=after.id, verdict="added", notes=notes)
    if decided := by_status(before, after):
        return decided
    if before.workload != after.workload or before.headline != after.headline or _settings_differ(before, after):
        why = "the workload differs: its shapes, input values, token counts, steps or the benchmark's version"
        if before.recipe != after.recipe:
            why = "the workload differs: the int8 recipe changed, so this is another model"
        return CellVerdict(id=after.id, verdict="not_comparable", notes=[why])
    return None


def _settings_differ(before: Result, after: Result) -> bool:
    """A single number that the user gives an input, such as a length, is not in the workload's digest."""
    return any(old.value != new.value for old, new in zip(before.inputs or [], after.inputs or [], strict=False))


def _other_results(history: Iterable[HistoryEntry], baseline: Run, candidate: Run) -> dict[str, list[HistoryEntry]]:
    found: defaultdict[str, dict[str, HistoryEntry]] = defaultdict(dict)
    for entry in history:
        usable = entry.status == "PASS" and entry.machine == baseline.system.machine and not entry.paired_with
        if usable and entry.run_id not in (baseline.run_id, candidate.run_id):
            found[entry.id][entry.run_id] = entry
    return defaultdict(list, {name: sorted(runs.values(), key=lambda e: e.time) for name, runs in found.items()})


def _is_timed(result: Result, reading: Reading) -> bool:
    """Return whether the metric follows the machine's speed, as memory or an error does not."""
    return reading.metric in figures_of(result) or reading.unit in ("ms", "s") or reading.unit.endswith("/s")


def _limit(gate: Gate) -> float:
    return math.log1p(gate.threshold / 100)


def _between_runs(others: list[HistoryEntry], reading: Reading, baseline: Run) -> significance.Variance | None:
    """Runs since the baseline stand apart: they may hold the very change that is being judged."""
    alike = [(entry.time, found.logs) for entry in others if (found := read(entry, reading.request))]
    earlier = [logs for time, logs in alike if not baseline.started_at or time <= baseline.started_at]
    later = [logs for _, logs in alike[len(earlier) :]]
    return significance.between_runs([*earlier[-RECENT_RUNS:], reading.logs], later[-RECENT_RUNS:])


def _judge_all(tests: list[_Test], gate: Gate) -> list[Change]:
    within = [significance.pooled_variance([test.before.logs, test.after.logs]) for test in tests]
    tested = [] if gate.plain_threshold else [i for i, variance in enumerate(within) if variance.df]
    # Timings are alike enough to share a prior. Memory, say, is not like them.
    families: defaultdict[str, list[int]] = defaultdict(list)
    for i in tested:
        families[tests[i].family if gate.metrics else ""].append(i)
    for members in families.values():
        for i, variance in zip(members, significance.moderate([within[i] for i in members]), strict=True):
            within[i] = variance
    estimates = {
        i: significance.difference(tests[i].before.logs, tests[i].after.logs, within[i], tests[i].run_variance)
        for i in tested
    }
    unexplained = {i: _unexplained(estimates[i], tests[i].allowance) for i in tested}
    significant = dict(zip(tested, significance.holm([unexplained[i].p_value for i in tested]), strict=True))
    changes = []
    for i, test in enumerate(tests):
        if estimate := estimates.get(i):
            low, high = estimate.interval()
            interval = low - max(0, test.allowance), high - min(0, test.allowance)
            is_shown = significant[i] and abs(unexplained[i].change) > _limit(gate)
            change = judge(test.before, test.after, gate.threshold, estimate.change, interval, is_shown)
            change.method = "rounds+history" if test.between else "rounds"
            if change.verdict == "inconclusive":
                test.rounds_to_settle = _rounds_to_settle(test, within[i], estimate.change, gate.threshold)
        else:
            change = judge(test.before, test.after, gate.threshold, test.after.level - test.before.level)
            change.method = "threshold"
        changes.append(change)
    return changes


def _unexplained(estimate: significance.Estimate, allowance: float) -> significance.Estimate:
    """Return the least change that remains if the machine caused anything from none to all of the allowance."""
    return replace(estimate, change=median([0, estimate.change, estimate.change - allowance]))


def _rounds_to_settle(test: _Test, within: significance.Variance, change: float, threshold: float) -> int | None:
    """Rounds a side that would tell this change from none, or from the threshold. None if too many."""
    wanted_variance = (max(abs(change), math.log1p(threshold / 100)) / 3.5) ** 2
    room = wanted_variance - 2 * (test.run_variance.value if test.run_variance else 0) - test.allowance**2
    rounds = max(math.ceil(2 * within.value / room), 2 * len(test.after.values)) if room > 0 else math.inf
    return int(rounds) if rounds <= MOST_ROUNDS else None


def _general_notes(cells: list[CellVerdict], tests: list[_Test], gate: Gate) -> list[str]:
    notes = []
    if moved := sum(cell.verdict == "device_changed" for cell in cells):
        notes.append(f"The device changed for {counted(moved, 'cell')}: check the driver, the wheel and --device.")
    measured = [cell for cell in cells if cell.change_percent is not None]
    if gate.plain_threshold:
        notes.append("Judged by the plain threshold, as asked: noise is not taken into account.")
    elif plain := sum(any(change.method == "threshold" for change in cell.metrics) for cell in measured):
        notes.append(
            f"{plain} of {len(measured)} cells have one round or one value a side, so the plain threshold judged "
            "them: noise is not taken into account. Timings need --rounds 3."
        )
    unsure = {cell.id for cell in measured if cell.verdict == "inconclusive" and cell.method != "threshold"}
    if cautious := {test.cell for test in tests if test.run_variance is CAUTIOUS and test.cell in unsure}:
        notes.append(
            f"Nothing recorded the machine's own speed for {counted(len(cautious), 'cell')}, so whole runs are taken "
            "to vary by 5%. A longer history, or live pairs (--baseline, --candidate), give a narrower interval."
        )
    worse = [(-1 if cell.higher_is_better else 1) * (cell.change_percent or 0) for cell in measured]
    if len(worse) > 1 and not any(cell.method == "rounds+history" for cell in measured):
        shift = median(worse)
        along = sum(value * shift > 0 and abs(value) > abs(shift) / 3 for value in worse)
        if abs(shift) > gate.threshold / 2 and along >= 0.9 * len(worse):
            notes.append(f"All cells moved together, by about {abs(shift):.0f}%: the machine may be the cause.")
    return notes


def _about_the_runs(*runs: Run) -> list[str]:
    same = ["Both names lead to the same run."] if runs[0] == runs[1] else []
    return same + [
        f"Run {run.run_id} is unfinished: {len(run.pending)} cells were not measured." for run in runs if run.pending
    ]
