"""Measures a run's cells on this machine, or only prepares their models."""

import importlib
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from veribench.core.common.errors import MachineError
from veribench.core.common.formatting import pluralize
from veribench.core.scheduler.cell_runner import CellRunner, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.orchestrator import Orchestrator, group_by_model
from veribench.core.scheduler.settling import Settler
from veribench.core.schema import Cell, Run
from veribench.utils.commands.exit_handling import exit_code_for
from veribench.utils.commands.recorder import RunStore
from veribench.utils.planning.plan import Plan
from veribench.utils.reports.progress import ProgressDisplay
from veribench.utils.reports.terminal import print_line, print_note

from rich.console import Console


class _ProgressWithPreloading(ProgressDisplay):
    """A progress display that also imports the slow libraries of the reports, in a thread.

    The imports overlap with the start of the first worker, and are finished before anything is timed.
    """

    def __init__(self, console: Console, cells: Sequence[Cell], done: Mapping[str, int]) -> None:
        super().__init__(console, cells, done)
        self._needs_statistics = any(cell.spec.rounds > 1 for cell in cells)
        self._importing = threading.Thread(target=self._import)

    def _import(self) -> None:
        importlib.import_module("veribench.utils.reports.html_page")
        importlib.import_module("veribench.utils.reports.run_report")
        if self._needs_statistics:
            importlib.import_module("scipy.special")

    def __enter__(self) -> Self:
        self._importing.start()
        return super().__enter__()

    def round_started(self, cell: Cell, number: int) -> None:
        self._importing.join()
        super().round_started(cell, number)


def execute(stores: Sequence[RunStore], console: Console) -> None:
    """Measure the pending cells of a single store on this machine, or search among them for --tune.

    An interrupt is raised to the caller, once everything measured has been saved.
    """
    (store,) = stores
    run = store.run
    with store, Launcher(log_dir(store.output_dir, run.run_id)) as launcher:
        runner = CellRunner(launcher, store.output_dir, run.run_id, run.system)
        try:
            if run.tuning:
                from veribench.utils.commands.tune import continue_search  # slow to import

                continue_search(store, runner, console, partial(_measure_pending, store, runner, console))
            else:
                _measure_pending(store, runner, console)
        except (OSError, MachineError) as error:
            raise run_stopped_error(error, run) from error


def _measure_pending(store: RunStore, runner: CellRunner, console: Console) -> None:
    run, cells = store.run, list(store.run.pending)
    done = {name: len(rounds) for name, rounds in store.earlier_rounds.items()}
    with _ProgressWithPreloading(console, cells, done) as progress:
        Orchestrator(runner, store, progress).run(cells, store.earlier_rounds, list(run.results))
        if seconds := run.config.get("settle"):
            settler = Settler(run, runner, progress.pair_started, store.replace_result)
            settler.settle(None if seconds is True else seconds)


def run_stopped_error(cause: object, run: Run) -> MachineError:
    """Return the error for a problem with the machine that stops the run. It says how to resume."""
    return MachineError(f"the run cannot go on: {cause}. Fix that, then use --resume {run.run_id}.")


def prepare_only(plan: Plan, console: Console) -> int:
    """Download and convert the plan's models into the cache, measure nothing, and return the exit code.

    The work is done on this host's CPU, whatever the cells' devices are.
    """
    ready, faults = 0, []
    with tempfile.TemporaryDirectory() as folder:
        log_dir(Path(folder), "").mkdir()
        with Launcher(Path(folder)) as launcher:
            for group in group_by_model(plan.cells):
                on_cpu = {"device": "cpu", "provider": None, "runtime": None}
                cells = [cell.model_copy(update={"spec": cell.spec.model_copy(update=on_cpu)}) for cell in group]
                print_line(console, f"preparing {cells[0].spec.model}")
                launcher.keep_only(cells)
                stopped = list(CellRunner(launcher, Path(folder), "").prepare(cells))
                ready += len(cells) - len(stopped)
                faults += [(fault.status, cell.spec.model, fault.reason) for cell, fault in stopped]
    skips = [("SKIP", cell.spec.model, cell.skip) for cell in plan.cells if cell.skip]
    for status, model, reason in dict.fromkeys([*faults, *skips]):
        print_note(console, status, f"{model}: {reason}")
    print_line(console, f"{pluralize(ready, 'cell')} prepared.", "bold")
    return exit_code_for([status for status, *_ in faults] + (["PASS"] if ready else []))
