"""The checks that a benchmark makes on its model's output."""

import math
from collections.abc import Container, Sequence
from typing import Any, get_args

from veribench.core.common.errors import Failure
from veribench.core.schema import Check, CheckLevel, CustomMetricInfo, Direction
from veribench.core.worker.arrays import arrays, is_text

import numpy as np

# Against a smaller reference, rounding alone decides the relative error.
MIN_REFERENCE_MAGNITUDE = 1e-6
# One wrong row of a large batch barely moves the error of the whole, so a row may be off by only this many bounds.
ROW_ALLOWANCE = 3


class Validator:
    """Collects the checks on one output. Each `expect` method records a check, and returns whether it passed."""

    def __init__(self, parity_bound: float = 0.001) -> None:
        self.parity_bound = parity_bound
        self.checks: list[Check] = []
        self.metrics: dict[str, float] = {}
        self.recorded: dict[str, CustomMetricInfo] = {}

    def expect(self, name: str, passed: object, detail: str = "", level: CheckLevel = "known_answer") -> bool:
        """Check that `passed` is true.

        `detail` is shown with the outcome, and `level` says how much the check proves.
        """
        self.checks.append(Check(name=name, passed=bool(passed), detail=detail, level=level))
        return bool(passed)

    def expect_equal(self, name: str, value: Any, expected: Any) -> bool:
        """Check that a value equals the expected one. Arrays are compared by element, ignoring axes of size 1."""
        if hasattr(value, "shape") or hasattr(expected, "shape"):
            value, expected = (np.squeeze(arrays(side)).tolist() for side in (value, expected))
        return self.expect(name, value == expected, f"got {value!r:.200}, expected {expected!r:.200}")

    def expect_in(self, name: str, value: Any, accepted: Container[Any]) -> bool:
        """Check that a value is one of the accepted ones."""
        return self.expect(name, value in accepted, f"got {value!r:.200}, accepted {accepted!r:.200}")

    def expect_between(self, name: str, value: float, low: float, high: float) -> bool:
        """Check that a number is between `low` and `high`, both included."""
        return self.expect(name, low <= value <= high, f"got {float(value):.4g}, accepted {low:g} to {high:g}")

    def expect_shape(self, name: str, value: Any, shape: Sequence[int]) -> bool:
        """Check that a tensor or array has the given shape."""
        got, expected = tuple(value.shape), tuple(shape)
        return self.expect(name, got == expected, f"got {got}, expected {expected}", "finite")

    def expect_finite(self, name: str, value: Any) -> bool:
        """Check that a value holds numbers, and that none is NaN or infinite.

        It may be a tensor, array or number, or any nesting of them.
        """
        numeric = [array for array in arrays(value) if not is_text(array)]
        total = sum(array.size for array in numeric)
        if not total:
            return self.expect(name, False, f"the {type(value).__name__} holds no numbers", "finite")
        non_finite = total - sum(int(np.isfinite(array).sum()) for array in numeric)
        detail = (
            f"{non_finite} of {total} values are NaN or infinite" if non_finite else f"all {total} values are finite"
        )
        return self.expect(name, not non_finite, detail, "finite")

    def expect_close(self, name: str, value: Any, reference: Any, bound: float | None = None) -> bool:
        """Check that each output's relative error against the reference is within `bound`, by default the precision's.

        For indices, booleans and strings, the error is the fraction that differ. The check also fails if a single row
        is far off, or if the reference is nearly zero.
        """
        bound = self.parity_bound if bound is None else bound
        got, expected = arrays(value), arrays(reference)
        if [array.shape for array in got] != [array.shape for array in expected]:
            detail = f"shapes {[a.shape for a in got]} differ from the reference's {[a.shape for a in expected]}"
            return self.expect(name, False, detail, "parity")
        pairs = [_without_shared_masks(a, b) for a, b in zip(got, expected, strict=True) if b.size]
        if not any(_are_labels(a, b) or not (np.abs(b) < MIN_REFERENCE_MAGNITUDE).all() for a, b in pairs):
            return self.expect(name, False, "the reference is all but zero, which proves nothing", "parity")
        measures = np.array([(_label_errors if _are_labels(a, b) else _numeric_errors)(a, b) for a, b in pairs])
        error, row_error, cosine = measures[:, 0].max(), measures[:, 1].max(), measures[:, 2].min()
        if not math.isfinite(error):
            return self.expect(name, False, "the output or the reference is NaN or infinite", "parity")
        self.record("parity_relative_error", max(error, self.metrics.get("parity_relative_error", 0)))
        self.record("parity_cosine", min(cosine, self.metrics.get("parity_cosine", 1)))
        detail = f"relative error {error:.2g}, bound {bound:g}; cosine {cosine:.6f}"
        if labels := [(a, b) for a, b in pairs if _are_labels(a, b)]:
            wrong = sum(int((a != b).sum()) for a, b in labels)
            detail += f"; {wrong} of {sum(b.size for _, b in labels)} indices differ"
        if error <= bound < row_error / ROW_ALLOWANCE:
            return self.expect(name, False, f"{detail}; but one row is off by {row_error:.2g}", "parity")
        return self.expect(name, error <= bound, detail, "parity")

    def waive_known_answers(self) -> None:
        """Turn each failed known-answer check into a pass with a remark.

        This is for a model that is judged on the user's data. The built-in known answer is a single sample, which may
        be of a kind that the model was not made for.
        """
        for check in self.checks:
            if check.level == "known_answer" and not check.passed:
                check.passed, check.level, check.remark = True, "finite", "missed the built-in known answer"

    def record(self, name: str, value: float, unit: str | None = None, direction: Direction | None = None) -> None:
        """Store a custom metric with the result, unless it is NaN or infinite.

        `direction` says whether "higher" or "lower" is better.
        """
        if direction not in (None, *get_args(Direction)):
            raise Failure(f"the direction of {name} must be 'higher' or 'lower', not {direction!r}")
        if math.isfinite(value):
            self.metrics[name] = value if isinstance(value, int) else float(value)
        # A metric that is declared but has no value tells the gate that it has become NaN.
        if unit or direction or name not in self.metrics:
            self.recorded[name] = CustomMetricInfo(unit=unit, direction=direction)


def _are_labels(*sides: np.ndarray) -> bool:
    """Return whether all the arrays hold values that must match exactly: booleans, strings or wide integers.

    Integers under 32 bits are pixels or quantized values, for which a close value is good enough.
    """
    return all(array.dtype.kind in "bUS" or (array.dtype.kind in "iu" and array.itemsize >= 4) for array in sides)


def _without_shared_masks(got: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays with 0 wherever both hold -inf, since masked positions agree."""
    if got.dtype.kind != "f" or expected.dtype.kind != "f" or not (masked := np.isneginf(expected)).any():
        return got, expected
    masked &= np.isneginf(got)
    return np.where(masked, 0, got), np.where(masked, 0, expected)


def _label_errors(got: np.ndarray, expected: np.ndarray) -> tuple[float, float, float]:
    """Return the fraction of labels that differ, with a row error and a cosine that cannot fail a check."""
    return float((got != expected).mean()), 0, 1


def _numeric_errors(got: np.ndarray, expected: np.ndarray) -> tuple[float, float, float]:
    """Return the relative error, the worst row's error relative to a typical row's norm, and the cosine."""
    rows = len(expected) if expected.ndim > 1 else 1
    a, b = (array.astype(np.float64).reshape(rows, -1) for array in (got, expected))
    with np.errstate(all="ignore"):
        # These are plain sums, because NumPy's BLAS would leave threads spinning beside the timed loop.
        norm_a, norm_b = (max(math.sqrt(np.square(x).sum()), MIN_REFERENCE_MAGNITUDE) for x in (a, b))
        by_row = np.square(a - b).sum(axis=1)
        both_zero = norm_a == norm_b == MIN_REFERENCE_MAGNITUDE
        cosine = 1.0 if both_zero else float((a * b).sum()) / (norm_a * norm_b)
    return math.sqrt(by_row.sum()) / norm_b, math.sqrt(by_row.max() * rows) / norm_b, cosine
