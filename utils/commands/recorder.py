"""Saves a run as it is measured, so that nothing measured is lost, however the run ends."""

import contextlib
import itertools
import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from veribench.core.analysis.ranking.findings import findings
from veribench.core.analysis.ranking.rankings import undecided_duels
from veribench.core.common.errors import UsageError
from veribench.core.common.files import append_line, working_folder, write_atomically
from veribench.core.process.signals import defer_stop_signals
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.schema import Cell, Report, Result, Run
from veribench.utils.commands.git_commit import commit_of_cells, working_commit
from veribench.utils.models.file_kinds import LIVE_SUFFIX
from veribench.utils.planning.plan import Plan
from veribench.utils.planning.workers import refresh_workers
from veribench.utils.reports.files import write_reports
from veribench.utils.reports.private_paths import map_strings, without_paths
from veribench.utils.results import (
    HISTORY_FILE,
    history_lock_path,
    journal_path,
    read_journal,
    read_run,
    run_lock_path,
    run_path,
)
from veribench.utils.store.history_lines import EntryHeader, make_history_entry, scan_history
from veribench.utils.store.history_removal import remove_from_history

from filelock import FileLock, Timeout
from pydantic_core import to_json

MIN_FREE_BYTES = 5_000_000


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@contextlib.contextmanager
def _explain_write_errors(folder: Path, advice: str) -> Iterator[None]:
    """Turn an OSError in the block into a UsageError that ends with `advice`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {error.filename or folder}: {error.strerror}. {advice}") from error


def _check_writable(output_dir: Path) -> None:
    """Raise UsageError if the results folder is read-only or full, before time is spent on measuring."""
    with _explain_write_errors(output_dir, "Choose another --output-dir."):
        (output_dir / "logs").mkdir(parents=True, exist_ok=True)
        (output_dir / HISTORY_FILE).open("ab").close()
        free = shutil.disk_usage(output_dir).free
    if free < MIN_FREE_BYTES:
        raise UsageError(
            f"the disk that holds {output_dir} is full ({free / 1e6:.1f} MB free). "
            "Free some space, or choose another --output-dir."
        )


def history_line(result: Result, run: Run) -> str:
    """Return the result as a line of the history, with home folders removed so that it can be shared.

    The cell's id is left as it is, since it decides which series the line belongs to.
    """
    entry = make_history_entry(result, run, _now())
    fields = entry.model_dump(mode="json", exclude_none=True, exclude={"quality": {"outcomes"}})
    return to_json(map_strings(fields, without_paths) | {"id": result.id}, inf_nan_mode="null").decode()


def in_run_working_folder(run: Run) -> contextlib.AbstractContextManager[None]:
    """Return a context that changes to the folder where the run was started, if it still exists.

    A script, its arguments or a config may hold paths relative to that folder.
    """
    folder = run.working_folder
    return contextlib.chdir(folder) if folder and os.path.isdir(folder) else contextlib.nullcontext()


class RunStore:
    """Writes one run's file, journal and history lines, and holds the run's lock meanwhile.

    Each round and result is appended to the journal as it arrives, which is what lets a killed run be resumed. As a
    context manager, it saves the run and writes its reports on the way out, also after an interrupt.
    """

    def __init__(self, path: Path, run: Run) -> None:
        self.path = path
        self.output_dir = path.parent
        self.run = run
        self.earlier_rounds: defaultdict[str, list[Report]] = defaultdict(list)
        self._pending = {cell.id: cell for cell in run.pending}
        self._order = [result.id for result in run.results] + list(self._pending)
        self._journal = journal_path(self.output_dir, run.run_id)
        self._next_save = 0.0
        self._is_closed = False
        self.is_resumed = False
        self._advice = f"What was measured is kept: fix that, then use --resume {run.run_id}."
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(run_lock_path(self.output_dir, run.run_id))
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(f"run {run.run_id} is still going on in another process.") from None

    @classmethod
    def create(cls, output_dir: Path, plan: Plan) -> Self:
        """Start a new run of the plan, and save it with every cell pending."""
        return cls._start(output_dir, plan, _claim_id(output_dir))

    @classmethod
    def create_pair(cls, sides: Sequence[tuple[Path, Plan]]) -> list[Self]:
        """Start the two runs of a live comparison, given each side's results folder and plan.

        Each file names the other from the start, so that neither can be mistaken for an ordinary run.
        """
        ids = [_claim_id(output_dir) for output_dir, _ in sides]
        return [
            cls._start(*side, run_id, other_id) for side, run_id, other_id in zip(sides, ids, ids[::-1], strict=True)
        ]

    @classmethod
    def _start(cls, output_dir: Path, plan: Plan, run_id: str, paired_with: str | None = None) -> Self:
        # The working folder's commit would be the same for both sides of live pairs, and so would say nothing.
        commit, has_local_changes = commit_of_cells(plan.cells) if paired_with else working_commit()
        with _explain_write_errors(output_dir, "Choose another --output-dir."):
            run = Run(
                commit=commit,
                has_local_changes=has_local_changes,
                run_id=run_id,
                paired_with=paired_with,
                started_at=_now(),
                tag=plan.config.get("tag"),
                system=plan.system,
                config=plan.config,
                working_folder=working_folder(),
                export_pending=bool(plan.config.get("export")) or None,
                pending=plan.cells,
                tuning=plan.tuning,
            )
            store = cls(run_path(output_dir, run_id), run)
            append_line(store._journal, json.dumps({"order": store._order}))
            store._save()
        return store

    @classmethod
    def reopen(cls, path: Path, config: dict[str, Any]) -> Self:
        """Open a run to resume it, with the rounds that its journal holds.

        `config` replaces the run's config and is saved at once, so that it survives if the process is killed.
        """
        _check_writable(path.parent)
        store = cls(path, read_run(path))
        run = store.run
        store.is_resumed = True
        refresh_workers([*run.pending, *run.contenders, *(run.tuning.baselines if run.tuning else [])])
        run.config, run.export_pending = config, bool(config.get("export")) or None
        for entry in read_journal(path.parent, run.run_id):
            store._order = entry.get("order", store._order)
            if entry.get("cell") in store._pending:
                store.earlier_rounds[entry["cell"]].append(Report.model_validate(entry["report"]))
        history = scan_history(path.parent / HISTORY_FILE, EntryHeader, warn=lambda _: None)
        recorded = {line.id for line, _ in history if line.run_id == run.run_id}
        for result in run.results:
            if result.id not in recorded:  # The process died after saving the result, before adding it to the history.
                store._add_to_history(result)
        store.save()
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @defer_stop_signals()
    def close(self) -> None:
        """Save the run, write its reports and release its lock. A second call does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            with _explain_write_errors(self.output_dir, self._advice):
                if not self._pending:
                    self.run.finished_at = self.run.finished_at or _now()
                    self._drop_decided_contenders()
                self.run.findings = findings(self.run.results)
                self._save()
                write_reports(self.run, self.path)
        finally:
            self._lock.release()
        if not self._pending:
            self._journal.unlink(missing_ok=True)
            Path(self._lock.lock_file).unlink(missing_ok=True)

    @defer_stop_signals()
    def clear_pending_export(self) -> None:
        """Save that --resume has no export left to make. Call it after `close`."""
        self.run.export_pending = None
        self.save()

    def _drop_decided_contenders(self) -> None:
        """Keep only the cells that a later --settle could measure: undecided ones that were not in-memory objects."""
        if self.run.contenders:
            names = {name for duel in undecided_duels(self.run) for name in (duel.first, duel.second)}
            self.run.contenders = [
                cell for cell in self.run.contenders if cell.id in names and not cell.spec.source.endswith(LIVE_SUFFIX)
            ]

    @defer_stop_signals()
    def save(self) -> None:
        """Save the run as it is now, with the state of its search."""
        with _explain_write_errors(self.output_dir, self._advice):
            self._save()

    @defer_stop_signals()
    def set_pending(self, cells: Sequence[Cell]) -> None:
        """Replace the pending cells, as a search does when it has chosen among them."""
        self._pending = {cell.id: cell for cell in cells}
        self._order = list(self._pending)
        with _explain_write_errors(self.output_dir, self._advice):
            append_line(self._journal, json.dumps({"order": self._order}))
            self._save()

    def is_pending(self, cell_id: str) -> bool:
        """Return whether the cell has no result yet."""
        return cell_id in self._pending

    @defer_stop_signals()
    def add_round(self, cell: Cell, report: Report) -> None:
        """Append a finished round to the journal, so that --resume need not measure it again."""
        with _explain_write_errors(self.output_dir, self._advice):
            append_line(self._journal, f'{{"cell": {json.dumps(cell.id)}, "report": {report.to_json()}}}')

    @defer_stop_signals()
    def add_result(self, result: Result) -> None:
        """Record the result of a pending cell in the journal, the run and the history."""
        with _explain_write_errors(self.output_dir, self._advice):
            append_line(self._journal, f'{{"result": {result.to_json()}}}')
            self.run.results.append(result)
            cell = self._pending.pop(result.id)
            if result.status == "PASS" and not self.run.paired_with and self.run.config.get("executor") != "slurm":
                self.run.contenders.append(cell)
            self._add_to_history(result)
            if time.monotonic() >= self._next_save:
                self._save()

    @defer_stop_signals()
    def replace_result(self, result: Result) -> None:
        """Replace the stored result that has the same id, in the run file and in the history."""
        with _explain_write_errors(self.output_dir, self._advice):
            self.run.results = [result if stored.id == result.id else stored for stored in self.run.results]
            self._save()
            remove_from_history(self.output_dir, self.run.run_id, self.run, result.id)
            self._add_to_history(result)

    def _add_to_history(self, result: Result) -> None:
        with FileLock(history_lock_path(self.output_dir)):
            append_line(self.output_dir / HISTORY_FILE, history_line(result, self.run))

    def _save(self) -> None:
        started = time.monotonic()
        position = {name: index for index, name in enumerate(self._order)}
        self.run.results.sort(key=lambda result: position.get(result.id, len(position)))
        self.run.pending = list(self._pending.values())
        write_atomically(self.path, self.run.to_json() + "\n")
        # Rewriting a huge run after every result would take quadratic time, so saves are spaced out. The journal
        # holds the results in between.
        save_s = time.monotonic() - started
        self._next_save = time.monotonic() + 10 * save_s if len(position) > 200 else 0.0


def _claim_id(output_dir: Path) -> str:
    """Return a new run id, and reserve it by creating its log folder.

    Creating a folder is atomic, so two runs that start in the same second get different ids.
    """
    _check_writable(output_dir)
    stamp = datetime.now(UTC).strftime("%Y%m%d_%H%M%S")
    for run_id in itertools.chain([stamp], (f"{stamp}_{n}" for n in itertools.count(2))):
        with _explain_write_errors(output_dir, "Choose another --output-dir."), contextlib.suppress(FileExistsError):
            log_dir(output_dir, run_id).mkdir()
            if not run_path(output_dir, run_id).exists():
                break
    return run_id
