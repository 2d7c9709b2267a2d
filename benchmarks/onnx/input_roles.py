"""What an ONNX graph does with its inputs: which axis it takes for the batch, and which input is a length."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from veribench.utils.inputs import graph_axes
from veribench.utils.inputs.graph_axes import Batches, Passes, Use
from veribench.utils.inputs.model_input import ModelInput

import onnx

RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
BATCH_FIRST = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv", "NonMaxSuppression"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "EmbedLayerNormalization"),
    *("Attention", "MultiHeadAttention", "GroupQueryAttention"),
)
BY_ROWS = (
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor", "Scaler", "Normalizer", "Imputer"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
)
KEEP_THE_AXES = (
    *("Identity", "Cast", "Relu", "Sigmoid", "Tanh", "Clip", "Log", "Abs", "Neg", "Pad", "Resize", "Slice", "Dropout"),
    *("LayerNormalization", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
)
OF_SEVERAL = ("Add", "Sub", "Mul", "Div", "Concat")


def attributes_of(node: Any) -> dict[str, Any]:
    plain = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS)
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute if each.type in plain}


def nodes_in(graph: Any) -> Iterator[Any]:
    """Those of its branches and loops too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g)


class Graph:
    def __init__(self, graph: Any) -> None:
        self._nodes = graph.node
        self._constants = {tensor.name: tensor for tensor in graph.initializer} | {
            node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant" and node.attribute
        }
        self._uses: defaultdict[str, list[Use]] = defaultdict(list)
        self._readers: defaultdict[str, list[Any]] = defaultdict(list)
        for node in nodes_in(graph):
            for operand in node.input:
                self._readers[operand].append(node)
        for node in graph.node:
            for operand, use in self._uses_in(node) if node.input and node.output else ():
                self._uses[operand].append(use)

    def with_roles(self, inputs: list[ModelInput]) -> list[ModelInput]:
        lengths = {length: measured for length, measured in self._lengths() if measured[0] in [e.name for e in inputs]}
        return [
            each.but(
                used_as_batch=graph_axes.used_as_batch(each.name or "", len(each.shape), self._uses)
                if each.shape
                else None,
                measures=lengths.get(each.name or ""),
                table_rows=self._table_rows(each.name or ""),
            )
            for each in inputs
        ]

    def training_operators(self) -> list[str]:
        found = (
            node.op_type
            for node in self._nodes
            if (node.op_type == "Dropout" and any(self._numbers(node, 2) or []))
            or (node.op_type == "BatchNormalization" and attributes_of(node).get("training_mode"))
        )
        return list(dict.fromkeys(found))

    def _table_rows(self, name: str) -> int | None:
        """Of the smallest table that the tensor indexes. None if it is also computed with, and so may be shifted."""
        rows, waiting = [], [name]
        for tensor in waiting:
            for node in self._readers[tensor]:
                if (
                    node.op_type == "Gather"
                    and node.input[0] in self._constants
                    and not attributes_of(node).get("axis")
                ):
                    rows += self._constants[node.input[0]].dims[:1]
                elif node.op_type in ("Reshape", "Identity", "Unsqueeze", "Squeeze", "Transpose", "Flatten"):
                    waiting.append(node.output[0])
                elif node.op_type not in ("Shape", "Size", "Equal"):
                    return None
        return min(rows, default=None)

    def _numbers(self, node: Any, position: int) -> list[int] | None:
        """Those of an operand that is a small constant."""
        tensor = self._constants.get(node.input[position]) if position < len(node.input) else None
        if tensor is None or not (tensor.raw_data or tensor.int64_data or tensor.int32_data):
            return None
        return list(onnx.numpy_helper.to_array(tensor).reshape(-1).tolist())

    def _uses_in(self, node: Any) -> Iterator[tuple[str, Use]]:
        operator, first, result = node.op_type, node.input[0], node.output[0]
        if operator in BATCH_FIRST:
            yield first, Batches(0)
        elif operator in RECURRENT:
            axis = 0 if attributes_of(node).get("layout") else 1
            yield from ((operand, Batches(axis, 3)) for operand in (first, *node.input[5:7]))
            yield from ((operand, Batches(0, 1)) for operand in node.input[4:5])
        elif operator in BY_ROWS:
            yield first, Batches(0, 2, batchless_rank=1)
        elif operator in ("Gemm", "MatMul", "MatMulNBits", "MatMulInteger") and node.input[1] in self._constants:
            yield first, Batches(attributes_of(node).get("transA", 0), 2, batchless_rank=1, is_weak=True)
            yield first, Passes(result)
        elif operator in KEEP_THE_AXES:
            yield first, Passes(result)
        elif operator in OF_SEVERAL:  # of two that are computed, the smaller may be broadcast
            computed = [operand for operand in node.input if operand not in self._constants]
            yield from ((operand, Passes(result)) for operand in (computed if operator == "Concat" else computed[:1]))
        elif operator == "Transpose":
            yield first, Passes(result, graph_axes.permuted(attributes_of(node).get("perm")))
        elif operator == "Gather" and first in self._constants and len(self._constants[first].dims) == 2:
            yield node.input[1], Passes(result, graph_axes.looked_up)
        elif operator in ("Unsqueeze", "Squeeze") and (
            axes := attributes_of(node).get("axes") or self._numbers(node, 1)
        ):
            yield first, Passes(result, (graph_axes.squeezed if operator == "Squeeze" else graph_axes.unsqueezed)(axes))

    def _lengths(self) -> Iterator[tuple[str, tuple[str, int]]]:
        for node in self._nodes:
            if node.op_type in RECURRENT and len(node.input) > 4:
                yield node.input[4], (node.input[0], 1 if attributes_of(node).get("layout") else 0)
            elif node.op_type == "Slice" and len(axes := self._numbers(node, 3) or []) == 1:
                yield node.input[2], (node.input[0], axes[0])
