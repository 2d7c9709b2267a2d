"""The ONNX file for a cell: exported from torch where need be, then converted to its precision."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.tasks.task import Arrays, Task
from veribench.core.cache import cached_folder, versions
from veribench.utils.cpu import describe_cpu
from veribench.utils.model_files import onnx_files

MODEL = "model.onnx"
BATCH = "batch"


def model_for(task: Task) -> dict[str, Any]:
    """Its path, the sizes of its named dimensions, and what is known of its size."""
    spec = task.spec
    key: list[Any] = [task.identity(), spec.variant, versions("onnx", "onnxscript")]
    if task.state["loader"] == "onnx":
        path, facts = Path(spec.source), {"sizes": task.state["sizes"]}
    else:
        key += [] if task.by_rows else [task.state["inputs"]]
        path = cached_folder("onnx", key, lambda folder: _export(task, folder)) / MODEL
        facts = json.loads(path.with_name("facts.json").read_bytes()) | {
            "sizes": {BATCH: task.batch_size} if task.by_rows else {}
        }
    if task.converts and spec.precision in CONVERSIONS:
        source, convert = path, CONVERSIONS[spec.precision]
        key += [spec.precision, versions("onnxruntime", "onnxruntime-gpu")]
        key += [task.state.get("inputs_digest"), _saturates(), spec.provider] if spec.precision == "int8" else []
        path = cached_folder("onnx", key, lambda folder: convert(source, folder / MODEL, task)) / MODEL
    files = onnx_files(path)
    sizes = [file.stat().st_size / 1e9 for file in files]
    return facts | {"onnx": str(path), "disk_gb": sum(sizes), "weights_gb": sum(sizes[1:]) or None}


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
    program = torch.onnx.export(
        module, example, dynamo=True, dynamic_shapes=dynamic, input_names=list(inputs), verbose=False
    )
    assert program is not None
    for value in program.model.graph.inputs if task.by_rows else []:
        assert value.shape is not None
        value.shape = type(value.shape)([BATCH, *value.shape[1:]])
    program.save(folder / MODEL, external_data=True)
    (folder / "facts.json").write_text(json.dumps({"parameters": sum(p.numel() for p in module.parameters())}))


def _to_fp16(source: Path, target: Path, task: Task) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # torch's exporter has already recorded every tensor's type, and inferring again fails above 2 GB.
    typed = task.state["loader"] != "onnx"
    model = OnnxModel(convert_float_to_float16(onnx.load(source), disable_shape_infer=typed, max_finite_val=65504.0))
    model.topological_sort()  # the converter appends its casts at the end
    onnx.save(model.model, target, save_as_external_data=True, location=f"{target.name}.data")


def _saturates() -> bool:
    """Without VNNI, x86 adds int8 products in 16 bits, so the weights must keep to 7."""
    sets = describe_cpu().instruction_sets
    return "avx2" in sets and not any("vnni" in name for name in sets)


def _for_quantizing(source: Path) -> Any:
    """Loaded, so that the quantizer's scratch files do not land beside the user's model."""
    import onnx

    model = onnx.load(source)
    del model.graph.value_info[:]  # the quantizer transposes some weights, and then trips over their old shapes
    return model


def _to_int8(source: Path, target: Path, task: Task) -> None:
    from onnxruntime import quantization

    model = _for_quantizing(source)
    names = {value.name for value in model.graph.input}

    class Reader(quantization.CalibrationDataReader):
        batches: Iterator[Arrays] = task.calibration()

        def get_next(self) -> Arrays | None:
            batch = next(self.batches, None)
            return batch and {name: rows for name, rows in batch.items() if name in names}

    symmetric = task.spec.provider == "TensorrtExecutionProvider"  # it takes nothing else
    convolutional = any(node.op_type == "Conv" for node in model.graph.node)
    quantization.quantize_static(
        model,
        target,
        Reader(),
        # In a transformer, quantizing the sums and norms between the products ruins the answer.
        op_types_to_quantize=None if convolutional else ["MatMul", "Gemm"],
        per_channel=next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) >= 13,
        reduce_range=_saturates(),
        activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
        use_external_data_format=True,
        extra_options={"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
    )


def _to_int8_dynamic(source: Path, target: Path, task: Task) -> None:
    from onnxruntime import quantization

    model = _for_quantizing(source)
    # ConvInteger takes only unsigned weights.
    signed = not any(node.op_type == "Conv" for node in model.graph.node)
    kind = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
    quantization.quantize_dynamic(
        model, target, weight_type=kind, reduce_range=signed and _saturates(), use_external_data_format=True
    )


CONVERSIONS = {"fp16": _to_fp16, "int8": _to_int8, "int8_dynamic": _to_int8_dynamic}
