"""Finds lasting steps (change points) in the history of each cell on each machine, and newer slowdowns."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from veribench.core.analysis.gate.result_pair import ResultPair
from veribench.core.analysis.gate.stored_runs import GateSettings
from veribench.core.analysis.gate.verdicts import Change, SystemDifference, judge_change, system_differences
from veribench.core.analysis.metrics.readings import (
    MetricReading,
    directed_metric,
    log_level,
    metrics_to_judge,
    read_metric,
)
from veribench.core.analysis.significance import log_change
from veribench.core.schema import HistoryEntry

import numpy as np

MIN_RUNS_PER_LEVEL = 3  # one or two runs out of line are a spike
MIN_SERIES_RUNS = 2 * MIN_RUNS_PER_LEVEL
MIN_NOISE = 0.005
STEP_SIGMAS = 5.5  # a step must be this many standard errors high
MAX_RECENT_RUNS = 5
UNUSUAL_CHANCE = 0.05  # of drawing that many runs from the earlier ones, and finding them all as slow
FIELDS_FROM_FIRST_RUN = (
    "id",
    "machine",
    "machine_name",
    "given_name",
    "run_id",
    "time",
    "tag",
    "commit",
    "has_local_changes",
)


class Step(Change):
    """A lasting change in one metric of one cell, with the run in which it began."""

    id: str
    machine: str | None
    machine_name: str | None
    run_id: str  # the first run at the new level
    time: str
    tag: str | None = None
    commit: str | None = None
    has_local_changes: bool | None = None
    given_name: str | None = None
    previous_run_id: str | None = None
    runs_before: int
    runs_after: int
    latest: bool  # the series is still at this level
    system_differences: list[SystemDifference]
    notes: list[str]


class RecentSlowdown(Change):
    """The newest runs of a series are all slower than those before them, though not yet as a lasting step."""

    id: str
    runs: int
    earlier_runs: int
    is_unusual: bool  # so few of the earlier runs were as slow that noise hardly explains it


def change_points(logs: Sequence[float], threshold: float) -> list[int]:
    """Return the positions at which a series of logarithms moves to a new level and stays there.

    A step counts if it is over `threshold` percent and clear of the noise.
    """
    if len(logs) < MIN_SERIES_RUNS:
        return []
    # These take over a second to import, and every run imports this module.
    import ruptures
    from scipy.ndimage import median_filter

    values = np.asarray(logs)
    # Noise comes from the jumps' upper quartile, since on shared machines it has a heavier tail than the median shows.
    jumps = np.abs(np.diff(values))
    noise = max(float(np.quantile(jumps, 0.75, method="lower")) / 1.63, MIN_NOISE)
    despiked = median_filter(values, size=2 * MIN_RUNS_PER_LEVEL - 1, mode="mirror")
    despiked[-MIN_RUNS_PER_LEVEL:] = _despiked_end(values)
    despiked[:MIN_RUNS_PER_LEVEL] = _despiked_end(values[::-1])
    search = ruptures.KernelCPD(kernel="linear", min_size=MIN_RUNS_PER_LEVEL).fit(despiked / noise)
    edges = [0, *map(int, search.predict(pen=2 * math.log(len(values))))]
    while len(edges) > 2:
        strengths = [
            _step_strength(values[start:edge], values[edge:end], noise, threshold)
            for start, edge, end in zip(edges, edges[1:], edges[2:], strict=False)
        ]
        if min(strengths) >= 1:
            break
        del edges[1 + strengths.index(min(strengths))]
    for index in range(1, len(edges) - 1):
        edges[index] = _refine_edge(values, *edges[index - 1 : index + 2])
    return edges[1:-1]


def _refine_edge(values: np.ndarray, start: int, edge: int, end: int) -> int:
    """Return the position near `edge` with the fewest runs on the wrong side. Smoothing shifts edges towards spikes."""
    is_new = np.abs(values - np.median(values[edge:end])) < np.abs(values - np.median(values[start:edge]))
    nearby = range(max(start + 1, edge - 2), min(end - 1, edge + 2) + 1)
    return min(nearby, key=lambda at: (is_new[start:at].sum() + (~is_new[at:end]).sum(), -at))


def _despiked_end(values: np.ndarray) -> float:
    """Return the one of the last runs that is nearest to the level before them, so that a step needs all to move."""
    last, before = values[-MIN_RUNS_PER_LEVEL:], np.median(values[-MIN_SERIES_RUNS:-MIN_RUNS_PER_LEVEL])
    return float(last[np.abs(last - before).argmin()])


def _step_strength(before: np.ndarray, after: np.ndarray, noise: float, threshold: float) -> float:
    """Return a score that is 1 or more for a step that is both past the threshold and clear of the noise."""
    size = abs(float(np.median(after) - np.median(before)))
    error = noise * math.sqrt(1 / len(before) + 1 / len(after))
    return min(size / (STEP_SIGMAS * error), size / max(log_change(threshold), 1e-9))


def group_into_series(history: Iterable[HistoryEntry]) -> list[list[HistoryEntry]]:
    """Return the passing entries of each cell, workload and machine, in order of time. Live pairs are left out."""
    series: defaultdict[tuple[str | None, ...], dict[str, HistoryEntry]] = defaultdict(dict)
    for entry in history:
        if entry.status == "PASS" and not entry.paired_with:
            series[entry.machine, entry.id, entry.workload][entry.run_id] = entry
    return [sorted(runs.values(), key=lambda entry: entry.time) for runs in series.values()]


def _judged_levels(series: Sequence[HistoryEntry], gate: GateSettings) -> dict[str, list[float | None]]:
    """Return each run's `log_level` for each metric that the gate judges, by its name with its direction."""
    requests = (directed_metric(series, metric) for metric in metrics_to_judge(series[-1], gate.metrics))
    return {request: [log_level(entry, request) for entry in series] for request in requests if request}


def find_changes(series: Sequence[HistoryEntry], gate: GateSettings) -> tuple[list[Step], list[RecentSlowdown]]:
    """Return the steps and the recent slowdowns in one cell's series, for each metric that the gate judges."""
    return changes_in_levels(_judged_levels(series, gate), series.__getitem__, gate.threshold)


def changes_in_levels(
    levels: Mapping[str, Sequence[float | None]], entry_at: Callable[[int], HistoryEntry], threshold: float
) -> tuple[list[Step], list[RecentSlowdown]]:
    """Return a series' steps and recent slowdowns, given each metric's `log_level` in each run, or None if it has none.

    `entry_at` returns the entry at a position. It is called only for a few, so a long history need not be parsed.
    """
    steps, slowdowns = [], []
    for request, metric_levels in levels.items():
        found = _find_metric_steps(metric_levels, entry_at, request, threshold)
        known = [level for level in metric_levels if level is not None]
        steps += found
        if metric_levels[-1] is not None:
            since_last_step = known[-found[-1].runs_after :] if found else known
            slowdowns.append(_recent_slowdown(since_last_step, entry_at(len(metric_levels) - 1), request, threshold))
    return steps, list(filter(None, slowdowns))


def _change_of_median(template: MetricReading, earlier: Sequence[float], later: Sequence[float]) -> Change:
    """Return the change between the medians of two stretches of levels. `template` gives the metric and its unit."""
    old, new = float(np.median(earlier)), float(np.median(later))
    before, after = (replace(template, values=[math.exp(level)]) for level in (old, new))
    return judge_change(before, after, 0, new - old)


def _recent_slowdown(
    levels: Sequence[float], newest: HistoryEntry, request: str, threshold: float
) -> RecentSlowdown | None:
    """Return the most runs at the end that are each over `threshold` percent slower than the median before them."""
    template = read_metric(newest, request)
    assert template
    costs = np.asarray(levels) * (-1 if template.higher_is_better else 1)
    for runs in range(min(MAX_RECENT_RUNS, len(costs) // 2), 0, -1):
        if costs[-runs:].min() - np.median(costs[:-runs]) > log_change(threshold):
            return RecentSlowdown(
                **dict(_change_of_median(template, levels[:-runs], levels[-runs:])),
                id=newest.id,
                runs=runs,
                earlier_runs=len(costs) - runs,
                is_unusual=bool(np.mean(costs[:-runs] >= costs[-runs:].min()) ** runs <= UNUSUAL_CHANCE),
            )
    return None


def _find_metric_steps(
    levels: Sequence[float | None], entry_at: Callable[[int], HistoryEntry], request: str, threshold: float
) -> list[Step]:
    runs = [index for index, level in enumerate(levels) if level is not None]
    known_levels = [level for level in levels if level is not None]
    edges, steps = [0, *change_points(known_levels, threshold), len(known_levels)], []
    for (start, edge), (_, end) in itertools.pairwise(itertools.pairwise(edges)):
        earlier, last_old, first_new = (entry_at(runs[index]) for index in (max(start, edge - 3), edge - 1, edge))
        template = read_metric(last_old, request)
        assert template
        steps.append(
            Step(
                **dict(_change_of_median(template, known_levels[start:edge], known_levels[edge:end])),
                **{name: getattr(first_new, name) for name in FIELDS_FROM_FIRST_RUN},
                previous_run_id=last_old.run_id,
                runs_before=edge - start,
                runs_after=end - edge,
                latest=end == len(known_levels),
                system_differences=system_differences(last_old.system, first_new.system)
                or system_differences(earlier.system, first_new.system),
                notes=ResultPair(last_old, first_new).describe_differences(),
            )
        )
    return steps
