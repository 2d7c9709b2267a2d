"""Recognises and describes PyTorch's model files, without importing torch or running any code that they hold."""

import json
import math
import re
import zipfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.utils.declaration import FileKind
from veribench.utils.inputs import graph_axes
from veribench.utils.inputs.graph_axes import Axes, ForwardsAxes, TensorUse, UsesBatchAxis, find_batch_axis
from veribench.utils.inputs.model_input import ModelInput, unnamed_axis
from veribench.utils.models import hub_files
from veribench.utils.models.file_kinds import LIVE_SUFFIX, dominant_precision

STORAGE_PRECISIONS = {b"Float": "fp32", b"Half": "fp16", b"BFloat16": "bf16", b"Double": "native"}
# torch.export's numbers for types.
EXPORTED_TYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1))
EXPORTED_TYPES |= {12: "bool", 13: "bfloat16"}
LEGACY_MAGIC_NUMBER = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # torch.save began with this before 1.6
# Operators whose output has the same axes as their first operand.
AXIS_PRESERVING_OPERATORS = (
    "to",
    "_to_copy",
    "add",
    "sub",
    "mul",
    "div",
    "relu",
    "dropout",
    "layer_norm",
    "pad",
    "contiguous",
)
# Operators that take batch, channels and then this many spatial axes.
SPATIAL_RANKS = {"conv1d": 1, "conv2d": 2, "conv3d": 3, "max_pool2d": 2, "avg_pool2d": 2, "adaptive_avg_pool2d": 2}


def _describe_archive(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated: the end of its archive is missing. Copy or download it again.")
    with zipfile.ZipFile(path) as archive:
        return _describe_torch_archive(path, archive)


def _describe_safetensors(path: Path) -> dict[str, Any]:
    if not hub_files.is_complete_safetensors(path):
        raise UsageError(f"{path} is truncated. Copy or download it again.")
    return {"loader": "state_dict", "holds": "a safetensors state_dict: weights without an architecture"}


def _describe_plain_pickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(256)
    if LEGACY_MAGIC_NUMBER in start:
        return {"loader": "state_dict", "holds": "in PyTorch's format from before 1.6, so it is taken for weights"}
    raise UsageError(f"{path} is a plain pickle, not a file of PyTorch's. Save the model again with torch.save.")


def _describe_torch_archive(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the fields of a ModelInfo for a zip archive, judging by its file names and the bytes of its pickle."""
    names = {name.partition("/")[2] or name: name for name in archive.namelist()}
    if any("aotinductor/" in name for name in names):
        return {"loader": "aoti", "precision": "native"}
    for name in names:
        if re.fullmatch(r"models/.*\.json|serialized_exported_program.json", name):
            return _describe_exported_program(json.loads(archive.read(names[name]))["graph_module"])
    if "data.pkl" not in names:
        raise UsageError(f"{path} is a zip archive, but holds no PyTorch model.")
    pickle = archive.read(names["data.pkl"])
    if path.suffix == LIVE_SUFFIX:
        return {"loader": "live", "precision": _precision_in_pickle(pickle)}
    if b"ultralytics.nn." in pickle:
        return {"use_case": "detection", "loader": "ultralytics"}
    if re.match(rb"\x80.(\x95.{8})?(\}|.{1,2}collections)", pickle, re.DOTALL):
        is_checkpoint = re.search(rb"optimizer|epoch|state_dict|global_step", pickle)
        what = "a training checkpoint" if is_checkpoint else "a state_dict: weights without an architecture"
        return {"loader": "state_dict", "holds": what}
    if "constants.pkl" not in names:
        return {"loader": "pickle", "precision": _precision_in_pickle(pickle)}
    weights = pickle
    if not re.search(rb"(Float|Half|BFloat16|Double|QInt8)Storage", pickle):
        weights = archive.read(names["constants.pkl"])  # freezing moves the weights among the constants
    return {"loader": "torchscript", "precision": _precision_in_pickle(weights)}


def _precision_in_pickle(pickle: bytes) -> str:
    """Return the precision of the tensors that a pickle names, or `native` if they have several floating types."""
    kinds = {label for storage, label in STORAGE_PRECISIONS.items() if storage + b"Storage" in pickle} or {"fp32"}
    if b"QInt8Storage" in pickle:
        return "int8"
    return kinds.pop() if len(kinds) == 1 else "native"


def _describe_exported_program(module: dict[str, Any]) -> dict[str, Any]:
    """Return the inputs and the precision of a `torch.export` program, from the JSON of its graph."""
    tensors, inputs = module["graph"]["tensor_values"], []
    weights: Counter[str] = Counter()
    uses = _uses_by_tensor(module["graph"]["nodes"])
    for spec in module["signature"]["input_specs"]:
        if name := spec.get("user_input", {}).get("arg", {}).get("as_tensor", {}).get("name"):
            sizes = tensors[name]["sizes"]
            shape = [size.get("as_int", unnamed_axis(axis, name)) for axis, size in enumerate(sizes)]
            dtype, batch = EXPORTED_TYPES.get(tensors[name]["dtype"]), find_batch_axis(name, len(shape), uses)
            inputs.append(ModelInput.model_construct(name=name, shape=shape, dtype=dtype, used_as_batch=batch))
        elif name := spec.get("parameter", {}).get("arg", {}).get("name"):
            weights[EXPORTED_TYPES.get(tensors[name]["dtype"], "")] += math.prod(
                s.get("as_int", 1) for s in tensors[name]["sizes"]
            )
    return {"loader": "exported", "inputs": inputs, "precision": dominant_precision(weights)}


def _uses_by_tensor(nodes: list[dict[str, Any]]) -> dict[str, list[TensorUse]]:
    """Return what an exported program's nodes do with the axes of each tensor, from which the batch axis follows."""
    uses: defaultdict[str, list[TensorUse]] = defaultdict(list)
    for node in nodes:
        operator = [*node["target"].split("."), "", "", ""][3]  # torch.ops.aten.conv2d.default
        arguments = {item["name"]: next(iter(item["arg"].values())) for item in node["inputs"]}
        operand = arguments.get("indices" if operator == "embedding" else next(iter(arguments), ""))
        result = next((item["as_tensor"]["name"] for item in node["outputs"] if "as_tensor" in item), "")
        if isinstance(operand, dict) and "name" in operand:
            uses[operand["name"]] += _uses_of_operand(operator, arguments, result)
    return uses


def _uses_of_operand(operator: str, arguments: dict[str, Any], result: str) -> list[TensorUse]:
    """Return what one operator shows about its main operand: which axis is the batch, or how its axes pass on."""

    def transposed(axes: Axes) -> Axes:
        swapped, first, second = list(axes), arguments["dim0"], arguments["dim1"]
        swapped[first], swapped[second] = axes[second], axes[first]
        return swapped

    if operator in SPATIAL_RANKS:
        return [UsesBatchAxis(0, batchless_rank=SPATIAL_RANKS[operator] + 1)]
    if operator in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return [UsesBatchAxis(0 if arguments.get("batch_first") else 1, 3, batchless_rank=2)]
    match operator:
        case "batch_norm":
            return [UsesBatchAxis(0)]
        case "linear":
            return [UsesBatchAxis(0, 2, batchless_rank=1, is_weak=True), ForwardsAxes(result)]
        case "embedding":
            return [ForwardsAxes(result, graph_axes.after_embedding_lookup)]
        case "unsqueeze":
            return [ForwardsAxes(result, graph_axes.unsqueezed([arguments["dim"]]))]
        case "permute":
            return [ForwardsAxes(result, graph_axes.permuted(arguments["dims"]))]
        case "transpose":
            return [ForwardsAxes(result, transposed)]
    return [ForwardsAxes(result)] if operator in AXIS_PRESERVING_OPERATORS else []


FILE_KINDS = (
    FileKind("pickle", (".safetensors",), rb'.{6}\0\0\{"', _describe_safetensors),
    FileKind("pickle", (".pt", ".pth", ".pt2", ".ckpt"), b"PK", _describe_archive),
    FileKind("pickle", (), b"\x80", _describe_plain_pickle),
)
