"""How long a plan will take: from what its cells took on this machine before, and otherwise from guesses."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from veribench.core.common.cache import cache_dir
from veribench.core.scheduler.orchestrator import by_model
from veribench.core.schema import Cell, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.utils.planning.budget import loop_seconds
from veribench.utils.results import HISTORY

if TYPE_CHECKING:
    from veribench.utils.store.history_queries import Past

IMPORTING_S = 4  # of a runtime, by the template that workers fork from


def count_shared_work_once(cells: Sequence[Cell]) -> None:
    """What is built serves every batch size, and libraries are imported once for the cells that share them."""
    built = set()
    imported: set[tuple[object, ...]] = set()
    for group in by_model(cells):
        still_there, imported = imported, set()
        for cell in group:
            spec = cell.spec
            if (key := (spec.source, spec.mode, spec.framework, spec.precision, spec.variant)) in built:
                cell.prepare_estimate_s = 0
            built.add(key)
            template = (spec.device, spec.threads, *cell.imports)
            if any(name.startswith(("torch", "veribench")) for name in cell.imports):
                cell.prepare_estimate_s += 0 if template in imported | still_there else IMPORTING_S
            imported.add(template)


def learn_from_the_history(cells: Sequence[Cell], machine: str | None, output_dir: Path) -> None:
    from veribench.utils.store.history_queries import recent_results

    wanted = {cell.spec.model for cell in cells}
    alike: defaultdict[str, list[tuple[Spec, Past]]] = defaultdict(list)
    for past in recent_results(output_dir / HISTORY, machine):
        with contextlib.suppress(ValueError):
            if past.spec.get("model") in wanted:
                spec = Spec.model_validate(past.spec)
                alike[_but_for_batch(spec)].append((spec, past))
    for cell in cells if alike else ():
        if not cell.skip and (earlier := alike.get(_but_for_batch(cell.spec))):
            same = [(spec, past) for spec, past in earlier if past.id == cell.id]
            _learn_its_rounds(cell, *(same or earlier)[-1])
            _learn_its_preparation(cell, [past for _, past in same])


def _but_for_batch(spec: Spec) -> str:
    return cell_id(spec.model_copy(update={"batch_size": None}))


def _learn_its_rounds(cell: Cell, spec: Spec, past: "Past") -> None:
    step = median(each.median_ms or 0 for each in past.rounds) / 1000
    walls = [each.wall_s for each in past.rounds if each.wall_s]
    if spec.is_a_load:
        if walls and (spec.iterations, spec.min_time_s) == (cell.spec.iterations, cell.spec.min_time_s):
            cell.round_estimate_s, cell.has_run_before = median(walls), not spec.find_capacity
        return
    loading = 0.5 + median((each.load_s or 0) + (each.compile_s or 0) for each in past.rounds)
    outside_the_loop = max(0, median(walls) - loop_seconds(spec, step)) if walls else loading
    step *= (cell.spec.batch_size or 1) / (spec.batch_size or 1)
    cell.round_estimate_s, cell.has_run_before = outside_the_loop + loop_seconds(cell.spec, step), True


def _learn_its_preparation(cell: Cell, earlier: list["Past"]) -> None:
    if not (known := [past.preparation for past in earlier if past.preparation]):
        return
    warm = known[-1].seconds - known[-1].building_s
    if all((cache_dir() / name).is_dir() for name in known[-1].folders):
        cell.prepare_estimate_s = warm
    elif building := max(each.building_s for each in known):
        cell.prepare_estimate_s = warm + building
