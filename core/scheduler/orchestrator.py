"""Takes the cells through their rounds. One cell's fault never ends the matrix."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from veribench.core.analysis.metrics.assemble import check_failure
from veribench.core.common.notices import Fault
from veribench.core.scheduler.capacity import CapacitySearch
from veribench.core.scheduler.cell_runner import Bench
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result


class Recorder(Protocol):
    """Whoever stores the run. Each call must be on disk when it returns."""

    def add_round(self, cell: Cell, report: Report) -> None: ...

    def add_result(self, result: Result) -> None: ...


class Progress:
    """Hears what is going on. This one keeps it to itself."""

    def preparing(self, cells: Sequence[Cell]) -> None: ...

    def scoring(self, cell: Cell, done: int, total: int) -> None: ...

    def searching(self, cell: Cell, doing: str) -> None: ...

    def round_started(self, cell: Cell, number: int) -> None: ...

    def round_finished(self, cell: Cell) -> None: ...

    def cell_finished(self, result: Result) -> None: ...


def by_model(cells: Sequence[Cell]) -> list[list[Cell]]:
    """The cells that will run, in the groups that are prepared together and ranked against each other."""
    groups: defaultdict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in cells:
        if not cell.skip:
            groups[cell.spec.contest].append(cell)
    return list(groups.values())


def _alike(reports: Sequence[Report], latest: Report) -> list[Report]:
    """The rounds that are of the same model as `latest`."""
    model = latest.weights_digest, latest.named_files_digest
    return [report for report in reports if (report.weights_digest, report.named_files_digest) == model]


class Orchestrator:
    def __init__(self, bench: Bench, recorder: Recorder, progress: Progress) -> None:
        self._bench = bench
        self._recorder = recorder
        self._progress = progress
        self._reports: defaultdict[str, list[Report]] = defaultdict(list)
        self._finished: set[str] = set()
        self._resumed: set[str] = set()
        self._smallest_oom: dict[str, int] = {}

    def run(
        self,
        cells: Sequence[Cell],
        earlier_rounds: Mapping[str, list[Report]],
        earlier_results: Sequence[Result],
    ) -> None:
        """The earlier rounds and results are those of an interrupted run that this one resumes."""
        for name, reports in earlier_rounds.items():
            self._reports[name] = _alike(reports, reports[-1]) if reports else []
        self._resumed = set(earlier_rounds)
        for result in earlier_results:
            self._note_oom(result)
        for cell in cells:
            if cell.skip:
                self._finish(cell, CellEnded("SKIP", cell.skip))
        for group in by_model(cells):
            self._bench.launcher.keep_only(group)
            self._run_model(group)

    def _run_model(self, cells: Sequence[Cell]) -> None:
        self._progress.preparing(cells)
        for cell, ended in self._bench.prepare(cells, self._smaller_oom):
            self._finish(cell, ended)
        ready = [cell for cell in cells if cell.id not in self._finished and not self._smaller_oom(cell)]
        for cell in ready:
            try:
                self._bench.scorer.assess(cell, ready, self._progress.scoring)
            except CellEnded as ended:
                self._finish(cell, ended)
        # Interleaved, so that the machine's drift falls on all the cells of a model alike.
        while left := [cell for cell in cells if cell.id not in self._finished]:
            for cell in left:
                self._advance(cell)

    def _advance(self, cell: Cell) -> None:
        if cell.spec.find_capacity:
            self._record(CapacitySearch(cell, self._bench, partial(self._progress.searching, cell)).run())
            return
        reports = self._reports[cell.id]
        if not reports and (too_large := self._smaller_oom(cell)):
            self._finish(cell, CellEnded("SKIP", f"batch {too_large} already ran out of memory (OOM)"))
            return
        if not self._is_complete(cell):
            self._progress.round_started(cell, len(reports) + 1)
            try:
                reports.append(self._bench.measure(cell, cell.spec.profile and len(reports) + 1 == cell.spec.rounds))
            except CellEnded as ended:
                self._finish(cell, ended)
                return
            self._recorder.add_round(cell, reports[-1])
            if cell.id in self._resumed:  # the model may have been replaced since, in a cache or on a server
                self._resumed.remove(cell.id)
                reports[:] = _alike(reports, reports[-1])
            self._progress.round_finished(cell)
        if self._is_complete(cell):
            self._finish(cell)

    def _smaller_oom(self, cell: Cell) -> int | None:
        """A smaller batch of this cell that has run out of memory."""
        smallest = self._smallest_oom.get(cell.spec.but_for("batch_size"))
        return smallest if smallest and smallest < (cell.spec.batch_size or 0) else None

    def _is_complete(self, cell: Cell) -> bool:
        reports = self._reports[cell.id]
        return len(reports) >= cell.spec.rounds or any(check_failure(report.checks) for report in reports)

    def _finish(self, cell: Cell, ended: CellEnded | None = None) -> None:
        self._record(self._bench.result(cell, self._reports.pop(cell.id, []), ended))

    def _record(self, result: Result) -> None:
        self._finished.add(result.id)
        self._note_oom(result)
        self._recorder.add_result(result)
        self._progress.cell_finished(result)

    def _note_oom(self, result: Result) -> None:
        if result.fault == Fault.OUT_OF_MEMORY and result.batch_size:
            key = result.spec.but_for("batch_size")
            self._smallest_oom[key] = min(result.batch_size, self._smallest_oom.get(key, result.batch_size))
