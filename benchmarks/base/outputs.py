"""Splits a batch's outputs into samples, compares them, and shrinks them to a size that can be stored."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

MAX_VALUES = 16_384


def split_by_sample(outputs: Sequence[np.ndarray], batch_size: int, batch_axis: int = 0) -> list[list[np.ndarray]]:
    """Split a batch's outputs into a list of outputs for each sample.

    An output that has no axis of the batch's size goes whole with every sample.
    """

    def split(output: np.ndarray) -> list[np.ndarray]:
        axes = [axis for axis, size in enumerate(output.shape) if size == batch_size]
        if not axes or (batch_size == 1 and batch_axis not in axes):
            return [output] * batch_size
        return list(map(np.asarray, np.moveaxis(output, batch_axis if batch_axis in axes else axes[0], 0)))

    return [list(row) for row in zip(*map(split, outputs), strict=True)] or [[]] * batch_size


def compress_output(output: np.ndarray) -> np.ndarray:
    """Return the output as a vector of at most `MAX_VALUES` values.

    A larger float output becomes a count sketch: sums with seeded signs, which keep lengths and distances to about 1%.
    A larger output of another type is subsampled.
    """
    values = output.ravel()
    is_pixels = values.dtype.kind in "iu" and values.itemsize < 4  # These need only be close, as floats do.
    if values.dtype.kind == "f" or is_pixels:
        values = values.astype(np.float32 if values.itemsize < 8 else np.float64)
    if values.size <= MAX_VALUES:
        return values.copy()
    rows = math.ceil(values.size / MAX_VALUES)
    if values.dtype.kind != "f":
        return values[::rows].copy()
    signed = np.where(np.isneginf(values), 0, values) * _signs(values.size)
    return np.asarray(np.pad(signed, (0, rows * MAX_VALUES - values.size)).reshape(rows, -1).sum(axis=0))


@lru_cache(maxsize=8)
def _signs(count: int) -> np.ndarray:
    return 2 * np.random.default_rng(0).integers(0, 2, count, np.int8) - 1


def has_nan_or_inf(output: np.ndarray) -> bool:
    """Return whether the output holds NaN or +inf. It may hold -inf, which is taken for a deliberate mask."""
    return output.dtype.kind == "f" and not (output < np.inf).all()


def are_identical(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Return whether two lists of arrays hold exactly the same values. NaN counts as equal to NaN."""
    return len(first) == len(second) and all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f") for a, b in zip(first, second, strict=True)
    )


def row_hashes(arrays: Sequence[np.ndarray], batch_size: int, batch_axis: int) -> list[bytes]:
    """Return a hash of each sample in a batch, by which repeated rows can be recognised."""
    rows = split_by_sample(arrays, batch_size, batch_axis)
    return [hashlib.sha256(b"".join(array.tobytes() for array in row)).digest() for row in rows]
