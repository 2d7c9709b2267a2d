"""Loads a PyTorch pickle without letting it run code that the user has not vouched for."""

import importlib
import pickle
import zipfile
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Skip

import torch

LAYER_PACKAGES = ("torch.nn.", "torch.ao.nn.", "torchvision.", "timm.", "ultralytics.")
# Plain data that training checkpoints carry beside the layers.
HARMLESS = {
    "builtins.set",
    "functools.partial",  # it can wrap only what is itself allowed
    *(f"torch.nn.functional.{name}" for name in ("relu", "gelu", "silu", "mish", "elu", "leaky_relu")),
    "torch._C._nn.gelu",
    "torch.ScriptObject",
    "pathlib.PosixPath",
    "types.SimpleNamespace",
    "argparse.Namespace",
    "ultralytics.utils.IterableSimpleNamespace",
    "ultralytics.utils.loss.v8DetectionLoss",
    "ultralytics.utils.loss.E2ELoss",
    "ultralytics.utils.loss.E2EDetectLoss",
}


def _trusted(name: str) -> Any:
    if name not in HARMLESS and not name.startswith(LAYER_PACKAGES):
        return None
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        return None
    return found if name in HARMLESS or (isinstance(found, type) and issubclass(found, torch.nn.Module)) else None


def load_pickle(path: Path, trust_code: bool) -> Any:
    if trust_code:
        return torch.load(path, map_location="cpu", weights_only=False)
    try:
        if not zipfile.is_zipfile(path):  # the format from before 1.6, which cannot be looked into
            return torch.load(path, map_location="cpu", weights_only=True)
        needed = {name: _trusted(name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)}
    except pickle.UnpicklingError as error:
        raise Skip(f"what {path.name} would run cannot be told ({error}). If you trust it, add --trust-code") from error
    if foreign := sorted(name for name, found in needed.items() if found is None):
        raise Skip(f"loading {path.name} would run {', '.join(foreign[:3])}. If you trust the file, add --trust-code")
    try:
        with torch.serialization.safe_globals([(found, name) for name, found in needed.items()]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Skip(f"torch's safe loader refuses {path.name}. If you trust the file, add --trust-code") from error
