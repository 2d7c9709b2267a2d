"""Declares each built-in metric once: its unit, its direction, and how it follows from the rounds.

The unit and the direction of a user's metric are inferred from its name, where that leaves no doubt.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean, median
from typing import Any

from veribench.core.analysis.metrics.statistics import cv_percent, percentile
from veribench.core.schema import SERVING, CustomMetricInfo, Direction, Figure, Headline, Result

DEFAULT_FLOOR = 1e-12
# For each percentile: with fewer samples, even the largest is below its true value more than 1 time in 20.
SAMPLES_NEEDED = {50: 0, 95: 59, 99: 299}
# The series of a load of requests.
FIRST_TOKEN, OUTPUT_TOKEN = "first_token", "output_token"
# These two have one sample a round: the round's milliseconds per token, or per request.
EACH_TOKEN, EACH_REQUEST = "each_token", "each_request"
# It has one sample for each pass over the batches of the user's data: the pass's mean milliseconds per batch.
EACH_PASS = "each_pass"

UNIT_SUFFIXES = {"_ms": "ms", "_s": "s", "_gb": "GB", "_percent": "%", "_w": "W"}
# At the end of a name, these change nothing about which way is better.
SUMMARY_SUFFIXES = r"(_(percent|pct|mean|avg|median|max|min|p\d+|top_?\d+))*"
# These may reverse a name's direction, as in `latency_saved_ms`.
AMBIGUOUS_WORDS = re.compile(
    r"(^|_)(neg|negative|inv|inverse|no|non|minus|saved|savings?|gains?|speedup|improvement|reduction|recovered|"
    r"left|remaining|free|available|spare|headroom|slack|margin|budget|limit|until|between|before|within|"
    r"drop|dropped|pruned|removed|lost|failed|missed|skipped|wasted|delta|diff|change)(_|$)"
)
# After these the last word is not what is measured, unless it is a unit: `steps_to_accuracy`, `time_to_token_ms`.
PREPOSITIONS = re.compile(r"(^|_)(to|in|per|of|for|from|over|vs|at|by)(_|$)")
WORK_UNITS = "samples|tokens|images|frames|requests|queries|items|rows|steps|batches|sentences|words|gb|mb|bytes"
TIME_WORDS = "time|latency|duration|elapsed|load|compile|warmup|startup"
ENDINGS_BY_DIRECTION: dict[Direction, str] = {
    "higher": rf"accuracy|throughput|gflops|cosine|cosine_similarity|({WORK_UNITS})_per_(s|sec|second)",
    "lower": r"loss|error|error_rate|perplexity|(memory|size|disk)_gb|power_w|parameters"
    r"|(joules|seconds|ms)_per_[a-z]+",
}
TIME_ENDINGS = rf"(?<!per_)ms|({TIME_WORDS})_s"


def direction_from_name(name: str) -> Direction | None:
    """Return which direction is better for a metric of this name, or None if the name leaves any doubt.

    The last word decides: `accuracy_loss` is a loss, and `cosine_distance` is not a cosine.
    """
    name = name.lower()
    if AMBIGUOUS_WORDS.search(name):
        return None
    if _text_before(TIME_ENDINGS, name) is not None:
        return "lower"
    for direction, endings in ENDINGS_BY_DIRECTION.items():
        start = _text_before(endings, name)
        if start is not None and not PREPOSITIONS.search(start):
            return direction
    return None


def _text_before(endings: str, name: str) -> str | None:
    """Return the part of the name before one of the endings, or None if it has none of them."""
    match = re.search(rf"(^|_)({endings}){SUMMARY_SUFFIXES}$", name)
    return name[: match.start()] if match else None


def unit_from_name(name: str) -> str:
    """Return the unit that a name's suffix gives, or an empty string. A name with `_per_` has none."""
    return next((unit for ending, unit in UNIT_SUFFIXES.items() if name.endswith(ending) and "_per_" not in name), "")


@dataclass(frozen=True)
class Metric:
    """The definition of a metric.

    A plain `Metric` has one value in each round, or one that a check recorded. The subclasses are derived in other
    ways.
    """

    unit: str = ""
    better: Direction | None = "lower"  # None: it describes the work, and neither way is better
    over_rounds: Callable[[Sequence[float]], float] = median
    floor: float = DEFAULT_FLOOR  # below it lies rounding noise, and doubling that means nothing
    depends_on_isolation: bool = False
    samples_needed: int = 0  # for a percentile to be supported
    series: str | None = None  # the series of samples that it comes from; None for the round's main samples
    column: str | None = None  # its heading in a run's table, whose columns are in the order of METRICS
    column_scale: float = 1
    use_cases: tuple[str, ...] = ()  # the built-in use cases that have it; empty if it is not tied to any
    memory: str | None = None  # for a memory metric, the kind of memory in words
    is_per_request: bool = False  # it is a statistic of a time that each request has

    def is_required_for(self, result: Result) -> bool:
        """Return whether a cell of this kind must have the metric, so that its budget is unproven without it."""
        # A kernel has only one of the two kernel metrics, and a script measures whatever it likes.
        return result.use_case in self.use_cases and not result.spec.script and result.use_case != "kernels"


@dataclass(frozen=True)
class PowerMetric(Metric):
    """A metric that is measured only with `--power`."""

    per: str | None = None  # for an energy, the unit of work: "sample" or "token"

    def is_required_for(self, result: Result) -> bool:
        unit_of_work = {"text_generation": "token", SERVING: "token", "kernels": None}.get(result.use_case, "sample")
        return result.spec.power and self.per in (None, unit_of_work)


@dataclass(frozen=True)
class TimedMetric(Metric):
    """A rate or a time that follows from the timings and from an amount of work that only the harness knows."""

    percentile: int | None = None  # None: the mean
    gated: bool = False  # the gate judges it by default
    headline_unit: str | None = None


@dataclass(frozen=True)
class SampleStatistic(Metric):
    """A statistic of the samples of all the rounds. `statistic` is given them in ascending order."""

    statistic: Callable[[Sequence[float]], float | None] = fmean
    percentile: int | None = None
    by_round: bool = True  # the gate may also compute it for each round by itself


@dataclass(frozen=True)
class QualityMetric(Metric):
    """A metric from the pass over a user's data. A verdict on quality can rest on one that has `points_lost`."""

    title: str | None = None  # of its column in the table of quality
    points_lost: Callable[[float, float], float] | None = None  # given the value before and the value after


def _rise(before: float, after: float) -> float:
    return after - before


def _fall(before: float, after: float) -> float:
    return before - after


def _fall_in_hundredths(before: float, after: float) -> float:
    return 100 * (before - after)


def _latency(percent: int, column: str | None = None) -> SampleStatistic:
    return SampleStatistic(
        "ms",
        statistic=lambda samples: percentile(samples, percent),
        percentile=percent,
        samples_needed=SAMPLES_NEEDED[percent],
        column=column,
        is_per_request=True,
    )


def _request_percentiles(name: str, series: str, gated: tuple[int, ...]) -> dict[str, Metric]:
    """Return the p50, p95 and p99 metrics of a time that each request has. `gated` lists those that the gate judges."""
    shared: dict[str, Any] = {"series": series, "use_cases": (SERVING,), "is_per_request": True}
    return {
        f"{name}_p{percent}_ms": TimedMetric(
            "ms", percentile=percent, samples_needed=needed, gated=percent in gated, **shared
        )
        for percent, needed in SAMPLES_NEEDED.items()
    }


def _memory(
    kind: str, column: str | None, over_rounds: Callable[[Sequence[float]], float], isolation: bool = False
) -> Metric:
    return Metric("GB", "lower", over_rounds, 0.01, isolation, column=column, column_scale=1000, memory=kind)


_TEXT_GENERATION = ("text_generation",)
METRICS: dict[str, Metric] = {
    "throughput": TimedMetric("samples/s", "higher", gated=True),
    "input_tokens_per_sec": TimedMetric("tokens/s", "higher", series=EACH_PASS, column="tokens/s"),
    "padding_percent": Metric("%", floor=0.1, column="Padding %"),
    "seconds_per_image": TimedMetric("s/image", gated=True, use_cases=("image_generation",)),
    "audio_seconds_per_sec": TimedMetric("audio s/s", "higher", gated=True, use_cases=("speech_recognition",)),
    "gflops": TimedMetric("GFLOP/s", "higher", gated=True, use_cases=("kernels",)),
    "gb_per_s": TimedMetric("GB/s", "higher", gated=True, use_cases=("kernels",)),
    "decode_tokens_per_sec": TimedMetric(
        "tokens/s",
        "higher",
        series="decode_step",
        gated=True,
        headline_unit="decode tokens/s",
        use_cases=_TEXT_GENERATION,
    ),
    "ttft_ms": TimedMetric("ms", series="ttft", gated=True, column="TTFT ms", use_cases=_TEXT_GENERATION),
    "prefill_tokens_per_sec": TimedMetric(
        "tokens/s", "higher", series="ttft", column="prefill tokens/s", use_cases=_TEXT_GENERATION
    ),
    "draft_acceptance_percent": Metric("%", "higher", fmean, floor=0.1, column="Drafts accepted %"),
    "latency_mean_ms": SampleStatistic("ms", is_per_request=True),
    "latency_p50_ms": _latency(50, column="Median ms"),
    "latency_p95_ms": _latency(95, column="p95 ms"),
    "latency_p99_ms": _latency(99),
    "token_gap_p50_ms": TimedMetric("ms", series="token_gap", percentile=50, use_cases=_TEXT_GENERATION),
    "token_gap_p99_ms": TimedMetric(
        "ms", series="token_gap", percentile=99, samples_needed=299, use_cases=_TEXT_GENERATION
    ),
    "output_tokens_per_sec": TimedMetric("tokens/s", "higher", series=EACH_TOKEN, gated=True, use_cases=(SERVING,)),
    "requests_per_sec": TimedMetric("requests/s", "higher", series=EACH_REQUEST, use_cases=(SERVING,)),
    **_request_percentiles("ttft", FIRST_TOKEN, gated=(50, 95)),
    **_request_percentiles("tpot", OUTPUT_TOKEN, gated=(50,)),
    "error_percent": Metric("%", floor=0.1, use_cases=(SERVING,)),
    "goodput_per_sec": Metric("requests/s", "higher", fmean, use_cases=(SERVING,)),
    "capacity_users": Metric("users", "higher", use_cases=(SERVING,)),
    "cached_prompt_percent": Metric("%", better=None, use_cases=(SERVING,)),
    "missed_deadlines_percent": Metric("%", over_rounds=fmean, floor=0.1, column="Missed %"),
    "busy_percent": Metric("%", column="Busy %"),
    "cpu_time_ms": Metric("ms"),
    "gflop_per_sample": Metric("GFLOP"),
    "peak_compute_percent": Metric("%", "higher"),
    "peak_bandwidth_percent": Metric("%", "higher"),
    "cv_percent": SampleStatistic("%", statistic=cv_percent, by_round=False, column="CV %"),
    "load_s": Metric("s", depends_on_isolation=True),
    "compile_s": Metric("s", over_rounds=max),  # later rounds find the compiler's cache warm
    "recompiles": Metric(over_rounds=max, floor=0.1),
    "recompile_s": Metric("s", over_rounds=max, floor=0.1),
    "first_call_ms": Metric("ms", depends_on_isolation=True),
    "peak_host_memory_gb": _memory("host memory", "Host MB", max, isolation=True),
    "peak_allocator_memory_gb": _memory("allocator memory", "Allocator MB", max),
    "peak_device_memory_gb": _memory("device memory", "Device MB", max),
    "server_memory_gb": _memory("server memory", "Server MB", median),
    "server_device_memory_gb": _memory("server device memory", None, median),
    "mean_power_w": PowerMetric("W", column="Watts"),
    "joules_per_sample": PowerMetric("J", column="J/sample", per="sample"),
    "joules_per_token": PowerMetric("J", column="J/token", per="token"),
    "parameters": Metric(),
    "weights_gb": Metric("GB"),
    "disk_gb": Metric("GB"),
    "parity_relative_error": Metric(floor=1e-5),
    "parity_cosine": Metric(better="higher"),
    "parity_rows": Metric(better=None),
    "conversion_time_percent": Metric("%"),
    "perplexity": QualityMetric(title="Perplexity", points_lost=lambda before, after: 100 * (after / before - 1)),
    "word_error_percent": QualityMetric("%", column="WER %", title="WER %", points_lost=_rise),
    "word_disagreement_percent": QualityMetric("%", title="Words changed %", points_lost=_rise),
    "accuracy_percent": QualityMetric("%", "higher", title="Accuracy %", points_lost=_fall),
    "accuracy_points_lost": QualityMetric("points"),
    "agreement_percent": QualityMetric("%", "higher", title="Agreement %", points_lost=_fall),
    "flips_to_wrong": QualityMetric(title="To wrong"),
    "flips_to_right": QualityMetric(better="higher", title="To right"),
    "kl_divergence": QualityMetric(floor=1e-6, title="KL"),
    "ndcg_at_10": QualityMetric(better="higher", title="NDCG@10", points_lost=_fall_in_hundredths),
    "top_hit_agreement_percent": QualityMetric("%", "higher", title="Same top hit %", points_lost=_fall),
    "embedding_cosine": QualityMetric(better="higher", title="Cosine", points_lost=_fall_in_hundredths),
    "embedding_cosine_worst": QualityMetric(better="higher", title="Worst cosine"),
    "neighbours_kept_percent": QualityMetric("%", "higher", title="Neighbours %", points_lost=_fall),
    "map_50_95": QualityMetric("%", "higher", title="mAP 50-95", points_lost=_fall),
    "map_50": QualityMetric("%", "higher", title="mAP 50", points_lost=_fall),
    "boxes_found_percent": QualityMetric("%", "higher", title="Boxes found %", points_lost=_fall),
    "extra_boxes": QualityMetric(title="Extra boxes"),
    "row_error_median": QualityMetric(floor=1e-5, title="Median error"),
    "row_error_worst": QualityMetric(floor=1e-5, title="Worst error"),
    "row_loss": QualityMetric("points", points_lost=_rise),
    "first_loss": Metric(),
    "last_loss": Metric(),
    "prompt_tokens": Metric(better=None),
    "generated_tokens": Metric(better=None),
    "audio_seconds": Metric("s", better=None),
    "steps": Metric(better=None),
    "image_height": Metric(better=None),
    "image_width": Metric(better=None),
}


PACED_METRICS = ("missed_deadlines_percent", "busy_percent")  # only evenly spaced calls have these
# Only cells that time the user's texts or clips have these.
BATCHING_METRICS = ("input_tokens_per_sec", "padding_percent", "recompiles", "recompile_s")
# A cell's GPU memory is the first of these that it has.
DEVICE_MEMORY_METRICS = ("peak_device_memory_gb", "peak_allocator_memory_gb", "server_device_memory_gb")
PACED_HEADLINE = Headline(name="latency_p50_ms", unit="ms", higher_is_better=False)
QUALITY_METRICS = {name: metric for name, metric in METRICS.items() if isinstance(metric, QualityMetric)}


def metric_definition(name: str, recorded: CustomMetricInfo | None = None) -> Metric:
    """Return the definition of a built-in metric, or for any other one what its name implies.

    A unit or a direction that the benchmark `recorded` takes precedence.
    """
    metric = METRICS.get(name) or _infer_metric(name)
    if recorded is None:
        return metric
    return replace(metric, unit=recorded.unit or metric.unit, better=recorded.direction or metric.better)


@lru_cache(maxsize=1000)
def _infer_metric(name: str) -> Metric:
    floor = METRICS["server_memory_gb"].floor if name.endswith("_memory_gb") else DEFAULT_FLOOR
    return Metric(unit_from_name(name), direction_from_name(name), max if name.startswith("peak_") else median, floor)


def figure_for(name: str, amount: float = 1, shape: str | None = None) -> Figure:
    """Return the `Figure` that a result stores for a timed metric, so that its readers need no list of metrics."""
    metric = METRICS[name]
    assert isinstance(metric, TimedMetric)
    return Figure(
        kind="rate" if metric.better == "higher" else "time",
        amount=amount,
        unit=metric.unit,
        series=shape or metric.series,
        percentile=metric.percentile,
        gated=metric.gated,
    )


def headline_for(name: str) -> Headline:
    """Return the `Headline` that makes a timed metric a cell's main figure."""
    metric = METRICS[name]
    assert isinstance(metric, TimedMetric)
    return Headline(name=name, unit=metric.headline_unit or metric.unit, higher_is_better=metric.better == "higher")
