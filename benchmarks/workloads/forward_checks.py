"""The checks that can be made on a model's outputs when nobody knows the right ones."""

from collections.abc import Iterator

from veribench.benchmarks.base.outputs import are_identical
from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator
from veribench.core.worker.arrays import is_text

import numpy as np


def is_constant(outputs: list[np.ndarray]) -> bool:
    """Return whether each output holds only one value, however often."""
    return all(_holds_one_value(output) for output in outputs if output.size)


def _holds_one_value(output: np.ndarray) -> bool:
    if output.dtype.kind == "f":
        return np.allclose(output, output.flat[0], rtol=1e-6, atol=0)
    return bool((output == output.flat[0]).all())


class SanityCheck:
    """Checks that numeric outputs are finite. A model without any must give the same outputs every time."""

    def __init__(self, noise_advice: str | None, sample_outputs: list[np.ndarray]) -> None:
        """`noise_advice` says how to give real data, and is None if the inputs are real.

        `sample_outputs` are the outputs that came with the model, if there are any.
        """
        self._noise_advice = noise_advice
        self._sample_outputs = sample_outputs
        self._first_outputs: list[np.ndarray] | None = None
        self.warnings: list[str] = []

    def __call__(self, outputs: list[np.ndarray], v: Validator) -> None:
        """Add the check to `v`, and any warnings to `self.warnings`."""
        self._note_empty_outputs(outputs)
        numbers = [output for output in self._without_intended_gaps(outputs) if output.size and not is_text(output)]
        if numbers or (self._noise_advice and not outputs):
            v.expect_finite("finite", numbers)
            return
        if self._first_outputs is None:
            self._first_outputs = [output.copy() for output in outputs]
        is_repeated = are_identical(outputs, self._first_outputs)
        v.expect("repeatable", is_repeated, "the first output against the last", "finite")

    def _note_empty_outputs(self, outputs: list[np.ndarray]) -> None:
        """Warn of empty outputs. Raise Skip if noise leaves them all empty."""
        empty = [str(position) for position, output in enumerate(outputs) if not output.size]
        if not empty:
            return
        why = "on this data"
        if advice := self._noise_advice:
            if len(empty) == len(outputs):
                raise Skip(
                    f"its output is empty, as when noise gives no detections, so nothing can be checked; {advice}"
                )
            why = f"as when noise gives no detections, and any work that follows from it is not timed; {advice}"
        self.warnings.append(WarningKind.EMPTY_OUTPUT.message(f"output {' and '.join(empty[:3])} is empty, {why}"))

    def _without_intended_gaps(self, outputs: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield each output without the NaN or infinite values that seem intended, and warn of those."""
        samples = self._sample_outputs if len(self._sample_outputs) == len(outputs) else [None] * len(outputs)
        for output, sample in zip(outputs, samples, strict=True):
            if output.dtype.kind != "f" or np.isfinite(output).all():
                yield output
                continue
            gaps = ~np.isfinite(output)
            why = _why_intended(output, gaps, sample)
            if why:
                self.warnings.append(WarningKind.NOT_FINITE.message(f"{gaps.sum()} of {output.size} values are {why}"))
            yield output[~gaps] if why else output


def _why_intended(output: np.ndarray, gaps: np.ndarray, sample: np.ndarray | None) -> str | None:
    """Return why the non-finite values at `gaps` seem intended, or None if they do not."""
    if np.isneginf(output[gaps]).all() and not gaps.all():
        return "-inf, which is taken for a deliberate mask"
    if sample is not None and sample.shape == output.shape and not np.isfinite(sample[gaps]).any():
        return "NaN or infinite, as they are in the sample outputs beside the model"
    return None
