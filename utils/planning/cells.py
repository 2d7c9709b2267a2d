"""Decides for one cell whether it runs or is a SKIP, before anything is downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from veribench.core.common.errors import Skip, Unplannable, UsageError
from veribench.core.common.files import check_is_text
from veribench.core.common.notices import Caution
from veribench.core.scheduler.file_watch import digests
from veribench.core.schema import Cell, Spec, System
from veribench.core.schema.cell_id import cell_id
from veribench.utils.config import ModelInfo, Variant, registry, workload_name
from veribench.utils.declaration import TORCH_DEVICES, Declaration
from veribench.utils.inputs.data_inputs import check_scale_is_known, filled_by, with_data
from veribench.utils.inputs.fixed_values import input_warnings
from veribench.utils.inputs.shapes import concrete_inputs
from veribench.utils.machine.system import call_in_child
from veribench.utils.models.scripts import Script
from veribench.utils.models.user_files import OwnFiles, own_files
from veribench.utils.planning import refusals
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.blocks import Block
from veribench.utils.planning.budget import (
    MemoryBudget,
    building_seconds,
    loop_seconds,
    patience_refusal,
    round_seconds,
)
from veribench.utils.planning.recipes import without_idle_recipe
from veribench.utils.planning.serving import ATTACHED

SCRIPT_STEP_S = 0.03  # a guess, until it has run


def gpu_locator(spec: Spec, system: System) -> str | None:
    """A server that picks its own device can be watched only where there is one GPU to pick."""
    if spec.framework == ATTACHED:
        return None
    gpus = [gpu for gpu in system.gpus if spec.device in (gpu.device, "auto")]
    return gpus[0].locator if len(gpus) == 1 else None


@dataclass(frozen=True)
class CellPlanner:
    backends: Mapping[str, Backend]
    system: System
    budget: MemoryBudget
    dry_run: bool = False
    errors: list[Unplannable] = field(default_factory=list)  # that have become SKIPs
    _files: dict[str, OwnFiles] = field(default_factory=dict)
    _devices: dict[str, list[str] | UsageError] = field(default_factory=dict)

    def cell(self, spec: Spec, block: Block) -> Cell:
        for path in (spec.source, spec.script, spec.variant_source, spec.python, *(each.file for each in spec.inputs)):
            check_is_text(path or "", "the path")
        spec = without_idle_recipe(spec, block.model)
        cell = Cell(id=cell_id(spec), spec=spec, data_notes=block.data_notes)
        for warning in block.warnings:
            if spec.calibration or warning.kind != Caution.CALIBRATED_ON_SCORED_DATA:
                cell.warn(warning)
        # ROCm starts its runtime when it is merely asked about devices.
        cell.forkable = not any(gpu.backend == "rocm" for gpu in self.system.gpus)
        try:
            if block.error:
                raise block.error
            if spec.kernels_from == "hub" and spec.downloads == "none":
                raise Skip("kernels from the hub must be downloaded, which --downloads none rules out")
            if block.script:
                self._script(cell, block, block.script)
            else:
                with registry().backends[spec.framework].blamed(Skip):
                    self._describe(cell, block)
                    self._check_it_can_run(cell, block, asked_device=spec.device)
                    self._check_it_fits(cell, block)
        except Skip as why:
            cell.skip = str(why)
        except Unplannable as error:
            cell.skip = str(error).removesuffix(".")
            self.errors.append(error if block.error else Unplannable(f"{spec.model}: {error}"))
        if not cell.skip and not self.dry_run:
            self._note_its_files(cell, block)
        cell.gpu_locator = gpu_locator(cell.spec, self.system)
        return cell

    def _note_its_files(self, cell: Cell, block: Block) -> None:
        key = cell.spec.model_dump_json(
            include={"source", "script", "script_args", "variant_source", "architecture", "inputs", "kwargs"}
        )
        if key not in self._files:
            self._files[key] = own_files(cell.spec, block.model)
            for path in (*self._files[key].read, *self._files[key].named):
                check_is_text(path, "the path")
        cell.files, cell.named_files = digests(self._files[key].read), self._files[key].named

    def _script(self, cell: Cell, block: Block, script: Script) -> None:
        cell.imports = list(script.imports)
        if {"torch", "torchvision", "timm"} & set(script.imports):
            cell.imports += ["veribench.core.worker.torch_runtime", "torch._dynamo"]
        cell.round_estimate_s = 0.5 + loop_seconds(cell.spec, SCRIPT_STEP_S)
        cell.prepares, cell.script_digest = script.prepares, script.digest
        _refuse(refusals.missing_packages(refusals.WORKER_PACKAGES, cell.spec, self.system))
        _refuse(refusals.hardware_refusal(cell.spec, self.system))
        self._check_emulation(cell, block)

    def _describe(self, cell: Cell, block: Block) -> None:
        model, backend = block.model, self.backends[cell.spec.framework]
        spec = backend.adapt(cell.spec, model, self.system, block.device_named)
        if spec is not cell.spec:
            cell.id, cell.spec = cell_id(spec), spec
        declared, loader = registry().backends[spec.framework], registry().loaders[model.loader]
        workload = registry().workload(spec.use_case, spec.mode)
        cell.module = declared.workloads.get(workload_name(spec.use_case, spec.mode)) or declared.workloads["forward"]
        cell.imports = [*backend.imports(spec, loader.imports), *workload.worker_imports, cell.module]
        cell.forkable &= declared.forkable
        cell.headline = model.headline or workload.headline
        cell.prepares = loader.prepares
        cell.round_estimate_s = round_seconds(spec, model, workload)
        cell.prepare_estimate_s = building_seconds(spec, model, workload)

    def _check_it_can_run(self, cell: Cell, block: Block, asked_device: str) -> None:
        spec, model = cell.spec, block.model
        declared, loader = registry().backends[spec.framework], registry().loaders[model.loader]
        workload = registry().workload(spec.use_case, spec.mode)
        _refuse(refusals.device_refusal(declared, asked_device))
        _refuse(refusals.derivation_refusal(spec, model, workload))
        self._check_device_is_present(declared, spec)
        _refuse(self.backends[spec.framework].skip_reason(spec, model, self.system))
        _refuse(refusals.precision_refusal(declared, spec, model))
        variant = registry().variants.get(spec.variant, Variant())
        packages = [*refusals.WORKER_PACKAGES, *refusals.PREPARING_PACKAGES, *loader.requires, *variant.requires]
        _refuse(refusals.missing_packages([*declared.packages, *packages], spec, self.system))
        if declared.emulates_half:
            self._check_emulation(cell, block)
        if workload.own_models and not (model.unavailable or model.other_files or model.is_unread):
            self._check_its_inputs(cell, model)

    def _check_its_inputs(self, cell: Cell, model: ModelInfo) -> None:
        spec, loader = cell.spec, registry().loaders[model.loader]
        given = with_data(model.inputs, spec.inputs, spec.data or spec.calibration, spec.batch_axis)
        inputs, _ = concrete_inputs(model.inputs, given, spec.batch_size or 1, loader.has_graph, spec.batch_axis)
        _refuse(refusals.input_refusal(registry().backends[spec.framework], loader, inputs))
        for data in (spec.data, spec.calibration):
            check_scale_is_known(data, inputs)
        for warning in input_warnings(filled_by(spec.data or spec.calibration, inputs)):
            cell.warn(warning)
        if model.real_use_case and not spec.data:
            advice = "" if model.real_use_case == "unknown" else f"; --use-case {model.real_use_case} measures that"
            cell.warn(
                Caution.ONE_FORWARD_PASS.saying(f"this times one call on noise, not the model's whole job{advice}")
            )

    def _check_it_fits(self, cell: Cell, block: Block) -> None:
        spec, model = cell.spec, block.model
        workload = registry().workload(spec.use_case, spec.mode)
        _refuse(self.budget.memory_refusal(spec, model, workload))
        if not block.named:
            _refuse(patience_refusal(spec, model, workload))
        cell.downloads = self.backends[spec.framework].downloads(spec, model)
        _refuse(self.budget.disk_refusal(cell.downloads))

    def _check_device_is_present(self, backend: Declaration, spec: Spec) -> None:
        if spec.device == "cpu":
            return
        if not backend.device_probe:
            # The built-in back ends check for themselves, since a server's card may be another machine's.
            if backend.distribution and spec.device_kind in TORCH_DEVICES:
                _refuse(refusals.hardware_refusal(spec, self.system))
            return
        _refuse(refusals.missing_packages(backend.packages, spec, self.system))
        if backend.name not in self._devices:
            try:
                self._devices[backend.name] = call_in_child(spec.python, backend.device_probe)
            except UsageError as error:
                self._devices[backend.name] = error
        found = self._devices[backend.name]
        if isinstance(found, UsageError):
            raise Skip(f"{backend.title} cannot list its devices: {found}")
        if spec.device not in found:
            raise Skip(f"{backend.title} finds no device {spec.device} here (found: {', '.join(found)})")

    def _check_emulation(self, cell: Cell, block: Block) -> None:
        if slow := refusals.emulation(cell.spec, self.system):
            if not block.device_named and cell.spec.precision != block.model.precision:
                raise Skip(f"{slow}, and emulating it is far slower than fp32. Add --device cpu to run it anyway")
            cell.warn(Caution.EMULATED_PRECISION.saying(f"{slow}, so expect it to be far slower than fp32"))


def _refuse(reason: str | None) -> None:
    if reason:
        raise Skip(reason)
