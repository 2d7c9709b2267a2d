"""From a cell's rounds to its metrics."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from veribench.core.analysis.metrics.definitions import METRICS, OfSamples, metric_named
from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.schema import Figure, Round
from veribench.core.schema.serving import Tally

NOISY_CV_PERCENT = 10


def pooled(rounds: Iterable[Round], series: str | None = None) -> list[float]:
    timings = (round_.timings(series) for round_ in rounds)
    return [sample for timing in timings if timing for sample in timing.samples_ms or []]


def pooled_tally(rounds: Iterable[Round]) -> Tally | None:
    """None for rounds that were no load of requests."""
    if not (tallies := [round_.tally for round_ in rounds if round_.tally]):
        return None
    errors = sum((Counter(each.errors) for each in tallies), Counter[str]())
    return Tally(sent=sum(each.sent for each in tallies), errors=errors)


def latency_metrics(samples: Sequence[float]) -> dict[str, float]:
    if not samples:
        return {}
    ordered = sorted(samples)
    values = {name: metric.statistic(ordered) for name, metric in METRICS.items() if isinstance(metric, OfSamples)}
    return {name: value for name, value in values.items() if value is not None}


def unsupported(rounds: Sequence[Round]) -> list[str]:
    """The percentiles that rest on too few samples."""
    needy = {name: metric for name, metric in METRICS.items() if metric.samples_needed}
    return [name for name, metric in needy.items() if 0 < len(pooled(rounds, metric.series)) < metric.samples_needed]


def round_values(round_: Round) -> dict[str, float]:
    """The metrics of which each round has one value of its own."""
    times = {"load_s": round_.load_s, "compile_s": round_.compile_s, "first_call_ms": round_.first_call_ms}
    known = {name: value for name, value in times.items() if value is not None}
    if tally := round_.tally:
        known["error_percent"] = tally.error_percent
        known |= {} if tally.goodput_per_sec is None else {"goodput_per_sec": tally.goodput_per_sec}
    return known | (round_.memory or {}) | (round_.energy or {})


def derive(rounds: Sequence[Round], figures: dict[str, Figure]) -> dict[str, float]:
    metrics = {}
    for name, figure in figures.items():
        samples = pooled(rounds, figure.series)
        if any(samples):
            metrics[name] = figure.value(
                percentile(sorted(samples), figure.percentile) if figure.percentile else fmean(samples)
            )
    metrics |= latency_metrics(pooled(rounds))
    by_round = [round_values(round_) for round_ in rounds]
    for name in dict.fromkeys(name for values in by_round for name in values):
        metrics[name] = metric_named(name).over_rounds([values[name] for values in by_round if name in values])
    if tally := pooled_tally(rounds):
        metrics["error_percent"] = tally.error_percent
        metrics.pop("cv_percent", None)  # requests differ by design
    return metrics
