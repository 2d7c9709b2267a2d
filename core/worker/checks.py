"""The checks that a benchmark makes on its answer."""

import math
from collections.abc import Container, Sequence
from typing import Any, get_args

from veribench.core.common.errors import Failure
from veribench.core.schema import Check, CheckLevel, Direction, Recorded
from veribench.core.worker.arrays import arrays, is_text

import numpy as np

# Against a smaller reference, rounding alone decides the relative error.
SMALLEST_SIGNAL = 1e-6
# One wrong row of a large batch barely moves the error of the whole, so rows have a bound too.
ROW_ALLOWANCE = 3


class Validator:
    """Collects checks. Each `expect...` records one and returns whether it passed."""

    def __init__(self, parity_bound: float = 0.001) -> None:
        self.parity_bound = parity_bound
        self.checks: list[Check] = []
        self.metrics: dict[str, float] = {}
        self.recorded: dict[str, Recorded] = {}

    def expect(self, name: str, passed: object, detail: str = "", level: CheckLevel = "known_answer") -> bool:
        self.checks.append(Check(name=name, passed=bool(passed), detail=detail, level=level))
        return bool(passed)

    def expect_equal(self, name: str, value: Any, expected: Any) -> bool:
        if hasattr(value, "shape") or hasattr(expected, "shape"):
            value, expected = (np.squeeze(arrays(side)).tolist() for side in (value, expected))
        return self.expect(name, value == expected, f"got {value!r:.200}, expected {expected!r:.200}")

    def expect_in(self, name: str, value: Any, accepted: Container[Any]) -> bool:
        return self.expect(name, value in accepted, f"got {value!r:.200}, accepted {accepted!r:.200}")

    def expect_between(self, name: str, value: float, low: float, high: float) -> bool:
        return self.expect(name, low <= value <= high, f"got {float(value):.4g}, accepted {low:g} to {high:g}")

    def expect_shape(self, name: str, value: Any, shape: Sequence[int]) -> bool:
        got, expected = tuple(value.shape), tuple(shape)
        return self.expect(name, got == expected, f"got {got}, expected {expected}", "finite")

    def expect_finite(self, name: str, value: Any) -> bool:
        """`value` is a tensor, array or number, or any nesting of them."""
        found = [array for array in arrays(value) if not is_text(array)]
        total = sum(array.size for array in found)
        if not total:
            return self.expect(name, False, f"the {type(value).__name__} holds no numbers", "finite")
        bad = total - sum(int(np.isfinite(array).sum()) for array in found)
        detail = f"{bad} of {total} values are NaN or infinite" if bad else f"all {total} values are finite"
        return self.expect(name, not bad, detail, "finite")

    def expect_close(self, name: str, value: Any, reference: Any, bound: float | None = None) -> bool:
        """Parity: each output's relative error is within `bound` (default: the precision's own).

        Indices, truth values and strings are right or wrong: their error is the share that differ.
        """
        bound = self.parity_bound if bound is None else bound
        got, wanted = arrays(value), arrays(reference)
        if [array.shape for array in got] != [array.shape for array in wanted]:
            detail = f"shapes {[a.shape for a in got]} differ from the reference's {[a.shape for a in wanted]}"
            return self.expect(name, False, detail, "parity")
        pairs = [_without_shared_masks(a, b) for a, b in zip(got, wanted, strict=True) if b.size]
        if not any(_are_labels(a, b) or not (np.abs(b) < SMALLEST_SIGNAL).all() for a, b in pairs):
            return self.expect(name, False, "the reference is all but zero, which proves nothing", "parity")
        measures = np.array([(_share_wrong if _are_labels(a, b) else _agreement)(a, b) for a, b in pairs])
        error, row_error, cosine = measures[:, 0].max(), measures[:, 1].max(), measures[:, 2].min()
        if not math.isfinite(error):
            return self.expect(name, False, "the output or the reference is NaN or infinite", "parity")
        self.record("parity_relative_error", max(error, self.metrics.get("parity_relative_error", 0)))
        self.record("parity_cosine", min(cosine, self.metrics.get("parity_cosine", 1)))
        detail = f"relative error {error:.2g}, bound {bound:g}; cosine {cosine:.6f}"
        if labels := [(a, b) for a, b in pairs if _are_labels(a, b)]:
            detail += (
                f"; {sum(int((a != b).sum()) for a, b in labels)} of {sum(b.size for _, b in labels)} indices differ"
            )
        if error <= bound < row_error / ROW_ALLOWANCE:
            return self.expect(name, False, f"{detail}; but one row is off by {row_error:.2g}", "parity")
        return self.expect(name, error <= bound, detail, "parity")

    def waive_known_answers(self) -> None:
        """For a model that the user's own data has judged. Ours is one sample, and perhaps not of its kind."""
        for check in self.checks:
            if check.level == "known_answer" and not check.passed:
                check.passed, check.level, check.remark = True, "finite", "missed the built-in known answer"

    def record(self, name: str, value: float, unit: str | None = None, direction: Direction | None = None) -> None:
        """Store a metric with the result, unless it is NaN or infinite. `direction` is the way that is better."""
        if direction not in (None, *get_args(Direction)):
            raise Failure(f"the direction of {name} must be 'higher' or 'lower', not {direction!r}")
        if math.isfinite(value):
            self.metrics[name] = value if isinstance(value, int) else float(value)
        # Declared but with no value: that is how the gate knows that it has become NaN.
        if unit or direction or name not in self.metrics:
            self.recorded[name] = Recorded(unit=unit, direction=direction)


def _are_labels(*both: np.ndarray) -> bool:
    """Narrower integers are pixels or quantized values, for which near is good."""
    return all(array.dtype.kind in "bUS" or (array.dtype.kind in "iu" and array.itemsize >= 4) for array in both)


def _without_shared_masks(got: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where both hold -inf, they agree."""
    if got.dtype.kind != "f" or wanted.dtype.kind != "f" or not (masked := np.isneginf(wanted)).any():
        return got, wanted
    masked &= np.isneginf(got)
    return np.where(masked, 0, got), np.where(masked, 0, wanted)


def _share_wrong(got: np.ndarray, wanted: np.ndarray) -> tuple[float, float, float]:
    """In the form of `_agreement`. One index is no row, and has no direction."""
    return float((got != wanted).mean()), 0, 1


def _agreement(got: np.ndarray, wanted: np.ndarray) -> tuple[float, float, float]:
    """Relative error, the worst row's error against a typical row, and the cosine."""
    rows = len(wanted) if wanted.ndim > 1 else 1
    a, b = (array.astype(np.float64).reshape(rows, -1) for array in (got, wanted))
    with np.errstate(all="ignore"):
        # Plain sums: NumPy's BLAS would leave threads spinning beside the timed loop.
        norm_a, norm_b = (max(math.sqrt(np.square(x).sum()), SMALLEST_SIGNAL) for x in (a, b))
        by_row = np.square(a - b).sum(axis=1)
        both_zero = norm_a == norm_b == SMALLEST_SIGNAL
        cosine = 1.0 if both_zero else float((a * b).sum()) / (norm_a * norm_b)
    return math.sqrt(by_row.sum()) / norm_b, math.sqrt(by_row.max() * rows) / norm_b, cosine
