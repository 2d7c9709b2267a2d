"""The harness for kernels: several shapes, each too quick to time one call at a time."""

import math
from dataclasses import dataclass
from typing import Any

from veribench.core.analysis.metrics.definitions import figure_for, headline_for
from veribench.core.schema import Figure, Headline, Ran, TimedInput
from veribench.core.schema.report import shape_metric_name
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.checks import Validator
from veribench.core.worker.loop import Sample

SAMPLE_MS = 5
MOST_CALLS = 1_000_000
GFLOPS = headline_for("gflops")
GB_PER_S = headline_for("gb_per_s")


@dataclass
class Shape:
    """One size of a kernel, with the useful work of one call: give `flops` or `bytes`."""

    name: str
    inputs: Any
    flops: float = 0  # 2 for a multiply-add
    bytes: float = 0  # the least that must be read and written
    calls: int = 1


class KernelHarness(Harness):
    """`prepare_inputs` returns a list of `Shape`. `run_step` and `validate_result` get one's `inputs`.

    A sample visits every shape in turn, so that drift falls on all of them alike.
    """

    use_case = "kernels"
    _shapes: list[Shape]

    def load_model(self) -> Any:
        return None

    def keep(self, inputs: Any, output: Any) -> Any:
        """What to keep of a sample's output for checking, before the next shape reuses its memory."""
        return output

    def sample(self, model: Any, inputs: list[Shape]) -> Sample:
        outputs, series = [], {}
        for shape in inputs:
            milliseconds, output = self._time(model, shape)
            series[shape.name] = [milliseconds / shape.calls]
            outputs.append(self.keep(shape.inputs, output))
        return sum(each for (each,) in series.values()), outputs, series

    def _time(self, model: Any, shape: Shape) -> tuple[float, Any]:
        step, inputs = self.run_step, shape.inputs
        if shape.calls > 1:
            step(model, inputs)  # refills the caches that the last shape emptied, as in a bare loop
        started = self.clock.start()
        for _ in range(shape.calls):
            output = step(model, inputs)
        return self.clock.stop(started), output

    def observe(self, model: Any, inputs: list[Shape]) -> Ran:
        if len({shape.name for shape in inputs}) < len(inputs) or len({bool(shape.flops) for shape in inputs}) > 1:
            raise ValueError("the shapes need distinct names, and must all count flops or all count bytes")
        self._shapes = inputs
        for shape in inputs:
            for _ in range(4):  # the clock's own cost inflates the first estimates
                wanted = shape.calls * SAMPLE_MS / max(self._time(model, shape)[0], 1e-4)
                earlier, shape.calls = shape.calls, min(math.ceil(wanted), MOST_CALLS)
                if abs(shape.calls - earlier) <= 0.1 * earlier:
                    break
        return self.runtime.observe(model, lambda: [self.run_step(model, shape.inputs) for shape in inputs])

    def check(self, model: Any, inputs: list[Shape], output: Any, v: Validator, final: bool) -> None:
        for shape, kept in zip(inputs, output, strict=True):
            earlier = len(v.checks)
            self.validate_result(model, shape.inputs, kept, v)
            for check in v.checks[earlier:]:
                check.name += f"[{shape.name}]"

    def calls_per_sample(self, series: str) -> int:
        return next(shape.calls for shape in self._shapes if shape.name == series)

    def headline(self) -> Headline:
        return GFLOPS if self._shapes[0].flops else GB_PER_S

    def figures(self) -> dict[str, Figure]:
        metric = self.headline().name
        return {
            shape_metric_name(metric, shape.name): figure_for(metric, (shape.flops or shape.bytes) / 1e9, shape.name)
            for shape in self._shapes
        }

    def workload(self, inputs: list[Shape]) -> Any:
        # Not the bytes: they follow from the precision, which is part of the cell already.
        return [(shape.name, shape.flops) for shape in inputs]

    def timed_inputs(self, inputs: list[Shape]) -> list[TimedInput]:
        return []  # each shape has a figure of its own, under its name

    def energy_units(self) -> dict[str, float]:
        return {}
