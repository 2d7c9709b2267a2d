"""Handles a user's `module:name` or `file.py:name`. The parent only locates it, and only a worker imports it."""

import importlib
import importlib.util
import os
import random
import sys
import sysconfig
from functools import reduce
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Failure, did_you_mean


def locate_code(source: str) -> str | None:
    """Return `source` with any file's path made absolute, or None if it names nothing that could be imported."""
    location, _, name = source.rpartition(":")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        return None
    file = Path(os.path.expanduser(location if location.endswith(".py") else f"{location}.py"))
    if os.path.isfile(file):
        return f"{file.absolute()}:{name}"
    root = location.partition(".")[0]
    if not all(part.isidentifier() for part in location.split(".")):
        return None
    try:
        module_spec = importlib.util.find_spec(root)
    except ValueError:  # a loaded module without a spec, such as __main__
        module_spec = None
    is_installed = module_spec and module_spec.origin
    is_in_working_folder = (location != root and os.path.isdir(root)) or os.path.isfile(f"{root}/__init__.py")
    return source if is_installed or is_in_working_folder else None


def seed_random_numbers() -> None:
    """Seed Python's, NumPy's and torch's generators, so that the user's code draws alike in every process."""
    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


def import_seeded(source: str) -> Any:
    """Import and return the user's model or variant, with the random generators seeded before and after.

    The numbers that it draws next are then the same whether or not it was imported before.
    """
    seed_random_numbers()
    imported = _import_code(source)
    seed_random_numbers()
    return imported


def _import_code(source: str) -> Any:
    """Import a `module:name` or `file.py:name`, and return the object that it names."""
    location, _, name = source.rpartition(":")
    is_file = location.endswith(".py")
    sys.path.insert(0, str(Path(location).parent) if is_file else os.getcwd())
    module = importlib.import_module(Path(location).stem if is_file else location)
    if is_file and Path(module.__file__ or "").resolve() != Path(location).resolve():
        raise Failure(f"{location} has the name of a module that is already loaded. Rename it")
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise Failure(f"{location} has no '{name}'.{did_you_mean(name, dir(module))}") from error


def loaded_user_files() -> list[Path]:
    """Return the files of the loaded modules that are neither installed nor part of Veribench.

    A cached model must be rebuilt when one of them changes.
    """
    package_root = Path(__file__).resolve().parents[2]
    roots = (
        *sysconfig.get_paths().values(),
        *(str(package_root / part) for part in ("benchmarks", "core", "utils", "__init__")),
    )
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    return [
        Path(file)
        for file in files
        if isinstance(file, str) and os.path.isfile(file) and not file.startswith(roots) and "site-packages" not in file
    ]
