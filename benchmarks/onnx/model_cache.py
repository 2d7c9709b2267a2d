"""Makes and caches a cell's ONNX file: exported from torch if need be, and then converted to the cell's precision."""

import copy
import json
from pathlib import Path
from typing import Any

from veribench.benchmarks.base import int8_recipes
from veribench.benchmarks.base.state import FACTS_FILE, Arrays, State, read_facts
from veribench.benchmarks.converted_models import (
    cached_conversion,
    code_digest,
    conversion_for,
    is_torch_model,
    sizes_on_disk,
)
from veribench.benchmarks.onnx.conversions import CONVERSIONS
from veribench.benchmarks.onnx.files import MAX_FILE_BYTES, is_ort_format, load_with_weights, onnx_files
from veribench.benchmarks.onnx.graph_reader import load_without_weights
from veribench.benchmarks.task import Task
from veribench.benchmarks.task.export import DynamicAxes
from veribench.core.common.cache import cached_folder, content_digest, package_versions
from veribench.core.common.errors import Failure
from veribench.core.common.providers import default_provider
from veribench.core.worker.faults import describe_root_cause
from veribench.utils.machine.cpu import int8_saturates

import numpy as np

MODEL_FILE = "model.onnx"
BATCH = "batch"


def export_to_onnx(task: Task) -> State:
    """Export the task's torch model to ONNX in fp32, unless that is cached. Return its entries for the task's state."""
    path = cached_folder("onnx", _export_key(task), lambda folder: _export(task, folder)) / MODEL_FILE
    return read_facts(path.parent) | _file_facts(path) | {"sizes": _dynamic_sizes(task, path)}


def _dynamic_sizes(task: Task, path: Path) -> dict[str, int]:
    """Return the size, in this cell, of each axis that the export has left dynamic."""
    if not (task.has_independent_rows or task.state.get("opens_its_axes")):
        return {}
    return dynamic_axis_sizes(path, task.inputs())


def dynamic_axis_sizes(path: Path, inputs: Arrays) -> dict[str, int]:
    """Return the size that these inputs give each axis that the graph names."""
    values = [] if is_ort_format(path) else load_without_weights(path).graph.input
    return {
        dim.dim_param: size
        for value in values
        if value.name in inputs
        for dim, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=False)
        if dim.dim_param
    }


def prepare_onnx_file(task: Task) -> State:
    """Make the file that ONNX Runtime runs for the cell, and return its entries for the task's state.

    They hold its path, its size on disk, the sizes of its named axes and any int8 recipe.
    """
    state = _in_cell_precision(task)
    if (task.spec.provider or default_provider(task.spec.device_kind, ())) == "CoreMLExecutionProvider":
        state["onnx"] = str(_in_one_file(Path(state["onnx"])))
    return state


def _in_one_file(path: Path) -> Path:
    """Return a copy of the model with its weights inside, if it fits. CoreML crashes on weights in another file."""
    import onnx

    if len(files := onnx_files(path)) == 1 or sum(file.stat().st_size for file in files) >= MAX_FILE_BYTES:
        return path
    return (
        cached_folder("onnx", content_digest(files), lambda to: onnx.save(load_with_weights(path), to / MODEL_FILE))
        / MODEL_FILE
    )


def _in_cell_precision(task: Task) -> State:
    """Return the state's entries for the model in the cell's precision, converting it unless that is cached."""
    spec = task.spec
    state = export_to_onnx(task) if is_torch_model(task) else _users_file(task)
    is_needed = spec.precision_info.is_quantized or spec.precision_info.storage != "fp32"
    convert = conversion_for(task, CONVERSIONS, is_needed)
    if not convert:
        return state
    source = Path(state["onnx"])
    key = [*_export_key(task), spec.precision, code_digest(convert), package_versions("onnxruntime", "onnxruntime-gpu")]
    if spec.is_int8:
        key += [int8_saturates(), int8_recipes.user_int8_options(spec)]
    if spec.precision_info.needs_calibration:
        key += [task.state.get("inputs_digest"), spec.provider]
    path, facts = cached_conversion("onnx", key, MODEL_FILE, lambda target: convert(source, target, task))
    return state | facts | _file_facts(path)


def _users_file(task: Task) -> State:
    return _file_facts(Path(task.spec.source)) | {"sizes": task.state["sizes"]}


def _export_key(task: Task) -> list[Any]:
    """Return everything that decides the fp32 export, for the key of the cache."""
    key = [task.identity(), task.spec.variant, package_versions("onnx", "onnxscript"), task.dynamic_axes]
    return key if task.has_independent_rows else [*key, task.state["inputs"], task.state.get("opens_its_axes")]


def _file_facts(path: Path) -> State:
    return sizes_on_disk(onnx_files(path)) | {"onnx": str(path)}


def _export(task: Task, folder: Path) -> None:
    """Export the module into the folder, with the most dynamic axes that the exporter accepts."""
    from veribench.benchmarks.base import variants

    import torch

    module, (*preferred_axes, fallback_axes) = task.shared_module(), task.export.dynamic_axes_to_try()
    if task.spec.variant != "eager":
        example = list(map(torch.from_numpy, _example_inputs(task, fallback_axes).values()))
        module = variants.apply(variants.make_variant(task.spec), copy.deepcopy(module), example)
    for axes in preferred_axes:
        try:
            program = _export_program(task, module, _example_inputs(task, axes), axes)
            break
        except Failure as error:
            print(f"With the dynamic axes {axes}, {error}")
    else:
        program = _export_program(task, module, _example_inputs(task, fallback_axes), fallback_axes)
    program.save(folder / MODEL_FILE, external_data=True)
    (folder / FACTS_FILE).write_text(json.dumps({"parameters": sum(p.numel() for p in module.parameters())}))


def _example_inputs(task: Task, dynamic_axes: DynamicAxes) -> Arrays:
    """Return inputs to export with. Their batch has at least two rows, since torch takes a size of 1 as fixed."""
    if task.has_independent_rows or task.batch_size > 1:
        return task.inputs(batch_size=2)
    batch_axes = [next((axis for axis, name in axes.items() if name == BATCH), None) for axes in dynamic_axes]
    pairs = zip(task.inputs().items(), batch_axes, strict=True)
    return {name: rows if axis is None else np.repeat(rows, 2, axis) for (name, rows), axis in pairs}


def _export_program(task: Task, module: Any, inputs: Arrays, axes: DynamicAxes) -> Any:
    """Return the module's export to ONNX with these dynamic axes. Raise Failure if the exporter fails."""
    import torch

    example, shapes = tuple(map(torch.from_numpy, inputs.values())), torch.export.ShapesCollection()
    for tensor, dynamic_axes in zip(example, axes, strict=True):
        # The batch must be dynamic. Any other axis is dynamic only if the model allows it.
        shapes[tensor] = {
            n: torch.export.Dim.DYNAMIC if name == BATCH else torch.export.Dim.AUTO for n, name in dynamic_axes.items()
        }
    dynamic = shapes.dynamic_shapes(module, example) if any(axes) else None
    try:
        program = torch.onnx.export(
            module, example, dynamo=True, dynamic_shapes=dynamic, input_names=list(inputs), verbose=False
        )
    except torch.onnx.errors.OnnxExporterError as error:
        raise Failure(f"the export to ONNX failed: {describe_root_cause(error)}") from error
    assert program is not None
    _name_axes_and_outputs(program.model.graph, axes, task.export.names_of_outputs(len(program.model.graph.outputs)))
    return program


def _name_axes_and_outputs(graph: Any, axes: DynamicAxes, outputs: list[str]) -> None:
    """Give readable names to axes and outputs. Torch calls an axis s77, and names an output for its last operator."""
    names = {
        str(value.shape[axis]): name
        for value, dynamic_axes in zip(graph.inputs, axes, strict=True)
        for axis, name in dynamic_axes.items()
        if not isinstance(value.shape[axis], int)
    }
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    for value in (value for value in values if value.shape is not None):
        value.shape = type(value.shape)(
            [dim if isinstance(dim, int) else names.get(str(dim), dim) for dim in value.shape]
        )
    for value, name in zip(graph.outputs, outputs, strict=True):
        if value.producer() and value.name != name:
            for namesake in (other for other in values if other.name == name and other.producer()):
                namesake.name = f"{name}_inner"
            value.name = f"{name}_out" if any(graph_input.name == name for graph_input in graph.inputs) else name
