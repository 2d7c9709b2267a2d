"""Derives a cell's metrics from its rounds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from veribench.core.analysis.metrics.definitions import EACH_PASS, METRICS, Metric, SampleStatistic, metric_definition
from veribench.core.analysis.metrics.statistics import cv_percent_of_repeats, percentile
from veribench.core.schema import BatchCount, Figure, Round
from veribench.core.schema.serving import Tally

NOISY_CV_PERCENT = 10


def pooled_samples(rounds: Iterable[Round], series: str | None = None) -> list[float]:
    """Return the samples of one series from all the rounds, in milliseconds. The default is the main samples."""
    timings = (round_.timings(series) for round_ in rounds)
    return [sample for timing in timings if timing for sample in timing.samples_ms or []]


def pooled_tally(rounds: Iterable[Round]) -> Tally | None:
    """Return the requests sent and failed over all the rounds, or None if the rounds were no load of requests."""
    if not (tallies := [round_.tally for round_ in rounds if round_.tally]):
        return None
    errors = sum((Counter(tally.errors) for tally in tallies), Counter[str]())
    return Tally(sent=sum(tally.sent for tally in tallies), errors=errors)


def latency_metrics(samples: Sequence[float]) -> dict[str, float]:
    """Return each statistic of the samples, such as the mean, the percentiles and the coefficient of variation."""
    if not samples:
        return {}
    ordered = sorted(samples)
    values = {
        name: metric.statistic(ordered) for name, metric in METRICS.items() if isinstance(metric, SampleStatistic)
    }
    return {name: value for name, value in values.items() if value is not None}


def unsupported_percentiles(rounds: Sequence[Round], batches: BatchCount | None = None) -> list[str]:
    """Return the names of the percentiles that rest on too few samples, or on too few of the user's `batches`."""
    percentiles = {name: metric for name, metric in METRICS.items() if metric.samples_needed}
    return [
        name
        for name, metric in percentiles.items()
        if 0 < len(pooled_samples(rounds, metric.series)) < metric.samples_needed or _misses_the_tail(metric, batches)
    ]


def _misses_the_tail(metric: Metric, batches: BatchCount | None) -> bool:
    """Return whether the longest timed batch stands for more of the data than lies beyond a percentile of latency."""
    if not batches or batches.timed == batches.available or not isinstance(metric, SampleStatistic):
        return False
    return batches.timed * (100 - (metric.percentile or 0)) < 100


def round_values(round_: Round) -> dict[str, float]:
    """Return the metrics that have a single value in each round, such as load time, memory and energy."""
    times = {"load_s": round_.load_s, "compile_s": round_.compile_s, "first_call_ms": round_.first_call_ms}
    times["cpu_time_ms"] = round_.cpu_time_ms
    values = {name: value for name, value in times.items() if value is not None}
    if tally := round_.tally:
        values["error_percent"] = tally.error_percent
        if tally.goodput_per_sec is not None:
            values["goodput_per_sec"] = tally.goodput_per_sec
    for metrics in (round_.memory, round_.energy, round_.pacing, round_.recompiling, round_.drafting):
        values |= metrics or {}
    return values


def derive_metrics(rounds: Sequence[Round], figures: dict[str, Figure]) -> dict[str, float]:
    """Return all the metrics that follow from the rounds: the timed figures, the latencies and the single values."""
    metrics = {}
    for name, figure in figures.items():
        samples = pooled_samples(rounds, figure.series)
        if any(samples):
            metrics[name] = figure.value(
                percentile(sorted(samples), figure.percentile) if figure.percentile else fmean(samples)
            )
    metrics |= latency_metrics(pooled_samples(rounds))
    by_round = [round_values(round_) for round_ in rounds]
    for name in dict.fromkeys(name for values in by_round for name in values):
        metrics[name] = metric_definition(name).over_rounds([values[name] for values in by_round if name in values])
    if tally := pooled_tally(rounds):
        metrics["error_percent"] = tally.error_percent
    if tally or any(round_.pacing for round_ in rounds):
        metrics.pop("cv_percent", None)  # Their spread is what users will see, and is not the machine's noise.
    elif rounds and (passes := (rounds[0].series or {}).get(EACH_PASS)):
        metrics.pop("cv_percent", None)  # The batches differ, so only the repeats of each one show the noise.
        if (cv := cv_percent_of_repeats(pooled_samples(rounds), passes.calls_per_sample or 1)) is not None:
            metrics["cv_percent"] = cv
    return metrics
