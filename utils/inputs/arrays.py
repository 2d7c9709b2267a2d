"""Arrays for a user's own model: real data, a fixed value, or seeded noise."""

import math
import zipfile
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Unplannable, suggestion
from veribench.core.schema import Input
from veribench.utils.config import texts
from veribench.utils.inputs.model_input import ModelInput

import numpy as np

NUMPY_TYPES = {None: "float32", "bfloat16": "float32", "string": "str"}


def load_rows(each: Input) -> np.ndarray:
    """An array of objects is a list of tensors."""
    assert each.file
    if each.file.endswith(".pb"):
        return read_onnx_value(each.file, bool(each.as_list), bool(ModelInput.of(each).is_optional))
    try:
        loaded = np.load(each.file, mmap_mode="r", allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            names = list(loaded)
            key = each.key or (names[0] if len(names) == 1 else each.name or "")
            if each.as_list and not each.key and key not in names:
                return _as_objects(list(loaded.values()))
            if key not in names:
                raise Unplannable(
                    f"{each.file} holds {', '.join(names)}: choose one with `key`.{suggestion(key, names)}"
                )
            loaded = loaded[key]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Unplannable(f"{each.file} is not a whole .npy or .npz file of numbers or text ({error}).") from error
    if loaded.dtype.kind not in "biufUS":
        raise Unplannable(f"{each.file} holds neither numbers nor text.")
    return np.char.decode(loaded, errors="replace") if loaded.dtype.kind == "S" else loaded


def read_onnx_value(file: str, is_a_list: bool = False, is_optional: bool = False) -> np.ndarray:
    """From ONNX's own format for test data."""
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
        raise Unplannable(f"{file} is not a whole ONNX tensor ({error}).") from error
    if isinstance(value, list):
        return _as_objects(value)
    return np.asarray(value, str if value is not None and value.dtype == object else None)


def _as_objects(tensors: list[Any]) -> np.ndarray:
    return np.fromiter(tensors, object, len(tensors))


def given_values(each: Input) -> np.ndarray:
    """Those of its file, or its `value`."""
    if each.file:
        values = load_rows(each)
        if each.dtype and values.dtype != object and (values.dtype.kind == "U") != (each.dtype == "string"):
            held = "text" if values.dtype.kind == "U" else "numbers"
            raise Unplannable(f"{each.file} holds {held}, and input {each.name} takes {each.dtype}.")
        return values
    try:
        if each.dtype == "string":
            return np.asarray(each.value, str)
        if not np.isfinite(values := np.asarray(each.value, float)).all() and isinstance(each.value, list):
            raise ValueError("it holds an empty place")
    except (ValueError, TypeError, OverflowError) as error:
        raise Unplannable(f"the value of input {each.name} is no number or even list of numbers ({error}).") from error
    return values


def type_of(values: np.ndarray, each: Input) -> str:
    if values.dtype == object:
        return type_of(values.flat[0], each) if values.size and values.flat[0] is not None else "float32"
    return {"f": "float32", "U": "string"}.get(values.dtype.kind, values.dtype.name)


def make_array(each: Input, position: int, draw: int = 0) -> np.ndarray:
    """Each `draw` gives other noise, or the next rows of the data."""
    shape = tuple(map(int, each.shape or ()))
    dtype = np.dtype(NUMPY_TYPES.get(each.dtype, each.dtype))
    if each.file:
        values = given_values(each)
        return values if values.dtype == object else np.array(_rows(each, values, shape, draw), dtype, order="C")
    if each.value is not None:
        values = given_values(each)
        try:
            return np.array(np.broadcast_to(values, shape), dtype, order="C")
        except ValueError as error:
            raise Unplannable(
                f"the value of {each.name} has the shape {values.shape}, and it takes {shape}."
            ) from error
    rng = np.random.default_rng([position, draw])
    if dtype.kind == "U":
        return np.asarray(rng.choice(texts()["language"]["passage"].split(), shape))
    if not each.range and (dtype.kind == "b" or "mask" in (each.name or "")):
        return np.ones(shape, dtype)  # a mask of noise would hide part of the input, and so of the work
    if dtype.kind == "f":
        return np.asarray(rng.uniform(*each.range, shape) if each.range else rng.standard_normal(shape), dtype)
    # 0 and 1 are safe in any table, but are mostly padding, for which a voice would be silent.
    low, high = each.range or (0, min((ModelInput.of(each).table_rows or 2) - 1, np.iinfo(dtype.name).max))
    return np.asarray(rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True), dtype)


def _rows(each: Input, values: np.ndarray, shape: tuple[int, ...], draw: int) -> np.ndarray:
    if values.shape == shape:
        return values
    axis = each.batch_axis if isinstance(each, ModelInput) else 0
    if axis is None and values.shape[1:] == shape and len(values):
        return np.asarray(values[draw % len(values)])
    if axis is None and shape[:1] == (1,):
        axis = 0
    if axis is None or not shape:
        raise Unplannable(f"{each.file} has the shape {values.shape}, and input {each.name} takes {shape}.")
    rows = np.expand_dims(values, axis) if values.ndim == len(shape) - 1 else values
    found, wanted = ((*sizes[:axis], *sizes[axis + 1 :]) for sizes in (rows.shape, shape))
    if found != wanted or not rows.shape[axis]:
        raise Unplannable(f"{each.file} has rows of shape {found}, and input {each.name} takes {wanted}.")
    return np.take(rows, (draw * shape[axis] + np.arange(shape[axis])) % rows.shape[axis], axis)
