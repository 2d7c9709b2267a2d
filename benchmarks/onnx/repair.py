"""A statically quantized ONNX graph whose quantizers can be switched off, to find the layers that int8 harms."""

import contextlib
import copy
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from veribench.benchmarks.base.state import Infer
from veribench.benchmarks.onnx.conversions import to_int8
from veribench.benchmarks.onnx.session import feed_dict, open_session
from veribench.benchmarks.task import Task
from veribench.core.schema import RuntimeOptions, Spec

import onnx


@contextlib.contextmanager
def quantized_graph(task: Task, source: Path) -> Iterator["QdqGraph"]:
    """Yield the fp32 file `source`, quantized by the cell's recipe in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        to_int8(source, file := Path(folder, "model.onnx"), task, keeps_float_weights=True)
        yield QdqGraph(file, task.spec)


class QdqGraph:
    """A graph in which each quantizer is a QuantizeLinear node and the DequantizeLinear nodes that read it."""

    def __init__(self, file: Path, spec: Spec) -> None:
        self._file = file
        # Optimizing would fuse some quantizers into int8 kernels, or move them.
        self._spec = Spec(threads=spec.threads, runtime=RuntimeOptions(optimization_level="disable"))
        self._model = onnx.load(file, load_external_data=False)
        nodes, readers = self._model.graph.node, defaultdict(list)
        for node in nodes:
            for name in node.input:
                readers[name].append(node)
        producers = {name: node for node in nodes for name in node.output}
        self.operators: dict[str, frozenset[str]] = {}
        self._dequantizers: dict[str, tuple[str, str]] = {}  # by a DequantizeLinear: its quantizer and float tensor
        for node in (node for node in nodes if node.op_type == "QuantizeLinear"):
            dequantizers = [each for each in readers[node.output[0]] if each.op_type == "DequantizeLinear"]
            self._dequantizers |= {each.name: (node.name, node.input[0]) for each in dequantizers}
            # The quantizer rounds a tensor for the operator that writes it, and for those that read it.
            users = [reader for each in dequantizers for reader in readers[each.output[0]]]
            if (producer := producers.get(node.input[0])) and producer.op_type != "Constant":
                users.append(producer)
            self.operators[node.name] = frozenset(user.name for user in users)

    def load(self, quantizers: Collection[str]) -> Infer:
        model, active = copy.deepcopy(self._model), set(quantizers)
        for node in model.graph.node:
            quantizer, tensor = self._dequantizers.get(node.name, (None, None))
            if quantizer and quantizer not in active:
                node.CopyFrom(onnx.helper.make_node("Identity", [tensor], node.output, node.name))
        unused = [node for node in model.graph.node if node.op_type == "QuantizeLinear" and node.name not in active]
        for node in unused:
            model.graph.node.remove(node)
        onnx.save(model, file := self._file.with_name("switched.onnx"))
        session = open_session(str(file), self._spec)
        return lambda rows: list(session.run(None, feed_dict(session, rows)))
