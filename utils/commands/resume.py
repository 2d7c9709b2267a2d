"""Plans the rest of an interrupted run, for --resume, and refuses if the results would not belong together."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from veribench.core.analysis.gate.verdicts import system_differences
from veribench.core.analysis.ranking.rankings import undecided_duels
from veribench.core.analysis.tuning.outcome import is_searching
from veribench.core.common.errors import UsageError
from veribench.core.common.files import user_path, working_folder
from veribench.core.scheduler.file_watch import changed_files
from veribench.core.schema import Cell, Run
from veribench.utils.commands.export_folder import check_folder, check_inputs_are_outside
from veribench.utils.commands.recorder import in_run_working_folder
from veribench.utils.machine.system import fingerprint
from veribench.utils.models.scripts import inspect_script
from veribench.utils.planning.plan import Plan
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import is_live_side


def plan_resume(path: Path, settings: Mapping[str, Any], dry_run: bool) -> tuple[Plan, Path]:
    """Return the plan of what the run file has left to do, and a path to it that is valid in the run's working folder.

    `settings` are added to the run's config. A run that has made its export makes another only if they ask for it.
    """
    run, settings = read_run(path), dict(settings)
    if run.working_folder != working_folder():  # The rest is measured there, but the paths just typed start here.
        path = path.absolute()
        if settings.get("export"):
            settings["export"] = str(user_path(settings["export"]).absolute())
    with in_run_working_folder(run):
        plan = _plan_the_rest(run, path, settings, dry_run)
        if folder := plan.config.get("export"):
            check_folder(folder)
            specs = [result.spec for result in run.results] + [cell.spec for cell in run.pending]
            check_inputs_are_outside(folder, specs, path.parent)
    return plan, path


def _plan_the_rest(run: Run, path: Path, settings: Mapping[str, Any], dry_run: bool) -> Plan:
    if run.is_baseline:
        raise UsageError(f"{path} is a saved baseline, which has nothing to resume. Name the run itself.")
    config = _resumed_config(run, path, settings)
    if settings.get("settle") and (config.get("executor") == "slurm" or _lacks_cells_to_settle(run)):
        raise UsageError(f"{path} does not keep what live pairs need. Measure it again here, with --settle.")
    if settings.get("tune") and not is_searching(run):
        raise UsageError(f"{path} has no unfinished search to give more time. Start a new run with --tune.")
    if run.pending and is_live_side(run):
        raise UsageError(f"{path} is one side of a live comparison, which cannot be resumed. Run compare.py again.")
    cells = run.pending + (run.contenders if config.get("settle") else [])
    planned_digests = {name: digest for cell in cells for name, digest in cell.files.items()}
    if edited := changed_files(planned_digests):
        raise UsageError(f"{edited[0]} was edited or removed since {path} began. Put it back, or start a new run.")
    # A Slurm job checks its own node, and a run against a server records nothing about this machine.
    if cells and run.config.get("executor") != "slurm" and not run.config.get("server"):
        _check_same_system(run, cells, path, dry_run)
    return Plan(run.system, run.pending, config, run.tuning if is_searching(run) else None)


def _lacks_cells_to_settle(run: Run) -> bool:
    """Return whether a finished run has undecided rankings, but has not kept the cells to measure again."""
    return not run.pending and bool(undecided_duels(run)) and not run.contenders


def _resumed_config(run: Run, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's config with `settings` added, and without an export that has already been made."""
    config = dict(run.config)
    if not (run.pending or run.export_pending):
        config.pop("export", None)
    if "export" in config and "export" not in settings:
        is_relative = not user_path(config["export"]).is_absolute()
        if is_relative and not os.path.isdir(run.working_folder or ""):
            raise UsageError(
                f"{path} was to be exported to {config['export']}, in a working folder that is unknown or gone. "
                "Give --export again."
            )
    return config | dict(settings)


def _check_same_system(run: Run, cells: Sequence[Cell], path: Path, dry_run: bool) -> None:
    """Raise UsageError if the machine, its software or a script has changed. A run file describes only one system."""
    current = fingerprint(cells[0].spec.python, remember=not dry_run)
    if current.machine != run.system.machine:
        raise UsageError(f"{path} was measured on {run.system.machine_name}, not on this machine. Start a new run.")
    scripts = {cell.spec.script: cell.script_digest for cell in cells if cell.spec.script}
    changes = [f"{name} was edited" for name, digest in scripts.items() if inspect_script(name).digest != digest]
    # A later version of Veribench records more libraries, and one that the run never recorded is not a change.
    current.libraries = {name: version for name, version in current.libraries.items() if name in run.system.libraries}
    current.given_name = run.system.given_name
    changes += map(str, system_differences(run.system, current))
    if changes:
        raise UsageError(f"the system has changed since {path} began ({', '.join(changes)}). Start a new run.")
