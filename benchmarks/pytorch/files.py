"""Tells PyTorch's files apart without importing torch, and without running any of them."""

import json
import math
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

from veribench.benchmarks.pytorch.input_roles import uses_in
from veribench.core.errors import UsageError
from veribench.utils.catalog import hub
from veribench.utils.catalog.file_kinds import LIVE_SUFFIX, commonest_precision
from veribench.utils.catalog.graph_axes import used_as_batch
from veribench.utils.catalog.model_input import ModelInput, unnamed
from veribench.utils.declaration import FileKind

STORAGES = {b"Float": "fp32", b"Half": "fp16", b"BFloat16": "bf16", b"Double": "native"}
# torch.export's numbers for types.
EXPORTED_TYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1))
EXPORTED_TYPES |= {12: "bool", 13: "bfloat16"}
OLD_FORMAT = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # the number that torch.save began with before 1.6


def _archive(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated: the end of its archive is missing. Copy or download it again.")
    with zipfile.ZipFile(path) as archive:
        return _torch_archive(path, archive)


def _safetensors(path: Path) -> dict[str, Any]:
    if not hub.is_as_long_as_it_says(path):
        raise UsageError(f"{path} is truncated. Copy or download it again.")
    return {"loader": "state_dict", "holds": "a safetensors state_dict: weights without an architecture"}


def _plain_pickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(256)
    if OLD_FORMAT in start:
        return {"loader": "state_dict", "holds": "in PyTorch's format from before 1.6, so it is taken for weights"}
    raise UsageError(f"{path} is a plain pickle, not a file of PyTorch's. Save the model again with torch.save.")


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
    if path.suffix == LIVE_SUFFIX:
        return {"loader": "live", "precision": _precision(pickle)}
    if b"ultralytics.nn." in pickle:
        return {"use_case": "detection", "loader": "ultralytics"}
    if re.match(rb"\x80.(\x95.{8})?(\}|.{1,2}collections)", pickle, re.DOTALL):
        is_checkpoint = re.search(rb"optimizer|epoch|state_dict|global_step", pickle)
        what = "a training checkpoint" if is_checkpoint else "a state_dict: weights without an architecture"
        return {"loader": "state_dict", "holds": what}
    if "constants.pkl" not in names:
        return {"loader": "pickle", "precision": _precision(pickle)}
    # Freezing moves the weights among the constants.
    weights = (
        pickle
        if re.search(rb"(Float|Half|BFloat16|Double|QInt8)Storage", pickle)
        else archive.read(names["constants.pkl"])
    )
    return {"loader": "torchscript", "precision": _precision(weights)}


def _precision(pickle: bytes) -> str:
    kinds = {label for storage, label in STORAGES.items() if storage + b"Storage" in pickle} or {"fp32"}
    return "int8" if b"QInt8Storage" in pickle else kinds.pop() if len(kinds) == 1 else "native"


def _exported(module: dict[str, Any]) -> dict[str, Any]:
    tensors, inputs = module["graph"]["tensor_values"], []
    weights: Counter[str] = Counter()
    uses = uses_in(module["graph"]["nodes"])
    for spec in module["signature"]["input_specs"]:
        if name := spec.get("user_input", {}).get("arg", {}).get("as_tensor", {}).get("name"):
            sizes = tensors[name]["sizes"]
            shape = [size.get("as_int", unnamed(axis, name)) for axis, size in enumerate(sizes)]
            dtype, batch = EXPORTED_TYPES.get(tensors[name]["dtype"]), used_as_batch(name, len(shape), uses)
            inputs.append(ModelInput.model_construct(name=name, shape=shape, dtype=dtype, used_as_batch=batch))
        elif name := spec.get("parameter", {}).get("arg", {}).get("name"):
            weights[EXPORTED_TYPES.get(tensors[name]["dtype"], "")] += math.prod(
                s.get("as_int", 1) for s in tensors[name]["sizes"]
            )
    return {"loader": "exported", "inputs": inputs, "precision": commonest_precision(weights)}


FILE_KINDS = (
    FileKind("pickle", (".safetensors",), rb'.{6}\0\0\{"', _safetensors),
    FileKind("pickle", (".pt", ".pth", ".pt2", ".ckpt"), b"PK", _archive),
    FileKind("pickle", (), b"\x80", _plain_pickle),
)
