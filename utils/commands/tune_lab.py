"""Makes the measurements that a search asks for, with the workers, the cache and the scoring of an ordinary run."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from veribench.core.analysis.metrics.assemble import assemble_result, check_failure_reason
from veribench.core.analysis.metrics.budgets import budget_breaches
from veribench.core.analysis.metrics.readings import reported_headline, typical_latency_ms
from veribench.core.analysis.metrics.roofline import main_work
from veribench.core.analysis.quality.assessment import Assessment
from veribench.core.analysis.ranking.rankings import has_valid_timings, is_rejected
from veribench.core.analysis.tuning.candidates import candidate_name, may_be_lossy
from veribench.core.common.errors import OutOfTime
from veribench.core.common.notices import Fault, WarningKind
from veribench.core.scheduler.cell_runner import CellRunner
from veribench.core.scheduler.orchestrator import Orchestrator
from veribench.core.scheduler.settling import latest_log_ratio, unrecorded_pair
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result, Spec
from veribench.core.schema.profile import Work
from veribench.core.schema.quality import DataSet
from veribench.core.schema.tuning import Rejection, RepairStep, Screening, Trial, Tuning
from veribench.utils.commands.recorder import RunStore
from veribench.utils.commands.tune_time import TimeBudget, trial_spec
from veribench.utils.config import Variant, registry
from veribench.utils.reports.text import format_number
from veribench.utils.reports.tuning import SearchProgress

NEAR_THE_BUDGET = 1.3  # A trial that misses a limit by less is repeated, since one slow call may be the cause.
REPAIR_SHARE = 0.5  # of the time that is left, for finding the layers; the rest is for trying them


class WorkerLab:
    """The `Lab` of a real search. Its steps are cut short once only the time to confirm a winner is left."""

    def __init__(self, store: RunStore, runner: CellRunner, budget: TimeBudget, progress: SearchProgress) -> None:
        assert store.run.tuning
        self._store = store
        self._tuning: Tuning = store.run.tuning
        self._runner = runner
        self._budget = budget
        self._progress = progress
        self._leader: Cell | None = None
        self._is_essential = False
        self._judged: list[Cell] = []  # the baseline and the candidate, on the held-out samples
        self.confirmed: list[tuple[Cell, Result]] = []  # the same, once the candidate has won

    # Time.

    def seconds_to_search(self) -> float:
        assert self._budget.baseline
        return self._budget.left_s - self._budget.confirming_s(self._leader or self._budget.baseline)

    def note_leader(self, cell: Cell) -> None:
        self._leader = cell
        self._progress.leader = f"{candidate_name(cell.spec)}, {self._tuning.trials[cell.id].figure}"

    @contextlib.contextmanager
    def essential_step(self) -> Iterator[None]:
        """Run a step without which there is no answer. It starts if any time is left, and is never cut short.

        A resumed run always takes it, or it could never finish.
        """
        if self._budget.left_s <= 0 and not self._store.is_resumed:
            raise OutOfTime
        self._is_essential = True
        try:
            yield
        finally:
            self._is_essential = False

    @contextlib.contextmanager
    def _step(self, doing: str, cell: Cell, expected_s: float, later_s: float = 0) -> Iterator[float]:
        """Save the run, and yield the seconds that a step on this candidate may take. `later_s` is kept for it too."""
        seconds = math.inf
        if not self._is_essential:
            seconds = min(self.seconds_to_search(), self._budget.left_s - self._budget.confirming_s(cell) - later_s)
            if seconds < expected_s:
                raise OutOfTime
        self._budget.record()
        self._store.save()
        self._progress.step(doing)
        self._runner.deadline = time.monotonic() + seconds
        try:
            yield seconds
        finally:
            self._runner.deadline = math.inf

    # The search.

    def time(self, cell: Cell) -> Trial:
        short, expected_s, later_s = self._trial_cell(cell), 0.0, 0.0
        if not self._is_essential:
            building_s = registry().variants.get(cell.spec.variant, Variant()).building_s
            expected_s, later_s = building_s + self._budget.round_s(cell, short.spec), self._budget.screening_s(cell)
        with self._step(f"timing {candidate_name(cell.spec)}", cell, expected_s, later_s):
            trial = self._time_once(short)
            if 1 < trial.budget_use < NEAR_THE_BUDGET:
                trial = min(trial, self._time_once(short), key=lambda each: (bool(each.failure), each.budget_use))
        self._progress.outcome(trial.failure or f"{trial.figure}{f'; {trial.breach}' if trial.breach else ''}")
        return trial

    def _time_once(self, cell: Cell) -> Trial:
        try:
            self.prepare(cell)
            reports = [self._runner.measure(cell)]
        except CellEnded as ended:
            return Trial(failure=ended.reason, fault=ended.fault)
        result = assemble_result(cell, reports)
        if not (has_valid_timings(result) or result.fault == Fault.RATE_TOO_HIGH):
            return Trial(failure=result.reason, fault=result.fault)
        trial = _trial_of(result, self._store.run.config.get("max_latency_ms"))
        if self._budget.baseline:
            state = self._runner.prepared_state(cell)
            is_rounded = state.get("is_lossy") and cell.spec.precision != self._budget.baseline.spec.precision
            trial.is_lossy = may_be_lossy(cell.spec, self._budget.baseline.spec) or bool(
                is_rounded or state.get("changes_weights")
            )
        else:
            self._tuning.ceilings = self._runner.result(cell, reports).ceilings
            trial.work, trial.weight_bits = _work_of_one_sample(result), _weight_bits(result)
        return trial

    def live_pair(self, first: Cell, second: Cell) -> float | None:
        sides = [self._trial_cell(cell) for cell in (first, second)]
        expected_s = sum(
            self._budget.round_s(*each) for each in zip((first, second), (s.spec for s in sides), strict=True)
        )
        doing = f"timing {candidate_name(first.spec)} against {candidate_name(second.spec)} in a live pair"
        with self._step(doing, first, expected_s, self._budget.screening_s(first)), contextlib.suppress(CellEnded):
            for side in sides:
                self.prepare(side)
            paired = unrecorded_pair(sides[0], sides[1], self._runner)
            if paired.add_pair() and not paired.has_ended:
                return next(iter(latest_log_ratio(paired, first.headline.name)), None)
        return None

    def screen(self, cell: Cell, data: DataSet | None) -> Screening:
        expected_s = 0 if self._is_essential else self._budget.scoring_s(cell, data)
        doing = f"scoring {candidate_name(cell.spec)} on {data.samples:,} samples" if data else "checking its parity"
        with self._step(doing, cell, expected_s):
            return self._score(self._trial_cell(cell, data), [])

    def _score(self, cell: Cell, prepared: list[Cell]) -> Screening:
        """Prepare and score a cell. Its reference may be among the `prepared` cells."""
        progress_at: list[float] = []

        def on_progress(scored: Cell, done: int, total: int) -> None:
            if scored.id == cell.id:
                progress_at.append(time.monotonic())
            self._progress.scoring(scored, done, total)

        try:
            self.prepare(cell)
            self._runner.scorer.assess(cell, [*prepared, cell], on_progress)
        except CellEnded as ended:
            return Screening(failure=ended.reason)
        assessment, data = self._runner.scorer.assessment(cell) or Assessment(), cell.spec.data
        quality = assessment.quality and assessment.quality.model_copy(update={"outcomes": None, "flips": None})
        screening = Screening(quality=quality, failure=self._failure_in_scoring(cell, assessment))
        if data and len(progress_at) > 1:
            screening.seconds_per_sample = (progress_at[-1] - progress_at[0]) / data.samples
        if not cell.spec.is_trial:  # A few samples would miss a limit on quality by chance.
            scored = assemble_result(cell, []).model_copy(update={"metrics": assessment.metrics})
            screening.breach = next(map(str, budget_breaches(scored)), None)
        self._progress.scored(screening)
        return screening

    def _failure_in_scoring(self, cell: Cell, assessment: Assessment) -> str | None:
        """Return why scoring rules a candidate out, apart from its verdict."""
        if not cell.spec.data and self._runner.prepared_state(cell).get("changes_weights"):
            return "it changes the model's weights, which only your own samples can judge. Give --data"
        if checks := [check for check in assessment.checks if not check.passed and check.name != "quality"]:
            return check_failure_reason(checks)
        unproven = (warning for warning in assessment.warnings if warning.kind == WarningKind.NOT_COMPARED)
        return None if cell.spec.data else next(unproven, None)

    def plan_repair(self, cell: Cell, error_share: float) -> list[RepairStep]:
        short, doing = self._trial_cell(cell), f"finding the layers that harm {candidate_name(cell.spec)}"
        with self._step(doing, cell, self._budget.scoring_s(cell, None)) as seconds:
            try:
                self.prepare(short)
                limits: dict[str, Any] = {"error_share": error_share, "seconds": REPAIR_SHARE * seconds}
                return list(
                    map(RepairStep.model_validate, self._runner.run_untimed_step(short, "plan_repair", **limits))
                )
            except CellEnded as ended:
                self._progress.outcome(ended.reason)
                return []

    def prepare(self, cell: Cell) -> None:
        """Prepare a cell unless that is done. Raise CellEnded if it fails."""
        for _, ended in self._runner.prepare_once(cell):
            raise ended

    def _trial_cell(self, cell: Cell, data: DataSet | None = None) -> Cell:
        """Return the cell of a candidate's trial, on that draw or else on the samples that trials are timed on."""
        data = data or self._tuning.timing_data
        suffix = f"/trial{data.samples if data else ''}"
        return _changed(cell, lambda spec: trial_spec(spec, data), suffix)

    # Confirming the winner.

    def judge(self, cell: Cell) -> Screening:
        data = self._budget.final_data(cell)
        baselines = [each for each in self._tuning.baselines if each.spec.batch_size == cell.spec.batch_size]
        # The baseline is only the yardstick, so it need not meet the budget.
        self._judged = [
            _changed(each, lambda spec: spec.model_copy(update={"data": data, "budget": None}))
            for each in baselines
            if each.id != cell.id
        ]
        final = _changed(cell, lambda spec: spec.model_copy(update={"data": data}))
        doing = f"judging {candidate_name(cell.spec)}" + (f" on {data.samples:,} held-out samples" if data else "")
        with self.essential_step(), self._step(doing, cell, 0):
            ready = [each for each in self._judged if not list(self._runner.prepare_once(each))]
            self._judged.append(final)
            return self._score(final, ready)

    def confirm(self, cell: Cell) -> Rejection | None:
        self._runner.close_idle_workers()
        results = _ResultsInMemory()
        with self.essential_step(), self._step(f"confirming {candidate_name(cell.spec)} in fresh rounds", cell, 0):
            Orchestrator(self._runner, results, self._progress).run(self._judged, {}, [])
        winner, limit_ms = results[cell.id], self._store.run.config.get("max_latency_ms")
        if winner.status != "PASS":
            if is_rejected(winner):
                return "quality", winner.reason
            return "budget" if has_valid_timings(winner) else "failed", winner.reason
        if why := winner.warning_text(WarningKind.BUDGET_NOT_APPLIED) or _trial_of(winner, limit_ms).breach:
            return "budget", why
        self.confirmed = [(each, results[each.id]) for each in self._judged]
        return None


class _ResultsInMemory(dict[str, Result]):
    """A recorder that only keeps results by id. They are stored once it is known that the candidate has won."""

    def add_round(self, cell: Cell, report: Report) -> None: ...

    def add_result(self, result: Result) -> None:
        self[result.id] = result


def _changed(cell: Cell, change: Callable[[Spec], Spec], suffix: str = "") -> Cell:
    """Return the cell with its spec and its reference's changed, and with the suffix on both ids."""
    reference = cell.reference and _changed(cell.reference, change, suffix)
    return cell.model_copy(update={"id": cell.id + suffix, "spec": change(cell.spec), "reference": reference})


def _trial_of(result: Result, max_latency_ms: float | None) -> Trial:
    """Return what a search needs to know of a result that has valid timings."""
    headline, latency_ms = reported_headline(result) or 0, typical_latency_ms(result) or 0
    breaches = [
        (max(each.value, each.limit) / max(min(each.value, each.limit), 1e-9), str(each))
        for each in budget_breaches(result)
    ]
    if max_latency_ms and latency_ms > max_latency_ms:
        breach = f"its median latency is {format_number(latency_ms)} ms, and the limit is {max_latency_ms:g}"
        breaches.append((latency_ms / max_latency_ms, breach))
    if result.fault == Fault.RATE_TOO_HIGH:
        breaches.append((result.metrics["busy_percent"] / 100, result.reason))
    budget_use, why = max(breaches, default=(0, None))
    return Trial(
        kind=(result.framework, result.precision),
        batch_size=result.batch_size,
        speed=headline if result.headline.higher_is_better else 1 / headline,
        figure=f"{format_number(headline)} {result.headline.unit}",
        budget_use=max(budget_use, math.nextafter(1, 2)) if why else 0,
        breach=why,
        int8_share=(result.ran.precision_shares or {}).get("int8"),
        call_ms=result.metrics.get("latency_mean_ms", latency_ms),
        round_s=result.rounds[-1].wall_s,
    )


def _work_of_one_sample(result: Result) -> Work | None:
    """Return the counted work of one sample without its padding, or of one decode step."""
    work = main_work(result)
    if not work or work.phase == "decode":
        return work
    share = (1 - result.metrics.get("padding_percent", 0) / 100) / (result.batch_size or 1)
    return (
        Work(gflop={name: share * gflop for name, gflop in work.gflop.items()})
        if result.headline.name == "throughput"
        else None
    )


def _weight_bits(result: Result) -> float | None:
    """Return the mean bits of a weight as the cell has loaded it."""
    size_gb = result.metrics.get("weights_gb") or result.metrics.get("disk_gb")
    parameters = result.metrics.get("parameters")
    return 8e9 * size_gb / parameters if size_gb and parameters else None
