"""Converts a torch module to each quantized precision: static and dynamic int8, for PyTorch's CPU engines."""

import contextlib
import importlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from veribench.benchmarks.base.int8_recipes import (
    HEAD_DESCRIPTION,
    TRANSFORMER_OPERATORS_DESCRIPTION,
    GraphNode,
    OperatorRole,
    excluded_operators,
    float_head_operators,
    float_transformer_operators,
    user_int8_options,
)
from veribench.benchmarks.pytorch.backend import is_recent_torchao
from veribench.core.common.cache import cached_folder, package_versions
from veribench.core.common.errors import Skip
from veribench.core.schema import Spec
from veribench.core.schema.quality import QuantizationRecipe
from veribench.utils.machine.cpu import describe_cpu

import torch

# PyTorch's dynamic int8 has no convolutions. A result's `ran` says how much of the work it covered.
DYNAMIC_LAYER_TYPES = (torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU)
RANGES_FILE = "ranges.pt"
HEAD_MODULE = "head_in_floating_point"
LAYER_TYPES = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
# Each node's role, by the name of its module, function or method, in lower case and without underscores.
ROLES: dict[str, OperatorRole] = {
    **dict.fromkeys([f"conv{kind}{rank}d" for kind in ("", "transpose") for rank in (1, 2, 3)], "convolution"),
    **dict.fromkeys(["linear", "matmul", "bmm", "scaleddotproductattention", "multiheadattention"], "product"),
    **dict.fromkeys(["layernorm", "rmsnorm"], "norm"),
    **dict.fromkeys(["add", "sub", "mul", "div", "truediv", "exp", "pow", "cat", "concat", "stack"], "arithmetic"),
    "softmax": "softmax",
}


def quantized_engine() -> str:
    """Return the name of the quantized engine for this CPU."""
    return "x86" if "x86" in torch.backends.quantized.supported_engines else "qnnpack"


def default_recipe() -> QuantizationRecipe:
    """Return PyTorch's default int8 settings on this CPU.

    Its histogram observer seeks the range with the least error. We call that the entropy method, which has the same
    aim.
    """
    return QuantizationRecipe(
        per_channel=quantized_engine() == "x86", reduce_range=quantized_engine() == "x86", calibration_method="entropy"
    )


def is_better_with_torchao(spec: Spec, model: Any) -> bool:
    """Return whether torchao makes this cell's int8, which it does wherever it was measured to be as fast.

    That is compiled dynamic int8 on a CPU with VNNI. It has no recurrent layers, and none of our recipe's options.
    """
    if (spec.precision, spec.variant) != ("int8_dynamic", "compile") or user_int8_options(spec):
        return False
    has_vnni = any("vnni" in name for name in describe_cpu().instruction_sets)
    layer_types = {type(layer) for layer in model.modules()} & set(DYNAMIC_LAYER_TYPES)
    return (
        has_vnni and layer_types == {torch.nn.Linear} and is_recent_torchao(package_versions("torchao").get("torchao"))
    )


class Quantization(NamedTuple):
    """What a function in CONVERSIONS may use, besides the model."""

    recipe: QuantizationRecipe  # the user's int8 options, over PyTorch's defaults
    calibration: Iterator[list[torch.Tensor]]  # batches of the model's arguments, if the precision needs calibration
    cache_key: Any  # unless it is None, what calibration finds may be cached under it, to spare each round the work


def _to_int8(model: Any, quantization: Quantization) -> Any:
    recipe, calibration, cache_key = quantization
    with _int8_engine(recipe):
        return _quantize_static(getattr(model, "traceable", model), calibration, recipe, cache_key)


def _to_int8_dynamic(model: Any, quantization: Quantization) -> Any:
    if quantization.recipe.library == "torchao":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
        return model
    with _int8_engine(quantization.recipe):
        return _quantize_dynamic(model, quantization.recipe)


# For each quantized precision, a function that takes the loaded module and returns the one to time. Every round loads
# a module of its own, so the function may change it in place. Any other precision is made by a cast or by autocast.
CONVERSIONS: dict[str, Callable[[Any, Quantization], Any]] = {
    "int8": _to_int8,
    "int8_dynamic": _to_int8_dynamic,
}


@contextlib.contextmanager
def _int8_engine(recipe: QuantizationRecipe) -> Iterator[None]:
    """Select this CPU's quantized engine, and silence its deprecation notices. Raise Skip if it lacks the recipe."""
    try:
        importlib.import_module("torch.ao.quantization")
    except ImportError as error:
        raise Skip(f"torch {torch.__version__} has no torch.ao.quantization; use --framework onnx") from error
    torch.backends.quantized.engine = quantized_engine()
    if recipe.calibration_method == "percentile":
        raise Skip("PyTorch has no percentile method: choose minmax or entropy, or another framework")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _quantize_dynamic(model: Any, recipe: QuantizationRecipe) -> Any:
    """Quantize the linear and recurrent layers in place, and return the model.

    A reduced range here takes one bit from the weights. By default PyTorch takes it from the inputs, which costs more
    accuracy.
    """
    from torch.ao import quantization

    per_channel, per_tensor = quantization.per_channel_dynamic_qconfig, quantization.default_dynamic_qconfig
    linear = per_channel if recipe.per_channel else per_tensor
    if recipe.reduce_range:
        linear = linear._replace(weight=linear.weight.with_args(quant_min=-64, quant_max=63))
    excluded_prefixes = tuple(f"{name}." for name in _excluded_layers(model, recipe))
    layers = {
        name: linear if isinstance(layer, torch.nn.Linear) else per_tensor
        for name, layer in model.named_modules()
        if type(layer) in DYNAMIC_LAYER_TYPES and not f"{name}.".startswith(excluded_prefixes)
    }
    model = quantization.quantize_dynamic(model, layers, inplace=True)
    for layer in model.modules():
        if isinstance(layer, torch.ao.nn.quantized.dynamic.Linear):
            layer.version = 3  # which gives its inputs all 8 bits
    return model


def _excluded_layers(model: Any, recipe: QuantizationRecipe) -> list[str]:
    """Return the full names of the layers that the recipe keeps in floating point.

    The recipe names them as in the user's own module, which may be inside our wrapper.
    """
    prefix = f"{model.WRAPPED_ATTRIBUTE}." if hasattr(type(model), "WRAPPED_ATTRIBUTE") else ""
    layers = [(name, type(layer).__name__) for name, layer in model.named_modules() if name.startswith(prefix) and name]
    return [
        prefix + name
        for name in excluded_operators(recipe, ((name.removeprefix(prefix), kind) for name, kind in layers))
    ]


def _quantize_static(model: Any, batches: Any, recipe: QuantizationRecipe, key: Any) -> Any:
    """Return the model traced by FX, calibrated on the batches and converted. Raise Skip if it cannot be traced."""
    from torch.ao.quantization import quantize_fx

    first, settings = next(batches), _qconfig_mapping(model, recipe)
    try:
        traced, untraced = _with_float_parts(model, settings, recipe)
        observed = quantize_fx.prepare_fx(traced, settings, tuple(first), untraced)
    except Exception as error:  # tracing raises whatever the model's own code does on a proxy
        cause = f"{type(error).__name__}: {str(error)[:120]}"
        raise Skip(
            f"static int8 needs a model that torch.fx can trace ({cause}); use int8_dynamic or --framework onnx"
        ) from error

    @torch.no_grad()
    def calibrate(folder: Path | None) -> None:
        observed(*first)
        for batch in batches:
            observed(*batch)
        if folder:
            ranges = observed.state_dict()
            for name in [name for name in ranges if "activation_post_process" not in name]:
                del ranges[name]
            torch.save(ranges, folder / RANGES_FILE)

    if key is None:
        calibrate(None)
    else:
        folder = cached_folder("calibration", [key, recipe.to_dict()], calibrate)
        observed.load_state_dict(torch.load(folder / RANGES_FILE, weights_only=True), strict=False)
    return quantize_fx.convert_fx(observed)


def _with_float_parts(model: Any, settings: Any, recipe: QuantizationRecipe) -> tuple[Any, Any]:
    """Return the model to quantize and its `PrepareCustomConfig`. Note in `settings` what stays in floating point."""
    from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
    from torch.ao.quantization.fx.tracer import QuantizationTracer

    traced, untraced = torch.fx.GraphModule(model, QuantizationTracer([], []).trace(model)), PrepareCustomConfig()
    nodes = [node for node in traced.graph.nodes if node.op.startswith("call_")]
    operators = [
        GraphNode(node.name, _role(traced, node), [source.name for source in node.all_input_nodes]) for node in nodes
    ]
    left_in_float = []
    if float_transformer_operators(operators):
        settings.object_type_qconfigs = OrderedDict.fromkeys(LAYER_TYPES, settings.global_qconfig)
        settings.set_global(None)
        left_in_float.append(TRANSFORMER_OPERATORS_DESCRIPTION)
    elif head := set(float_head_operators(operators)):
        model = _with_head_as_module(traced, [node for node in nodes if node.name in head])
        settings.set_module_name(HEAD_MODULE, None)
        untraced.set_non_traceable_module_names([HEAD_MODULE])
        left_in_float.append(HEAD_DESCRIPTION)
    recipe.left_in_float = left_in_float or None
    return model, untraced


def _role(traced: Any, node: Any) -> OperatorRole:
    called = type(traced.get_submodule(node.target)) if node.op == "call_module" else node.target
    return ROLES.get(getattr(called, "__name__", str(called)).lower().replace("_", ""), "other")


def _with_head_as_module(traced: Any, head: list[Any]) -> Any:
    """Move the graph's last nodes into a module. FX can exempt a module by name, but not a function or a method."""
    graph, inner, copies = traced.graph, torch.fx.Graph(), {}
    (output,) = graph.find_nodes(op="output")
    head_inputs = [source for node in (*head, output) for source in node.all_input_nodes if source not in head]
    for node in dict.fromkeys(head_inputs):
        copies[node] = inner.placeholder(node.name)
    arguments = tuple(copies)
    for node in (*head, output):
        copies[node] = inner.node_copy(node, copies.__getitem__)
    traced.add_submodule(HEAD_MODULE, torch.fx.GraphModule(traced, inner))
    with graph.inserting_before(output):
        output.args = (graph.call_module(HEAD_MODULE, arguments),)
    for node in reversed(head):
        graph.erase_node(node)
    traced.recompile()
    return traced


def _qconfig_mapping(model: Any, recipe: QuantizationRecipe) -> Any:
    """Return the `QConfigMapping` that applies the recipe."""
    from torch.ao import quantization

    settings = quantization.get_default_qconfig_mapping(quantized_engine())
    observer = quantization.MinMaxObserver if recipe.calibration_method == "minmax" else quantization.HistogramObserver
    weight = quantization.default_weight_observer
    if recipe.per_channel:
        weight = quantization.default_per_channel_weight_observer
    qconfig = quantization.QConfig(activation=observer.with_args(reduce_range=recipe.reduce_range), weight=weight)
    for layer_type, config in settings.object_type_qconfigs.items():
        if config is settings.global_qconfig:  # the others have needs of their own, such as a sigmoid's fixed range
            settings.object_type_qconfigs[layer_type] = qconfig
    settings.set_global(qconfig)
    for name in _excluded_layers(model, recipe):
        settings.set_module_name(name, None)
    return settings
