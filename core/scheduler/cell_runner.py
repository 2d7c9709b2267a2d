"""What every way of scheduling rounds needs: prepared cells, loaded workers and finished results."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from veribench.core.analysis.metrics.assemble import assemble
from veribench.core.common.cache import cache_dir, is_whole
from veribench.core.common.errors import MachineTrouble
from veribench.core.process.environment import thread_count
from veribench.core.scheduler import logs
from veribench.core.scheduler.control_workload import Control
from veribench.core.scheduler.file_watch import FileWatch, check_unchanged
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.scoring import Scorer
from veribench.core.scheduler.worker_handle import CellEnded, Worker
from veribench.core.schema import Cell, Preparation, Report, Result
from veribench.core.schema.scores import Scores

MOST_REPEATS = 5
MOST_PAUSES = 3

Measured = TypeVar("Measured")


class RoundSpoilt(Exception):
    """By something other than the model, so the round is to be measured again."""


def until_unspoilt(measure: Callable[[], Measured]) -> Measured:
    for _ in range(MOST_REPEATS):
        with contextlib.suppress(RoundSpoilt):
            return measure()
    try:
        return measure()
    except RoundSpoilt as spoilt:
        raise MachineTrouble(f"{spoilt}, {MOST_REPEATS + 1} times in a row") from spoilt


@dataclass
class _Prepared:
    state: dict[str, Any] = field(default_factory=dict)
    cached_folders: list[str] = field(default_factory=list)


class Bench:
    def __init__(self, launcher: Launcher, output_dir: Path, run_id: str) -> None:
        self.launcher = launcher
        self._output_dir = output_dir.absolute()
        self._run_id = run_id
        self._prepared: dict[str, _Prepared] = {}
        self._watches: dict[str, FileWatch] = {}
        self._pauses: Counter[str] = Counter()
        self._rounds: Counter[str] = Counter()
        self._preparations: defaultdict[str, Preparation] = defaultdict(Preparation)
        self._control = Control()
        self.scorer = Scorer(self)

    def prepare(
        self, cells: Sequence[Cell], is_doomed: Callable[[Cell], object] = lambda _: False
    ) -> Iterator[tuple[Cell, CellEnded]]:
        """Download, export and compute references for one model. Yields the cells for which that failed.

        Cells of one workload share a child until one fails, so the model is built once for all.
        """
        left = [cell for cell in cells if cell.prepares]
        while left := [cell for cell in left if not is_doomed(cell)]:
            cell = first = left.pop(0)
            limit = first.spec.prepare_timeout_s
            try:
                check_unchanged(first)
                with self._counted_for(first):
                    worker = Worker(self.launcher, first, self._log(first), limit, "--prepare-timeout")
                with worker:
                    self._prepared[cell.id] = self._prepare_in(worker, cell)
                    while left and _share_a_child(first, left[0]):
                        cell = left.pop(0)
                        self._prepared[cell.id] = self._prepare_in(worker, cell)
            except CellEnded as ended:
                if ended.whole_model:
                    yield from ((each, ended) for each in [cell, *left] if _same_files(cell, each))
                    left = [each for each in left if not _same_files(cell, each)]
                elif cell is first:
                    yield cell, ended
                else:  # again in a child of its own, so that the fault and the log are its own
                    left.insert(0, cell)

    def prepare_once(self, cell: Cell) -> Iterator[tuple[Cell, CellEnded]]:
        return self.prepare([] if cell.id in self._prepared else [cell])

    def state_of(self, cell: Cell) -> dict[str, Any]:
        """Return what the cell's worker found out while preparing it."""
        return self._prepared.get(cell.id, _Prepared()).state

    def score(
        self, cell: Cell, reference: Cell | None, tell: Callable[[int, int], None], theirs: Scores | None = None
    ) -> Scores:
        """Score a prepared cell in a worker. `theirs` are the scores of its reference."""

        def once() -> Scores:
            against = self.state_of(reference) if reference else None
            if against is not None and theirs:
                against = against | {"splits": [split.to_dict() for split in theirs.splits]}
            files = list(cell.files.values())
            try:
                return Scores.model_validate(self.untimed(cell, "score", tell, files=files, reference=against))
            except CellEnded:
                self._mend_the_cache(cell)
                raise

        return until_unspoilt(once)

    def untimed(self, cell: Cell, step: str, tell: Callable[[int, int], None] | None = None, **arguments: Any) -> Any:
        """One step with a prepared cell, in a worker of its own."""
        check_unchanged(cell)
        limit = cell.spec.prepare_timeout_s
        with (
            self._counted_for(cell),
            Worker(self.launcher, cell, self._log(cell), limit, "--prepare-timeout") as worker,
        ):
            worker.on_progress = tell
            value = worker.ask(step, spec=cell.spec.to_dict(), prepared=self.state_of(cell), **arguments)
            self._note_the_cache(worker, cell)
        check_unchanged(cell)
        return value

    def _state_for_a_round(self, cell: Cell) -> dict[str, Any]:
        state = self.state_of(cell)
        if not (found := self.scorer.assessment(cell)):
            return state
        return state | {"scored_error": found.timed_error, "known_answer_is_waived": found.outweighs_the_known_answer}

    @contextlib.contextmanager
    def loaded(self, cell: Cell) -> Iterator[Worker]:
        """A fresh worker that has loaded the model, checked it and warmed up.

        On the way out it raises RoundSpoilt if what the worker measured, or how it failed, must not count.
        """
        watch = self.watch(cell)
        watch.before_round()
        self._rounds[cell.id] += 1
        with self._counted_for(cell):  # a template may have to start
            worker = Worker(self.launcher, cell, self._log(cell), cell.spec.timeout_s, "--timeout")
        try:
            with worker:
                worker.ask(
                    "load",
                    spec=cell.spec.to_dict(),
                    prepared=self._state_for_a_round(cell),
                    round_number=self._rounds[cell.id],
                    gpu_locator=cell.gpu_locator,
                    output_dir=str(self._output_dir),
                    artifact_stem=str(self._output_dir / "artifacts" / self._run_id / logs.file_stem(cell.id)),
                )
                worker.ask("warm_up")
                yield worker
        except CellEnded:
            self._check_conditions(cell, worker)
            self._mend_the_cache(cell)
            raise
        self._check_conditions(cell, worker)

    def watch(self, cell: Cell) -> FileWatch:
        if cell.id not in self._watches:
            self._watches[cell.id] = FileWatch(cell)
        return self._watches[cell.id]

    def measure(self, cell: Cell, profile: bool = False) -> Report:
        def once() -> Report:
            preparation = self._preparations[cell.id]
            if has_a_control := not cell.spec.is_a_load:  # a server may be on another machine
                self._control.before_a_round(thread_count(cell.spec.threads))
            started, prepared_s = time.monotonic(), preparation.seconds
            with self.loaded(cell) as worker:
                worker.ask("time")
                report = worker.finish(profile)
            starting_s = preparation.seconds - prepared_s  # of a template, which later rounds do not pay
            report.round.wall_s = round(time.monotonic() - started - starting_s, 3)
            report.round.control_ms = self._control.after_the_round() if has_a_control else None
            return report

        report = until_unspoilt(once)
        report.named_files_digest = self.watch(cell).named_digest
        return report

    def _check_conditions(self, cell: Cell, worker: Worker) -> None:
        if not self.watch(cell).held_still():
            raise RoundSpoilt("a file of the model was written to while it was measured")
        self._pauses[cell.id] = self._pauses[cell.id] + 1 if worker.was_paused else 0
        # More in a row are the model's own doing, as when it makes the machine swap. That round counts, with a warning.
        if 0 < self._pauses[cell.id] <= MOST_PAUSES:
            raise RoundSpoilt("this process was suspended, or the machine slept, during a round")

    def _mend_the_cache(self, cell: Cell) -> None:
        prepared = self._prepared.get(cell.id, _Prepared())
        if not all(is_whole(Path(folder)) for folder in prepared.cached_folders):
            for _, ended in self.prepare([cell]):
                raise ended
            raise RoundSpoilt(f"files in the cache {cache_dir()} were damaged or removed")

    def _prepare_in(self, worker: Worker, cell: Cell) -> _Prepared:
        with self._counted_for(cell):
            return _Prepared(worker.ask("prepare", spec=cell.spec.to_dict()), self._note_the_cache(worker, cell))

    @contextlib.contextmanager
    def _counted_for(self, cell: Cell) -> Iterator[None]:
        started = time.monotonic()
        yield
        preparation = self._preparations[cell.id]
        preparation.seconds = round(preparation.seconds + time.monotonic() - started, 3)

    def _note_the_cache(self, worker: Worker, cell: Cell) -> list[str]:
        """Returns the folders that the worker has just used."""
        used, preparation = worker.ask("cache_usage"), self._preparations[cell.id]
        names = {"/".join(Path(folder).parts[-2:]) for folder in used["folders"]}
        preparation.folders = sorted({*preparation.folders, *names})
        preparation.building_s = round(preparation.building_s + used["building_s"], 3)
        return list(used["folders"])

    def result(self, cell: Cell, reports: Sequence[Report], ended: CellEnded | None = None) -> Result:
        result = assemble(cell, reports, (ended.status, ended.reason) if ended else None, self.scorer.assessment(cell))
        result.changes_weights = self.state_of(cell).get("changes_weights")
        log = self._log(cell)
        self._watches.pop(cell.id, None)
        if reports and not cell.downloads:  # whose time says nothing of the next run
            result.preparation = self._preparations[cell.id].model_copy()
        if logs.size(log):
            result.log = log.relative_to(self._output_dir).as_posix()
        else:
            log.unlink(missing_ok=True)
        if result.status == "FAIL" and not (cell.spec.is_a_load and cell.spec.data):  # a server may log its prompts
            result.log_tail = logs.tail(log)
        result.server_quotes = logs.server_quotes(log)
        return result

    def _log(self, cell: Cell) -> Path:
        return log_dir(self._output_dir, self._run_id) / f"{logs.file_stem(cell.id)}.log"


def log_dir(output_dir: Path, run_id: str) -> Path:
    return output_dir.absolute() / "logs" / run_id


def _same_files(first: Cell, other: Cell) -> bool:
    return (first.spec.source, first.spec.weights) == (other.spec.source, other.spec.weights)


def _share_a_child(first: Cell, other: Cell) -> bool:
    return first.module is not None and (first.module, first.imports) == (other.module, other.imports)
