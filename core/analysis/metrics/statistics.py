"""Statistics of a list of samples."""

from collections.abc import Sequence
from statistics import fmean, stdev


def percentile(ordered: Sequence[float], percent: float) -> float:
    position = (len(ordered) - 1) * percent / 100
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def outliers(samples: Sequence[float]) -> list[int]:
    """Positions beyond Tukey's outer fences."""
    if len(samples) < 8:
        return []
    ordered = sorted(samples)
    low, high = percentile(ordered, 25), percentile(ordered, 75)
    reach = 3 * max(high - low, 0.01 * high)
    return [i for i, sample in enumerate(samples) if not low - reach <= sample <= high + reach]


def cv_percent(samples: Sequence[float]) -> float | None:
    mean = fmean(samples)
    return 100 * stdev(samples) / mean if len(samples) > 1 and mean > 0 else None
