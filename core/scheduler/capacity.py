"""Searches for the most users that a server holds within its budget."""

from collections.abc import Callable

from veribench.core.analysis.metrics.assemble import assemble, check_failure
from veribench.core.analysis.metrics.budgets import breaches
from veribench.core.analysis.metrics.definitions import OfSamples, Timed, metric_named
from veribench.core.analysis.metrics.from_rounds import pooled, pooled_tally
from veribench.core.analysis.metrics.load import MOST_USERS, most_error_percent, too_many_errors
from veribench.core.common.formatting import counted
from veribench.core.common.notices import Fault
from veribench.core.scheduler.cell_runner import Bench
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result
from veribench.core.schema.serving import Capacity, Probe

# MERGED: Whether a load is past its limits only by a few bad requests, which more rounds might outweigh.


SIGNIFICANCE = 0.05


def may_be_bad_luck(result: Result) -> bool:
    """Each limit that broke allows a share of bad requests, and a server just within it would often show as many."""
    chances = []
    if (tally := pooled_tally(result.rounds)) and too_many_errors(result.rounds, result.spec):
        chances.append(_chance_of_at_least(tally.failed, tally.sent, most_error_percent(result.spec)))
    for breach in (each for each in breaches(result) if each.is_a_ceiling):
        metric = metric_named(breach.metric)
        if tally and breach.metric == "error_percent":
            chances.append(_chance_of_at_least(tally.failed, tally.sent, breach.limit))
        elif isinstance(metric, Timed | OfSamples) and metric.percentile and metric.samples_needed:
            samples = pooled(result.rounds, metric.series)
            slow = sum(each > breach.limit for each in samples)
            chances.append(_chance_of_at_least(slow, len(samples), 100 - metric.percentile))
        else:
            return False
    return bool(chances) and min(chances) >= SIGNIFICANCE


def _chance_of_at_least(bad: int, total: int, allowed_percent: float) -> float:
    from scipy.special import bdtrc

    return float(bdtrc(bad - 1, total, allowed_percent / 100))


NEAR = 1.25  # one round cannot tell a limit that breaks by less than this
MOST_TIMES_THE_ROUNDS = 3
OF_THE_BUDGET = (Fault.OVER_BUDGET, Fault.BUDGET_UNPROVEN)


def _broken(result: Result) -> str | None:
    """Only what more users make worse. A floor, such as one on throughput, is for the final result."""
    if result.status != "PASS" and result.fault not in OF_THE_BUDGET:
        return result.reason
    return "; ".join(str(each) for each in breaches(result) if each.is_a_ceiling) or None


def _is_near(result: Result) -> bool:
    ceilings = [each for each in breaches(result) if each.is_a_ceiling]
    return result.fault in OF_THE_BUDGET and bool(ceilings) and all(e.value < NEAR * e.limit for e in ceilings)


def _trial_goes_on(result: Result) -> bool:
    return may_be_bad_luck(result) or (len(result.rounds) < result.spec.rounds and _is_near(result))


def _confirmation_goes_on(result: Result) -> bool:
    """Once it needs more rounds it takes them all, since stopping at the first good moment would flatter it."""
    return (
        may_be_bad_luck(result)
        or len(result.rounds) < result.spec.rounds
        or (len(result.rounds) > result.spec.rounds and not _broken(result))
    )


class CapacitySearch:
    """Doubles the users until a limit breaks, halves the gap, and confirms the answer with fresh rounds."""

    def __init__(self, cell: Cell, bench: Bench, tell: Callable[[str], None]) -> None:
        self._cell = cell
        self._bench = bench
        self._tell = tell
        self._most = cell.spec.most_users or MOST_USERS
        self._probes: dict[int, Probe] = {}

    def run(self) -> Result:
        while True:
            while users := self._next_to_try():
                self._measure(users, "trying", _trial_goes_on)
            users = max(1, self._bounds()[0])
            reports, ended = self._measure(users, "confirming", _confirmation_goes_on)
            if max(1, self._bounds()[0]) == users and not self._next_to_try():
                break
        result = self._bench.result(self._cell, reports, ended)
        if result.rounds:
            held = 0 if self._probes[users].broke else users
            result.capacity = Capacity(users=held, probes=[self._probes[each] for each in sorted(self._probes)])
            if result.fault != Fault.BUDGET_UNPROVEN:
                result.metrics["capacity_users"] = held
            for figure in result.figures.values():
                figure.gated = False  # another run's are at another number of users
        return result

    def _bounds(self) -> tuple[int, int | None]:
        """The most users that held, below the fewest that did not."""
        broke = min((users for users, probe in self._probes.items() if probe.broke), default=None)
        return max((users for users in self._probes if broke is None or users < broke), default=0), broke

    def _next_to_try(self) -> int | None:
        held, broke = self._bounds()
        users = min(max(1, 2 * held), self._most) if broke is None else (held + broke) // 2
        return users if users > held else None

    def _measure(
        self, users: int, doing: str, goes_on: Callable[[Result], bool]
    ) -> tuple[list[Report], CellEnded | None]:
        cell = self._cell.model_copy(update={"spec": self._cell.spec.model_copy(update={"concurrency": users})})
        reports: list[Report] = []
        ended = None
        while True:
            self._tell(f"{doing} {counted(users, 'user')}, round {len(reports) + 1}")
            try:
                reports.append(self._bench.measure(cell))
            except CellEnded as fault:
                ended = fault
            result = assemble(cell, reports, (ended.status, ended.reason) if ended else None)
            is_the_last = len(reports) == MOST_TIMES_THE_ROUNDS * cell.spec.rounds
            if ended or is_the_last or check_failure(result.checks) or not goes_on(result):
                break
        self._probes[users] = Probe(
            concurrency=users, metrics=result.metrics, unsupported=result.unsupported, broke=_broken(result)
        )
        return reports, ended
