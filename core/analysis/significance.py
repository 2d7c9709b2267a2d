"""The t-tests and variance estimates behind the gate and the rankings.

The values are natural logarithms of a metric, so a difference between two of them is a ratio.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance
from typing import Any

ALPHA = 0.05
MIN_VARIANCE = 0.001**2  # rounds that agree to the last digit do so by chance
# A variance from two or three earlier runs has so few degrees of freedom that nothing, not even a
# doubling, would be significant. With this floor, history still only ever widens the interval.
MIN_HISTORY_DF = 8
JUMP_SIGMAS = 4  # a larger jump between two runs is a real change, and not noise
MAX_JUMP_IN_SHORT_HISTORY = math.log(1.2)
MAD_TO_SIGMA = 1.4826  # turns a median absolute deviation into a standard deviation


def _scipy_special() -> Any:
    """Return `scipy.special`. It takes half a second to import, and a run of one round needs no statistics."""
    from scipy import special

    return special


def log_change(percent: float) -> float:
    """Return the change in a value's logarithm when the value rises by `percent`."""
    return math.log1p(percent / 100)


@dataclass(frozen=True)
class Variance:
    """An estimate of a variance, with its degrees of freedom."""

    value: float
    df: float


@dataclass(frozen=True)
class Estimate:
    """An estimated change, with its standard error and the degrees of freedom of its t distribution."""

    change: float
    standard_error: float
    df: float

    @property
    def p_value(self) -> float:
        """Return the two-sided p-value against no change."""
        return float(2 * _scipy_special().stdtr(self.df, -abs(self.change) / self.standard_error))

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """Return the two-sided confidence interval at the level 1 - `alpha`."""
        half_width = float(_scipy_special().stdtrit(self.df, 1 - alpha / 2)) * self.standard_error
        return self.change - half_width, self.change + half_width


def pooled_variance(groups: Sequence[Sequence[float]]) -> Variance:
    """Return the pooled variance within the groups. It has no degrees of freedom if each group holds one value."""
    df = sum(len(group) - 1 for group in groups)
    squares = sum((value - mean) ** 2 for group in groups for mean in [fmean(group)] for value in group)
    return Variance(max(squares / df if df else 0, MIN_VARIANCE), df)


def moderate_variances(variances: Sequence[Variance]) -> list[Variance]:
    """Return the variances shrunk towards each other, as far as they are alike (empirical Bayes).

    The prior is a scaled inverse chi-square, fitted to the mean and spread of their logarithms.
    """
    if len(variances) < 2:
        return list(variances)
    logs = [math.log(cell.value) - _scipy_special().digamma(cell.df / 2) + math.log(cell.df / 2) for cell in variances]
    excess = variance(logs) - fmean(_trigamma(cell.df / 2) for cell in variances)
    others_df = sum(cell.df for cell in variances) - max(cell.df for cell in variances)
    prior_df = _fit_prior_df(excess, others_df)
    prior = math.exp(fmean(logs) + _scipy_special().digamma(prior_df / 2) - math.log(prior_df / 2))
    return [
        Variance((prior_df * prior + cell.df * cell.value) / (prior_df + cell.df), prior_df + cell.df)
        for cell in variances
    ]


def _trigamma(x: float) -> float:
    return float(_scipy_special().polygamma(1, x))


def _fit_prior_df(spread: float, max_df: float) -> float:
    """Solve trigamma(df / 2) = spread for df, up to `max_df`: a prior cannot know more than the cells it comes from."""
    if spread <= _trigamma(max_df / 2):
        return max_df
    from scipy.optimize import brentq

    return float(brentq(lambda df: _trigamma(df / 2) - spread, 1e-3, max_df))


def between_run_variance(*periods: Sequence[Sequence[float]]) -> Variance | None:
    """Return the variance that whole runs add to the noise of their rounds, or None if the runs do not show it.

    Each period holds runs in order of time, and each run holds its rounds' values. Real changes are left out: a jump
    far beyond the usual, and the jump from one period to the next.
    """
    runs = [run for period in periods for run in period]
    jumps = [
        [abs(fmean(later) - fmean(earlier)) for earlier, later in itertools.pairwise(period)] for period in periods
    ]
    if not (all_jumps := [jump for period in jumps for jump in period]):
        return None
    within = pooled_variance(runs)
    explained = within.value * fmean(1 / len(run) for run in runs) if within.df else 0
    usual_limit = JUMP_SIGMAS * MAD_TO_SIGMA * median(all_jumps)
    # Among only a few jumps, a real change may itself be the median.
    limit = max(
        usual_limit if len(all_jumps) > 4 else min(usual_limit, MAX_JUMP_IN_SHORT_HISTORY),
        JUMP_SIGMAS * math.sqrt(2 * explained),
    )
    stretches: list[list[float]] = []
    for period, period_jumps in zip(periods, jumps, strict=True):
        for run, jump in zip(period, [math.inf, *period_jumps], strict=False):
            if jump > limit:
                stretches.append([])
            stretches[-1].append(fmean(run))
    total = pooled_variance(stretches)
    return Variance(max(0, total.value - explained), max(total.df, MIN_HISTORY_DF)) if total.df else None


def estimate_difference(
    before: Sequence[float], after: Sequence[float], within: Variance, between: Variance | None
) -> Estimate:
    """Return the estimated change in the mean from `before` to `after`, with Satterthwaite's degrees of freedom.

    `within` is the variance between rounds, and `between` is what a whole run adds to it.
    """
    parts = [Variance(within.value * (1 / len(before) + 1 / len(after)), within.df)]
    if between:
        parts.append(Variance(2 * between.value, between.df))
    total = sum(part.value for part in parts)
    df = total**2 / sum(part.value**2 / part.df for part in parts)
    return Estimate(fmean(after) - fmean(before), math.sqrt(total), df)


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of the values with its standard error, as in a one-sample t-test."""
    spread = pooled_variance([values])
    return Estimate(fmean(values), math.sqrt(spread.value / len(values)), spread.df)


def holm(p_values: Sequence[float]) -> list[bool]:
    """Return which p-values are significant by Holm's method, which holds the chance of any false alarm to ALPHA."""
    significant = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=lambda i: p_values[i])):
        if p_values[index] > ALPHA / (len(p_values) - rank):
            break
        significant[index] = True
    return significant
