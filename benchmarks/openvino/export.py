"""Exports an OpenVINO cell as an IR, with the code that runs it."""

import shutil
from functools import partial
from pathlib import Path

from veribench.benchmarks.converted_models import has_static_export, with_dynamic_axes
from veribench.benchmarks.export.usage_code import ExportedModel, ExportWriter
from veribench.benchmarks.onnx.model_cache import export_to_onnx
from veribench.benchmarks.openvino.compiled import compile_properties, openvino_device_name, read_model
from veribench.benchmarks.openvino.conversions import MODEL_FILE, convert_to_ir
from veribench.benchmarks.task import Task


def export_writers(task: Task, timed: Path) -> list[ExportWriter]:
    """Return the functions that can export the cell: with dynamic axes if they may work, and else as it was timed."""

    def write_with_dynamic_axes(folder: Path) -> ExportedModel:
        other = with_dynamic_axes(task)
        return _write(task, convert_to_ir(other, Path(export_to_onnx(other)["onnx"])), folder)

    as_timed = partial(_write, task, timed)
    return [write_with_dynamic_axes, as_timed] if has_static_export(task) else [as_timed]


def _write(task: Task, source: Path, folder: Path) -> ExportedModel:
    """Copy the IR at `source` into the folder, and return its code and its dynamic axes."""
    spec, timed, model = task.spec, task.inputs(), read_model(source)
    shutil.copyfile(source, folder / MODEL_FILE)
    if source.with_suffix(".bin").is_file():
        shutil.copyfile(source.with_suffix(".bin"), (folder / MODEL_FILE).with_suffix(".bin"))
    dynamic_axes = {
        name: [axis for axis, size in enumerate(port.partial_shape) if size.is_dynamic]
        for port in model.inputs
        for name in port.get_names() & timed.keys()
        if port.partial_shape.rank.is_static
    }
    lines, notes = ["import openvino as ov", f'model = ov.Core().read_model("{MODEL_FILE}")'], []
    if spec.device_kind == "npu":
        lines.append(f"model.reshape({ {name: list(rows.shape) for name, rows in timed.items()} })")
        dynamic_axes, notes = {}, ["An NPU takes only fixed shapes, which `reshape` sets."]
    lines += [
        f'compiled = ov.compile_model(model, "{openvino_device_name(spec.device)}", {compile_properties(spec)})',
        "def run(inputs):",
        "    return list(compiled(inputs).values())",
    ]
    return ExportedModel(lines, dynamic_axes, notes=notes)
