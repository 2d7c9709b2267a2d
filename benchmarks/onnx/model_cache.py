"""The ONNX file for a cell: exported from torch where need be, then converted to its precision."""

import copy
import json
from pathlib import Path
from typing import Any

from veribench.benchmarks.base import int8_recipes
from veribench.benchmarks.base.state import FACTS, Arrays, State, read_facts
from veribench.benchmarks.onnx.conversions import CONVERSIONS
from veribench.benchmarks.onnx.files import LARGEST_FILE_BYTES, is_ort_format, load_whole, onnx_files
from veribench.benchmarks.onnx.skeleton import load_skeleton
from veribench.benchmarks.task.export import FreeAxes
from veribench.benchmarks.task.task import Task
from veribench.core.common.cache import cached_folder, content_digest, versions
from veribench.core.common.errors import Failure
from veribench.core.common.providers import default_provider
from veribench.core.worker.faults import real_cause
from veribench.utils.config import registry
from veribench.utils.machine.cpu import int8_saturates

import numpy as np

MODEL = "model.onnx"
BATCH = "batch"


def exported(task: Task) -> State:
    """The fp32 export of a torch model."""
    path = cached_folder("onnx", _key(task), lambda folder: _export(task, folder)) / MODEL
    return read_facts(path.parent) | _described(path) | {"sizes": _sizes(task, path)}


def _sizes(task: Task, path: Path) -> dict[str, int]:
    """Of the axes that the export has left free, in this cell."""
    if not (task.by_rows or task.state.get("opens_its_axes")):
        return {}
    return sizes_of_free_axes(path, task.inputs())


def sizes_of_free_axes(path: Path, inputs: Arrays) -> dict[str, int]:
    """Return the size that these inputs give each axis that the graph names."""
    values = [] if is_ort_format(path) else load_skeleton(path).graph.input
    return {
        dim.dim_param: size
        for value in values
        if value.name in inputs
        for dim, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=False)
        if dim.dim_param
    }


def model_for(task: Task) -> State:
    """The file in the cell's precision, the sizes of its named dimensions, and what is known of its size."""
    state = _in_its_precision(task)
    if (task.spec.provider or default_provider(task.spec.device_kind, ())) == "CoreMLExecutionProvider":
        state["onnx"] = str(_in_one_file(Path(state["onnx"])))
    return state


def _in_one_file(path: Path) -> Path:
    """CoreML's provider crashes on weights that lie beside the graph."""
    import onnx

    if len(files := onnx_files(path)) == 1 or sum(file.stat().st_size for file in files) >= LARGEST_FILE_BYTES:
        return path
    return cached_folder("onnx", content_digest(files), lambda to: onnx.save(load_whole(path), to / MODEL)) / MODEL


def _in_its_precision(task: Task) -> State:
    spec = task.spec
    if registry().loaders[task.state["loader"]].is_torch:
        state = exported(task)
    else:
        state = _described(Path(spec.source)) | {"sizes": task.state["sizes"]}
    if not task.converts or spec.precision not in CONVERSIONS:
        return state
    source, convert = Path(state["onnx"]), CONVERSIONS[spec.precision]
    key = [*_key(task), spec.precision, versions("onnxruntime", "onnxruntime-gpu")]
    if spec.is_int8:
        key += [int8_saturates(), int8_recipes.chosen(spec)]
    if spec.precision == "int8":
        key += [task.state.get("inputs_digest"), spec.provider]

    def build(folder: Path) -> None:
        recipe = convert(source, folder / MODEL, task)
        (folder / FACTS).write_text(json.dumps({"recipe": recipe.to_dict()} if recipe else {}))

    folder = cached_folder("onnx", key, build)
    return state | read_facts(folder) | _described(folder / MODEL)


def with_open_axes(task: Task) -> Task:
    """The same task, whose export is for shipping."""
    return type(task)(task.spec, task.params, task.state | {"opens_its_axes": True})


def _key(task: Task) -> list[Any]:
    key = [task.identity(), task.spec.variant, versions("onnx", "onnxscript"), task.open_axes]
    return key if task.by_rows else [*key, task.state["inputs"], task.state.get("opens_its_axes")]


def _described(path: Path) -> State:
    sizes = [file.stat().st_size / 1e9 for file in onnx_files(path)]
    return {"onnx": str(path), "disk_gb": sum(sizes), "weights_gb": sum(sizes[1:]) or None}


def _export(task: Task, folder: Path) -> None:
    from veribench.benchmarks.base import variants

    import torch

    module, (*hopes, last) = task.shared_module(), task.export.free_axes()
    if task.spec.variant != "eager":
        example = list(map(torch.from_numpy, _example(task, last).values()))
        module = variants.apply(variants.variant_of(task.spec), copy.deepcopy(module), example)
    for axes in hopes:
        try:
            program = _program(task, module, _example(task, axes), axes)
            break
        except Failure as error:
            print(f"With the free axes {axes}, {error}")
    else:
        program = _program(task, module, _example(task, last), last)
    program.save(folder / MODEL, external_data=True)
    (folder / FACTS).write_text(json.dumps({"parameters": sum(p.numel() for p in module.parameters())}))


def _example(task: Task, free: FreeAxes) -> Arrays:
    """Torch takes a size of 1 for a constant."""
    if task.by_rows or task.batch_size > 1:
        return task.inputs(batch_size=2)
    batch_axes = [next((axis for axis, name in axes.items() if name == BATCH), None) for axes in free]
    pairs = zip(task.inputs().items(), batch_axes, strict=True)
    return {name: rows if axis is None else np.repeat(rows, 2, axis) for (name, rows), axis in pairs}


def _program(task: Task, module: Any, inputs: Arrays, axes: FreeAxes) -> Any:
    import torch

    example, shapes = tuple(map(torch.from_numpy, inputs.values())), torch.export.ShapesCollection()
    for tensor, free in zip(example, axes, strict=True):
        # The batch must be free. Any other axis is left so only if the model allows it.
        shapes[tensor] = {
            n: torch.export.Dim.DYNAMIC if name == BATCH else torch.export.Dim.AUTO for n, name in free.items()
        }
    dynamic = shapes.dynamic_shapes(module, example) if any(axes) else None
    try:
        program = torch.onnx.export(
            module, example, dynamo=True, dynamic_shapes=dynamic, input_names=list(inputs), verbose=False
        )
    except torch.onnx.errors.OnnxExporterError as error:
        raise Failure(f"the export to ONNX failed: {real_cause(error)}") from error
    assert program is not None
    _name_things(program.model.graph, axes, task.export.names_of_outputs(len(program.model.graph.outputs)))
    return program


def _name_things(graph: Any, axes: FreeAxes, outputs: list[str]) -> None:
    """Torch names a size s77, and an output for the last operator."""
    names = {
        str(value.shape[axis]): name
        for value, free in zip(graph.inputs, axes, strict=True)
        for axis, name in free.items()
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
            value.name = f"{name}_out" if any(each.name == name for each in graph.inputs) else name
