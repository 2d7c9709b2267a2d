"""Finds the measures of quality on which two runs can be compared.

Both sides are compared on the same samples, so there is no noise to allow for, and a loss is a plain difference.
"""

from functools import cached_property
from statistics import fmean

from veribench.core.analysis.metrics.definitions import QUALITY_METRICS
from veribench.core.schema import Result
from veribench.core.schema.quality import SAMPLE_HASH_LENGTH

ACCURACY = "accuracy_percent"
MIN_SHARED_SAMPLES = 0.5  # as a share of the baseline's, for accuracy on the shared samples to represent it


class QualityComparison:
    """The quality of a baseline's result (`before`) beside that of a candidate's (`after`)."""

    def __init__(self, before: Result, after: Result) -> None:
        self._before, self._after = before, after

    @property
    def has_same_data(self) -> bool:
        """Return whether both were scored on the same data in the same windows, or neither on any."""
        return _data_digest(self._before) == _data_digest(self._after) and self.has_same_windows

    @property
    def has_same_windows(self) -> bool:
        """Return False if the two have perplexities from different windows, which cannot be compared."""
        qualities = [side.quality for side in (self._before, self._after) if side.quality]
        lengths = {quality.window_tokens for quality in qualities if quality.measure == "perplexity"}
        return len(lengths) < 2

    @cached_property
    def shared_outcomes(self) -> list[tuple[bool, bool]]:
        """Return whether each side was right, for each sample that both scored. It is empty if they share too few."""
        old, new = _is_right_by_sample(self._before), _is_right_by_sample(self._after)
        shared = [(is_right, new[sample]) for sample, is_right in old.items() if sample in new]
        return shared if len(shared) >= MIN_SHARED_SAMPLES * len(old) else []

    def comparable_values(self, metric: str) -> tuple[float, float] | None:
        """Return both sides' values of a measure of quality on the same samples, or None if there are no such."""
        before, after = self._before, self._after
        if not (metric in QUALITY_METRICS and QUALITY_METRICS[metric].points_lost and _data_digest(after)):
            return None
        if metric not in before.metrics or metric not in after.metrics:
            return None
        if self.has_same_data:
            return before.metrics[metric], after.metrics[metric]
        if metric == ACCURACY and (shared := self.shared_outcomes):
            return 100 * fmean(old for old, _ in shared), 100 * fmean(new for _, new in shared)
        return None

    def gated_measure(self) -> str | None:
        """Return the measure to judge. It is accuracy wherever there are labels, even if a verdict rested on agreement.

        If the baseline has a measure that the candidate cannot be compared on, that one is returned, so that the gate
        reports it as not comparable.
        """
        measures = [ACCURACY, *(side.quality.measure for side in (self._after, self._before) if side.quality)]
        for name in measures:
            if name and self.comparable_values(name):
                return name
        if _data_digest(self._before) and not self.has_same_data:
            return next((name for name in measures if name in self._before.metrics), None)
        return None


def _data_digest(result: Result) -> str | None:
    return result.quality.data_digest if result.quality else None


def _is_right_by_sample(result: Result) -> dict[str, bool]:
    """Return whether the model was right on each sample, by the short digest that identifies the sample."""
    outcomes = (result.quality and result.quality.outcomes) or {}
    return {
        digests[start : start + SAMPLE_HASH_LENGTH]: outcome == "right"
        for outcome, digests in outcomes.items()
        for start in range(0, len(digests), SAMPLE_HASH_LENGTH)
    }
