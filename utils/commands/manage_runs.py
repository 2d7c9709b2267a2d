"""The --list-runs and --delete-run commands."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import pluralize
from veribench.core.process.signals import defer_stop_signals
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.schema import Run
from veribench.core.schema.tuning import TUNED_CONFIG
from veribench.utils.commands.deletion import confirm_deletion, files_under, format_bytes, remove, total_bytes
from veribench.utils.reports import labels, tables
from veribench.utils.reports.terminal import make_console, print_line, print_note, print_table
from veribench.utils.reports.text import first_few
from veribench.utils.results import HISTORY_FILE, read_run, run_lock_path, run_path
from veribench.utils.store.history_lines import EntryHeader, scan_history
from veribench.utils.store.history_removal import remove_from_history
from veribench.utils.store.run_lookup import find_run, run_files

from filelock import FileLock, Timeout

RUN_ID = re.compile(r"\w[\w-]*")
CELL_FILE_STEM = r"[\w=-]+-[0-9a-f]{6}"
# The names of the files that Veribench writes in each of a run's folders. No other file there is ever deleted.
RUN_FILE_PATTERNS = {
    "logs": re.compile(
        rf"(export/)?({CELL_FILE_STEM}|templates)\.log|journal\.jsonl"
        r"|slurm/(jobs\.log|[0-9a-f]{32}\.spool|\d+_(submission\.sh|submitted\.pkl|\d+_(log\.out|log\.err|result\.pkl)))"
    ),
    "artifacts": re.compile(rf"{CELL_FILE_STEM}\..+|{re.escape(TUNED_CONFIG)}"),
    "plots": re.compile(r"\d+-[a-z0-9-]*\.(png|svg)|samples\.csv"),
}


@dataclass(frozen=True)
class StoredRun:
    """The files of one run in a results folder."""

    output_dir: Path
    run_id: str
    run: Run | None  # None if its file is gone or damaged

    @property
    def folders(self) -> list[Path]:
        """Return the run's folders of logs, artifacts and plots, whether or not they exist."""
        return [self.output_dir / kind / self.run_id for kind in RUN_FILE_PATTERNS]

    @property
    def files(self) -> list[Path]:
        """Return the files that the run wrote.

        The run file comes last, so that the run can still be named if its deletion is interrupted.
        """
        in_folders = [
            file
            for folder, pattern in zip(self.folders, RUN_FILE_PATTERNS.values(), strict=True)
            for file in files_under(folder)
            if pattern.fullmatch(file.relative_to(folder).as_posix())
        ]
        reports = map(run_path(self.output_dir, self.run_id).with_suffix, (".csv", ".md", ".html", ".json"))
        return [*in_folders, *filter(os.path.isfile, reports)]

    def __str__(self) -> str:
        if not self.run:
            return f"Run {self.run_id}, which has no readable run file"
        return f"Run {labels.run_name(self.run)}: {_model_names(self.run)}; {labels.status_summary(self.run)}"


def _model_names(run: Run) -> str:
    models = [result.model for result in run.results] + [cell.spec.model for cell in run.pending]
    if run.tuning and not models:  # A search without a winner has no results.
        models = [os.path.basename(os.path.normpath(name)) for name in run.config.get("model", [])]
    return first_few(list(dict.fromkeys(models)), 3)


def list_runs(output_dir: Path, as_json: bool) -> None:
    """Print the runs in the results folder, oldest first. An unreadable run file is a warning."""
    console, rows, listed = make_console(), [], []
    for path in run_files(output_dir):
        try:
            run = read_run(path)
        except UsageError as error:
            print_note(make_console(stderr=True), "warning", str(error))
            continue
        is_a_copy = path != run_path(output_dir, run.run_id)
        size_bytes = total_bytes([path] if is_a_copy else StoredRun(output_dir, run.run_id, run).files)
        remark = ""
        if is_a_copy:
            remark = f"a copy, in {path.name}"
        elif run.paired_with:
            remark = f"paired with {run.paired_with}"
        rows.append(
            {
                "Run": run.run_id,
                "Tag": run.tag or "",
                "Commit": labels.commit_label(run),
                "Models": _model_names(run),
                "Cells": labels.status_summary(run),
                "Machine": run.system.given_name or run.system.machine_name or "",
                "Size": format_bytes(size_bytes),
                "Remark": remark,
            }
        )
        facts = run.model_dump(include={"run_id", "started_at", "finished_at", "tag", "commit", "paired_with"})
        listed.append(facts | {"file": str(path), "results": len(run.results), "bytes": size_bytes})
    if as_json:
        print(json.dumps(listed))
    elif rows:
        title = f"{pluralize(len(rows), 'run')} in {output_dir}, oldest first. An id is the run's start in UTC."
        print_table(console, tables.make_table(title, rows, {"Size"}))
    else:
        print_line(console, f"There are no runs in {output_dir}.")


def _find_deletable_run(name: str, output_dir: Path) -> StoredRun:
    """Return the run that `name` refers to, even if only its history lines are left.

    Raise UsageError if `name` is a file that no run wrote, such as a copy.
    """
    try:
        path = find_run(name, output_dir)
    except UsageError:
        history = (
            scan_history(output_dir / HISTORY_FILE, EntryHeader, lambda _: None)
            if os.path.isfile(output_dir / HISTORY_FILE)
            else ()
        )
        if RUN_ID.fullmatch(name) and any(line.run_id == name for line, _ in history):
            return StoredRun(output_dir, name, None)
        raise
    run_id, run = path.stem.removeprefix("run_"), None
    with contextlib.suppress(UsageError):
        run = read_run(path)
    is_original = run.run_id == run_id and not run.is_baseline if run else re.fullmatch(r"\d{8}_\d{6}(_\d+)?", run_id)
    if not is_original or not RUN_ID.fullmatch(run_id) or path != run_path(path.parent, run_id):
        raise UsageError(f"{path} is not a file that a run wrote. It may be a copy. Delete it yourself.")
    return StoredRun(path.parent, run_id, run)


def delete_runs(names: Sequence[str], output_dir: Path, yes: bool) -> None:
    """Delete the runs' files and their lines in the history. It asks first, unless `yes`."""
    console = make_console()
    matches = [_find_deletable_run(name, output_dir) for name in names]
    chosen = list({(match.output_dir.resolve(), match.run_id): match for match in matches}.values())
    with contextlib.ExitStack() as locks:
        for stored in chosen:
            _lock_run(stored, locks)
        for stored in chosen:
            files = stored.files
            print_line(console, f"{stored}; {pluralize(len(files), 'file')}, {format_bytes(total_bytes(files))}")
        for name, stored in zip(names, matches, strict=True):
            if stored.run and (name == stored.run.tag or (stored.run.commit or "").startswith(name)):
                print_line(console, f"{name} stands for its newest run alone. --list-runs shows any others.")
        them = "it, with its" if len(chosen) == 1 else "them, with their"
        if not confirm_deletion(f"Delete {them} lines in the history?", yes):
            return
        for stored in chosen:
            with defer_stop_signals():
                lines = remove_from_history(stored.output_dir, stored.run_id, stored.run)
                remove(stored.files, [])
            print_line(console, f"Deleted run {stored.run_id}, and {pluralize(lines, 'line')} of the history.")
    for stored in chosen:
        remove([], stored.folders)
        for folder in filter(os.path.lexists, stored.folders):
            print_line(console, f"{folder} is left, since it holds files that the run did not write.")


def _lock_run(stored: StoredRun, locks: contextlib.ExitStack) -> None:
    """Hold the run's lock until `locks` closes, so that it cannot be resumed. Raise UsageError if it is running."""
    path = run_lock_path(stored.output_dir, stored.run_id)
    if log_dir(stored.output_dir, stored.run_id).is_dir():
        try:
            lock = FileLock(path, timeout=0)
            lock.acquire()
        except Timeout:
            raise UsageError(f"run {stored.run_id} is still going on. Stop it first.") from None
        locks.callback(path.unlink, missing_ok=True)
        locks.callback(lock.release)
