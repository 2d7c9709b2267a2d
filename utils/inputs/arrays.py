"""Makes the arrays that a user's model is given: real data, a fixed value, or seeded noise."""

import math
import zipfile
from pathlib import Path
from typing import Any

from veribench.core.common.errors import PlanningError, did_you_mean
from veribench.core.schema import Input
from veribench.utils.config import texts
from veribench.utils.inputs.model_input import ModelInput

import numpy as np

NUMPY_TYPES = {None: "float32", "bfloat16": "float32", "string": "str"}


def _load_file(input_: Input) -> np.ndarray:
    """Return the array in an input's file. An array of objects stands for a list of tensors."""
    assert input_.file
    if input_.file.endswith(".pb"):
        return read_onnx_value(input_.file, bool(input_.as_list), bool(ModelInput.from_input(input_).is_optional))
    try:
        loaded = np.load(input_.file, mmap_mode="r", allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            names = list(loaded)
            key = input_.key or (names[0] if len(names) == 1 else input_.name or "")
            if input_.as_list and not input_.key and key not in names:
                return _as_objects(list(loaded.values()))
            if key not in names:
                raise PlanningError(
                    f"{input_.file} holds {', '.join(names)}: choose one with `key`.{did_you_mean(key, names)}"
                )
            loaded = loaded[key]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise PlanningError(f"{input_.file} is not a whole .npy or .npz file of numbers or text ({error}).") from error
    if loaded.dtype.kind not in "biufUS":
        raise PlanningError(f"{input_.file} holds neither numbers nor text.")
    return np.char.decode(loaded, errors="replace") if loaded.dtype.kind == "S" else loaded


def read_onnx_value(file: str, is_a_list: bool = False, is_optional: bool = False) -> np.ndarray:
    """Return the value in a .pb file, which is ONNX's format for test data."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        data, convert = Path(file).read_bytes(), onnx.numpy_helper
        if is_optional:
            value = convert.to_optional(onnx.OptionalProto.FromString(data))
        elif is_a_list:
            value = convert.to_list(onnx.SequenceProto.FromString(data))
        else:
            value = convert.to_array(onnx.TensorProto.FromString(data))
    except (OSError, DecodeError, TypeError, ValueError, KeyError) as error:
        raise PlanningError(f"{file} is not a whole ONNX tensor ({error}).") from error
    if isinstance(value, list):
        return _as_objects(value)
    return np.asarray(value, str if value is not None and value.dtype == object else None)


def _as_objects(tensors: list[Any]) -> np.ndarray:
    return np.fromiter(tensors, object, len(tensors))


def given_values(input_: Input) -> np.ndarray:
    """Return the values that the user gave an input, from its `file` or its `value`."""
    if input_.file:
        values = _load_file(input_)
        if input_.dtype and values.dtype != object and (values.dtype.kind == "U") != (input_.dtype == "string"):
            held = "text" if values.dtype.kind == "U" else "numbers"
            raise PlanningError(f"{input_.file} holds {held}, and input {input_.name} takes {input_.dtype}.")
        return values
    try:
        if input_.dtype == "string":
            return np.asarray(input_.value, str)
        values = np.asarray(input_.value, float)
        if not np.isfinite(values).all() and isinstance(input_.value, list):
            raise ValueError("it holds a null or a value that is not finite")
    except (ValueError, TypeError, OverflowError) as error:
        raise PlanningError(
            f"the value of input {input_.name} is no number or even list of numbers ({error})."
        ) from error
    return values


def input_type_of(values: np.ndarray) -> str:
    """Return the input type for these values. Floats of any width count as float32."""
    if values.dtype == object:
        return input_type_of(values.flat[0]) if values.size and values.flat[0] is not None else "float32"
    return {"f": "float32", "U": "string"}.get(values.dtype.kind, values.dtype.name)


def make_array(input_: Input, position: int, draw: int = 0) -> np.ndarray:
    """Return the array for an input whose shape is fully known.

    `position` is its place among the model's inputs, and seeds its noise. Each `draw` gives other noise, or the next
    rows of the data.
    """
    shape = tuple(map(int, input_.shape or ()))
    dtype = np.dtype(NUMPY_TYPES.get(input_.dtype, input_.dtype))
    if input_.file:
        values = given_values(input_)
        return values if values.dtype == object else np.array(_take_rows(input_, values, shape, draw), dtype, order="C")
    if input_.value is not None:
        values = given_values(input_)
        try:
            return np.array(np.broadcast_to(values, shape), dtype, order="C")
        except ValueError as error:
            raise PlanningError(
                f"the value of {input_.name} has the shape {values.shape}, and it takes {shape}."
            ) from error
    rng = np.random.default_rng([position, draw])
    if dtype.kind == "U":
        return np.asarray(rng.choice(texts()["language"]["passage"].split(), shape))
    if not input_.range and (dtype.kind == "b" or "mask" in (input_.name or "")):
        return np.ones(shape, dtype)  # A random mask would hide part of the input, and so part of the work.
    if dtype.kind == "f":
        return np.asarray(rng.uniform(*input_.range, shape) if input_.range else rng.standard_normal(shape), dtype)
    # 0 and 1 are valid in any lookup table, but usually mean padding, for which a speech model would be silent.
    low, high = input_.range or (0, min((ModelInput.from_input(input_).table_rows or 2) - 1, np.iinfo(dtype.name).max))
    return np.asarray(rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True), dtype)


def _take_rows(input_: Input, values: np.ndarray, shape: tuple[int, ...], draw: int) -> np.ndarray:
    """Return rows of the data that fill `shape`. The rows repeat once they run out."""
    if values.shape == shape:
        return values
    axis = input_.batch_axis if isinstance(input_, ModelInput) else 0
    if axis is None and values.shape[1:] == shape and len(values):
        return np.asarray(values[draw % len(values)])
    if axis is None and shape[:1] == (1,):
        axis = 0
    if axis is None or not shape:
        raise PlanningError(f"{input_.file} has the shape {values.shape}, and input {input_.name} takes {shape}.")
    rows = np.expand_dims(values, axis) if values.ndim == len(shape) - 1 else values
    row_shape, expected = ((*sizes[:axis], *sizes[axis + 1 :]) for sizes in (rows.shape, shape))
    if row_shape != expected or not rows.shape[axis]:
        raise PlanningError(f"{input_.file} has rows of shape {row_shape}, and input {input_.name} takes {expected}.")
    return np.take(rows, (draw * shape[axis] + np.arange(shape[axis])) % rows.shape[axis], axis)
