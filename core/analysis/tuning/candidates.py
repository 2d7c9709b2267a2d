"""Arranges the candidates of a search: into configurations, along the settings that it varies, and by their answers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from veribench.core.common import providers
from veribench.core.schema import Cell, RuntimeOptions, Spec
from veribench.core.schema.axes import DEFAULTS
from veribench.core.schema.cell_id import cell_id, option_labels

# Changing one of these needs no new conversion, so a search climbs along them, in this order.
SETTINGS = ("batch_size", "threads", "kv_cache", "flash_attention", "micro_batch", "batching")
DEFAULT_MICRO_BATCH = 512
CHEAP_VARIANTS = ("eager", "channels_last", "cuda_graph")


class Configuration:
    """The candidates that share a runtime, a precision and a variant, and differ only in their `SETTINGS`."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells
        self.spec = cells[0].spec
        self.ladders = {name: _ladder(name, cells) for name in SETTINGS}

    def nearest(self, settings: Mapping[str, Any], fixed: str | None = None) -> Cell:
        """Return the candidate that has most of these settings, and surely the one that `fixed` names."""

        def distance(cell: Cell) -> tuple[bool, int, float]:
            differing = [name for name, value in settings.items() if getattr(cell.spec, name) != value]
            batch_ratio = (cell.spec.batch_size or 1) / (settings.get("batch_size") or 1)
            return fixed in differing, len(differing), abs(math.log(batch_ratio))

        return min(self.cells, key=distance)

    def start(self, batch_size: int | None) -> Cell:
        """Return the candidate with the usual settings at about this batch size."""
        usual = {
            "threads": self.ladders["threads"][-1],
            "flash_attention": "on",
            "kv_cache": "f16",
            "micro_batch": None,
        }
        return self.nearest(usual | {"batch_size": batch_size})

    def step(self, cell: Cell, setting: str, steps: int) -> Cell | None:
        """Return the candidate that lies so many steps up a setting's ladder, or None if the ladder ends at `cell`."""
        ladder, current = self.ladders[setting], getattr(cell.spec, setting)
        value = ladder[min(max(0, ladder.index(current) + steps), len(ladder) - 1)]
        return None if value == current else self.nearest(settings_of(cell.spec) | {setting: value}, setting)


def _ladder(setting: str, cells: Iterable[Cell]) -> list[Any]:
    """Return a setting's values in ascending order, or as they were given if they are no numbers."""
    values = list(dict.fromkeys(getattr(cell.spec, setting) for cell in cells))
    if any(isinstance(value, str) for value in values):
        return values
    return sorted(values, key=lambda value: value or (DEFAULT_MICRO_BATCH if setting == "micro_batch" else math.inf))


def settings_of(spec: Spec) -> dict[str, Any]:
    """Return the spec's value of each of `SETTINGS`."""
    return {name: getattr(spec, name) for name in SETTINGS}


def configurations(cells: Iterable[Cell]) -> list[Configuration]:
    """Return the configurations of the candidates, in the order in which they first appear."""
    groups: defaultdict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        groups[cell.spec.key_ignoring(*SETTINGS)].append(cell)
    return list(map(Configuration, groups.values()))


def is_pruned(spec: Spec) -> bool:
    """Return whether the cell's variant removes weights."""
    return spec.variant.startswith("pruned")


def may_be_lossy(spec: Spec, baseline: Spec) -> bool:
    """Return whether the spec alone shows that the candidate's answers may differ from the baseline's."""
    return spec.compute_precision not in (baseline.precision, "fp32") or spec.kv_cache != "f16" or is_pruned(spec)


def is_repairable(spec: Spec) -> bool:
    """Return whether the cell is made by a static int8 recipe that a search can change."""
    return spec.precision == "int8" and bool(spec.calibration) and spec.framework in ("onnx", "openvino")


def tier(spec: Spec, baseline: Spec) -> int:
    """Return when a configuration is tried. The lowest tier is the cheapest to build, and the likeliest to win."""
    if is_pruned(spec):
        return 3
    if spec.variant not in CHEAP_VARIANTS:
        return 2
    return int(spec.variant != "eager" or bool(spec.provider) or spec.device != baseline.device)


def answers_key(spec: Spec, at_any_batch: bool = False) -> str:
    """Return a key that is equal for the candidates that give the same answers, so that one scoring serves them all."""
    mixes_rows = (spec.precision_info.scales_per_batch or spec.variant_source) and not at_any_batch
    same = {name: DEFAULTS[name] for name in SETTINGS if name != "kv_cache"}
    return cell_id(spec.model_copy(update=same | {"batch_size": spec.batch_size if mixes_rows else None}))


def with_recipe(cell: Cell, name: str, **recipe: Any) -> Cell:
    """Return the cell with more int8 options, as a config's `runtime_options` of that name would make it."""
    spec = cell.spec
    runtime = RuntimeOptions(**(spec.runtime.to_dict() if spec.runtime else {}) | recipe)
    spec = spec.model_copy(
        update={"runtime": runtime, "options_name": "-".join(filter(None, [spec.options_name, name]))}
    )
    return cell.model_copy(update={"spec": spec, "id": cell_id(spec)})


def candidate_name(spec: Spec, with_settings: bool = True) -> str:
    """Return a name that tells a candidate, or its whole configuration, from the others of its search."""
    job: dict[str, Any] = {
        "params": {},
        "inputs": [],
        "kwargs": {},
        "architecture": None,
        "weights": "pretrained",
        "rate": None,
    }
    job["provider"] = spec.provider and spec.provider.removesuffix(providers.SUFFIX)
    spec = spec.model_copy(update=job | ({} if with_settings else {name: DEFAULTS[name] for name in SETTINGS}))
    words = [
        spec.framework,
        spec.variant != "eager" and spec.variant,
        spec.precision,
        spec.device not in ("cpu", "auto") and not spec.provider and spec.device,
        spec.batch_size and f"b{spec.batch_size}",
        (labels := option_labels(spec)) and f"({', '.join(labels)})",
    ]
    return " ".join(word for word in words if isinstance(word, str))
