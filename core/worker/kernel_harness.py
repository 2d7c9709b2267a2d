"""The harness for kernels, which run at several shapes and are too quick to time one call at a time."""

import math
from dataclasses import dataclass
from typing import Any

from veribench.core.analysis.metrics.definitions import figure_for, headline_for
from veribench.core.schema import Figure, Headline, Ran, TimedInput
from veribench.core.schema.report import shape_metric_name
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.checks import Validator
from veribench.core.worker.loop import Sample

TARGET_SAMPLE_MS = 5
MAX_CALLS_PER_SAMPLE = 1_000_000
GFLOPS = headline_for("gflops")
GB_PER_S = headline_for("gb_per_s")


@dataclass
class Shape:
    """One input size of a kernel, with the useful work that one call does. Give either `flops` or `bytes`."""

    name: str
    inputs: Any
    flops: float = 0  # 2 for a multiply-add
    bytes: float = 0  # the least that must be read and written
    calls: int = 1  # in one sample; the harness sets it


class KernelHarness(Harness):
    """A harness for kernels, whose `prepare_inputs` returns a list of `Shape`.

    `run_step` and `validate_result` get the `inputs` of one shape. A sample times every shape in turn, so that drift in
    the machine's speed affects them all alike.
    """

    use_case = "kernels"
    _shapes: list[Shape]

    def load_model(self) -> Any:
        """Return None, since a kernel needs no model."""
        return None

    def keep(self, inputs: Any, output: Any) -> Any:
        """Return what to keep of an output for checking.

        Override it to copy an output whose memory the next shape reuses.
        """
        return output

    def sample(self, model: Any, inputs: list[Shape]) -> Sample:
        """Time each shape as a series of its own. The sample's time is the sum of one call at each shape."""
        outputs, series = [], {}
        for shape in inputs:
            milliseconds, output = self._time_calls(model, shape)
            series[shape.name] = [milliseconds / shape.calls]
            outputs.append(self.keep(shape.inputs, output))
        return sum(call_ms for (call_ms,) in series.values()), outputs, series

    def _time_calls(self, model: Any, shape: Shape) -> tuple[float, Any]:
        """Return the total milliseconds of `shape.calls` consecutive calls, and the last output."""
        step, inputs = self.run_step, shape.inputs
        if shape.calls > 1:
            step(model, inputs)  # refills the caches that the last shape emptied, as in a bare loop
        started = self.clock.start()
        for _ in range(shape.calls):
            output = step(model, inputs)
        return self.clock.stop(started), output

    def observe(self, model: Any, inputs: list[Shape]) -> Ran:
        """Choose the number of calls per sample for each shape, and return what really runs."""
        if len({shape.name for shape in inputs}) < len(inputs) or len({bool(shape.flops) for shape in inputs}) > 1:
            raise ValueError("the shapes need distinct names, and must all count flops or all count bytes")
        self._shapes = inputs
        for shape in inputs:
            self._calibrate_calls(model, shape)
        return self.runtime.observe(model, lambda: [self.run_step(model, shape.inputs) for shape in inputs])

    def _calibrate_calls(self, model: Any, shape: Shape) -> None:
        """Set `shape.calls` so that one sample of the shape takes about TARGET_SAMPLE_MS."""
        for _ in range(4):  # the clock's own cost inflates the first estimates
            needed = shape.calls * TARGET_SAMPLE_MS / max(self._time_calls(model, shape)[0], 1e-4)
            previous, shape.calls = shape.calls, min(math.ceil(needed), MAX_CALLS_PER_SAMPLE)
            if abs(shape.calls - previous) <= 0.1 * previous:
                break

    def check(self, model: Any, inputs: list[Shape], output: Any, v: Validator, final: bool) -> None:
        """Call `validate_result` for each shape, and add the shape's name to the names of its checks."""
        for shape, shape_output in zip(inputs, output, strict=True):
            first_new = len(v.checks)
            self.validate_result(model, shape.inputs, shape_output, v)
            for check in v.checks[first_new:]:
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
        # The bytes are left out, because they follow from the precision, which is already in the cell's id.
        return [(shape.name, shape.flops) for shape in inputs]

    def timed_inputs(self, inputs: list[Shape]) -> list[TimedInput]:
        return []  # each shape has its own metric, which bears its name

    def energy_units(self) -> dict[str, float]:
        return {}
