"""How far each row of any model's outputs is from the reference's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from veribench.core.analysis.quality.losses import Loss, mean_loss

import numpy as np

SMALLEST_ROW = 0.1  # of a typical one. Against less, a relative error is mostly rounding
SMALLEST_VARIATION = 1e-5  # of an output's size. Less is the rounding of a constant


def unmasked(output: np.ndarray) -> np.ndarray:
    """In float64, with 0 for each -inf, which is a deliberate mask."""
    return np.where(np.isneginf(output), 0, output).astype(np.float64)


class Variation:
    """The share of an output's size that differs from row to row. Rows come shuffled, so neighbours are enough."""

    def __init__(self) -> None:
        self._last = np.zeros(0)
        self._apart = self._whole = 0.0

    def add(self, row: np.ndarray) -> None:
        a, b = row[: self._last.size], self._last[: row.size]
        self._apart += float(np.square(a - b).sum())
        self._whole += float(np.square(a).sum() + np.square(b).sum())
        self._last = row

    @property
    def share(self) -> float:
        """1 for a constant, whose size is all that there is to judge by."""
        share = (self._apart / self._whole) ** 0.5 if self._whole else 0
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
        return any(self._rows)

    def add(self, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray], steady_norms: Mapping[int, float]) -> None:
        """Add a row. `steady_norms` has the yardstick of each output that is a nearly constant part of a larger one."""
        self._steady_norms |= steady_norms
        self._rows.append([self._compare(n, *both) for n, both in enumerate(zip(got, wanted, strict=True))])

    def by_row(self) -> np.ndarray:
        """Return the relative error of each row's worst output."""
        return np.asarray(np.maximum(*self._errors()).max(axis=1, initial=0))

    def _errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the relative error and the share of wrong indices, each by row and output."""
        sizes = np.zeros((len(self._rows), max(map(len, self._rows)), 3))
        for number, row in enumerate(self._rows):
            sizes[number, : len(row)] = np.reshape(row, (-1, 3))
        gaps, norms, shares_wrong = np.moveaxis(np.nan_to_num(sizes, nan=1, posinf=1), 2, 0)
        smallest = np.maximum(SMALLEST_ROW * np.sqrt(np.square(norms).mean(axis=0)), 1e-12)
        return gaps / np.maximum(norms, smallest), shares_wrong

    def measure(self) -> tuple[Loss, dict[str, float]]:
        """Return the `row_loss` with its interval, and the metrics."""
        relative, shares_wrong = self._errors()
        errors = self.by_row()
        # What all rows share tells nothing: a constant is within 1% of every temperature in kelvins.
        telling = relative / [self._variations[n].share for n in range(relative.shape[1])]
        # Between vectors of one length, half the square of the relative error is what the cosine loses.
        loss = mean_loss(np.minimum(100, 100 * np.maximum(telling**2 / 2, shares_wrong).max(axis=1)).tolist())
        metrics = {"row_error_median": float(np.median(errors)), "row_error_worst": float(errors.max())}
        return loss, metrics | {"row_loss": loss.points}

    def _compare(self, number: int, got: np.ndarray, wanted: np.ndarray) -> tuple[float, float, float]:
        if got.size != wanted.size:
            return 0, 0, 1
        if wanted.dtype.kind != "f":
            return 0, 0, float((got.ravel() != wanted.ravel()).mean()) if got.size else 0
        a, b = unmasked(got).ravel(), unmasked(wanted).ravel()
        if number in self._steady_norms:
            return float(np.linalg.norm(a - b)), self._steady_norms[number], 0
        self._variations[number].add(b)
        return float(np.linalg.norm(a - b)), float(np.linalg.norm(b)), 0
