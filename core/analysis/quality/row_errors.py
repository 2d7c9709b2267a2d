"""Measures how far each row of any model's outputs is from the reference's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from veribench.core.analysis.quality.losses import Loss, mean_loss

import numpy as np

MIN_ROW_NORM = 0.1  # as a share of a typical row's norm. Against less, a relative error is mostly rounding
SMALLEST_VARIATION = 1e-5  # of an output's size. Less is the rounding of a constant


def zero_masked_values(output: np.ndarray) -> np.ndarray:
    """Return the output in float64 with 0 in place of each -inf, which is a deliberate mask."""
    return np.where(np.isneginf(output), 0, output).astype(np.float64)


class Variation:
    """Tracks how much of an output differs from row to row. Rows come shuffled, so comparing neighbours is enough."""

    def __init__(self) -> None:
        self._last = np.zeros(0)
        self._squared_differences = self._squared_values = 0.0

    def add(self, row: np.ndarray) -> None:
        """Add the output's values in the next row."""
        current, previous = row[: self._last.size], self._last[: row.size]
        self._squared_differences += float(np.square(current - previous).sum())
        self._squared_values += float(np.square(current).sum() + np.square(previous).sum())
        self._last = row

    @property
    def share(self) -> float:
        """Return the share of the output's norm that varies. It is 1 for a constant, which has only its norm."""
        share = (self._squared_differences / self._squared_values) ** 0.5 if self._squared_values else 0
        return share if SMALLEST_VARIATION < share < 1 else 1


class RowErrors:
    """Collects the errors of each row. A row is as wrong as its worst output."""

    def __init__(self) -> None:
        self._steady_norms: dict[int, float] = {}
        # For each output of each row: the size of the difference, the reference's size, and the share plainly wrong.
        self._rows: list[list[tuple[float, float, float]]] = []
        self._variations = defaultdict[int, Variation](Variation)

    @property
    def has_outputs(self) -> bool:
        """Return whether any row that was added holds an output."""
        return any(self._rows)

    def add(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], steady_norms: Mapping[int, float]
    ) -> None:
        """Add a row. `steady_norms` has the norm to judge by for each output that is a nearly constant part."""
        self._steady_norms |= steady_norms
        self._rows.append(
            [self._compare(index, *both) for index, both in enumerate(zip(actual, expected, strict=True))]
        )

    def by_row(self) -> np.ndarray:
        """Return the relative error of each row's worst output."""
        return np.asarray(np.maximum(*self._errors()).max(axis=1, initial=0))

    def _errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the relative error and the share of wrong indices, each by row and output."""
        sizes = np.zeros((len(self._rows), max(map(len, self._rows)), 3))
        for number, row in enumerate(self._rows):
            sizes[number, : len(row)] = np.reshape(row, (-1, 3))
        differences, norms, shares_wrong = np.moveaxis(np.nan_to_num(sizes, nan=1, posinf=1), 2, 0)
        min_norms = np.maximum(MIN_ROW_NORM * np.sqrt(np.square(norms).mean(axis=0)), 1e-12)
        return differences / np.maximum(norms, min_norms), shares_wrong

    def measure(self) -> tuple[Loss, dict[str, float]]:
        """Return the `row_loss` with its interval, and the metrics."""
        relative, shares_wrong = self._errors()
        errors = self.by_row()
        # What all rows share is no evidence: a constant is within 1% of every temperature in kelvins.
        relative_to_variation = relative / [self._variations[index].share for index in range(relative.shape[1])]
        # Between vectors of one length, half the square of the relative error is what the cosine loses.
        loss = mean_loss(
            np.minimum(100, 100 * np.maximum(relative_to_variation**2 / 2, shares_wrong).max(axis=1)).tolist()
        )
        metrics = {"row_error_median": float(np.median(errors)), "row_error_worst": float(errors.max())}
        return loss, metrics | {"row_loss": loss.points}

    def _compare(self, index: int, actual: np.ndarray, expected: np.ndarray) -> tuple[float, float, float]:
        """Return one output's norm of the difference, the norm to judge that by, and its share of wrong values."""
        if actual.size != expected.size:
            return 0, 0, 1
        if expected.dtype.kind != "f":
            return 0, 0, float((actual.ravel() != expected.ravel()).mean()) if actual.size else 0
        actual, expected = zero_masked_values(actual).ravel(), zero_masked_values(expected).ravel()
        difference = float(np.linalg.norm(actual - expected))
        if index in self._steady_norms:
            return difference, self._steady_norms[index], 0
        self._variations[index].add(expected)
        return difference, float(np.linalg.norm(expected)), 0
