"""The statistics of the gate. Everything here is in natural logarithms of a metric."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance
from typing import Any

ALPHA = 0.05
SMALLEST_VARIANCE = 0.001**2  # rounds that agree to the last digit do so by luck
# A variance from two or three earlier runs has so few degrees of freedom that nothing, not even a
# doubling, would be significant. With this floor, history still only ever widens the interval.
FEWEST_HISTORY_DF = 8
JUMP_SIGMAS = 4
LARGEST_EARLY_NOISE = math.log(1.2)


def _special() -> Any:
    """It takes half a second to import, and a run of one round needs no statistics."""
    from scipy import special

    return special


@dataclass(frozen=True)
class Variance:
    value: float
    df: float


@dataclass(frozen=True)
class Estimate:
    change: float
    error: float
    df: float

    @property
    def p_value(self) -> float:
        return float(2 * _special().stdtr(self.df, -abs(self.change) / self.error))

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        reach = float(_special().stdtrit(self.df, 1 - alpha / 2)) * self.error
        return self.change - reach, self.change + reach


def pooled_variance(groups: Sequence[Sequence[float]]) -> Variance:
    """The variance within groups. It has no degrees of freedom if every group holds one value."""
    df = sum(len(group) - 1 for group in groups)
    squares = sum((value - mean) ** 2 for group in groups for mean in [fmean(group)] for value in group)
    return Variance(max(squares / df if df else 0, SMALLEST_VARIANCE), df)


def moderate(variances: Sequence[Variance]) -> list[Variance]:
    """Shrink variances towards each other, as far as they are alike (empirical Bayes).

    The prior is a scaled inverse chi-square, fitted to the mean and spread of their logarithms.
    """
    if len(variances) < 2:
        return list(variances)
    logs = [math.log(v.value) - _special().digamma(v.df / 2) + math.log(v.df / 2) for v in variances]
    excess = variance(logs) - fmean(_trigamma(v.df / 2) for v in variances)
    others_df = sum(v.df for v in variances) - max(v.df for v in variances)
    prior_df = _df_with_spread(excess, others_df)
    prior = math.exp(fmean(logs) + _special().digamma(prior_df / 2) - math.log(prior_df / 2))
    return [Variance((prior_df * prior + v.df * v.value) / (prior_df + v.df), prior_df + v.df) for v in variances]


def _trigamma(x: float) -> float:
    return float(_special().polygamma(1, x))


def _df_with_spread(spread: float, most: float) -> float:
    """Solves trigamma(df / 2) = spread. The prior cannot know more than the cells it is made from."""
    if spread <= _trigamma(most / 2):
        return most
    from scipy.optimize import brentq

    return float(brentq(lambda df: _trigamma(df / 2) - spread, 1e-3, most))


def between_runs(*periods: Sequence[Sequence[float]]) -> Variance | None:
    """What a whole run adds to its rounds' own noise. Each period holds runs in order.

    Real steps do not count: neither a jump far beyond the usual, nor one from period to period.
    """
    runs = [run for period in periods for run in period]
    jumps = [[abs(fmean(b) - fmean(a)) for a, b in itertools.pairwise(period)] for period in periods]
    if not (every_jump := [jump for period in jumps for jump in period]):
        return None
    within = pooled_variance(runs)
    explained = within.value * fmean(1 / len(run) for run in runs) if within.df else 0
    usual = JUMP_SIGMAS * 1.4826 * median(every_jump)
    # Among a few jumps, a step is itself the median.
    limit = max(
        usual if len(every_jump) > 4 else min(usual, LARGEST_EARLY_NOISE), JUMP_SIGMAS * math.sqrt(2 * explained)
    )
    stretches: list[list[float]] = []
    for period, between in zip(periods, jumps, strict=True):
        for run, jump in zip(period, [math.inf, *between], strict=False):
            if jump > limit:
                stretches.append([])
            stretches[-1].append(fmean(run))
    total = pooled_variance(stretches)
    return Variance(max(0, total.value - explained), max(total.df, FEWEST_HISTORY_DF)) if total.df else None


def difference(a: Sequence[float], b: Sequence[float], within: Variance, between: Variance | None) -> Estimate:
    """The change from `a` to `b`, with Satterthwaite's degrees of freedom."""
    parts = [Variance(within.value * (1 / len(a) + 1 / len(b)), within.df)]
    if between:
        parts.append(Variance(2 * between.value, between.df))
    total = sum(part.value for part in parts)
    df = total**2 / sum(part.value**2 / part.df for part in parts)
    return Estimate(fmean(b) - fmean(a), math.sqrt(total), df)


def mean_of(differences: Sequence[float]) -> Estimate:
    spread = pooled_variance([differences])
    return Estimate(fmean(differences), math.sqrt(spread.value / len(differences)), spread.df)


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant, with at most an ALPHA chance of any false alarm among them all."""
    significant = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=lambda i: p_values[i])):
        if p_values[index] > ALPHA / (len(p_values) - rank):
            break
        significant[index] = True
    return significant
