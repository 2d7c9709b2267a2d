"""Splits an output whose parts have different scales, such as a detector's boxes in pixels and scores from 0 to 1.

An error that ruins the small part is invisible in the whole, so each part is judged by itself. The parts are found from
the reference's values alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from veribench.core.analysis.quality.row_errors import zero_masked_values
from veribench.core.schema.scores import OutputSplit

import numpy as np

ROWS_TO_FIND_PARTS = 32
MAX_AXIS_LENGTH = 16_384
MAX_PARTS = 4
# A slice starts a new part if it is this much smaller than the next larger slice, or than the largest of that part.
NEW_PART_STEP, MAX_PART_SPAN = 8, 32
SIMILAR_SPREAD = 4  # the factor within which two slices vary alike
# A part is nearly constant if it changes by less than either tolerance. The absolute one is scaled down for an output
# whose values are all below 1.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.001, 0.001
STEADY_SHARE_OF_ONE_ON_NOISE = 0.01  # on random inputs, a detector's scores never rise far


class _Ranges:
    """The lowest and the highest value of each slice along one axis of one output."""

    def __init__(self) -> None:
        self.low = self.high = np.zeros(0)
        self.values = 0  # in each slice
        self.has_fixed_size = True

    def add(self, output: np.ndarray, axis: int) -> None:
        """Widen the ranges to include one more sample's output."""
        others = tuple(n for n in range(-output.ndim, 0) if n != axis)
        low, high = output.min(axis=others), output.max(axis=others)
        if not self.values:
            self.low, self.high = low, high
        elif low.shape == self.low.shape:
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        else:
            self.has_fixed_size = False
        self.values += output.size // low.size

    def scales(self) -> np.ndarray:
        """Return each slice's scale. Scores from 0 to 1 share theirs, since a rare class is no part of its own."""
        peaks = np.maximum(-self.low, self.high)
        is_a_score = (self.low >= 0) & (self.high <= 1)
        scales = np.where(is_a_score, peaks[is_a_score].max(initial=0), peaks)
        # A slice that varies as much as the largest one is near zero only by chance, as one of ten logits may be.
        spreads, largest = self.high - self.low, scales.argmax()
        varies_alike = (spreads * SIMILAR_SPREAD > spreads[largest]) & (spreads < spreads[largest] * SIMILAR_SPREAD)
        scales = np.where(varies_alike, scales[largest], scales)
        return np.where(scales > 0, scales, scales[scales > 0].min(initial=max(1, scales.max())))


def find_splits(rows: Iterable[Sequence[np.ndarray]], min_values: int = 1) -> list[OutputSplit]:
    """Return a split for each output that has parts. A row holds the outputs for one sample.

    A slice with under `min_values` values may be small by chance, so its axis is not split.
    """
    ranges = defaultdict[tuple[int, int], _Ranges](_Ranges)
    for row in rows:
        for number, output in enumerate(row):
            if output.dtype.kind == "f" and output.size:
                finite = np.nan_to_num(output, posinf=0, neginf=0)
                for axis in (axis for axis in range(-output.ndim, 0) if 1 < output.shape[axis] <= MAX_AXIS_LENGTH):
                    ranges[number, axis].add(finite, axis)
    usable = {
        place: axis_ranges.scales()
        for place, axis_ranges in ranges.items()
        if axis_ranges.has_fixed_size and axis_ranges.values >= min_values
    }
    splits: dict[int, OutputSplit] = {}
    for (number, axis), scales in sorted(usable.items(), key=lambda item: item[1].min() / item[1].max()):
        if number not in splits and max(parts := _parts_by_scale(scales)):
            splits[number] = OutputSplit(output=number, axis=axis, parts=parts)
    return [splits[number] for number in sorted(splits)]


def _parts_by_scale(scales: np.ndarray) -> list[int]:
    """Return the number of the part that each slice belongs to, from 0 for the largest scale."""
    parts, part = [0] * len(scales), 0
    largest = previous = scales.max()
    for index in np.argsort(-scales):
        scale = scales[index]
        if part + 1 < MAX_PARTS and (scale * NEW_PART_STEP <= previous or scale * MAX_PART_SPAN <= largest):
            part, largest = part + 1, scale
        parts[index], previous = part, scale
    return parts


def split_into_parts(outputs: Sequence[np.ndarray], splits: Sequence[OutputSplit]) -> list[np.ndarray]:
    """Return the parts of all the split outputs, in order. An output that has another shape gives empty parts."""
    parts = []
    for split in splits:
        output = outputs[split.output] if split.output < len(outputs) else np.zeros(0)
        fits = output.ndim >= -split.axis and output.shape[split.axis] == len(split.parts)
        numbers = np.array(split.parts)
        for part in range(split.count):
            parts.append(output.compress(numbers == part, split.axis) if fits else np.zeros(0))
    return parts


class PartVariation:
    """Tracks how each part of the reference's outputs changes from row to row, to find the nearly constant ones."""

    def __init__(self, splits: Sequence[OutputSplit], absolute_tolerance: float = ABSOLUTE_TOLERANCE) -> None:
        self._splits, self._absolute_tolerance = splits, absolute_tolerance
        count = sum(split.count for split in splits)
        self._last = [np.zeros(0)] * count
        self._peaks, self._largest_changes, self._sizes = np.zeros((3, count))

    def add(self, parts: Sequence[np.ndarray]) -> None:
        """Add the parts of the next row."""
        for number, part in enumerate(parts):
            values, last = np.nan_to_num(zero_masked_values(part).ravel(), posinf=0), self._last[number]
            change = np.abs(values[: last.size] - last[: values.size]).max(initial=0)
            self._largest_changes[number] = max(self._largest_changes[number], change)
            self._peaks[number] = max(self._peaks[number], np.abs(values).max(initial=0))
            self._sizes[number] = max(self._sizes[number], values.size)
            self._last[number] = values

    def steady_norms(self) -> list[float | None]:
        """Return, for each nearly constant part, the norm that its error is judged against. The others have None.

        Such a part's variation is noise, so it cannot serve as the scale. If no part of an output changes, all have
        None.
        """
        by_part: list[float | None] = []
        for split in self._splits:
            positions = slice(len(by_part), len(by_part) + split.count)
            peaks, unit = self._peaks[positions], min(1, self._peaks[positions].max())
            tolerances = np.maximum(RELATIVE_TOLERANCE * peaks, self._absolute_tolerance * unit)
            is_steady = self._largest_changes[positions] < tolerances
            norms = np.maximum(peaks, unit) * np.sqrt(self._sizes[positions])
            by_part += [
                float(norm) if steady and not is_steady.all() else None
                for norm, steady in zip(norms, is_steady, strict=True)
            ]
        return by_part


def large_enough_parts(
    actual: list[np.ndarray], expected: list[np.ndarray], min_values: int = 16
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the parts of one batch's outputs on both sides. Parts that are nearly zero are left out."""
    splits = find_splits([expected], min_values)
    units = [
        min(1, np.abs(zero_masked_values(expected[split.output])).max()) for split in splits for _ in range(split.count)
    ]
    pairs = zip(split_into_parts(actual, splits), split_into_parts(expected, splits), units, strict=True)
    kept = [
        (actual_part, expected_part)
        for actual_part, expected_part, unit in pairs
        if np.abs(zero_masked_values(expected_part)).max() >= ABSOLUTE_TOLERANCE * unit
    ]
    return [actual_part for actual_part, _ in kept], [expected_part for _, expected_part in kept]
