"""From a cell's rounds to its metrics."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median, stdev

from veribench.core.schema import Figure, Round

# With fewer samples, the largest one is below the true percentile more than 1 time in 20.
SAMPLES_NEEDED = {"latency_p95_ms": 59, "latency_p99_ms": 299}
NOISY_CV_PERCENT = 10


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


def pooled(rounds: Iterable[Round], series: str | None = None) -> list[float]:
    timings = (round_.timings(series) for round_ in rounds)
    return [sample for timing in timings if timing for sample in timing.samples_ms or []]


def latency_metrics(samples: Sequence[float]) -> dict[str, float]:
    if not samples:
        return {}
    ordered, mean = sorted(samples), fmean(samples)
    metrics = {"latency_mean_ms": mean}
    metrics |= {f"latency_p{p}_ms": percentile(ordered, p) for p in (50, 95, 99)}
    if len(samples) > 1 and mean > 0:
        metrics["cv_percent"] = 100 * stdev(samples) / mean
    return metrics


def round_values(round_: Round) -> dict[str, float]:
    """The metrics of which each round has one value of its own."""
    times = {"load_s": round_.load_s, "compile_s": round_.compile_s, "first_call_ms": round_.first_call_ms}
    known = {name: value for name, value in times.items() if value is not None}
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
        # Later rounds find the compiler's cache warm.
        summarise = max if name.startswith("peak_") or name == "compile_s" else median
        metrics[name] = summarise([values[name] for values in by_round if name in values])
    return metrics
