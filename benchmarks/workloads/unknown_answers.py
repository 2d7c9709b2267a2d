"""What can be said of a model's outputs when nobody knows the right ones."""

from collections.abc import Iterator

from veribench.core.common.errors import Skip
from veribench.core.common.notices import Caution
from veribench.core.harness import Validator
from veribench.core.worker.arrays import is_text

import numpy as np


def is_constant(outputs: list[np.ndarray]) -> bool:
    """Each output holds one value, however often."""
    return all(
        (each == each.flat[0]).all() if each.dtype.kind != "f" else np.allclose(each, each.flat[0], rtol=1e-6, atol=0)
        for each in outputs
        if each.size
    )


def are_same(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f") for a, b in zip(first, second, strict=True)
    )


class SanityCheck:
    """Finite numbers where they can be asked for, and otherwise the same answer every time."""

    def __init__(self, asking_for_data: str | None, sample_outputs: list[np.ndarray]) -> None:
        """`asking_for_data`: how to, if the inputs are noise."""
        self._on_noise = bool(asking_for_data)
        self._advice = asking_for_data
        self._sample_outputs = sample_outputs
        self._first: list[np.ndarray] | None = None
        self.warnings: list[str] = []

    def __call__(self, outputs: list[np.ndarray], v: Validator) -> None:
        empty = [str(position) for position, each in enumerate(outputs) if not each.size]
        if empty and self._on_noise and len(empty) == len(outputs):
            raise Skip(
                f"its output is empty, as when noise gives no detections, so nothing can be checked; {self._advice}"
            )
        if empty:
            advice = (
                f"as when noise gives no detections, and any work that follows from it is not timed; {self._advice}"
            )
            why = advice if self._on_noise else "on this data"
            self.warnings.append(Caution.EMPTY_OUTPUT.saying(f"output {' and '.join(empty[:3])} is empty, {why}"))
        numbers = [each for each in self._without_deliberate_gaps(outputs) if each.size and not is_text(each)]
        if numbers or (self._on_noise and not outputs):
            v.expect_finite("finite", numbers)
            return
        if self._first is None:
            self._first = [each.copy() for each in outputs]
        v.expect("repeatable", are_same(outputs, self._first), "the first output against the last", "finite")

    def _without_deliberate_gaps(self, outputs: list[np.ndarray]) -> Iterator[np.ndarray]:
        samples = self._sample_outputs if len(self._sample_outputs) == len(outputs) else [None] * len(outputs)
        for output, sample in zip(outputs, samples, strict=True):
            if output.dtype.kind != "f" or not (gaps := ~np.isfinite(output)).any():
                yield output
            elif why := self._excuse(output, gaps, sample):
                self.warnings.append(Caution.NOT_FINITE.saying(f"{gaps.sum()} of {output.size} values are {why}"))
                yield output[~gaps]
            else:
                yield output

    def _excuse(self, output: np.ndarray, gaps: np.ndarray, sample: np.ndarray | None) -> str | None:
        if np.isneginf(output[gaps]).all() and not gaps.all():
            return "-inf, which is taken for a deliberate mask"
        if sample is not None and sample.shape == output.shape and not np.isfinite(sample[gaps]).any():
            return "NaN or infinite, as they are in the sample outputs beside the model"
        return None
