"""Whether a load is past its limits only by a few bad requests, which more rounds might outweigh."""

from veribench.core.analysis.budgets import breaches
from veribench.core.analysis.definitions import OfSamples, Timed, metric_named
from veribench.core.analysis.load import most_error_percent, too_many_errors
from veribench.core.analysis.metrics import pooled, pooled_tally
from veribench.core.schema import Result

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
