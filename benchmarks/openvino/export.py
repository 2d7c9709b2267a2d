"""An IR that works elsewhere."""

import shutil
from functools import partial
from pathlib import Path

from veribench.benchmarks.export.usage_code import Way, Write
from veribench.benchmarks.onnx.model_cache import exported, with_open_axes
from veribench.benchmarks.openvino.compiled import its_name, read, settings_for
from veribench.benchmarks.openvino.conversions import MODEL, ir_for
from veribench.benchmarks.task.task import Task
from veribench.utils.config import registry


def ways_to_ship(task: Task, timed: Path) -> list[Write]:
    def reopened(folder: Path) -> Way:
        other = with_open_axes(task)
        return _write(task, ir_for(other, Path(exported(other)["onnx"])), folder)

    is_a_fixed_export = not task.by_rows and registry().loaders[task.state["loader"]].is_torch
    return [*([reopened] if is_a_fixed_export else []), partial(_write, task, timed)]


def _write(task: Task, source: Path, folder: Path) -> Way:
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
        f'compiled = ov.compile_model(model, "{its_name(spec.device)}", {settings_for(spec)})',
        "def run(inputs):",
        "    return list(compiled(inputs).values())",
    ]
    return Way(lines, open_axes, notes=notes)
