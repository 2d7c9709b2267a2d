"""Describes a model file from its content, without executing any of it. Each backend declares its kinds of file.

A file that holds only weights also needs --architecture, which `with_architecture` adds to its description.
"""

import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

from veribench.core.common.errors import PlanningError, UsageError
from veribench.core.schema import BATCH, Input
from veribench.utils.config import ModelInfo, registry, torchvision_models
from veribench.utils.declaration import BackendDeclaration, FileKind
from veribench.utils.inputs.model_input import ModelInput, unnamed_axis
from veribench.utils.machine.system import call_in_child
from veribench.utils.models.user_code import locate_code

ARCHITECTURE_HINT = (
    "Add --architecture with a torchvision or timm name, or with my_module:my_function, which builds the model"
)
PRECISION_BY_DTYPE = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
LIVE_SUFFIX = ".live"  # The API saves an object in memory to a file with this ending.


def describe_file(path: Path) -> ModelInfo:
    """Return what can be known of a model file. Raise UsageError if no backend can read it."""
    try:
        backend, kind = _kind_of(path)
        guesses = {"use_case": "forward", "loader": kind.loader, "parameters_m": path.stat().st_size / 4e6}
        with backend.plugin_errors_as(UsageError):
            facts = (
                guesses
                | _read_fields(backend, kind, path)
                | {"label": path.name, "source": str(path), "path": str(path)}
            )
            return ModelInfo.model_validate(facts)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def _read_fields(backend: BackendDeclaration, kind: FileKind, path: Path) -> dict[str, Any]:
    """Return the fields of a ModelInfo that the backend reads from the file."""
    if isinstance(kind.describe, str):
        try:
            facts = dict(call_in_child(None, kind.describe, str(path)))
        except UsageError as error:
            raise UsageError(f"{backend.title} cannot read {path}: {error}") from error
    else:
        facts = kind.describe(path)
    return facts | {"inputs": list(map(_as_input, facts.get("inputs", [])))}


def _as_input(given: Input | dict[str, Any]) -> Input:
    """Return a backend's description of an input as an `Input`. In a dict's shape, -1 is a dynamic axis."""
    if isinstance(given, Input):
        return given
    checked = ModelInput.model_validate(given | {"shape": None})
    if given.get("shape") is not None:
        checked.shape = [
            unnamed_axis(axis, checked.name) if size == -1 else size for axis, size in enumerate(given["shape"])
        ]
    return checked


def file_endings() -> tuple[str, ...]:
    """Return the file name endings of every kind of model file."""
    return tuple(ending for _, kind in _kinds() for ending in kind.endings)


def loader_by_ending(name: str) -> str:
    """Return the likely loader for a file that has not been downloaded, and so cannot be read."""
    return next((kind.loader for _, kind in _kinds() if name.endswith(kind.endings)), "pickle")


def _kinds() -> list[tuple[BackendDeclaration, FileKind]]:
    """Return each kind of file with its backend. Plugins come first, since one byte marks some built-in kinds."""
    backends = sorted(registry().backends.values(), key=lambda backend: backend.distribution is None)
    return [(backend, kind) for backend in backends for kind in backend.file_kinds]


def _kind_of(path: Path) -> tuple[BackendDeclaration, FileKind]:
    """Return the backend and the kind that the file's first bytes match, or else its ending."""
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
        f"{path} is not a kind of model file that Veribench reads. Install a plugin for it, or wrap it in a --script."
        + broken
    )


def dominant_precision(elements: Counter[str]) -> str:
    """Return the precision of most weights, given their number for each float type as NumPy names it."""
    return PRECISION_BY_DTYPE.get(elements.most_common(1)[0][0], "native") if elements else "fp32"


def with_architecture(model: ModelInfo, name: str | None) -> ModelInfo:
    """Return the model with its --architecture, if it is a file of weights alone.

    Raise if that is missing or unknown.
    """
    if not registry().loaders[model.loader].needs_architecture:
        return model
    if not name:
        raise PlanningError(f"{model.source} is {model.holds}, not a model. {ARCHITECTURE_HINT}.")
    if ":" in name:
        if not (code := locate_code(name)):
            raise UsageError(f"cannot find the architecture {name}. Give it as file.py:function or module:function.")
        if model.use_case != "forward":
            raise PlanningError(
                f"{name} does not say how its images are preprocessed, so it cannot be measured as {model.use_case}."
            )
        return model.model_copy(update={"architecture": code})
    if name not in torchvision_models():  # Only the libraries themselves know the other names.
        call_in_child(None, "veribench.benchmarks.models.architectures:check_name", name)
    return model.model_copy(update={"architecture": name, "inputs": [image_input(3, 224, 224)]})


def image_input(*sizes: int) -> ModelInput:
    """Return an image input with a batch axis and then these sizes."""
    return ModelInput(name="input", shape=[BATCH, *sizes], shape_from="preprocessor")
