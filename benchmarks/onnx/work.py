"""What ONNX Runtime really executes, from the profile of an untimed session.

The graph on disk does not tell: the CPU provider runs most of an fp16 graph in fp32.
"""

import json
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veribench.benchmarks.onnx.session import CUDA, bind, open_session
from veribench.core.schema import Spec

import numpy as np

TYPES = {
    "float": "fp32",
    "float16": "fp16",
    "MLFloat16": "fp16",
    "bfloat16": "bf16",
    "double": "fp64",
    "uint8": "int8",
}


def profile_work(path: str, spec: Spec, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> dict[str, Any]:
    """Multiply-adds by type, nodes by provider, and whether a compiled partition hides its inside."""
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(path, spec, sizes, profile=str(Path(folder) / "profile"))
        session.run_with_iobinding(bind(session, inputs, spec))
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = [event["args"] for event in events if event.get("name", "").endswith("_kernel_time")]
    by_type: defaultdict[str, float] = defaultdict(float)
    opaque = False
    for node in nodes:
        operands, results = _tensors(node["input_type_shape"]), _tensors(node["output_type_shape"])
        opaque |= _is_compiled(node)
        if operands and results and (work := multiply_adds(node["op_name"], operands, results[0][1])):
            kind = TYPES.get(operands[0][0], operands[0][0])
            by_type["tf32" if kind == "fp32" and _uses_tf32(session, node) else kind] += work
    return {"by_type": by_type, "nodes": Counter(node["provider"] for node in nodes), "opaque": opaque}


def _tensors(listed: list[dict[str, list[int]]]) -> list[tuple[str, list[int]]]:
    return [item for tensor in listed for item in tensor.items()]


def _is_compiled(node: dict[str, Any]) -> bool:
    """A compiled partition's operator is named after its provider and a hash."""
    return any(part.isdecimal() for part in node["op_name"].split("_")) or node["op_name"] == "EPContext"


def _uses_tf32(session: Any, node: dict[str, Any]) -> bool:
    return bool(node["provider"] == CUDA and session.get_provider_options()[CUDA].get("use_tf32") == "1")


def multiply_adds(operator: str, operands: list[tuple[str, list[int]]], result: list[int]) -> float:
    first = operands[0][1]
    if "Conv" in operator:
        filters = next((shape for _, shape in operands[1:] if len(shape) > 2), None)
        spots = math.prod(first if "Transpose" in operator else result)
        return spots * (math.prod(filters[1:]) if filters else first[1])
    if "MatMul" in operator or "Gemm" in operator:
        return math.prod(result) * first[-1]
    if "Attention" in operator:
        return 2 * math.prod(result) * first[-2]
    return 0
