"""Takes a run's cells through preparing, scoring and their rounds. One cell's failure never ends the run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from veribench.core.analysis.metrics.assemble import check_failure_reason
from veribench.core.common.notices import Fault
from veribench.core.scheduler.capacity import CapacitySearch
from veribench.core.scheduler.cell_runner import CellRunner
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result


class Recorder(Protocol):
    """Stores a run as it proceeds. What a method is given must be on disk when it returns."""

    def add_round(self, cell: Cell, report: Report) -> None:
        """Store the report of one finished round."""

    def add_result(self, result: Result) -> None:
        """Store a cell's final result."""


class Progress:
    """Receives the events of a run. This base class ignores them, and a subclass displays them."""

    def preparing(self, cells: Sequence[Cell]) -> None:
        """Report that one model's cells are about to be prepared."""

    def scoring(self, cell: Cell, done: int, total: int) -> None:
        """Report that `done` of a cell's `total` samples have been scored."""

    def searching(self, cell: Cell, stage: str) -> None:
        """Report what a capacity search is about to measure."""

    def round_started(self, cell: Cell, number: int) -> None:
        """Report that a round is starting. Rounds are numbered from 1."""

    def round_finished(self, cell: Cell) -> None:
        """Report that a round has finished and is stored."""

    def cell_finished(self, result: Result) -> None:
        """Report a cell's final result."""


def group_by_model(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Return the cells that are not skipped, in the groups that are prepared together and ranked against each other."""
    groups: defaultdict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in cells:
        if not cell.skip:
            groups[cell.spec.ranking_group].append(cell)
    return list(groups.values())


def _rounds_of_same_model(reports: Sequence[Report], latest: Report) -> list[Report]:
    """Return the reports whose weights and named files are the same as those of `latest`."""
    model = latest.weights_digest, latest.named_files_digest
    return [report for report in reports if (report.weights_digest, report.named_files_digest) == model]


class Orchestrator:
    """Runs cells one model at a time, and interleaves the rounds of each model's cells."""

    def __init__(self, runner: CellRunner, recorder: Recorder, progress: Progress) -> None:
        self._runner = runner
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
        """Run every cell, and record its result. The earlier rounds and results are those of a run that is resumed."""
        for name, reports in earlier_rounds.items():
            self._reports[name] = _rounds_of_same_model(reports, reports[-1]) if reports else []
        self._resumed = set(earlier_rounds)
        for result in earlier_results:
            self._record_oom(result)
        for cell in cells:
            if cell.skip:
                self._finish(cell, CellEnded("SKIP", cell.skip))
        for group in group_by_model(cells):
            self._runner.launcher.keep_only(group)
            self._run_model(group)

    def _run_model(self, cells: Sequence[Cell]) -> None:
        """Prepare, score and measure the cells of one model."""
        self._progress.preparing(cells)
        for cell, ended in self._runner.prepare(cells, self._needs_no_preparing):
            self._finish(cell, ended)
        ready = [cell for cell in cells if cell.id not in self._finished and not self._smaller_oom_batch(cell)]
        with self._runner.scoring() as scorer:
            for cell in ready:
                try:
                    scorer.assess(cell, ready, self._progress.scoring)
                except CellEnded as ended:
                    self._finish(cell, ended)
        # Rounds are interleaved, so that the machine's drift affects all the cells of a model alike.
        while unfinished := [cell for cell in cells if cell.id not in self._finished]:
            for cell in unfinished:
                self._advance(cell)

    def _advance(self, cell: Cell) -> None:
        """Run a cell's next round, or its whole capacity search, and finish the cell if it needs no more."""
        if cell.spec.find_capacity:
            self._record(CapacitySearch(cell, self._runner, partial(self._progress.searching, cell)).run())
            return
        reports = self._reports[cell.id]
        if not reports and (too_large := self._smaller_oom_batch(cell)):
            self._finish(cell, CellEnded("SKIP", f"batch {too_large} already ran out of memory (OOM)"))
            return
        if not self._is_complete(cell):
            self._progress.round_started(cell, len(reports) + 1)
            try:
                reports.append(self._runner.measure(cell, cell.spec.profile and len(reports) + 1 == cell.spec.rounds))
            except CellEnded as ended:
                self._finish(cell, ended)
                return
            self._recorder.add_round(cell, reports[-1])
            if cell.id in self._resumed:  # the model may have been replaced since, in a cache or on a server
                self._resumed.remove(cell.id)
                reports[:] = _rounds_of_same_model(reports, reports[-1])
            self._progress.round_finished(cell)
        if self._is_complete(cell):
            self._finish(cell)

    def _needs_no_preparing(self, cell: Cell) -> bool:
        return self._runner.is_prepared(cell) or bool(self._smaller_oom_batch(cell))

    def _smaller_oom_batch(self, cell: Cell) -> int | None:
        """Return a smaller batch size at which this configuration has run out of memory, if there is one."""
        smallest = self._smallest_oom.get(cell.spec.key_ignoring("batch_size"))
        return smallest if smallest and smallest < (cell.spec.batch_size or 0) else None

    def _is_complete(self, cell: Cell) -> bool:
        """Return whether the cell has all its rounds, or has failed a check."""
        reports = self._reports[cell.id]
        return len(reports) >= cell.spec.rounds or any(check_failure_reason(report.checks) for report in reports)

    def _finish(self, cell: Cell, ended: CellEnded | None = None) -> None:
        self._record(self._runner.result(cell, self._reports.pop(cell.id, []), ended))

    def _record(self, result: Result) -> None:
        self._finished.add(result.id)
        self._record_oom(result)
        self._recorder.add_result(result)
        self._progress.cell_finished(result)

    def _record_oom(self, result: Result) -> None:
        if result.fault == Fault.OUT_OF_MEMORY and result.batch_size:
            key = result.spec.key_ignoring("batch_size")
            self._smallest_oom[key] = min(result.batch_size, self._smallest_oom.get(key, result.batch_size))
