"""Runs a cell's model on inputs of any length, so that the length that is timed never limits what is scored."""

import contextlib
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.base.state import Arrays, Infer
from veribench.core.common.errors import Failure, MachineTrouble, Skip
from veribench.core.worker.faults import OUT_OF_MEMORY, real_cause

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.task_harness import TaskHarness

LENGTH_STEP = 4  # between the lengths that a model with fixed shapes is built for
MOST_MODELS = 4  # that are kept, each for one shape


class AnyShapeModel(contextlib.ExitStack):
    """The model as a round makes it. If it takes only fixed shapes, it is made again for each that it is given."""

    def __init__(self, harness: "TaskHarness", shapes_vary: bool) -> None:
        super().__init__()
        self._harness = self.enter_context(contextlib.closing(harness.at_batch(harness.task.scored_batch_size)))
        self._runtime = self._harness.runtime  # making it sets the threads
        self._timed = self._harness.task.inputs()
        self._by_shapes: dict[tuple[tuple[int, ...], ...], Infer] = {}
        model = self._harness.load_for_any_length() if shapes_vary else None
        self._for_any_shape = None if model is None else self._ready(self._harness, model)
        if model is None:
            self._by_shapes[_shapes(self._timed)] = self._ready(self._harness, self._harness.load_model())

    def padded_length(self, longest: int) -> int:
        """Return the number of tokens to pad a batch to, whose longest text has `longest`."""
        if self._for_any_shape:
            return longest
        length = self._timed[self._harness.task.input_of_any_length].shape[-1]
        while length < longest:
            length *= LENGTH_STEP
        return int(length)

    def __call__(self, rows: Arrays) -> list[np.ndarray]:
        shapes = _shapes(rows)
        try:
            infer = self._for_any_shape or self._by_shapes.get(shapes) or self._made_for(rows)
            with self._runtime.context():
                return infer(rows)
        except (Skip, Failure, MachineTrouble, MemoryError):
            raise
        except Exception as error:  # whatever the runtime or the model's own code raises
            if shapes == _shapes(self._timed) or OUT_OF_MEMORY.search(str(error)):
                raise
            size = "x".join(map(str, rows[self._harness.task.input_of_any_length].shape))
            raise Skip(
                f"it does not run on a sample of {size} ({real_cause(error)[:200]}). "
                "Time it at the model's whole length or, if the model reads no more than was timed, "
                "set model_max_length in its tokenizer_config.json"
            ) from error

    def _made_for(self, rows: Arrays) -> Infer:
        if len(self._by_shapes) == MOST_MODELS:
            self._by_shapes.popitem()
        harness = self.enter_context(contextlib.closing(self._harness.for_inputs(rows)))
        self._by_shapes[_shapes(rows)] = infer = self._ready(harness, harness.load_model())
        return infer

    @staticmethod
    def _ready(harness: "TaskHarness", model: Any) -> Infer:
        transformed = harness.transform(model, harness.feed(model, harness.task.inputs()))
        return harness.inference(model if transformed is None else transformed)


def _shapes(rows: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(each.shape for each in rows.values())
