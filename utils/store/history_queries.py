"""Answers questions from the history: how much runs vary, how long cells took, and how each cell changed over time."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veribench.core.analysis.gate.stored_runs import RECENT_RUNS, GateSettings
from veribench.core.analysis.metrics.readings import directed_metric, log_level, metrics_to_judge, split_direction
from veribench.core.schema import HistoryEntry, Run
from veribench.utils.results import parse_history_entry, read_lines_at
from veribench.utils.store.history_lines import KEY_FIELDS, EntryHeader, is_in_series, measurement_type, scan_history
from veribench.utils.store.partial_types import partial_type

if TYPE_CHECKING:
    from veribench.core.analysis.gate.history_steps import RecentSlowdown, Step

import msgspec

TAIL_BYTES = 8_000_000  # how much of the history is read for duration estimates, however long it is

LinePosition = tuple[str, int, int]  # a line's time, its file's position among the paths, and its offset


def entries_for_run_variance(
    paths: Sequence[Path], baseline: Run, candidate: Run, warn: Callable[[str], object]
) -> Iterator[HistoryEntry]:
    """Yield the history entries from which the gate learns how much whole runs vary.

    For each passing cell of the baseline, these are its latest runs on the same machine before the baseline, and its
    latest runs since. The baseline and the candidate themselves are left out.
    """
    wanted = {(result.id, result.workload) for result in baseline.results if result.status == "PASS"}
    latest: defaultdict[tuple[str, bool], dict[str, LinePosition]] = defaultdict(dict)
    for source, path in enumerate(paths):
        for entry, offset in scan_history(path, EntryHeader, warn):
            is_comparable = entry.machine == baseline.system.machine and (entry.id, entry.workload) in wanted
            if is_comparable and is_in_series(entry) and entry.run_id not in (baseline.run_id, candidate.run_id):
                key = entry.id, entry.time > (baseline.started_at or entry.time)
                latest[key][entry.run_id] = entry.time, source, offset
                if len(latest[key]) > 2 * RECENT_RUNS:
                    latest[key] = _newest_runs(latest[key])
    positions = [position for runs in latest.values() for position in _newest_runs(runs).values()]
    decode = msgspec.json.Decoder(measurement_type(), strict=False).decode
    for source, path in enumerate(paths):
        for line in read_lines_at(path, sorted(offset for _, file, offset in positions if file == source)):
            try:
                yield decode(line)
            except ValueError as error:
                warn(f"a line of {path} is damaged: {error}. Skipped.")


def _newest_runs(runs: dict[str, LinePosition]) -> dict[str, LinePosition]:
    return dict(sorted(runs.items(), key=lambda item: item[1])[-RECENT_RUNS:])


_DurationFields: Any = partial_type(
    HistoryEntry, *KEY_FIELDS, "preparation", "rounds.wall_s", "rounds.median_ms", "rounds.load_s", "rounds.compile_s"
)


class PastDuration(_DurationFields):
    """The part of a history line that says how long its cell took."""

    spec: dict[str, Any] = {}  # left as plain JSON, so that the caller validates only the specs that it uses


def recent_results(history: Path, machine: str | None) -> Iterator[PastDuration]:
    """Yield the machine's passing results from the last TAIL_BYTES of the history, oldest first.

    They only serve to estimate durations, so whatever cannot be read is skipped silently.
    """
    decode = msgspec.json.Decoder(PastDuration).decode
    with contextlib.suppress(OSError), history.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in file:
            with contextlib.suppress(ValueError, RecursionError):
                result = decode(line)
                if is_in_series(result) and result.machine == machine and result.rounds:
                    yield result


@dataclass
class HistorySeries:
    """The passing results of one cell and workload on one machine, held as one number for each run and metric."""

    path: Path
    latest: HistoryEntry
    # For each custom metric, this holds the newest entry that declares its unit and direction.
    declarations: dict[str, HistoryEntry] = field(default_factory=dict)
    # For each run id, this holds its time, the offset of its line, and the value of each metric.
    runs: dict[str, tuple[str, int, dict[str, float | None]]] = field(default_factory=dict)

    def add(self, entry: HistoryEntry, offset: int, gate: GateSettings) -> None:
        """Add the entry whose line starts at `offset`. It replaces an earlier line of the same run."""
        requests = metrics_to_judge(entry, gate.metrics)
        levels = {split_direction(request)[0]: log_level(entry, request) for request in requests}
        self.runs[sys.intern(entry.run_id)] = entry.time, offset, levels
        if entry.time >= self.latest.time:
            self.latest = entry
        for name in entry.recorded:
            if entry.time >= self.declarations.get(name, entry).time:
                self.declarations[name] = entry

    def metrics_with_directions(self, gate: GateSettings) -> dict[str, str | None]:
        """Return each metric that the gate judges and the series has, mapped to its name with its direction.

        The value is None for a metric whose direction is unknown.
        """
        requests = {}
        for request in metrics_to_judge(self.latest, gate.metrics):
            metric = split_direction(request)[0]
            if any(levels.get(metric) is not None for *_, levels in self.runs.values()):
                requests[metric] = directed_metric([self.declarations.get(metric, self.latest)], request)
        return requests

    def changes(self, gate: GateSettings) -> "tuple[list[Step], list[RecentSlowdown]]":
        """Return the points in time at which a judged metric stepped up or down, and any newer slowdowns."""
        from veribench.core.analysis.gate.history_steps import changes_in_levels  # It imports NumPy, which is slow.

        runs = sorted(self.runs.values(), key=lambda run: run[0])

        @cache  # Each metric asks for the newest entry.
        def entry_at(index: int) -> HistoryEntry:
            (line,) = read_lines_at(self.path, [runs[index][1]])
            return parse_history_entry(line, f"a line of {self.path}")

        levels = {
            request: [levels.get(metric) for *_, levels in runs]
            for metric, request in self.metrics_with_directions(gate).items()
            if request
        }
        return changes_in_levels(levels, entry_at, gate.threshold)


def read_series(path: Path, gate: GateSettings, warn: Callable[[str], object]) -> list[HistorySeries]:
    """Return every series in a history, with the values of the metrics that the gate judges."""
    series: dict[tuple[str | None, ...], HistorySeries] = {}
    for entry, offset in scan_history(path, measurement_type(), warn):
        if is_in_series(entry):
            key = entry.machine, entry.id, entry.workload
            if key not in series:
                series[key] = HistorySeries(path, entry)
            series[key].add(entry, offset, gate)
    return list(series.values())
