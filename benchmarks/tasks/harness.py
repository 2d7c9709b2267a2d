"""The part of a task's harness that is the same on every runtime."""

from functools import cached_property
from typing import Any, ClassVar

from veribench.benchmarks.built_in import BuiltIn, model_info
from veribench.benchmarks.tasks.state import Arrays
from veribench.benchmarks.tasks.task import Task
from veribench.core.harness import Validator
from veribench.core.measure.arrays import arrays
from veribench.core.schema import TimedInput

import numpy as np


class TaskHarness(BuiltIn):
    task_class: ClassVar[type[Task]]

    @cached_property
    def task(self) -> Task:
        return self.task_class(self.spec, self.params, self.prepared)

    def prepare(self) -> dict[str, Any]:
        return dict(self.task.prepare(model_info(self.spec)))

    def load(self) -> Any:
        raise NotImplementedError

    def feed(self, model: Any, rows: Arrays) -> Any:
        """The inputs on the device, as `run_step` takes them."""
        raise NotImplementedError

    def to_arrays(self, output: Any) -> list[np.ndarray]:
        return arrays(output)

    def load_model(self) -> Any:
        self._model = self.load()
        return self._model

    def prepare_inputs(self) -> Any:
        return self.feed(self._model, self.task.inputs())

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        def rerun(first_row: int) -> list[np.ndarray]:
            return self.to_arrays(self.run_step(model, self.feed(model, self.task.inputs(first_row=first_row))))

        self.task.validate(self.to_arrays(output), v, rerun)
        self.warnings += self.task.warnings()
        state = self.task.state
        sizes = {
            "parameters": state.get("parameters"),
            "disk_gb": state.get("disk_gb"),
            "weights_gb": state.get("weights_gb"),
        }
        for name, size in sizes.items():
            if size is not None:
                v.record(name, size)

    def workload(self, inputs: Any) -> Any:
        shapes = [rows.shape[1:] if self.task.by_rows else rows.shape for rows in self.task.inputs(1).values()]
        return [self.task.version, self.params, shapes, *self.task.settings()]

    def timed_inputs(self, inputs: Any) -> list[TimedInput]:
        return self.task.timed_inputs()
