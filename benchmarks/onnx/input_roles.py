"""Infers the roles of an ONNX graph's inputs: which axis is the batch, and which inputs are lengths or indices."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from veribench.utils.inputs import graph_axes
from veribench.utils.inputs.graph_axes import ForwardsAxes, TensorUse, UsesBatchAxis
from veribench.utils.inputs.model_input import ModelInput

import onnx

RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
BATCH_FIRST_OPERATORS = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv", "NonMaxSuppression"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "EmbedLayerNormalization"),
    *("Attention", "MultiHeadAttention", "GroupQueryAttention"),
)
TABULAR_OPERATORS = (
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor", "Scaler", "Normalizer", "Imputer"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
)
AXIS_PRESERVING_OPERATORS = (
    *("Identity", "Cast", "Relu", "Sigmoid", "Tanh", "Clip", "Log", "Abs", "Neg", "Pad", "Resize", "Slice", "Dropout"),
    *("LayerNormalization", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
)
COMBINING_OPERATORS = ("Add", "Sub", "Mul", "Div", "Concat")


def attributes_of(node: Any) -> dict[str, Any]:
    """Return a node's integer attributes by name."""
    integer_types = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS)
    return {
        attribute.name: onnx.helper.get_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.type in integer_types
    }


def nodes_in(graph: Any) -> Iterator[Any]:
    """Yield all the nodes of a graph, including those in its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g)


class GraphIndex:
    """An index of an ONNX graph, for following each input to the operators that read it."""

    def __init__(self, graph: Any) -> None:
        self._nodes = graph.node
        self._constants = {tensor.name: tensor for tensor in graph.initializer} | {
            node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant" and node.attribute
        }
        self._uses: defaultdict[str, list[TensorUse]] = defaultdict(list)
        self._readers: defaultdict[str, list[Any]] = defaultdict(list)
        for node in nodes_in(graph):
            for operand in node.input:
                self._readers[operand].append(node)
        for node in graph.node:
            for operand, use in self._uses_in(node) if node.input and node.output else ():
                self._uses[operand].append(use)

    def with_roles(self, inputs: list[ModelInput]) -> list[ModelInput]:
        """Return the inputs, with what the graph shows of each: its batch axis, and any use as a length or index."""
        names = [given.name for given in inputs]
        lengths = {length: measured for length, measured in self._length_inputs() if measured[0] in names}
        described = []
        for given in inputs:
            name = given.name or ""
            batch = graph_axes.find_batch_axis(name, len(given.shape), self._uses) if given.shape else None
            described.append(
                given.with_changes(used_as_batch=batch, measures=lengths.get(name), table_rows=self._table_rows(name))
            )
        return described

    def training_operators(self) -> list[str]:
        """Return the types of the operators that were exported in training mode."""
        operators = (
            node.op_type
            for node in self._nodes
            if (node.op_type == "Dropout" and any(self._constant_operand(node, 2) or []))
            or (node.op_type == "BatchNormalization" and attributes_of(node).get("training_mode"))
        )
        return list(dict.fromkeys(operators))

    def _table_rows(self, name: str) -> int | None:
        """Return the rows of the smallest table that the tensor indexes.

        Return None if it indexes none, or is also used in arithmetic, which may shift its values.
        """
        rows, to_visit = [], [name]
        for tensor in to_visit:
            for node in self._readers[tensor]:
                if (
                    node.op_type == "Gather"
                    and node.input[0] in self._constants
                    and not attributes_of(node).get("axis")
                ):
                    rows += self._constants[node.input[0]].dims[:1]
                elif node.op_type in ("Reshape", "Identity", "Unsqueeze", "Squeeze", "Transpose", "Flatten"):
                    to_visit.append(node.output[0])
                elif node.op_type not in ("Shape", "Size", "Equal"):
                    return None
        return min(rows, default=None)

    def _constant_operand(self, node: Any, position: int) -> list[int] | None:
        """Return the values of a node's operand if it is a small constant, or else None."""
        tensor = self._constants.get(node.input[position]) if position < len(node.input) else None
        if tensor is None or not (tensor.raw_data or tensor.int64_data or tensor.int32_data):
            return None
        return list(onnx.numpy_helper.to_array(tensor).reshape(-1).tolist())

    def _uses_in(self, node: Any) -> Iterator[tuple[str, TensorUse]]:
        """Yield what a node shows about each operand: which axis is the batch, or how its axes pass on."""
        operator, first, result = node.op_type, node.input[0], node.output[0]
        if operator in BATCH_FIRST_OPERATORS:
            yield first, UsesBatchAxis(0)
        elif operator in RECURRENT_OPERATORS:
            axis = 0 if attributes_of(node).get("layout") else 1
            yield from ((operand, UsesBatchAxis(axis, 3)) for operand in (first, *node.input[5:7]))
            yield from ((operand, UsesBatchAxis(0, 1)) for operand in node.input[4:5])
        elif operator in TABULAR_OPERATORS:
            yield first, UsesBatchAxis(0, 2, batchless_rank=1)
        elif operator in ("Gemm", "MatMul", "MatMulNBits", "MatMulInteger") and node.input[1] in self._constants:
            yield first, UsesBatchAxis(attributes_of(node).get("transA", 0), 2, batchless_rank=1, is_weak=True)
            yield first, ForwardsAxes(result)
        elif operator in AXIS_PRESERVING_OPERATORS:
            yield first, ForwardsAxes(result)
        elif operator in COMBINING_OPERATORS:  # only the first computed operand counts, since another may be broadcast
            computed = [operand for operand in node.input if operand not in self._constants]
            yield from (
                (operand, ForwardsAxes(result)) for operand in (computed if operator == "Concat" else computed[:1])
            )
        elif operator == "Transpose":
            yield first, ForwardsAxes(result, graph_axes.permuted(attributes_of(node).get("perm")))
        elif operator == "Gather" and first in self._constants and len(self._constants[first].dims) == 2:
            yield node.input[1], ForwardsAxes(result, graph_axes.after_embedding_lookup)
        elif operator in ("Unsqueeze", "Squeeze") and (
            axes := attributes_of(node).get("axes") or self._constant_operand(node, 1)
        ):
            yield (
                first,
                ForwardsAxes(result, (graph_axes.squeezed if operator == "Squeeze" else graph_axes.unsqueezed)(axes)),
            )

    def _length_inputs(self) -> Iterator[tuple[str, tuple[str, int]]]:
        """Yield each tensor that is used as a length, with the tensor and the axis that it is the length of."""
        for node in self._nodes:
            if node.op_type in RECURRENT_OPERATORS and len(node.input) > 4:
                yield node.input[4], (node.input[0], 1 if attributes_of(node).get("layout") else 0)
            elif node.op_type == "Slice" and len(axes := self._constant_operand(node, 3) or []) == 1:
                yield node.input[2], (node.input[0], axes[0])
