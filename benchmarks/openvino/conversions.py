"""The IR for a cell. One fp32 file serves fp32, fp16 and bf16, which OpenVINO converts to as it compiles."""

from pathlib import Path
from typing import Any

from veribench.benchmarks.openvino.compiled import by_port, read
from veribench.benchmarks.tasks.task import Task
from veribench.core.cache import cached_folder, versions
from veribench.utils.config import registry
from veribench.utils.machine.cpu import int8_saturates

import openvino as ov

MODEL = "model.xml"


def ir_for(task: Task, source: Path) -> Path:
    """`source` is an ONNX file, or the user's IR."""
    spec = task.spec
    quantizes = spec.precision == "int8" and task.converts
    if registry().loaders[task.state["loader"]].frameworks[0] == spec.framework and not quantizes:
        return source
    # An export's path follows its content, and the task's identity follows a user's file.
    key = [task.identity(), source, versions("openvino")]
    if quantizes:
        key += [versions("nncf"), task.state.get("inputs_digest"), spec.device_kind, int8_saturates()]

    def build(folder: Path) -> None:
        model = _quantized(read(source), task) if quantizes else read(source)
        ov.save_model(model, folder / MODEL, compress_to_fp16=False)  # the default would round every weight

    return cached_folder("openvino", key, build) / MODEL


def _quantized(model: Any, task: Task) -> Any:
    import nncf

    batches = [by_port(model.inputs, rows) for rows in task.calibration()]
    # Attention between layer norms, whose sums and norms must stay in floating point.
    is_transformer = {"Softmax", "MVN", "MatMul"} <= {node.get_type_name() for node in model.get_ops()}
    seven_bits = task.spec.device == "cpu" and int8_saturates()
    return nncf.quantize(
        model,
        nncf.Dataset(batches),
        subset_size=len(batches),
        target_device=nncf.TargetDevice[task.spec.device_kind.upper()],
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE if seven_bits else nncf.OverflowFix.DISABLE
        ),
    )
