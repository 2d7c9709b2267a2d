"""A block is the cells of one model on one framework and device, before they are written out."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from veribench.core.common.errors import Unplannable
from veribench.core.common.notices import Notice
from veribench.core.schema import Spec, System
from veribench.core.schema.axes import AXIS_FLAGS, LOAD_AXES, OPTIONAL_AXES
from veribench.utils.config import ModelInfo, Workload
from veribench.utils.models.scripts import Script
from veribench.utils.options.request import Entry, Request

POWER_MIN_TIME_S = 3  # energy counters tick about ten times a second
# Each value of these sets the spec's field of that name, and nothing else.
PLAIN_AXES = ("precision", *(name for name in OPTIONAL_AXES if name in AXIS_FLAGS and name not in LOAD_AXES))

Fields = dict[str, Any]


@dataclass(frozen=True)
class Block:
    """Its cells are the product of `axes`."""

    model: ModelInfo
    script: Script | None
    named: bool  # the user named the model, rather than getting it from a preset
    device_named: bool
    fixed: Fields
    axes: list[list[Fields]]  # each point on an axis sets some of the spec's fields
    error: Unplannable | None = None  # why the model has only this one cell, which is a SKIP
    warnings: list[Notice] = field(default_factory=list)  # about its data
    data_notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def specs(self) -> Iterator[Spec]:
        for points in itertools.product(*self.axes):
            yield Spec(**self.fixed | {name: value for point in points for name, value in point.items()})


def points(name: str, values: Iterable[Any]) -> list[Fields]:
    """An axis without values has one point, which leaves the spec's default."""
    return [{name: value} for value in dict.fromkeys(values)] or [{}]


def best_device(system: System) -> str:
    """An integrated GPU may claim more memory, since it counts the host's."""
    best = max(system.gpus, key=lambda gpu: (not gpu.is_integrated, gpu.memory_gb or 0), default=None)
    return best.device if best else "cpu"


def shared_fields(request: Request, entry: Entry, model: ModelInfo, workload: Workload | None = None) -> Fields:
    """What all the cells of a model have in common."""
    fields = request.spec_options() | {
        "use_case": model.use_case,
        "model": model.label,
        "source": model.source,
        "trust_code": request.trust_code or model.path in request.trusted_files,
        "rates": entry.rates,
        "budget": entry.budget or None,
        "rounds": request.rounds or (workload and workload.rounds),
        "timeout_s": request.timeout or (workload and workload.timeout_s),
        "min_time_s": request.min_time or (POWER_MIN_TIME_S if request.power else None),
    }
    return {name: value for name, value in fields.items() if value is not None}
