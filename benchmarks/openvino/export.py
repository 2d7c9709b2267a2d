"""Exports an OpenVINO cell as an IR, with the code that runs it."""

import shutil
from functools import partial
from pathlib import Path

from veribench.benchmarks.converted_models import has_fixed_export, with_open_axes
from veribench.benchmarks.export.usage_code import Way, Write
from veribench.benchmarks.onnx.model_cache import export_to_onnx
from veribench.benchmarks.openvino.compiled import openvino_device_name, read, settings_for
from veribench.benchmarks.openvino.conversions import MODEL, convert_to_ir
from veribench.benchmarks.task import Task


def export_writers(task: Task, timed: Path) -> list[Write]:
    """Return the functions that can export the cell: with dynamic axes if they may work, and else as it was timed."""

    def with_dynamic_axes(folder: Path) -> Way:
        other = with_open_axes(task)
        return _write(task, convert_to_ir(other, Path(export_to_onnx(other)["onnx"])), folder)

    as_timed = partial(_write, task, timed)
    return [with_dynamic_axes, as_timed] if has_fixed_export(task) else [as_timed]


def _write(task: Task, source: Path, folder: Path) -> Way:
    """Copy the IR at `source` into the folder, and return its code and its dynamic axes."""
    spec, timed, model = task.spec, task.inputs(), read(source)
    shutil.copyfile(source, folder / MODEL)
    if source.with_suffix(".bin").is_file():
        shutil.copyfile(source.with_suffix(".bin"), (folder / MODEL).with_suffix(".bin"))
    open_axes = {
        name: [axis for axis, size in enumerate(port.partial_shape) if size.is_dynamic]
        for port in model.inputs
        for name in port.get_names() & timed.keys()
        if port.partial_shape.rank.is_static
    }
    lines, notes = ["import openvino as ov", f'model = ov.Core().read_model("{MODEL}")'], []
    if spec.device_kind == "npu":
        lines.append(f"model.reshape({ {name: list(rows.shape) for name, rows in timed.items()} })")
        open_axes, notes = {}, ["An NPU takes only fixed shapes, which `reshape` sets."]
    lines += [
        f'compiled = ov.compile_model(model, "{openvino_device_name(spec.device)}", {settings_for(spec)})',
        "def run(inputs):",
        "    return list(compiled(inputs).values())",
    ]
    return Way(lines, open_axes, notes=notes)
