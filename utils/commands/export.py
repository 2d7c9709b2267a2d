"""Exports each model's winning cell to a folder, with a model card."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from veribench.core.analysis.ranking.rankings import size_label, swept_params
from veribench.core.common.errors import NothingToExport, UsageError
from veribench.core.common.notices import WarningKind
from veribench.core.scheduler.cell_runner import CellRunner, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Result, Run
from veribench.core.schema.replies import ExportReport
from veribench.utils.commands.export_folder import check_folder, check_inputs_are_outside, files_in, staged_export
from veribench.utils.commands.recorder import in_run_working_folder
from veribench.utils.machine.system import fingerprint
from veribench.utils.models.file_kinds import LIVE_SUFFIX, with_architecture
from veribench.utils.models.lookup import is_sentence_transformer, resolve
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.plan import replan_cell
from veribench.utils.reports.export_choice import ExportChoice, export_choices, models_without_a_choice
from veribench.utils.reports.labels import short_name
from veribench.utils.reports.model_card import MODEL_CARD, deployment_notes, render_model_card
from veribench.utils.reports.terminal import print_line

from rich.console import Console


def export_winners(
    run: Run, destination: str, output_dir: Path, backends: Mapping[str, Backend], console: Console
) -> None:
    """Export each model's fastest cell whose answers are verified, to the folder `destination`.

    Raise NothingToExport if some model has no such cell. The other models are still exported then, unless that would
    replace an earlier export.
    """
    choices = _checked_choices(run, destination, output_dir)
    messages: list[str] = []
    shown_folder, output_dir = Path(destination), output_dir.absolute()
    _require_a_winner(choices, run)
    failed, earlier_files = models_without_a_choice(run, choices), files_in(check_folder(destination))
    with staged_export(destination) as folder, in_run_working_folder(run):
        for choice, subfolder in zip(choices, _subfolders(choices, failed), strict=True):
            exported = _export_best_cell(choice, folder / subfolder, output_dir, backends, console)
            if exported and choice.winner:
                messages.append(
                    f"Exported {short_name(choice.winner.result)} to {shown_folder / subfolder}. See its {MODEL_CARD}."
                )
                messages += [*choice.ruled_out_sentences(), *deployment_notes(exported, choice.winner.result, run)]
        _require_a_winner(choices, run)
        not_exported = [line for choice in choices if not choice.winner for line in choice.ruled_out_sentences()]
        not_exported += [f"No cell of {model} passed within the limits." for model in failed]
        if not_exported and earlier_files:
            advice = f"The earlier export in {destination} stays as it was. To export the others, give a new folder."
            raise NothingToExport(["Nothing was exported, since not every model could be.", *not_exported, advice])
    for line in messages:
        print_line(console, line)
    if not_exported:
        raise NothingToExport(["Not every model was exported.", *not_exported])


def print_export_plan(run: Run, destination: str, output_dir: Path, console: Console) -> None:
    """Print what `export_winners` would try to export, without writing anything."""
    choices = _checked_choices(run, destination, output_dir)
    _require_a_winner(choices, run)
    for choice, subfolder in zip(choices, _subfolders(choices, models_without_a_choice(run, choices)), strict=True):
        if choice.winner:
            print_line(console, f"Would export {short_name(choice.winner.result)} to {Path(destination) / subfolder}.")
        for line in choice.ruled_out_sentences():
            print_line(console, line)


def _checked_choices(run: Run, destination: str, output_dir: Path) -> list[ExportChoice]:
    """Return each model's candidates for export. Raise UsageError if the run is unfinished or the folder is unsafe."""
    if run.pending:
        raise UsageError(f"run {run.run_id} is not finished, so it has no winner yet. Use --resume {run.run_id}.")
    folder, output_dir = str(check_folder(destination)), output_dir.absolute()
    with in_run_working_folder(run):
        check_inputs_are_outside(folder, (result.spec for result in run.results), output_dir)
    return export_choices(run)


def _require_a_winner(choices: list[ExportChoice], run: Run) -> None:
    """Raise NothingToExport unless at least one model has a cell to export."""
    if not choices:
        raise NothingToExport([f"Nothing was exported, since no cell of run {run.run_id} passed within the limits."])
    if not any(choice.winner for choice in choices):
        raise NothingToExport(
            ["Nothing was exported.", *(line for choice in choices for line in choice.ruled_out_sentences())]
        )


def _subfolders(choices: list[ExportChoice], failed: list[str]) -> list[str]:
    """Return the name of each model's folder within the export. A single model gets no subfolder.

    Each value of a swept workload parameter has a winner of its own, and is named in its folder.
    """
    seen: Counter[str] = Counter()
    names = []
    for choice in choices:
        result = (choice.winner or choice.places[0]).result
        size = size_label(result, swept_params(each for each in choice.run.results if each.model == result.model))
        name = re.sub(r"[^\w.-]+", "-", f"{result.model} {size}".strip())[-80:].strip(".-") or "model"
        seen[name.lower()] += 1
        names.append(name if seen[name.lower()] == 1 else f"{name}-{seen[name.lower()]}")
    return names if len(names) + len(failed) > 1 else [""]


def _export_best_cell(
    choice: ExportChoice, folder: Path, output_dir: Path, backends: Mapping[str, Backend], console: Console
) -> ExportReport | None:
    """Export the best cell whose export passes its checks, and write its model card. Return None if none does."""
    while winner := choice.winner:
        result = winner.result
        print_line(console, f"     exporting {short_name(result)}")
        folder.mkdir(exist_ok=True)
        try:
            exported = (
                ExportReport()
                if result.spec.script
                else _export_in_worker(result, choice.run, folder, output_dir, backends)
            )
        except CellEnded as ended:
            choice.rule_out(result, f"its export failed: {ended.reason}", ended.whole_model)
            for file in files_in(folder):
                (folder / file).unlink()
        else:
            (folder / MODEL_CARD).write_text(
                render_model_card(winner, choice, exported, files_in(folder)), encoding="utf-8"
            )
            return exported
    return None


def _export_in_worker(
    result: Result, run: Run, folder: Path, output_dir: Path, backends: Mapping[str, Backend]
) -> ExportReport:
    """Have a worker write and check the result's model. Raise CellEnded if that fails."""
    cell = _replan_cell(result, run, backends)
    name = f"{run.run_id}/export"
    logs = log_dir(output_dir, name)
    logs.mkdir(parents=True, exist_ok=True)
    with Launcher(logs) as launcher:
        runner = CellRunner(launcher, output_dir, name)
        for _, ended in runner.prepare([cell]):
            raise ended
        return ExportReport.model_validate(
            runner.run_untimed_step(cell, "export", folder=str(folder), weights_digest=result.weights_digest)
        )


def _replan_cell(result: Result, run: Run, backends: Mapping[str, Backend]) -> Cell:
    """Plan the result's cell again, since a finished run keeps only its spec."""
    spec, system = result.spec, fingerprint(result.spec.python)
    if system.machine != run.system.machine:
        raise UsageError(f"run {run.run_id} was measured on {run.system.machine_name}. Export it on such a machine.")
    if spec.source.endswith(LIVE_SUFFIX) and not Path(spec.source).exists():
        raise UsageError(f"{result.model} was an object in memory, which is gone. Give api.run its export= instead.")
    if spec.framework not in backends:
        raise UsageError(f"exporting {short_name(result)} needs the backend {spec.framework}. Install it.")
    model = with_architecture(
        resolve(spec.source, spec.use_case, spec.downloads, [spec.framework])[0], spec.architecture
    )
    if result.warning_text(WarningKind.ONE_FORWARD_PASS) and is_sentence_transformer(model, spec.downloads):
        raise CellEnded("SKIP", "only its network was measured, without its pooling. Measure it with --export", True)
    cell = replan_cell(spec, model, backends, system)
    if cell.skip:
        raise UsageError(f"{short_name(result)} cannot be exported: {cell.skip}.")
    return cell
