"""A cell's id: readable, and the same on every machine."""

import re
from pathlib import PurePath
from typing import Any

from veribench.core.schema import Input, Spec


def cell_id(spec: Spec) -> str:
    parts = [
        spec.framework,
        spec.use_case,
        spec.mode,
        spec.model,
        spec.variant,
        spec.precision,
        spec.device_kind,
    ]
    if spec.batch_size is not None:
        parts.append(f"b{spec.batch_size}")
    return "/".join(parts + options(spec))


def options(spec: Spec) -> list[str]:
    """What the user set besides the axes, as `name=value`."""
    chosen = {
        "weights": spec.weights if spec.weights != "pretrained" else None,
        "options": spec.options_name,
        "threads": spec.threads,
        "provider": spec.provider,
        "provider_options": _pairs(spec.runtime.provider_options) if spec.runtime and not spec.options_name else None,
        "shape": " ".join(filter(None, map(_shape, spec.inputs))) or None,
        "kwargs": _pairs(spec.kwargs),
        **dict(sorted(spec.params.items())),
        "args": " ".join(map(_portable, spec.script_args)) or None,
    }
    return [f"{name}={_portable(str(value))}" for name, value in chosen.items() if value is not None]


def _pairs(values: dict[str, Any] | None) -> str | None:
    return ",".join(f"{name}={_portable(str(value))}" for name, value in sorted((values or {}).items())) or None


def _shape(each: Input) -> str:
    described = "x".join(map(str, each.shape or [])) or PurePath(each.file or "").name
    return f"{each.name}:{described}" if each.name and described else described


def _portable(word: str) -> str:
    """An absolute path, alone or after `=`, shrinks to its file name."""
    match = re.fullmatch(r"(--[\w-]+=)?((?:/|[A-Za-z]:[\\/]).*)", word)
    return f"{match[1] or ''}{PurePath(match[2]).name}" if match else word
