"""Finds the back ends: the built-in ones, and those that installed packages add."""

import re
from collections.abc import Callable, Mapping
from importlib import metadata

from veribench.utils.declaration import Declaration, broken_plug_in

GROUP = "veribench.backends"


def find_backends(
    built_in: Mapping[str, str], check: Callable[[Declaration], None]
) -> tuple[dict[str, Declaration], dict[str, str]]:
    """Those that work, and for each plug-in that does not, why. `check` raises on a declaration that is wrong."""
    found = {name: _load(metadata.EntryPoint(name, target, GROUP), check) for name, target in built_in.items()}
    broken = {}
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda each: each.name):
        try:
            if entry.name in found:
                raise ValueError("another back end has that name")
            found[entry.name] = _load(entry, check)
        except (Exception, SystemExit) as error:  # whatever its import does
            broken[entry.name] = broken_plug_in(entry.name, _package_of(entry), f"{type(error).__name__}: {error}")
    return found, broken


def _load(entry: metadata.EntryPoint, check: Callable[[Declaration], None]) -> Declaration:
    if not re.fullmatch(r"[\w.-]+", entry.name):
        raise ValueError("a back end's name may hold only letters, digits, dots and hyphens")
    backend_class = entry.load()
    if not (isinstance(backend_class, type) and issubclass(backend_class, Declaration)):
        raise TypeError(f"{entry.value} is no subclass of Backend")
    backend = backend_class()
    backend.name, backend.title, backend.distribution = entry.name, backend.title or entry.name, _package_of(entry)
    check(backend)
    # A worker in another environment needs the plug-in there too.
    backend.packages = tuple(map(_normalised, filter(None, [*backend.packages, backend.distribution])))
    return backend


def _package_of(entry: metadata.EntryPoint) -> str | None:
    return entry.dist.name if entry.dist else None


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
