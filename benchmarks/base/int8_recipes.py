"""How a model is made int8: the user's choices over each runtime's defaults."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from veribench.core.common.errors import Skip, suggestion
from veribench.core.common.formatting import counted
from veribench.core.schema import RECIPE_KEYS, RuntimeOptions, Spec
from veribench.core.schema.quality import Recipe

# A "product" is a matrix product, and a "norm" is a layer norm or its like.
Role = Literal["convolution", "product", "softmax", "norm", "arithmetic", "other"]
LAYERS = ("convolution", "product")
HEAD = "the arithmetic after the last layers"
TRANSFORMER_BLOCKS = "the sums and norms between the matrix products"

# Each runtime has its own word for the same operator.
SAME_TYPES = (
    {"conv", "convolution", "groupconvolution", "conv1d", "conv2d", "conv3d"},
    {"matmul", "gemm", "linear"},
)


class QuantizedTask(Protocol):
    """What a recipe needs to know of a task."""

    spec: Spec

    @property
    def stand_ins(self) -> str:
        """Return a phrase that names the inputs which are used when the user gives no data."""


def chosen(spec: Spec) -> dict[str, Any]:
    return (spec.runtime or RuntimeOptions()).model_dump(include=set(RECIPE_KEYS), exclude_none=True)


def recipe_for(task: QuantizedTask, reduce_range: bool, calibration_method: str = "minmax") -> Recipe:
    """The arguments are the runtime's defaults."""
    fields: dict[str, Any] = {"per_channel": True, "reduce_range": reduce_range}
    if task.spec.precision == "int8":
        fields |= {"calibration_method": calibration_method, "calibrated_on": _calibrated_on(task)}
    return Recipe(**fields | chosen(task.spec))


def _calibrated_on(task: QuantizedTask) -> str:
    if not (data := task.spec.calibration):
        return task.stand_ins
    return f"{counted(data.samples, 'sample')} of {data.name}" + (", kept out of the scoring" if data.held_out else "")


def in_the_workload(spec: Spec, recipe: Recipe | None) -> list[Any]:
    """Another recipe is other work, whose figures must not join the old series.

    The first recipes left nothing in floating point by default, and dynamic int8's was per tensor.
    """
    has_changed = spec.precision == "int8_dynamic" and spec.framework in ("pytorch", "onnx")
    choices = chosen(spec) | ({"left_in_float": recipe.left_in_float} if recipe and recipe.left_in_float else {})
    return [{"per_channel": True} | choices] if has_changed or choices else []


def excluded(recipe: Recipe, operators: Iterable[tuple[str, str]]) -> list[str]:
    """`operators`: each one's name and type. Returns the names of those that stay in floating point."""
    types, found = dict(operators), list[str]()
    for word in recipe.exclude_operators or ():
        same = next((each for each in SAME_TYPES if word.lower() in each), {word.lower()})
        if not (names := [name for name, kind in types.items() if word == name or kind.lower() in same]):
            hint = (
                suggestion(word, {*types, *types.values()})
                or f" Its types are {', '.join(sorted(set(types.values())))}."
            )
            raise Skip(f"exclude_operators names {word}, which is no operator or type of this model here.{hint}")
        found += names
    return found


# The operators that static int8 must leave in floating point, whichever runtime's graph they are in.


class Operator(NamedTuple):
    """One node of a graph. Lists of them are in the order of execution."""

    name: str
    role: Role
    inputs: list[str]  # the names of the operators that it reads. Weights and the model's inputs need not be listed


def head_arithmetic(operators: Sequence[Operator]) -> list[str]:
    """Return the operators that follow the last layers, if they do arithmetic there, as a detector's do.

    They join boxes in pixels with scores from 0 to 1, and one int8 scale for both would round every score to 0.
    """
    before = _roles_before(operators)
    # YOLO turns each side's distribution into a distance by a fixed convolution, which is no layer.
    layers = {
        each.name
        for each in operators
        if each.role == "product" or (each.role == "convolution" and "softmax" not in before[each.name])
    }
    feeds_a_layer = set(layers)
    for each in reversed(operators):
        if each.name in feeds_a_layer:
            feeds_a_layer.update(each.inputs)
    head = [each for each in operators if each.name not in feeds_a_layer and before[each.name]]
    scaled = set(layers)  # with the scale and the bias that follow a layer directly, and are part of it
    for each in head:
        computed = [name for name in each.inputs if name in layers or before.get(name)]
        if each.role == "arithmetic" and len(computed) == 1 and computed[0] in scaled:
            scaled.add(each.name)
    has_arithmetic = any(each.role == "arithmetic" and each.name not in scaled for each in head)
    return [each.name for each in head] if has_arithmetic else []


def transformer_glue(operators: Sequence[Operator]) -> list[str]:
    """Return the operators between a transformer's matrix products, whose outliers int8 cannot hold.

    A model may also have convolutions, if only to make patches. The operators among those are not returned.
    """
    before, after = _roles_before(operators), _roles_before(_reversed(operators))
    has_attention = any(each.role == "softmax" and "product" in after[each.name] for each in operators)
    if not has_attention and all(each.role != "norm" for each in operators):
        return []
    return [
        each.name
        for each in operators
        if each.role not in LAYERS
        and {each.role, *before[each.name], *after[each.name]} & {"product", "softmax", "norm"}
    ]


def _roles_before(operators: Iterable[Operator]) -> Mapping[str, set[Role]]:
    """Return, for each operator, the roles of the nearest layers, softmaxes and norms that lead to it."""
    found: dict[str, set[Role]] = {}
    passed_on: dict[str, set[Role]] = {}
    for each in operators:
        found[each.name] = {role for name in each.inputs for role in passed_on.get(name, ())}
        passed_on[each.name] = found[each.name] if each.role in ("arithmetic", "other") else {each.role}
    return found


def _reversed(operators: Sequence[Operator]) -> list[Operator]:
    readers: dict[str, list[str]] = {each.name: [] for each in operators}
    for each in operators:
        for name in each.inputs:
            readers.get(name, []).append(each.name)
    return [each._replace(inputs=readers[each.name]) for each in reversed(operators)]
