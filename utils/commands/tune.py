"""Runs the search of --tune: the baseline's trial, the search itself, and then storing its winner."""

import contextlib
from collections.abc import Callable

from veribench.core.analysis.tuning.candidates import answers_key, candidate_name
from veribench.core.analysis.tuning.outcome import is_searching, tuned_winner
from veribench.core.analysis.tuning.search import find_winner
from veribench.core.common.errors import OutOfTime
from veribench.core.common.files import write_atomically
from veribench.core.process.signals import defer_stop_signals
from veribench.core.scheduler.cell_runner import CellRunner, log_dir
from veribench.core.scheduler.settling import DEFAULT_SECONDS_PER_DUEL, Settler
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell
from veribench.core.schema.tuning import TUNED_CONFIG, Dropped, Tuning, tune_seconds
from veribench.utils.commands.recorder import RunStore
from veribench.utils.commands.tune_lab import WorkerLab
from veribench.utils.commands.tune_time import TimeBudget
from veribench.utils.config import registry
from veribench.utils.models.file_kinds import LIVE_SUFFIX
from veribench.utils.reports.reproduce import config_text
from veribench.utils.reports.tuning import SearchProgress

from rich.console import Console

START_BATCH_SIZE = {"cpu": 4, "gpu": 16}  # of the first trials. It is 1 with a budget, and for generative models


def continue_search(store: RunStore, runner: CellRunner, console: Console, measure_pending: Callable[[], None]) -> None:
    """Search until there is a winner, and write its config. After the search, a resumed run has `measure_pending`."""
    try:
        if is_searching(store.run):
            _search(store, runner, console)
        else:
            measure_pending()
    finally:
        _write_tuned_config(store)


def _search(store: RunStore, runner: CellRunner, console: Console) -> None:
    """Continue the run's search, and store its winner and the baseline as the run's results.

    If the time ends before there is an answer, the candidates stay pending, for --resume.
    """
    run = store.run
    assert run.tuning
    budget = TimeBudget(run.tuning, tune_seconds(run.config), exports=bool(run.export_pending))
    progress = SearchProgress(console, budget.seconds, lambda: budget.left_s)
    lab = WorkerLab(store, runner, budget, progress)
    run.tuning.needs_more_time = False
    try:
        with contextlib.suppress(OutOfTime), runner.keeping_workers(), runner.scoring():
            baseline = _try_baseline(run.tuning, lab, budget, run.config.get("max_latency_ms"))
            winner = baseline and find_winner(list(run.pending), baseline, run.tuning, lab)
            run.tuning.needs_more_time = not winner and any(each.kind == "no_time" for each in run.tuning.dropped)
            if not run.tuning.needs_more_time:
                _store_outcome(store, run.tuning, lab, winner)
        if (seconds := min(budget.left_s - budget.exporting_s(), DEFAULT_SECONDS_PER_DUEL)) > 0 and run.contenders:
            Settler(run, runner, progress.pair_started, store.replace_result).settle(seconds)
    finally:
        budget.record()
        for log in log_dir(store.output_dir, run.run_id).glob("*.log"):
            if not log.stat().st_size:
                log.unlink()


def _try_baseline(tuning: Tuning, lab: WorkerLab, budget: TimeBudget, max_latency_ms: float | None) -> Cell | None:
    """Time and score the baseline, from which the later steps' times are estimated. Return None if it fails."""
    spec = tuning.baselines[0].spec
    is_batched = registry().workload(spec.use_case, spec.mode).optimisable and not (spec.budget or max_latency_ms)
    most = START_BATCH_SIZE["cpu" if spec.device == "cpu" else "gpu"] if is_batched else 1
    smallest = min(tuning.baselines, key=lambda cell: cell.spec.batch_size or 0)
    fitting = [cell for cell in tuning.baselines if (cell.spec.batch_size or 0) <= most]
    if smallest.downloads:
        with contextlib.suppress(CellEnded):  # Its trial then says what is wrong.
            lab.prepare(smallest)
        budget.start()
    for cell in (max(fitting, key=lambda cell: cell.spec.batch_size or 0, default=smallest), smallest):
        if cell.id not in tuning.trials:
            with lab.essential_step():
                tuning.trials[cell.id] = lab.time(cell)
        if not (failure := tuning.trials[cell.id].failure):
            budget.baseline = cell
            break
    if not failure and tuning.search_data:
        looks, data = tuning.screenings.setdefault(answers_key(cell.spec), {}), tuning.search_data[0]
        if data.samples not in looks:
            with lab.essential_step():
                looks[data.samples] = lab.screen(cell, data)
        failure = looks[data.samples].failure
        tuning.final_samples = tuning.final_samples or budget.choose_final_samples()
    if failure:
        tuning.dropped = [Dropped(name=f"the baseline, {candidate_name(cell.spec)}", kind="failed", reason=failure)]
    return None if failure else cell


@defer_stop_signals()
def _store_outcome(store: RunStore, tuning: Tuning, lab: WorkerLab, winner: Cell | None) -> None:
    """End the search, and store the results of the winner's confirmation if there is one."""
    if winner:
        baseline = lab.confirmed[0][0]
        may_win = not winner.spec.budget and any(cell.id == baseline.id for cell in store.run.pending)
        tuning.finalists = list(dict.fromkeys([winner.id, *([baseline.id] if may_win else [])]))
        tuning.baseline = baseline.id if any(cell.id == baseline.id for cell in tuning.baselines) else None
    tuning.baselines = []
    store.set_pending([cell for cell, _ in lab.confirmed])
    for _, result in lab.confirmed:
        store.add_result(result)


def _write_tuned_config(store: RunStore) -> None:
    """Write the config that measures the winner again. A model that was an object in memory can have none."""
    run, winner = store.run, tuned_winner(store.run)
    if run.tuning and winner and not winner.spec.source.endswith(LIVE_SUFFIX):
        file = store.output_dir / "artifacts" / run.run_id / TUNED_CONFIG
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, config_text(winner, run.config, f"The winner of --tune in run {run.run_id}."))
        run.tuning.config_file = file.relative_to(store.output_dir).as_posix()
