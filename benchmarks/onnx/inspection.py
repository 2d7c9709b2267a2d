"""Finds what ONNX Runtime really executes, from the profile of an untimed session.

The graph on disk does not show it: the CPU provider runs most of an fp16 graph in fp32.
"""

import bisect
import itertools
import json
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from veribench.benchmarks.converted_models import work_by_type
from veribench.benchmarks.onnx.files import is_ort_format
from veribench.benchmarks.onnx.session import CUDA, feed, open_session, provider_for, run_session
from veribench.core.common.precision import NUMBER_TYPES
from veribench.core.common.providers import CPU
from veribench.core.schema import RuntimeOptions, Spec
from veribench.core.schema.profile import Work

import numpy as np

TYPES = {"float": "fp32", "float16": "fp16", "MLFloat16": "fp16", "bfloat16": "bf16", "double": "fp64", "uint8": "int8"}
CONVERSION_OPERATORS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
PACKED_MATMUL = "MatMulNBits"
INT8_ACCURACY = 4  # this `accuracy_level` of MatMulNBits quantizes activations. The others keep the input's type
INDEX_TYPES = ("", "int64", "int32", "bool")  # operators on these compute shapes and masks, not the model's values
# Operators whose output size depends on the values of their inputs.
DATA_DEPENDENT_SHAPE_OPERATORS = ("NonZero", "NonMaxSuppression", "Compress", "Unique", "Range", "Loop")

VIEW_OPERATORS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Shape", "Size")
UNCOUNTED_OPERATORS = re.compile("Einsum|DFT|STFT|MoE|TreeEnsemble|SVM|LinearClassifier|LinearRegressor|CDist")
CONTROL_FLOW_OPERATORS = ("Loop", "If", "Scan")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BLOCKED_LAYOUT_OPERATOR = "ReorderOutput"  # It ends a part of the graph whose channels are padded to whole blocks.
NUMBER_BYTES = {name: number_type.size_bytes for name, number_type in NUMBER_TYPES.items()} | {"int64": 8, "bool": 1}

Node = dict[str, Any]  # as `_node_from_event` makes it
Tensors = list[tuple[str, list[int]]]  # each one's type and shape


def profiled_runs(
    path: str,
    spec: Spec,
    inputs: Mapping[str, np.ndarray],
    sizes: Mapping[str, int],
    runs: Iterable[object],
    trace: Path | None = None,
) -> list[tuple[list[Node], float]]:
    """Run the model once to warm it up, and once for each of `runs`. Return each of those runs' nodes and time.

    The raw profile is copied to `trace`.
    """
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(path, spec, sizes, profile=str(Path(folder) / "profile"))
        fed = feed(session, inputs, spec)
        for _ in itertools.chain([None], runs):
            run_session(session, fed)
        profile = Path(session.end_profiling())
        events = json.loads(profile.read_bytes())
        if trace:
            shutil.copy(profile, trace)
    durations_ms = {event["ts"]: event["dur"] / 1000 for event in events if event.get("name") == "model_run"}
    starts = sorted(durations_ms)
    tf32 = session.get_provider_options().get(CUDA, {}).get("use_tf32") == "1"
    by_run: list[list[Node]] = [[] for _ in starts]
    for event in events:
        if event.get("name", "").endswith("_kernel_time"):
            nodes, node = by_run[max(0, bisect.bisect_right(starts, event["ts"]) - 1)], _node_from_event(event, tf32)
            if node["operator"] in CONTROL_FLOW_OPERATORS:
                _separate_from_body(node, nodes)
            nodes.append(node)
    return [(nodes, durations_ms[start]) for nodes, start in zip(by_run, starts, strict=True)][1:]


def _separate_from_body(parent: Node, finished: list[Node]) -> None:
    """Take the time of a loop's or a branch's own nodes, which finished just before it, out of its time."""
    for node in reversed(finished):
        if node["thread"] == parent["thread"]:
            if node["start_us"] < parent["start_us"]:
                return
            node["outermost"] = parent["name"]
            parent["ms"] = max(0, parent["ms"] - node["ms"])


def executed_nodes(path: str, spec: Spec, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[Node]:
    """Return the nodes that one run executes, each with its operator, provider, type, multiply-adds, bytes and time."""
    ((nodes, _),) = profiled_runs(path, spec, inputs, sizes, range(1))
    uncounted = [node for node in nodes if node["work"] is None]
    packed = [node for node in nodes if node["operator"] == PACKED_MATMUL]
    if uncounted or packed:
        graph = _optimised_graph(path, spec, sizes)
        filters = _filter_sizes(graph)
        for node in uncounted:
            node["work"] = node["filtered_elements"] * filters.get(node["name"], [1, 1])[1]
            node["bytes"] += math.prod(filters.get(node["name"], [0])) * NUMBER_BYTES.get(node["type"], 4)
            node["is_counted"] = node["name"] in filters
        _label_packed_products(packed, graph)
    return nodes


def _node_from_event(event: dict[str, Any], tf32: bool) -> Node:
    args = event["args"]
    operator = args["op_name"]
    operands, results = (
        [item for t in args.get(f"{side}_type_shape", []) for item in t.items()] for side in ("input", "output")
    )
    kind = TYPES.get(operands[0][0], operands[0][0]) if operands else ""
    if operator.startswith("DynamicQuantize"):  # floats go in, integers multiply
        kind = "int8"
    name, filtered = event["name"].removesuffix("_kernel_time"), operands if "ConvTranspose" in operator else results
    # A cache that is updated in place is only partly filled, and its shape does not say how far.
    has_fixed_cache = operator == "GroupQueryAttention" and any(present in operands for present in results[1:])
    return {
        "name": name,
        "outermost": name,  # the node of the main graph that it runs in
        "thread": event.get("tid"),
        "start_us": event["ts"],
        "operator": operator,
        "provider": args["provider"],
        "ms": event["dur"] / 1000,
        "type": "tf32" if kind == "fp32" and tf32 and args["provider"] == CUDA else kind,
        "work": multiply_adds(operator, operands, [shape for _, shape in results]) if operands and results else 0,
        "elements": math.prod(results[0][1]) if results else 0,
        "filtered_elements": math.prod(filtered[0][1]) if filtered else 0,  # A convolution uses a filter for each.
        "bytes": _moved_bytes(operator, operands, results, NUMBER_BYTES.get(kind, 4)),
        "is_counted": not (UNCOUNTED_OPERATORS.search(operator) or has_fixed_cache),
    }


def _moved_bytes(operator: str, operands: Tensors, results: Tensors, weight_bytes: float) -> float:
    """Return the bytes that a node reads and writes. The profile leaves out weights that were packed beforehand."""
    read, written = (
        sum(math.prod(shape) * NUMBER_BYTES.get(TYPES.get(kind, kind), 4) for kind, shape in side)
        for side in (operands, results)
    )
    if operator in VIEW_OPERATORS:
        return 0
    if operator.startswith(("Gather", "Slice")):  # They read only what they return.
        return 2 * written
    if operands and results:
        packed = _packed_weights(operator, [shape for _, shape in operands], results[0][1])
        read += packed * (0.5 if operator == PACKED_MATMUL else weight_bytes)
    return read + written


def _packed_weights(operator: str, operands: list[list[int]], result: list[int]) -> int:
    """Return the number of a product's or a recurrent layer's weights, if they are not among its operands."""
    first, *others = operands
    if not (first and result):
        return 0
    if ("MatMul" in operator or "Gemm" in operator) and all(len(shape) < 2 for shape in others):
        return _shared_size(first, result) * result[-1]
    if (gates := _gates(operator)) and not any(len(shape) == 3 and shape[1] == gates * result[-1] for shape in others):
        return _recurrent_weights(gates, first, result)
    return 0


def _recurrent_weights(gates: int, steps: list[int], result: list[int]) -> int:
    """Return the number of a recurrent layer's weights. Its result holds every step's state, or only the last."""
    directions, _, width = result[-3:]
    return directions * gates * width * (steps[-1] + width)


def _gates(operator: str) -> int:
    """Return the number of gates of a recurrent operator, or 0 for any other."""
    return next((gates for name, gates in GATES.items() if operator.endswith(name)), 0)


def _shared_size(first: list[int], result: list[int]) -> int:
    """Return the size that a matrix product sums over. A fused product may take its first operand transposed."""
    if len(first) < 2 or first[-2:-1] == result[-2:-1] or first[:-1] == result:
        return first[-1]
    has_batch_in_front = all(size in (1, other) for size, other in zip(first[-3::-1], result[-3::-1], strict=False))
    if has_batch_in_front and first[-1:] == result[-2:-1]:
        return first[-2]
    return math.prod((Counter(first) - Counter(result[-len(first) : -1])).elements())


def multiply_adds(operator: str, operands: Tensors, results: list[list[int]]) -> float | None:
    """Return a node's multiply-adds, or None for a convolution whose prepacked filters are not in the profile."""
    first, result = operands[0][1], results[0]
    if "Conv" in operator:
        filters = next((shape for _, shape in operands[1:] if len(shape) > 2), None)
        return math.prod(first if "Transpose" in operator else result) * math.prod(filters[1:]) if filters else None
    if "MatMul" in operator or "Gemm" in operator:
        return math.prod(result) * _shared_size(first, result) if first else 0
    if "Attention" in operator and len(first) > 1:
        is_given_keys = [len(shape) > 2 and kind == operands[0][0] for kind, shape in operands[1:3]] == [True, True]
        with_the_past = [present[-2] for present in results[1:2] if len(present) > 3]
        keys = max([operands[1][1][-2] if is_given_keys else first[1], *with_the_past])
        projects = operator in ("Attention", "QAttention") and not is_given_keys  # its own queries, keys and values
        return math.prod(result) * (2 * keys + (3 * first[-1] if projects else 0))
    if (gates := _gates(operator)) and result:  # Each weight is used once for each step of each row.
        return first[0] * result[-2] * _recurrent_weights(gates, first, result)
    return 0


def _optimised_graph(path: str, spec: Spec, sizes: Mapping[str, int]) -> Any:
    """Return the graph as ONNX Runtime optimised it, without weights, or the file's own if that cannot be saved."""
    from veribench.benchmarks.onnx.graph_reader import load_without_weights

    import onnx

    with tempfile.TemporaryDirectory() as folder:
        optimised = Path(folder) / "optimised.onnx"
        try:
            open_session(path, spec, sizes, save_as=str(optimised))
        except Exception:  # a graph with compiled partitions, or of over 2 GB, cannot be saved
            return onnx.GraphProto() if is_ort_format(Path(path)) else load_without_weights(Path(path)).graph
        return load_without_weights(optimised).graph


def _filter_sizes(graph: Any) -> dict[str, list[int]]:
    """Return, for each convolution, its number of filters and the multiply-adds that one output element takes."""
    filters = {t.name: [t.dims[0], math.prod(t.dims[1:])] for t in graph.initializer if len(t.dims) > 2}
    return {node.name: filters[name] for node in graph.node for name in node.input if name in filters}


def _label_packed_products(nodes: list[Node], graph: Any) -> None:
    """Set the weights' type and the compute type of each MatMulNBits node, from its attributes in the graph.

    The profile has no attributes, and makes up names for nodes that have none, so those are matched in order.
    """
    from veribench.benchmarks.onnx.input_roles import attributes_of, nodes_in

    packed = [node for node in nodes_in(graph) if node.op_type == PACKED_MATMUL]
    if not packed:
        return
    named = {node.name: node for node in packed}
    in_order = itertools.cycle([node for node in packed if not node.name] or packed)
    for node in nodes:
        attributes = attributes_of(named.get(node["name"]) or next(in_order))
        node["weights"] = f"int{attributes.get('bits', 4)}"
        if attributes.get("accuracy_level") == INT8_ACCURACY and node["provider"] == CPU:
            node["type"] = "int8"


def optimised_outputs(path: str, spec: Spec, sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Return the outputs of each node of the optimised graph. A fused node often keeps no other name of the file's."""
    return {node.name: list(node.output) for node in _optimised_graph(path, spec, sizes).node}


def _is_opaque(node: Node) -> bool:
    """Return whether the node is a compiled partition, whose operator is named after its provider and a hash."""
    return node["operator"] == "EPContext" or any(map(str.isdecimal, node["operator"].split("_")))


def count_nodes(nodes: list[Node], spec: Spec, execute: Callable[[Spec], list[Node]]) -> Work | None:
    """Return the FLOPs and the bytes of the executed nodes, or None if some of them hide their work.

    Padded channels are no work of the model's. So where there are any, `execute` runs it without that optimisation.
    """
    unpadded = nodes
    if any(node["operator"] == BLOCKED_LAYOUT_OPERATOR for node in nodes):
        options = (spec.runtime or RuntimeOptions()).model_copy(update={"optimization_level": "extended"})
        unpadded = execute(spec.model_copy(update={"runtime": options}))
    if not nodes or any(_is_opaque(node) or not node["is_counted"] for node in unpadded):
        return None
    gflop: Counter[str] = Counter()
    for node in (node for node in unpadded if node["work"]):
        gflop[node["type"]] += 2 * node["work"] / 1e9
    return Work(gflop=dict(gflop), gb=sum(node["bytes"] for node in nodes) / 1e9, operators=len(nodes))


def summarize_nodes(nodes: list[Node], spec: Spec) -> dict[str, Any]:
    """Return what the executed nodes show: the work in each type, where it ran, and the time spent converting types."""
    by_type = work_by_type(
        (node["type"], node["work"], 0 if node["type"] in INDEX_TYPES else node["elements"]) for node in nodes
    )
    by_weights: Counter[str] = Counter()
    for node in nodes:
        if "weights" in node:
            by_weights[node["weights"]] += node["work"]
    weights = by_weights.most_common(1)[0][0] if by_weights.total() > sum(by_type.values()) / 2 else None
    provider, total_ms = provider_for(spec), sum(node["ms"] for node in nodes) or 1
    computing = [node for node in nodes if not node["operator"].startswith("Memcpy")]
    cpu_work = sum(node["work"] for node in nodes if node["provider"] == CPU)
    return {
        "by_type": by_type,
        "nodes": Counter(node["provider"] for node in computing),
        "opaque": any(map(_is_opaque, nodes)),
        "partitions": sum(name == provider for name, _ in itertools.groupby(node["provider"] for node in computing)),
        "cpu_operators": Counter(node["operator"] for node in computing if node["provider"] == CPU != provider),
        "share_on_the_cpu": cpu_work / (sum(node["work"] for node in nodes) or 1),
        "packs_weights": bool(by_weights),
        "weights": weights if weights != max(by_type, key=by_type.__getitem__, default=None) else None,
        "sizes_may_follow_values": any(node["operator"] in DATA_DEPENDENT_SHAPE_OPERATORS for node in nodes),
        "conversion_time_percent": 100
        * sum(n["ms"] for n in nodes if n["operator"] in CONVERSION_OPERATORS)
        / total_ms,
    }
