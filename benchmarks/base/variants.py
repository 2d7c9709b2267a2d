"""The built-in variants, which are ways of optimising a torch module, and the code that applies any variant.

A variant is any class with a `prepare(model)` method. Before that is called, the instance gets `inputs` (example
arguments, on the device) and `options`.
"""

from pathlib import Path
from typing import Any

from veribench.core.common.cache import cached_folder, package_versions
from veribench.core.common.errors import Failure
from veribench.core.schema import Spec
from veribench.core.worker.arrays import leaves
from veribench.utils.machine.cpu import describe_cpu
from veribench.utils.models.user_code import import_seeded

import torch
from torch import nn
from torch.nn.utils import prune

PRUNED_SHARE = 0.3
PRUNABLE_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


class Eager:
    """Runs the module as it is. It is also the base class of the other built-in variants."""

    inputs: list[torch.Tensor]
    options: dict[str, Any]
    has_dynamic_shapes = False  # the model will be called on inputs of other lengths than `inputs`
    identity: Any  # everything that decides what the module computes, for the key of a cache

    def prepare(self, model: Any) -> Any:
        """Return what is to be called in place of the model."""
        return model


class ChannelsLast(Eager):
    """Keeps weights and 4D inputs in the channels-last memory format."""

    def prepare(self, model: Any) -> Any:
        return model.to(memory_format=torch.channels_last)

    def prepare_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an input as the prepared model should get it."""
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def compile_defaults(has_dynamic_shapes: bool) -> dict[str, Any]:
    """Return the default arguments of `torch.compile`. Without any, it makes an axis dynamic once its size changes."""
    return {} if has_dynamic_shapes else {"dynamic": False}


class Compile(Eager):
    """Compiles the module with `torch.compile`, for static shapes unless the inputs or the options vary them."""

    def prepare(self, model: Any) -> Any:
        arguments: dict[str, Any] = compile_defaults(self.has_dynamic_shapes) | self.options
        return torch.compile(model, **arguments)


class OpaqueModule(nn.Module):
    """Runs `call`, whose operators cannot be observed. `eager` computes the same, and is observed in its place."""

    def __init__(self, eager: nn.Module, call: Any, file: Path | None = None) -> None:
        super().__init__()
        self.eager = eager
        self.file = file
        self.forward = call  # type: ignore[method-assign]


class Aot(Eager):
    """Compiles the module ahead of time with AOTInductor. The package is cached."""

    def prepare(self, model: Any) -> Any:
        def build(folder: Path) -> None:
            with torch.no_grad():
                program = torch.export.export(FlatOutputs(model), tuple(self.inputs), dynamic_shapes=self._shapes())
                torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))

        device = self.inputs[0].device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else describe_cpu().to_dict()
        arguments = [(t.shape, t.dtype, t.device) for t in self.inputs]
        key = [
            self.identity,
            arguments,
            self.has_dynamic_shapes,
            hardware,
            torch.get_num_threads(),
            package_versions("torch"),
        ]
        file = cached_folder("aot", key, build) / "model.pt2"
        return OpaqueModule(model, torch._inductor.aoti_load_package(str(file)), file)

    def _shapes(self) -> Any:
        """Return the dynamic shapes to export with: the last axis of each input, wherever the model allows that."""
        if not self.has_dynamic_shapes:
            return None
        return (tuple({tensor.dim() - 1: torch.export.Dim.AUTO} if tensor.dim() > 1 else {} for tensor in self.inputs),)


class FlatOutputs(nn.Module):
    """Wraps a module so that it returns one flat tuple of outputs, as tracing and exporting need."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        return tuple(leaves(self.model(*inputs)))


class CudaGraph(Eager):
    """Replays the module as a CUDA graph, with one graph for each shape of its inputs.

    A graph is captured at the first call, since that is made in inference mode and under any autocast.
    """

    def prepare(self, model: Any) -> Any:
        graphs: dict[tuple[torch.Size, ...], _CapturedGraph] = {}

        def replay(*inputs: torch.Tensor) -> Any:
            shapes = tuple(tensor.shape for tensor in inputs)
            if shapes not in graphs:
                # The graphs can share their working memory, since an output is read before the next call.
                pool = next(iter(graphs.values())).graph.pool() if graphs else None
                graphs[shapes] = _CapturedGraph(model, inputs, pool)
            return graphs[shapes].replay(inputs)

        return OpaqueModule(model, replay)


class _CapturedGraph:
    """A module's CUDA graph for inputs of one shape, with the buffers that it reads them from."""

    def __init__(self, model: Any, inputs: tuple[torch.Tensor, ...], pool: Any) -> None:
        # The buffers are copies, or a check that feeds other rows would overwrite the timed inputs.
        self._buffers, self._last_inputs = [tensor.clone() for tensor in inputs], inputs
        self._capture(model, pool)

    def _capture(self, model: Any, pool: Any) -> None:
        torch.set_autocast_cache_enabled(False)  # the graph would point at casts that autocast later frees
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(3):  # cuDNN chooses its algorithms, which it cannot do while being captured
                model(*self._buffers)
        torch.cuda.current_stream().wait_stream(side_stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool=pool):
            self._output = model(*self._buffers)

    def replay(self, inputs: tuple[torch.Tensor, ...]) -> Any:
        """Return the module's output for these inputs. The next replay overwrites it."""
        for buffer, last, given in zip(self._buffers, self._last_inputs, inputs, strict=True):
            if last is not given:  # a loop on fixed inputs passes the same tensors each time, and so copies nothing
                buffer.copy_(given)
        self._last_inputs = inputs
        self.graph.replay()
        return self._output


class Pruned(Eager):
    """Zeroes the smallest weights across the whole model. No shape changes."""

    changes_weights = True

    def prepare(self, model: Any) -> Any:
        weights = [(layer, "weight") for layer in model.modules() if isinstance(layer, PRUNABLE_LAYERS)]
        if not weights:
            raise Failure("the model has no convolution or linear layer to prune")
        prune.global_unstructured(weights, prune.L1Unstructured, amount=PRUNED_SHARE)
        for layer, name in weights:
            prune.remove(layer, name)
        return model


class PrunedStructured(Eager):
    """Removes the weakest channels of every layer but the last."""

    changes_weights = True

    def prepare(self, model: Any) -> Any:
        import torch_pruning

        called: list[nn.Module] = []
        layers = [layer for layer in model.modules() if isinstance(layer, PRUNABLE_LAYERS)]
        hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in layers]
        with torch.no_grad():
            model(*self.inputs)
        for hook in hooks:
            hook.remove()
        before = sum(parameter.numel() for parameter in model.parameters())
        importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
        settings = {"pruning_ratio": PRUNED_SHARE, "ignored_layers": called[-1:], "round_to": 8}
        # The pruner finds which layers depend on which by following gradients.
        torch_pruning.pruner.BasePruner(model.requires_grad_(), tuple(self.inputs), importance, **settings).step()
        if sum(parameter.numel() for parameter in model.parameters()) == before:
            raise Failure("no channel of this model could be removed")
        return model


BUILT_IN_VARIANTS: dict[str, type[Eager]] = {
    "eager": Eager,
    "channels_last": ChannelsLast,
    "compile": Compile,
    "aot": Aot,
    "cuda_graph": CudaGraph,
    "pruned": Pruned,
    "pruned_structured": PrunedStructured,
}


def make_variant(spec: Spec, has_dynamic_shapes: bool = False) -> Any:
    """Return an instance of the cell's variant, built in or the user's, with its `options` set."""
    variant = import_seeded(spec.variant_source)() if spec.variant_source else BUILT_IN_VARIANTS[spec.variant]()
    variant.options = (spec.runtime and spec.runtime.compile) or {}
    variant.has_dynamic_shapes = has_dynamic_shapes
    return variant


def apply(variant: Any, model: Any, inputs: list[torch.Tensor], identity: Any = None) -> Any:
    """Call the variant's `prepare` on the model, and return the result. Raise Failure if that cannot be called."""
    variant.inputs, variant.identity = inputs, identity
    if not callable(prepared := variant.prepare(model)):
        raise Failure(f"{type(variant).__name__}.prepare(model) must return the model to run")
    return prepared


def apply_to_users_module(variant: Any, model: Any, inputs: list[torch.Tensor], identity: Any = None) -> Any:
    """Apply the variant to the user's own module, even if `model` is a wrapper through which Veribench calls that.

    A wrapper's class names the attribute that holds the module in `WRAPPED_ATTRIBUTE`.
    """
    if not hasattr(type(model), "WRAPPED_ATTRIBUTE"):
        return apply(variant, model, inputs, identity)
    prepared = apply(variant, getattr(model, model.WRAPPED_ATTRIBUTE), inputs, identity)
    if model.is_passthrough:
        return prepared
    delattr(model, model.WRAPPED_ATTRIBUTE)  # torch lets only a module take a module's place
    setattr(model, model.WRAPPED_ATTRIBUTE, prepared)
    return model
