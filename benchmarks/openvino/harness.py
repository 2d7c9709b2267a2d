"""Runs any workload that has a task on OpenVINO. To run one alone, give --model or --use-case."""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from veribench.benchmarks.array_harness import ArrayHarness, Arrays, build_base_parser, run_main
from veribench.benchmarks.base.int8_repair import QuantizedGraph
from veribench.benchmarks.converted_models import sizes_on_disk
from veribench.benchmarks.export.usage_code import ExportWriter
from veribench.benchmarks.onnx.layer_names import LayerNames
from veribench.benchmarks.openvino.compiled import (
    compile_model_for_cell,
    make_infer_request,
    read_model,
    set_inputs,
    with_shapes_of,
)
from veribench.benchmarks.openvino.conversions import convert_to_ir
from veribench.benchmarks.openvino.inspection import (
    conversion_time_percent,
    count_work,
    observe_compiled_model,
    original_layers,
    timed_layers,
)
from veribench.benchmarks.task.timed_texts import typical_inputs
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator
from veribench.core.schema import Profile, Ran
from veribench.core.schema.profile import Work
from veribench.core.worker.profiling import GraphCall, profiled_calls
from veribench.utils.machine.cpu import describe_cpu, has_native_support


class OpenVinoHarness(ArrayHarness):
    """Converts a task's model to an OpenVINO IR, and calls it through an inference request."""

    framework = "openvino"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.runtime.trace_suffix = ".json"

    def convert(self) -> Path:
        path = convert_to_ir(self.task, self.model_path)
        self.task.state |= sizes_on_disk([file for file in (path, path.with_suffix(".bin")) if file.is_file()])
        if self.spec.is_int8:
            _, ((layers, _),) = self._timed_layers(path, range(1))
            self.task.state["work"] = {"conversion_time_percent": conversion_time_percent(layers)}
        return path

    def load(self) -> Any:
        return compile_model_for_cell(
            self.model_path, self.spec, self.task.inputs(), variable_length=self.task.times_dynamic_shapes
        )

    def load_with_dynamic_shapes(self) -> Any:
        ports = [
            port for port in read_model(self.model_path).inputs if self.task.variable_length_input in port.get_names()
        ]
        compiles_each_shape = self.spec.device != "cpu" and not self.task.times_dynamic_shapes
        if compiles_each_shape or not ports or ports[0].partial_shape[-1].is_static:
            return None
        return compile_model_for_cell(self.model_path, self.spec, self.task.inputs(), variable_length=True)

    def feeder(self, model: Any) -> Callable[[Arrays], Any]:
        request = self.feed(model, self.task.inputs())  # one request serves every batch, since making one is slow

        def feed(rows: Arrays) -> Any:
            set_inputs(request, rows)
            return request

        return feed

    def export_writers(self) -> list[ExportWriter]:
        from veribench.benchmarks.openvino.export import export_writers

        return export_writers(self.task, self.model_path)

    def quantized_graph(self) -> contextlib.AbstractContextManager[QuantizedGraph]:
        from veribench.benchmarks.openvino.repair import FakeQuantizeGraph

        source = Path(self.task.state.get("onnx") or self.spec.source)
        return contextlib.nullcontext(FakeQuantizeGraph(self.task, source))

    def feed(self, model: Any, rows: Arrays) -> Any:
        request = make_infer_request(model, rows)
        self._is_stateful = bool(request.query_state())
        return request

    def infer(self, model: Any, inputs: Any) -> list[Any]:
        if self._is_stateful:  # without a reset, each call would continue the last, with another answer and more work
            inputs.reset_state()
        return list(inputs.infer(share_outputs=True).values())

    def observe(self, model: Any, inputs: Any) -> Ran:
        ran, compute = observe_compiled_model(model, self.spec), self.spec.precision_info.compute
        # On most CPUs without a half precision OpenVINO computes in fp32, but with AVX-512 it emulates bf16.
        is_half = ran.device == "cpu" and compute in ("fp16", "bf16") and compute in (ran.precision_shares or {})
        if is_half and not has_native_support(describe_cpu(), compute):
            self.warnings.append(WarningKind.EMULATED_PRECISION.message(f"this CPU has no native {compute}"))
        return ran

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        super().validate_result(model, inputs, output, v)
        for name, value in self.task.state.get("work", {}).items():
            v.record(name, value)

    def count_work(self, model: Any, inputs: Any) -> list[Work]:
        rows = typical_inputs(self.task)
        compiled = compile_model_for_cell(self.model_path, self.spec, rows) if self.task.times_dynamic_shapes else model
        work = count_work(with_shapes_of(read_model(self.model_path), rows), compiled)
        return [work] if work else []

    def profile(self, model: Any, inputs: Any, trace: Path | None) -> Profile:
        compiled, timings = self._timed_layers(self.model_path, profiled_calls())
        if trace:
            trace.write_text(json.dumps(_chrome_trace(timings[-1][0])))
        calls = [
            GraphCall([(each.node_name, each.node_type, 1000 * each.real_time.total_seconds()) for each in layers], ms)
            for layers, ms in timings
        ]
        source, originals = Path(self.task.state.get("onnx") or self.spec.source), original_layers(compiled)
        names = LayerNames(source if source.suffix == ".onnx" else None)
        # A GPU's and an NPU's copies happen inside the call, and cannot be timed apart.
        return self.profile_graph(
            model, inputs, calls, lambda nodes: names.group({name: originals.get(name) or [name] for name in nodes})
        )

    def _timed_layers(self, path: Path, calls: Iterable[object]) -> tuple[Any, list[tuple[list[Any], float]]]:
        """Return the model compiled for profiling, and its layers and its time in each of the `calls`."""
        rows = typical_inputs(self.task)
        compiled = compile_model_for_cell(
            path, self.spec, rows, profile=True, variable_length=self.task.times_dynamic_shapes
        )
        return compiled, timed_layers(make_infer_request(compiled, rows), calls)


def _chrome_trace(layers: list[Any]) -> list[dict[str, Any]]:
    """Return the layers as events of a Chrome trace. OpenVINO gives durations but no starts, so they lie end to end."""
    events, start = [], 0.0
    for layer in layers:
        duration = 1e6 * layer.real_time.total_seconds()
        details = {"layer": layer.node_name, "kernel": layer.exec_type}
        events.append(
            {"name": layer.node_type, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": duration, "args": details}
        )
        start += duration
    return events


if __name__ == "__main__":
    run_main(OpenVinoHarness, build_base_parser(__doc__))
