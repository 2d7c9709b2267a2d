"""The base class of a workload: a model, its inputs and the right answer, apart from the runtime that executes it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import ClassVar, cast

from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.export import TaskExport
from veribench.benchmarks.task.model import TaskModel
from veribench.benchmarks.task.parity import check_parity
from veribench.benchmarks.task.reference import TaskReference
from veribench.core.common.errors import Failure, SkipModel
from veribench.core.harness import Validator
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import read_rows

import numpy as np

Rerun = Callable[[int], list[np.ndarray]]  # runs the model on the batch that starts at that row of the inputs


class Task(TaskModel):
    """A workload that every runtime can run. A subclass must write `build`, `make_inputs` and `check`:

        class Doubling(Task):
            def build(self):
                import torch

                layer = torch.nn.Linear(4, 4, bias=False)
                layer.weight.data = 2 * torch.eye(4)
                return layer

            def make_inputs(self, module, rows):
                return {"x": np.random.default_rng(0).random((rows, 4), np.float32)}, {}

            def check(self, outputs, v, rerun):
                v.expect("known_answer", np.allclose(outputs[0], 2 * self.inputs()["x"], atol=0.1), "twice its input")

    Everything else has a default. `TaskModel` holds the optional methods about the model and its inputs. Three parts
    do the other jobs, and a workload changes one by naming a subclass of it:

    - `data` (`TaskData`) preprocesses and scores the user's data.
    - `export` (`TaskExport`) gives an export's dynamic axes and usage lines.
    - `reference` (`TaskReference`) runs the original model, for the parity check.
    """

    data_class: ClassVar[type[TaskData]] = TaskData
    export_class: ClassVar[type[TaskExport]] = TaskExport
    reference_class: ClassVar[type[TaskReference]] = TaskReference

    @abstractmethod
    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """Check the known answer, by calling `v.expect(name, passed, detail)`. It is not called for random weights.

        `outputs` are the model's for the timed batch, which starts at row 0 of `make_inputs`. `rerun(row)` returns the
        outputs for the batch that starts at a later row, below `min_rows`. The check must allow for rounding in any
        precision, and must fail for a broken model. If it expects nothing, the cell is judged by parity alone.
        """

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """Run all of a round's checks: finite outputs, the known answer, and parity with the original model."""
        v.expect_finite("finite", outputs)
        # A check that returns False would otherwise pass unnoticed.
        if self.spec.weights == "pretrained" and cast(object, self.check(outputs, v, rerun)) is not None:
            raise Failure(f"{type(self).__name__}.check must call v.expect(name, passed, detail), and return nothing")
        if self.state.get("known_answer_is_waived"):
            v.waive_known_answers()
        check_parity(self, outputs, v)

    def warnings(self) -> list[str]:
        """Return the warnings to add to the result. It is called after `validate`."""
        return []

    def unverified_assumptions(self, data: DataSet | None) -> Iterator[str]:
        """Yield a sentence for each unknown that decides the model's answers, with what the user must give."""
        if left_out := self.state.get("left_out"):
            yield f"{left_out}; if it does not, save its state_dict alone"

    def require_no_assumptions(self, data: DataSet | None = None) -> None:
        """Raise SkipModel if a verdict on that data, or without data an export, would rest on a guess."""
        if guess := next(self.unverified_assumptions(data), None):
            raise SkipModel(f"{'its quality' if data else 'an export'} would rest on a guess: {guess}")

    def calibration(self) -> Iterator[Arrays]:
        """Yield the batches from which static int8 learns the range of each activation: the user's, if given."""
        if file := self.state.get("calibration_rows"):
            return (dict(zip(self.state["input_names"], row, strict=True)) for row in read_rows(file))
        return self.reference.calibration_batches()

    @cached_property
    def data(self) -> TaskData:
        """Return the part that preprocesses and scores the user's data."""
        return self.data_class(self)

    @cached_property
    def export(self) -> TaskExport:
        """Return the part that says how the model is exported."""
        return self.export_class(self, self.data)

    @cached_property
    def reference(self) -> TaskReference:
        """Return the part that runs the original model."""
        return self.reference_class(self)
