"""The ONNX file for a cell: exported from torch where need be, then converted to its precision."""

import copy
import json
from pathlib import Path
from typing import Any

from veribench.benchmarks.onnx.conversions import CONVERSIONS
from veribench.benchmarks.onnx.files import onnx_files
from veribench.benchmarks.tasks.references import FACTS, read_facts
from veribench.benchmarks.tasks.state import State
from veribench.benchmarks.tasks.task import Task
from veribench.core.cache import cached_folder, versions
from veribench.core.errors import Failure
from veribench.core.measure.faults import real_cause
from veribench.utils.config import registry
from veribench.utils.machine.cpu import int8_saturates

MODEL = "model.onnx"
BATCH = "batch"


def exported(task: Task) -> State:
    """The fp32 export of a torch model."""
    path = cached_folder("onnx", _key(task), lambda folder: _export(task, folder)) / MODEL
    return read_facts(path.parent) | _described(path) | {"sizes": {BATCH: task.batch_size} if task.by_rows else {}}


def model_for(task: Task) -> State:
    """The file in the cell's precision, the sizes of its named dimensions, and what is known of its size."""
    spec = task.spec
    if registry().loaders[task.state["loader"]].is_torch:
        state = exported(task)
    else:
        state = _described(Path(spec.source)) | {"sizes": task.state["sizes"]}
    if not task.converts or spec.precision not in CONVERSIONS:
        return state
    source, convert = Path(state["onnx"]), CONVERSIONS[spec.precision]
    key = [*_key(task), spec.precision, versions("onnxruntime", "onnxruntime-gpu")]
    if spec.precision == "int8":
        key += [task.state.get("inputs_digest"), int8_saturates(), spec.provider]
    return state | _described(cached_folder("onnx", key, lambda folder: convert(source, folder / MODEL, task)) / MODEL)


def _key(task: Task) -> list[Any]:
    key = [task.identity(), task.spec.variant, versions("onnx", "onnxscript")]
    return key if task.by_rows else [*key, task.state["inputs"]]


def _described(path: Path) -> State:
    sizes = [file.stat().st_size / 1e9 for file in onnx_files(path)]
    return {"onnx": str(path), "disk_gb": sum(sizes), "weights_gb": sum(sizes[1:]) or None}


def _export(task: Task, folder: Path) -> None:
    from veribench.benchmarks import variants

    import torch

    inputs = task.inputs(batch_size=2)  # torch takes a size of 1 for a constant
    example = tuple(torch.from_numpy(rows) for rows in inputs.values())
    module = task.shared_module()
    if task.spec.variant != "eager":
        module = variants.apply(variants.variant_of(task.spec), copy.deepcopy(module), list(example))
    shapes = torch.export.ShapesCollection()
    for tensor in example:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    # One export serves every batch size, except of a user's model, which may not allow for that.
    dynamic = shapes.dynamic_shapes(module, example) if task.by_rows else None
    try:
        program = torch.onnx.export(
            module, example, dynamo=True, dynamic_shapes=dynamic, input_names=list(inputs), verbose=False
        )
    except torch.onnx.errors.OnnxExporterError as error:
        raise Failure(f"the export to ONNX failed: {real_cause(error)}") from error
    assert program is not None
    for value in program.model.graph.inputs if task.by_rows else []:
        assert value.shape is not None
        value.shape = type(value.shape)([BATCH, *value.shape[1:]])
    program.save(folder / MODEL, external_data=True)
    (folder / FACTS).write_text(json.dumps({"parameters": sum(p.numel() for p in module.parameters())}))
