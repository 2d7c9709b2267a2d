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
SAFE_GLOBALS = {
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


def _resolve_if_trusted(name: str) -> Any:
    """Return the object of that dotted name if it is a known layer class or harmless data, and otherwise None."""
    if name not in SAFE_GLOBALS and not name.startswith(LAYER_PACKAGES):
        return None
    module, _, attribute = name.rpartition(".")
    try:
        value = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        return None
    return value if name in SAFE_GLOBALS or (isinstance(value, type) and issubclass(value, torch.nn.Module)) else None


def load_pickle(path: Path, trust_code: bool) -> Any:
    """Load a file that `torch.save` wrote, onto the CPU.

    Unless `trust_code` is set, raise Skip if that would run anything but the layers of known libraries.
    """
    if trust_code:
        return torch.load(path, map_location="cpu", weights_only=False)
    try:
        if not zipfile.is_zipfile(path):  # The format from before torch 1.6 cannot be inspected.
            return torch.load(path, map_location="cpu", weights_only=True)
        needed = {
            name: _resolve_if_trusted(name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        }
    except pickle.UnpicklingError as error:
        raise Skip(f"{path.name} cannot be checked for code ({error}). If you trust it, add --trust-code") from error
    untrusted = sorted(name for name, value in needed.items() if value is None)
    if untrusted:
        raise Skip(f"loading {path.name} would run {', '.join(untrusted[:3])}. If you trust the file, add --trust-code")
    try:
        with torch.serialization.safe_globals([(value, name) for name, value in needed.items()]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Skip(f"torch's safe loader refuses {path.name}. If you trust the file, add --trust-code") from error
