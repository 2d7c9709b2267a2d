"""A user's own torch model, whatever it was saved as, behind one way of calling it."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

from veribench.benchmarks.tasks.pickles import load_pickle
from veribench.core.errors import Failure
from veribench.core.measure.arrays import leaves
from veribench.core.schema import Spec
from veribench.utils.imports import import_code

import torch


class Own(torch.nn.Module):
    """Takes the inputs in order, and hands them on by name where the model knows the names."""

    def __init__(self, model: Any, names: list[str], **constants: Any) -> None:
        super().__init__()
        self.model = model
        self._constants = constants
        try:
            own = list(inspect.signature(model.forward).parameters)
        except (AttributeError, TypeError, ValueError):
            own = []
        self._names = names if set(names) <= set(own) and names != own[: len(names)] else None

    @property
    def traceable(self) -> Any:
        return self if self._names else self.model

    def train(self, mode: bool = True) -> "Own":
        try:
            return super().train(mode)
        except NotImplementedError:  # an exported program stays in the mode that it was exported in
            return self

    def forward(self, *inputs: torch.Tensor) -> Any:
        named = dict(zip(self._names, inputs, strict=True)) if self._names else {}
        output = self.model(*(() if named else inputs), **named, **self._constants)
        return tuple(leaves(output)) if torch.compiler.is_exporting() else output


def build(spec: Spec, state: dict[str, Any], device: Any = "cpu") -> Own:
    loader, names = state["loader"], [each["name"] for each in state["inputs"]]
    if loader == "transformers":
        return _from_the_hub(spec, state["folder"], names)
    if loader == "aoti":  # compiled for one device, and neither movable nor a module
        return Own(
            torch._inductor.aoti_load_package(spec.source, device_index=getattr(device, "index", None) or -1), names
        )
    if loader == "exported":
        from torch.export.passes import move_to_device_pass

        model = move_to_device_pass(torch.export.load(spec.source), device).module()
    elif loader == "torchscript":
        model = torch.jit.load(spec.source, map_location=device)
    elif loader == "pickle":
        model = load_pickle(Path(spec.source), spec.trust_code)
    else:
        torch.manual_seed(0)  # every round must get the same weights
        model = import_code(spec.source)(**spec.kwargs)
    if not isinstance(model, torch.nn.Module):
        raise Failure(f"{spec.model} gives a {type(model).__name__}, not a torch.nn.Module")
    return Own(model, names)


def _from_the_hub(spec: Spec, folder: str, names: list[str]) -> Own:
    from veribench.benchmarks.tasks.hugging_face import load

    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model = load(
        getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel), folder, spec
    )
    return Own(
        model, names, **{"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    )


def weights_digest(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in leaves(module.state_dict()):
        if isinstance(tensor, torch.Tensor):
            plain = tensor.int_repr() if tensor.is_quantized else tensor
            digest.update(plain.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
