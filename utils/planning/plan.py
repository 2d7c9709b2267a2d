"""A plan: the system, and every cell that a request asks for."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import UsageError
from veribench.core.common.files import check_is_text
from veribench.core.schema import Cell, Download, System
from veribench.utils.machine.system import find_python, fingerprint
from veribench.utils.models import weights
from veribench.utils.options.request import Request
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.budget import MemoryBudget
from veribench.utils.planning.cells import CellPlanner
from veribench.utils.planning.limits import apply_budgets
from veribench.utils.planning.matrix import expand
from veribench.utils.planning.outlook import count_shared_work_once
from veribench.utils.planning.references import References
from veribench.utils.planning.serving import system_of_the_server, with_the_servers_model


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
        """Without downloads, and without live pairs."""
        cells = (cell for cell in self.cells if not cell.skip)
        return sum(cell.prepare_estimate_s + cell.round_estimate_s * cell.spec.rounds for cell in cells)


def make_plan(
    request: Request,
    backends: Mapping[str, Backend],
    system: System | None = None,
    dry_run: bool = False,
    room: MemoryBudget | None = None,
) -> Plan:
    check_is_text(str(cache_dir()), "the cache folder")
    request = request.model_copy(update={"python": find_python(request.python)})
    system = system or fingerprint(request.python, remember=not dry_run)
    blocks = expand(with_the_servers_model(request, backends), system, backends, dry_run)
    if request.skip_vram_check:
        room = MemoryBudget({}, math.inf)
    planner = CellPlanner(backends, system, room or MemoryBudget.here(system), dry_run)
    weights.forget()
    for backend in (backends[name] for name in {block.fixed["framework"] for block in blocks} & backends.keys()):
        with backend.blamed(UsageError):
            backend.begin_plan()
    cells: dict[str, Cell] = {}
    references = References(planner, blocks[0] if request.reference else None)
    for block in blocks:
        for spec in block.specs():
            cell = planner.cell(spec, block)
            references.add_to(cell, block)
            cells.setdefault(cell.spec.model_dump_json(), cell)  # a model may be named twice, as by its group
    if planner.errors and all(cell.skip for cell in cells.values()):
        raise planner.errors[0]
    seen: Counter[str] = Counter()
    for cell in cells.values():
        seen[cell.id] += 1
        if seen[cell.id] > 1:
            cell.ordinal = seen[cell.id]
            cell.id += f"#{cell.ordinal}"
    apply_budgets(list(cells.values()))
    count_shared_work_once(list(cells.values()))
    if request.server:
        system = system_of_the_server(request.server, system, backends)
    # The variable names this machine, which a server or a node is not.
    is_here = request.executor == "local" and not request.server
    if name := request.machine_name or (os.environ.get("VERIBENCH_MACHINE_NAME") if is_here else None):
        check_is_text(name, "the machine's name")
        system = system.model_copy(update={"given_name": name})
    return Plan(system, list(cells.values()), request.resolved())
