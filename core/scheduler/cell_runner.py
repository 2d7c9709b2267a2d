"""Prepares cells, starts their workers and builds their results, for rounds, live pairs and capacity searches alike."""

import contextlib
import math
import secrets
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.common.cache import cache_dir, is_intact
from veribench.core.common.errors import MachineError
from veribench.core.process.environment import available_memory, thread_count
from veribench.core.scheduler import logs
from veribench.core.scheduler.ceilings import CeilingStore
from veribench.core.scheduler.control_workload import ControlWorkload
from veribench.core.scheduler.file_watch import FileWatch, check_unchanged
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.scoring import Scorer
from veribench.core.scheduler.worker_handle import CellEnded, Worker
from veribench.core.schema import Cell, Preparation, Profile, Report, Result, Spec, System
from veribench.core.schema.scores import Scores

MAX_RETRIES = 5
# More pauses in a row are the model's doing, as when it makes the machine swap. Such a round counts, with a warning.
MAX_PAUSES = 3
IDLE_MEMORY_MARGIN = 4  # a worker is kept for later cells only if this many times its memory is free
UNSCORED_ERROR = 1e9  # the error that is allowed in a lossy cell's trial, since scoring judges it afterwards

Measured = TypeVar("Measured")


class RoundDisturbed(Exception):
    """Something other than the model disturbed a round, so it must be measured again."""


def retry_if_disturbed(measure: Callable[[], Measured]) -> Measured:
    """Return what `measure` returns, repeating it if it is disturbed. Raise MachineError if that keeps happening."""
    for _ in range(MAX_RETRIES):
        with contextlib.suppress(RoundDisturbed):
            return measure()
    try:
        return measure()
    except RoundDisturbed as disturbance:
        raise MachineError(f"{disturbance}, {MAX_RETRIES + 1} times in a row") from disturbance


@dataclass
class _Prepared:
    """What a worker returned from preparing a cell, and the cache folders that it used."""

    state: dict[str, Any] = field(default_factory=dict)
    cached_folders: list[str] = field(default_factory=list)
    spec: Spec | None = None


class CellRunner:
    """Runs each step of a cell in a worker: preparing, scoring and timed rounds. One instance serves one run."""

    def __init__(self, launcher: Launcher, output_dir: Path, run_id: str, system: System | None = None) -> None:
        """With the `system` that it runs on, results are set against that machine's ceilings."""
        self.launcher = launcher
        self.deadline = math.inf  # on the monotonic clock; past it, a step is cut short with OutOfTime
        self._idle_workers: dict[tuple[object, ...], tuple[contextlib.ExitStack, Worker]] | None = None
        self._output_dir = output_dir.absolute()
        self._run_id = run_id
        self._prepared: dict[str, _Prepared] = {}
        self._watches: dict[str, FileWatch] = {}
        self._pauses: Counter[str] = Counter()
        self._rounds: Counter[str] = Counter()
        self._preparations: defaultdict[str, Preparation] = defaultdict(Preparation)
        self._control = ControlWorkload()
        # It is named like an unfinished entry of the cache, so that --clean-cache finds what a killed run leaves.
        self._logits_folder = cache_dir() / "logits" / f"{secrets.token_hex(12)}.partial"
        self.scorer = Scorer(self)
        self._ceilings = system and CeilingStore(system, self._start_worker)

    def prepare(
        self, cells: Sequence[Cell], should_skip: Callable[[Cell], object] = lambda _: False
    ) -> Iterator[tuple[Cell, CellEnded]]:
        """Download, export and compute references for one model's cells. Yield each cell that fails, with the reason.

        Nothing happens until the result is iterated. Cells of one workload share a worker until one fails, so the model
        is built once for all.
        """
        pending = [cell for cell in cells if cell.prepares]
        while pending := [cell for cell in pending if not should_skip(cell)]:
            cell = first = pending.pop(0)
            is_fresh = _worker_key(first) not in (self._idle_workers or ())
            try:
                check_unchanged(first)
                with self._preparing_worker(first) as worker:
                    self._prepared[cell.id] = self._prepare_in(worker, cell)
                    while pending and _can_share_worker(first, pending[0]):
                        cell = pending.pop(0)
                        self._prepared[cell.id] = self._prepare_in(worker, cell)
            except CellEnded as ended:
                if ended.whole_model:
                    yield from ((other, ended) for other in [cell, *pending] if _has_same_model_files(cell, other))
                    pending = [other for other in pending if not _has_same_model_files(cell, other)]
                elif cell is first and (is_fresh or ended.status == "SKIP"):
                    yield cell, ended
                else:  # it is retried in a fresh worker, so that the fault and the log belong to it alone
                    pending.insert(0, cell)

    @contextlib.contextmanager
    def keeping_workers(self) -> Iterator[None]:
        """Keep the workers that prepare cells, suspended, so that each further cell need not build the model again."""
        self._idle_workers = {}
        try:
            yield
        finally:
            self.close_idle_workers()
            self._idle_workers = None

    def close_idle_workers(self) -> None:
        """End the workers that `keeping_workers` has kept so far."""
        while self._idle_workers:
            self._idle_workers.popitem()[1][0].close()

    @contextlib.contextmanager
    def _preparing_worker(self, cell: Cell) -> Iterator[Worker]:
        """Yield a worker that can prepare the cell. One that holds a GPU or much memory is never kept."""
        idle, key = self._idle_workers, _worker_key(cell)
        with contextlib.ExitStack() as stack:
            if idle and key in idle:
                kept, worker = idle.pop(key)
                stack.enter_context(kept)
                worker.deadline = self.deadline
                worker.resume()
            else:
                with self._count_as_preparation(cell):
                    worker = self._start_untimed_worker(cell)
                stack.enter_context(worker)
            yield worker
            if idle is not None and cell.spec.device == "cpu":
                worker.suspend()
                if available_memory() > IDLE_MEMORY_MARGIN * worker.resident_bytes():
                    idle[key] = stack.pop_all(), worker

    def is_prepared(self, cell: Cell) -> bool:
        """Return whether this runner has prepared the cell."""
        return self._prepared.get(cell.id, _Prepared()).spec == cell.spec

    def prepare_once(self, cell: Cell) -> Iterator[tuple[Cell, CellEnded]]:
        """Prepare a cell as `prepare` does, unless it is already prepared."""
        return self.prepare([] if self.is_prepared(cell) else [cell])

    def prepared_state(self, cell: Cell) -> dict[str, Any]:
        """Return what the cell's worker found out while preparing it. It is empty for a cell that is not prepared."""
        return self._prepared.get(cell.id, _Prepared()).state

    @contextlib.contextmanager
    def scoring(self) -> Iterator[Scorer]:
        """Yield the scorer, and then delete any logits of a reference that its workers shared."""
        try:
            yield self.scorer
        finally:
            shutil.rmtree(self._logits_folder, ignore_errors=True)

    def score(
        self,
        cell: Cell,
        reference: Cell | None,
        on_progress: Callable[[int, int], None],
        reference_scores: Scores | None = None,
    ) -> Scores:
        """Score a prepared cell in a worker. Its outputs are split into the same parts as in `reference_scores`."""

        def attempt() -> Scores:
            reference_state = None
            if reference:
                reference_state = self.prepared_state(reference) | {
                    "spec": reference.spec.to_dict(),
                    "logits_folder": str(self._logits_folder),
                }
                if reference_scores:
                    reference_state["splits"] = [split.to_dict() for split in reference_scores.splits]
            files = list(cell.files.values())
            try:
                return Scores.model_validate(
                    self.run_untimed_step(cell, "score", on_progress, files=files, reference=reference_state)
                )
            except CellEnded:
                self._repair_cache(cell)
                raise

        return retry_if_disturbed(attempt)

    def run_untimed_step(
        self, cell: Cell, step: str, on_progress: Callable[[int, int], None] | None = None, **arguments: Any
    ) -> Any:
        """Run one untimed step of a prepared cell, and return its value. Only a trial may use a kept worker."""
        check_unchanged(cell)
        start = self._preparing_worker if cell.spec.is_trial else self._start_untimed_worker
        with self._count_as_preparation(cell), start(cell) as worker:
            worker.on_progress = on_progress
            value = worker.ask(step, spec=cell.spec.to_dict(), prepared=self.prepared_state(cell), **arguments)
            self._record_cache_usage(worker, cell)
        check_unchanged(cell)
        return value

    def _state_for_round(self, cell: Cell) -> dict[str, Any]:
        """Return the prepared state, with what scoring found that a round's checks need."""
        state = self.prepared_state(cell)
        if cell.spec.is_trial and cell.spec.data:
            return state | {"scored_error": state.get("is_lossy") and UNSCORED_ERROR, "known_answer_is_waived": True}
        assessment = self.scorer.assessment(cell)
        if not assessment:
            return state
        return state | {
            "scored_error": assessment.timed_error,
            "known_answer_is_waived": assessment.waives_known_answer,
        }

    @contextlib.contextmanager
    def load_worker(self, cell: Cell) -> Iterator[Worker]:
        """Yield a fresh worker that has loaded the model, checked it and warmed up.

        On exit, raise RoundDisturbed if what the worker measured, or how it failed, must not count.
        """
        watch = self._file_watch(cell)
        watch.before_round()
        self._rounds[cell.id] += 1
        with self._count_as_preparation(cell):  # a template may have to start
            worker = self._start_worker(cell)
        try:
            with worker:
                worker.ask(
                    "load",
                    spec=cell.spec.to_dict(),
                    prepared=self._state_for_round(cell),
                    round_number=self._rounds[cell.id],
                    gpu_locator=cell.gpu_locator,
                    output_dir=str(self._output_dir),
                    artifact_stem=str(self._output_dir / "artifacts" / self._run_id / logs.file_stem(cell.id)),
                )
                worker.ask("warm_up")
                yield worker
        except CellEnded:
            self._raise_if_disturbed(cell, worker)
            self._repair_cache(cell)
            raise
        self._raise_if_disturbed(cell, worker)

    def _start_worker(self, cell: Cell) -> Worker:
        return Worker(self.launcher, cell, self._log_path(cell), cell.spec.timeout_s, "--timeout", self.deadline)

    def _start_untimed_worker(self, cell: Cell) -> Worker:
        timeout_s = cell.spec.prepare_timeout_s
        return Worker(self.launcher, cell, self._log_path(cell), timeout_s, "--prepare-timeout", self.deadline)

    def profile(self, cell: Cell) -> Profile:
        """Profile the cell in a fresh worker, without timing a round. Raise CellEnded if that fails."""

        def attempt() -> Profile:
            with self.load_worker(cell) as worker:
                return Profile.model_validate(worker.ask("profile"))

        return retry_if_disturbed(attempt)

    def _file_watch(self, cell: Cell) -> FileWatch:
        if cell.id not in self._watches:
            self._watches[cell.id] = FileWatch(cell)
        return self._watches[cell.id]

    def measure(self, cell: Cell, profile: bool = False) -> Report:
        """Time one round in a fresh worker, and return its report. Raise CellEnded if the cell fails or is skipped."""

        def attempt() -> Report:
            preparation = self._preparations[cell.id]
            has_control = not cell.spec.is_load_test  # a server may be on another machine
            if has_control:
                self._control.before_round(thread_count(cell.spec.threads))
            started, prepared_s = time.monotonic(), preparation.seconds
            with self.load_worker(cell) as worker:
                worker.ask("time")
                report = worker.finish(profile)
            template_start_s = preparation.seconds - prepared_s  # later rounds do not pay for starting a template
            report.round.wall_s = round(time.monotonic() - started - template_start_s, 3)
            report.round.control_ms = self._control.after_round() if has_control else None
            return report

        report = retry_if_disturbed(attempt)
        report.named_files_digest = self._file_watch(cell).named_files_digest
        return report

    def _raise_if_disturbed(self, cell: Cell, worker: Worker) -> None:
        """Raise RoundDisturbed if a model file was written to, or this process was paused, during the round."""
        if not self._file_watch(cell).check_after_round():
            raise RoundDisturbed("a file of the model was written to while it was measured")
        self._pauses[cell.id] = self._pauses[cell.id] + 1 if worker.was_paused else 0
        if 0 < self._pauses[cell.id] <= MAX_PAUSES:
            raise RoundDisturbed("this process was suspended, or the machine slept, during a round")

    def _repair_cache(self, cell: Cell) -> None:
        """If the cell's cached files are damaged, prepare it again and raise RoundDisturbed to retry the step."""
        prepared = self._prepared.get(cell.id, _Prepared())
        if not all(is_intact(Path(folder)) for folder in prepared.cached_folders):
            for _, ended in self.prepare([cell]):
                raise ended
            raise RoundDisturbed(f"files in the cache {cache_dir()} were damaged or removed")

    def _prepare_in(self, worker: Worker, cell: Cell) -> _Prepared:
        with self._count_as_preparation(cell):
            state = worker.ask("prepare", spec=cell.spec.to_dict())
            return _Prepared(state, self._record_cache_usage(worker, cell), cell.spec)

    @contextlib.contextmanager
    def _count_as_preparation(self, cell: Cell) -> Iterator[None]:
        """Add the time that the block takes to the cell's preparation time."""
        started = time.monotonic()
        yield
        preparation = self._preparations[cell.id]
        preparation.seconds = round(preparation.seconds + time.monotonic() - started, 3)

    def _record_cache_usage(self, worker: Worker, cell: Cell) -> list[str]:
        """Add the worker's use of the cache to the cell's preparation, and return the folders that it used."""
        used, preparation = worker.ask("cache_usage"), self._preparations[cell.id]
        names = {"/".join(Path(folder).parts[-2:]) for folder in used["folders"]}
        preparation.folders = sorted({*preparation.folders, *names})
        preparation.building_s = round(preparation.building_s + used["building_s"], 3)
        return list(used["folders"])

    def result(self, cell: Cell, reports: Sequence[Report], ended: CellEnded | None = None) -> Result:
        """Return the cell's final result, with its quality, preparation and log. An empty log file is deleted."""
        ceilings = self._ceilings.ceilings_for(cell, reports) if self._ceilings and reports and not ended else None
        ending = (ended.status, ended.reason) if ended else None
        result = assemble_result(cell, reports, ending, self.scorer.assessment(cell), ceilings)
        result.changes_weights = self.prepared_state(cell).get("changes_weights")
        result.was_quantized = self.prepared_state(cell).get("was_quantized") or None
        log = self._log_path(cell)
        self._watches.pop(cell.id, None)
        if reports and not cell.downloads:  # the time of a download says nothing about the next run
            result.preparation = self._preparations[cell.id].model_copy()
        log_ending = logs.read_tail(log)
        if log_ending.content:
            result.log = log.relative_to(self._output_dir).as_posix()
        else:
            log.unlink(missing_ok=True)
        if result.status == "FAIL" and not (cell.spec.is_load_test and cell.spec.data):  # a server may log its prompts
            result.log_tail = log_ending.tail()
        result.server_quotes = log_ending.server_quotes()
        return result

    def _log_path(self, cell: Cell) -> Path:
        return log_dir(self._output_dir, self._run_id) / f"{logs.file_stem(cell.id)}.log"


def log_dir(output_dir: Path, run_id: str) -> Path:
    """Return the absolute path of the folder that holds a run's logs."""
    return output_dir.absolute() / "logs" / run_id


def _has_same_model_files(first: Cell, other: Cell) -> bool:
    return (first.spec.source, first.spec.weights) == (other.spec.source, other.spec.weights)


def _worker_key(cell: Cell) -> tuple[object, ...]:
    return cell.module, *cell.imports


def _can_share_worker(first: Cell, other: Cell) -> bool:
    return first.module is not None and _worker_key(first) == _worker_key(other)
