"""Decides whether one cell is faster than another, ties with it, or is too close to call."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis import significance
from veribench.core.analysis.metrics.readings import MetricReading, read_metric, timed_figures
from veribench.core.analysis.sequential import SequentialTest
from veribench.core.schema import Result
from veribench.core.schema.run import Duel, Outcome

LATENCY = "latency_p50_ms"
MIN_WIN_PERCENT = 2
TIE_WITHIN_PERCENT = 5
# One round gives no interval. On a shared machine, 1 in 20 pairs of rounds of the same code differ by this much.
MIN_WIN_PERCENT_FROM_ONE_ROUND = 50
# Rounds that live pairs follow spend this much of the error rate, so that both together stay within ALPHA.
ALPHA_BEFORE_PAIRS = 0.005
SETTLING_TEST = SequentialTest(min_pairs=4, max_pairs=None, total_alpha=significance.ALPHA - ALPHA_BEFORE_PAIRS)
MIN_PAIRS_TO_ANALYSE = 3  # when the time runs out before the scheduled number

_OPPOSITE: dict[Outcome, Outcome] = {"faster": "slower", "slower": "faster"}


@dataclass(frozen=True)
class SpeedGap:
    """The difference in speed between two cells. It is in logarithms, and positive if the first cell is the faster."""

    outcome: Outcome
    change: float
    interval: tuple[float, float] | None = None
    pairs: int = 0  # the live pairs that it rests on; 0 if it comes from rounds

    def reversed(self) -> "SpeedGap":
        """Return the same gap, seen from the second cell."""
        interval = (-self.interval[1], -self.interval[0]) if self.interval else None
        return SpeedGap(_OPPOSITE.get(self.outcome, self.outcome), -self.change, interval, self.pairs)


def _classify(change: float, interval: tuple[float, float]) -> SpeedGap:
    """Return the gap with its outcome. A win needs a confidence interval that excludes zero, and a tie a narrow one."""
    low, high = interval
    if (low > 0 or high < 0) and abs(change) >= significance.log_change(MIN_WIN_PERCENT):
        return SpeedGap("faster" if low > 0 else "slower", change, interval)
    is_tie = max(-low, high) <= significance.log_change(TIE_WITHIN_PERCENT)
    return SpeedGap("tie" if is_tie else "too_close", change, interval)


def gap_from_rounds(first: Sequence[float], second: Sequence[float], alpha: float = significance.ALPHA) -> SpeedGap:
    """Return the gap between two cells, given the logarithm of each one's speed in each round."""
    within = significance.pooled_variance([first, second])
    if within.df:
        estimate = significance.estimate_difference(second, first, within, None)
        return _classify(estimate.change, estimate.interval(alpha))
    change = fmean(first) - fmean(second)
    if abs(change) < significance.log_change(MIN_WIN_PERCENT_FROM_ONE_ROUND):
        return SpeedGap("too_close", change)
    return SpeedGap("faster" if change > 0 else "slower", change)


def pairs_for_next_analysis(duel: Duel) -> int:
    """Return how many pairs the duel must have at its next interim analysis: 4, 6, 8, 11, 15 and so on."""
    return max(len(duel.log_ratios) + 1, SETTLING_TEST.pairs_needed(duel.looks))


def analyse_duel(duel: Duel) -> Duel:
    """Return a copy of the duel with the outcome of one more interim analysis, of all its pairs."""
    analysis = SETTLING_TEST.analyse(duel.log_ratios, analyses_done=duel.looks)
    update = {
        "outcome": _classify(analysis.change, analysis.interval).outcome,
        "speed_up": math.exp(analysis.change),
        "interval": tuple(map(math.exp, analysis.interval)),
        "looks": duel.looks + 1,
    }
    return duel.model_copy(update=update)


def speed_reading(result: Result, metric: str) -> MetricReading | None:
    """Return a cell's reading of the metric, or of its headline if it lacks that metric."""
    return read_metric(result, metric) or read_metric(result, result.headline.name)


def log_speeds(reading: MetricReading | None) -> list[float]:
    """Return the logarithm of each round's value, with the sign that makes a larger number faster."""
    return [value if reading.higher_is_better else -value for value in reading.logs] if reading else []


def deciding_metric(first: Result, second: Result, metric: str) -> str:
    """Return the metric that live pairs compare two cells on.

    At one batch size, latency and a headline that follows from the same samples give the same answer. The headline then
    stands for both, so that one duel is enough.
    """
    headline = timed_figures(first).get(first.headline.name)
    return first.headline.name if first.batch_size == second.batch_size and headline and not headline.series else metric


class SpeedComparer:
    """Compares the speeds of cells. It uses live pairs where two cells have had them, and otherwise their rounds."""

    def __init__(self, duels: Iterable[Duel] = (), alpha: float = significance.ALPHA) -> None:
        self._alpha = alpha
        self._logs: dict[tuple[str, str], list[float]] = {}
        self._live: defaultdict[str, dict[tuple[str, str], SpeedGap]] = defaultdict(dict)
        for duel in duels:
            if duel.speed_up and duel.interval:
                interval = math.log(duel.interval[0]), math.log(duel.interval[1])
                gap = SpeedGap(duel.outcome, math.log(duel.speed_up), interval, len(duel.log_ratios))
                self._live[duel.first][duel.second, duel.metric] = gap
                self._live[duel.second][duel.first, duel.metric] = gap.reversed()

    def logs(self, result: Result, metric: str) -> list[float]:
        """Return the cell's `log_speeds` for a metric."""
        if (result.id, metric) not in self._logs:
            self._logs[result.id, metric] = log_speeds(speed_reading(result, metric))
        return self._logs[result.id, metric]

    def level(self, result: Result, metric: str) -> float:
        """Return the cell's mean log speed, by which cells are sorted."""
        return fmean(self.logs(result, metric))

    def gap(self, first: Result, second: Result, metric: str) -> SpeedGap:
        """Return the gap between two cells, from their live pairs or else from their rounds."""
        live_gap = self.live_gap(first, second, metric)
        return live_gap or gap_from_rounds(self.logs(first, metric), self.logs(second, metric), self._alpha)

    def outcome(self, first: Result, second: Result, metric: str, contenders: Sequence[Result]) -> Outcome:
        """Return the outcome for `first` against `second`, counting wins through other contenders.

        A cell that has beaten another in live pairs has also beaten every contender that the other beats.
        """
        if (gap := self.live_gap(first, second, metric)) and gap.outcome != "too_close":
            return gap.outcome
        if self._beats_through_others(first, second, metric, contenders):
            return "faster"
        if self._beats_through_others(second, first, metric, contenders):
            return "slower"
        return self.gap(first, second, metric).outcome

    def has_lost_in_pairs(self, result: Result, metric: str, contenders: Sequence[Result]) -> bool:
        """Return whether any of the contenders has beaten the cell in live pairs."""
        return bool(self._rivals_with_outcome(result, "slower", metric, contenders))

    def live_gap(self, first: Result, second: Result, metric: str) -> SpeedGap | None:
        """Return the gap that live pairs showed between two cells, or None if they have had none."""
        if first.id not in self._live:
            return None
        return self._live[first.id].get((second.id, deciding_metric(first, second, metric)))

    def _rivals_with_outcome(
        self, result: Result, outcome: Outcome, metric: str, contenders: Sequence[Result]
    ) -> list[Result]:
        """Return the contenders against which live pairs gave the cell that outcome."""
        rivals = contenders if result.id in self._live else []
        return [rival for rival in rivals if (gap := self.live_gap(result, rival, metric)) and gap.outcome == outcome]

    def _beats_through_others(self, first: Result, second: Result, metric: str, contenders: Sequence[Result]) -> bool:
        """Return whether `first` has won live pairs against a cell that beats `second`, directly or through others."""
        for beaten in self._rivals_with_outcome(first, "faster", metric, contenders):
            if self.gap(beaten, second, metric).outcome == "faster":
                return True
            rest = [cell for cell in contenders if cell is not beaten]
            if self._beats_through_others(beaten, second, metric, rest):
                return True
        return False
