"""Compares two stored runs cell by cell, and controls the rate of false alarms over all the cells together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median

from veribench.core.analysis import significance
from veribench.core.analysis.gate.drift import ASSUMED_RUN_VARIANCE, Drift, drift_between
from veribench.core.analysis.gate.result_pair import ResultPair, changed_sizes
from veribench.core.analysis.gate.verdicts import (
    CellVerdict,
    Change,
    Comparison,
    add_layer_changes,
    judge_change,
    system_differences,
    verdict_from_statuses,
    worst_verdict,
)
from veribench.core.analysis.metrics.layer_blame import layers_to_blame
from veribench.core.analysis.metrics.readings import MetricReading, metric_family, read_metric, timed_figures
from veribench.core.common.formatting import pluralize
from veribench.core.schema import HistoryEntry, Result, Run
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.cell_id import option_labels

RECENT_RUNS = 20  # of the history, on each side of the baseline, that the variance between runs is taken from
MIN_TRUSTED_RUNS = 4  # with fewer in the history, their variance does not replace the assumed one
MAX_SUGGESTED_ROUNDS = 50
MAX_REPLACEMENTS_NAMED = 3


@dataclass(frozen=True)
class GateSettings:
    """The user's settings for a comparison: what is judged, and how large a regression may be."""

    threshold: float = 5.0  # in percent
    metrics: Sequence[str] = ()  # by default, each cell's gated figures
    plain_threshold: bool = False  # judge by the threshold alone, with no statistical test
    max_quality_loss: float | None = None  # by default, the limit that the candidate was run with

    @property
    def log_threshold(self) -> float:
        """Return the threshold as a change in logarithms."""
        return significance.log_change(self.threshold)


class _MissingCells:
    """Explains the cells that only the baseline has. An id holds the device, so losing a device renames cells."""

    def __init__(self, baseline: Run, candidate: Run) -> None:
        known = {result.id for result in baseline.results}
        self._replacements: defaultdict[tuple[object, ...], list[Result]] = defaultdict(list)
        self._new_devices: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for result in candidate.results:
            if result.id not in known:
                self._replacements[_key_ignoring_device_and_precision(result)].append(result)
                self._new_devices[result.framework, *result.model_key].add(result.device)
        before, after = ({kind_of_device(gpu.device) for gpu in run.system.gpus} for run in (baseline, candidate))
        self._lost_kinds = before - after

    def verdict(self, before: Result) -> CellVerdict:
        """Return `device_changed` for a passing cell that lost its device, and otherwise `missing`."""
        replacements = self._replacements[_key_ignoring_device_and_precision(before)]
        moved = (cell for cell in replacements if (cell.device, cell.precision) != (before.device, before.precision))
        notes = [
            f"now runs on {cell.device} in {cell.precision}, as {cell.id}"
            for cell in islice(moved, MAX_REPLACEMENTS_NAMED)
        ]
        if before.status == "PASS" and (change := self._describe_lost_device(before)):
            return CellVerdict(id=before.id, verdict="device_changed", notes=notes or [change])
        return CellVerdict(id=before.id, verdict="missing", notes=notes, skipped_in_both=before.status == "SKIP")

    def _describe_lost_device(self, before: Result) -> str | None:
        """Return a note if the candidate no longer uses the cell's kind of device.

        A CPU's default batch sizes, precisions and even models are not a GPU's, so the cell may have no replacement.
        """
        kind = kind_of_device(before.device)
        if kind in self._lost_kinds:
            return f"it ran on {before.device}, which the candidate's system no longer sees"
        devices = self._new_devices[before.framework, *before.model_key]
        if kind != "cpu" and devices and kind not in map(kind_of_device, devices):
            return f"the model now runs on {', '.join(sorted(devices))}, and ran on {before.device}"
        return None


def _key_ignoring_device_and_precision(result: Result) -> tuple[object, ...]:
    return result.framework, result.model_key, result.variant, result.batch_size, *option_labels(result.spec)


@dataclass
class _MetricTest:
    """The inputs to the statistical test of one metric of one cell."""

    cell: str
    family: str  # tests of one family share a prior for their variance
    before: MetricReading
    after: MetricReading
    between: significance.Variance | None  # the variance between runs, from the history
    other_runs: int  # of the cell, in the history
    is_timed: bool
    drift: Drift | None
    rounds_to_settle: int | None = None

    @property
    def run_variance(self) -> significance.Variance | None:
        """Return the variance that a whole run adds to the noise of its rounds.

        For a timing, it is at least the variance of the machine's recorded speed. If that was not recorded and the
        history is short, it is at least the assumed variance.
        """
        if not self.is_timed or (self.between and not self.drift and self.other_runs >= MIN_TRUSTED_RUNS):
            return self.between
        known = filter(None, [self.between, self.drift.variance if self.drift else ASSUMED_RUN_VARIANCE])
        return max(known, key=lambda variance: variance.value)

    @property
    def allowance(self) -> float:
        """Return the most of the metric's change, in logarithms, that the machine's drift may explain."""
        time_allowance = self.drift.allowance if self.drift and self.is_timed else 0
        return -time_allowance if self.after.higher_is_better else time_allowance


def compare_runs(baseline: Run, candidate: Run, gate: GateSettings, history: Iterable[HistoryEntry] = ()) -> Comparison:
    """Return the verdict on each cell of either run. `history` shows how much whole runs vary on this machine."""
    old, new = ({result.id: result for result in run.results} for run in (baseline, candidate))
    history_by_cell, missing = _history_by_cell(history, baseline, candidate), _MissingCells(baseline, candidate)
    cells: dict[str, CellVerdict] = {}
    tests: list[_MetricTest] = []
    changes: dict[str, list[Change]] = {}
    notes: dict[str, list[str]] = {}
    for name in old | new:
        if decided := _verdict_without_test(old.get(name), new.get(name), missing, gate):
            cells[name] = decided
            continue
        results = ResultPair(old[name], new[name])
        matched = results.match_metrics(gate.metrics, gate.threshold, gate.max_quality_loss)
        changes[name] = matched.changes
        notes[name] = [*results.describe_differences(), *matched.notes, *results.describe_memory_rises(gate.metrics)]
        entries = [entry for entry in history_by_cell[name] if entry.workload == old[name].workload]
        drift = drift_between(old[name], new[name], candidate.system.cpu.cores)
        for before, after in matched.readings:
            between, is_timed = _between_run_variance(entries, before, baseline), _is_timed(new[name], after)
            family = metric_family(new[name], after.metric)
            tests.append(_MetricTest(name, family, before, after, between, len(entries), is_timed, drift))
    for test, change in zip(tests, _judge_all(tests, gate), strict=True):
        changes[test.cell].append(change)
        if change.verdict == "inconclusive" and test.drift and abs(test.allowance) > gate.log_threshold:
            note = f"the machine's speed changed, which widens the interval: {test.drift.cause}"
            if note not in notes[test.cell]:
                notes[test.cell].append(note)
    cells |= {name: worst_verdict(name, cell_changes, notes[name]) for name, cell_changes in changes.items()}
    for name in changes:
        add_layer_changes(cells[name], old[name], new[name])
    for test in tests:
        cell = cells[test.cell]
        if test.rounds_to_settle and cell.verdict == "inconclusive":
            cell.rounds_to_settle = max(test.rounds_to_settle, cell.rounds_to_settle or 0)
    ordered = [cells[name] for name in old | new]
    has_new_model = any(
        changed_sizes(old[name], new[name]) or layers_to_blame(cells[name].layers or []) for name in changes
    )
    return Comparison(
        baseline=baseline.run_id,
        candidate=candidate.run_id,
        threshold_percent=gate.threshold,
        cells=ordered,
        runs=(baseline, candidate),
        system_differences=system_differences(baseline.system, candidate.system),
        notes=_general_notes(ordered, tests, gate, has_new_model) + _notes_on_runs(baseline, candidate),
    )


def _verdict_without_test(
    before: Result | None, after: Result | None, missing: _MissingCells, gate: GateSettings
) -> CellVerdict | None:
    """Return the verdict on a cell that is missing, new, failed, skipped or has another workload, or else None."""
    if before and not after:
        return missing.verdict(before)
    assert after
    if not before:
        notes = [f"{after.status}, {after.reason}"] if after.reason else []
        return CellVerdict(id=after.id, verdict="added", notes=notes)
    if decided := verdict_from_statuses(before, after):
        return decided
    if before.workload != after.workload or before.headline != after.headline or _settings_differ(before, after):
        reason = "the workload differs: its shapes, input values, token counts, steps or the benchmark's version"
        if before.recipe != after.recipe:
            reason = "the workload differs: the int8 recipe changed, so this is another model"
        elif before.spec.data and after.spec.data and (before.batches or after.batches):
            return _verdict_on_other_batches(before, after, gate)
        return CellVerdict(id=after.id, verdict="not_comparable", notes=[reason])
    return None


def _verdict_on_other_batches(before: Result, after: Result, gate: GateSettings) -> CellVerdict:
    """Return the verdict on results that timed different batches of the user's data. Only quality can be judged."""
    results = ResultPair(before, after)
    reason = "the workload differs: the two were not timed on the same batches, so their speed is not compared"
    old, new = before.spec.data, after.spec.data
    if old and new and old.rows == new.rows and old.samples != new.samples:
        reason += (
            f". One drew {old.samples:,} samples and the other {new.samples:,}, through --max-samples or because an "
            "int8 cell kept some apart, which --calibration avoids"
        )
    changes = [Change(verdict="not_comparable"), *results.quality_changes(gate.max_quality_loss)]
    return worst_verdict(after.id, changes, [reason, *results.describe_differences()])


def _settings_differ(before: Result, after: Result) -> bool:
    """Return whether a single number given to an input, such as a length, differs. The workload's digest omits it."""
    return any(old.value != new.value for old, new in zip(before.inputs or [], after.inputs or [], strict=False))


def _history_by_cell(history: Iterable[HistoryEntry], baseline: Run, candidate: Run) -> dict[str, list[HistoryEntry]]:
    """Return each cell's passing entries from other runs on the baseline's machine, in order of time."""
    by_cell: defaultdict[str, dict[str, HistoryEntry]] = defaultdict(dict)
    for entry in history:
        usable = entry.status == "PASS" and entry.machine == baseline.system.machine and not entry.paired_with
        if usable and entry.run_id not in (baseline.run_id, candidate.run_id):
            by_cell[entry.id][entry.run_id] = entry
    return defaultdict(
        list, {name: sorted(runs.values(), key=lambda entry: entry.time) for name, runs in by_cell.items()}
    )


def _is_timed(result: Result, reading: MetricReading) -> bool:
    """Return whether the metric depends on the machine's speed, as a latency does and memory does not."""
    return reading.metric in timed_figures(result) or reading.unit in ("ms", "s") or reading.unit.endswith("/s")


def _between_run_variance(
    entries: list[HistoryEntry], reading: MetricReading, baseline: Run
) -> significance.Variance | None:
    """Return the variance between the runs of one metric in the history, or None if the history does not show it.

    Runs since the baseline are a period of their own, since they may hold the very change that is being judged.
    """
    runs = [(entry.time, other.logs) for entry in entries if (other := read_metric(entry, reading.request))]
    earlier = [logs for time, logs in runs if not baseline.started_at or time <= baseline.started_at]
    later = [logs for _, logs in runs[len(earlier) :]]
    return significance.between_run_variance([*earlier[-RECENT_RUNS:], reading.logs], later[-RECENT_RUNS:])


def _judge_all(tests: list[_MetricTest], gate: GateSettings) -> list[Change]:
    """Return the verdict of each test, with Holm's correction over them all.

    An inconclusive test also gets its `rounds_to_settle`.
    """
    within = [significance.pooled_variance([test.before.logs, test.after.logs]) for test in tests]
    tested = [] if gate.plain_threshold else [i for i, variance in enumerate(within) if variance.df]
    # Timings are alike enough to share a prior. Memory, say, is not like them.
    families: defaultdict[str, list[int]] = defaultdict(list)
    for i in tested:
        families[tests[i].family if gate.metrics else ""].append(i)
    for members in families.values():
        for i, variance in zip(members, significance.moderate_variances([within[i] for i in members]), strict=True):
            within[i] = variance
    estimates = {
        i: significance.estimate_difference(tests[i].before.logs, tests[i].after.logs, within[i], tests[i].run_variance)
        for i in tested
    }
    unexplained = {i: _without_drift(estimates[i], tests[i].allowance) for i in tested}
    significant = dict(zip(tested, significance.holm([unexplained[i].p_value for i in tested]), strict=True))
    changes = []
    for i, test in enumerate(tests):
        if estimate := estimates.get(i):
            low, high = estimate.interval()
            interval = low - max(0, test.allowance), high - min(0, test.allowance)
            is_significant = significant[i] and abs(unexplained[i].change) > gate.log_threshold
            change = judge_change(test.before, test.after, gate.threshold, estimate.change, interval, is_significant)
            change.method = "rounds+history" if test.between else "rounds"
            if change.verdict == "inconclusive":
                test.rounds_to_settle = _rounds_to_settle(test, within[i], estimate.change, gate)
        else:
            change = judge_change(test.before, test.after, gate.threshold, test.after.level - test.before.level)
            change.method = "threshold"
        changes.append(change)
    return changes


def _without_drift(estimate: significance.Estimate, allowance: float) -> significance.Estimate:
    """Return the least change that remains if the machine caused anything from none to all of the allowance."""
    return replace(estimate, change=median([0, estimate.change, estimate.change - allowance]))


def _rounds_to_settle(
    test: _MetricTest, within: significance.Variance, change: float, gate: GateSettings
) -> int | None:
    """Return the rounds per side that would tell this change from none, or from the threshold. None means too many."""
    wanted_variance = (max(abs(change), gate.log_threshold) / 3.5) ** 2
    variance_left = wanted_variance - 2 * (test.run_variance.value if test.run_variance else 0) - test.allowance**2
    if variance_left <= 0:
        return None
    rounds = max(math.ceil(2 * within.value / variance_left), 2 * len(test.after.values))
    return rounds if rounds <= MAX_SUGGESTED_ROUNDS else None


def _general_notes(
    cells: list[CellVerdict], tests: list[_MetricTest], gate: GateSettings, has_new_model: bool
) -> list[str]:
    """Return the notes that concern the whole comparison. A change in a model clears the machine of suspicion."""
    notes = []
    if moved := sum(cell.verdict == "device_changed" for cell in cells):
        notes.append(f"The device changed for {pluralize(moved, 'cell')}: check the driver, the wheel and --device.")
    measured = [cell for cell in cells if cell.change_percent is not None]
    if gate.plain_threshold:
        notes.append("Judged by the plain threshold, as asked: noise is not taken into account.")
    elif plain := sum(any(change.method == "threshold" for change in cell.metrics) for cell in measured):
        notes.append(
            f"{plain} of {len(measured)} cells have one round or one value a side, so the plain threshold judged "
            "them: noise is not taken into account. Timings need --rounds 3."
        )
    inconclusive = {cell.id for cell in measured if cell.verdict == "inconclusive" and cell.method != "threshold"}
    assumed = inconclusive & {test.cell for test in tests if test.run_variance is ASSUMED_RUN_VARIANCE}
    if assumed:
        notes.append(
            f"Nothing recorded the machine's own speed for {pluralize(len(assumed), 'cell')}, so whole runs are taken "
            "to vary by 5%. A longer history, or live pairs (--baseline, --candidate), give a narrower interval."
        )
    slowdowns = [(-1 if cell.higher_is_better else 1) * (cell.change_percent or 0) for cell in measured]
    if len(slowdowns) > 1 and not has_new_model and not any(cell.method == "rounds+history" for cell in measured):
        shift = median(slowdowns)
        moved_together = sum(value * shift > 0 and abs(value) > abs(shift) / 3 for value in slowdowns)
        if abs(shift) > gate.threshold / 2 and moved_together >= 0.9 * len(slowdowns):
            notes.append(f"All cells moved together, by about {abs(shift):.0f}%: the machine may be the cause.")
    return notes


def _notes_on_runs(baseline: Run, candidate: Run) -> list[str]:
    """Return a note if the two runs are the same, and one for each run that is unfinished."""
    notes = ["Both names lead to the same run."] if baseline == candidate else []
    for run in (baseline, candidate):
        if run.pending:
            notes.append(f"Run {run.run_id} is unfinished: {len(run.pending)} cells were not measured.")
    return notes
