"""The part of a task's harness that is the same on every runtime."""

from functools import cached_property
from typing import Any, ClassVar

from veribench.benchmarks.built_in import BuiltIn, model_info
from veribench.benchmarks.tasks.task import Task
from veribench.core.harness import Validator
from veribench.core.measure.arrays import arrays


class TaskHarness(BuiltIn):
    task_class: ClassVar[type[Task]]

    @cached_property
    def task(self) -> Task:
        return self.task_class(self.spec, self.params, self.prepared)

    def prepare(self) -> dict[str, Any]:
        return self.task.prepare(model_info(self.spec))

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        self.task.validate(arrays(output), v)
        v.record("parameters", self.prepared["parameters"])
        v.record("disk_gb", self.prepared["disk_gb"])

    def workload(self, inputs: Any) -> Any:
        return [self.task.version, self.params, [rows.shape[1:] for rows in self.task.inputs(1).values()]]
