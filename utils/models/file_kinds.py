"""What a model file is, from its content and without executing any of it. Each back end knows its own kinds."""

import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Unplannable, UsageError
from veribench.core.schema import BATCH, Input
from veribench.utils.config import ModelInfo, registry, torchvision_models
from veribench.utils.declaration import Declaration, FileKind
from veribench.utils.inputs.model_input import ModelInput, unnamed
from veribench.utils.machine.system import call_in_child
from veribench.utils.models.user_code import locate_code

# MERGED: What --architecture says of a file of weights, without importing torch.


NEEDS_AN_ARCHITECTURE = (
    "Add --architecture with a torchvision or timm name, or with my_module:my_function, which builds the model"
)


def with_architecture(model: ModelInfo, name: str | None) -> ModelInfo:
    if not registry().loaders[model.loader].needs_architecture:
        return model
    if not name:
        raise Unplannable(f"{model.source} is {model.holds}, not a model. {NEEDS_AN_ARCHITECTURE}.")
    if ":" in name:
        if not (code := locate_code(name)):
            raise UsageError(f"cannot find the architecture {name}. Give it as file.py:function or module:function.")
        if model.use_case != "forward":
            raise Unplannable(f"{name} tells no preprocessing, so it cannot be measured as {model.use_case}.")
        return model.model_copy(update={"architecture": code})
    if name not in torchvision_models():  # the others are known only to their libraries
        call_in_child(None, "veribench.benchmarks.models.architectures:check_name", name)
    return model.model_copy(update={"architecture": name, "inputs": [picture(3, 224, 224)]})


def picture(*sizes: int) -> ModelInput:
    return ModelInput(name="input", shape=[BATCH, *sizes], shape_from="preprocessor")


LABELS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}

LIVE_SUFFIX = ".live"  # of a file that the API makes of an object


def describe_file(path: Path) -> ModelInfo:
    try:
        backend, kind = _kind_of(path)
        guesses = {"use_case": "forward", "loader": kind.loader, "parameters_m": path.stat().st_size / 4e6}
        with backend.blamed(UsageError):
            facts = (
                guesses | _described(backend, kind, path) | {"label": path.name, "source": str(path), "path": str(path)}
            )
            return ModelInfo.model_validate(facts)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def _described(backend: Declaration, kind: FileKind, path: Path) -> dict[str, Any]:
    if isinstance(kind.describe, str):
        try:
            facts = dict(call_in_child(None, kind.describe, str(path)))
        except UsageError as error:
            raise UsageError(f"{backend.title} cannot read {path}: {error}") from error
    else:
        facts = kind.describe(path)
    return facts | {"inputs": list(map(_as_input, facts.get("inputs", [])))}


def _as_input(given: Input | dict[str, Any]) -> Input:
    if isinstance(given, Input):
        return given
    checked = ModelInput.model_validate(given | {"shape": None})
    if given.get("shape") is not None:
        checked.shape = [
            unnamed(axis, checked.name) if size == -1 else size for axis, size in enumerate(given["shape"])
        ]
    return checked


def file_endings() -> tuple[str, ...]:
    return tuple(ending for _, kind in _kinds() for ending in kind.endings)


def loader_by_ending(name: str) -> str:
    """For a file that cannot be read yet."""
    return next((kind.loader for _, kind in _kinds() if name.endswith(kind.endings)), "pickle")


def _kinds() -> list[tuple[Declaration, FileKind]]:
    """Plug-ins come first, since a single byte is all that marks some built-in kinds."""
    backends = sorted(registry().backends.values(), key=lambda backend: backend.distribution is None)
    return [(backend, kind) for backend in backends for kind in backend.file_kinds]


def _kind_of(path: Path) -> tuple[Declaration, FileKind]:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise UsageError(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    for backend, kind in _kinds():
        if kind.matches(start):
            return backend, kind
    for backend, kind in _kinds():
        if kind.by_ending and path.suffix.lower() in kind.endings:
            return backend, kind
    broken = "".join(f" Note that {cause}." for cause in registry().broken_backends.values())
    raise UsageError(
        f"{path} is not a kind of model file that Veribench reads. Install a plug-in for it, or wrap it in a --script."
        + broken
    )


def commonest_precision(elements: Counter[str]) -> str:
    """From the number of weights of each floating type, named as in NumPy."""
    return LABELS.get(elements.most_common(1)[0][0], "native") if elements else "fp32"
