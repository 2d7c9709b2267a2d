"""A plain forward pass of a user's own model. With no known answer, a derived variant must match the original."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.tasks.original import original_of
from veribench.benchmarks.tasks.preparation import CALIBRATION_ROWS
from veribench.benchmarks.tasks.references import Reference
from veribench.benchmarks.tasks.state import Arrays, State
from veribench.benchmarks.tasks.task import Rerun, Task
from veribench.core.cache import content_digest
from veribench.core.files import digest
from veribench.core.harness import Validator
from veribench.core.notices import Caution
from veribench.core.schema import Input
from veribench.utils.catalog.sample_data import make_array
from veribench.utils.catalog.shapes import concrete_inputs
from veribench.utils.config import ModelInfo, registry

import numpy as np


class Forward(Task):
    by_rows = False

    def fetch(self, model: ModelInfo) -> State:
        spec, loader = self.spec, registry().loaders[model.loader]
        inputs, sizes = concrete_inputs(model.inputs, spec.inputs, self.batch_size, loader.has_graph)
        state: State = {"loader": model.loader, "inputs": [each.to_dict() for each in inputs], "sizes": sizes}
        state["own_precision"] = model.precision or "fp32"
        state["derived"] = (
            spec.variant != "eager"
            or spec.precision != state["own_precision"]
            or (spec.framework != loader.home and loader.original is not None)
        )
        data = content_digest(Path(each.file) for each in inputs if each.file)
        state["inputs_digest"] = digest(state["inputs"], data, state["derived"])
        return state | original_of(spec, state).describe(model)

    def build(self) -> Any:
        return original_of(self.spec, self.state).module()

    def on_device(self, device: Any, dtype: Any) -> Any:
        original = original_of(self.spec, self.state)
        module = original.module(device).eval() if original.names_devices else self.module()
        return module.to(device, dtype if self.converts else None)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        return self._draw(0), {}

    def calibration(self) -> Iterator[Arrays]:
        return map(self._draw, range(max(2, CALIBRATION_ROWS // self.batch_size)))

    def reference(self) -> Reference:
        if self.state["derived"]:
            return original_of(self.spec, self.state).reference(self, self._draw(0))
        return Reference(self._draw(0), [], {})

    @property
    def needs_a_reference(self) -> bool:
        return self.state["derived"]

    def inputs(self, batch_size: int | None = None, first_row: int = 0) -> Arrays:
        # Read back where possible, since drawing them would add to the round's peak memory.
        return super().inputs(batch_size, first_row) if "reference" in self.state else self._draw(0)

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        if self.state["derived"]:
            super().validate(outputs, v, rerun)
        else:
            v.expect_finite("finite", outputs)

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """There is no known answer."""

    def warnings(self) -> list[str]:
        if self.spec.precision != "int8" or not self.converts or any("file" in each for each in self.state["inputs"]):
            return []
        advice = "give real data under `inputs` in a config before shipping this int8 model"
        return [Caution.CALIBRATED_ON_NOISE.saying(advice)]

    def _draw(self, number: int) -> Arrays:
        inputs = map(Input.model_validate, self.state["inputs"])
        return {str(each.name): make_array(each, position, number) for position, each in enumerate(inputs)}
