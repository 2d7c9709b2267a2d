"""`make_plan` runs the stages of planning in order, and returns a `Plan`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from veribench.core.common.cache import cache_dir
from veribench.core.common.files import check_valid_utf8, digest
from veribench.core.schema import Cell, Download, Spec, System
from veribench.core.schema.tuning import Tuning, tune_seconds
from veribench.utils.config import ModelInfo
from veribench.utils.machine.system import find_python, fingerprint, is_local
from veribench.utils.options.request import Request
from veribench.utils.planning.backend import SERVER_BACKEND, Backend
from veribench.utils.planning.budgets import apply_budgets
from veribench.utils.planning.cells import Grid, expand_cells
from veribench.utils.planning.durations import count_shared_work_once
from veribench.utils.planning.memory import MemoryBudget
from veribench.utils.planning.models import find_models
from veribench.utils.planning.request import model_entries, with_server_model
from veribench.utils.planning.search_space import plan_search
from veribench.utils.planning.skips import CellChecker, decide_skips
from veribench.utils.planning.unused_options import refuse_unused_options


@dataclass(frozen=True)
class Plan:
    """A plan holds every cell that a request asks for, and the system that they are measured on."""

    system: System
    cells: list[Cell]
    config: dict[str, Any]  # the resolved request
    tuning: Tuning | None = None  # with --tune, the cells are the candidates of this search

    @property
    def downloads(self) -> list[Download]:
        """Return what the cells that will run must download, each download once."""
        downloads = (download for cell in self.cells if not cell.skip for download in cell.downloads)
        return list({download.name: download for download in downloads}.values())

    @property
    def estimate_s(self) -> float | None:
        """Return how long the run is expected to take without downloads and live pairs, or None if that is unknown."""
        if self.tuning:
            return max(0, tune_seconds(self.config) - self.tuning.spent_s)
        cells = [cell for cell in self.cells if not cell.skip]
        if not all(cell.has_estimate for cell in cells):
            return None
        return sum(cell.prepare_estimate_s + cell.round_estimate_s * cell.spec.rounds for cell in cells)


def make_plan(
    request: Request,
    backends: Mapping[str, Backend],
    system: System | None = None,
    dry_run: bool = False,
    memory_budget: MemoryBudget | None = None,
) -> Plan:
    """Return the plan for a request, or raise UsageError if the request is wrong.

    `system` and `memory_budget` default to this machine's. A dry run downloads nothing.
    """
    check_valid_utf8(str(cache_dir()), "the cache folder")
    request = request.model_copy(update={"python": find_python(request.python)})
    system = system or fingerprint(request.python, remember=not dry_run)
    config = request.resolved()

    request = with_server_model(request, backends)
    entries = model_entries(request, bool(system.gpus), backends)
    if request.tune:
        cells, tuning = plan_search(request, entries, system, backends, dry_run, memory_budget)
        return Plan(_system_to_record(request, system, backends), cells, config, tuning)
    models = find_models(request, entries, backends, dry_run)
    grids = expand_cells(request, models, system, backends)
    refuse_unused_options(request, entries, models, grids)
    cells = decide_skips(request, grids, system, backends, dry_run, memory_budget)

    apply_budgets(cells)
    count_shared_work_once(cells)
    return Plan(_system_to_record(request, system, backends), cells, config)


def replan_cell(spec: Spec, model: ModelInfo, backends: Mapping[str, Backend], system: System) -> Cell:
    """Return the cell for the spec of a stored result, so that its model can be exported. Memory is not checked."""
    backend = backends[spec.framework]
    backend.begin_plan()
    # A provider or a server may have set a device that nobody can ask for by name. It will set that device again.
    backend_set_device = spec.device == "auto" or (bool(spec.provider) and spec.device_kind not in backend.devices)
    if backend_set_device:
        spec = spec.model_copy(update={"device": "cpu"})
    grid = Grid(model, fixed={}, device_named=not backend_set_device)
    return CellChecker(backends, system, MemoryBudget.unlimited()).check(spec, grid)


def _system_to_record(request: Request, system: System, backends: Mapping[str, Backend]) -> System:
    """Return the system that the run file describes, with the name that the user gave it."""
    if request.server:
        system = server_system(request.server, system, backends)
    name = request.machine_name
    # The variable names this machine, so it does not apply to a server or a Slurm node.
    if not name and request.executor == "local" and not request.server:
        name = os.environ.get("VERIBENCH_MACHINE_NAME")
    if not name:
        return system
    check_valid_utf8(name, "the machine's name")
    return system.model_copy(update={"given_name": name})


def server_system(url: str, client: System, backends: Mapping[str, Backend]) -> System:
    """Return the system that stands for a --server, so that each server has its own series in the history.

    It holds none of the client's hardware, since even a loopback address may be a tunnel to another machine.
    """
    address = backends[SERVER_BACKEND].canonical_url(url)
    parts = urlsplit(address)
    fragment = f"#{parts.fragment}" if parts.fragment else ""
    return System(
        machine=digest(address, client.machine if is_local(url) else None, length=12),
        machine_name=f"The server at {parts.netloc}{parts.path.removesuffix('/v1')}{fragment}",
        libraries={name: client.libraries[name] for name in ("aiohttp", "veribench") if name in client.libraries},
        warnings=client.warnings,
    )
