"""What every way of scheduling rounds needs: prepared cells, loaded workers and finished results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.core.analysis.assemble import assemble
from veribench.core.run import logs
from veribench.core.run.launcher import Launcher
from veribench.core.run.worker import CellEnded, Worker
from veribench.core.schema import Cell, Report, Result


class Bench:
    def __init__(self, launcher: Launcher, output_dir: Path, run_id: str) -> None:
        self.launcher = launcher
        self._output_dir = output_dir.absolute()
        self._run_id = run_id
        self._prepared: dict[str, dict[str, Any]] = {}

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
                with Worker(self.launcher, first, self._log(first), limit, "--prepare-timeout") as worker:
                    self._prepared[cell.id] = worker.ask("prepare", spec=cell.spec.to_dict())
                    while left and _share_a_child(first, left[0]):
                        cell = left.pop(0)
                        self._prepared[cell.id] = worker.ask("prepare", spec=cell.spec.to_dict())
            except CellEnded as ended:
                if ended.whole_model:
                    yield from ((each, ended) for each in [cell, *left] if _same_files(cell, each))
                    left = [each for each in left if not _same_files(cell, each)]
                elif cell is first:
                    yield cell, ended
                else:  # again in a child of its own, so that the fault and the log are its own
                    left.insert(0, cell)

    @contextlib.contextmanager
    def loaded(self, cell: Cell) -> Iterator[Worker]:
        """A fresh worker that has loaded the model, checked it and warmed up."""
        with Worker(self.launcher, cell, self._log(cell), cell.spec.timeout_s, "--timeout") as worker:
            worker.ask(
                "load",
                spec=cell.spec.to_dict(),
                prepared=self._prepared.get(cell.id, {}),
                gpu_locator=cell.gpu_locator,
                output_dir=str(self._output_dir),
                artifact_stem=str(self._output_dir / "artifacts" / self._run_id / logs.file_stem(cell.id)),
            )
            worker.ask("warm_up")
            yield worker

    def measure(self, cell: Cell, profile: bool = False) -> Report:
        with self.loaded(cell) as worker:
            worker.ask("time")
            return worker.finish(profile)

    def result(self, cell: Cell, reports: Sequence[Report], ended: CellEnded | None = None) -> Result:
        result = assemble(cell, reports, (ended.status, ended.reason) if ended else None)
        log = self._log(cell)
        if logs.size(log):
            result.log = log.relative_to(self._output_dir).as_posix()
        else:
            log.unlink(missing_ok=True)
        if result.status == "FAIL":
            result.log_tail = logs.tail(log)
        return result

    def _log(self, cell: Cell) -> Path:
        return log_dir(self._output_dir, self._run_id) / f"{logs.file_stem(cell.id)}.log"


def log_dir(output_dir: Path, run_id: str) -> Path:
    return output_dir.absolute() / "logs" / run_id


def _same_files(first: Cell, other: Cell) -> bool:
    return (first.spec.source, first.spec.weights) == (other.spec.source, other.spec.weights)


def _share_a_child(first: Cell, other: Cell) -> bool:
    return first.module is not None and (first.module, first.imports) == (other.module, other.imports)
