"""Finds what a cell's workers need: the module to run, the modules to import first, and the GPU to watch."""

from collections.abc import Iterable

from veribench.core.schema import Cell, Spec, System
from veribench.utils.config import registry, workload_name
from veribench.utils.models.scripts import PRELOADABLE
from veribench.utils.planning.backend import SERVER_BACKEND, Backend, installed_backends

TORCH_LIBRARIES = {"torch", "torchvision", "timm"}
TORCH_SCRIPT_IMPORTS = ("veribench.core.worker.torch_runtime", "torch._dynamo")


def assign_worker(cell: Cell, libraries: list[str], backend: Backend | None = None) -> None:
    """Set the module that the cell's workers run, and the modules that their fork template imports.

    `libraries` are those that the model's loader or the user's script imports. A script has no backend.
    """
    if backend is None:
        cell.imports = list(libraries)
        if TORCH_LIBRARIES & set(libraries):
            cell.imports += TORCH_SCRIPT_IMPORTS
        return
    spec = cell.spec
    cell.module = backend.workloads.get(workload_name(spec.use_case, spec.mode)) or backend.workloads["forward"]
    workload = registry().workload(spec.use_case, spec.mode)
    cell.imports = [*backend.imports(spec, libraries), *workload.worker_imports, cell.module]


def refresh_workers(cells: Iterable[Cell]) -> None:
    """Give cells that were read from a run file, and their references, the workers that their specs call for.

    The version that wrote the file may have had other modules. Of the stored imports only the libraries that are
    still known are kept, which saves looking the model up again. A cell whose plugin is no longer installed is left as
    it is, and its worker reports that.
    """
    backends = installed_backends()
    loader_libraries = {name for loader in registry().loaders.values() for name in loader.imports}
    for cell in cells:
        if cell.skip:
            continue
        spec, backend = cell.spec, backends.get(cell.spec.framework)
        if spec.script:
            assign_worker(cell, [name for name in cell.imports if name in PRELOADABLE])
        elif backend and backend.workloads.keys() & {workload_name(spec.use_case, spec.mode), "forward"}:
            assign_worker(cell, [name for name in cell.imports if name in loader_libraries], backend)
        if cell.reference:
            refresh_workers([cell.reference])


def gpu_locator(spec: Spec, system: System) -> str | None:
    """Return the UUID or PCI address of the GPU whose sensors the cell reads, or None if that is not known.

    A server that picks its own device can be watched only where there is one GPU to pick.
    """
    if spec.framework == SERVER_BACKEND:
        return None
    gpus = [gpu for gpu in system.gpus if spec.device in (gpu.device, "auto")]
    return gpus[0].locator if len(gpus) == 1 else None
