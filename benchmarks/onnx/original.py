"""A user's ONNX file, as plain ONNX Runtime runs it on the CPU."""

from veribench.benchmarks.tasks.original import Original
from veribench.benchmarks.tasks.references import Reference
from veribench.benchmarks.tasks.state import Arrays
from veribench.benchmarks.tasks.task import Task
from veribench.core.measure.arrays import arrays


class OnnxFile(Original):
    def reference(self, task: Task, inputs: Arrays) -> Reference:
        from veribench.benchmarks.onnx.session import plain_feed

        import onnxruntime

        session = onnxruntime.InferenceSession(self.spec.source, providers=["CPUExecutionProvider"])
        return Reference(inputs, arrays(session.run(None, plain_feed(session, inputs))), {})
