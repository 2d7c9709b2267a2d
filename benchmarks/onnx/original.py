"""A user's ONNX file, as plain ONNX Runtime runs it on the CPU."""

from functools import cached_property
from typing import Any

from veribench.benchmarks.base.state import Arrays, Reference
from veribench.benchmarks.models.original import Original
from veribench.benchmarks.task.task import Task
from veribench.core.worker.arrays import arrays


class OnnxFile(Original):
    def reference(self, task: Task, inputs: Arrays) -> Reference:
        from veribench.benchmarks.onnx.session import plain_feed

        return Reference(inputs, arrays(self._session.run(None, plain_feed(self._session, inputs))), {})

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        return onnxruntime.InferenceSession(self.spec.source, providers=["CPUExecutionProvider"])
