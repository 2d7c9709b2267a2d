"""Describes and loads ONNX files, without ONNX Runtime."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, get_args

from veribench.core.common.errors import UsageError
from veribench.core.schema import TypeName
from veribench.utils.datasets.class_lists import parse_class_literal
from veribench.utils.inputs.model_input import ModelInput, unnamed_axis
from veribench.utils.models.file_kinds import dominant_precision

SAMPLE_DATA_FOLDER = "test_data_set_0"  # beside a model, in the layout of ONNX's tests and model zoo
MAX_FILE_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph
ORT_SIGNATURE = b".{4}ORTM"


def describe_onnx(path: Path) -> dict[str, Any]:
    """Return the fields of a ModelInfo for an ONNX file. Raise UsageError if it is damaged or incomplete."""
    try:
        from veribench.benchmarks.onnx.graph_reader import load_without_weights
        from veribench.benchmarks.onnx.input_roles import GraphIndex

        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        return {"precision": "native"}  # planning then names the install command
    try:
        model = load_without_weights(path)
    except (DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is truncated, or is no ONNX model. Copy or export it again.") from error
    if not (graph := model.graph).node:
        raise UsageError(f"{path} is truncated, or is no ONNX model: it holds no graph.")
    sidecars = onnx_files(path, model)[1:]
    for file in sidecars:
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {file.name}, which is not beside it.")
    constants, roles = {tensor.name for tensor in graph.initializer}, GraphIndex(graph)
    inputs = roles.with_roles([_onnx_input(value) for value in graph.input if value.name not in constants])
    weights: Counter[str] = Counter()
    for tensor in graph.initializer:
        if "float" in (name := onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name):
            weights[name] += math.prod(tensor.dims)
    precision = _quantized_precision({node.op_type for node in graph.node}) or dominant_precision(weights)
    names = next(
        (entry.value for entry in model.metadata_props if entry.key == "names"), ""
    )  # as Ultralytics writes them
    facts = {"precision": precision, "sidecars": list(map(str, sidecars)), "classes": parse_class_literal(names)}
    return facts | {"inputs": inputs, "training_operators": roles.training_operators()} | _sample_data(path, inputs)


def _sample_data(path: Path, inputs: list[ModelInput]) -> dict[str, Any]:
    """Return the fields that point to the sample inputs and outputs beside the model, if it has any."""
    folder = path.parent / SAMPLE_DATA_FOLDER
    files = [folder / f"input_{position}.pb" for position in range(len(inputs))]
    # If the folder holds several models, nothing says which of them the data is for.
    if set(folder.glob("input_*.pb")) != set(files) or not files or len(list(path.parent.glob("*.onnx"))) > 1:
        return {}
    return {
        "inputs": [given.with_changes(file=str(file)) for given, file in zip(inputs, files, strict=True)],
        "sample_outputs": [str(file) for file in sorted(folder.glob("output_*.pb"), key=lambda f: (len(f.name), f))],
    }


def _quantized_precision(operators: set[str]) -> str | None:
    """Return the precision of a graph with these operator types, or None if it is not quantized."""
    marks = {"native": "NBits", "int8_dynamic": "DynamicQuantize", "int8": "QLinear|uantizeLinear|Integer"}
    return next((label for label, mark in marks.items() if re.search(mark, " ".join(operators))), None)


def _onnx_input(value: Any) -> ModelInput:
    """Return the description of one of the graph's inputs. Raise UsageError if we cannot make a value of its type."""
    import onnx

    kind = value.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if as_list := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if not kind.HasField("tensor_type") or not kind.tensor_type.elem_type:
        type_name = (kind.WhichOneof("value") or "unknown_type").removesuffix("_type").replace("_", " ")
        raise _unsupported_input(value.name, f"sequence of {type_name}s" if as_list else type_name)
    tensor = kind.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace("object", "string")
    if dtype not in get_args(TypeName) or dtype == "bfloat16":
        raise _unsupported_input(value.name, dtype)
    dims = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim]
    shape = [dim or unnamed_axis(axis, value.name) for axis, dim in enumerate(["", *dims] if as_list else dims)]
    return ModelInput.model_construct(
        name=value.name,
        shape=shape if tensor.HasField("shape") else None,
        dtype=dtype,
        as_list=as_list or None,
        is_optional=is_optional or None,
    )


def _unsupported_input(name: str, kind: str) -> UsageError:
    return UsageError(f"input {name} is of the type {kind}, which Veribench cannot make. Wrap the model in a --script.")


def is_ort_format(path: Path) -> bool:
    """Return whether the file is in ONNX Runtime's own format, whatever its name."""
    with path.open("rb") as file:
        return re.match(ORT_SIGNATURE, file.read(8), re.DOTALL) is not None


def onnx_files(path: Path, graph: Any = None) -> list[Path]:
    """Return the model's path, followed by the files that hold its weights. Pass `graph` if it is already loaded."""
    from veribench.benchmarks.onnx.graph_reader import load_without_weights, tensors_in

    if graph is None and is_ort_format(path):
        return [path]
    tensors = tensors_in(load_without_weights(path) if graph is None else graph)
    sidecars = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path, *(path.parent / name for name in sorted(sidecars))]


def load_with_weights(path: Path) -> Any:
    """Load the model with all its weights.

    The onnx package alone refuses weights behind a symbolic link, which is how the hub's cache holds them.
    """
    from veribench.benchmarks.onnx.graph_reader import tensors_in

    import onnx

    model, real_folder = onnx.load(path, format="protobuf", load_external_data=False), path.resolve().parent
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors_in(model)):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        folder, real = path.parent, (path.parent / location.value).resolve()
        if real.parent == real_folder:  # and nowhere else, or a model could have any file read into it
            folder, location.value = real_folder, real.name
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return model
