"""Describes a file in ONNX Runtime's own format. Only that runtime can read one, so this runs in a child process."""

import re
from typing import Any

import onnxruntime

TYPES = {"float": "float32", "double": "float64"}


def describe_ort(path: str) -> dict[str, Any]:
    """Return the fields of a ModelInfo for an .ort file."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.load_model_format", "ORT")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return {"inputs": list(map(_input, session.get_inputs())), "precision": "native"}


def _input(value: Any) -> dict[str, Any]:
    if not (tensor := re.fullmatch(r"tensor\((\w+)\)", value.type)):
        raise ValueError(f"input {value.name} is of the type {value.type}. Give the .onnx file instead")
    shape = [-1 if size is None else size for size in value.shape]
    return {"name": value.name, "shape": shape, "dtype": TYPES.get(tensor[1], tensor[1])}
