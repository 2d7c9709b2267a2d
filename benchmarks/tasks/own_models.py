"""A user's own torch model, whatever it was saved as, behind one way of calling it."""

import hashlib
import inspect
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.tasks.pickles import load_pickle
from veribench.core.errors import Failure, Skip
from veribench.core.measure.arrays import leaves
from veribench.core.schema import Spec
from veribench.utils.imports import import_code

import torch


class Own(torch.nn.Module):
    """Takes the inputs in order, and hands them on by name where the model knows the names."""

    def __init__(self, model: Any, names: list[str], keywords: Sequence[str] = (), **constants: Any) -> None:
        super().__init__()
        self.model = model
        self._constants = constants
        try:
            own = list(inspect.signature(model.forward).parameters)
        except (AttributeError, TypeError, ValueError):
            own = []
        self._names = list(keywords) or (names if set(names) <= set(own) and names != own[: len(names)] else [])

    @property
    def traceable(self) -> Any:
        return self if self._names else self.model

    def train(self, mode: bool = True) -> "Own":
        try:
            return super().train(mode)
        except NotImplementedError:  # an exported program stays in the mode that it was exported in
            return self

    def forward(self, *inputs: torch.Tensor) -> Any:
        by_position = len(inputs) - len(self._names)
        named = dict(zip(self._names, inputs[by_position:], strict=True))
        output = self.model(*inputs[:by_position], **named, **self._constants)
        return tuple(leaves(output)) if torch.compiler.is_exporting() else output


def build(spec: Spec, state: dict[str, Any], device: Any = "cpu") -> Own:
    loader, names = state["loader"], [each["name"] for each in state["inputs"]]
    if loader == "transformers":
        return _from_the_hub(spec, state["folder"], names)
    if loader == "aoti":  # compiled for one device, and neither movable nor a module
        return _package(spec.source, getattr(device, "index", None), state["inputs"])
    keywords: list[str] = []
    if loader == "exported":
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(torch.export.load(spec.source), device)
        model, keywords = program.module(), _keywords(program)
    elif loader == "torchscript":
        model = torch.jit.load(spec.source, map_location=device)
    elif loader == "pickle":
        model = load_pickle(Path(spec.source), spec.trust_code)
    else:
        torch.manual_seed(0)  # every round must get the same weights
        model = import_code(spec.source)(**spec.kwargs)
    if not isinstance(model, torch.nn.Module):
        raise Failure(f"{spec.model} gives a {type(model).__name__}, not a torch.nn.Module")
    return Own(model, names, keywords)


def _keywords(program: Any) -> list[str]:
    layout = program.call_spec.in_spec
    return list(layout.unflatten([None] * layout.num_leaves)[1])


def _package(path: str, device_index: int | None, inputs: list[dict[str, Any]]) -> Own:
    return Own(
        torch._inductor.aoti_load_package(path, device_index=device_index or -1), [each["name"] for each in inputs]
    )


def check_package(spec: Spec, state: dict[str, Any], inputs: list[torch.Tensor]) -> None:
    """A package takes any shape without a word and computes its own, unless it is told to look.

    Looking costs time, so this is done while preparing, in a process that is never timed.
    """
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
    with tempfile.TemporaryFile() as errors:  # the C++ side prints the cause, and raises only a code
        saved = os.dup(2)
        os.dup2(errors.fileno(), 2)
        try:
            _package(spec.source, torch.device(spec.device).index, state["inputs"])(
                *(t.to(spec.device) for t in inputs)
            )
        except RuntimeError as error:
            errors.seek(0)
            cause = f"{errors.read().decode(errors='replace')} {error}"
            if fixed := re.search(r"unmatched dim value at 0, expected: (\d+)", cause):
                raise Skip(f"the package is fixed at batch {fixed[1]}") from error
            raise Failure(f"the package refuses these inputs: {cause.strip()[:300]}") from error
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            del os.environ["AOTI_RUNTIME_CHECK_INPUTS"]


def source_files(module: torch.nn.Module) -> list[Path]:
    """Where its layers are defined, even inside an installed package, whose version may not change with them."""
    files = {getattr(inspect.getmodule(type(layer)), "__file__", None) for layer in module.modules()}
    return [Path(file) for file in files if file and os.path.isfile(file)]


def _from_the_hub(spec: Spec, folder: str, names: list[str]) -> Own:
    from veribench.benchmarks.tasks.hugging_face import load

    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model = load(
        getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel), folder, spec
    )
    return Own(
        model, names, (), **{"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    )


def weights_digest(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in leaves(module.state_dict()):
        if isinstance(tensor, torch.Tensor):
            plain = tensor.int_repr() if tensor.is_quantized else tensor
            digest.update(plain.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
