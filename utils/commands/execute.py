"""Runs a plan, or what an interrupted run has left, and stores it."""

import importlib
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from veribench.core.analysis.gate.verdicts import system_differences
from veribench.core.analysis.metrics.budgets import idle_budgets
from veribench.core.analysis.ranking.rankings import open_duels
from veribench.core.common.errors import MachineTrouble, UsageError, suggestion
from veribench.core.common.files import user_path
from veribench.core.common.formatting import counted
from veribench.core.scheduler.cell_runner import Bench, log_dir
from veribench.core.scheduler.file_watch import changed_files
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.orchestrator import Orchestrator, by_model
from veribench.core.scheduler.settling import Settler
from veribench.core.schema import Cell, Run
from veribench.utils.commands.recorder import RunStore
from veribench.utils.machine.system import fingerprint
from veribench.utils.models.scripts import inspect_script
from veribench.utils.planning.plan import Plan
from veribench.utils.reports.progress import ProgressDisplay
from veribench.utils.reports.terminal import print_note, say
from veribench.utils.store.run_lookup import is_live_side

from rich.console import Console


class _ReadyingTheReports(ProgressDisplay):
    """Imports their slow libraries while the first worker imports its own, and is done before anything is timed."""

    def __init__(self, console: Console, cells: Sequence[Cell], done: Mapping[str, int]) -> None:
        super().__init__(console, cells, done)
        self._needs_statistics = any(cell.spec.rounds > 1 for cell in cells)
        self._importing = threading.Thread(target=self._import)

    def _import(self) -> None:
        importlib.import_module("veribench.utils.reports.html_page")
        if self._needs_statistics:
            importlib.import_module("scipy.special")

    def __enter__(self) -> Self:
        self._importing.start()
        return super().__enter__()

    def round_started(self, cell: Cell, number: int) -> None:
        self._importing.join()
        super().round_started(cell, number)


def execute(store: RunStore, console: Console) -> None:
    """Measure the store's pending cells. An interrupt passes through, with everything saved."""
    run = store.run
    cells, done = list(run.pending), {name: len(rounds) for name, rounds in store.earlier_rounds.items()}
    with (
        store,
        Launcher(log_dir(store.output_dir, run.run_id)) as launcher,
        _ReadyingTheReports(console, cells, done) as progress,
    ):
        bench = Bench(launcher, store.output_dir, run.run_id)
        try:
            Orchestrator(bench, store, progress).run(cells, store.earlier_rounds, list(run.results))
            if seconds := run.config.get("settle"):
                Settler(run, bench, progress.pair_started, store.correct).settle(None if seconds is True else seconds)
        except (OSError, MachineTrouble) as error:
            raise cannot_go_on(error, run) from error


def cannot_go_on(cause: object, run: Run) -> MachineTrouble:
    return MachineTrouble(f"the run cannot go on: {cause}. Fix that, then use --resume {run.run_id}.")


def prepare_only(plan: Plan, console: Console) -> int:
    """Fill the caches, on this host's CPU whatever the cells' devices. Returns the exit code."""
    ready, faults = 0, []
    with tempfile.TemporaryDirectory() as folder:
        log_dir(Path(folder), "").mkdir()
        with Launcher(Path(folder)) as launcher:
            for group in by_model(plan.cells):
                here = {"device": "cpu", "provider": None, "runtime": None}
                cells = [cell.model_copy(update={"spec": cell.spec.model_copy(update=here)}) for cell in group]
                say(console, f"preparing {cells[0].spec.model}")
                launcher.keep_only(cells)
                ended = list(Bench(launcher, Path(folder), "").prepare(cells))
                ready += len(cells) - len(ended)
                faults += [(fault.status, cell.spec.model, fault.reason) for cell, fault in ended]
    for status, model, reason in dict.fromkeys(
        [*faults, *(("SKIP", c.spec.model, c.skip) for c in plan.cells if c.skip)]
    ):
        print_note(console, status, f"{model}: {reason}")
    say(console, f"{counted(ready, 'cell')} prepared.", "bold")
    return exit_code([status for status, *_ in faults] + (["PASS"] if ready else []))


def plan_to_resume(run: Run, path: Path, dry_run: bool, given: Mapping[str, object] | None = None) -> Plan:
    """One run file holds one fingerprint, so the rest must be measured on the same system.

    `given` are settings to add. A run that has made its export makes another only if that is given again.
    """
    if run.is_baseline:
        raise UsageError(f"{path} is a saved baseline, which has nothing to resume. Name the run itself.")
    config = _config_to_resume(run, path, given or {})
    settle = (given or {}).get("settle")
    if settle and (config.get("executor") == "slurm" or (not run.pending and open_duels(run) and not run.contenders)):
        raise UsageError(f"{path} does not keep what live pairs need. Measure it again here, with --settle.")
    cells = run.pending + (run.contenders if config.get("settle") else [])
    if run.pending and is_live_side(run):
        raise UsageError(f"{path} is one side of a live comparison, which cannot be resumed. Run compare.py again.")
    planned = {name: value for cell in cells for name, value in cell.files.items()}
    if edited := changed_files(planned):
        raise UsageError(f"{edited[0]} was edited or removed since {path} began. Put it back, or start a new run.")
    # A job checks its node itself, and a server's run holds nothing of this machine.
    if cells and run.config.get("executor") != "slurm" and not run.config.get("server"):
        now = fingerprint(cells[0].spec.python, remember=not dry_run)
        if now.machine != run.system.machine:
            raise UsageError(f"{path} was measured on {run.system.machine_name}, not on this machine. Start a new run.")
        scripts = {cell.spec.script: cell.script_digest for cell in cells if cell.spec.script}
        changed = [f"{name} was edited" for name, digest in scripts.items() if inspect_script(name).digest != digest]
        # A later version records more libraries, and one that the run never recorded tells nothing.
        now.libraries = {name: version for name, version in now.libraries.items() if name in run.system.libraries}
        now.given_name = run.system.given_name
        if changed := changed + list(map(str, system_differences(run.system, now))):
            raise UsageError(f"the system has changed since {path} began ({', '.join(changed)}). Start a new run.")
    return Plan(run.system, run.pending, config)


def _config_to_resume(run: Run, path: Path, given: Mapping[str, object]) -> dict[str, Any]:
    config = dict(run.config)
    if not (run.pending or run.export_pending):
        config.pop("export", None)
    if "export" in config and "export" not in given:
        is_relative = not user_path(config["export"]).is_absolute()
        if is_relative and not os.path.isdir(run.working_folder or ""):
            raise UsageError(
                f"{path} was to be exported to {config['export']}, in a working folder that is unknown or gone. "
                "Give --export again."
            )
    return config | dict(given)


def check_budgets_applied(run: Run) -> None:
    if not run.pending and (idle := idle_budgets(run.results)):
        known = dict.fromkeys(name for result in run.results for name in result.metrics)
        raise UsageError(
            f"--budget {idle[0]} applied to no cell, since none has that metric.{suggestion(idle[0], known)}"
        )


def exit_code(statuses: Sequence[str]) -> int:
    return 1 if "FAIL" in statuses else 0 if "PASS" in statuses else 3
