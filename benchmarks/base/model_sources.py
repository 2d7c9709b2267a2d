"""Finds the folder that holds a model, and computes the digests that identify it."""

import hashlib
import inspect
import os
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import State
from veribench.core.common.cache import content_digest
from veribench.core.common.errors import Skip, SkipModel
from veribench.core.schema import Spec
from veribench.core.worker.arrays import leaves
from veribench.utils.config import ModelInfo
from veribench.utils.models import hub, hub_files
from veribench.utils.models.downloads import RANDOM_WEIGHTS_HINT
from veribench.utils.models.hub_files import loading_options


def model_folder(model: ModelInfo, spec: Spec, needs: tuple[str, ...] = ()) -> Path:
    """Return the model's folder: the user's, or the hub's copy, which is downloaded if necessary.

    `needs` are patterns of further files that must be there. For random weights, only the settings are downloaded.
    """
    if model.path:
        return Path(model.path)
    assert model.repo
    try:
        return hub.fetch(model.repo, spec.downloads, needs, weights=spec.weights == "pretrained")
    except Skip as why:
        raise SkipModel(f"{why}. {RANDOM_WEIGHTS_HINT}" if spec.weights == "pretrained" else str(why)) from why


def model_folder_with_optional(
    model: ModelInfo, spec: Spec, optional: tuple[str, ...], needs: tuple[str, ...] = ()
) -> Path:
    """Return the model's folder, also with the `optional` files if the model has them and they can be downloaded."""
    try:
        return model_folder(model, spec, (*needs, *optional))
    except SkipModel:
        return model_folder(model, spec, needs)


def settings_digest(folder: Path, patterns: tuple[str, ...] = ("*",)) -> str:
    """Return a digest of the configuration and tokenizer files in the folder that match the patterns."""
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    return content_digest(path for path in files if path.suffix in (".json", ".txt", ".model"))


def describe_folder(folder: Path, spec: Spec) -> State:
    """Return a model folder's path, digests and size, for a task's state. Raise Skip if it lacks the weights."""
    facts: State = {"folder": str(folder), "settings_digest": settings_digest(folder)}
    if spec.weights == "random":
        return facts
    files = hub_files.weight_files(folder)
    if not files:
        raise Skip(f"{folder} holds no weights. {RANDOM_WEIGHTS_HINT}")
    if variant := loading_options(folder).get("variant"):
        facts["stored_as"] = variant
    return facts | describe_files(files)


def describe_files(files: list[Path]) -> State:
    """Return the digest and the total size of a model's weight files, for a task's state."""
    return {
        "weights_digest": content_digest(files),
        "disk_gb": sum(file.stat().st_size for file in files) / 1e9,
    }


def weights_digest(module: Any) -> str:
    """Return a digest of a torch module's weights, for a model that has no file of them."""
    import torch

    hasher = hashlib.sha256()
    for tensor in leaves(module.state_dict()):
        if isinstance(tensor, torch.Tensor):
            plain = tensor.int_repr() if tensor.is_quantized else tensor
            hasher.update(plain.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()[:16]


def source_files(module: Any) -> list[Path]:
    """Return the files that define a torch module's layers.

    Those of installed packages are included, since a package's version may not change with its code.
    """
    files = {getattr(inspect.getmodule(type(layer)), "__file__", None) for layer in module.modules()}
    return [Path(file) for file in files if file and os.path.isfile(file)]
