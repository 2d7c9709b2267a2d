"""What an ONNX file holds, read without a runtime."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from veribench.core.errors import UsageError
from veribench.core.schema import Input
from veribench.utils.catalog.file_kinds import commonest_precision


def describe_onnx(path: Path) -> dict[str, Any]:
    try:
        from veribench.benchmarks.onnx.skeleton import load_skeleton

        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        return {"precision": "native"}  # planning then names the install command
    try:
        model = load_skeleton(path)
    except (DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is truncated, or is no ONNX model. Copy or export it again.") from error
    if not (graph := model.graph).node:
        raise UsageError(f"{path} is truncated, or is no ONNX model: it holds no graph.")
    sidecars = onnx_files(path, model)[1:]
    for file in sidecars:
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {file.name}, which is not beside it.")
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [_onnx_input(value) for value in graph.input if value.name not in constants]
    weights: Counter[str] = Counter()
    for tensor in graph.initializer:
        if "float" in (name := onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name):
            weights[name] += math.prod(tensor.dims)
    precision = _quantization({node.op_type for node in graph.node}) or commonest_precision(weights)
    return {"inputs": inputs, "precision": precision, "sidecars": list(map(str, sidecars))}


def _quantization(operators: set[str]) -> str | None:
    marks = {"native": "NBits", "int8_dynamic": "DynamicQuantize", "int8": "QLinear|uantizeLinear|Integer"}
    return next((label for label, mark in marks.items() if re.search(mark, " ".join(operators))), None)


def _onnx_input(value: Any) -> Input:
    import onnx

    tensor = value.type.tensor_type
    if not tensor.elem_type or tensor.elem_type == onnx.TensorProto.STRING:
        raise UsageError(f"input {value.name} is no tensor of numbers. Wrap the model in a --script.")
    dims = enumerate(tensor.shape.dim)
    shape = [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"axis {axis} of {value.name}" for axis, dim in dims
    ]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return Input.model_construct(name=value.name, shape=shape if tensor.HasField("shape") else None, dtype=dtype)


def onnx_files(path: Path, graph: Any = None) -> list[Path]:
    """The model, and then the sidecars that hold its weights."""
    from veribench.benchmarks.onnx.skeleton import load_skeleton, tensors_in

    tensors = tensors_in(load_skeleton(path) if graph is None else graph)
    sidecars = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path, *(path.parent / name for name in sorted(sidecars))]
