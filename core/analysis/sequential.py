"""The sequential test of live pairs, which the gate and settling share.

Pairs are added until the result is clear. Every interim analysis is another chance of a false positive, so analyses
take place only after set numbers of pairs, and each spends its own part of the error rate (alpha spending).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from veribench.core.analysis.significance import ALPHA, estimate_mean

DEFAULT_MIN_PAIRS = 5
DEFAULT_MAX_PAIRS = 14
MAX_ANALYSES = 4  # in a test that has a maximum number of pairs
# In an open-ended test, each analysis has this many times the pairs of the one before, and spends this share of the
# error rate that is left.
OPEN_ENDED_GROWTH = 1.4
OPEN_ENDED_SPENDING = 0.2


@dataclass(frozen=True)
class InterimAnalysis:
    """The mean log ratio of the pairs so far, with its confidence interval."""

    change: float
    interval: tuple[float, float]

    @property
    def is_significant(self) -> bool:
        """Return whether the confidence interval excludes zero."""
        return self.interval[0] > 0 or self.interval[1] < 0


@dataclass(frozen=True)
class SequentialTest:
    """A paired t-test with a schedule of interim analyses. The defaults are the gate's.

    With `max_pairs`, the analyses are spaced geometrically up to it and spend equal parts of `total_alpha`. Without it
    the test is open-ended: each analysis spends a share of what is left, so there may be any number of them.
    """

    min_pairs: int = DEFAULT_MIN_PAIRS
    max_pairs: int | None = DEFAULT_MAX_PAIRS
    cells: int = 1  # how many are tested, all within the one `total_alpha`
    # This is two-sided. Only `slower` fails the gate, so its false alarms have a chance of at most ALPHA.
    total_alpha: float = 2 * ALPHA

    def pairs_needed(self, analyses_done: int) -> int:
        """Return the number of pairs at which the schedule has its next analysis."""
        if self.max_pairs is None:
            return round(self.min_pairs * OPEN_ENDED_GROWTH**analyses_done)
        return round(self.min_pairs * (self.max_pairs / self.min_pairs) ** (analyses_done / (MAX_ANALYSES - 1)))

    @property
    def analysis_points(self) -> list[int]:
        """Return the numbers of pairs after which a test with `max_pairs` is analysed, in ascending order."""
        assert self.max_pairs is not None
        return sorted({self.pairs_needed(done) for done in range(MAX_ANALYSES)})

    def alpha(self, analyses_done: int = 0, metrics: int = 1) -> float:
        """Return the two-sided error rate that the next analysis spends on one of a cell's `metrics`."""
        comparisons = self.cells * metrics
        if self.max_pairs is None:
            return self.total_alpha * OPEN_ENDED_SPENDING * (1 - OPEN_ENDED_SPENDING) ** analyses_done / comparisons
        return min(ALPHA, self.total_alpha / (len(self.analysis_points) * comparisons))

    def analyse(self, log_ratios: Sequence[float], analyses_done: int = 0, metrics: int = 1) -> InterimAnalysis:
        """Return the interim analysis of two or more log ratios, one from each pair."""
        estimate = estimate_mean(log_ratios)
        return InterimAnalysis(estimate.change, estimate.interval(self.alpha(analyses_done, metrics)))
