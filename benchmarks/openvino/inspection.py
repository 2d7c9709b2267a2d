"""Finds what OpenVINO really executes, from the compiled model. The settings that were asked for do not show it."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from veribench.benchmarks.converted_models import work_by_type
from veribench.benchmarks.openvino.compiled import core, veribench_device_name
from veribench.core.common.precision import shares
from veribench.core.schema import Ran, Spec
from veribench.core.schema.profile import Work

TYPES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}
WEIGHT_TYPES = TYPES | {"i4": "int4", "u4": "int4", "nf4": "nf4", "u2": "int2", "f4e2m1": "fp4", "f8e4m3": "fp8"}
CONVERSION_OPERATORS = ("FakeQuantize", "Quantize", "Convert")
DATA_MOVEMENT_LAYERS = ("const", "input", "output", "parameter", "result", "reorder", "reshape")
PRODUCTS = re.compile("Convolution|MatMul|Attention|LSTM|GRU|RNN")
UNCOUNTED_OPERATORS = re.compile("^(Einsum|I?R?DFT|I?STFT|Loop|If|TensorIterator)$|Deformable")


def observe_compiled_model(compiled: Any, spec: Spec) -> Ran:
    """Return the device, the threads and the compute types that the compiled model reports."""
    used = compiled.get_property("EXECUTION_DEVICES")
    used = [used] if isinstance(used, str) else used
    devices = [_as_asked(veribench_device_name(name), spec.device) for name in used]
    ran = Ran(device=devices[0], device_shares=shares(dict.fromkeys(devices, 1)), evidence="observed")
    if devices == ["cpu"]:
        ran.threads = compiled.get_property("INFERENCE_NUM_THREADS")
    else:
        ran.device_name = core().get_property(used[0], "FULL_DEVICE_NAME")
    layers = _layers(compiled)
    ran.precision_shares, ran.weights = shares(_work_by_type(layers)), _narrower_weights(layers)
    if not ran.precision_shares:  # an NPU's compiler shows no layers
        hint = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        ran.precision = spec.precision if spec.precision_info.is_quantized else TYPES.get(hint, hint)
        ran.evidence = "configured"
    return ran


def _as_asked(device: str, asked: str) -> str:
    """Return the device's name as the user spelt it, if it is the same device: `gpu` and `gpu:0` are one."""
    return asked if device.removesuffix(":0") == asked.removesuffix(":0") else device


class _Layer(NamedTuple):
    computes_in: str
    weights: str | None  # the type of its second operand
    multiply_adds: float
    elements: int


def _layers(compiled: Any) -> list[_Layer]:
    """Return the layers of the compiled model that compute in a known type.

    It is empty if the device shows no layers.
    """
    try:
        nodes = compiled.get_runtime_model().get_ordered_ops()
    except RuntimeError:
        return []
    layers = []
    for node in nodes:
        facts = {name: value.astype(str) for name, value in node.get_rt_info().items()}
        kind = kernel_type(facts.get("primitiveType", ""), facts.get("runtimePrecision", ""))
        if kind and node.get_output_size() and facts["layerType"].lower() not in DATA_MOVEMENT_LAYERS:
            operands, result = [_sizes(port) for port in node.inputs()], _sizes(node.output(0))
            weights = WEIGHT_TYPES.get(node.get_input_element_type(1).get_type_name()) if len(operands) > 1 else None
            layers.append(_Layer(kind, weights, multiply_adds(facts["layerType"], operands, result), math.prod(result)))
    return layers


def _work_by_type(layers: list[_Layer]) -> dict[str, float]:
    return work_by_type((layer.computes_in, layer.multiply_adds, layer.elements) for layer in layers)


def _narrower_weights(layers: list[_Layer]) -> str | None:
    """Return the weights' type, if most of the work uses weights that are widened for the arithmetic."""
    work: defaultdict[str | None, float] = defaultdict(float)
    for layer in layers:
        work[None if layer.weights in (layer.computes_in, "fp32") else layer.weights] += layer.multiply_adds
    return max(work, key=work.__getitem__) if any(work.values()) else None


def kernel_type(kernel: str, stated: str) -> str | None:
    """Return the type that a layer computes in, from its kernel's name or else from the type that it states.

    A layer with fp16 weights states f16 even where its kernel, such as brgconv_avx2_f32, computes in fp32.
    """
    return TYPES.get(re.split("_+", kernel)[-1].lower()) or TYPES.get(stated.lower())


def _sizes(port: Any) -> list[int]:
    """Return a port's shape, with 1 for each dynamic size."""
    shape = port.get_partial_shape()
    return [size.get_length() if size.is_static else 1 for size in shape] if shape.rank.is_static else []


def multiply_adds(layer_type: str, operands: list[list[int]], result: list[int]) -> float:
    """Return a layer's multiply-adds from the shapes of its operands and result, or 0 for a type that has none."""
    kind = layer_type.lower()
    if len(operands) < 2 or not operands[0] or not result:
        return 0
    first, second = operands[:2]
    if "convolution" in kind and len(result) > 2:
        # Each filter's weight is used once at each position of the smaller image, whatever the groups.
        positions = first if kind == "deconvolution" else result
        return math.prod(positions) / positions[1] * math.prod(second)
    if kind == "fullyconnected":
        return math.prod(result) / result[-1] * math.prod(second)
    if kind in ("matmul", "gemm"):
        transposed = len(first) > 1 and len(result) > 1 and first[-2] != result[-2]
        return math.prod(result) * (first[-2] if transposed else first[-1])
    if kind.startswith(("rnn", "lstm", "gru")):
        weights = [sizes for sizes in operands[2:] if len(sizes) > 1 and sizes[-2] >= result[-1]]
        return math.prod(first[:-1]) * sum(map(math.prod, weights))
    if _is_attention(kind, operands, result):
        return math.prod(first[:-1]) * math.prod(second[-2:]) * 2
    return 0


def _is_attention(kind: str, operands: list[list[int]], result: list[int]) -> bool:
    """Return whether the layer is attention.

    On a CPU its type is `Subgraph`, as for fused elementwise operators, and only the shape of its keys sets it apart.
    """
    if len(operands) < 3 or not len(operands[0]) == len(operands[1]) == len(result) == 4:
        return False
    query, key = operands[:2]
    return "attention" in kind or (kind == "subgraph" and key[-2] == query[-1] != query[-2] and key[-1] > 1)


def count_work(graph: Any, compiled: Any) -> Work | None:
    """Return the FLOPs and the bytes of a call, or None if some of its work is hidden. Both models have fixed shapes.

    The FLOPs come from the graph, since the compiled model hides attention among other fused layers.
    """
    total = 0.0
    for node in graph.get_ordered_ops():
        kind = node.get_type_name()
        if UNCOUNTED_OPERATORS.search(kind):
            return None
        if PRODUCTS.search(kind):
            if any(port.get_partial_shape().is_dynamic for port in (*node.inputs()[:2], node.output(0))):
                return None
            operands, result = [_sizes(port) for port in node.inputs()], _sizes(node.output(0))
            if kind == "MatMul" and len(operands[0]) > 1:
                total += math.prod(result) * operands[0][-2 if node.get_attributes()["transpose_a"] else -1]
            else:
                total += multiply_adds("deconvolution" if "Backprop" in kind else kind, operands, result)
    if not (by_type := shares(_work_by_type(_layers(compiled)))):
        return None
    moved = [size for node in compiled.get_runtime_model().get_ordered_ops() if (size := _moved_bytes(node))]
    gflop = {name: 2 * total * share / 1e9 for name, share in by_type.items() if total}
    return Work(gflop=gflop, gb=sum(moved) / 1e9, operators=len(moved))


def _moved_bytes(node: Any) -> float:
    """Return the bytes that a layer of the compiled model reads and writes."""
    kind = node.get_rt_info()["layerType"].astype(str).lower()
    if kind in DATA_MOVEMENT_LAYERS and kind != "reorder":
        return 0
    is_constant = [
        source.get_node().get_rt_info()["layerType"].astype(str) == "Const" for source in node.input_values()
    ]
    read, written = (
        sum(math.prod(_sizes(port)) * port.get_element_type().bitwidth / 8 for port in ports)
        for ports in (node.inputs(), node.outputs())
    )
    if all(is_constant):  # It ran once, while the model was compiled.
        return 0
    return 2 * written if kind.startswith(("gather", "stridedslice")) else float(read + written)


def original_layers(compiled: Any) -> dict[str, list[str]]:
    """Return, for each layer of the compiled model, the names of the graph's nodes that it was made from."""
    try:
        nodes = compiled.get_runtime_model().get_ordered_ops()
    except RuntimeError:
        return {}
    names = {node.get_friendly_name(): node.get_rt_info()["originalLayersNames"].astype(str) for node in nodes}
    return {name: list(filter(None, originals.split(","))) for name, originals in names.items()}


def timed_layers(request: Any, calls: Iterable[object]) -> list[tuple[list[Any], float]]:
    """Warm up a model that was compiled for profiling, and return its layers and its time in each of the `calls`."""
    request.infer()
    timings = []
    for _ in calls:
        started = time.perf_counter()
        request.infer(share_outputs=True)
        call_ms = 1000 * (time.perf_counter() - started)
        timings.append(([layer for layer in request.profiling_info if layer.real_time], call_ms))
    return timings


def conversion_time_percent(layers: list[Any]) -> float:
    """Return the percentage of the layers' time that goes to quantizing and converting types."""
    converting = [layer for layer in layers if layer.node_type in CONVERSION_OPERATORS or "/fq_" in layer.node_name]
    seconds, total = (sum(layer.real_time.total_seconds() for layer in part) for part in (converting, layers))
    return 100 * seconds / total if total else 0
