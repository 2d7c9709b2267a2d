"""Decides for each cell whether it runs or is a SKIP, before anything is downloaded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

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
from veribench.utils.config import registry, workload_name
from veribench.utils.matrix import Block, expand
from veribench.utils.request import Request
from veribench.utils.scripts import Script
from veribench.utils.system import find_python, fingerprint


@dataclass(frozen=True)
class Plan:
    system: System
    cells: list[Cell]

    @property
    def downloads(self) -> list[Download]:
        wanted = (download for cell in self.cells if not cell.skip for download in cell.downloads)
        return list({download.name: download for download in wanted}.values())

    @property
    def estimate_s(self) -> float:
        return sum(cell.round_estimate_s * cell.spec.rounds for cell in self.cells if not cell.skip)


def make_plan(
    request: Request, backends: Mapping[str, Backend], system: System | None = None, dry_run: bool = False
) -> Plan:
    request = request.model_copy(update={"python": find_python(request.python)})
    system = system or fingerprint(request.python, remember=not dry_run)
    weights.forget()
    cells: dict[str, Cell] = {}
    for block in expand(request, system, backends):
        for spec in block.specs():
            cell = _plan_cell(spec, block, backends, system)
            cells.setdefault(cell.spec.model_dump_json(), cell)  # a model may be named twice, as by its group
    seen: Counter[str] = Counter()
    for cell in cells.values():
        seen[cell.id] += 1
        if seen[cell.id] > 1:
            cell.id += f"#{seen[cell.id]}"
    return Plan(system, list(cells.values()))


def _plan_cell(spec: Spec, block: Block, backends: Mapping[str, Backend], system: System) -> Cell:
    if block.script:
        cell = _script_cell(spec, block.script, system)
    else:
        backend = backends[spec.framework]
        spec = backend.adapt(spec, block.model, system, block.device_named)
        cell = _built_in_cell(spec, block, backend, system)
    # ROCm starts its runtime when it is merely asked about devices.
    cell.forkable = not any(gpu.backend == "rocm" for gpu in system.gpus)
    if "precision" in block.axes and (slow := emulation(spec, system)) and not cell.skip:
        if block.device_named:
            cell.warnings.append(f"emulated precision: {slow}, so expect it to be far slower than fp32")
        else:
            cell.skip = f"{slow}, and emulating it is far slower than fp32. Add --device cpu to run it anyway"
    return cell


def _script_cell(spec: Spec, script: Script, system: System) -> Cell:
    proof = ["veribench.core.measure.torch_runtime"] if {"torch", "torchvision", "timm"} & set(script.imports) else []
    return Cell(
        id=cell_id(spec),
        spec=spec,
        imports=script.imports + proof,
        prepares=script.prepares,
        skip=missing_packages(WORKER_PACKAGES, spec, system) or hardware_refusal(spec, system),
    )


def _built_in_cell(spec: Spec, block: Block, backend: Backend, system: System) -> Cell:
    name = workload_name(spec.use_case, spec.mode)
    loader = registry().loaders[block.model.loader]
    cell = Cell(id=cell_id(spec), spec=spec, module=f"veribench.benchmarks.{spec.framework}.{name}")
    cell.imports = [*backend.imports(spec, loader.imports), str(cell.module)]
    if workload := registry().workloads.get(name):
        cell.headline = workload.headline
    packages = [*WORKER_PACKAGES, *PREPARING_PACKAGES, *loader.requires]
    cell.skip = backend.skip_reason(spec, block.model, system) or missing_packages(packages, spec, system)
    if not cell.skip:
        try:
            cell.downloads = weights.downloads_for(spec, block.model)
        except Skip as why:
            cell.skip = str(why)
    return cell
