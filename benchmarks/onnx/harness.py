"""Runs any workload that has a task on ONNX Runtime. To run one alone, give --model or --use-case."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from veribench.benchmarks.base.int8_repair import QuantizedGraph
from veribench.benchmarks.base.state import Arrays, Infer, State
from veribench.benchmarks.converted_models import is_torch_model
from veribench.benchmarks.export.usage_code import ExportWriter
from veribench.benchmarks.onnx import vitis
from veribench.benchmarks.onnx.inspection import (
    count_nodes,
    executed_nodes,
    optimised_outputs,
    profiled_runs,
    summarize_nodes,
)
from veribench.benchmarks.onnx.layer_names import LayerNames
from veribench.benchmarks.onnx.model_cache import BATCH, dynamic_axis_sizes, export_to_onnx, prepare_onnx_file
from veribench.benchmarks.onnx.plugin_providers import device_name, fell_back_to_cpu
from veribench.benchmarks.onnx.session import (
    CUDA,
    bind_outputs_to_torch,
    feed,
    feed_dict,
    io_device,
    nodes_by_provider,
    open_session,
    output_arrays,
    provider_chain,
    provider_for,
    run_session,
    session_threads,
    start_device,
)
from veribench.benchmarks.task.timed_texts import typical_inputs
from veribench.benchmarks.task_harness import TaskHarness
from veribench.core.common import providers
from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.common.precision import shares
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Profile, Ran, Spec
from veribench.core.schema.profile import Work
from veribench.core.worker.arrays import arrays, shapes
from veribench.core.worker.profiling import GraphCall, profiled_calls
from veribench.core.worker.runtime import Clock, RuntimeAdapter, SynchronisedClock, median_ms


class OnnxRuntime(RuntimeAdapter):
    """Gives a round its clock, and reads back which provider and types ONNX Runtime really used."""

    trace_suffix = ".json"

    def __init__(self, spec: Spec, prepared: State) -> None:
        super().__init__(spec)
        self._prepared = prepared
        start_device(spec)

    def clock(self, events: bool) -> Clock:
        return _BlockingClock()

    def observe(self, model: Any, step: Callable[[], object]) -> Ran:
        provider, work = provider_for(self.spec), self._prepared["work"]
        nodes = nodes_by_provider(model) or work["nodes"]
        if not nodes.get(provider):
            raise Skip(f"{provider} took none of the graph's nodes; they all ran on {', '.join(nodes)}")
        by_device: dict[str, float] = defaultdict(float)
        for name, count in nodes.items():
            by_device["cpu" if name == providers.CPU else self.spec.device] += count
        if provider == vitis.PROVIDER:
            by_device = vitis.nodes_by_device(provider_chain(self.spec, self._prepared["onnx"])[0][1]) or by_device
        is_narrowed = self.spec.compute_precision != self.spec.precision  # the profile does not show this
        is_hidden = work["opaque"] or not work["by_type"] or is_narrowed
        is_mostly_on_the_cpu = not is_hidden and work.get("share_on_the_cpu", 0) > 0.5  # of the multiply-adds
        # Where the work cannot be seen, the label is that of the graph handed over, or what its provider makes of that.
        return Ran(
            precision=self.spec.compute_precision if is_hidden else None,
            precision_shares=None if is_hidden else shares(work["by_type"]),
            weights=work.get("weights"),
            training_operators=self._prepared.get("training_operators") or None,
            device="cpu" if is_mostly_on_the_cpu else max(by_device, key=lambda name: by_device[name]),
            device_shares=shares(by_device),
            device_name=device_name(self.spec),
            provider=provider,
            provider_shares=shares(nodes),
            partitions=work["partitions"],
            cpu_operators=work["cpu_operators"] or None,
            threads=session_threads(model, self.spec, self._prepared["onnx"]),
            evidence="configured"
            if is_hidden or "tf32" in work["by_type"] or work.get("packs_weights")
            else "observed",
        )


class _BlockingClock(Clock):
    """The host's clock. Torch's events do not bracket ONNX Runtime's stream, but its `run` waits for the device."""

    name = "synchronised"


class OnnxHarness(TaskHarness):
    """Converts a task's model to an ONNX file in the cell's precision, and calls it through a session."""

    framework = "onnx"

    @cached_property
    def runtime(self) -> RuntimeAdapter:
        return OnnxRuntime(self.spec, self.task.state)

    def prepare_for_runtime(self) -> None:
        self.task.state |= prepare_onnx_file(self.task)
        state = self.task.state
        inputs = self.task.inputs()
        nodes = executed_nodes(state["onnx"], self.spec, inputs, self._fixed_sizes)
        state["work"] = summarize_nodes(nodes, self.spec)
        if "timed_texts" in state:
            try:
                inputs = typical_inputs(self.task)
                nodes = executed_nodes(state["onnx"], self.spec, inputs, self._fixed_sizes)
            except Exception:  # The round says why the model does not take the user's batches.
                nodes = []
        counted = count_nodes(
            nodes, self.spec, lambda spec: executed_nodes(state["onnx"], spec, inputs, self._fixed_sizes)
        )
        state["work"]["counted"] = counted and counted.to_dict()
        state["work"]["follows_the_noise"] = self._dependence_on_values(state)

    def _dependence_on_values(self, state: State) -> str | None:
        """Return evidence, in words, that the model's work depends on the values of its random inputs, or None.

        If other random inputs give outputs of another size, they probably take a different amount of work.
        """
        other_inputs = self.task.second_random_batch() if state["work"]["sizes_may_follow_values"] else None
        if not other_inputs:
            return None
        session = open_session(state["onnx"], self.spec, state["sizes"])
        try:
            timed_shapes = shapes(session.run(None, feed_dict(session, self.task.inputs())))
            other_shapes = shapes(session.run(None, feed_dict(session, other_inputs)))
        except Exception:  # the cell's own inputs have just run, so the values matter
            return "other noise makes it fail"
        for timed, other in zip(timed_shapes, other_shapes, strict=False):
            if timed != other:
                first, second = "x".join(map(str, timed)), "x".join(map(str, other))
                return f"an output is {first} for this noise and {second} for other noise"
        return None

    def load(self) -> Any:
        self.model_file = Path(self.task.state["onnx"])
        return open_session(self.task.state["onnx"], self.spec, self._fixed_sizes)

    @property
    def _fixed_sizes(self) -> dict[str, int]:
        """The sizes to which the session fixes the graph's named axes."""
        return {} if self.task.times_dynamic_shapes else self.task.state["sizes"]

    def with_batch_size(self, batch_size: int) -> Self:
        other, sizes = super().with_batch_size(batch_size), self.task.state["sizes"]
        other.task.state["sizes"] = sizes | ({BATCH: batch_size} if self.task.has_independent_rows else {})
        return other

    def with_inputs(self, rows: Arrays) -> Self:
        other = super().with_inputs(rows)
        other.task.state["sizes"] = dynamic_axis_sizes(Path(self.task.state["onnx"]), rows)
        return other

    def load_with_dynamic_shapes(self) -> Any:
        compiles_each_shape = provider_for(self.spec) not in (providers.CPU, CUDA)
        if compiles_each_shape and not self.task.times_dynamic_shapes:
            return None
        session = open_session(self.task.state["onnx"], self.spec)
        input_shapes = {arg.name: arg.shape for arg in session.get_inputs()}
        return None if isinstance(input_shapes[self.task.variable_length_input][-1], int) else session

    def inference_function(self, model: Any) -> Infer:
        postprocess = self._postprocess or list
        return lambda rows: arrays(postprocess(model.run(None, feed_dict(model, rows))))

    def export_writers(self) -> list[ExportWriter]:
        from veribench.benchmarks.onnx.export import export_writers

        return export_writers(self.task)

    def quantized_graph(self) -> contextlib.AbstractContextManager[QuantizedGraph]:
        from veribench.benchmarks.onnx.repair import quantized_graph

        return quantized_graph(self.task, self._unconverted_file())

    def _unconverted_file(self) -> Path:
        return Path(export_to_onnx(self.task)["onnx"] if is_torch_model(self.task) else self.spec.source)

    def feed(self, model: Any, rows: Arrays) -> Any:
        fed = feed(model, rows, self.spec)
        return (fed, bind_outputs_to_torch(model, fed, self.spec)) if self._postprocess else fed

    def make_clock(self) -> Clock:
        memory, index = io_device(self.spec)
        if not self._postprocess or memory != "cuda":
            return super().make_clock()
        import torch

        # The postprocessor runs on torch's stream, which ONNX Runtime does not wait for.
        return SynchronisedClock(lambda: torch.cuda.synchronize(index))

    def to_arrays(self, output: Any) -> Any:
        return arrays(output) if self._postprocess else output_arrays(output)

    def run_step(self, model: Any, inputs: Any) -> Any:
        if not self._postprocess:
            return run_session(model, inputs)
        binding, outputs = inputs
        model.run_with_iobinding(binding)
        return self._postprocess(list(outputs))

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        super().validate_result(model, inputs, output, v)
        if dependence := self.task.state["work"].get("follows_the_noise"):
            detail = f"{dependence}, so this figure may not hold for real inputs"
            self.warnings.append(WarningKind.DATA_DEPENDENT_WORK.message(f"{detail}; {self.task.real_data_advice()}"))
        if (computed := self.spec.compute_precision) != self.spec.precision:
            detail = f"{provider_for(self.spec)} computes an fp32 model in {computed}; this is a figure for {computed}"
            self.warnings.append(WarningKind.PRECISION_MISMATCH.message(detail))
        if fell_back_to_cpu(self.spec):
            self.warnings.append(WarningKind.CPU_ONLY.message(f"{provider_for(self.spec)} found no device but the CPU"))
        if self.spec.is_int8 and not self.task.state["work"]["opaque"] and not self._runs_asynchronously:
            v.record("conversion_time_percent", self.task.state["work"]["conversion_time_percent"])

    @property
    def _runs_asynchronously(self) -> bool:
        """Whether the device computes after each operator's call has returned.

        The profile then holds only the time to launch each operator. A compiled partition waits for its result.
        """
        return self.spec.device != "cpu" and not self.task.state["work"]["opaque"]

    def count_work(self, model: Any, inputs: Any) -> list[Work]:
        counted = self.task.state["work"]["counted"]
        return [Work.model_validate(counted)] if counted else []

    def _name_layers(self, nodes: list[str]) -> dict[str, list[str]]:
        """Return the user's layers that each executed node computes. The unconverted file names them."""
        outputs = optimised_outputs(self.task.state["onnx"], self.spec, self._fixed_sizes)
        names = LayerNames(self._unconverted_file())
        return names.group({name: [name] if name in names else outputs.get(name, [name]) for name in nodes})

    def profile(self, model: Any, inputs: Any, trace: Path | None) -> Profile:
        rows = typical_inputs(self.task)
        runs = profiled_runs(self.task.state["onnx"], self.spec, rows, self._fixed_sizes, profiled_calls(), trace)
        calls = [
            GraphCall([(node["outermost"], node["operator"], node["ms"]) for node in nodes], ms) for nodes, ms in runs
        ]
        output = self.run_step(model, inputs)
        profile = self.profile_graph(model, inputs, calls, None if self._runs_asynchronously else self._name_layers)
        if io_device(self.spec)[0] != "cpu":
            profile.copy_in_ms = median_ms(self.clock, lambda: feed(model, rows, self.spec))
            profile.copy_out_ms = median_ms(self.clock, lambda: self.to_arrays(output))
        return profile


if __name__ == "__main__":
    run_main(OnnxHarness, build_base_parser(__doc__))
