"""Splits an output whose parts have different scales, such as a detector's boxes in pixels and scores from 0 to 1.

An error that ruins the small part is invisible in the whole, so each part is judged by itself. The parts are found from
the reference's values alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from veribench.core.analysis.quality.row_errors import unmasked
from veribench.core.schema.scores import Split

import numpy as np

ROWS_TO_FIND_PARTS = 32
LONGEST_AXIS = 16_384
MOST_PARTS = 4
# A slice starts a new part if it is this much smaller than the next larger slice, or than the largest of that part.
STEP_DOWN, SPAN = 8, 32
ALIKE = 4  # the factor within which two slices vary alike
# A part is nearly constant if it moves by less than this share of its own size, or than this share of 1.
STEADY_SHARE_OF_ITSELF, STEADY_SHARE_OF_ONE = 0.001, 0.001
STEADY_SHARE_OF_ONE_ON_NOISE = 0.01  # where a detector's scores, for one, never rise far


class _Ranges:
    """The lowest and the highest value of each slice along one axis of one output."""

    def __init__(self) -> None:
        self.low = self.high = np.zeros(0)
        self.values = 0  # in each slice
        self.keeps_its_size = True

    def add(self, output: np.ndarray, axis: int) -> None:
        others = tuple(n for n in range(-output.ndim, 0) if n != axis)
        low, high = output.min(axis=others), output.max(axis=others)
        if not self.values:
            self.low, self.high = low, high
        elif low.shape == self.low.shape:
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        else:
            self.keeps_its_size = False
        self.values += output.size // low.size

    def scales(self) -> np.ndarray:
        """Return each slice's scale. Scores from 0 to 1 share theirs, since a rare class is no part of its own."""
        peaks = np.maximum(-self.low, self.high)
        is_a_score = (self.low >= 0) & (self.high <= 1)
        scales = np.where(is_a_score, peaks[is_a_score].max(initial=0), peaks)
        # A slice that varies as much as the largest one is near zero only by chance, as one of ten logits may be.
        spreads, largest = self.high - self.low, scales.argmax()
        varies_alike = (spreads * ALIKE > spreads[largest]) & (spreads < spreads[largest] * ALIKE)
        scales = np.where(varies_alike, scales[largest], scales)
        return np.where(scales > 0, scales, scales[scales > 0].min(initial=max(1, scales.max())))


def find_splits(rows: Iterable[Sequence[np.ndarray]], fewest_values: int = 1) -> list[Split]:
    """Return a split for each output that has parts. A row holds the outputs for one sample.

    A slice with under `fewest_values` values may be small by chance, so its axis is not split.
    """
    ranges = defaultdict[tuple[int, int], _Ranges](_Ranges)
    for row in rows:
        for number, output in enumerate(row):
            if output.dtype.kind == "f" and output.size:
                finite = np.nan_to_num(output, posinf=0, neginf=0)
                for axis in (axis for axis in range(-output.ndim, 0) if 1 < output.shape[axis] <= LONGEST_AXIS):
                    ranges[number, axis].add(finite, axis)
    usable = {
        place: each.scales() for place, each in ranges.items() if each.keeps_its_size and each.values >= fewest_values
    }
    splits: dict[int, Split] = {}
    for (number, axis), scales in sorted(usable.items(), key=lambda item: item[1].min() / item[1].max()):
        if number not in splits and max(parts := _parts_by_scale(scales)):
            splits[number] = Split(output=number, axis=axis, parts=parts)
    return [splits[number] for number in sorted(splits)]


def _parts_by_scale(scales: np.ndarray) -> list[int]:
    parts, part = [0] * len(scales), 0
    largest = previous = scales.max()
    for index in np.argsort(-scales):
        scale = scales[index]
        if part + 1 < MOST_PARTS and (scale * STEP_DOWN <= previous or scale * SPAN <= largest):
            part, largest = part + 1, scale
        parts[index], previous = part, scale
    return parts


def parts_of(outputs: Sequence[np.ndarray], splits: Sequence[Split]) -> list[np.ndarray]:
    """Return the parts of all the split outputs, in order. An output that has another shape gives empty parts."""
    found = []
    for split in splits:
        output = outputs[split.output] if split.output < len(outputs) else np.zeros(0)
        fits = output.ndim >= -split.axis and output.shape[split.axis] == len(split.parts)
        numbers = np.array(split.parts)
        for part in range(split.count):
            found.append(output.compress(numbers == part, split.axis) if fits else np.zeros(0))
    return found


class Movement:
    """Follows the reference's parts from row to row, to tell which of them are nearly constant."""

    def __init__(self, splits: Sequence[Split], share_of_one: float = STEADY_SHARE_OF_ONE) -> None:
        self._splits, self._share_of_one = splits, share_of_one
        count = sum(split.count for split in splits)
        self._last = [np.zeros(0)] * count
        self._peaks, self._moves, self._sizes = np.zeros((3, count))

    def add(self, parts: Sequence[np.ndarray]) -> None:
        for number, part in enumerate(parts):
            values, last = np.nan_to_num(unmasked(part).ravel(), posinf=0), self._last[number]
            moved = np.abs(values[: last.size] - last[: values.size]).max(initial=0)
            self._moves[number] = max(self._moves[number], moved)
            self._peaks[number] = max(self._peaks[number], np.abs(values).max(initial=0))
            self._sizes[number] = max(self._sizes[number], values.size)
            self._last[number] = values

    def steady_norms(self) -> list[float | None]:
        """Return, for each nearly constant part, the norm that its error is judged against. The others have None.

        Such a part's variation is noise, so it is no yardstick. Where no part moves, the variation is all there is.
        """
        found: list[float | None] = []
        for split in self._splits:
            own = slice(len(found), len(found) + split.count)
            peaks, one = self._peaks[own], min(1, self._peaks[own].max())
            is_steady = self._moves[own] < np.maximum(STEADY_SHARE_OF_ITSELF * peaks, self._share_of_one * one)
            norms = np.maximum(peaks, one) * np.sqrt(self._sizes[own])
            found += [
                float(norm) if steady and not is_steady.all() else None
                for norm, steady in zip(norms, is_steady, strict=True)
            ]
        return found


def large_enough_parts(
    got: list[np.ndarray], wanted: list[np.ndarray], fewest_values: int = 16
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the parts of one batch's outputs on both sides. Parts that are nearly zero are left out."""
    splits = find_splits([wanted], fewest_values)
    ones = [min(1, np.abs(unmasked(wanted[split.output])).max()) for split in splits for _ in range(split.count)]
    pairs = zip(parts_of(got, splits), parts_of(wanted, splits), ones, strict=True)
    kept = [(a, b) for a, b, one in pairs if np.abs(unmasked(b)).max() >= STEADY_SHARE_OF_ONE * one]
    return [a for a, _ in kept], [b for _, b in kept]
