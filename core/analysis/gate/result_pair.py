"""Lines up the metrics of a baseline's and a candidate's result, and describes what else differs between the two."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from veribench.core.analysis.gate.quality_changes import QualityComparison
from veribench.core.analysis.gate.verdicts import Change, judge_change
from veribench.core.analysis.metrics.definitions import METRICS, QUALITY_METRICS
from veribench.core.analysis.metrics.readings import (
    MetricReading,
    available_metrics,
    depends_on_isolation,
    known_directions,
    metrics_to_judge,
    missing_direction_message,
    read_metric,
    split_direction,
    with_direction,
)
from veribench.core.common.errors import did_you_mean
from veribench.core.schema import Result

# Memory that is not gated gets a note if it grows both by this factor and by this amount.
MEMORY_RISE_FACTOR = 1.25
MIN_MEMORY_RISE_GB = 0.02
SIZE_TOLERANCE = 0.001  # Runtimes count a model's work and parameters a little differently.
# Each field of `Ran` whose change gets a note, with the words that lead up to its value.
NOTED_FIELDS = {
    "device": "on",
    "device_name": "on",
    "precision": "in",
    "provider": "on",
    "server": "on",
    "threads": "with threads:",
    "kv_cache": "with the key-value cache in",
    "flash_attention": "with flash attention",
    "micro_batch": "with a micro-batch of",
}


@dataclass
class MatchedMetrics:
    """The metrics of two results, sorted into those that need a statistical test and those already judged."""

    readings: list[tuple[MetricReading, MetricReading]] = field(
        default_factory=list
    )  # the baseline's and the candidate's, to test
    changes: list[Change] = field(default_factory=list)  # the verdicts that need no test
    notes: list[str] = field(default_factory=list)


def changed_sizes(before: Result, after: Result) -> dict[str, tuple[float, float]]:
    """Return the old and the new value of the model's FLOPs and of its parameters, for each that changed."""
    subjects = {"gflop_per_sample": "GFLOP per sample", "parameters": "parameters"}
    sizes = {subject: (before.metrics.get(name), after.metrics.get(name)) for name, subject in subjects.items()}
    return {
        name: (old, new) for name, (old, new) in sizes.items() if old and new and abs(new / old - 1) > SIZE_TOLERANCE
    }


class ResultPair:
    """A baseline's result (`before`) and the candidate's result (`after`) that is compared with it."""

    def __init__(self, before: Result, after: Result) -> None:
        self._before, self._after = before, after
        self._quality = QualityComparison(before, after)
        self._has_mixed_isolation = len({round_.isolation for round_ in (*before.rounds, *after.rounds)}) > 1

    def match_metrics(self, chosen: Sequence[str], threshold: float, max_quality_loss: float | None) -> MatchedMetrics:
        """Return both sides' `chosen` metrics, or else the gated ones. The measure of quality is always added."""
        before, after, matched = self._before, self._after, MatchedMetrics()
        for request in dict.fromkeys(metrics_to_judge(before, chosen) + metrics_to_judge(after, chosen)):
            self._add_metric(matched, request, threshold, max_quality_loss)
        if not matched.readings and not matched.changes:
            hint = did_you_mean("".join(chosen), available_metrics(after))
            matched.notes.append(f"neither side has {', '.join(chosen) or 'timings'}.{hint}")
            matched.changes.append(Change(verdict="not_comparable"))
        judged = {change.metric for change in matched.changes}
        matched.changes += [change for change in self.quality_changes(max_quality_loss) if change.metric not in judged]
        return matched

    def quality_changes(self, max_loss: float | None) -> list[Change]:
        """Return a list with the verdict on the measure of quality, which is empty if the results have none."""
        measure = self._quality.gated_measure()
        if not measure:
            return []
        not_comparable = Change(
            verdict="not_comparable",
            metric=measure,
            baseline=self._before.metrics[measure],
            candidate=self._after.metrics.get(measure),
        )
        return [self._judge_quality(measure, max_loss) or not_comparable]

    def _add_metric(
        self, matched: MatchedMetrics, request: str, threshold: float, max_quality_loss: float | None
    ) -> None:
        """Add one metric to `matched`: as readings to test, or as a verdict if no test applies to it."""
        metric, directions = split_direction(request)[0], known_directions(request, self._before, self._after)
        old, new = (
            read_metric(result, with_direction(metric, True in directions)) for result in (self._before, self._after)
        )
        if not old and not new:
            return
        if change := self._judge_quality(metric, max_quality_loss) or _judge_capacity(old, new, threshold):
            matched.changes.append(change)
        elif not new and metric in self._after.recorded:
            matched.notes.append(f"{metric} is no longer a finite number")
            matched.changes.append(Change(verdict="newly_failing", metric=metric))
        elif not old or not new:
            matched.notes.append(f"only the {'baseline' if old else 'candidate'} has {metric}")
            matched.changes.append(Change(verdict="not_comparable", metric=metric))
        elif reason := self._why_not_comparable(metric, directions):
            matched.notes.append(reason)
            matched.changes.append(
                Change(verdict="not_comparable", metric=metric, lacks_direction=len(directions) != 1)
            )
        elif min(old.values + new.values) < 0:
            matched.notes.append(f"{metric} is negative, so a percentage of it means nothing")
            matched.changes.append(_judge_negative_values(old, new, threshold))
        else:
            matched.readings.append((old, new))

    def _why_not_comparable(self, metric: str, directions: set[bool]) -> str | None:
        """Return why the metric cannot be judged: other data, an unknown direction, or another isolation."""
        if metric in QUALITY_METRICS and not self._quality.has_same_windows:
            return f"{metric} is not compared across different windows of tokens; measure the baseline again"
        if metric in QUALITY_METRICS and not self._quality.has_same_data:
            return f"{metric} is not compared between runs on different data"
        if len(directions) != 1:
            return missing_direction_message(metric)
        if depends_on_isolation(metric) and self._has_mixed_isolation:
            return f"{metric} is not compared between forked and fresh workers; set --isolation on both"
        return None

    def _judge_quality(self, metric: str, max_loss: float | None) -> Change | None:
        """Return the verdict on a measure of quality by the points lost, or None if it cannot be judged that way."""
        values = self._quality.comparable_values(metric)
        if not values:
            return None
        definition = QUALITY_METRICS[metric]
        assert self._after.quality and definition.points_lost
        lost = definition.points_lost(*values)
        limit = self._after.quality.limit if max_loss is None else max_loss
        return Change(
            verdict="quality_lost" if lost > limit + 1e-9 else "same",
            metric=metric,
            unit=definition.unit,
            higher_is_better=definition.better == "higher",
            baseline=values[0],
            candidate=values[1],
            points_lost=lost,
            method="points",
        )

    def describe_differences(self) -> list[str]:
        """Return a note for each difference that may explain a verdict, such as another device, weights or data."""
        before, after, notes = self._before, self._after, []
        if not self._quality.has_same_data:
            if shared := len(self._quality.shared_outcomes):
                notes.append(
                    f"the data changed, so accuracy is compared on the {shared:,} samples that both were scored on"
                )
            else:
                notes.append("the two were not scored on the same samples, so their quality is not compared")
        for name, phrase in NOTED_FIELDS.items():
            old, new = (getattr(result.ran, name) or getattr(result, name, None) for result in (before, after))
            if old and new and old != new:
                notes.append(f"now runs {phrase} {new}, was {old}")
        if before.ran.model and after.ran.model and before.ran.model != after.ran.model:
            notes.append(f"the server now answers as {after.ran.model}, was {before.ran.model}")
        for subject, (old_size, new_size) in changed_sizes(before, after).items():
            sizes = (f"{size:,.0f}" if size >= 1000 else f"{size:.4g}" for size in (old_size, new_size))
            notes.append(f"the {subject} went from {' to '.join(sizes)} ({new_size / old_size - 1:+.1%})")
        if before.weights_digest != after.weights_digest:
            notes.append("the weights changed")
        if "random" in (before.spec.weights, after.spec.weights) and "weights=random" not in after.id:
            notes.append("the baseline has random weights")
        return notes

    def describe_memory_rises(self, gated: Sequence[str]) -> Iterator[str]:
        """Yield a note for each large rise in a memory metric that is not among the `gated` ones."""
        gated_names = {split_direction(request)[0] for request in gated}
        for name, metric in METRICS.items():
            if not metric.memory or name in gated_names or name not in self._before.metrics:
                continue
            if metric.depends_on_isolation and self._has_mixed_isolation:
                continue
            old, new = read_metric(self._before, name), read_metric(self._after, name)
            if old and new and _is_large_rise(old, new):
                sizes = f"from {1000 * old.typical:,.0f} MB to {1000 * new.typical:,.0f} MB"
                yield f"its {metric.memory} is larger, {sizes}. That is not gated; --metric {name} would gate it"


def _is_large_rise(old: MetricReading, new: MetricReading) -> bool:
    """Return whether memory grew by much, with every new round above every old one."""
    is_large = new.typical > max(MEMORY_RISE_FACTOR * old.typical, old.typical + MIN_MEMORY_RISE_GB)
    return is_large and min(new.values) > max(old.values)


def _judge_capacity(before: MetricReading | None, after: MetricReading | None, threshold: float) -> Change | None:
    """Return the verdict on `capacity_users`, or None for another metric or a capacity of zero.

    A capacity search ends between two whole numbers, so one user more or less may be no change at all.
    """
    if not before or not after or after.metric != "capacity_users" or not min(before.values + after.values):
        return None
    old, new = before.values[0], after.values[0]
    change = judge_change(before, after, threshold, math.log(new / old), is_significant=abs(new - old) > 1)
    change.method = "threshold"
    return change


def _judge_negative_values(before: MetricReading, after: MetricReading, threshold: float) -> Change:
    """Return the verdict on a metric with negative values, which have no logarithm to test.

    It is `slower` if every new value is worse than every old one by over `threshold` percent of the baseline's
    magnitude, and otherwise `not_comparable`.
    """
    sign = -1 if after.higher_is_better else 1
    gap = min(sign * value for value in after.values) - max(sign * value for value in before.values)
    if gap <= abs(before.typical) * threshold / 100:
        return Change(verdict="not_comparable", metric=after.metric)
    return Change(
        verdict="slower",
        metric=after.metric,
        unit=after.unit,
        higher_is_better=after.higher_is_better,
        baseline=before.typical,
        candidate=after.typical,
        method="threshold",
    )
