"""The part of a task's harness that is the same on every runtime."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from veribench.benchmarks.base import int8_recipes
from veribench.benchmarks.base.built_in import BuiltIn, model_info
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.export.usage_code import Write
from veribench.benchmarks.quality.passes import Tell
from veribench.benchmarks.quality.task_scoring import score_task
from veribench.benchmarks.task.preparation import prepare_task
from veribench.benchmarks.task.task import Task
from veribench.core.common.notices import Caution
from veribench.core.harness import Validator
from veribench.core.schema import TimedInput
from veribench.core.schema.quality import Recipe
from veribench.core.schema.replies import Shipment
from veribench.core.schema.scores import Scores
from veribench.core.worker.arrays import arrays
from veribench.utils.config import registry, torchvision_models
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np


class TaskHarness(BuiltIn):
    task_class: ClassVar[type[Task]]

    @cached_property
    def task(self) -> Task:
        return self.task_class(self.spec, self.params, self.prepared)

    def prepare(self) -> dict[str, Any]:
        return dict(prepare_task(self.task, model_info(self.spec)))

    def load(self) -> Any:
        raise NotImplementedError

    def feed(self, model: Any, rows: Arrays) -> Any:
        """The inputs on the device, as `run_step` takes them."""
        raise NotImplementedError

    def to_arrays(self, output: Any) -> list[np.ndarray]:
        return arrays(output)

    def load_for_any_length(self) -> Any:
        """The model, if it can take samples of any length or size as they come. Otherwise None."""
        return None

    def inference(self, model: Any) -> Infer:
        """For scoring, which feeds every batch once."""
        return lambda rows: self.to_arrays(self.run_step(model, self.feed(model, rows)))

    def at_batch(self, batch_size: int) -> Self:
        return type(self)(self.spec.model_copy(update={"batch_size": batch_size}), self.args, self.prepared)

    def for_inputs(self, rows: Arrays) -> Self:
        """Return a harness of the same cell that builds its model for these inputs."""
        other = self.at_batch(self.batch_size)
        other.task.given_inputs = rows
        return other

    def score_quality(self, tell: Tell, files: list[str], reference: dict[str, Any] | None) -> Scores:
        return score_task(self, tell, files, reference)

    def ways_to_ship(self) -> list[Write]:
        """The best first. Each writes the model into a folder."""
        return []

    def ship(self, folder: Path) -> Shipment:
        from veribench.benchmarks.export.task_export import ship_task

        return ship_task(self, ways, folder) if (ways := self.ways_to_ship()) else super().ship(folder)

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
        if "left_out" in state:
            self.warnings.append(Caution.UNUSED_WEIGHTS.saying(state["left_out"]))
        if "recipe" in state:
            self.int8_recipe = Recipe.model_validate(state["recipe"])
        if "calibration" in state and self.spec.source not in registry().models | torchvision_models():
            detail = f"{self.task.stand_ins}, not your data, so it is timed but never exported. Give --data"
            self.warnings.append(Caution.CALIBRATED_ON_STAND_INS.saying(detail))
        sizes = {
            "parameters": state.get("parameters"),
            "disk_gb": state.get("disk_gb"),
            "weights_gb": state.get("weights_gb"),
        }
        for name, size in sizes.items():
            if size is not None:
                v.record(name, size)

    def workload(self, inputs: Any) -> Any:
        inputs = [rows for name, rows in self.task.inputs(1).items() if not self._adds_no_work(name)]
        shapes = [rows.shape[1:] if self.task.by_rows else rows.shape for rows in inputs]
        recipe = (
            int8_recipes.in_the_workload(self.spec, self.int8_recipe)
            if self.spec.is_int8 and self.task.converts
            else []
        )
        return [self.task.version, self.params, shapes, *self.task.settings(), *recipe]

    def _adds_no_work(self, name: str) -> bool:
        """A model of transformers looks up token types of 0 if it is given none."""
        is_ours = self.task.state["loader"] == "transformers" and all(each.name != name for each in self.spec.inputs)
        return name == TOKENS[2] and is_ours

    def timed_inputs(self, inputs: Any) -> list[TimedInput]:
        return self.task.timed_inputs()
