"""Exports a task's module to ONNX, once for all batch sizes."""

from pathlib import Path

from veribench.benchmarks.tasks.task import Task
from veribench.core.cache import cached_folder, versions

MODEL = "model.onnx"
BATCH = "batch"


def exported(task: Task, precision: str) -> Path:
    key = [task.identity(), versions("onnx", "onnxscript")]
    folder = cached_folder("onnx", key, lambda target: _export(task, target / MODEL))
    if precision == "fp16":
        source = folder / MODEL
        folder = cached_folder("onnx", [key, "fp16"], lambda target: _to_fp16(source, target / MODEL))
    return folder / MODEL


def _export(task: Task, path: Path) -> None:
    import torch

    inputs = task.inputs(batch_size=2)  # torch takes a size of 1 for a constant
    example = tuple(torch.from_numpy(rows) for rows in inputs.values())
    shapes = torch.export.ShapesCollection()
    for tensor in example:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    module = task.shared_module()
    program = torch.onnx.export(
        module,
        example,
        dynamo=True,
        dynamic_shapes=shapes.dynamic_shapes(module, example),
        input_names=list(inputs),
        verbose=False,
    )
    assert program is not None
    for value in program.model.graph.inputs:
        assert value.shape is not None
        value.shape = type(value.shape)([BATCH, *value.shape[1:]])
    program.save(path, external_data=True)


def _to_fp16(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # The exporter has already recorded every tensor's type, and inferring again fails above 2 GB.
    model = OnnxModel(convert_float_to_float16(onnx.load(source), disable_shape_infer=True, max_finite_val=65504.0))
    model.topological_sort()  # the converter appends its casts at the end
    onnx.save(model.model, target, save_as_external_data=True, location=f"{target.name}.data")
