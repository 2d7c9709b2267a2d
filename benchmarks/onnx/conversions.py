"""Converts an fp32 ONNX file to fp16, static int8 or dynamic int8."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.int8_recipes import (
    HEAD_DESCRIPTION,
    TRANSFORMER_OPERATORS_DESCRIPTION,
    GraphNode,
    OperatorRole,
    excluded_operators,
    float_head_operators,
    float_transformer_operators,
    recipe_for,
)
from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.converted_models import is_torch_model
from veribench.benchmarks.onnx.files import load_with_weights
from veribench.benchmarks.task import Task
from veribench.core.schema.quality import QuantizationRecipe
from veribench.utils.machine.cpu import int8_saturates

PER_CHANNEL_OPSET = 13
FEW_CONVOLUTIONS_SHARE = 0.05  # as a share of the layers' weights. A vision transformer has one, to make its patches
MATMUL_TYPES = ["MatMul", "Gemm"]
ROLES: dict[str, OperatorRole] = {
    **dict.fromkeys(["Conv", "ConvTranspose"], "convolution"),
    **dict.fromkeys(MATMUL_TYPES, "product"),
    **dict.fromkeys(["Softmax", "Attention"], "softmax"),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], "norm"),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Exp", "Pow", "Concat"], "arithmetic"),
}
CALIBRATION_METHODS = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}


def _to_fp16(source: Path, target: Path, task: Task) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # torch's exporter has already recorded every tensor's type, and inferring again fails above 2 GB.
    has_types = is_torch_model(task)
    model = OnnxModel(
        convert_float_to_float16(load_with_weights(source), disable_shape_infer=has_types, max_finite_val=65504.0)
    )
    model.topological_sort()  # the converter appends its casts at the end
    onnx.save(model.model, target, save_as_external_data=True, location=f"{target.name}.data")


def _load_for_quantizing(source: Path) -> Any:
    """Return the model in memory. Given a path, the quantizer would write scratch files beside the user's model."""
    model = load_with_weights(source)
    del model.graph.value_info[:]  # the quantizer transposes some weights, and then trips over their old shapes
    return model


def to_int8(source: Path, target: Path, task: Task, keeps_float_weights: bool = False) -> QuantizationRecipe:
    """Quantize weights and activations, calibrated on the task's batches. Return the recipe that was used.

    With `keeps_float_weights`, the file holds the whole original model, and its quantizers can be taken out again.
    """
    from onnxruntime import quantization

    model, recipe = _load_for_quantizing(source), recipe_for(task, int8_saturates())
    if recipe.per_channel:
        model = _with_per_channel_opset(model)
        recipe.per_channel = _opset(model) >= PER_CHANNEL_OPSET
    names, count = {value.name for value in model.graph.input}, sum(1 for _ in task.calibration())

    class Reader(quantization.CalibrationDataReader):
        """Hands out one batch at a time. A histogram would otherwise hold the activations of all the batches."""

        batches: Iterator[Arrays] = task.calibration()
        allowed: Iterator[Arrays] = batches

        def get_next(self) -> Arrays | None:
            batch = next(self.allowed, None)
            return batch and {name: rows for name, rows in batch.items() if name in names}

        def __len__(self) -> int:
            return count

        def set_range(self, start_index: int, end_index: int) -> None:
            self.allowed = itertools.islice(self.batches, end_index - start_index)

    user_excluded, operators = _excluded_nodes(model, recipe), _operators(model)
    has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)  # or else only products are quantized
    transformer_operators, head = (
        float_transformer_operators(operators),
        float_head_operators(operators) if has_convolutions else [],
    )
    recipe.left_in_float = [
        what
        for what, names in [(TRANSFORMER_OPERATORS_DESCRIPTION, transformer_operators), (HEAD_DESCRIPTION, head)]
        if names
    ] or None
    symmetric = task.spec.provider == "TensorrtExecutionProvider"  # TensorRT takes only symmetric int8
    quantization.quantize_static(
        model,
        target,
        Reader(),
        op_types_to_quantize=None if has_convolutions else MATMUL_TYPES,
        nodes_to_exclude=[*user_excluded, *transformer_operators, *head],
        calibrate_method=quantization.CalibrationMethod[CALIBRATION_METHODS[recipe.calibration_method or "minmax"]],
        per_channel=recipe.per_channel,
        reduce_range=recipe.reduce_range,
        activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": symmetric,
            "QuantizeBias": not (symmetric or keeps_float_weights),
            "AddQDQPairToWeight": keeps_float_weights,
            "QDQKeepRemovableActivations": keeps_float_weights,  # Otherwise a quantizer does the work of a ReLU.
            "CalibStridedMinMax": 1,
            # A transformer's products give outliers. Rounding them makes ViT-B/16's error five times larger.
            "OpTypesToExcludeOutputQuantization": MATMUL_TYPES if transformer_operators else [],
        },
    )
    return recipe


def _to_int8_dynamic(source: Path, target: Path, task: Task) -> QuantizationRecipe:
    """Quantize the weights, and leave activations to be quantized at each call. Return the recipe that was used."""
    from onnxruntime import quantization

    model = _load_for_quantizing(source)
    # ConvInteger takes only unsigned weights with one scale for each tensor, which would then apply to every layer.
    # So a model with few convolutions keeps them in floating point instead.
    signed = _share_of_weights_in_convolutions(model) < FEW_CONVOLUTIONS_SHARE
    recipe = recipe_for(task, signed and int8_saturates())
    recipe.per_channel &= signed
    excluded_nodes = _excluded_nodes(model, recipe)
    if signed and (convolutions := [node.name for node in model.graph.node if node.op_type == "Conv"]):
        excluded_nodes, recipe.left_in_float = [*excluded_nodes, *convolutions], ["its few convolutions"]
    quantization.quantize_dynamic(
        model,
        target,
        weight_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
        per_channel=recipe.per_channel,
        reduce_range=recipe.reduce_range,
        nodes_to_exclude=excluded_nodes,
        use_external_data_format=True,
    )
    return recipe


def _share_of_weights_in_convolutions(model: Any) -> float:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    sizes |= {n.output[0]: math.prod(n.attribute[0].t.dims) for n in model.graph.node if n.op_type == "Constant"}
    weights: Counter[str | None] = Counter()
    for node in model.graph.node:
        weights[ROLES.get(node.op_type)] += sum(sizes.get(name, 0) for name in node.input)
    return weights["convolution"] / max(1, weights["convolution"] + weights["product"])


def _operators(model: Any) -> list[GraphNode]:
    """Return the graph in the form that the int8 recipes analyse. Call `_excluded_nodes` first, to name every node."""
    producers = {output: node.name for node in model.graph.node for output in node.output}
    return [
        GraphNode(
            node.name, ROLES.get(node.op_type, "other"), [producers[name] for name in node.input if name in producers]
        )
        for node in model.graph.node
    ]


def _opset(model: Any) -> int:
    return int(next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")))


def _with_per_channel_opset(model: Any) -> Any:
    """Return the model upgraded, if it can be, to an opset that has a scale for each channel."""
    import onnx

    if _opset(model) >= PER_CHANNEL_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
        print(f"The opset could not be upgraded, so weights are quantized per tensor, not per channel: {error}")
        return model


def _excluded_nodes(model: Any, recipe: QuantizationRecipe) -> list[str]:
    """Return the names of the nodes that the recipe keeps in floating point. Nodes without a name are given one."""
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    names = excluded_operators(recipe, ((node.name, node.op_type) for node in model.graph.node))
    return [*names, *(f"{name}_MatMul" for name in names)]  # the dynamic quantizer splits a Gemm, and names it so


# For each precision, a function that writes the converted model to its second path, and returns any int8 recipe.
CONVERSIONS: dict[str, Callable[[Path, Path, Task], QuantizationRecipe | None]] = {
    "fp16": _to_fp16,
    "int8": to_int8,
    "int8_dynamic": _to_int8_dynamic,
}
