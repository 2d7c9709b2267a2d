"""A task on ONNX Runtime."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.onnx import providers
from veribench.benchmarks.onnx.backend import OnnxBackend
from veribench.benchmarks.onnx.export import BATCH, exported
from veribench.benchmarks.onnx.session import bind, open_session, placement, provider_for
from veribench.benchmarks.onnx.work import profile_work
from veribench.benchmarks.tasks.harness import TaskHarness
from veribench.benchmarks.tasks.task import Arrays
from veribench.core.errors import Skip, UsageError
from veribench.core.harness import Validator
from veribench.core.measure.clock import Clock
from veribench.core.measure.runtime import Runtime
from veribench.core.precision import shares
from veribench.core.schema import Ran, Spec


class OnnxRuntime(Runtime):
    def __init__(self, spec: Spec, work: dict[str, Any]) -> None:
        super().__init__(spec)
        self._work = work

    def clock(self, events: bool) -> Clock:
        return _BlockingClock()

    def observe(self, model: Any, step: Callable[[], object]) -> Ran:
        provider, work = provider_for(self.spec), self._work
        nodes = placement(model) or work["nodes"]
        if not nodes.get(provider):
            raise Skip(f"{provider} took none of the graph's nodes; they all ran on {', '.join(nodes)}")
        by_device: dict[str, float] = {}
        for name, count in nodes.items():
            device = "cpu" if name == providers.CPU else self.spec.device
            by_device[device] = by_device.get(device, 0) + count
        hidden = work["opaque"] or not work["by_type"]
        return Ran(
            precision=self.spec.precision if hidden else None,
            precision_shares=None if hidden else shares(work["by_type"]),
            device=max(by_device, key=lambda name: by_device[name]),
            device_shares=shares(by_device),
            provider=provider,
            threads=model.get_session_options().intra_op_num_threads,
            evidence="configured" if hidden or "tf32" in work["by_type"] else "observed",
        )


class _BlockingClock(Clock):
    """Torch's events do not bracket ONNX Runtime's stream, but its `run` waits for the device."""

    name = "synchronised"


class OnnxHarness(TaskHarness):
    framework = "onnx"

    @classmethod
    def complete(cls, spec: Spec, script_args: list[str]) -> Spec:
        if spec.precision not in OnnxBackend.precisions:
            raise UsageError(f"ONNX Runtime runs {', '.join(OnnxBackend.precisions)}, not {spec.precision}.")
        return super().complete(spec, script_args)

    @cached_property
    def runtime(self) -> Runtime:
        return OnnxRuntime(self.spec, self.prepared["work"])

    def prepare(self) -> dict[str, Any]:
        state = super().prepare()
        path = exported(self.task, self.spec.precision)
        sizes = {BATCH: self.batch_size}
        work = profile_work(str(path), self.spec, self.task.inputs(), sizes)
        return state | {"onnx": str(path), "sizes": sizes, "work": work}

    def load(self) -> Any:
        return open_session(self.prepared["onnx"], self.spec, self.prepared["sizes"])

    def feed(self, model: Any, rows: Arrays) -> Any:
        return bind(model, rows, self.spec)

    def to_arrays(self, output: Any) -> Any:
        return output.copy_outputs_to_cpu()

    def run_step(self, model: Any, inputs: Any) -> Any:
        model.run_with_iobinding(inputs)
        return inputs

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        super().validate_result(model, inputs, output, v)
        path = Path(self.prepared["onnx"])
        weights = path.with_name(f"{path.name}.data").stat().st_size
        v.record("weights_gb", weights / 1e9)
        v.record("disk_gb", (weights + path.stat().st_size) / 1e9)
