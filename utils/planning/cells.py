"""Stage 3 of planning expands each model's axes into the specs of its cells."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from veribench.core.common.errors import PlanningError, UsageError
from veribench.core.common.precision import PRECISIONS
from veribench.core.process.environment import hub_kernels_enabled
from veribench.core.schema import RECIPE_KEYS, SERVING, Input, Spec, System
from veribench.core.schema.axes import AXIS_FLAGS, LOAD_AXES, OPTIONAL_AXES, kind_of_device
from veribench.core.schema.options import SCORED_KEYS
from veribench.core.schema.quality import SEQUENCE_KINDS
from veribench.utils.config import ModelInfo, Workload, registry
from veribench.utils.inputs.data_inputs import with_data_shapes
from veribench.utils.inputs.shapes import fixed_batch, input_sets
from veribench.utils.models.hub_configs import UNKNOWN
from veribench.utils.models.scripts import Script
from veribench.utils.models.user_code import locate_code
from veribench.utils.options.request import Entry, Request
from veribench.utils.options.script_args import param_combinations, parse_params
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.models import PlannedModel, Setup
from veribench.utils.planning.samples import Samples

MAX_CELLS = 100_000
POWER_MIN_TIME_S = 3  # Energy counters tick about ten times a second.
# Each value of these axes sets the spec's field of that name, and nothing else.
PLAIN_AXES = (
    "precision",
    *(name for name in OPTIONAL_AXES if name in AXIS_FLAGS and name not in (*LOAD_AXES, "batching")),
)
SCRIPT_OPTIONS = frozenset({"precision", "batch_size", "threads", "weights", "profile", "kernels_from", "rate"})

Fields = dict[str, Any]  # some of the fields of a Spec


@dataclass(frozen=True)
class Grid:
    """A grid holds the cells of one model on one backend and device: one for each combination of its `axes`."""

    model: ModelInfo
    fixed: Fields  # the same in all its cells
    axes: list[list[Fields]] = field(default_factory=list)  # each point on an axis sets some more fields
    script: Script | None = None
    samples: Samples = field(default_factory=Samples)
    from_preset: bool = False  # the user did not name the model
    device_named: bool = False  # the user chose the device
    error: PlanningError | None = None  # why the model has only this one cell, which is a SKIP

    @property
    def size(self) -> int:
        """Return the number of cells, without building their specs."""
        return math.prod(map(len, self.axes))

    def specs(self) -> Iterator[Spec]:
        """Yield the spec of each cell."""
        for points in itertools.product(*self.axes):
            spec = Spec(**self.fixed | {name: value for point in points for name, value in point.items()})
            yield _without_unused_int8_options(spec, self.model)


def expand_cells(
    request: Request, models: Sequence[PlannedModel], system: System, backends: Mapping[str, Backend]
) -> list[Grid]:
    """Return the grids of all the models. Raise UsageError if no model has a cell, or if there are too many cells."""
    reference = next((model.info.source for model in models if model.is_reference), None)
    input_names = {model_input.name for model in models for model_input in model.info.inputs}
    expander = _Expander(request, system, backends, reference, input_names)
    grids = [grid for model in models for grid in expander.grids(model)]
    if not grids:
        raise UsageError(
            "no built-in model matches these flags together. Name one with --model; see --list-benchmarks."
        )
    if grids[0].error and all(grid.error for grid in grids):
        raise grids[0].error
    _check_size(sum(grid.size for grid in grids))
    return grids


@dataclass(frozen=True)
class _Expander:
    """Builds the grids of one model at a time, and holds what all the models of a request share."""

    request: Request
    system: System
    backends: Mapping[str, Backend]
    reference: str | None  # the source of the --reference model
    input_names: set[str | None]  # of all the models

    def grids(self, model: PlannedModel) -> list[Grid]:
        """Return the model's grids, or one grid with an error if it cannot be measured."""
        if model.script:
            return list(self._script_grids(model, model.script))
        if model.error:
            return [self._refused_grid(model, model.error)]
        try:
            return [grid for setup in model.setups for grid in self._setup_grids(model, setup)]
        except PlanningError as error:
            if model.is_reference:
                raise
            return [self._refused_grid(model, error)]

    def _script_grids(self, model: PlannedModel, script: Script) -> Iterator[Grid]:
        entry = model.entry
        axes = [_axis(name, getattr(entry, name)) for name in PLAIN_AXES if name in SCRIPT_OPTIONS]
        axes.append(_axis("batch_size", sorted(entry.batch_size) or [1]))
        axes.append(_axis("rate", sorted(entry.rate)))
        possible = script.frameworks or [*entry.framework, "python"]
        framework = next((name for name in entry.framework if name in possible), possible[0])
        fixed = self.request.spec_options(SCRIPT_OPTIONS) | _model_fields(self.request, model)
        fixed |= {
            "framework": framework,
            "mode": (entry.mode or [script.mode])[0],
            "script": str(script.path),
            "script_args": entry.script_args,
        }
        # Only a script that imports torch is given its device, through `self.device`.
        takes_a_device = framework == "pytorch" and framework in script.frameworks
        for device in entry.device or [best_device(self.system) if takes_a_device else "cpu"]:
            yield Grid(model.info, fixed | {"device": device}, axes, script, device_named=bool(entry.device))

    def _refused_grid(self, model: PlannedModel, error: PlanningError) -> Grid:
        fixed = _model_fields(self.request, model) | {"mode": next(iter(model.entry.mode), "inference")}
        fixed |= {"framework": next(iter(model.entry.framework), UNKNOWN), "precision": "native"}
        return Grid(model.info, fixed, error=error)

    def _setup_grids(self, model: PlannedModel, setup: Setup) -> Iterator[Grid]:
        """Yield a grid for each device."""
        fixed, inputs = self._setup_fields(model, setup), self._input_sets(model, setup)
        best, kinds = best_device(self.system), registry().backends[setup.framework].devices
        for device in model.entry.device or [best if kind_of_device(best) in kinds else kinds[0]]:
            yield Grid(
                model.info,
                fixed | {"device": device},
                self._axes(model, setup, device, inputs),
                samples=setup.samples,
                from_preset=not (self.request.model or self.request.models),
                device_named=bool(model.entry.device),
            )

    def _setup_fields(self, model: PlannedModel, setup: Setup) -> Fields:
        """Return the fields that are the same in all the cells of a setup."""
        request, entry, backend = self.request, model.entry, self.backends[setup.framework]
        fixed = _model_fields(request, model, setup.workload) | {"framework": setup.framework, "mode": setup.mode}
        fixed = request.spec_options(setup.options) | fixed
        if backend.server_option:
            fixed["server"] = getattr(request, backend.server_option)
        fixed |= {name: getattr(entry, name) for name in ("kwargs", "batch_axis") if name in setup.options}
        if "architecture" in setup.options:
            fixed["architecture"] = model.info.architecture
        fixed |= {"data": setup.samples.data, "calibration": setup.samples.calibration}
        if model.info.use_case == SERVING and (request.export or request.reference):
            raise UsageError(f"--{'export' if request.export else 'reference'} does not apply to a load of requests.")
        if setup.samples.data and setup.workload.is_scored:
            fixed = request.spec_options(SCORED_KEYS) | fixed
        if self.reference:
            fixed["reference"] = self.reference
        return fixed

    def _input_sets(self, model: PlannedModel, setup: Setup) -> list[list[Input]]:
        """Return each set of inputs that the user described, without the inputs that only other models have."""
        if "inputs" not in setup.options:
            return [[]]
        names = {model_input.name for model_input in model.info.inputs}
        other_names = self.input_names - names if names else set()
        return [[given for given in inputs if given.name not in other_names] for inputs in input_sets(model.entry)]

    def _axes(self, model: PlannedModel, setup: Setup, device: str, inputs: list[list[Input]]) -> list[list[Fields]]:
        entry, backend = model.entry, self.backends[setup.framework]
        values = {name: getattr(entry, name) for name in PLAIN_AXES if name in setup.options}
        if "kernels_from" in setup.options and not entry.kernels_from and hub_kernels_enabled():
            values["kernels_from"] = ["hub"]
        if "precision" in setup.options and not entry.precision:
            values["precision"] = self._default_precisions(model.info, backend, setup.workload, device)
        axes = [_params_axis(entry, setup), *(_axis(name, axis_values) for name, axis_values in values.items())]
        batch_axis = _inputs_and_batch_sizes(model, setup, device, inputs)
        axes += [self._variant_axis(entry, setup.options), batch_axis]
        if model.info.use_case == SERVING:
            if entry.device and "device" not in setup.options:
                raise UsageError(f"--device does not apply to a load on {backend.title}, which chooses its own.")
            axes.append(_load_axis(self.request, entry))
        elif "rate" in setup.options:
            axes.append(_axis("rate", sorted(entry.rate)))
        if times_own_lengths(entry, setup):
            axes.append(_axis("batching", entry.batching or ["arrival"]))
        return axes

    def _default_precisions(self, model: ModelInfo, backend: Backend, workload: Workload, device: str) -> list[str]:
        if model.precision:
            return [model.precision]
        defaults = workload.cpu if device == "cpu" else workload.gpu
        usual = (device != "cpu" and model.gpu_precisions) or defaults.precisions
        gpu = next((gpu for gpu in self.system.gpus if gpu.device == device), None)
        if defaults.otherwise and gpu and not set(usual) & set(gpu.precisions):
            return [defaults.otherwise]
        return [name for name in usual if name in backend.precisions and name in (model.only_precisions or PRECISIONS)]

    def _variant_axis(self, entry: Entry, options: frozenset[str]) -> list[Fields]:
        """Return each variant with each set of runtime options. A set of compile arguments is itself a variant."""
        variants = list(map(self._variant_fields, dict.fromkeys(entry.variant))) if "variant" in options else []
        option_sets = list(_runtime_option_sets(entry, options))
        compiled = [point for point in option_sets if "variant" in point]
        plain = [point for point in option_sets if "variant" not in point]
        if compiled:
            variants = [point for point in variants if point["variant"] != "compile"]
            if not variants and not plain:
                return compiled
        return compiled + [variant | option_set for variant in variants or [{}] for option_set in plain or [{}]]

    def _variant_fields(self, name: str) -> Fields:
        source = self.request.variants.get(name, name)
        if source in registry().variants:
            return {"variant": source}
        located = locate_code(source)
        if not located:
            raise UsageError(f"cannot find the variant {source}. Give it as file.py:Class or module:Class.")
        return {"variant": name.rpartition(":")[2], "variant_source": located}


def times_own_lengths(entry: Entry, setup: Setup) -> bool:
    """Return whether a setup times the user's texts or clips. It does not if the user has fixed the inputs' length."""
    data = setup.samples.data
    if not (setup.workload.timed_samples and data and data.kind in SEQUENCE_KINDS):
        return False
    if setup.workload.own_models:
        return not any(given.shape or given.file for inputs in input_sets(entry) for given in inputs)
    return "seq_len" not in parse_params(entry.script_args, setup.workload.backend_params(setup.framework))[0]


def _axis(name: str, values: Iterable[Any]) -> list[Fields]:
    """Return a point for each distinct value. Without values, one empty point leaves the spec's default."""
    return [{name: value} for value in dict.fromkeys(values)] or [{}]


def _params_axis(entry: Entry, setup: Setup) -> list[Fields]:
    """Return a point for each combination of the values given for the workload's parameters."""
    defaults = setup.workload.backend_params(setup.framework)
    values, _ = parse_params(entry.script_args, defaults)
    _check_size(math.prod(map(len, values.values())), "at least ")
    return [{"params": params} for params in param_combinations(values, defaults)]


def _check_size(cell_count: int, qualifier: str = "") -> None:
    if cell_count > MAX_CELLS:
        raise UsageError(
            f"the matrix has {qualifier}{cell_count:,} cells, and the limit is {MAX_CELLS:,}. Shorten an axis."
        )


def best_device(system: System) -> str:
    """Return the GPU with the most memory, or else the CPU. Integrated GPUs come last: they count the host's memory."""
    best = max(system.gpus, key=lambda gpu: (not gpu.is_integrated, gpu.memory_gb or 0), default=None)
    return best.device if best else "cpu"


def _model_fields(request: Request, model: PlannedModel, workload: Workload | None = None) -> Fields:
    """Return the fields that are the same in all the cells of a model."""
    fields = request.spec_options() | {
        "use_case": model.info.use_case,
        "model": model.info.label,
        "source": model.info.source,
        "trust_code": request.trust_code or model.info.path in request.trusted_files,
        "rates": model.entry.rates,
        "budget": model.entry.budget or None,
        "rounds": request.rounds or (workload and workload.rounds),
        "timeout_s": request.timeout or (workload and workload.timeout_s),
        "min_time_s": request.min_time or (POWER_MIN_TIME_S if request.power else None),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _runtime_option_sets(entry: Entry, options: frozenset[str]) -> Iterator[Fields]:
    """Yield a point for each set of `runtime_options` whose keys the backend all understands."""
    for name, runtime in entry.runtime_options.items():
        if runtime.model_fields_set <= options:
            point = {"options_name": name, "runtime": runtime}
            if runtime.compile is not None:
                point["variant"] = "compile"
            yield point | runtime.model_dump(include=set(PLAIN_AXES), exclude_none=True)


def _inputs_and_batch_sizes(model: PlannedModel, setup: Setup, device: str, sets: list[list[Input]]) -> list[Fields]:
    """Return each set of inputs at each batch size.

    The sizes ascend, so that the larger ones can be skipped once one runs out of memory.
    """
    entry, workload, model_inputs = model.entry, setup.workload, model.info.inputs
    data = setup.samples.data or setup.samples.calibration
    requested, defaults = sorted(set(entry.batch_size)), (workload.cpu if device == "cpu" else workload.gpu).batch_sizes
    if "batch_size" not in setup.options:
        requested, defaults = [], defaults[:1]

    def size_fixed_by(inputs: list[Input]) -> list[int]:
        given = with_data_shapes(model_inputs, inputs, data, entry.batch_axis) if workload.own_models else inputs
        return fixed_batch(model_inputs, given, entry.batch_axis)

    points: list[Fields] = []
    for inputs in sets:
        points += [{"inputs": inputs, "batch_size": size} for size in requested or size_fixed_by(inputs) or defaults]
    return points or [{}]


def _load_axis(request: Request, entry: Entry) -> list[Fields]:
    """Return the loads to try. They form one axis, since a cell has either a concurrency or a rate."""
    if request.find_capacity:
        if entry.rate or len(entry.concurrency) > 1:
            raise UsageError("--find-capacity chooses the load. It takes no --rate, and one --concurrency as its most.")
        return [{"find_capacity": True, "most_users": next(iter(entry.concurrency), None)}]
    return [{name: value} for name in LOAD_AXES for value in sorted(set(getattr(entry, name)))] or [{"concurrency": 1}]


def _without_unused_int8_options(spec: Spec, model: ModelInfo) -> Spec:
    """Return the spec without the int8 recipe and the calibration data, unless its cell is quantized with them.

    A cell that is left with an empty set of options is the plain cell, and has its id.
    """
    converts = spec.precision != model.precision
    calibrates = converts and spec.precision_info.needs_calibration
    update: dict[str, object] = {"calibration": None} if spec.calibration and not calibrates else {}
    unused = list(RECIPE_KEYS)
    if converts and spec.is_int8:
        unused = [] if calibrates else ["calibration_method"]
    if spec.runtime and any(getattr(spec.runtime, name) is not None for name in unused):
        runtime = spec.runtime.model_copy(update=dict.fromkeys(unused))
        update |= {"runtime": runtime} if runtime.to_dict() else {"runtime": None, "options_name": None}
    return spec.model_copy(update=update) if update else spec
