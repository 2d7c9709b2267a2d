"""Takes plans to stored runs, and then makes their export. The command line and the API both go through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from veribench.core.analysis.metrics.budgets import unmeasured_budgets
from veribench.core.analysis.tuning.outcome import tuned_winner
from veribench.core.common.errors import NothingToExport, UsageError, did_you_mean
from veribench.core.process.signals import defer_stop_signals
from veribench.core.schema import Run
from veribench.utils.commands.execute import execute
from veribench.utils.commands.exit_handling import INTERRUPTED_EXIT_CODE, exit_code_for
from veribench.utils.commands.recorder import RunStore, in_run_working_folder
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.durations import update_estimates_from_history
from veribench.utils.planning.plan import Plan

from rich.console import Console

Executor = Callable[[Sequence[RunStore], Console], None]  # measures the stores' pending cells, and shows its progress


@dataclass
class RunOutcome:
    """How `run_and_export` ended.

    Attributes:
        runs: One stored run for each plan.
        interrupt: The interrupt that stopped the measurement, if there was one.
        export_refusal: Why some model was not exported, if an export was asked for.
    """

    runs: list[Run]
    interrupt: KeyboardInterrupt | None = None
    export_refusal: NothingToExport | None = None

    @property
    def exit_code(self) -> int:
        """Return the exit code of benchmark.py."""
        if self.interrupt:
            return INTERRUPTED_EXIT_CODE
        if any(run.tuning for run in self.runs):
            return 0 if all(map(tuned_winner, self.runs)) and not self.export_refusal else 1
        code = exit_code_for([result.status for run in self.runs for result in run.results])
        return code or (1 if self.export_refusal else 0)


def run_and_export(
    plans: Sequence[Plan],
    output_dir: Path,
    backends: Mapping[str, Backend],
    *,
    progress: Console,
    results: Console,
    on_start: Callable[[Plan], None],
    on_saved: Callable[[RunStore, bool], None] | None = None,
    resumed: Path | None = None,
    executor: Executor = execute,
) -> RunOutcome:
    """Measure each plan, store it as a run, and make the export that its config asks for.

    A failed cell, a refused export and an interrupt during the measurement are all part of the outcome, and are not
    raised. Nothing is exported after an interrupt.

    Args:
        plans: What to measure. There are several only on Slurm, one for each kind of node.
        output_dir: The folder for a new run's files.
        backends: The installed backends, by name.
        progress: The console that shows the progress of the measurement.
        results: The console that says what was exported.
        on_start: Called for each plan once its run file exists, before anything is measured.
        on_saved: Called for each run once it is saved and before it is exported, with whether it was interrupted.
        resumed: The run file to continue, in place of starting a new one.
        executor: Measures the cells. The default does so on this machine.
    """
    for plan in plans:
        update_estimates_from_history(plan.cells, plan.system.machine, resumed.parent if resumed else output_dir)
    stores, interrupt = [], None
    try:
        with defer_stop_signals():
            if resumed:
                stores = [RunStore.reopen(resumed, plans[0].config)]
            else:
                stores = [RunStore.create(output_dir, plan) for plan in plans]
        for plan in plans:
            on_start(plan)
        with in_run_working_folder(stores[0].run):
            executor(stores, progress)
    except KeyboardInterrupt as error:
        interrupt = error
    outcome = RunOutcome([store.run for store in stores], interrupt)
    for store in stores:
        store.close()  # An interrupt may have come before the executor entered the store, or as it left it.
        if on_saved:
            on_saved(store, interrupt is not None)
        _check_budgets_applied(store.run)
        if store.run.export_pending and store.run.tuning and store.run.pending and not interrupt:
            outcome.export_refusal = NothingToExport(["Nothing was exported, since no winner is confirmed yet."])
        elif store.run.export_pending and not interrupt:
            outcome.export_refusal = _export(store, backends, results) or outcome.export_refusal
    return outcome


def _check_budgets_applied(run: Run) -> None:
    """Raise UsageError if a finished run had a budget on a metric that no cell has, which is probably a typo."""
    if not run.pending and (unused := unmeasured_budgets(run.results)):
        known = dict.fromkeys(name for result in run.results for name in result.metrics)
        raise UsageError(
            f"--budget {unused[0]} applied to no cell, since none has that metric.{did_you_mean(unused[0], known)}"
        )


def _export(store: RunStore, backends: Mapping[str, Backend], console: Console) -> NothingToExport | None:
    """Make the export that the run was started with, and return the refusal if some model was not exported.

    Any other error leaves the export pending, so that --resume tries it again.
    """
    from veribench.utils.commands.export import export_winners  # slow to import

    run, refusal = store.run, None
    try:
        export_winners(run, run.resolve_config_path(run.config["export"]), store.output_dir, backends, console)
    except NothingToExport as error:
        refusal = error
    store.clear_pending_export()
    return refusal
