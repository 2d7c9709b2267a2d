"""A task is a model, its inputs and the right answer, apart from the runtime that executes it.

`prepare` runs once and may use torch. What it returns is all that a round needs, so a round on
another runtime imports no torch.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

from veribench.benchmarks.scoring.encoders import Encoder
from veribench.benchmarks.scoring.samples import Samples
from veribench.benchmarks.tasks import preparation
from veribench.benchmarks.tasks.references import INPUTS, OUTPUTS, Reference, read_arrays
from veribench.benchmarks.tasks.state import Arrays, State
from veribench.core.cache import versions
from veribench.core.harness import Validator
from veribench.core.measure.checks import ROW_ALLOWANCE
from veribench.core.precision import PRECISIONS
from veribench.core.schema import Spec, TimedInput
from veribench.core.scores import ScoreKind, read_rows
from veribench.utils.config import ModelInfo, registry

import numpy as np

LIBRARIES = ("torch", "torchvision", "timm", "transformers", "ultralytics", "pillow")

# The outputs for a batch that starts at another row.
Rerun = Callable[[int], list[np.ndarray]]
FreeAxes = list[dict[int, str]]  # of each input, with their names
Postprocess = Callable[[list[Any]], list[Any]]


class Task:
    version: ClassVar[int] = 1  # raise it when the inputs or the model's wrapping change
    fewest_rows: ClassVar[int] = 1  # that the check needs, whatever the batch size
    by_rows: ClassVar[bool] = True  # every input and output has the batch first, and its rows are independent
    score_kind: ClassVar[ScoreKind] = "forward"
    output_names: ClassVar[tuple[str, ...]] = ()  # in an export
    open_axes: ClassVar[tuple[str, ...]] = ("batch",)  # the first of every input, which an export leaves free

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

    def encoder(self, samples: Samples, padded: bool) -> Encoder:
        """The model's own preprocessing. `padded`: texts must have the length that is timed."""
        raise NotImplementedError

    # What it may override.

    @property
    def stand_ins(self) -> str:
        """What calibrates it if the user gives no data."""
        return f"{preparation.CALIBRATION_ROWS} built-in samples"

    def stand_in_batches(self) -> Iterator[Arrays]:
        return preparation.calibration_by_rows(self)

    @property
    def has_many_rows(self) -> bool:
        return self.spec.mode == "inference"

    def many_inputs(self) -> Iterator[Arrays]:
        """Batches of `scored_batch_size`, with many distinct rows."""
        return preparation.many_by_rows(self)

    def original_outputs(self) -> Callable[[Arrays], list[np.ndarray]]:
        return preparation.original_by_rows(self)

    def free_axes(self) -> list[FreeAxes]:
        """What an export should leave open: the most that is hoped for, down to the least that will do."""
        counts = range(len(self.open_axes), 0, -1)
        return [[dict(enumerate(self.open_axes[:count]))] * len(self.state["input_names"]) for count in counts]

    def names_of_outputs(self, count: int) -> list[str]:
        return list(self.output_names) if len(self.output_names) == count else _numbered(count)

    def classes(self) -> list[str]:
        return self.state.get("classes") or self.state.get("labels", [])

    @property
    def may_choose_a_class(self) -> bool:
        return self.state["loader"] != "transformers" or bool(self.state.get("classes"))

    @property
    def takes_any_length(self) -> bool:
        return "sequence" in self.open_axes

    @property
    def scored_batch_size(self) -> int:
        return 1

    @property
    def batch_axis(self) -> int:
        return 0

    def batch_of(self, encoded: list[Arrays]) -> Arrays:
        return {name: encoded[0][name][None] for name in self.state["input_names"]}

    def rows_of(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[list[np.ndarray]]:
        """What is kept of a batch's outputs, for each of its samples."""
        return [[outputs[0][0]]]

    def finish(self, module: Any) -> Any:
        """Whatever must wait until the weights are in place."""
        return module

    def on_device(self, device: Any, dtype: Any) -> Any:
        return self.module().to(device, dtype)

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

    @property
    def is_lossy(self) -> bool:
        """It is judged by how near it stays to the original, and may be far enough for that to matter."""
        if self.changes_weights:
            return not self.by_rows  # or else the known answer judges it
        return self.spec.precision != self.state.get("own_precision", "fp32")

    def calibration(self) -> Iterator[Arrays]:
        """Batches from which static int8 learns the range of each activation."""
        if file := self.state.get("calibration_rows"):
            return (dict(zip(self.state["input_names"], row, strict=True)) for row in read_rows(file))
        return self.stand_in_batches()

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
        if self.state.get("known_answer_is_waived"):
            v.waive_known_answers()
        self.check_parity(outputs, v)

    def check_parity(self, outputs: list[np.ndarray], v: Validator) -> None:
        got, wanted = self.for_parity(outputs), self.for_parity(self._load(OUTPUTS, self.batch_size))
        # A pruned model is another model: its parity is reported, and the known answer judges it.
        reported_only = self.changes_weights and any(check.level == "known_answer" for check in v.checks)
        loose = self.spec.parity_bound or (PRECISIONS["int8"].parity_bound if self.changes_weights else None)
        # Once scoring has judged it, this only guards against a round that differs from what was scored.
        is_exact = (self.spec.variant, self.spec.precision) == ("eager", "fp32")
        guard = 0 if is_exact else ROW_ALLOWANCE * (self.state.get("scored_error") or 0)
        v.expect_close("parity", got, wanted, max(bound := loose or v.parity_bound, guard))
        if reported_only:
            v.checks.pop()
        elif guard > bound:
            v.checks[-1].level = "finite"
        elif self._is_the_reference:
            v.checks[-1].level = "finite"
            v.checks[-1].detail += "; against itself, which does not prove it right"

    def timed_error(self, infer: Callable[[Arrays], list[np.ndarray]]) -> float | None:
        """On the first inputs that are timed, against the original. `infer` takes `scored_batch_size` rows."""
        if not self.needs_a_reference:
            return None
        v = Validator()
        for row in range(min(self.batch_size, preparation.REFERENCE_CHUNK) if self.by_rows else 1):
            wanted = self._load(OUTPUTS, 1, row)
            v.expect_close("parity", self.for_parity(infer(self.inputs(1, row))), self.for_parity(wanted))
        return v.metrics.get("parity_relative_error")

    @property
    def _is_the_reference(self) -> bool:
        """The cell runs what the reference was made with: the model as it is, on its own framework and the CPU."""
        spec, home = self.spec, registry().loaders[self.state["loader"]].home
        as_it_is = (spec.variant, spec.precision, spec.device) == ("eager", "fp32", "cpu")
        return as_it_is and spec.framework == home

    def _load(self, name: str, batch_size: int, first_row: int = 0) -> list[np.ndarray]:
        return read_arrays(Path(self.state["reference"]) / name, batch_size if self.by_rows else None, first_row)


def _numbered(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{number}" for number in range(count)]
