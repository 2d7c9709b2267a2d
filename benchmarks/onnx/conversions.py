"""An fp32 ONNX file in another precision."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.onnx.files import load_whole
from veribench.benchmarks.tasks.state import Arrays
from veribench.benchmarks.tasks.task import Task
from veribench.utils.config import registry
from veribench.utils.machine.cpu import int8_saturates


def _to_fp16(source: Path, target: Path, task: Task) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # torch's exporter has already recorded every tensor's type, and inferring again fails above 2 GB.
    typed = registry().loaders[task.state["loader"]].is_torch
    model = OnnxModel(convert_float_to_float16(load_whole(source), disable_shape_infer=typed, max_finite_val=65504.0))
    model.topological_sort()  # the converter appends its casts at the end
    onnx.save(model.model, target, save_as_external_data=True, location=f"{target.name}.data")


def _for_quantizing(source: Path) -> Any:
    """Loaded, so that the quantizer's scratch files do not land beside the user's model."""
    model = load_whole(source)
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
        reduce_range=int8_saturates(),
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
        model, target, weight_type=kind, reduce_range=signed and int8_saturates(), use_external_data_format=True
    )


CONVERSIONS = {"fp16": _to_fp16, "int8": _to_int8, "int8_dynamic": _to_int8_dynamic}
