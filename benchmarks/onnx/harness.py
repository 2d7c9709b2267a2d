"""A task on ONNX Runtime."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.state import Arrays, Infer, State
from veribench.benchmarks.export.usage_code import Write
from veribench.benchmarks.onnx import vitis
from veribench.benchmarks.onnx.backend import OnnxBackend
from veribench.benchmarks.onnx.model_cache import BATCH, model_for, sizes_of_free_axes
from veribench.benchmarks.onnx.plugin_providers import device_name, is_in_software
from veribench.benchmarks.onnx.session import (
    CUDA,
    call,
    feed,
    memory_of,
    open_session,
    outputs_of,
    placement,
    plain_feed,
    provider_chain,
    provider_for,
    start_device,
    threads_of,
)
from veribench.benchmarks.onnx.what_ran import executed_nodes, summary
from veribench.benchmarks.task.preparation import prepare_task
from veribench.benchmarks.task_harness import TaskHarness
from veribench.core.common import providers
from veribench.core.common.errors import Skip, UsageError
from veribench.core.common.notices import Caution
from veribench.core.common.precision import shares
from veribench.core.harness import Validator
from veribench.core.schema import Profile, Ran, Spec
from veribench.core.worker.arrays import arrays, shapes
from veribench.core.worker.runtime import Clock, Runtime, costliest, median_ms


class OnnxRuntime(Runtime):
    trace_suffix = ".json"

    def __init__(self, spec: Spec, prepared: State) -> None:
        super().__init__(spec)
        self._prepared = prepared
        start_device(spec)

    def clock(self, events: bool) -> Clock:
        return _BlockingClock()

    def observe(self, model: Any, step: Callable[[], object]) -> Ran:
        provider, work = provider_for(self.spec), self._prepared["work"]
        nodes = placement(model) or work["nodes"]
        if not nodes.get(provider):
            raise Skip(f"{provider} took none of the graph's nodes; they all ran on {', '.join(nodes)}")
        by_device: dict[str, float] = defaultdict(float)
        for name, count in nodes.items():
            by_device["cpu" if name == providers.CPU else self.spec.device] += count
        if provider == vitis.PROVIDER:
            by_device = vitis.nodes_by_device(provider_chain(self.spec, self._prepared["onnx"])[0][1]) or by_device
        is_narrowed = self.spec.precision_computed != self.spec.precision  # which the profile's types do not show
        hidden = work["opaque"] or not work["by_type"] or is_narrowed
        is_mostly_on_the_cpu = not hidden and work.get("share_on_the_cpu", 0) > 0.5  # of the multiply-adds
        # Where the work cannot be seen, the label is that of the graph handed over, or what its provider makes of that.
        return Ran(
            precision=self.spec.precision_computed if hidden else None,
            precision_shares=None if hidden else shares(work["by_type"]),
            weights=work.get("weights"),
            training_operators=self._prepared.get("training_operators") or None,
            device="cpu" if is_mostly_on_the_cpu else max(by_device, key=lambda name: by_device[name]),
            device_shares=shares(by_device),
            device_name=device_name(self.spec),
            provider=provider,
            provider_shares=shares(nodes),
            partitions=work["partitions"],
            cpu_operators=work["cpu_operators"] or None,
            threads=threads_of(model, self.spec, self._prepared["onnx"]),
            evidence="configured" if hidden or "tf32" in work["by_type"] or work.get("packs_weights") else "observed",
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
        return OnnxRuntime(self.spec, self.task.state)

    def prepare(self) -> dict[str, Any]:
        state = prepare_task(self.task, model_info(self.spec)) | model_for(self.task)
        state["work"] = summary(executed_nodes(state["onnx"], self.spec, self.task.inputs(), state["sizes"]), self.spec)
        state["work"]["follows_the_noise"] = self._how_it_follows_the_noise(state)
        return dict(state)

    def _how_it_follows_the_noise(self, state: State) -> str | None:
        """If other noise gives outputs of another size, it probably takes other work."""
        if not state["work"]["sizes_may_follow_values"] or not (other := self.task.other_noise()):
            return None
        session = open_session(state["onnx"], self.spec, state["sizes"])
        try:
            first, second = (
                shapes(session.run(None, plain_feed(session, rows))) for rows in (self.task.inputs(), other)
            )
        except Exception:  # the cell's own noise has just run, so the values matter
            return "other noise makes it fail"
        sizes = (["x".join(map(str, shape)) for shape in pair] for pair in zip(first, second, strict=False))
        return next((f"an output is {a} for this noise and {b} for other noise" for a, b in sizes if a != b), None)

    def load(self) -> Any:
        self.model_file = Path(self.task.state["onnx"])
        return open_session(self.task.state["onnx"], self.spec, self.task.state["sizes"])

    def at_batch(self, batch_size: int) -> Self:
        other, sizes = super().at_batch(batch_size), self.task.state["sizes"]
        other.task.state["sizes"] = sizes | ({BATCH: batch_size} if self.task.by_rows else {})
        return other

    def for_inputs(self, rows: Arrays) -> Self:
        other = super().for_inputs(rows)
        other.task.state["sizes"] = sizes_of_free_axes(Path(self.task.state["onnx"]), rows)
        return other

    def load_for_any_length(self) -> Any:
        if provider_for(self.spec) not in (providers.CPU, CUDA):  # others compile the graph for each shape
            return None
        session = open_session(self.task.state["onnx"], self.spec)
        shapes = {each.name: each.shape for each in session.get_inputs()}
        return None if isinstance(shapes[self.task.input_of_any_length][-1], int) else session

    def inference(self, model: Any) -> Infer:
        postprocess = self.task.postprocessor() or list
        return lambda rows: arrays(postprocess(model.run(None, plain_feed(model, rows))))

    def ways_to_ship(self) -> list[Write]:
        from veribench.benchmarks.onnx.export import ways_to_ship

        return ways_to_ship(self.task)

    def feed(self, model: Any, rows: Arrays) -> Any:
        return feed(model, rows, self.spec)

    def to_arrays(self, output: Any) -> Any:
        return outputs_of(output)

    def run_step(self, model: Any, inputs: Any) -> Any:
        return call(model, inputs)

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        super().validate_result(model, inputs, output, v)
        if how := self.task.state["work"].get("follows_the_noise"):
            detail = f"{how}, so this figure may not hold for real inputs"
            self.warnings.append(Caution.WORK_FOLLOWS_DATA.saying(f"{detail}; {self.task.asking_for_data()}"))
        if (computed := self.spec.precision_computed) != self.spec.precision:
            detail = f"{provider_for(self.spec)} computes an fp32 model in {computed}; this is a figure for {computed}"
            self.warnings.append(Caution.OTHER_PRECISION.saying(detail))
        if is_in_software(self.spec):
            self.warnings.append(Caution.CPU_ONLY.saying(f"{provider_for(self.spec)} found no device but the CPU"))
        if self.spec.is_int8 and not self.task.state["work"]["opaque"] and not self._works_behind_the_host:
            v.record("conversion_time_percent", self.task.state["work"]["conversion_time_percent"])

    @property
    def _works_behind_the_host(self) -> bool:
        """The profile then has the time to launch each operator. A compiled partition waits for its result."""
        return self.spec.device != "cpu" and not self.task.state["work"]["opaque"]

    def profile(self, model: Any, inputs: Any, trace: Path | None) -> Profile:
        rows = self.task.inputs()
        nodes = executed_nodes(self.task.state["onnx"], self.spec, rows, self.task.state["sizes"], trace)
        found = Profile(operators=costliest((node["operator"], node["ms"], 1) for node in nodes))
        found.times_launches = self._works_behind_the_host or None
        output = self.run_step(model, inputs)
        found.compute_ms = median_ms(self.clock, lambda: self.run_step(model, inputs))
        if memory_of(self.spec)[0] != "cpu":
            found.copy_in_ms = median_ms(self.clock, lambda: feed(model, rows, self.spec))
            found.copy_out_ms = median_ms(self.clock, lambda: self.to_arrays(output))
        elif self.spec.device == "cpu":
            found.copy_in_ms = found.copy_out_ms = 0
        return found
