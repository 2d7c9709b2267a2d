"""Each built-in metric, declared once: its unit, its direction, and how it follows from the rounds."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean, median
from typing import Any

from veribench.core.analysis.metrics.statistics import cv_percent, percentile
from veribench.core.schema import SERVING, Direction, Figure, Headline, Recorded

# MERGED: What the name of a user's metric tells, where it leaves no doubt.


UNITS = {"_ms": "ms", "_s": "s", "_gb": "GB", "_percent": "%", "_w": "W"}
# At the end of a name, these change nothing about which way is better.
SUMMARIES = r"(_(percent|pct|mean|avg|median|max|min|p\d+|top_?\d+))*"
# These turn a name round, or may.
DOUBTFUL = re.compile(
    r"(^|_)(neg|negative|inv|inverse|no|non|minus|saved|savings?|gains?|speedup|improvement|reduction|recovered|"
    r"left|remaining|free|available|spare|headroom|slack|margin|budget|limit|until|between|before|within|"
    r"drop|dropped|pruned|removed|lost|failed|missed|skipped|wasted|delta|diff|change)(_|$)"
)
# After these the last word is not what is measured, unless it is a unit: `steps_to_accuracy`, `time_to_token_ms`.
LINKS = re.compile(r"(^|_)(to|in|per|of|for|from|over|vs|at|by)(_|$)")
WORK = "samples|tokens|images|frames|requests|queries|items|rows|steps|batches|sentences|words|gb|mb|bytes"
TIMES = "time|latency|duration|elapsed|load|compile|warmup|startup"
QUANTITIES: dict[Direction, str] = {
    "higher": rf"accuracy|throughput|gflops|cosine|cosine_similarity|({WORK})_per_(s|sec|second)",
    "lower": r"loss|error|error_rate|perplexity|(memory|size|disk)_gb|power_w|parameters"
    r"|(joules|seconds|ms)_per_[a-z]+",
}
A_TIME = rf"(?<!per_)ms|({TIMES})_s"


def direction_in(name: str) -> Direction | None:
    """By its last word: `accuracy_loss` is a loss, and `cosine_distance` is no cosine."""
    name = name.lower()
    if DOUBTFUL.search(name):
        return None
    if _before(A_TIME, name) is not None:
        return "lower"
    for way, endings in QUANTITIES.items():
        if (start := _before(endings, name)) is not None and not LINKS.search(start):
            return way
    return None


def _before(endings: str, name: str) -> str | None:
    """What stands before the ending, in a name that has one of them."""
    found = re.search(rf"(^|_)({endings}){SUMMARIES}$", name)
    return name[: found.start()] if found else None


def unit_in(name: str) -> str:
    return next((unit for ending, unit in UNITS.items() if name.endswith(ending) and "_per_" not in name), "")


SMALLEST = 1e-12
SAMPLES_NEEDED = {50: 0, 95: 59, 99: 299}
# The series of a load of requests. The last two have one sample a round: its milliseconds for each token, or request.
FIRST_TOKEN, OUTPUT_TOKEN, EACH_TOKEN, EACH_REQUEST = "first_token", "output_token", "each_token", "each_request"


@dataclass(frozen=True)
class Metric:
    """A metric that is no `Timed` or `OfSamples` has a value in each round, or one that a check recorded."""

    unit: str = ""
    better: Direction | None = "lower"  # None: it describes the work, and neither way is better
    over_rounds: Callable[[Sequence[float]], float] = median
    floor: float = SMALLEST  # below it lies rounding noise, and doubling that means nothing
    depends_on_isolation: bool = False
    # With fewer samples, the largest one is below the true percentile more than 1 time in 20.
    samples_needed: int = 0
    series: str | None = None  # whose samples it rests on; None for the round's own
    column: str | None = None  # in a run's table, where they stand in this order
    column_scale: float = 1
    use_cases: tuple[str, ...] = ()  # of the built-in ones, those that have it; none stands for any
    memory: str | None = None  # what kind it measures, in words
    is_of_each_request: bool = False  # a statistic of a time that each request has


@dataclass(frozen=True)
class Timed(Metric):
    """Follows from timings and an amount of work that only the harness knows. More of a rate is better."""

    percentile: int | None = None  # None: the mean
    gated: bool = False
    headline_unit: str | None = None


@dataclass(frozen=True)
class OfSamples(Metric):
    """A statistic of the samples of all the rounds, which it gets in ascending order."""

    statistic: Callable[[Sequence[float]], float | None] = fmean
    percentile: int | None = None
    by_round: bool = True  # the gate may take it for each round apart


@dataclass(frozen=True)
class OfQuality(Metric):
    """Comes from the pass over a user's data. A verdict can rest on one that has `points`."""

    title: str | None = None  # of its column in the table of quality
    points: Callable[[float, float], float] | None = None  # that are lost from one value to another


def _rise(before: float, after: float) -> float:
    return after - before


def _fall(before: float, after: float) -> float:
    return before - after


def _latency(percent: int, column: str | None = None) -> OfSamples:
    return OfSamples(
        "ms",
        statistic=lambda each: percentile(each, percent),
        percentile=percent,
        samples_needed=SAMPLES_NEEDED[percent],
        column=column,
        is_of_each_request=True,
    )


def _of_requests(name: str, series: str, gated: tuple[int, ...]) -> dict[str, Metric]:
    shared: dict[str, Any] = {"series": series, "use_cases": (SERVING,), "is_of_each_request": True}
    return {
        f"{name}_p{percent}_ms": Timed(
            "ms", percentile=percent, samples_needed=needed, gated=percent in gated, **shared
        )
        for percent, needed in SAMPLES_NEEDED.items()
    }


def _memory(
    kind: str, column: str | None, over_rounds: Callable[[Sequence[float]], float], isolation: bool = False
) -> Metric:
    return Metric("GB", "lower", over_rounds, 0.01, isolation, column=column, column_scale=1000, memory=kind)


_TEXT = ("text_generation",)
METRICS: dict[str, Metric] = {
    "throughput": Timed("samples/s", "higher", gated=True),
    "seconds_per_image": Timed("s/image", gated=True, use_cases=("image_generation",)),
    "audio_seconds_per_sec": Timed("audio s/s", "higher", gated=True, use_cases=("speech_recognition",)),
    "gflops": Timed("GFLOP/s", "higher", gated=True, use_cases=("kernels",)),
    "gb_per_s": Timed("GB/s", "higher", gated=True, use_cases=("kernels",)),
    "decode_tokens_per_sec": Timed(
        "tokens/s", "higher", series="decode_step", gated=True, headline_unit="decode tokens/s", use_cases=_TEXT
    ),
    "ttft_ms": Timed("ms", series="ttft", gated=True, column="TTFT ms", use_cases=_TEXT),
    "prefill_tokens_per_sec": Timed("tokens/s", "higher", series="ttft", column="prefill tokens/s", use_cases=_TEXT),
    "latency_mean_ms": OfSamples("ms", is_of_each_request=True),
    "latency_p50_ms": _latency(50, column="Median ms"),
    "latency_p95_ms": _latency(95, column="p95 ms"),
    "latency_p99_ms": _latency(99),
    "token_gap_p50_ms": Timed("ms", series="token_gap", percentile=50, use_cases=_TEXT),
    "token_gap_p99_ms": Timed("ms", series="token_gap", percentile=99, samples_needed=299, use_cases=_TEXT),
    "output_tokens_per_sec": Timed("tokens/s", "higher", series=EACH_TOKEN, gated=True, use_cases=(SERVING,)),
    "requests_per_sec": Timed("requests/s", "higher", series=EACH_REQUEST, use_cases=(SERVING,)),
    **_of_requests("ttft", FIRST_TOKEN, gated=(50, 95)),
    **_of_requests("tpot", OUTPUT_TOKEN, gated=(50,)),
    "error_percent": Metric("%", floor=0.1, use_cases=(SERVING,)),
    "goodput_per_sec": Metric("requests/s", "higher", fmean, use_cases=(SERVING,)),
    "capacity_users": Metric("users", "higher", use_cases=(SERVING,)),
    "cached_prompt_percent": Metric("%", better=None, use_cases=(SERVING,)),
    "cv_percent": OfSamples("%", statistic=cv_percent, by_round=False, column="CV %"),
    "load_s": Metric("s", depends_on_isolation=True),
    "compile_s": Metric("s", over_rounds=max),  # later rounds find the compiler's cache warm
    "first_call_ms": Metric("ms", depends_on_isolation=True),
    "peak_host_memory_gb": _memory("host memory", "Host MB", max, isolation=True),
    "peak_allocator_memory_gb": _memory("allocator memory", "Allocator MB", max),
    "peak_device_memory_gb": _memory("device memory", "Device MB", max),
    "server_memory_gb": _memory("server memory", "Server MB", median),
    "server_device_memory_gb": _memory("server device memory", None, median),
    "mean_power_w": Metric("W", column="Watts"),
    "joules_per_sample": Metric("J", column="J/sample"),
    "joules_per_token": Metric("J", column="J/token"),
    "parameters": Metric(),
    "weights_gb": Metric("GB"),
    "disk_gb": Metric("GB"),
    "parity_relative_error": Metric(floor=1e-5),
    "parity_cosine": Metric(better="higher"),
    "parity_rows": Metric(better=None),
    "conversion_time_percent": Metric("%"),
    "perplexity": OfQuality(title="Perplexity", points=lambda before, after: 100 * (after / before - 1)),
    "word_error_percent": OfQuality("%", column="WER %", title="WER %", points=_rise),
    "word_disagreement_percent": OfQuality("%", title="Words changed %", points=_rise),
    "accuracy_percent": OfQuality("%", "higher", title="Accuracy %", points=_fall),
    "accuracy_points_lost": OfQuality("points"),
    "agreement_percent": OfQuality("%", "higher", title="Agreement %", points=_fall),
    "flips_to_wrong": OfQuality(title="To wrong"),
    "flips_to_right": OfQuality(better="higher", title="To right"),
    "kl_divergence": OfQuality(floor=1e-6, title="KL"),
    "embedding_cosine": OfQuality(better="higher", title="Cosine", points=lambda a, b: 100 * (a - b)),
    "embedding_cosine_worst": OfQuality(better="higher", title="Worst cosine"),
    "neighbours_kept_percent": OfQuality("%", "higher", title="Neighbours %", points=_fall),
    "boxes_found_percent": OfQuality("%", "higher", title="Boxes found %", points=_fall),
    "extra_boxes": OfQuality(title="Extra boxes"),
    "row_error_median": OfQuality(floor=1e-5, title="Median error"),
    "row_error_worst": OfQuality(floor=1e-5, title="Worst error"),
    "row_loss": OfQuality("points", points=_rise),
    "first_loss": Metric(),
    "last_loss": Metric(),
    "prompt_tokens": Metric(better=None),
    "generated_tokens": Metric(better=None),
    "audio_seconds": Metric("s", better=None),
    "steps": Metric(better=None),
    "image_height": Metric(better=None),
    "image_width": Metric(better=None),
}


OF_QUALITY = {name: metric for name, metric in METRICS.items() if isinstance(metric, OfQuality)}


def metric_named(name: str, recorded: Recorded | None = None) -> Metric:
    """What the benchmark declared of it goes before what its name tells."""
    metric = METRICS.get(name) or _of_a_user(name)
    if recorded is None:
        return metric
    return replace(metric, unit=recorded.unit or metric.unit, better=recorded.direction or metric.better)


@lru_cache(maxsize=1000)
def _of_a_user(name: str) -> Metric:
    floor = METRICS["server_memory_gb"].floor if name.endswith("_memory_gb") else SMALLEST
    return Metric(unit_in(name), direction_in(name), max if name.startswith("peak_") else median, floor)


def figure_for(name: str, amount: float = 1, shape: str | None = None) -> Figure:
    """What a result stores of a timed metric, so that a reader needs no list of metrics."""
    metric = METRICS[name]
    assert isinstance(metric, Timed)
    return Figure(
        kind="rate" if metric.better == "higher" else "time",
        amount=amount,
        unit=metric.unit,
        series=shape or metric.series,
        percentile=metric.percentile,
        gated=metric.gated,
    )


def headline_for(name: str) -> Headline:
    metric = METRICS[name]
    assert isinstance(metric, Timed)
    return Headline(name=name, unit=metric.headline_unit or metric.unit, higher_is_better=metric.better == "higher")
