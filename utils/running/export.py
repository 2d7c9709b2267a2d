"""Writes each model's winner out, with its card."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from veribench.core.analysis.ranking import Place, rankings_of
from veribench.core.errors import UsageError
from veribench.core.run.bench import Bench, log_dir
from veribench.core.run.launcher import Launcher
from veribench.core.run.worker import CellEnded
from veribench.core.schema import Cell, Result, Run
from veribench.core.shipment import Shipment
from veribench.utils.catalog.architectures import with_architecture
from veribench.utils.catalog.file_kinds import LIVE_SUFFIX
from veribench.utils.catalog.lookup import resolve
from veribench.utils.machine.system import fingerprint
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.blocks import Block
from veribench.utils.planning.budget import MemoryBudget
from veribench.utils.planning.cells import CellPlanner
from veribench.utils.reports.card import card, remarks_on
from veribench.utils.reports.tables import short_name
from veribench.utils.reports.terminal import say
from veribench.utils.running.export_folder import files_in, replacing

from rich.console import Console

CARD = "README.md"


def winners(run: Run) -> list[Place]:
    """For each model, the cell with the best throughput."""
    places = (
        place
        for each in rankings_of(run, even_of_one=True)
        for place in each.places
        if place.result in each.for_throughput[:1]
    )
    return [place for place in places if place.result.mode == "inference"]


def export_winners(run: Run, name: str, output_dir: Path, backends: Mapping[str, Backend], console: Console) -> None:
    if run.pending:
        raise UsageError(f"run {run.run_id} is not finished, so it has no winner yet. Use --resume {run.run_id}.")
    if not (places := winners(run)):
        raise UsageError(f"there is nothing to export: no cell of run {run.run_id} passed within the limits.")
    said: list[str] = []
    with replacing(name) as folder:
        for place, subfolder in zip(places, _subfolders(places), strict=True):
            result, target = place.result, folder / subfolder
            target.mkdir(exist_ok=True)
            say(console, f"     exporting {short_name(result)}")
            shipment = Shipment() if result.spec.script else _ship(result, run, target, output_dir, backends)
            (target / CARD).write_text(card(place, run, shipment, files_in(target)), encoding="utf-8")
            said += [
                f"Exported {short_name(result)} to {Path(name) / subfolder}. See its {CARD}.",
                *remarks_on(result, shipment),
            ]
    for line in said:
        say(console, line)


def _subfolders(places: list[Place]) -> list[str]:
    """None for a single winner."""
    seen: Counter[str] = Counter()
    names = []
    for place in places:
        name = re.sub(r"[^\w.-]+", "-", place.result.model)[-80:].strip(".-") or "model"
        seen[name.lower()] += 1
        names.append(name if seen[name.lower()] == 1 else f"{name}-{seen[name.lower()]}")
    return names if len(names) > 1 else [""]


def _ship(result: Result, run: Run, folder: Path, output_dir: Path, backends: Mapping[str, Backend]) -> Shipment:
    cell = _cell_of(result, run, backends)
    logs = log_dir(output_dir, name := f"{run.run_id}/export")
    logs.mkdir(parents=True, exist_ok=True)
    with Launcher(logs) as launcher:
        bench = Bench(launcher, output_dir, name)
        try:
            for _, ended in bench.prepare([cell]):
                raise ended
            return Shipment.model_validate(
                bench.untimed(cell, "ship", folder=str(folder), weights_digest=result.weights_digest)
            )
        except CellEnded as ended:
            raise UsageError(
                f"{short_name(result)} cannot be exported: {ended.reason}. The log is in {logs}."
            ) from ended


def _cell_of(result: Result, run: Run, backends: Mapping[str, Backend]) -> Cell:
    """Planned again, since a finished run keeps only the request."""
    spec, system = result.spec, fingerprint(result.spec.python)
    if system.machine != run.system.machine:
        raise UsageError(f"run {run.run_id} was measured on {run.system.machine_name}. Export it on such a machine.")
    if spec.source.endswith(LIVE_SUFFIX) and not Path(spec.source).exists():
        raise UsageError(f"{result.model} was an object in memory, which is gone. Give api.run its export= instead.")
    if spec.framework not in backends:
        raise UsageError(f"exporting {short_name(result)} needs the back end {spec.framework}. Install it.")
    model = with_architecture(
        resolve(spec.source, spec.use_case, spec.downloads, [spec.framework])[0], spec.architecture
    )
    backends[spec.framework].begin_plan()
    is_the_providers = bool(spec.provider) and spec.device_kind not in backends[spec.framework].devices
    asked = spec.model_copy(update={"device": "cpu"}) if is_the_providers else spec
    block = Block(model, None, True, not is_the_providers, {}, [])
    cell = CellPlanner(backends, system, MemoryBudget({}, math.inf)).cell(asked, block)
    if cell.skip:
        raise UsageError(f"{short_name(result)} cannot be exported: {cell.skip}.")
    return cell
