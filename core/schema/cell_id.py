"""Builds a cell's id, which is readable and is the same on every machine."""

from pathlib import PurePath
from typing import Any

from veribench.core.schema.axes import DEFAULTS, MAIN_AXES, OPTIONAL_AXES, without_folder
from veribench.core.schema.spec import Input, Spec


def cell_id(spec: Spec) -> str:
    """Return the id of the cell: its main axes and then its other options, joined by slashes."""
    parts = [axis.in_id(value) for name, axis in MAIN_AXES.items() if (value := getattr(spec, name)) is not None]
    return "/".join([*map(str, parts), *option_labels(spec)])


def option_labels(spec: Spec) -> list[str]:
    """Return what the user set besides the main axes, each as `name=value`."""
    optional_axes = {
        axis.label or name: axis.in_id(getattr(spec, name))
        for name, axis in OPTIONAL_AXES.items()
        if getattr(spec, name) != DEFAULTS[name]
    }
    chosen = {
        **optional_axes,
        "concurrency": "capacity" if spec.find_capacity else spec.concurrency,
        "provider_options": _format_pairs(spec.runtime.provider_options)
        if spec.runtime and not spec.options_name
        else None,
        "architecture": _short_code_source(spec.architecture) if spec.architecture else None,
        "shape": " ".join(filter(None, map(_format_input, spec.inputs))) or None,
        "kwargs": _format_pairs(spec.kwargs),
        **dict(sorted(spec.params.items())),
        "args": " ".join(map(without_folder, spec.script_args)) or None,
    }
    return [f"{name}={without_folder(str(value))}" for name, value in chosen.items() if value is not None]


def _format_pairs(values: dict[str, Any] | None) -> str | None:
    return ",".join(f"{name}={without_folder(str(value))}" for name, value in sorted((values or {}).items())) or None


def _short_code_source(source: str) -> str:
    """Return `folder/file.py:name` as `file:name`, and any other source unchanged."""
    location, _, name = source.rpartition(":")
    return f"{PurePath(location).stem}:{name}" if location.endswith(".py") else source


def _format_input(model_input: Input) -> str:
    """Return the input's shape or file name, preceded by its name if it has one."""
    description = "x".join(map(str, model_input.shape or [])) or PurePath(model_input.file or "").name
    return f"{model_input.name}:{description}" if model_input.name and description else description
