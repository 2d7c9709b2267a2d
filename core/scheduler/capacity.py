"""Searches for the most concurrent users that a server can serve within its budget."""

from collections.abc import Callable

from veribench.core.analysis.metrics.assemble import assemble_result, check_failure_reason
from veribench.core.analysis.metrics.budgets import BudgetBreach, budget_breaches
from veribench.core.analysis.metrics.definitions import SampleStatistic, TimedMetric, metric_definition
from veribench.core.analysis.metrics.from_rounds import pooled_samples, pooled_tally
from veribench.core.analysis.metrics.load import DEFAULT_MAX_USERS, describe_excess_errors, max_error_percent
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import Fault
from veribench.core.scheduler.cell_runner import CellRunner
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result
from veribench.core.schema.serving import Capacity, Probe

ALPHA = 0.05
NEAR_MISS_FACTOR = 1.25  # one round cannot decide a limit that is exceeded by less than this
MAX_ROUNDS_FACTOR = 3  # one number of users gets at most this many times --rounds
BUDGET_FAULTS = (Fault.OVER_BUDGET, Fault.BUDGET_UNPROVEN)


def _ceiling_breaches(result: Result) -> list[BudgetBreach]:
    """Return the upper limits that the result exceeds. Only those get worse with more users."""
    return [breach for breach in budget_breaches(result) if breach.is_ceiling]


def _may_be_chance(result: Result) -> bool:
    """Return whether the limits were broken by so few bad requests that more rounds might outweigh them.

    A limit on errors or on a percentile allows a share of bad requests. This is true if a server just within each
    broken limit would often show as many.
    """
    p_values = []
    if (tally := pooled_tally(result.rounds)) and describe_excess_errors(result.rounds, result.spec):
        p_values.append(_binomial_p_value(tally.failed, tally.sent, max_error_percent(result.spec)))
    for breach in _ceiling_breaches(result):
        metric = metric_definition(breach.metric)
        if tally and breach.metric == "error_percent":
            p_values.append(_binomial_p_value(tally.failed, tally.sent, breach.limit))
        elif isinstance(metric, TimedMetric | SampleStatistic) and metric.percentile and metric.samples_needed:
            samples = pooled_samples(result.rounds, metric.series)
            slow = sum(sample > breach.limit for sample in samples)
            p_values.append(_binomial_p_value(slow, len(samples), 100 - metric.percentile))
        else:
            return False
    return bool(p_values) and min(p_values) >= ALPHA


def _binomial_p_value(bad: int, total: int, allowed_percent: float) -> float:
    """Return the chance of at least `bad` bad requests in `total`, if their true share is `allowed_percent`."""
    from scipy.special import bdtrc

    return float(bdtrc(bad - 1, total, allowed_percent / 100))


def _broken_limits(result: Result) -> str | None:
    """Return why this number of users is too many, or None. A floor, as on throughput, is left to the final result."""
    if result.status != "PASS" and result.fault not in BUDGET_FAULTS:
        return result.reason
    return "; ".join(map(str, _ceiling_breaches(result))) or None


def _is_near_miss(result: Result) -> bool:
    """Return whether the result exceeds its upper limits, but each by too little for one round to decide."""
    ceilings = _ceiling_breaches(result)
    return (
        result.fault in BUDGET_FAULTS
        and bool(ceilings)
        and all(breach.value < NEAR_MISS_FACTOR * breach.limit for breach in ceilings)
    )


def _trial_needs_more_rounds(result: Result) -> bool:
    return _may_be_chance(result) or (len(result.rounds) < result.spec.rounds and _is_near_miss(result))


def _confirmation_needs_more_rounds(result: Result) -> bool:
    """Return whether to add a round to the confirmation.

    Once it needs extra rounds it takes them all, since stopping at the first good moment would bias the result.
    """
    return (
        _may_be_chance(result)
        or len(result.rounds) < result.spec.rounds
        or (len(result.rounds) > result.spec.rounds and not _broken_limits(result))
    )


class CapacitySearch:
    """Finds a server's capacity: doubles the users until a limit breaks, bisects, and confirms with fresh rounds."""

    def __init__(self, cell: Cell, runner: CellRunner, on_progress: Callable[[str], None]) -> None:
        self._cell = cell
        self._runner = runner
        self._on_progress = on_progress
        self._max_users = cell.spec.most_users or DEFAULT_MAX_USERS
        self._probes: dict[int, Probe] = {}

    def run(self) -> Result:
        """Run the search, and return the result at the confirmed number of users, with all the probes."""
        while True:
            while users := self._next_to_try():
                self._measure(users, "trying", _trial_needs_more_rounds)
            users = max(1, self._bounds()[0])
            reports, ended = self._measure(users, "confirming", _confirmation_needs_more_rounds)
            if max(1, self._bounds()[0]) == users and not self._next_to_try():
                break
        result = self._runner.result(self._cell, reports, ended)
        if result.rounds:
            capacity = 0 if self._probes[users].broke else users
            result.capacity = Capacity(users=capacity, probes=[self._probes[count] for count in sorted(self._probes)])
            if result.fault != Fault.BUDGET_UNPROVEN:
                result.metrics["capacity_users"] = capacity
            for figure in result.figures.values():
                figure.gated = False  # another run's figures may be at another number of users
        return result

    def _bounds(self) -> tuple[int, int | None]:
        """Return the most users that passed below any failure (or 0), and the fewest that failed (or None)."""
        failed = min((users for users, probe in self._probes.items() if probe.broke), default=None)
        return max((users for users in self._probes if failed is None or users < failed), default=0), failed

    def _next_to_try(self) -> int | None:
        """Return the next number of users to try, or None once the search has converged."""
        passed, failed = self._bounds()
        users = min(max(1, 2 * passed), self._max_users) if failed is None else (passed + failed) // 2
        return users if users > passed else None

    def _measure(
        self, users: int, stage: str, needs_more_rounds: Callable[[Result], bool]
    ) -> tuple[list[Report], CellEnded | None]:
        """Measure rounds at one number of users and record the probe. Return the reports, and what ended them early."""
        cell = self._cell.model_copy(update={"spec": self._cell.spec.model_copy(update={"concurrency": users})})
        reports: list[Report] = []
        ended = None
        while True:
            self._on_progress(f"{stage} {pluralize(users, 'user')}, round {len(reports) + 1}")
            try:
                reports.append(self._runner.measure(cell))
            except CellEnded as error:
                ended = error
            result = assemble_result(cell, reports, (ended.status, ended.reason) if ended else None)
            is_last = len(reports) == MAX_ROUNDS_FACTOR * cell.spec.rounds
            if ended or is_last or check_failure_reason(result.checks) or not needs_more_rounds(result):
                break
        self._probes[users] = Probe(
            concurrency=users, metrics=result.metrics, unsupported=result.unsupported, broke=_broken_limits(result)
        )
        return reports, ended
