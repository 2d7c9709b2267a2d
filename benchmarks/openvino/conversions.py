"""The IR for a cell. One fp32 file serves fp32, fp16 and bf16, which OpenVINO converts to as it compiles."""

import json
from pathlib import Path
from typing import Any

from veribench.benchmarks.base import int8_recipes
from veribench.benchmarks.base.int8_recipes import HEAD, Operator, Role, head_arithmetic
from veribench.benchmarks.base.state import FACTS, read_facts
from veribench.benchmarks.openvino.compiled import by_port, read, refusal_is_a_skip
from veribench.benchmarks.task.task import Task
from veribench.core.common.cache import cached_folder, versions
from veribench.core.common.errors import Skip
from veribench.core.schema.quality import Recipe
from veribench.utils.config import registry
from veribench.utils.machine.cpu import int8_saturates

import openvino as ov

MODEL = "model.xml"
ROLES: dict[str, Role] = {
    **dict.fromkeys(["Convolution", "GroupConvolution", "ConvolutionBackpropData"], "convolution"),
    **dict.fromkeys(["MatMul", "ScaledDotProductAttention"], "product"),
    **dict.fromkeys(["Add", "Subtract", "Multiply", "Divide", "Exp", "Power", "Concat"], "arithmetic"),
    "Softmax": "softmax",
}
# NNCF has no entropy method. Its histogram seeks the range with the least error, which has the same aim.
ESTIMATORS = {"minmax": "MINMAX", "percentile": "MEAN_QUANTILE", "entropy": "HISTOGRAM"}


def ir_for(task: Task, source: Path) -> Path:
    """`source` is an ONNX file, or the user's IR."""
    spec = task.spec
    quantizes = spec.precision == "int8" and task.converts
    if registry().loaders[task.state["loader"]].home == spec.framework and not quantizes:
        return source
    # An export's path follows its content, and the task's identity follows a user's file.
    key = [task.identity(), source, versions("openvino")]
    if quantizes:
        key += [
            versions("nncf"),
            task.state.get("inputs_digest"),
            spec.device_kind,
            int8_saturates(),
            int8_recipes.chosen(spec),
        ]

    def build(folder: Path) -> None:
        model, facts = read(source), {}
        if quantizes:
            recipe = int8_recipes.recipe_for(task, reduce_range=spec.device == "cpu" and int8_saturates())
            with refusal_is_a_skip("NNCF cannot quantize this graph"):
                model = _quantized(model, task, recipe)
            facts = {"recipe": recipe.to_dict()}
        ov.save_model(model, folder / MODEL, compress_to_fp16=False)  # the default would round every weight
        (folder / FACTS).write_text(json.dumps(facts))

    folder = cached_folder("openvino", key, build)
    task.state |= read_facts(folder)
    return folder / MODEL


def _quantized(model: Any, task: Task, recipe: Recipe) -> Any:
    """Also notes in the recipe what it leaves in floating point."""
    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    batches = [by_port(model.inputs, rows) for rows in task.calibration()]
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if recipe.reduce_range else nncf.OverflowFix.DISABLE
    )
    if recipe.calibration_method != "minmax":
        estimator = getattr(RangeEstimatorParametersSet, ESTIMATORS[recipe.calibration_method or ""], None)
        if not estimator:
            raise Skip(f"NNCF {nncf.__version__} has no {recipe.calibration_method} method; upgrade it")
        advanced.activations_range_estimator_params = estimator
    if not recipe.per_channel:
        advanced.weights_quantization_params = QuantizationParameters(per_channel=False)
    operators = ((node.get_friendly_name(), node.get_type_name()) for node in model.get_ops())
    if head := head_arithmetic(list(map(_operator, model.get_ordered_ops()))):
        recipe.left_in_float = [HEAD]
    return nncf.quantize(
        model,
        nncf.Dataset(batches),
        subset_size=len(batches),
        target_device=nncf.TargetDevice[task.spec.device_kind.upper()] if recipe.per_channel else nncf.TargetDevice.ANY,
        model_type=nncf.ModelType.TRANSFORMER if _is_transformer(model) else None,
        ignored_scope=nncf.IgnoredScope(names=[*int8_recipes.excluded(recipe, operators), *head], validate=False),
        advanced_parameters=advanced,
    )


def _operator(node: Any) -> Operator:
    inputs = [each.get_node().get_friendly_name() for each in node.input_values()]
    return Operator(node.get_friendly_name(), ROLES.get(node.get_type_name(), "other"), inputs)


def _is_transformer(model: Any) -> bool:
    """Attention and layer norms, each whole or written out. Its sums and norms must stay in floating point."""
    operators = {node.get_type_name() for node in model.get_ops()}
    has_attention = "ScaledDotProductAttention" in operators or {"Softmax", "MatMul"} <= operators
    return has_attention and bool(operators & {"MVN", "ReduceMean"})
