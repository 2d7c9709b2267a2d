"""Finds the arrays in a nested input or output, whichever library made them."""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np


def leaves(value: Any) -> Iterator[Any]:
    """Yield the tensors, arrays and numbers in nested lists, tuples, mappings and dataclasses, in order.

    Anything else is skipped.
    """
    if isinstance(value, Number) or (hasattr(value, "dtype") and hasattr(type(value), "shape")):
        yield value
    elif isinstance(value, Mapping):
        yield from leaves(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves([getattr(value, field.name) for field in dataclasses.fields(value)])


def to_numpy(leaf: Any) -> np.ndarray:
    """Return a tensor, array or number as a NumPy array. Float tensors narrower than 32 bits become float32."""
    if hasattr(leaf, "detach"):
        tensor = leaf.detach().cpu()
        is_narrow_float = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
        leaf = (tensor.float() if is_narrow_float else tensor).numpy()
    array = np.asarray(leaf)
    return array.astype(str) if array.dtype == object and all(isinstance(item, str) for item in array.flat) else array


def is_text(array: np.ndarray) -> bool:
    """Return whether the array holds strings."""
    return array.dtype.kind in "US"


def arrays(value: Any) -> list[np.ndarray]:
    """Return every tensor, array and number in a nested value as a NumPy array."""
    return [to_numpy(leaf) for leaf in leaves(value)]


def shapes(value: Any) -> list[list[int]]:
    """Return the shape of every tensor and array in a nested value, except PyTorch's nested tensors."""
    return [
        list(leaf.shape)
        for leaf in leaves(value)
        if not isinstance(leaf, Number) and not getattr(leaf, "is_nested", False)
    ]
