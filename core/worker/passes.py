"""Times a model on batches of the user's data, in whole passes, so that every round does the same work."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from statistics import fmean, median
from typing import Any

from veribench.core.analysis.metrics.definitions import EACH_PASS
from veribench.core.common.errors import Failure, MachineError, Skip
from veribench.core.schema import BatchCount
from veribench.core.worker.checks import Validator
from veribench.core.worker.faults import OUT_OF_MEMORY, describe_root_cause
from veribench.core.worker.loop import Sample

# The first call on a shape counts as recompiling if it is slower than later ones both by this time and by this factor.
MIN_RECOMPILE_MS = 500
MIN_RECOMPILE_FACTOR = 4
LIVE_PASSES = 3  # A live pair repeats each batch, so that one disturbed call can be left out.
MAX_REPEATED_PASS_MS = 15_000  # A longer pass averages the disturbances out itself.


class DataBatches(ABC):
    """The batches of the user's data that a harness times in place of its built-in inputs."""

    shapes: list[Hashable]  # of each timed batch's inputs
    has_larger_batch = False  # whether the data's largest batch follows the timed ones, to be run once and not timed
    count: BatchCount
    typical: int  # the index of a batch of median size, on which the model is warmed up and profiled
    fixed_shapes_advice = ""  # a sentence for the user, if the model turns out to take only its built-in shapes

    @abstractmethod
    def feed(self, index: int) -> Any:
        """Return that batch as `run_step` takes it. This is not timed, and may overwrite the last batch."""

    @abstractmethod
    def check_last(self, output: Any, v: Validator) -> None:
        """Check the model's output for the last timed batch."""


class Passes:
    """Calls a model on each batch in turn, over and over. `sample` times one call on the inputs that it is given."""

    def __init__(self, batches: DataBatches, sample: Callable[[Any], Sample]) -> None:
        self.batches = batches
        self.length = len(batches.shapes)
        self._sample = sample
        self._first_ms: dict[Hashable, float] = {}  # the first call on each shape
        self._paging_ms: dict[Hashable, float] = {}  # its time in the kernel, which goes on fresh memory
        self._timed_ms: list[float] = []

    def visit_shapes(self) -> None:
        """Call the model once on each shape, so that no timed call compiles or allocates for a new one."""
        for index, shape in enumerate(self.batches.shapes):
            if shape not in self._first_ms:
                self._first_ms[shape], self._paging_ms[shape] = self._try_batch(index)

    def visit_largest(self) -> None:
        """Call the model on the largest batch of the data if it is not timed, so that the peak memory includes it."""
        if self.batches.has_larger_batch:
            self._try_batch(self.length)

    def _try_batch(self, index: int) -> tuple[float, float]:
        """Return the milliseconds of a first call on a batch, and those that it spent in the kernel.

        Raise Skip if it fails, since the model has just worked on the built-in inputs.
        """
        try:
            inputs, system_s = self.batches.feed(index), os.times().system
            return self._sample(inputs)[0], 1000 * (os.times().system - system_s)
        except (Skip, Failure, MachineError, MemoryError):
            raise
        except Exception as error:  # The runtime or the model's own code may raise anything.
            if OUT_OF_MEMORY.search(str(error)):
                raise
            cause, advice = describe_root_cause(error)[:200], self.batches.fixed_shapes_advice
            raise Skip(f"it does not run on a batch of your data ({cause}). {advice}".rstrip(". ")) from error

    def sample_typical(self) -> Sample:
        """Time one call on a batch of median size, outside any pass."""
        return self._sample(self.batches.feed(self.batches.typical))

    def sample_next(self) -> Sample:
        """Time one call on the next batch. The last call of a pass also gives the pass's mean time for a batch."""
        milliseconds, output, _ = self._sample(self.batches.feed(len(self._timed_ms) % self.length))
        self._timed_ms.append(milliseconds)
        if len(self._timed_ms) % self.length:
            return milliseconds, output, None
        return milliseconds, output, {EACH_PASS: [fmean(self._timed_ms[-self.length :])]}

    def calls_in_live_pair(self, calls: int, seconds: float) -> int:
        """Return the calls of the fewest whole passes that make this many calls, or else take about this long."""
        if calls:
            return self.length * math.ceil(calls / self.length)
        pass_ms = sum(self._first_ms[shape] for shape in self.batches.shapes)
        fewest = LIVE_PASSES if pass_ms < MAX_REPEATED_PASS_MS else 1
        return self.length * max(fewest, math.ceil(1000 * seconds / max(pass_ms, 0.001)))

    def recompile_metrics(self) -> dict[str, float]:
        """Return how many shapes were far slower at their first call than at the timed ones, and the time lost."""
        lost_ms = []
        for shape, first_ms in self._first_ms.items():
            usual_ms = median(self._timed_ms[self.batches.shapes.index(shape) :: self.length])
            if first_ms - self._paging_ms[shape] > max(usual_ms + MIN_RECOMPILE_MS, usual_ms * MIN_RECOMPILE_FACTOR):
                lost_ms.append(first_ms - usual_ms)
        return {"recompiles": len(lost_ms), "recompile_s": sum(lost_ms) / 1000}
