"""Stage 4 of planning makes a cell of each spec, and decides whether it runs or is a SKIP before any download."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from veribench.core.analysis.metrics.definitions import PACED_HEADLINE
from veribench.core.common.errors import PlanningError, Skip, UsageError
from veribench.core.common.files import check_valid_utf8
from veribench.core.common.notices import WarningKind
from veribench.core.scheduler.file_watch import digests
from veribench.core.schema import Cell, Spec, System
from veribench.core.schema.cell_id import cell_id
from veribench.utils.config import ModelInfo, Variant, registry
from veribench.utils.declaration import TORCH_DEVICES, BackendDeclaration
from veribench.utils.inputs.data_inputs import check_scale_is_known, mark_filled_from_data, with_data_shapes
from veribench.utils.inputs.fixed_values import input_warnings
from veribench.utils.inputs.shapes import concrete_inputs
from veribench.utils.machine.system import call_in_child
from veribench.utils.models.hub_configs import UNKNOWN
from veribench.utils.models.scripts import Script
from veribench.utils.models.user_files import UserFiles, user_files_of
from veribench.utils.models.weights import forget_cached_lookups
from veribench.utils.options.request import Request
from veribench.utils.planning import refusals
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.cells import Grid
from veribench.utils.planning.durations import (
    DurationEstimator,
    estimate_script_round_s,
    slow_cpu_refusal,
    slow_rate_refusal,
)
from veribench.utils.planning.memory import MemoryBudget
from veribench.utils.planning.references import needs_reference, reference_spec, with_fallbacks
from veribench.utils.planning.workers import assign_worker, gpu_locator


def decide_skips(
    request: Request,
    grids: Sequence[Grid],
    system: System,
    backends: Mapping[str, Backend],
    dry_run: bool,
    memory_budget: MemoryBudget | None,
) -> list[Cell]:
    """Return the cells of the grids, with a unique id each, and with `skip` set on those that cannot run.

    If no cell can run and some model was at fault, raise that model's error instead.
    """
    if request.skip_vram_check:
        memory_budget = MemoryBudget.unlimited()
    checker = CellChecker(backends, system, memory_budget or MemoryBudget.free_now(system), dry_run)
    forget_cached_lookups()
    for name in {grid.fixed["framework"] for grid in grids} & backends.keys():
        with backends[name].plugin_errors_as(UsageError):
            backends[name].begin_plan()
    cells: dict[str, Cell] = {}
    for grid in grids:
        for spec in grid.specs():
            cell = checker.check(spec, grid)
            if needs_reference(cell):
                checker.attach_reference(cell, grids[0] if request.reference else grid)
            cells.setdefault(cell.spec.model_dump_json(), cell)  # A model may be named twice, as by its group.
    if checker.errors and all(cell.skip for cell in cells.values()):
        raise checker.errors[0]
    _number_repeated_ids(cells.values())
    return list(cells.values())


def _number_repeated_ids(cells: Iterable[Cell]) -> None:
    seen: Counter[str] = Counter()
    for cell in cells:
        seen[cell.id] += 1
        if seen[cell.id] > 1:
            cell.ordinal = seen[cell.id]
            cell.id += f"#{cell.ordinal}"


class CellChecker:
    """Checks one spec at a time, and remembers the slow lookups that the cells of a plan share."""

    def __init__(
        self, backends: Mapping[str, Backend], system: System, memory_budget: MemoryBudget, dry_run: bool = False
    ) -> None:
        self.errors: list[PlanningError] = []  # those that became SKIPs
        self._backends = backends
        self._system = system
        self._durations = DurationEstimator(system.machine)
        self._memory_budget = memory_budget
        self._dry_run = dry_run
        self._files: dict[str, UserFiles] = {}
        self._devices: dict[str, list[str] | UsageError] = {}
        self._references: dict[str, Cell] = {}

    def check(self, spec: Spec, grid: Grid) -> Cell:
        """Return the cell for a spec. If it cannot run, its `skip` says why."""
        input_files = (model_input.file for model_input in spec.inputs)
        for path in (spec.source, spec.script, spec.variant_source, spec.python, *input_files):
            check_valid_utf8(path or "", "the path")
        cell = Cell(id=cell_id(spec), spec=spec, data_notes=grid.samples.notes)
        for warning in grid.samples.warnings:
            if spec.calibration or warning.kind != WarningKind.CALIBRATED_ON_SCORED_DATA:
                cell.warn(warning)
        # ROCm starts its runtime when it is merely asked about devices, and a started runtime cannot be forked.
        cell.forkable = not any(gpu.backend == "rocm" for gpu in self._system.gpus)
        try:
            self._raise_unless_it_runs(cell, grid)
        except Skip as why:
            cell.skip = str(why)
        except PlanningError as error:
            cell.skip = str(error).removesuffix(".")
            self.errors.append(error if grid.error else PlanningError(f"{spec.model}: {error}"))
        if not cell.skip and not self._dry_run:
            self._record_user_files(cell, grid.model)
        cell.gpu_locator = gpu_locator(cell.spec, self._system)
        return cell

    def attach_reference(self, cell: Cell, reference_grid: Grid) -> None:
        """Set the cell that this one's quality is compared with, or make this one a SKIP if there is none."""
        spec = reference_spec(cell.spec, reference_grid)
        key = spec.model_dump_json()
        if key not in self._references:
            self._references[key] = self._check_reference(spec, reference_grid)
        reference = self._references[key]
        if reference.skip:
            cell.skip = f"its quality cannot be judged, since the reference cannot run: {reference.skip}"
        elif (cell.spec.data and cell.spec.data.digest) != (spec.data and spec.data.digest):
            cell.skip = "it is not scored on the same samples as the reference. Give both the same `data`"
        else:
            cell.reference = reference

    def _check_reference(self, spec: Spec, grid: Grid) -> Cell:
        """Return the first of the reference's fallbacks that can run, or else the last, which is a SKIP."""
        grid = replace(grid, samples=replace(grid.samples, warnings=[]))
        for fallback in with_fallbacks(spec, grid):
            cell = self.check(fallback, grid)
            if not cell.skip:
                break
        cell.id += "/reference"
        return cell

    def _raise_unless_it_runs(self, cell: Cell, grid: Grid) -> None:
        """Fill in the cell, and raise Skip or PlanningError at the first reason why it cannot run."""
        if grid.error:
            raise grid.error
        spec = cell.spec
        if spec.kernels_from == "hub" and spec.downloads == "none":
            raise Skip("kernels from the hub must be downloaded, which --downloads none rules out")
        _skip_if(slow_rate_refusal(spec))
        if grid.script:
            self._check_script(cell, grid, grid.script)
            return
        with registry().backends[spec.framework].plugin_errors_as(Skip):
            self._fill_in(cell, grid)
            self._check_support(cell, grid, requested_device=spec.device)
            self._check_resources(cell, grid)

    def _check_script(self, cell: Cell, grid: Grid, script: Script) -> None:
        assign_worker(cell, script.imports)
        cell.round_estimate_s = estimate_script_round_s(cell.spec)
        if cell.spec.is_paced:
            cell.headline = PACED_HEADLINE
        cell.prepares, cell.script_digest = script.prepares, script.digest
        _skip_if(refusals.missing_packages(refusals.WORKER_PACKAGES, cell.spec, self._system))
        _skip_if(refusals.hardware_refusal(cell.spec, self._system))
        self._check_emulation(cell, grid)

    def _fill_in(self, cell: Cell, grid: Grid) -> None:
        """Let the backend adapt the spec, and then set the cell's worker, headline and time estimates."""
        model = grid.model
        spec = self._backends[cell.spec.framework].adapt(cell.spec, model, self._system, grid.device_named)
        if spec is not cell.spec:
            cell.id, cell.spec = cell_id(spec), spec
        loader, workload = registry().loaders[model.loader], registry().workload(spec.use_case, spec.mode)
        assign_worker(cell, loader.imports, self._backends[spec.framework])
        cell.forkable &= registry().backends[spec.framework].forkable
        cell.headline = PACED_HEADLINE if spec.is_paced else model.headline or workload.headline
        cell.prepares = loader.prepares
        self._durations.estimate(cell, model, workload)

    def _check_support(self, cell: Cell, grid: Grid, requested_device: str) -> None:
        """Raise Skip unless the backend, the installed packages and the hardware all support the cell."""
        spec, model = cell.spec, grid.model
        declared, loader = registry().backends[spec.framework], registry().loaders[model.loader]
        workload = registry().workload(spec.use_case, spec.mode)
        _skip_if(refusals.device_refusal(declared, requested_device))
        _skip_if(refusals.conversion_refusal(spec, model, workload))
        self._check_device_is_present(declared, spec)
        _skip_if(self._backends[spec.framework].skip_reason(spec, model, self._system))
        _skip_if(refusals.precision_refusal(declared, spec, model))
        variant = registry().variants.get(spec.variant, Variant())
        packages = [*refusals.WORKER_PACKAGES, *refusals.PREPARING_PACKAGES, *loader.requires, *variant.requires]
        _skip_if(refusals.missing_packages([*declared.packages, *packages], spec, self._system))
        if declared.emulates_half:
            self._check_emulation(cell, grid)
        if workload.own_models and not (model.unavailable or model.other_files or model.is_not_downloaded):
            _check_inputs(cell, model)

    def _check_resources(self, cell: Cell, grid: Grid) -> None:
        """Set the cell's downloads. Raise Skip if it needs too much memory, time or disk."""
        spec, model = cell.spec, grid.model
        workload = registry().workload(spec.use_case, spec.mode)
        _skip_if(self._memory_budget.memory_refusal(spec, model, workload))
        if grid.from_preset:
            _skip_if(slow_cpu_refusal(spec, model, workload))
        cell.downloads = self._backends[spec.framework].downloads(spec, model)
        _skip_if(self._memory_budget.reserve_disk(cell.downloads))

    def _check_device_is_present(self, backend: BackendDeclaration, spec: Spec) -> None:
        if spec.device == "cpu":
            return
        if not backend.device_probe:
            # The built-in backends check for themselves, since a server's GPU may be in another machine.
            if backend.distribution and spec.device_kind in TORCH_DEVICES:
                _skip_if(refusals.hardware_refusal(spec, self._system))
            return
        _skip_if(refusals.missing_packages(backend.packages, spec, self._system))
        if backend.name not in self._devices:
            try:
                self._devices[backend.name] = call_in_child(spec.python, backend.device_probe)
            except UsageError as error:
                self._devices[backend.name] = error
        devices = self._devices[backend.name]
        if isinstance(devices, UsageError):
            raise Skip(f"{backend.title} cannot list its devices: {devices}")
        if spec.device not in devices:
            raise Skip(f"{backend.title} finds no device {spec.device} here (found: {', '.join(devices)})")

    def _check_emulation(self, cell: Cell, grid: Grid) -> None:
        """Raise Skip if the CPU must emulate the precision. Only warn if the user chose the CPU or the file is so."""
        if slow := refusals.emulation_message(cell.spec, self._system):
            if not grid.device_named and cell.spec.precision != grid.model.precision:
                raise Skip(f"{slow}, and emulating it is far slower than fp32. Add --device cpu to run it anyway")
            cell.warn(WarningKind.EMULATED_PRECISION.message(f"{slow}, so expect it to be far slower than fp32"))

    def _record_user_files(self, cell: Cell, model: ModelInfo) -> None:
        """Store the digests of the user's files in the cell, so that an edit during the run is noticed."""
        key = cell.spec.model_dump_json(
            include={
                "source",
                "script",
                "script_args",
                "variant_source",
                "architecture",
                "inputs",
                "kwargs",
                "server_args",
            }
        )
        if key not in self._files:
            self._files[key] = user_files_of(cell.spec, model)
            for path in (*self._files[key].read, *self._files[key].mentioned):
                check_valid_utf8(path, "the path")
        cell.files, cell.named_files = digests(self._files[key].read), self._files[key].mentioned


def _check_inputs(cell: Cell, model: ModelInfo) -> None:
    """Raise unless every input of a user's model has a full shape that the backend takes. Warn of what is guessed."""
    spec, loader = cell.spec, registry().loaders[model.loader]
    given = with_data_shapes(model.inputs, spec.inputs, spec.data or spec.calibration, spec.batch_axis)
    inputs, _ = concrete_inputs(model.inputs, given, spec.batch_size or 1, loader.has_graph, spec.batch_axis)
    _skip_if(refusals.input_refusal(registry().backends[spec.framework], loader, inputs))
    for data in (spec.data, spec.calibration):
        check_scale_is_known(data, inputs)
    for warning in input_warnings(mark_filled_from_data(spec.data or spec.calibration, inputs)):
        cell.warn(warning)
    if model.real_use_case and not spec.data:
        advice = "" if model.real_use_case == UNKNOWN else f"; --use-case {model.real_use_case} measures that"
        cell.warn(
            WarningKind.ONE_FORWARD_PASS.message(f"this times one call on noise, not the model's whole job{advice}")
        )


def _skip_if(reason: str | None) -> None:
    if reason:
        raise Skip(reason)
