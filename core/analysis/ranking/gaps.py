"""Whether one cell is faster than another, ties with it, or is too close to call."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.gate import significance
from veribench.core.analysis.metrics.readings import Reading, figures_of, read
from veribench.core.schema import Result
from veribench.core.schema.run import Duel, Outcome

LATENCY = "latency_p50_ms"
SMALLEST_WIN_PERCENT = 2
TIE_WITHIN_PERCENT = 5
# One round gives no interval. On a shared machine, 1 in 20 pairs of rounds of the same code differ by this much.
CLEAR_PERCENT_FROM_ONE_ROUND = 50
# Of rounds that are followed by live pairs, so that the two together name a false winner at most 1 time in 20.
ALPHA_BEFORE_PAIRS = 0.005
FIRST_LOOK = 4
FEWEST_PAIRS = 3  # for a look when the time is up

_TURNED: dict[Outcome, Outcome] = {"faster": "slower", "slower": "faster"}


@dataclass(frozen=True)
class Gap:
    """In logarithms, and positive where the first cell is the faster."""

    outcome: Outcome
    change: float
    interval: tuple[float, float] | None = None
    pairs: int = 0

    def turned(self) -> "Gap":
        interval = (-self.interval[1], -self.interval[0]) if self.interval else None
        return Gap(_TURNED.get(self.outcome, self.outcome), -self.change, interval, self.pairs)


def _judged(estimate: significance.Estimate, alpha: float) -> Gap:
    low, high = interval = estimate.interval(alpha)
    if (low > 0 or high < 0) and abs(estimate.change) >= math.log1p(SMALLEST_WIN_PERCENT / 100):
        return Gap("faster" if low > 0 else "slower", estimate.change, interval)
    is_a_tie = max(-low, high) <= math.log1p(TIE_WITHIN_PERCENT / 100)
    return Gap("tie" if is_a_tie else "too_close", estimate.change, interval)


def between_rounds(a: Sequence[float], b: Sequence[float], alpha: float = significance.ALPHA) -> Gap:
    """From the logarithms of two cells' speeds in each round."""
    if (within := significance.pooled_variance([a, b])).df:
        return _judged(significance.difference(b, a, within, None), alpha)
    change = fmean(a) - fmean(b)
    if abs(change) < math.log1p(CLEAR_PERCENT_FROM_ONE_ROUND / 100):
        return Gap("too_close", change)
    return Gap("faster" if change > 0 else "slower", change)


def pairs_for_the_next_look(duel: Duel) -> int:
    """4, 6, 8, 11, 15 and so on."""
    return max(len(duel.log_ratios) + 1, round(FIRST_LOOK * 1.4**duel.looks))


def after_a_look(duel: Duel) -> Duel:
    """Each look spends a fifth of what is left of the chance of a false winner, so there may be any number."""
    alpha = (significance.ALPHA - ALPHA_BEFORE_PAIRS) * 0.2 * 0.8**duel.looks
    gap = _judged(significance.mean_of(duel.log_ratios), alpha)
    assert gap.interval
    found = {"outcome": gap.outcome, "speed_up": math.exp(gap.change), "interval": tuple(map(math.exp, gap.interval))}
    return duel.model_copy(update=found | {"looks": duel.looks + 1})


def speed_reading(result: Result, metric: str) -> Reading | None:
    """The headline stands in for a metric that the cell lacks."""
    return read(result, metric) or read(result, result.headline.name)


def signed_logs(reading: Reading | None) -> list[float]:
    """More is faster."""
    return [value if reading.higher_is_better else -value for value in reading.logs] if reading else []


def deciding_metric(a: Result, b: Result, metric: str) -> str:
    """At one batch size, latency and a headline that follows from the same samples are one question."""
    headline = figures_of(a).get(a.headline.name)
    return a.headline.name if a.batch_size == b.batch_size and headline and not headline.series else metric


class Referee:
    """Of the cells of one ranking. Live pairs go before rounds."""

    def __init__(self, duels: Iterable[Duel] = (), alpha: float = significance.ALPHA) -> None:
        self._alpha = alpha
        self._logs: dict[tuple[str, str], list[float]] = {}
        self._live: defaultdict[str, dict[tuple[str, str], Gap]] = defaultdict(dict)
        for duel in duels:
            if duel.speed_up and duel.interval:
                interval = math.log(duel.interval[0]), math.log(duel.interval[1])
                gap = Gap(duel.outcome, math.log(duel.speed_up), interval, len(duel.log_ratios))
                self._live[duel.first][duel.second, duel.metric] = gap
                self._live[duel.second][duel.first, duel.metric] = gap.turned()

    def logs(self, result: Result, metric: str) -> list[float]:
        if (result.id, metric) not in self._logs:
            self._logs[result.id, metric] = signed_logs(speed_reading(result, metric))
        return self._logs[result.id, metric]

    def level(self, result: Result, metric: str) -> float:
        return fmean(self.logs(result, metric))

    def gap(self, a: Result, b: Result, metric: str) -> Gap:
        return self.in_pairs(a, b, metric) or between_rounds(self.logs(a, metric), self.logs(b, metric), self._alpha)

    def outcome(self, a: Result, b: Result, metric: str, field: Sequence[Result]) -> Outcome:
        """A cell that has beaten another in live pairs has also beaten those of the field that the other had."""
        if (gap := self.in_pairs(a, b, metric)) and gap.outcome != "too_close":
            return gap.outcome
        if self._beats_through_others(a, b, metric, field):
            return "faster"
        return "slower" if self._beats_through_others(b, a, metric, field) else self.gap(a, b, metric).outcome

    def has_lost_live(self, result: Result, metric: str, field: Sequence[Result]) -> bool:
        return bool(self._met(result, "slower", metric, field))

    def in_pairs(self, a: Result, b: Result, metric: str) -> Gap | None:
        return self._live[a.id].get((b.id, deciding_metric(a, b, metric))) if a.id in self._live else None

    def _met(self, result: Result, outcome: Outcome, metric: str, field: Sequence[Result]) -> list[Result]:
        """The cells against which live pairs gave it that outcome."""
        rivals = field if result.id in self._live else []
        return [each for each in rivals if (gap := self.in_pairs(result, each, metric)) and gap.outcome == outcome]

    def _beats_through_others(self, a: Result, b: Result, metric: str, field: Sequence[Result]) -> bool:
        for beaten in self._met(a, "faster", metric, field):
            rest = [each for each in field if each is not beaten]
            if self.gap(beaten, b, metric).outcome == "faster" or self._beats_through_others(beaten, b, metric, rest):
                return True
        return False
