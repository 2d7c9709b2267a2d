"""Statistics of a list of samples."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Return a percentile of values that are in ascending order, by linear interpolation."""
    position = (len(ordered) - 1) * percent / 100
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def outliers(samples: Sequence[float]) -> list[int]:
    """Return the positions of the samples beyond Tukey's outer fences. Under 8 samples have no outliers."""
    if len(samples) < 8:
        return []
    ordered = sorted(samples)
    low, high = percentile(ordered, 25), percentile(ordered, 75)
    margin = 3 * max(high - low, 0.01 * high)
    return [i for i, sample in enumerate(samples) if not low - margin <= sample <= high + margin]


def cv_percent(samples: Sequence[float]) -> float | None:
    """Return the coefficient of variation in percent, or None for one sample or a mean that is not positive."""
    mean = fmean(samples)
    return 100 * stdev(samples) / mean if len(samples) > 1 and mean > 0 else None


def cv_percent_of_repeats(samples: Sequence[float], period: int) -> float | None:
    """Return the typical coefficient of variation among the samples that lie `period` apart, or None if none do."""
    by_place = [cv_percent(samples[place::period]) for place in range(min(period, len(samples)))]
    squares = [cv**2 for cv in by_place if cv is not None]
    return math.sqrt(fmean(squares)) if squares else None
