"""The reference for a user's ONNX file, whose outputs every cell of that file must match."""

from functools import cached_property
from typing import Any

from veribench.benchmarks.base.state import Arrays, Reference
from veribench.benchmarks.models.original import OriginalModel
from veribench.benchmarks.task import Task
from veribench.core.worker.arrays import arrays


class OnnxFile(OriginalModel):
    """Runs the file on ONNX Runtime's CPU provider, with default options."""

    def reference(self, task: Task, inputs: Arrays) -> Reference:
        from veribench.benchmarks.onnx.session import feed_dict

        return Reference(inputs, arrays(self._session.run(None, feed_dict(self._session, inputs))), {})

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        return onnxruntime.InferenceSession(self.spec.source, providers=["CPUExecutionProvider"])
