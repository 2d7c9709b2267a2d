"""Quality from one run to the next. The samples are the same, so there is no noise, and points are plain points."""

from statistics import fmean

from veribench.core.analysis.metrics.definitions import OF_QUALITY
from veribench.core.schema import Result
from veribench.core.schema.quality import MARK_LENGTH

ACCURACY = "accuracy_percent"
LEAST_SHARED = 0.5  # of the baseline's samples, for an accuracy on the shared ones to stand for it


def on_the_same_data(before: Result, after: Result) -> bool:
    return _data_of(before) == _data_of(after)


def _data_of(result: Result) -> str | None:
    return result.quality.data_digest if result.quality else None


def _is_right(result: Result) -> dict[str, bool]:
    outcomes = (result.quality and result.quality.outcomes) or {}
    return {
        marks[start : start + MARK_LENGTH]: outcome == "right"
        for outcome, marks in outcomes.items()
        for start in range(0, len(marks), MARK_LENGTH)
    }


def shared_outcomes(before: Result, after: Result) -> list[tuple[bool, bool]]:
    """Return whether each side got each sample right that both were scored on. It is empty if those are too few."""
    old, new = _is_right(before), _is_right(after)
    shared = [(is_right, new[mark]) for mark, is_right in old.items() if mark in new]
    return shared if len(shared) >= LEAST_SHARED * len(old) else []


def comparable_values(before: Result, after: Result, metric: str) -> tuple[float, float] | None:
    """Return both sides' values of a measure of quality on the same samples, if they have such."""
    if not (metric in OF_QUALITY and OF_QUALITY[metric].points and _data_of(after)):
        return None
    if metric not in before.metrics or metric not in after.metrics:
        return None
    if on_the_same_data(before, after):
        return before.metrics[metric], after.metrics[metric]
    if metric == ACCURACY and (shared := shared_outcomes(before, after)):
        return 100 * fmean(old for old, _ in shared), 100 * fmean(new for _, new in shared)
    return None


def gated_measure(before: Result, after: Result) -> str | None:
    """Return the measure to judge. It is accuracy wherever there are labels, even if a verdict rested on agreement.

    Where the baseline's quality can be compared with nothing, it is the baseline's measure, to be named as that.
    """
    measures = [ACCURACY, *(side.quality.measure for side in (after, before) if side.quality)]
    if comparable := next((name for name in measures if name and comparable_values(before, after, name)), None):
        return comparable
    is_unchecked = _data_of(before) and not on_the_same_data(before, after)
    return next((name for name in measures if is_unchecked and name in before.metrics), None)
