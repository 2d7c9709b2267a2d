"""Runs a plan, or what an interrupted run has left, and stores it."""

from pathlib import Path

from veribench.core.analysis.verdicts import system_differences
from veribench.core.errors import UsageError
from veribench.core.run.bench import Bench, log_dir
from veribench.core.run.launcher import Launcher
from veribench.core.run.orchestrator import Orchestrator
from veribench.core.schema import Run
from veribench.utils.plan import Plan
from veribench.utils.reports.progress import ProgressDisplay
from veribench.utils.scripts import inspect_script
from veribench.utils.store import RunStore
from veribench.utils.system import fingerprint

from rich.console import Console


def execute(store: RunStore, console: Console) -> None:
    """Measure the store's pending cells. An interrupt passes through, with everything saved."""
    run = store.run
    cells, done = list(run.pending), {name: len(rounds) for name, rounds in store.earlier_rounds.items()}
    with (
        store,
        Launcher(log_dir(store.output_dir, run.run_id)) as launcher,
        ProgressDisplay(console, cells, done) as progress,
    ):
        bench = Bench(launcher, store.output_dir, run.run_id)
        try:
            Orchestrator(bench, store, progress).run(cells, store.earlier_rounds, list(run.results))
        except OSError as error:
            raise UsageError(f"the run cannot go on: {error}. Fix that, then use --resume {run.run_id}.") from error


def plan_to_resume(run: Run, path: Path, dry_run: bool) -> Plan:
    """One run file holds one fingerprint, so the rest must be measured on the same system."""
    if run.pending and run.paired_with:
        raise UsageError(f"{path} is one side of a live comparison, which cannot be resumed. Run compare.py again.")
    if run.pending:
        now = fingerprint(run.pending[0].spec.python, remember=not dry_run)
        if now.machine != run.system.machine:
            raise UsageError(f"{path} was measured on {run.system.machine_name}, not on this machine. Start a new run.")
        scripts = {cell.spec.script: cell.script_digest for cell in run.pending if cell.spec.script}
        changed = [f"{name} was edited" for name, digest in scripts.items() if inspect_script(name).digest != digest]
        if changed := changed + list(map(str, system_differences(run.system, now))):
            raise UsageError(f"the system has changed since {path} began ({', '.join(changed)}). Start a new run.")
    return Plan(run.system, run.pending, run.config)


def exit_code(run: Run) -> int:
    statuses = {result.status for result in run.results}
    return 1 if "FAIL" in statuses else 0 if "PASS" in statuses else 3
