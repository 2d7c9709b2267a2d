"""A cell's id: readable, and the same on every machine."""

import re
from pathlib import PurePath
from typing import Any

from veribench.core.schema.axes import DEFAULTS, MAIN_AXES, OPTIONAL_AXES
from veribench.core.schema.spec import Input, Spec


def cell_id(spec: Spec) -> str:
    parts = [axis.in_id(value) for name, axis in MAIN_AXES.items() if (value := getattr(spec, name)) is not None]
    return "/".join(parts + options(spec))


def options(spec: Spec) -> list[str]:
    """What the user set besides the main axes, as `name=value`."""
    chosen = {
        **{
            axis.label or name: axis.in_id(value)
            for name, axis in OPTIONAL_AXES.items()
            if (value := getattr(spec, name)) != DEFAULTS[name]
        },
        "concurrency": "capacity" if spec.find_capacity else spec.concurrency,
        "provider_options": _pairs(spec.runtime.provider_options) if spec.runtime and not spec.options_name else None,
        "architecture": _code_name(spec.architecture) if spec.architecture else None,
        "shape": " ".join(filter(None, map(_shape, spec.inputs))) or None,
        "kwargs": _pairs(spec.kwargs),
        **dict(sorted(spec.params.items())),
        "args": " ".join(map(_portable, spec.script_args)) or None,
    }
    return [f"{name}={_portable(str(value))}" for name, value in chosen.items() if value is not None]


def _pairs(values: dict[str, Any] | None) -> str | None:
    return ",".join(f"{name}={_portable(str(value))}" for name, value in sorted((values or {}).items())) or None


def _code_name(source: str) -> str:
    place, _, name = source.rpartition(":")
    return f"{PurePath(place).stem}:{name}" if place.endswith(".py") else source


def _shape(each: Input) -> str:
    described = "x".join(map(str, each.shape or [])) or PurePath(each.file or "").name
    return f"{each.name}:{described}" if each.name and described else described


def _portable(word: str) -> str:
    """An absolute path, alone or after `=`, shrinks to its file name."""
    match = re.fullmatch(r"(--[\w-]+=)?((?:/|[A-Za-z]:[\\/]).*)", word)
    return f"{match[1] or ''}{PurePath(match[2]).name}" if match else word
