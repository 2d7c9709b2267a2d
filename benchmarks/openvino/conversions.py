"""Makes and caches a cell's OpenVINO IR. One fp32 file serves fp32, fp16 and bf16, since compiling converts it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from veribench.benchmarks.base import int8_recipes
from veribench.benchmarks.base.int8_recipes import HEAD_DESCRIPTION, GraphNode, OperatorRole, float_head_operators
from veribench.benchmarks.converted_models import cached_conversion, code_digest, conversion_for
from veribench.benchmarks.openvino.compiled import arrays_for_ports, read_model, skip_on_error
from veribench.benchmarks.task import Task
from veribench.core.common.cache import package_versions
from veribench.core.common.errors import Skip
from veribench.core.schema.quality import QuantizationRecipe
from veribench.utils.config import registry
from veribench.utils.machine.cpu import int8_saturates

import openvino as ov

MODEL_FILE = "model.xml"
ROLES: dict[str, OperatorRole] = {
    **dict.fromkeys(["Convolution", "GroupConvolution", "ConvolutionBackpropData"], "convolution"),
    **dict.fromkeys(["MatMul", "ScaledDotProductAttention"], "product"),
    **dict.fromkeys(["Add", "Subtract", "Multiply", "Divide", "Exp", "Power", "Concat"], "arithmetic"),
    "Softmax": "softmax",
}
# NNCF has no entropy method. Its histogram seeks the range with the least error, which has the same aim.
ESTIMATORS = {"minmax": "MINMAX", "percentile": "MEAN_QUANTILE", "entropy": "HISTOGRAM"}


def convert_to_ir(task: Task, source: Path) -> Path:
    """Return the path of the IR to run, made from `source`: an ONNX file, or the user's IR.

    Any int8 recipe is added to the task's state.
    """
    spec = task.spec
    quantize = conversion_for(task, CONVERSIONS, spec.precision_info.is_quantized)
    if registry().loaders[task.state["loader"]].native_backend == spec.framework and not quantize:
        return source
    # The key covers the source's content: an export's path is a digest of it, and the task's identity has a file's.
    key = [task.identity(), source, package_versions("openvino")]
    if quantize:
        key += [
            spec.precision,
            code_digest(quantize),
            package_versions("nncf"),
            task.state.get("inputs_digest"),
            spec.device_kind,
            int8_saturates(),
            int8_recipes.user_int8_options(spec),
        ]

    def convert(target: Path) -> QuantizationRecipe | None:
        model, recipe = read_model(source), None
        if quantize:
            model, recipe = quantize(model, task)
        ov.save_model(model, target, compress_to_fp16=False)  # the default would round every weight
        return recipe

    path, facts = cached_conversion("openvino", key, MODEL_FILE, convert)
    task.state |= facts
    return path


def to_int8(model: Any, task: Task, keeps_float_weights: bool = False) -> tuple[Any, QuantizationRecipe]:
    """Return the quantized model and its recipe.

    With `keeps_float_weights`, the model holds the original weights and biases, and the graph quantizes them.
    """
    recipe = int8_recipes.recipe_for(task, reduce_range=task.spec.device == "cpu" and int8_saturates())
    with skip_on_error("NNCF cannot quantize this graph"):
        return _quantized(model, task, recipe, keeps_float_weights), recipe


# For each quantized precision, a function that takes the fp32 `ov.Model`, and returns the converted one with any int8
# recipe. Any other precision is a hint to the compiler, in PRECISION_HINTS of compiled.py.
CONVERSIONS: dict[str, Callable[[Any, Task], tuple[Any, QuantizationRecipe | None]]] = {"int8": to_int8}


def _quantized(model: Any, task: Task, recipe: QuantizationRecipe, keeps_float_weights: bool) -> Any:
    """Return the model quantized by NNCF, and note in the recipe what stays in floating point."""
    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    batches = [arrays_for_ports(model.inputs, rows) for rows in task.calibration()]
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if recipe.reduce_range else nncf.OverflowFix.DISABLE
    )
    if keeps_float_weights:
        advanced.backend_params, advanced.disable_bias_correction = {"compress_weights": False}, True
    if recipe.calibration_method != "minmax":
        estimator = getattr(RangeEstimatorParametersSet, ESTIMATORS[recipe.calibration_method or ""], None)
        if not estimator:
            raise Skip(f"NNCF {nncf.__version__} has no {recipe.calibration_method} method; upgrade it")
        advanced.activations_range_estimator_params = estimator
    if not recipe.per_channel:
        advanced.weights_quantization_params = QuantizationParameters(per_channel=False)
    operators = ((node.get_friendly_name(), node.get_type_name()) for node in model.get_ops())
    if head := float_head_operators(list(map(_operator, model.get_ordered_ops()))):
        recipe.left_in_float = [HEAD_DESCRIPTION]
    return nncf.quantize(
        model,
        nncf.Dataset(batches),
        subset_size=len(batches),
        target_device=nncf.TargetDevice[task.spec.device_kind.upper()] if recipe.per_channel else nncf.TargetDevice.ANY,
        model_type=nncf.ModelType.TRANSFORMER if _is_transformer(model) else None,
        ignored_scope=nncf.IgnoredScope(
            names=[*int8_recipes.excluded_operators(recipe, operators), *head], validate=False
        ),
        advanced_parameters=advanced,
    )


def _operator(node: Any) -> GraphNode:
    inputs = [value.get_node().get_friendly_name() for value in node.input_values()]
    return GraphNode(node.get_friendly_name(), ROLES.get(node.get_type_name(), "other"), inputs)


def _is_transformer(model: Any) -> bool:
    """Return whether the graph has attention and layer norms, each as one operator or written out.

    A transformer's sums and norms must stay in floating point.
    """
    operators = {node.get_type_name() for node in model.get_ops()}
    has_attention = "ScaledDotProductAttention" in operators or {"Softmax", "MatMul"} <= operators
    return has_attention and bool(operators & {"MVN", "ReduceMean"})
