"""Each cell's series in a history, held as one number for each run and metric."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from veribench.core.analysis.gate.history_steps import Step, level_of, request_for, steps_among
from veribench.core.analysis.gate.stored_runs import RECENT_RUNS, Gate
from veribench.core.analysis.metrics.readings import metrics_to_judge, split_direction
from veribench.core.schema import HistoryEntry, Run
from veribench.utils.results import entry_in, lines_at
from veribench.utils.store.history_lines import Head, measured_line, scan

import msgspec

# MERGED: The few results of a history that tell the gate how much whole runs vary.


Place = tuple[str, int, int]  # a line's time, its file's position among the paths, and its offset


def neighbours(
    paths: Sequence[Path], baseline: Run, candidate: Run, warn: Callable[[str], object]
) -> Iterator[HistoryEntry]:
    """For each passing cell of the baseline, its latest runs before the baseline, and its latest since."""
    wanted = {(result.id, result.workload) for result in baseline.results if result.status == "PASS"}
    latest: defaultdict[tuple[str, bool], dict[str, Place]] = defaultdict(dict)
    for source, path in enumerate(paths):
        for head, offset in scan(path, Head, warn):
            is_alike = head.counts and head.machine == baseline.system.machine and (head.id, head.workload) in wanted
            if is_alike and head.run_id not in (baseline.run_id, candidate.run_id):
                key = head.id, head.time > (baseline.started_at or head.time)
                latest[key][head.run_id] = head.time, source, offset
                if len(latest[key]) > 2 * RECENT_RUNS:
                    latest[key] = _newest(latest[key])
    places = [place for runs in latest.values() for place in _newest(runs).values()]
    decode = msgspec.json.Decoder(measured_line(), strict=False).decode
    for source, path in enumerate(paths):
        for line in lines_at(path, sorted(offset for _, file, offset in places if file == source)):
            try:
                yield cast(HistoryEntry, decode(line))
            except ValueError as error:
                warn(f"a line of {path} is damaged: {error}. Skipped.")


def _newest(runs: dict[str, Place]) -> dict[str, Place]:
    return dict(sorted(runs.items(), key=lambda item: item[1])[-RECENT_RUNS:])


# MERGED: How long cells took when they last ran on a machine. Only the history's end is read, however long it is.


TAIL_BYTES = 8_000_000


class _Round(msgspec.Struct):
    wall_s: float | None = None
    median_ms: float | None = None
    load_s: float = 0
    compile_s: float = 0


class _Preparation(msgspec.Struct):
    seconds: float = 0
    building_s: float = 0
    folders: list[str] = []


class Past(Head, kw_only=True):
    spec: dict[str, Any] = {}
    rounds: list[_Round] = []
    preparation: _Preparation | None = None


def recent_results(history: Path, machine: str | None) -> Iterator[Past]:
    """Oldest first. What cannot be read only makes an estimate worse, so it is passed over."""
    decode = msgspec.json.Decoder(Past).decode
    with contextlib.suppress(OSError), history.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in file:
            with contextlib.suppress(ValueError, RecursionError):
                if (past := decode(line)).counts and past.machine == machine and past.rounds:
                    yield past


@dataclass
class Series:
    """The passing results of one cell and workload on one machine."""

    path: Path
    latest: HistoryEntry
    declaring: dict[str, HistoryEntry] = field(default_factory=dict)  # the newest to declare each recorded metric
    runs: dict[str, tuple[str, int, dict[str, float | None]]] = field(default_factory=dict)  # time, offset, levels

    def add(self, entry: HistoryEntry, offset: int, gate: Gate) -> None:
        levels = {split_direction(each)[0]: level_of(entry, each) for each in metrics_to_judge(entry, gate.metrics)}
        self.runs[sys.intern(entry.run_id)] = entry.time, offset, levels
        if entry.time >= self.latest.time:
            self.latest = entry
        for name in entry.recorded:
            if entry.time >= self.declaring.get(name, entry).time:
                self.declaring[name] = entry

    def requests(self, gate: Gate) -> dict[str, str | None]:
        """Each metric to judge that the series has, with its direction; None where nothing gives one."""
        found = {}
        for request in metrics_to_judge(self.latest, gate.metrics):
            metric = split_direction(request)[0]
            if any(levels.get(metric) is not None for *_, levels in self.runs.values()):
                found[metric] = request_for([self.declaring.get(metric, self.latest)], request)
        return found

    def steps(self, gate: Gate) -> list[Step]:
        runs = sorted(self.runs.values(), key=lambda run: run[0])

        def entry_at(index: int) -> HistoryEntry:
            (line,) = lines_at(self.path, [runs[index][1]])
            return entry_in(line, f"a line of {self.path}")

        steps = []
        for metric, request in self.requests(gate).items():
            if request:
                steps += steps_among([levels.get(metric) for *_, levels in runs], entry_at, request, gate.threshold)
        return steps


def read_series(path: Path, gate: Gate, warn: Callable[[str], object]) -> list[Series]:
    found: dict[tuple[str | None, ...], Series] = {}
    for line, offset in scan(path, measured_line(), warn):
        if line.counts:
            key = line.machine, line.id, line.workload
            if key not in found:
                found[key] = Series(path, cast(HistoryEntry, line))
            found[key].add(cast(HistoryEntry, line), offset, gate)
    return list(found.values())
