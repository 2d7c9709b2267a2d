"""Loads a file of weights into the architecture that the user names."""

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
from veribench.benchmarks.models.user_models import CodeDefinedModel
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.files import digest
from veribench.core.common.formatting import pluralize
from veribench.core.schema import Input, Spec
from veribench.utils.config import ModelInfo
from veribench.utils.models.file_kinds import image_input
from veribench.utils.models.user_code import import_seeded

import torch
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]

# Where a checkpoint has several copies of the weights, the first of these is the one that is meant.
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights", "module")
COMPILE_PREFIX = re.compile(r"(?<![^.])_orig_mod\.")  # what torch.compile adds, at any depth
MAX_DEPTH = 3


class Checkpoint(CodeDefinedModel):
    """A state_dict or training checkpoint, with an `--architecture` from a library or from the user's code."""

    def inputs(self, model: ModelInfo) -> list[Input]:
        """Return an image of the size that the architecture's preprocessing makes, unless the user gave the inputs."""
        if ":" in (self.spec.architecture or "") or any(item.shape or item.file for item in self.spec.inputs):
            return []
        from PIL import Image

        module, architecture = load_checkpoint(self.spec)
        transform = architecture.transform(module)
        first, second = (transform(Image.new("RGB", (side, side))).shape for side in (480, 640))
        return [image_input(*first).with_changes(shape_from="preprocessor" if first == second else "guess")]

    def describe(self, model: ModelInfo) -> State:
        if ":" in (self.spec.architecture or ""):
            return super().describe(model) | _describe_unused_tensors(self.spec)
        return describe_checkpoint(self.spec)

    def load(self, device: Any) -> Any:
        return load_checkpoint(self.spec)[0]


def describe_checkpoint(spec: Spec) -> State:
    """Return the digests of a checkpoint in a library's architecture, and a note of any unused tensors."""
    settings: State = {"settings_digest": digest(spec.architecture, spec.kwargs)}
    return describe_files([Path(spec.source)]) | settings | _describe_unused_tensors(spec)


def _describe_unused_tensors(spec: Spec) -> State:
    """Return a sentence about the checkpoint's layers that the architecture does not use, if there are any."""
    names = load_checkpoint(spec)[0].tensors_left_out
    detail = f"{spec.architecture} has no place for {pluralize(len(names), 'tensor')} ({', '.join(names[:3])})"
    return {"left_out": f"{detail}. If your model uses them, give it whole, as module:callable"} if names else {}


def load_checkpoint(spec: Spec) -> tuple[Any, Any]:
    """Return the module with the weights loaded, and the library's architecture that they fit.

    The architecture is None if it came from a callable. Raise Failure, naming the tensors, if the weights fit nothing.
    """
    if not spec.architecture:
        raise Skip(f"{spec.model} holds only weights; give benchmark.py its --architecture")
    state_dicts, mismatches = list(_state_dicts(_read_checkpoint(Path(spec.source), spec.trust_code))), []
    if not state_dicts:
        raise Failure(f"{spec.model} holds no tensors by name")
    for architecture in [None] if ":" in spec.architecture else architectures.find_by_name(spec.architecture):
        build = partial(architecture.build if architecture else import_seeded(spec.architecture), **spec.kwargs)
        module, problems = _build_and_load(build, state_dicts)
        if not problems:
            return module, architecture
        mismatches.append(problems)
    closest = min(mismatches, key=lambda problems: sum(map(len, problems.values())))
    detail = "; ".join(f"{len(names)} {what} ({', '.join(names[:3])})" for what, names in closest.items())
    raise Failure(f"{spec.model} does not fit {spec.architecture}. Of the tensors, {detail}")


def _read_checkpoint(path: Path, trust_code: bool) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    return load_file(path) if is_safetensors else load_pickle(path, trust_code)


def _state_dicts(content: Any, depth: int = 0) -> Iterator[Tensors]:
    """Yield each dict of named tensors nested in a checkpoint, the likeliest first."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping) or depth == MAX_DEPTH:
        return
    names = [name for name in content if isinstance(name, str)]
    for name in [
        *(name for name in STATE_DICT_KEYS if name in names),
        *(name for name in names if name not in STATE_DICT_KEYS),
    ]:
        yield from _state_dicts(content[name], depth + 1)
    tensors = {COMPILE_PREFIX.sub("", name): content[name] for name in names if isinstance(content[name], torch.Tensor)}
    if tensors:
        yield tensors


def _build_and_load(build: Callable[..., Any], state_dicts: list[Tensors]) -> tuple[Any, dict[str, list[str]]]:
    """Build the module, and load the weights that match it best. Return it with the mismatched tensors by problem.

    The weights are loaded only if there is no problem. The module is built again if they have another number of
    classes.
    """
    module = build()
    if not isinstance(module, torch.nn.Module):
        raise Failure(f"the architecture gives a {type(module).__name__}, not a torch.nn.Module")
    expected = module.state_dict()
    candidates = ((prefix, tensors) for tensors in state_dicts for prefix in _prefixes(tensors, expected))
    prefix, stored = max(candidates, key=lambda pair: len(_strip_prefix(*pair).keys() & expected.keys()))
    weights = _strip_prefix(prefix, stored)
    classes = _class_count(weights, expected)
    if classes and _can_set_class_count(build):
        module = build(num_classes=classes)
        expected = module.state_dict()
    problems = {
        "are missing": [name for name in expected if name not in weights and not name.endswith("num_batches_tracked")],
        "have no place in it": [name for name in weights if name not in expected],
        "have another shape": [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    if not any(problems.values()):
        module.load_state_dict(weights, strict=False)
    # Only unused matrices are reported, since a layer has one. A vector may be no more than a loss's class weights.
    copies = tuple(f".{name}" for name in expected)  # such as an average of the same layers
    others = (name for name in stored if not name.startswith(prefix) and not name.endswith(copies))
    vars(module)["tensors_left_out"] = [name for name in others if stored[name].ndim > 1]
    return module, {what: names for what, names in problems.items() if names}


def _prefixes(tensors: Tensors, expected: Tensors) -> list[str]:
    """Return the prefixes that the names may have, such as `module.` from DataParallel or `model.` from Lightning."""
    first = next(iter(expected), "")
    return ["", *(name.removesuffix(first) for name in tensors if name.endswith(f".{first}"))]


def _strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _class_count(weights: Tensors, expected: Tensors) -> int | None:
    """Return the number of classes that the weights imply, if the last mismatched tensor differs only in its rows."""
    differing = [name for name in expected if name in weights and weights[name].shape != expected[name].shape]
    if not differing:
        return None
    stored, built = weights[differing[-1]], expected[differing[-1]]
    return len(stored) if stored.ndim and stored.shape[1:] == built.shape[1:] else None


def _can_set_class_count(build: Any) -> bool:
    """Return whether the architecture accepts `num_classes`, and the user has not set it."""
    parameters = inspect.signature(build.func).parameters.values()
    accepts = any(
        parameter.name == "num_classes" or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters
    )
    return accepts and "num_classes" not in build.keywords
