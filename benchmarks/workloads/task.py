"""A task is a model, its inputs and the right answer, apart from the runtime that executes it.

`prepare` runs once and may use torch. What it returns is all that a round needs, so a round on
another runtime imports no torch.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

from veribench.benchmarks.base.state import INPUTS, OUTPUTS, Arrays, Infer, Reference, State, read_arrays
from veribench.benchmarks.samples.drawn import Samples
from veribench.benchmarks.samples.encoders import Encoder
from veribench.benchmarks.samples.reference_libraries import Answer, Library
from veribench.benchmarks.workloads import preparation
from veribench.core.analysis.quality.output_parts import large_enough_parts
from veribench.core.common.cache import versions
from veribench.core.common.errors import Unavailable
from veribench.core.common.precision import PRECISIONS
from veribench.core.harness import Validator
from veribench.core.schema import Spec, TimedInput
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import ScoreKind, read_rows
from veribench.core.worker.checks import ROW_ALLOWANCE
from veribench.utils.config import ModelInfo, registry
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.models import hub_files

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
    outputs_as_it_is: Infer | None = None
    given_inputs: Arrays | None = None  # in place of those that are timed, to build the model for another shape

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

    def raw_encoder(self) -> Encoder | None:
        """The model's own preprocessing of texts or images. None if it takes only ready arrays."""
        raise NotImplementedError

    # What it may override.

    def encoder(self, samples: Samples) -> Encoder:
        """The preprocessing for the user's data. Raises Unavailable if the model cannot take that data."""
        encoder = self.raw_encoder()
        assert encoder
        return encoder

    def open_library(self, device: str) -> Library | None:
        """The model as its own library runs it. None if `module` and `raw_encoder` are the library's own already."""
        return None

    def guesses(self, data: DataSet | None) -> Iterator[str]:
        """Each thing that decides the model's answers and is not known, with what the user must give."""
        if left_out := self.state.get("left_out"):
            yield f"{left_out}; if it does not, save its state_dict alone"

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

    def original_outputs(self) -> Infer:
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
        """False for a model that gives several labels or several quantities at once."""
        if self.state["loader"] != "transformers":
            return True
        kind = hub_files.config_in(Path(self.state["folder"])).get("problem_type")
        return kind in (None, "single_label_classification") or len(self.classes()) == 1

    @property
    def keeps_its_batch_size(self) -> bool:
        """Whether an export must refuse other batch sizes, at which Veribench's own conversion is not proven."""
        return self.spec.precision == "int8_dynamic" and self.converts

    @property
    def takes_any_length(self) -> bool:
        return "sequence" in self.open_axes

    @property
    def input_of_any_length(self) -> str:
        """The input whose last axis follows the sample, if the model `takes_any_length`."""
        return TOKENS[0] if TOKENS[0] in self.state["input_names"] else self.state["input_names"][0]

    @property
    def may_mix_rows(self) -> bool:
        """A row's answer may depend on the rest of its batch. Dynamic int8 scales a batch by its largest value."""
        return self.spec.precision == "int8_dynamic" or bool(self.spec.variant_source)

    @property
    def scored_batch_size(self) -> int:
        return self.batch_size if self.state.get("mixes_rows") else 1

    @property
    def batch_axis(self) -> int:
        return 0

    def batch_of(self, encoded: list[Arrays]) -> Arrays:
        """The inputs for one call of `scored_batch_size` rows. Too few samples are repeated."""
        rows = [encoded[row % len(encoded)] for row in range(self.scored_batch_size)]
        return {name: np.stack([row[name] for row in rows]) for name in self.state["input_names"]}

    def rows_of(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        """Each sample's answer, from the outputs for its batch."""
        return [[row] for row in outputs[0][: len(encoded)]]

    def finish(self, module: Any) -> Any:
        """Whatever must wait until the weights are in place."""
        return module

    def on_device(self, device: Any, dtype: Any) -> Any:
        return self.module().to(device, dtype)

    def reference(self) -> Reference:
        """The inputs, and what the original model makes of them."""
        return preparation.reference_by_rows(self)

    def postprocessor(self) -> Postprocess | None:
        """Return what follows the network in the timed step. It gets NumPy arrays, or torch tensors on the device."""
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
        """Its weights or its arithmetic differ from the original's, so one batch of inputs cannot judge it."""
        return self.changes_weights or self.spec.precision_computed != self.state.get("own_precision", "fp32")

    @property
    def parity_bound(self) -> float:
        """The relative error against the original that the cell may have."""
        is_coarse = self.changes_weights or self.spec.precision == "native"
        return self.spec.parity_bound or PRECISIONS["int8" if is_coarse else self.spec.precision_computed].parity_bound

    @property
    def runs_as_given(self) -> bool:
        """The cell runs the model as it is, in fp32 and on its own framework."""
        spec, home = self.spec, registry().loaders[self.state["loader"]].home
        return (spec.variant, spec.precision, spec.framework) == ("eager", "fp32", home)

    def library(self, device: str = "cpu") -> Library | None:
        """`open_library`, except that no library can load random weights."""
        return None if self.spec.weights == "random" else self.open_library(device)

    def refuse_guesses(self, data: DataSet | None = None) -> None:
        """Raise Unavailable if a verdict on that data, or an export, would rest on a guess."""
        if guess := next(self.guesses(data), None):
            raise Unavailable(f"{'its quality' if data else 'an export'} would rest on a guess: {guess}")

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
        if self.given_inputs:
            return dict(self.given_inputs)
        rows = self._load(INPUTS, batch_size or self.batch_size, first_row)
        return dict(zip(self.state["input_names"], rows, strict=True))

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        v.expect_finite("finite", outputs)
        if self.spec.weights == "pretrained":
            self.check(outputs, v, rerun)
        if self.state.get("known_answer_is_waived"):
            v.waive_known_answers()
        self.check_parity(outputs, v)

    def to_compare(self, got: list[np.ndarray], wanted: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """One batch's outputs for a parity check, followed by their parts. Scoring judges a lossy cell's parts."""
        got, wanted = self.for_parity(got), self.for_parity(wanted)
        if self.by_rows or self.is_lossy:
            return got, wanted
        our_parts, their_parts = large_enough_parts(got, wanted)
        return [*got, *our_parts], [*wanted, *their_parts]

    def check_parity(self, outputs: list[np.ndarray], v: Validator) -> None:
        got, wanted = self.to_compare(outputs, self._load(OUTPUTS, self.batch_size))
        bound = self.parity_bound if self.changes_weights else v.parity_bound
        # Once scoring has judged it, this only guards against a round that differs from what was scored.
        is_exact = (self.spec.variant, self.spec.precision_computed) == ("eager", "fp32")
        guard = 0 if is_exact else ROW_ALLOWANCE * (self.state.get("scored_error") or 0)
        v.expect_close("parity", got, wanted, max(bound, guard))
        if guard > bound:
            v.checks[-1].level = "finite"
        elif self.runs_as_given and self.spec.device == "cpu":
            v.checks[-1].level = "finite"
            v.checks[-1].detail += "; against itself, which does not prove it right"

    def timed_error(self, infer: Infer) -> float | None:
        """On the first inputs that are timed, against the original. `infer` takes `scored_batch_size` rows."""
        if not self.needs_a_reference:
            return None
        v, size = Validator(), self.scored_batch_size
        for row in range(0, min(self.batch_size, preparation.REFERENCE_CHUNK), size):
            wanted = self._load(OUTPUTS, size, row)
            v.expect_close("parity", self.for_parity(infer(self.inputs(size, row))), self.for_parity(wanted))
        return v.metrics.get("parity_relative_error")

    def _load(self, name: str, batch_size: int, first_row: int = 0) -> list[np.ndarray]:
        return read_arrays(Path(self.state["reference"]) / name, batch_size if self.by_rows else None, first_row)


def _numbered(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{number}" for number in range(count)]
