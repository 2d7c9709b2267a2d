"""A graph that NNCF has quantized, whose quantizers can be switched off to find the layers that int8 harms."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import Infer
from veribench.benchmarks.openvino.compiled import arrays_for_ports, compile_properties, core, read_model
from veribench.benchmarks.openvino.conversions import to_int8
from veribench.benchmarks.task import Task

# These only move or select values, so NNCF may put the quantizer of a later operator ahead of them.
PASS_THROUGH = {
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Split", "VariadicSplit", "Slice", "StridedSlice"),
    *("MaxPool", "ReduceMax", "Gather", "Pad", "Tile", "Broadcast", "Convert", "DepthToSpace", "ShuffleChannels"),
}


class FakeQuantizeGraph:
    """A graph in which each quantizer is a FakeQuantize node."""

    def __init__(self, task: Task, source: Path) -> None:
        self._spec = task.spec.model_copy(update={"device": "cpu", "precision": "fp32"})
        original = read_model(source)
        self._names = {node.get_friendly_name() for node in original.get_ops()}
        self._model, _ = to_int8(original, task, keeps_float_weights=True)
        users = {node.get_friendly_name(): frozenset(self._users(node)) for node in _quantizers(self._model)}
        self.operators = {name: operators for name, operators in users.items() if operators}

    def _users(self, node: Any) -> Iterator[str]:
        """Yield the operators of the original graph for which a node's output is quantized."""
        for reader in (port.get_node() for output in node.outputs() for port in output.get_target_inputs()):
            if reader.get_type_name() in PASS_THROUGH or reader.get_friendly_name() not in self._names:
                yield from self._users(reader)
            elif reader.get_type_name() not in ("Result", "ShapeOf"):
                yield reader.get_friendly_name()

    def load(self, quantizers: Collection[str]) -> Infer:
        model, active = self._model.clone(), set(quantizers)
        for node in _quantizers(model):
            if node.get_friendly_name() not in active:
                node.output(0).replace(node.input_value(0))
        compiled = core().compile_model(model, "CPU", compile_properties(self._spec))
        return lambda rows: list(compiled(arrays_for_ports(compiled.inputs, rows)).values())


def _quantizers(model: Any) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == "FakeQuantize"]
