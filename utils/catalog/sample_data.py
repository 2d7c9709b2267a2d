"""Arrays for a user's own model: real data, a fixed value, or seeded noise."""

import math
import zipfile

from veribench.core.errors import UsageError, suggestion
from veribench.core.schema import Input

import numpy as np


def load_rows(each: Input) -> np.ndarray:
    assert each.file
    try:
        loaded = np.load(each.file, mmap_mode="r", allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            names = list(loaded)
            key = each.key or (names[0] if len(names) == 1 else each.name or "")
            if key not in names:
                raise UsageError(
                    f"{each.file} holds {', '.join(names)}: choose one with `key`.{suggestion(key, names)}"
                )
            loaded = loaded[key]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{each.file} is not a whole .npy or .npz file of numbers ({error}).") from error
    if not loaded.size or loaded.dtype.kind not in "biuf":
        raise UsageError(f"{each.file} holds no numbers.")
    return loaded


def make_array(each: Input, position: int, draw: int = 0) -> np.ndarray:
    """Each `draw` gives other noise, or the next rows of the data."""
    shape = tuple(map(int, each.shape or ()))
    dtype = np.dtype({None: "float32", "bfloat16": "float32"}.get(each.dtype, each.dtype))
    if each.file:
        rows = load_rows(each)
        rows = rows[None] if rows.ndim == len(shape) - 1 else rows
        if rows.shape[1:] != shape[1:] or not shape:
            raise UsageError(
                f"{each.file} has rows of shape {rows.shape[1:]}, and input {each.name} takes {shape[1:]}."
            )
        return np.ascontiguousarray(rows[(draw * shape[0] + np.arange(shape[0])) % len(rows)], dtype)
    rng = np.random.default_rng([position, draw])
    value = each.value
    if value is None and not each.range and (dtype.kind == "b" or "mask" in (each.name or "")):
        value = 1  # a mask of noise would hide part of the input, and so of the work
    if value is not None:
        return np.full(shape, value, dtype)
    if dtype.kind == "f":
        return np.asarray(rng.uniform(*each.range, shape) if each.range else rng.standard_normal(shape), dtype)
    low, high = each.range or (0, 1)  # safe as an index into any table of two rows or more
    return np.asarray(rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True), dtype)
