"""Quality from one run to the next. The samples are the same, so there is no noise, and points are plain points."""

from veribench.core.analysis.definitions import OF_QUALITY
from veribench.core.schema import Result


def on_the_same_data(before: Result, after: Result) -> bool:
    old, new = ((result.quality.data_digest if result.quality else None) for result in (before, after))
    return old == new


def points_lost(before: Result, after: Result, metric: str) -> float | None:
    """None unless both were scored by it, on the same data."""
    points = OF_QUALITY[metric].points if metric in OF_QUALITY else None
    if not (points and after.quality and after.quality.data_digest and on_the_same_data(before, after)):
        return None
    return points(before.metrics[metric], after.metrics[metric]) if _both_have(before, after, metric) else None


def gated_measure(before: Result, after: Result) -> str | None:
    """Accuracy wherever there are labels, even if the verdict on one side rested on agreement."""
    measures = ["accuracy_percent", after.quality.measure if after.quality else None]
    return next((name for name in measures if name and points_lost(before, after, name) is not None), None)


def _both_have(before: Result, after: Result, metric: str) -> bool:
    return metric in before.metrics and metric in after.metrics
