"""--list-runs and --delete-run."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import counted
from veribench.core.process.signals import uninterrupted
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.schema import Run
from veribench.utils.commands.deleting import bytes_of, files_under, is_confirmed, remove, size_in_words
from veribench.utils.reports import tables
from veribench.utils.reports.terminal import make_console, print_note, print_table, say
from veribench.utils.reports.text import first_few
from veribench.utils.results import HISTORY, read_run, run_lock, run_path
from veribench.utils.store.history_lines import Head, scan
from veribench.utils.store.history_removal import remove_from_the_history
from veribench.utils.store.run_lookup import find_run, run_files

from filelock import FileLock, Timeout

RUN_ID = re.compile(r"\w[\w-]*")
OF_A_CELL = r"[\w=-]+-[0-9a-f]{6}"
# The names that we write in each of a run's folders.
WRITTEN = {
    "logs": re.compile(
        rf"(export/)?({OF_A_CELL}|templates)\.log|journal\.jsonl"
        r"|slurm/(jobs\.log|[0-9a-f]{32}\.spool|\d+_(submission\.sh|submitted\.pkl|\d+_(log\.out|log\.err|result\.pkl)))"
    ),
    "artifacts": re.compile(rf"{OF_A_CELL}\..+"),
    "plots": re.compile(r"\d+-[a-z0-9-]*\.(png|svg)|samples\.csv"),
}


@dataclass(frozen=True)
class Stored:
    output_dir: Path
    run_id: str
    run: Run | None  # None if its file is gone or damaged

    @property
    def folders(self) -> list[Path]:
        return [self.output_dir / kind / self.run_id for kind in WRITTEN]

    @property
    def files(self) -> list[Path]:
        """The run file is the last, so that an interrupted deletion can be asked for again."""
        inside = [
            file
            for folder, written in zip(self.folders, WRITTEN.values(), strict=True)
            for file in files_under(folder)
            if written.fullmatch(file.relative_to(folder).as_posix())
        ]
        beside = map(run_path(self.output_dir, self.run_id).with_suffix, (".csv", ".md", ".html", ".json"))
        return [*inside, *filter(os.path.isfile, beside)]

    def __str__(self) -> str:
        if not self.run:
            return f"Run {self.run_id}, which has no readable run file"
        return f"Run {tables.run_name(self.run)}: {_models(self.run)}; {tables.tally(self.run)}"


def _models(run: Run) -> str:
    models = [result.model for result in run.results] + [cell.spec.model for cell in run.pending]
    return first_few(list(dict.fromkeys(models)), 3)


def list_runs(output_dir: Path, as_json: bool) -> None:
    console, rows, listed = make_console(), [], []
    for path in run_files(output_dir):
        try:
            run = read_run(path)
        except UsageError as error:
            print_note(make_console(stderr=True), "warning", str(error))
            continue
        is_a_copy = path != run_path(output_dir, run.run_id)
        count = bytes_of([path] if is_a_copy else Stored(output_dir, run.run_id, run).files)
        remark = f"a copy, in {path.name}" if is_a_copy else f"paired with {run.paired_with}" if run.paired_with else ""
        rows.append(
            {"Run": run.run_id, "Tag": run.tag or "", "Commit": tables.commit_of(run), "Models": _models(run)}
            | {"Cells": tables.tally(run), "Machine": run.system.given_name or run.system.machine_name or ""}
            | {"Size": size_in_words(count), "Remark": remark}
        )
        facts = run.model_dump(include={"run_id", "started_at", "finished_at", "tag", "commit", "paired_with"})
        listed.append(facts | {"file": str(path), "results": len(run.results), "bytes": count})
    if as_json:
        print(json.dumps(listed))
    elif rows:
        title = f"{counted(len(rows), 'run')} in {output_dir}, oldest first. An id is the run's start in UTC."
        print_table(console, tables.table_of(title, rows, {"Size"}))
    else:
        say(console, f"There are no runs in {output_dir}.")


def _find(name: str, output_dir: Path) -> Stored:
    try:
        path = find_run(name, output_dir)
    except UsageError:
        history = scan(output_dir / HISTORY, Head, lambda _: None) if os.path.isfile(output_dir / HISTORY) else ()
        if RUN_ID.fullmatch(name) and any(line.run_id == name for line, _ in history):
            return Stored(output_dir, name, None)
        raise
    run_id, run = path.stem.removeprefix("run_"), None
    with contextlib.suppress(UsageError):
        run = read_run(path)
    is_ours = run.run_id == run_id and not run.is_baseline if run else re.fullmatch(r"\d{8}_\d{6}(_\d+)?", run_id)
    if not is_ours or not RUN_ID.fullmatch(run_id) or path != run_path(path.parent, run_id):
        raise UsageError(f"{path} is not a file that a run wrote, but a copy or the like. Delete it yourself.")
    return Stored(path.parent, run_id, run)


def delete_runs(names: Sequence[str], output_dir: Path, yes: bool) -> None:
    console = make_console()
    found = [_find(name, output_dir) for name in names]
    chosen = list({(each.output_dir.resolve(), each.run_id): each for each in found}.values())
    with contextlib.ExitStack() as held:
        for stored in chosen:
            _hold(stored, held)
        for stored in chosen:
            files = stored.files
            say(console, f"{stored}; {counted(len(files), 'file')}, {size_in_words(bytes_of(files))}")
        for name, stored in zip(names, found, strict=True):
            if stored.run and (name == stored.run.tag or (stored.run.commit or "").startswith(name)):
                say(console, f"{name} stands for its newest run alone. --list-runs shows any others.")
        them = "it, with its" if len(chosen) == 1 else "them, with their"
        if not is_confirmed(f"Delete {them} lines in the history?", yes):
            return
        for stored in chosen:
            with uninterrupted():
                lines = remove_from_the_history(stored.output_dir, stored.run_id, stored.run)
                remove(stored.files, [])
            say(console, f"Deleted run {stored.run_id}, and {counted(lines, 'line')} of the history.")
    for stored in chosen:
        remove([], stored.folders)
        for folder in filter(os.path.lexists, stored.folders):
            say(console, f"{folder} is left, since it holds files that the run did not write.")


def _hold(stored: Stored, held: contextlib.ExitStack) -> None:
    """So that it is neither running nor resumed meanwhile."""
    lock = run_lock(stored.output_dir, stored.run_id)
    if log_dir(stored.output_dir, stored.run_id).is_dir():
        try:
            mine = FileLock(lock, timeout=0)
            mine.acquire()
        except Timeout:
            raise UsageError(f"run {stored.run_id} is still going on. Stop it first.") from None
        held.callback(lock.unlink, missing_ok=True)
        held.callback(mine.release)
