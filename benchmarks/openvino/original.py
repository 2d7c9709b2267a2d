"""A user's IR, as OpenVINO runs it in fp32 on the CPU."""

from pathlib import Path

from veribench.benchmarks.openvino.compiled import compile_for, request_for
from veribench.benchmarks.tasks.original import Original
from veribench.benchmarks.tasks.references import Reference
from veribench.benchmarks.tasks.state import Arrays
from veribench.benchmarks.tasks.task import Task
from veribench.core.schema import Spec


class IrFile(Original):
    def reference(self, task: Task, inputs: Arrays) -> Reference:
        compiled = compile_for(Path(self.spec.source), Spec(precision="fp32", device="cpu"), inputs)
        return Reference(inputs, list(request_for(compiled, inputs).infer().to_tuple()), {})
