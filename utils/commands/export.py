"""Writes each model's winner out, with its card."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from veribench.core.common.errors import NotExported, UsageError
from veribench.core.common.notices import Caution
from veribench.core.scheduler.cell_runner import Bench, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Result, Run
from veribench.core.schema.replies import Shipment
from veribench.utils.commands.export_folder import check_folder, check_inputs_are_outside, files_in, replacing
from veribench.utils.commands.recorder import RunStore, in_its_working_folder
from veribench.utils.machine.system import fingerprint
from veribench.utils.models.file_kinds import LIVE_SUFFIX, with_architecture
from veribench.utils.models.lookup import is_a_sentence_model, resolve
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.plan import replan_cell
from veribench.utils.reports.export_choice import ExportChoice, export_choices, models_without_a_choice
from veribench.utils.reports.model_card import CARD, card, remarks_on
from veribench.utils.reports.tables import short_name
from veribench.utils.reports.terminal import say

from rich.console import Console


def export_winners(run: Run, name: str, output_dir: Path, backends: Mapping[str, Backend], console: Console) -> None:
    """Write each model's fastest proven cell to the folder. Raise NotExported if some model has none."""
    choices, said = _choices(run, name, output_dir), list[str]()
    shown, output_dir = Path(name), output_dir.absolute()
    _require_a_winner(choices, run)
    failed, earlier = models_without_a_choice(run, choices), files_in(check_folder(name))
    with replacing(name) as folder, in_its_working_folder(run):
        for choice, subfolder in zip(choices, _subfolders(choices, failed), strict=True):
            shipment = _ship_the_winner(choice, folder / subfolder, output_dir, backends, console)
            if shipment and choice.winner:
                said.append(f"Exported {short_name(choice.winner.result)} to {shown / subfolder}. See its {CARD}.")
                said += [*choice.passed_over(), *remarks_on(shipment)]
        _require_a_winner(choices, run)
        left = [line for choice in choices if not choice.winner for line in choice.passed_over()]
        left += [f"No cell of {model} passed within the limits." for model in failed]
        if left and earlier:
            advice = f"The earlier export in {name} stays as it was. To export the others, give a new folder."
            raise NotExported(["Nothing was exported, since not every model could be.", *left, advice])
    for line in said:
        say(console, line)
    if left:
        raise NotExported(["Not every model was exported.", *left])


def print_export_outlook(run: Run, name: str, output_dir: Path, console: Console) -> None:
    """Say what `export_winners` would try to export. Nothing is written."""
    choices = _choices(run, name, output_dir)
    _require_a_winner(choices, run)
    for choice, subfolder in zip(choices, _subfolders(choices, models_without_a_choice(run, choices)), strict=True):
        if choice.winner:
            say(console, f"Would export {short_name(choice.winner.result)} to {Path(name) / subfolder}.")
        for line in choice.passed_over():
            say(console, line)


def export_as_planned(store: RunStore, backends: Mapping[str, Backend], console: Console) -> None:
    """Make the export that a run was started with. Until this returns or refuses, --resume would make it."""
    run = store.run
    try:
        export_winners(run, run.path_from_here(run.config["export"]), store.output_dir, backends, console)
    except NotExported:
        store.note_the_export_is_over()
        raise
    store.note_the_export_is_over()


def _choices(run: Run, name: str, output_dir: Path) -> list[ExportChoice]:
    if run.pending:
        raise UsageError(f"run {run.run_id} is not finished, so it has no winner yet. Use --resume {run.run_id}.")
    folder, output_dir = str(check_folder(name)), output_dir.absolute()
    with in_its_working_folder(run):
        check_inputs_are_outside(folder, (result.spec for result in run.results), output_dir)
    return export_choices(run)


def _require_a_winner(choices: list[ExportChoice], run: Run) -> None:
    if not choices:
        raise NotExported([f"Nothing was exported, since no cell of run {run.run_id} passed within the limits."])
    if not any(choice.winner for choice in choices):
        raise NotExported(["Nothing was exported.", *(line for choice in choices for line in choice.passed_over())])


def _subfolders(choices: list[ExportChoice], failed: list[str]) -> list[str]:
    """Return each model's folder within the export. A single model has none."""
    seen: Counter[str] = Counter()
    names = []
    for choice in choices:
        model = (choice.winner or choice.places[0]).result.model
        name = re.sub(r"[^\w.-]+", "-", model)[-80:].strip(".-") or "model"
        seen[name.lower()] += 1
        names.append(name if seen[name.lower()] == 1 else f"{name}-{seen[name.lower()]}")
    return names if len(names) + len(failed) > 1 else [""]


def _ship_the_winner(
    choice: ExportChoice, folder: Path, output_dir: Path, backends: Mapping[str, Backend], console: Console
) -> Shipment | None:
    """Write the best cell whose export passes its checks, with its card. Return None if there is no such cell."""
    while winner := choice.winner:
        result = winner.result
        say(console, f"     exporting {short_name(result)}")
        folder.mkdir(exist_ok=True)
        try:
            shipment = Shipment() if result.spec.script else _ship(result, choice.run, folder, output_dir, backends)
        except CellEnded as ended:
            choice.pass_over(result, f"its export failed: {ended.reason}", ended.whole_model)
            for file in files_in(folder):
                (folder / file).unlink()
        else:
            (folder / CARD).write_text(card(winner, choice, shipment, files_in(folder)), encoding="utf-8")
            return shipment
    return None


def _ship(result: Result, run: Run, folder: Path, output_dir: Path, backends: Mapping[str, Backend]) -> Shipment:
    cell = _cell_of(result, run, backends)
    logs = log_dir(output_dir, name := f"{run.run_id}/export")
    logs.mkdir(parents=True, exist_ok=True)
    with Launcher(logs) as launcher:
        bench = Bench(launcher, output_dir, name)
        for _, ended in bench.prepare([cell]):
            raise ended
        return Shipment.model_validate(
            bench.untimed(cell, "ship", folder=str(folder), weights_digest=result.weights_digest)
        )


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
    if result.warning_of(Caution.ONE_FORWARD_PASS) and is_a_sentence_model(model, spec.downloads):
        raise CellEnded("SKIP", "only its network was measured, without its pooling. Measure it with --export", True)
    cell = replan_cell(spec, model, backends, system)
    if cell.skip:
        raise UsageError(f"{short_name(result)} cannot be exported: {cell.skip}.")
    return cell
