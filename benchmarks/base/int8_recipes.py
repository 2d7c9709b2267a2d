"""How a model is quantized to int8: the recipe, and the operators that stay in floating point."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from veribench.core.common.errors import Skip, did_you_mean
from veribench.core.common.formatting import pluralize
from veribench.core.schema import RECIPE_KEYS, RuntimeOptions, Spec
from veribench.core.schema.quality import QuantizationRecipe

# A "product" is a matrix product, and a "norm" is a layer norm or its like.
OperatorRole = Literal["convolution", "product", "softmax", "norm", "arithmetic", "other"]
LAYER_ROLES = ("convolution", "product")
HEAD_DESCRIPTION = "the arithmetic after the last layers"
TRANSFORMER_OPERATORS_DESCRIPTION = "the sums and norms between the matrix products"

# Each runtime has its own name for the same operator type.
TYPE_SYNONYMS = (
    {"conv", "convolution", "groupconvolution", "conv1d", "conv2d", "conv3d"},
    {"matmul", "gemm", "linear"},
)


class QuantizedTask(Protocol):
    """What a recipe needs to know of a task."""

    spec: Spec

    @property
    def default_inputs_description(self) -> str:
        """Return a phrase that names the inputs which are used when the user gives no data."""


def user_int8_options(spec: Spec) -> dict[str, Any]:
    """Return the int8 options that the user has set for the cell."""
    return (spec.runtime or RuntimeOptions()).model_dump(include=set(RECIPE_KEYS), exclude_none=True)


def recipe_for(task: QuantizedTask, reduce_range: bool, calibration_method: str = "minmax") -> QuantizationRecipe:
    """Return the cell's int8 recipe: the user's choices over the runtime's defaults, which are the arguments."""
    fields: dict[str, Any] = {"per_channel": True, "reduce_range": reduce_range}
    if task.spec.precision_info.needs_calibration:
        fields |= {"calibration_method": calibration_method, "calibrated_on": _calibrated_on(task)}
    return QuantizationRecipe(**fields | user_int8_options(task.spec))


def _calibrated_on(task: QuantizedTask) -> str:
    """Return a phrase that names the data which calibrates the cell."""
    if not (data := task.spec.calibration):
        return task.default_inputs_description
    return f"{pluralize(data.samples, 'sample')} of {data.name}" + (
        ", kept out of the scoring" if data.held_out else ""
    )


def workload_digest_entries(spec: Spec, recipe: QuantizationRecipe | None) -> list[Any]:
    """Return what an int8 recipe adds to the workload digest, so that different recipes never share a history.

    Stored results whose digest has no recipe left nothing in floating point, and their dynamic int8 on PyTorch and ONNX
    Runtime was per tensor. Only a recipe that differs from that adds anything.
    """
    is_per_channel_dynamic = spec.precision == "int8_dynamic" and spec.framework in ("pytorch", "onnx")
    choices = user_int8_options(spec)
    if recipe and recipe.left_in_float:
        choices["left_in_float"] = recipe.left_in_float
    if recipe and recipe.library:
        choices["library"] = recipe.library
    return [{"per_channel": True} | choices] if is_per_channel_dynamic or choices else []


def excluded_operators(recipe: QuantizationRecipe, operators: Iterable[tuple[str, str]]) -> list[str]:
    """Return the names of the operators that `exclude_operators` keeps in floating point.

    `operators` holds each operator's name and type. Raise Skip if an entry of the option matches neither.
    """
    types, excluded_names = dict(operators), list[str]()
    for entry in recipe.exclude_operators or ():
        synonyms = next((group for group in TYPE_SYNONYMS if entry.lower() in group), {entry.lower()})
        names = [name for name, kind in types.items() if entry == name or kind.lower() in synonyms]
        if not names:
            hint = (
                did_you_mean(entry, {*types, *types.values()})
                or f" Its types are {', '.join(sorted(set(types.values())))}."
            )
            raise Skip(f"exclude_operators names {entry}, which is no operator or type of this model here.{hint}")
        excluded_names += names
    return excluded_names


# The operators that static int8 must leave in floating point, whichever runtime's graph they are in.


class GraphNode(NamedTuple):
    """One node of a graph. Lists of them are in the order of execution."""

    name: str
    role: OperatorRole
    inputs: list[str]  # the names of the operators that it reads. Weights and the model's inputs need not be listed


def float_head_operators(operators: Sequence[GraphNode]) -> list[str]:
    """Return the operators that follow the last layers, if they do arithmetic there, as a detector's do.

    They join boxes in pixels with scores from 0 to 1, and one int8 scale for both would round every score to 0.
    """
    before = _roles_before(operators)
    # YOLO turns each side's distribution into a distance by a fixed convolution, which is no layer.
    layers = {
        op.name
        for op in operators
        if op.role == "product" or (op.role == "convolution" and "softmax" not in before[op.name])
    }
    feeds_a_layer = set(layers)
    for op in reversed(operators):
        if op.name in feeds_a_layer:
            feeds_a_layer.update(op.inputs)
    head = [op for op in operators if op.name not in feeds_a_layer and before[op.name]]
    scaled = set(layers)  # with the scale and the bias that follow a layer directly, and are part of it
    for op in head:
        computed = [name for name in op.inputs if name in layers or before.get(name)]
        if op.role == "arithmetic" and len(computed) == 1 and computed[0] in scaled:
            scaled.add(op.name)
    has_arithmetic = any(op.role == "arithmetic" and op.name not in scaled for op in head)
    return [op.name for op in head] if has_arithmetic else []


def float_transformer_operators(operators: Sequence[GraphNode]) -> list[str]:
    """Return the operators between a transformer's matrix products, whose outliers int8 cannot hold.

    A model may also have convolutions, if only to make patches. The operators among those are not returned.
    """
    before, after = _roles_before(operators), _roles_before(_reversed(operators))
    has_attention = any(op.role == "softmax" and "product" in after[op.name] for op in operators)
    if not has_attention and all(op.role != "norm" for op in operators):
        return []
    return [
        op.name
        for op in operators
        if op.role not in LAYER_ROLES and {op.role, *before[op.name], *after[op.name]} & {"product", "softmax", "norm"}
    ]


def _roles_before(operators: Iterable[GraphNode]) -> Mapping[str, set[OperatorRole]]:
    """Return, for each operator, the roles of the nearest layers, softmaxes and norms that lead to it."""
    roles: dict[str, set[OperatorRole]] = {}
    passed_on: dict[str, set[OperatorRole]] = {}
    for op in operators:
        roles[op.name] = {role for name in op.inputs for role in passed_on.get(name, ())}
        passed_on[op.name] = roles[op.name] if op.role in ("arithmetic", "other") else {op.role}
    return roles


def _reversed(operators: Sequence[GraphNode]) -> list[GraphNode]:
    """Return the graph with its edges reversed, so that each operator's `inputs` are those that read it."""
    readers: dict[str, list[str]] = {op.name: [] for op in operators}
    for op in operators:
        for name in op.inputs:
            readers.get(name, []).append(op.name)
    return [op._replace(inputs=readers[op.name]) for op in reversed(operators)]
