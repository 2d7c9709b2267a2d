"""What an exported program does with the axes of its tensors, read from the archive's JSON."""

from collections import defaultdict
from typing import Any

from veribench.utils.catalog import graph_axes
from veribench.utils.catalog.graph_axes import Axes, Batches, Passes, Use

KEEP_THE_AXES = ("to", "_to_copy", "add", "sub", "mul", "div", "relu", "dropout", "layer_norm", "pad", "contiguous")
WINDOWED = {"conv1d": 1, "conv2d": 2, "conv3d": 3, "max_pool2d": 2, "avg_pool2d": 2, "adaptive_avg_pool2d": 2}


def uses_in(nodes: list[dict[str, Any]]) -> dict[str, list[Use]]:
    uses: defaultdict[str, list[Use]] = defaultdict(list)
    for node in nodes:
        operator = [*node["target"].split("."), "", "", ""][3]  # torch.ops.aten.conv2d.default
        arguments = {each["name"]: next(iter(each["arg"].values())) for each in node["inputs"]}
        operand = arguments.get("indices" if operator == "embedding" else next(iter(arguments), ""))
        result = next((each["as_tensor"]["name"] for each in node["outputs"] if "as_tensor" in each), "")
        if isinstance(operand, dict) and "name" in operand:
            uses[operand["name"]] += _uses(operator, arguments, result)
    return uses


def _uses(operator: str, arguments: dict[str, Any], result: str) -> list[Use]:
    def transposed(axes: Axes) -> Axes:
        swapped, first, second = list(axes), arguments["dim0"], arguments["dim1"]
        swapped[first], swapped[second] = axes[second], axes[first]
        return swapped

    if operator in WINDOWED:
        return [Batches(0, batchless_rank=WINDOWED[operator] + 1)]
    if operator in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return [Batches(0 if arguments.get("batch_first") else 1, 3, batchless_rank=2)]
    match operator:
        case "batch_norm":
            return [Batches(0)]
        case "linear":
            return [Batches(0, 2, batchless_rank=1, is_weak=True), Passes(result)]
        case "embedding":
            return [Passes(result, graph_axes.looked_up)]
        case "unsqueeze":
            return [Passes(result, graph_axes.unsqueezed([arguments["dim"]]))]
        case "permute":
            return [Passes(result, graph_axes.permuted(arguments["dims"]))]
        case "transpose":
            return [Passes(result, transposed)]
    return [Passes(result)] if operator in KEEP_THE_AXES else []
