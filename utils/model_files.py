"""What a model file is, from its content and without executing any of it. Its name proves nothing."""

import json
import math
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

from veribench.core.errors import UsageError
from veribench.core.schema import Input
from veribench.utils.config import ModelInfo
from veribench.utils.workflows import read_workflow

STORAGES = {b"Float": "fp32", b"Half": "fp16", b"BFloat16": "bf16", b"Double": "native"}
LABELS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# torch.export's numbers for types.
EXPORTED_TYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1))
EXPORTED_TYPES |= {12: "bool", 13: "bfloat16"}
SUPPLY_THE_ARCHITECTURE = (
    "Write a function that builds the model and loads this file, and give --model my_module:my_function; "
    "or save the whole model with torch.save(model) or torch.export.save()."
)


def describe_file(path: Path) -> ModelInfo:
    try:
        facts: dict[str, Any] = {"use_case": "forward", "parameters_m": path.stat().st_size / 4e6} | _facts(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    return ModelInfo(label=path.name, source=str(path), path=str(path), **facts)


def _facts(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise UsageError(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if start.startswith(b"GGUF"):  # a parameter takes about a byte
        return {"use_case": "text_generation", "loader": "gguf", "parameters_m": path.stat().st_size / 1e6}
    if start.startswith(b"PK"):
        if not zipfile.is_zipfile(path):
            raise UsageError(f"{path} is truncated: the end of its archive is missing. Copy or download it again.")
        with zipfile.ZipFile(path) as archive:
            return _torch_archive(path, archive)
    if path.suffix.lower() == ".json":
        read_workflow(path)
        return {"use_case": "image_generation", "loader": "comfyui"}
    if start[8:10] == b'{"':
        raise UsageError(
            f"{path} is a safetensors state_dict: weights without an architecture. {SUPPLY_THE_ARCHITECTURE}"
        )
    if start.startswith(b"\x80"):
        raise UsageError(
            f"{path} is a plain pickle, or in PyTorch's format from before 1.6. Save it again with torch.save."
        )
    if start.startswith(b"\x08") or path.suffix.lower() == ".onnx":
        return _onnx(path)
    raise UsageError(f"{path} is not a kind of model file that Veribench reads. Wrap it in a --script.")


def _torch_archive(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    names = {name.partition("/")[2] or name: name for name in archive.namelist()}
    if any("aotinductor/" in name for name in names):
        return {"loader": "aoti", "precision": "native"}
    if graph := next(
        (names[n] for n in names if re.fullmatch(r"models/.*\.json|serialized_exported_program.json", n)), None
    ):
        return _exported(json.loads(archive.read(graph))["graph_module"])
    if "data.pkl" not in names:
        raise UsageError(f"{path} is a zip archive, but holds no PyTorch model.")
    pickle = archive.read(names["data.pkl"])
    if b"ultralytics.nn." in pickle:
        return {"use_case": "detection", "loader": "ultralytics"}
    if re.match(rb"\x80.(\x95.{8})?(\}|.{1,2}collections)", pickle, re.DOTALL):
        is_checkpoint = re.search(rb"optimizer|epoch|state_dict|global_step", pickle)
        what = "a training checkpoint" if is_checkpoint else "a state_dict: weights without an architecture"
        raise UsageError(f"{path} is {what}, not a model. {SUPPLY_THE_ARCHITECTURE}")
    kinds = {label for storage, label in STORAGES.items() if storage + b"Storage" in pickle} or {"fp32"}
    precision = "int8" if b"QInt8Storage" in pickle else kinds.pop() if len(kinds) == 1 else "native"
    return {"loader": "torchscript" if "constants.pkl" in names else "pickle", "precision": precision}


def _exported(module: dict[str, Any]) -> dict[str, Any]:
    tensors, inputs = module["graph"]["tensor_values"], []
    weights: Counter[str] = Counter()
    for spec in module["signature"]["input_specs"]:
        if name := spec.get("user_input", {}).get("arg", {}).get("as_tensor", {}).get("name"):
            sizes = tensors[name]["sizes"]
            shape = [size.get("as_int", f"axis {axis} of {name}") for axis, size in enumerate(sizes)]
            inputs.append(
                Input.model_construct(name=name, shape=shape, dtype=EXPORTED_TYPES.get(tensors[name]["dtype"]))
            )
        elif name := spec.get("parameter", {}).get("arg", {}).get("name"):
            weights[EXPORTED_TYPES.get(tensors[name]["dtype"], "")] += math.prod(
                s.get("as_int", 1) for s in tensors[name]["sizes"]
            )
    return {"loader": "exported", "inputs": inputs, "precision": _commonest(weights)}


def _commonest(elements: Counter[str]) -> str:
    return LABELS.get(elements.most_common(1)[0][0], "native") if elements else "fp32"


def _onnx(path: Path) -> dict[str, Any]:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        return {"loader": "onnx", "precision": "native"}  # planning then names the install command
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError as error:
        raise UsageError(f"{path} is truncated, or is no ONNX model. Copy or export it again.") from error
    if not graph.node:
        raise UsageError(f"{path} is truncated, or is no ONNX model: it holds no graph.")
    for file in onnx_files(path, graph)[1:]:
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {file.name}, which is not beside it.")
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [_onnx_input(value) for value in graph.input if value.name not in constants]
    weights: Counter[str] = Counter()
    for tensor in graph.initializer:
        if "float" in (name := onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name):
            weights[name] += math.prod(tensor.dims)
    operators = " ".join({node.op_type for node in graph.node})
    quantized = (
        "int8_dynamic"
        if "DynamicQuantize" in operators
        else "int8"
        if re.search("QLinear|uantizeLinear|Integer", operators)
        else None
    )
    precision = "native" if "NBits" in operators else quantized or _commonest(weights)
    return {"loader": "onnx", "inputs": inputs, "precision": precision}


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
    if graph is None:
        import onnx

        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    sidecars = {
        entry.value for tensor in graph.initializer for entry in tensor.external_data if entry.key == "location"
    }
    return [path, *(path.parent / name for name in sorted(sidecars))]
