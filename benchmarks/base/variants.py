"""Ways of optimising a torch module. A variant is any class with a `prepare(model)` method.

Before `prepare` is called, the instance gets `inputs` (example arguments, on the device) and `options`.
"""

from pathlib import Path
from typing import Any

from veribench.core.common.cache import cached_folder, versions
from veribench.core.common.errors import Failure
from veribench.core.schema import Spec
from veribench.core.worker.arrays import leaves
from veribench.utils.machine.cpu import describe_cpu
from veribench.utils.models.user_code import import_seeded

import torch
from torch import nn
from torch.nn.utils import prune

PRUNED_SHARE = 0.3
WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


class Eager:
    inputs: list[torch.Tensor]
    options: dict[str, Any]
    identity: Any  # all that decides what the module computes, for keying a cache

    def prepare(self, model: Any) -> Any:
        return model


class ChannelsLast(Eager):
    def prepare(self, model: Any) -> Any:
        return model.to(memory_format=torch.channels_last)

    def prepare_input(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


class Compile(Eager):
    def prepare(self, model: Any) -> Any:
        arguments: dict[str, Any] = {"dynamic": False} | self.options
        return torch.compile(model, **arguments)


class Opaque(nn.Module):
    """Runs `call`, whose inside cannot be watched. `eager` computes the same in the open."""

    def __init__(self, eager: nn.Module, call: Any, file: Path | None = None) -> None:
        super().__init__()
        self.eager = eager
        self.file = file
        self.forward = call  # type: ignore[method-assign]


class Aot(Eager):
    def prepare(self, model: Any) -> Any:
        def build(folder: Path) -> None:
            with torch.no_grad():
                program = torch.export.export(Flat(model), tuple(self.inputs))
                torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))

        device = self.inputs[0].device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else describe_cpu().to_dict()
        arguments = [(t.shape, t.dtype, t.device) for t in self.inputs]
        file = (
            cached_folder(
                "aot", [self.identity, arguments, hardware, torch.get_num_threads(), versions("torch")], build
            )
            / "model.pt2"
        )
        return Opaque(model, torch._inductor.aoti_load_package(str(file)), file)


class Flat(nn.Module):
    """Gives the outputs as one tuple, for a trace or an export."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        return tuple(leaves(self.model(*inputs)))


class CudaGraph(Eager):
    """Captured at the first call, which is made in inference mode and under any autocast."""

    _graph: Any = None

    def prepare(self, model: Any) -> Any:
        self._model = model
        return Opaque(model, self._replay)

    def _replay(self, *inputs: torch.Tensor) -> Any:
        if self._graph is None:
            # Copies, or a check that feeds other rows would write them over the timed inputs.
            self._buffers, self._held = [tensor.clone() for tensor in inputs], inputs
            self._capture()
        for buffer, held, given in zip(self._buffers, self._held, inputs, strict=True):
            if held is not given:  # so the timed loop copies nothing
                buffer.copy_(given)
        self._held = inputs
        self._graph.replay()
        return self._output

    def _capture(self) -> None:
        torch.set_autocast_cache_enabled(False)  # the graph would point at casts that autocast later frees
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):  # cuDNN chooses its algorithms, which it cannot do while being captured
                self._model(*self._buffers)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = self._model(*self._buffers)


class Pruned(Eager):
    """Zeroes the smallest weights of the whole model. No shape changes."""

    changes_weights = True

    def prepare(self, model: Any) -> Any:
        weights = [(layer, "weight") for layer in model.modules() if isinstance(layer, WEIGHTED)]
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
        layers = [layer for layer in model.modules() if isinstance(layer, WEIGHTED)]
        hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in layers]
        with torch.no_grad():
            model(*self.inputs)
        for hook in hooks:
            hook.remove()
        before = sum(parameter.numel() for parameter in model.parameters())
        importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
        settings = {"pruning_ratio": PRUNED_SHARE, "ignored_layers": called[-1:], "round_to": 8}
        # It finds which layers depend on which by following gradients.
        torch_pruning.pruner.BasePruner(model.requires_grad_(), tuple(self.inputs), importance, **settings).step()
        if sum(parameter.numel() for parameter in model.parameters()) == before:
            raise Failure("no channel of this model could be removed")
        return model


BUILT_IN: dict[str, type[Eager]] = {
    "eager": Eager,
    "channels_last": ChannelsLast,
    "compile": Compile,
    "aot": Aot,
    "cuda_graph": CudaGraph,
    "pruned": Pruned,
    "pruned_structured": PrunedStructured,
}


def variant_of(spec: Spec) -> Any:
    variant = import_seeded(spec.variant_source)() if spec.variant_source else BUILT_IN[spec.variant]()
    variant.options = (spec.runtime and spec.runtime.compile) or {}
    return variant


def apply(variant: Any, model: Any, inputs: list[torch.Tensor], identity: Any = None) -> Any:
    variant.inputs, variant.identity = inputs, identity
    if not callable(prepared := variant.prepare(model)):
        raise Failure(f"{type(variant).__name__}.prepare(model) must return the model to run")
    return prepared


def apply_to_users_module(variant: Any, model: Any, inputs: list[torch.Tensor], identity: Any = None) -> Any:
    """Apply the variant to the user's own module, even if `model` is a wrapper through which Veribench calls that.

    A wrapper's class names the attribute that holds the module in `WRAPS`.
    """
    if not hasattr(type(model), "WRAPS"):
        return apply(variant, model, inputs, identity)
    prepared = apply(variant, getattr(model, model.WRAPS), inputs, identity)
    if model.only_passes_on:
        return prepared
    delattr(model, model.WRAPS)  # torch lets only a module take a module's place
    setattr(model, model.WRAPS, prepared)
    return model
