"""A task is a model, its inputs and the right answer, apart from the runtime that executes it.

`prepare` runs once and may use torch. What it returns is all that a round needs, so a round on
another runtime imports no torch.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

from veribench.benchmarks.tasks import preparation
from veribench.benchmarks.tasks.references import INPUTS, OUTPUTS, Reference, read_arrays
from veribench.benchmarks.tasks.state import Arrays, State
from veribench.core.cache import versions
from veribench.core.harness import Validator
from veribench.core.precision import PRECISIONS
from veribench.core.schema import Spec, TimedInput
from veribench.utils.config import ModelInfo, registry

import numpy as np

LIBRARIES = ("torch", "torchvision", "timm", "transformers", "ultralytics", "pillow")

# The outputs for a batch that starts at another row.
Rerun = Callable[[int], list[np.ndarray]]
Postprocess = Callable[[list[Any]], list[Any]]


class Task:
    version: ClassVar[int] = 1  # raise it when the inputs or the model's wrapping change
    fewest_rows: ClassVar[int] = 1  # that the check needs, whatever the batch size
    by_rows: ClassVar[bool] = True  # every input and output has the batch first, and its rows are independent

    # For a file that only its runtime can run: the outputs of that file as it is.
    outputs_as_it_is: Callable[[Arrays], list[np.ndarray]] | None = None

    def __init__(self, spec: Spec, params: dict[str, Any], state: Mapping[str, Any]) -> None:
        self.spec = spec
        self.params = params
        self.state = cast(State, dict(state))
        self.batch_size = spec.batch_size or 1

    # What a task defines.

    def fetch(self, model: ModelInfo) -> State:
        """Download what is needed. The JSON returned becomes part of `self.state`."""
        raise NotImplementedError

    def build(self) -> Any:
        """The fp32 torch module. It takes the inputs in order and returns tensors."""
        raise NotImplementedError

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        """Inputs with `rows` distinct rows, and facts for `check`, which finds them in `self.state`."""
        raise NotImplementedError

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """The known answer. It is not called for random weights."""
        raise NotImplementedError

    # What it may override.

    def finish(self, module: Any) -> Any:
        """Whatever must wait until the weights are in place."""
        return module

    def on_device(self, device: Any, dtype: Any) -> Any:
        return self.module().to(device, dtype)

    def calibration(self) -> Iterator[Arrays]:
        """Batches from which static int8 learns the range of each activation."""
        return preparation.calibration_by_rows(self)

    def reference(self) -> Reference:
        """The inputs, and what the original model makes of them."""
        return preparation.reference_by_rows(self)

    def postprocessor(self) -> Postprocess | None:
        """What follows the network within the timed step, on a runtime that gives NumPy arrays."""
        return None

    @property
    def needs_a_reference(self) -> bool:
        """If not, the cell can do without the cache."""
        return True

    def warnings(self) -> list[str]:
        return []

    def other_noise(self) -> Arrays | None:
        """Inputs of the same shapes, if the cell's own are made up."""
        return None

    def asking_for_data(self) -> str:
        """How to replace that noise."""
        return "give real data"

    def timed_inputs(self) -> list[TimedInput]:
        # The workloads that have a parameter take their size from it.
        origin = "user" if self.spec.params else self.state.get("input_origin", "preprocessor")
        return [
            TimedInput(
                name=name, shape=[self.batch_size, *rows.shape[1:]], shape_from=origin, batch_axis=0, values_from="data"
            )
            for name, rows in self.inputs(1).items()
        ]

    def settings(self) -> list[Any]:
        """Values of inputs that decide the work, and so are part of the workload."""
        return []

    def for_parity(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return outputs

    # What it gets.

    @property
    def converts(self) -> bool:
        """False for a file that already has the cell's precision."""
        return bool(self.spec.precision != self.state.get("own_precision"))

    @cached_property
    def changes_weights(self) -> bool:
        """The cell's variant makes another model, as pruning does."""
        return self.state.get("changes_weights", False)

    def prepare(self, model: ModelInfo) -> State:
        preparation.prepare(self, model)
        return self.state

    def identity(self) -> list[Any]:
        """All that decides what the module computes."""
        keys = ("loader", "architecture", "weights_digest", "settings_digest")
        return [
            type(self).__name__,
            self.version,
            [self.state.get(k) for k in keys],
            self.params,
            versions(*LIBRARIES),
        ]

    def module(self) -> Any:
        module = self.build()
        if path := self.state.get("random"):
            import torch

            module.load_state_dict(torch.load(path, weights_only=True, mmap=True), assign=True)
        return self.finish(module.eval())

    def shared_module(self) -> Any:
        """Built once for all the cells that one child prepares. Callers must leave it unchanged."""
        return preparation.shared_module(self)

    def inputs(self, batch_size: int | None = None, first_row: int = 0) -> Arrays:
        rows = self._load(INPUTS, batch_size or self.batch_size, first_row)
        return dict(zip(self.state["input_names"], rows, strict=True))

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        v.expect_finite("finite", outputs)
        if self.spec.weights == "pretrained":
            self.check(outputs, v, rerun)
        self.check_parity(outputs, v)

    def check_parity(self, outputs: list[np.ndarray], v: Validator) -> None:
        got, wanted = self.for_parity(outputs), self.for_parity(self._load(OUTPUTS, self.batch_size))
        # A pruned model is another model: its parity is reported, and the known answer judges it.
        reported_only = self.changes_weights and any(check.level == "known_answer" for check in v.checks)
        loose = self.spec.parity_bound or (PRECISIONS["int8"].parity_bound if self.changes_weights else None)
        v.expect_close("parity", got, wanted, loose)
        if reported_only:
            v.checks.pop()
        elif self._is_the_reference:
            v.checks[-1].level = "finite"
            v.checks[-1].detail += "; against itself, which does not prove it right"

    @property
    def _is_the_reference(self) -> bool:
        """The cell runs what the reference was made with: the model as it is, on its own framework and the CPU."""
        spec, home = self.spec, registry().loaders[self.state["loader"]].home
        as_it_is = (spec.variant, spec.precision, spec.device) == ("eager", "fp32", "cpu")
        return as_it_is and spec.framework == home

    def _load(self, name: str, batch_size: int, first_row: int = 0) -> list[np.ndarray]:
        return read_arrays(Path(self.state["reference"]) / name, batch_size if self.by_rows else None, first_row)
