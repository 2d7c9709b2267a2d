"""Runs a cell's model on inputs of any length, so that the length that is timed never limits what is scored."""

import contextlib
from typing import Any, ClassVar, Protocol, Self

from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.task import Task
from veribench.core.common.errors import Failure, MachineError, Skip
from veribench.core.worker.faults import OUT_OF_MEMORY, describe_root_cause
from veribench.core.worker.runtime import RuntimeAdapter

import numpy as np

LENGTH_FACTOR = 4  # between one length and the next that a model with fixed shapes is built for
MAX_LOADED_MODELS = 4  # each is for one shape


class TaskRunner(Protocol):
    """What scoring and exporting need from the harness that runs a task. `TaskHarness` provides it."""

    framework: ClassVar[str]

    @property
    def task(self) -> Task:
        """Return the task that it runs."""

    @property
    def runtime(self) -> RuntimeAdapter:
        """Return the runtime, whose context every call must be made in."""

    def with_batch_size(self, batch_size: int) -> Self:
        """Return a harness for the same cell at another batch size."""

    def with_inputs(self, rows: Arrays) -> Self:
        """Return a harness for the same cell that builds its model for these inputs."""

    def load_model(self) -> Any:
        """Load the model as a round does."""

    def load_with_dynamic_shapes(self) -> Any:
        """Load the model so that it takes inputs of any length, or return None if that cannot be done."""

    def feed(self, model: Any, rows: Arrays) -> Any:
        """Return the inputs on the device, as `run_step` takes them."""

    def prepare_inputs(self) -> Any:
        """Return the timed inputs on the device."""

    def transform(self, model: Any, inputs: Any) -> Any:
        """Apply the cell's variant, and return the new model, or None if it is unchanged."""

    def run_step(self, model: Any, inputs: Any) -> Any:
        """Make the call that is timed."""

    def inference_function(self, model: Any) -> Infer:
        """Return a function from a batch of NumPy inputs to the model's NumPy outputs."""

    def close(self) -> None:
        """Release what the harness holds."""


class DynamicShapeModel(contextlib.ExitStack):
    """The model as a round loads it, called on any shape. One with fixed shapes is loaded again for each new shape."""

    def __init__(self, harness: TaskRunner, shapes_vary: bool) -> None:
        super().__init__()
        self._harness = self.enter_context(contextlib.closing(harness.with_batch_size(harness.task.data.batch_size)))
        self._runtime = self._harness.runtime  # Creating the runtime sets the thread count.
        self._timed_batch = self._harness.task.inputs()
        self._by_shapes: dict[tuple[tuple[int, ...], ...], Infer] = {}
        model = self._harness.load_with_dynamic_shapes() if shapes_vary else None
        self._dynamic = None if model is None else _inference(self._harness, model)
        if model is None:
            self._by_shapes[_shapes(self._timed_batch)] = _inference(self._harness, self._harness.load_model())

    def padded_length(self, longest: int) -> int:
        """Return the number of tokens to pad a batch to, if its longest text has `longest`."""
        if self._dynamic:
            return longest
        length = self._timed_batch[self._harness.task.variable_length_input].shape[-1]
        while length < longest:
            length *= LENGTH_FACTOR
        return int(length)

    def __call__(self, rows: Arrays) -> list[np.ndarray]:
        """Return the outputs for a batch. Raise Skip if the model fails on a shape that was not timed."""
        shapes = _shapes(rows)
        try:
            infer = self._dynamic or self._by_shapes.get(shapes) or self._load_for(rows)
            with self._runtime.context():
                return infer(rows)
        except (Skip, Failure, MachineError, MemoryError):
            raise
        except Exception as error:  # The runtime or the model's own code may raise anything.
            if shapes == _shapes(self._timed_batch) or OUT_OF_MEMORY.search(str(error)):
                raise
            size = "x".join(map(str, rows[self._harness.task.variable_length_input].shape))
            raise Skip(
                f"it does not run on a sample of {size} ({describe_root_cause(error)[:200]}). "
                "Time it at the model's whole length or, if the model reads no more than was timed, "
                "set model_max_length in its tokenizer_config.json"
            ) from error

    def _load_for(self, rows: Arrays) -> Infer:
        """Load the model for the shapes of this batch, and keep it for later batches."""
        if len(self._by_shapes) == MAX_LOADED_MODELS:
            self._by_shapes.popitem()
        harness = self.enter_context(contextlib.closing(self._harness.with_inputs(rows)))
        self._by_shapes[_shapes(rows)] = infer = _inference(harness, harness.load_model())
        return infer


def _inference(harness: TaskRunner, model: Any) -> Infer:
    """Apply the cell's variant to a loaded model, and return the function that runs it."""
    transformed = harness.transform(model, harness.feed(model, harness.task.inputs()))
    return harness.inference_function(model if transformed is None else transformed)


def _shapes(rows: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in rows.values())
