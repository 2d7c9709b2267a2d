"""A file of weights, put into the architecture that the user names."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.state import State
from veribench.benchmarks.models import architectures
from veribench.benchmarks.models.pickles import load_pickle
from veribench.benchmarks.models.user_models import WithCode
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.files import digest
from veribench.core.common.formatting import counted
from veribench.core.schema import Input, Spec
from veribench.utils.config import ModelInfo
from veribench.utils.models.file_kinds import picture
from veribench.utils.models.user_code import import_seeded

import torch
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]

# Where a checkpoint has several copies of the weights, the first of these is the one that is meant.
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights", "module")
WRAPPERS = re.compile(r"(?<![^.])_orig_mod\.")  # what torch.compile adds, at any depth
DEEPEST = 3


class Checkpoint(WithCode):
    def inputs(self, model: ModelInfo) -> list[Input]:
        if ":" in (self.spec.architecture or "") or any(each.shape or each.file for each in self.spec.inputs):
            return []
        from PIL import Image

        module, architecture = from_weights(self.spec)
        transform = architecture.transform(module)
        first, second = (transform(Image.new("RGB", (side, side))).shape for side in (480, 640))
        return [picture(*first).but(shape_from="preprocessor" if first == second else "guess")]

    def describe(self, model: ModelInfo) -> State:
        if ":" in (self.spec.architecture or ""):
            return super().describe(model) | _left_out(self.spec)
        return describe_checkpoint(self.spec)

    def load(self, device: Any) -> Any:
        return from_weights(self.spec)[0]


def describe_checkpoint(spec: Spec) -> State:
    settings: State = {"settings_digest": digest(spec.architecture, spec.kwargs)}
    return describe_files([Path(spec.source)]) | settings | _left_out(spec)


def _left_out(spec: Spec) -> State:
    names = from_weights(spec)[0].tensors_left_out
    told = f"{spec.architecture} has no place for {counted(len(names), 'tensor')} ({', '.join(names[:3])})"
    return {"left_out": f"{told}. If your model uses them, give it whole, as module:callable"} if names else {}


def from_weights(spec: Spec) -> tuple[Any, Any]:
    """The loaded module, and the library's architecture that it fitted. A callable has none."""
    if not spec.architecture:
        raise Skip(f"{spec.model} holds only weights; give benchmark.py its --architecture")
    found, mismatches = list(_state_dicts(_read(Path(spec.source), spec.trust_code))), []
    if not found:
        raise Failure(f"{spec.model} holds no tensors by name")
    for architecture in [None] if ":" in spec.architecture else architectures.named(spec.architecture):
        build = partial(architecture.build if architecture else import_seeded(spec.architecture), **spec.kwargs)
        module, problems = _fitted(build, found)
        if not problems:
            return module, architecture
        mismatches.append(problems)
    closest = min(mismatches, key=lambda problems: sum(map(len, problems.values())))
    told = "; ".join(f"{len(names)} {what} ({', '.join(names[:3])})" for what, names in closest.items())
    raise Failure(f"{spec.model} does not fit {spec.architecture}. Of the tensors, {told}")


def _read(path: Path, trust_code: bool) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    return load_file(path) if is_safetensors else load_pickle(path, trust_code)


def _state_dicts(held: Any, depth: int = 0) -> Iterator[Tensors]:
    if isinstance(held, torch.nn.Module):
        held = held.state_dict()
    if not isinstance(held, Mapping) or depth == DEEPEST:
        return
    names = [name for name in held if isinstance(name, str)]
    for name in [*(name for name in USUAL_KEYS if name in names), *(name for name in names if name not in USUAL_KEYS)]:
        yield from _state_dicts(held[name], depth + 1)
    if tensors := {WRAPPERS.sub("", name): held[name] for name in names if isinstance(held[name], torch.Tensor)}:
        yield tensors


def _fitted(build: Callable[..., Any], found: list[Tensors]) -> tuple[Any, dict[str, list[str]]]:
    if not isinstance(module := build(), torch.nn.Module):
        raise Failure(f"the architecture gives a {type(module).__name__}, not a torch.nn.Module")
    wanted = module.state_dict()
    candidates = ((prefix, tensors) for tensors in found for prefix in _prefixes(tensors, wanted))
    prefix, held = max(candidates, key=lambda pair: len(_under(*pair).keys() & wanted.keys()))
    weights = _under(prefix, held)
    if (classes := _classes(weights, wanted)) and _takes_classes(build):
        module = build(num_classes=classes)
        wanted = module.state_dict()
    problems = {
        "are missing": [name for name in wanted if name not in weights and not name.endswith("num_batches_tracked")],
        "have no place in it": [name for name in weights if name not in wanted],
        "have another shape": [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    if not any(problems.values()):
        module.load_state_dict(weights, strict=False)
    # A loss's class weights are vectors, and a layer has a matrix.
    copies = tuple(f".{name}" for name in wanted)  # such as an average of the same layers
    others = (name for name in held if not name.startswith(prefix) and not name.endswith(copies))
    vars(module)["tensors_left_out"] = [name for name in others if held[name].ndim > 1]
    return module, {what: names for what, names in problems.items() if names}


def _prefixes(tensors: Tensors, wanted: Tensors) -> list[str]:
    """Such as `module.` from DataParallel, or `model.` from Lightning."""
    first = next(iter(wanted), "")
    return ["", *(name.removesuffix(first) for name in tensors if name.endswith(f".{first}"))]


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _classes(weights: Tensors, wanted: Tensors) -> int | None:
    """The rows of the last layer whose size differs from the architecture's own."""
    differing = [name for name in wanted if name in weights and weights[name].shape != wanted[name].shape]
    last = differing[-1] if differing else None
    return (
        len(weights[last])
        if last and weights[last].ndim and weights[last].shape[1:] == wanted[last].shape[1:]
        else None
    )


def _takes_classes(build: Any) -> bool:
    parameters = inspect.signature(build.func).parameters.values()
    takes_it = any(each.name == "num_classes" or each.kind == each.VAR_KEYWORD for each in parameters)
    return takes_it and "num_classes" not in build.keywords
