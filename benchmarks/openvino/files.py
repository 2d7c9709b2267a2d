"""Describes an OpenVINO IR from its XML, without importing OpenVINO."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from veribench.core.common.errors import UsageError
from veribench.utils.inputs.graph_axes import ForwardsAxes, TensorUse, UsesBatchAxis, find_batch_axis
from veribench.utils.inputs.model_input import ModelInput, unnamed_axis
from veribench.utils.models.file_kinds import dominant_precision

FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
TYPES = FLOATS | {"i64": "int64", "i32": "int32", "i16": "int16", "i8": "int8", "u8": "uint8", "boolean": "bool"}
PORT_FLOATS = {"FP64": "float64", "FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
BATCH_FIRST_OPERATORS = (
    "Convolution",
    "GroupConvolution",
    "MaxPool",
    "AvgPool",
    "LSTMSequence",
    "GRUSequence",
    "RNNSequence",
)
AXIS_PRESERVING_OPERATORS = ("Convert", "Add", "Subtract", "Multiply", "Divide", "FakeQuantize", "Pad", "Interpolate")
INDEX_TYPES = ("i64", "i32", "boolean")


def describe_ir(path: Path) -> dict[str, Any]:
    """Return the fields of a ModelInfo for an IR. Raise UsageError if it or its weights are damaged or missing."""
    try:
        net = ElementTree.parse(path).getroot()
        layers = net.findall("layers/layer")
        constants = [data.attrib for data in net.iterfind(".//layer[@type='Const']/data")]
        weight_bytes = max((int(constant["offset"]) + int(constant["size"]) for constant in constants), default=0)
        uses = _uses_by_layer(layers, net.findall("edges/edge"))
        inputs = [_input(layer, uses) for layer in layers if layer.get("type") == "Parameter"]
    except (ElementTree.ParseError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is truncated, or is no OpenVINO IR ({error}). Copy or convert it again.") from error
    if net.tag != "net" or not layers:
        raise UsageError(f"{path} is XML, but no OpenVINO IR: it holds no layers.")
    weights = path.with_suffix(".bin")
    if weight_bytes and not weights.is_file():
        raise UsageError(f"{path} keeps its weights in {weights.name}, which is not beside it.")
    if weight_bytes and weights.stat().st_size < weight_bytes:
        raise UsageError(
            f"{weights} is truncated, or belongs to another model: {path.name} needs {weight_bytes:,} bytes."
        )
    return {
        "inputs": inputs,
        "precision": _precision(layers, constants),
        "sidecars": [str(weights)] if weight_bytes else [],
        "parameters_m": weight_bytes / 4e6,
    }


def _uses_by_layer(layers: list[ElementTree.Element], edges: list[ElementTree.Element]) -> dict[str, list[TensorUse]]:
    """Return what the graph does with the axes of each layer's output, by the layer's id."""
    kinds = {layer.get("id"): layer.get("type") for layer in layers}
    uses: defaultdict[str, list[TensorUse]] = defaultdict(list)
    for edge in (edge for edge in edges if edge.get("to-port") == "0"):
        source, target = edge.attrib["from-layer"], edge.attrib["to-layer"]
        if kinds.get(target) in BATCH_FIRST_OPERATORS:
            uses[source].append(UsesBatchAxis(0))
        elif kinds.get(target) == "MatMul":
            uses[source].append(UsesBatchAxis(0, 2))
        elif kinds.get(target) in AXIS_PRESERVING_OPERATORS:
            uses[source].append(ForwardsAxes(target))
    return uses


def _input(layer: ElementTree.Element, uses: dict[str, list[TensorUse]]) -> ModelInput:
    """Return the description of the input that a Parameter layer stands for."""
    data, port = layer.find("data"), layer.find("output/port")
    if data is None or port is None:
        raise ValueError(f"input {layer.get('name')} has no shape")
    # A tensor may have several names, of which the layer's own is the one that people know.
    names = [name for name in port.get("names", "").split(",") if name]
    name = layer.attrib["name"] if layer.attrib["name"] in names or not names else names[0]
    if data.attrib["element_type"] not in TYPES:
        raise UsageError(f"input {name} is of the type {data.attrib['element_type']}. Wrap the model in a --script.")
    sizes = [size.strip() for size in data.attrib["shape"].split(",") if size.strip()]
    shape = [int(size) if size.isdecimal() else unnamed_axis(axis, name) for axis, size in enumerate(sizes)]
    return ModelInput.model_construct(
        used_as_batch=find_batch_axis(layer.attrib["id"], len(shape), uses),
        name=name,
        shape=None if sizes == ["..."] else shape,
        dtype=TYPES[data.attrib["element_type"]],
    )


def _precision(layers: list[ElementTree.Element], constants: list[dict[str, str]]) -> str:
    """Return the precision of the graph's arithmetic.

    Weights that are only stored as fp16, the default, leave it fp32.
    """
    if any(layer.get("type") == "FakeQuantize" for layer in layers):
        return "int8"
    float_elements = integer_elements = 0
    for constant in constants:
        if constant["element_type"] in INDEX_TYPES:
            continue
        elements = math.prod(int(size) for size in constant["shape"].split(",") if size.strip())
        if constant["element_type"] in FLOATS:
            float_elements += elements
        else:
            integer_elements += elements
    if integer_elements > float_elements:  # the weights are compressed
        return "native"
    ports = (port for layer in layers if layer.get("type") != "Const" for port in layer.iterfind("output/port"))
    return dominant_precision(Counter(filter(None, (PORT_FLOATS.get(port.get("precision", "")) for port in ports))))
