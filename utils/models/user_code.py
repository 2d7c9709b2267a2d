"""A user's `module:name` or `file.py:name`: found by the parent, and imported only by a worker."""

import importlib
import importlib.util
import os
import random
import sys
import sysconfig
from functools import reduce
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Failure, suggestion


def locate_code(source: str) -> str | None:
    """`source` with a file's absolute path, or None if it names nothing that could be imported."""
    place, _, name = source.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        return None
    file = Path(os.path.expanduser(place if place.endswith(".py") else f"{place}.py"))
    if os.path.isfile(file):
        return f"{file.absolute()}:{name}"
    root = place.partition(".")[0]
    if not all(part.isidentifier() for part in place.split(".")):
        return None
    try:
        found = importlib.util.find_spec(root)
    except ValueError:  # a loaded module without a spec, such as __main__
        found = None
    return (
        source
        if (found and found.origin) or (place != root and os.path.isdir(root)) or os.path.isfile(f"{root}/__init__.py")
        else None
    )


def seed_random_numbers() -> None:
    """Seed Python's, NumPy's and torch's generators, so that the user's code draws alike in every process."""
    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


def import_seeded(source: str) -> Any:
    """Import the user's model or variant. What it draws next is the same whether or not it was imported before."""
    seed_random_numbers()
    found = import_code(source)
    seed_random_numbers()
    return found


def import_code(source: str) -> Any:
    place, _, name = source.rpartition(":")
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).parent) if is_file else os.getcwd())
    module = importlib.import_module(Path(place).stem if is_file else place)
    if is_file and Path(module.__file__ or "").resolve() != Path(place).resolve():
        raise Failure(f"{place} has the name of a module that is already loaded. Rename it")
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise Failure(f"{place} has no '{name}'.{suggestion(name, dir(module))}") from error


def users_files() -> list[Path]:
    """The loaded modules that are neither installed nor ours. A cache of their model must follow them."""
    ours = Path(__file__).resolve().parents[2]
    roots = (
        *sysconfig.get_paths().values(),
        *(str(ours / part) for part in ("benchmarks", "core", "utils", "__init__")),
    )
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    return [
        Path(f)
        for f in files
        if isinstance(f, str) and os.path.isfile(f) and not f.startswith(roots) and "site-packages" not in f
    ]
