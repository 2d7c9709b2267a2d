"""Decides for each cell whether it runs or is a SKIP, before anything is downloaded."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from veribench.core.cell_id import cell_id
from veribench.core.errors import Skip
from veribench.core.schema import Cell, Download, Spec, System
from veribench.utils import weights
from veribench.utils.backend import (
    PREPARING_PACKAGES,
    WORKER_PACKAGES,
    Backend,
    emulation,
    hardware_refusal,
    missing_packages,
)
from veribench.utils.config import ModelInfo, Variant, Workload, registry, workload_name
from veribench.utils.fit import Room, patience_refusal, round_seconds
from veribench.utils.inputs import concrete_inputs
from veribench.utils.matrix import Block, expand
from veribench.utils.request import Request
from veribench.utils.scripts import Script
from veribench.utils.system import find_python, fingerprint

PRUNING = ("pruned", "pruned_structured")


@dataclass(frozen=True)
class Plan:
    system: System
    cells: list[Cell]
    config: dict[str, Any]  # the resolved request

    @property
    def downloads(self) -> list[Download]:
        wanted = (download for cell in self.cells if not cell.skip for download in cell.downloads)
        return list({download.name: download for download in wanted}.values())

    @property
    def estimate_s(self) -> float:
        return sum(cell.round_estimate_s * cell.spec.rounds for cell in self.cells if not cell.skip)


def make_plan(
    request: Request,
    backends: Mapping[str, Backend],
    system: System | None = None,
    dry_run: bool = False,
    room: Room | None = None,
) -> Plan:
    request = request.model_copy(update={"python": find_python(request.python)})
    system = system or fingerprint(request.python, remember=not dry_run)
    blocks = expand(request, system, backends)
    if request.skip_vram_check:
        room = Room({}, math.inf)
    planner = _Planner(backends, system, room or Room.here(system))
    weights.forget()
    for backend in backends.values():
        backend.begin_plan()
    cells: dict[str, Cell] = {}
    for block in blocks:
        for spec in block.specs():
            cell = planner.cell(spec, block)
            cells.setdefault(cell.spec.model_dump_json(), cell)  # a model may be named twice, as by its group
    seen: Counter[str] = Counter()
    for cell in cells.values():
        seen[cell.id] += 1
        if seen[cell.id] > 1:
            cell.id += f"#{seen[cell.id]}"
    return Plan(system, list(cells.values()), request.resolved())


@dataclass(frozen=True)
class _Planner:
    backends: Mapping[str, Backend]
    system: System
    room: Room

    def cell(self, spec: Spec, block: Block) -> Cell:
        if not block.script:
            spec = self.backends[spec.framework].adapt(spec, block.model, self.system, block.device_named)
        cell = Cell(id=cell_id(spec), spec=spec)
        # ROCm starts its runtime when it is merely asked about devices.
        cell.forkable = not any(gpu.backend == "rocm" for gpu in self.system.gpus)
        # A server that picks its own device can be watched only where there is one GPU to pick.
        gpus = [gpu for gpu in self.system.gpus if spec.device in (gpu.device, "auto")]
        cell.gpu_locator = gpus[0].locator if len(gpus) == 1 else None
        try:
            if block.script:
                self._script(cell, block, block.script)
            else:
                self._built_in(cell, block)
        except Skip as why:
            cell.skip = str(why)
        return cell

    def _script(self, cell: Cell, block: Block, script: Script) -> None:
        uses_torch = {"torch", "torchvision", "timm"} & set(script.imports)
        cell.imports = script.imports + ["veribench.core.measure.torch_runtime", "torch._dynamo"] * bool(uses_torch)
        cell.prepares, cell.script_digest = script.prepares, script.digest
        _refuse(missing_packages(WORKER_PACKAGES, cell.spec, self.system) or hardware_refusal(cell.spec, self.system))
        self._check_emulation(cell, block)

    def _built_in(self, cell: Cell, block: Block) -> None:
        spec, model, backend = cell.spec, block.model, self.backends[cell.spec.framework]
        name, loader = workload_name(spec.use_case, spec.mode), registry().loaders[model.loader]
        workload = registry().workloads.get(name, registry().workloads["forward"])
        cell.module = f"veribench.benchmarks.{spec.framework}.{name}"
        cell.imports = [*backend.imports(spec, loader.imports), cell.module]
        cell.headline = model.headline or workload.headline
        cell.prepares = loader.prepares
        cell.round_estimate_s = round_seconds(spec, model, workload)
        if model.only_precisions and spec.precision not in model.only_precisions:
            raise Skip(
                f"{spec.precision} would not change what {model.label} computes in, so it would be a wrong label"
            )
        _refuse(_cannot_be_derived(spec, model, workload))
        _refuse(backend.skip_reason(spec, model, self.system))
        _refuse(
            missing_packages(
                [
                    *WORKER_PACKAGES,
                    *PREPARING_PACKAGES,
                    *loader.requires,
                    *registry().variants.get(spec.variant, Variant()).requires,
                ],
                spec,
                self.system,
            )
        )
        self._check_emulation(cell, block)
        if workload.own_models and not model.unavailable:
            concrete_inputs(model.inputs, spec.inputs, spec.batch_size or 1, loader.has_graph)
        _refuse(self.room.memory_refusal(spec, model, workload))
        if not block.named:
            _refuse(patience_refusal(spec, model, workload))
        cell.downloads = backend.downloads(spec, model)
        _refuse(self.room.disk_refusal(cell.downloads))

    def _check_emulation(self, cell: Cell, block: Block) -> None:
        if slow := emulation(cell.spec, self.system):
            if not block.device_named and cell.spec.precision != block.model.precision:
                raise Skip(f"{slow}, and emulating it is far slower than fp32. Add --device cpu to run it anyway")
            cell.warnings.append(f"emulated precision: {slow}, so expect it to be far slower than fp32")


def _cannot_be_derived(spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
    variant, own = registry().variants.get(spec.variant, Variant()), model.precision or "fp32"
    if spec.precision.startswith("int8") and not workload.optimisable:
        return f"{spec.precision} is not offered for {workload_name(spec.use_case, spec.mode)}"
    if spec.variant != "eager" and (model.loader == "onnx" or registry().loaders[model.loader].is_sealed):
        return f"{spec.variant} needs a PyTorch module, which {model.label} is not"
    if spec.variant in {"torchscript": ("compile", "aot", *PRUNING), "exported": PRUNING}.get(model.loader, ()):
        return f"{spec.variant} needs a plain module: give the model by torch.save or module:callable"
    if spec.variant != "eager" and spec.framework not in variant.frameworks:
        return f"{spec.variant} is for PyTorch"
    if variant.device not in (None, spec.device_kind):
        return f"{spec.variant} needs a {variant.device} device"
    if own not in ("fp32", spec.precision):
        kind = "compiled or of mixed types" if own == "native" else own
        return f"the file is {kind}, and only fp32 can be converted; leave out --precision"
    return None


def _refuse(reason: str | None) -> None:
    if reason:
        raise Skip(reason)
