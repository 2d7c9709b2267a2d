"""Keeps the module paths and names of released versions working, from one table.

Nothing is imported until a program asks for its old name. Paths here leave out the leading `veribench.`.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

ROOT = "veribench."

# A module's old path, and its path today.
MODULES = {
    "benchmarks.llamacpp.facts": "benchmarks.llamacpp.inspection",
    "benchmarks.onnx.providers": "core.providers",
    "benchmarks.served": "benchmarks.serving.backend",
    "benchmarks.servers": "benchmarks.serving.client",
    "benchmarks.tasks.classifiers": "benchmarks.tasks.image_models",
    "core.analysis.inference": "core.analysis.significance",
    "utils.backend": "utils.planning.backend",
    "utils.command": "utils.running.command",
    "utils.cpu": "utils.machine.cpu",
    "utils.documents": "utils.options.documents",
    "utils.downloads": "utils.catalog.downloads",
    "utils.entries": "utils.planning.entries",
    "utils.execute": "utils.running.execute",
    "utils.fit": "utils.planning.budget",
    "utils.flags": "utils.options.flags",
    "utils.hub": "utils.catalog.hub",
    "utils.imports": "utils.catalog.user_code",
    "utils.input_data": "utils.catalog.sample_data",
    "utils.inputs": "utils.catalog.shapes",
    "utils.live": "utils.running.live",
    "utils.matrix": "utils.planning.matrix",
    "utils.model_files": "utils.catalog.file_kinds",
    "utils.models": "utils.catalog.lookup",
    "utils.params": "utils.options.params",
    "utils.plan": "utils.planning.plan",
    "utils.probe": "utils.machine.probe",
    "utils.reproduce": "utils.reports.reproduce",
    "utils.request": "utils.options.request",
    "utils.scripts": "utils.catalog.scripts",
    "utils.settings": "utils.options.merge",
    "utils.store": "utils.running.recorder",
    "utils.system": "utils.machine.system",
    "utils.weights": "utils.catalog.weights",
    "utils.words": "utils.options.shell",
    "utils.workflows": "benchmarks.comfyui.workflow_file",
}

# For a module as it is named today: the names that it had, and each one's `module` or `module:new_name`.
NAMES: dict[str, dict[str, str]] = {
    "utils.results": {
        "run_files": "utils.history.runs",
        "find_run": "utils.history.runs",
    },
    "benchmarks.comfyui.image_generation": {"INTERPRETERS": "benchmarks.comfyui.checkout"},
    "benchmarks.serving.client": {
        "free_port": "benchmarks.serving.own_server",
        "OwnServer": "benchmarks.serving.own_server",
    },
    "benchmarks.tasks.own_models": {"Own": "benchmarks.tasks.positional:PositionalCall"},
    "benchmarks.tasks.task": {
        "model_folder": "benchmarks.tasks.sources",
        "describe_folder": "benchmarks.tasks.sources",
        "describe_files": "benchmarks.tasks.sources",
        "DISTINCT_ROWS": "benchmarks.tasks.preparation",
        "REFERENCE_CHUNK": "benchmarks.tasks.preparation",
        "CALIBRATION_ROWS": "benchmarks.tasks.preparation",
    },
    "core.analysis.metrics": {"outliers": "core.analysis.samples", "SAMPLES_NEEDED": "utils.retired"},
    "core.analysis.ranking": {
        "TIE_PERCENT": "core.analysis.gaps:SMALLEST_WIN_PERCENT",
        "TIE_PERCENT_FROM_ONE_ROUND": "core.analysis.gaps:CLEAR_PERCENT_FROM_ONE_ROUND",
    },
    "core.analysis.readings": {
        "HIGHER_IS_BETTER": "utils.retired",
        "LOWER_IS_BETTER": "utils.retired",
        "UNITS": "core.analysis.metric_names",
        "SMALLEST": "core.analysis.definitions",
        "FLOORS": "utils.retired",
    },
    "utils.catalog.file_kinds": {
        "onnx_files": "benchmarks.onnx.files",
        "STORAGES": "benchmarks.pytorch.files",
        "EXPORTED_TYPES": "benchmarks.pytorch.files",
        "SUPPLY_THE_ARCHITECTURE": "utils.catalog.architectures:NEEDS_AN_ARCHITECTURE",
    },
    "utils.catalog.lookup": {"FILE_ENDINGS": "utils.retired", "USE_CASES": "utils.catalog.hub_configs"},
    "utils.catalog.shapes": {"input_sets": "utils.catalog.given_inputs"},
    "utils.dashboard.pages": {"MOST_CELLS": "utils.dashboard.widgets", "MOST_RUNS": "utils.dashboard.slower_page"},
    "utils.options.request": {"Counts": "utils.retired"},
    "utils.planning.backend": {
        "WORKER_PACKAGES": "utils.planning.refusals",
        "PREPARING_PACKAGES": "utils.planning.refusals",
        "missing_packages": "utils.planning.refusals",
        "hardware_refusal": "utils.planning.refusals",
        "emulation": "utils.planning.refusals",
    },
    "utils.planning.budget": {"Room": "utils.planning.budget:MemoryBudget"},
    "utils.planning.matrix": {
        "POWER_MIN_TIME_S": "utils.planning.blocks",
        "COPIED": "utils.planning.blocks",
        "Fields": "utils.planning.blocks",
        "OF_AN_ENTRY": "utils.planning.unused",
        "OF_THE_REQUEST": "utils.planning.unused",
    },
    "utils.planning.plan": {"PRUNING": "utils.retired"},
    "utils.reports.answer": {"ranking_sections": "utils.retired", "sections": "utils.retired"},
    "utils.reports.charts": {"how": "utils.reports.charts:cell_label"},
    "utils.reports.files": {"as_markdown": "utils.reports.markdown_page"},
    "utils.reports.tables": {"model_label": "utils.retired", "footnote": "utils.retired"},
    "utils.reports.terminal": {
        "print_outlook": "utils.reports.listings",
        "print_plan": "utils.reports.listings",
        "print_catalogue": "utils.reports.listings",
    },
    "utils.reports.text": {"duration": "core.quantities", "size": "core.quantities", "counted": "core.quantities"},
}


def _old_name(module: ModuleType, name: str) -> Any:
    path = module.__name__.removeprefix(ROOT)
    had = NAMES.get(path, {})
    if name == "__all__":  # for `import *`
        return [each for each in (*vars(module), *had) if not each.startswith("_")]
    if f"{path}.{name}" in MODULES:
        return importlib.import_module(f"{module.__name__}.{name}")
    if name not in had:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    place, _, attribute = had[name].partition(":")
    return getattr(importlib.import_module(ROOT + place), attribute or name)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_old_name, module)


class _Moved(SourceFileLoader):
    """Gives the very module that has today's path, so that there is one copy of each class."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.name)

    def get_code(self, fullname: str) -> CodeType | None:  # for `python -m`
        return super().get_code(self.name)


class _Finder:
    _HAVE_LOST_NAMES = {*NAMES, *(path.rpartition(".")[0] for path in MODULES)}

    def find_spec(self, name: str, folders: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(ROOT):
            return None
        path = name.removeprefix(ROOT)
        if path in MODULES and (today := importlib.util.find_spec(ROOT + MODULES[path])) and today.origin:
            return ModuleSpec(name, _Moved(today.name, today.origin), origin=today.origin)
        if path in self._HAVE_LOST_NAMES and (spec := PathFinder.find_spec(name, folders)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
