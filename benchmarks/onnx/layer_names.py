"""Finds the user's own layers behind the nodes that a runtime executes, which it has renamed and fused."""

import ast
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.onnx.files import is_ort_format
from veribench.benchmarks.onnx.graph_reader import load_without_weights
from veribench.core.schema.profile import TOP_LEVEL

# A fused node is named for the one of these in it.
PRODUCTS = re.compile("Conv|MatMul|Gemm|Attention|LSTM|GRU|RNN|Einsum")
# OpenVINO replaces these operators with nodes whose names show only their type.
REPLACED_OPERATORS = {
    **{kind: rf"{kind}(Sequence|Cell)_\d+" for kind in ("LSTM", "GRU", "RNN")},
    "(Layer|Instance|Group)Normalization": r"MVN_\d+",
}
RUNTIME_ENDING = re.compile(r"(_token_\d+|_[A-Za-z][A-Za-z0-9]*|/[^/]*)$")
MAX_FUSED_NODES = 6
WRAPPED_ATTRIBUTES = ("model", "network")  # where our wrappers hold the user's module


class LayerNames:
    """The layer of each node of an ONNX file. Without a file, layers are read from the runtime's own names."""

    def __init__(self, path: Path | None) -> None:
        graph = load_without_weights(path).graph if path and not is_ort_format(path) else None
        weights = {tensor.name for tensor in graph.initializer} if graph else set()
        self._nodes = [node for node in graph.node if node.op_type != "Constant"] if graph else []
        self._producers = {name: index for index, node in enumerate(self._nodes) for name in node.output}
        # ONNX Runtime calls a node without a name by its operator and its place in the file.
        names = {node.name or f"{node.op_type}_{index}": index for index, node in enumerate(self._nodes)}
        self._by_name = self._producers | names
        self._is_wrapped = any("['veribench." in _metadata(node).get("class_hierarchy", "") for node in self._nodes)
        self._is_from_torch = any("name_scopes" in _metadata(node) for node in self._nodes)
        self._layers: list[str] = []
        self._folded: dict[int, str] = {}  # the batch norm within a node
        for node in self._nodes:
            self._layers.append(self._layer_of(node, weights))

    def __contains__(self, name: str) -> bool:
        """Return whether a runtime's name for a node leads to a node of the file."""
        return self._find(name) is not None

    def group(self, executed: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Return the layers that each executed node computes, with the main one first.

        `executed` holds the nodes in order, each with the names that may lead to the file's nodes or their outputs. One
        that the runtime added, such as a change of layout, counts towards the layer before it.
        """
        members = {name: self._find_all(clues) for name, clues in executed.items()}
        self._add_replaced_nodes(members)
        self._add_fused_nodes(members)
        layers, latest = {}, TOP_LEVEL
        for name, indices in members.items():
            indices.sort(key=lambda index: (not self._is_product(index), index))
            names = [layer for index in indices for layer in (self._layers[index], self._folded.get(index)) if layer]
            if not self._nodes:
                names = [layer_in_name(clue) for clue in executed[name]]
            latest, *fused = dict.fromkeys(names or [latest])
            layers[name] = [latest, *(layer for layer in fused if layer != TOP_LEVEL)]
        return layers

    def _layer_of(self, node: Any, weights: set[str]) -> str:
        """Return the module that torch's exporter noted for the node, or else what its names suggest."""
        if not self._is_from_torch:
            return layer_in_name(node.name or node.output[0])
        scopes = ast.literal_eval(_metadata(node).get("name_scopes", "[]"))[:-1]
        scopes = [scope for scope in scopes if not scope.startswith("_empty_nn_module_stack")]
        owners = [name.removesuffix(".weight") for name in node.input if name in weights and name.endswith(".weight")]
        # The exporter folds a batch norm into the layer before it, and then keeps only the batch norm's note.
        is_folded = PRODUCTS.search(node.op_type) and "batch_norm" in _metadata(node).get("class_hierarchy", "")
        if scopes and owners and is_folded:
            self._folded[len(self._layers)] = self._as_the_user_names_it(scopes[-1])
        if scopes or owners:
            return self._as_the_user_names_it(owners[0] if owners and (is_folded or not scopes) else scopes[-1])
        earlier = [
            self._producers[name] for name in node.input if self._producers.get(name, 1 << 60) < len(self._layers)
        ]
        return self._layers[max(earlier)] if earlier else TOP_LEVEL

    def _as_the_user_names_it(self, name: str) -> str:
        first, _, rest = name.partition(".")
        if self._is_wrapped:
            return rest if rest and first in WRAPPED_ATTRIBUTES else TOP_LEVEL
        return name or TOP_LEVEL

    def _find_all(self, clues: Sequence[str]) -> list[int]:
        return sorted({index for clue in clues if (index := self._find(clue)) is not None})

    def _find(self, name: str) -> int | None:
        """Return the file's node of that name or output, after removing endings such as `_nchwc` or `_quant`."""
        while name not in self._by_name:
            name, removed = RUNTIME_ENDING.subn("", name)
            if not removed:
                return None
        return self._by_name[name]

    def _is_product(self, index: int) -> bool:
        return bool(PRODUCTS.search(self._nodes[index].op_type))

    def _path_to_a_product(self, index: int, taken: Container[int]) -> list[int]:
        """Return the nodes back from this one to the nearest product that is not taken, or none if there is no such."""
        paths = [[index]]
        for path in paths:
            for source in map(self._producers.get, self._nodes[path[-1]].input):
                if source is None or source in taken or len(path) > MAX_FUSED_NODES:
                    continue
                if self._is_product(source):
                    return [*path[1:], source]
                paths.append([*path, source])
        return []

    def _add_replaced_nodes(self, members: dict[str, list[int]]) -> None:
        """Match the nodes that OpenVINO renamed with the file's, in order. Each direction of an RNN is one node."""
        for operator, replacement in REPLACED_OPERATORS.items():
            executed = [name for name in members if re.fullmatch(replacement, name)]
            indices = [
                index
                for index, node in enumerate(self._nodes)
                if re.fullmatch(operator, node.op_type)
                for _ in range(2 if any(attribute.s == b"bidirectional" for attribute in node.attribute) else 1)
            ]
            if len(executed) == len(indices):
                for name, index in zip(executed, indices, strict=True):
                    members[name] = [index, *(other for other in members[name] if other != index)]

    def _add_fused_nodes(self, members: dict[str, list[int]]) -> None:
        """Give each node of the file that no executed node names to the one that must have absorbed it.

        A fused node is named either for its last part, so that we walk back to its product, or for its first.
        """
        owners = {index: name for name, indices in reversed(members.items()) for index in indices}
        for name, indices in members.items():
            if indices and not any(map(self._is_product, indices)):
                absorbed = self._path_to_a_product(indices[0], owners)
                owners |= dict.fromkeys(absorbed, name)
                indices += absorbed
        for index, node in enumerate(self._nodes):
            owned = [self._producers[name] for name in node.input if self._producers.get(name, -1) in owners]
            if index not in owners and owned:
                owners[index] = owners[max(owned)]
                members[owners[index]].append(index)


def _metadata(node: Any) -> dict[str, str]:
    return {entry.key.removeprefix("pkg.torch.onnx."): entry.value for entry in node.metadata_props}


def layer_in_name(name: str) -> str:
    """Return the module in a node's name, if a converter from PyTorch put one there, and otherwise the name itself.

    torch's older exporter writes `/layer1/layer1.0/conv1/Conv`, and OpenVINO's `__module.layer1.0.conv1/aten::conv`.
    """
    if name.startswith("__module."):
        return name.removeprefix("__module.").partition("/")[0]
    if not name.startswith("/"):
        return name
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        # A child of a Sequential repeats the name of its parent.
        path = [*path[:-1], scope] if path and scope.startswith(f"{path[-1]}.") else [*path, scope]
    return ".".join(path) or TOP_LEVEL
