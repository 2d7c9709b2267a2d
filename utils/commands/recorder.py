"""Writes a run as it happens, so that whatever ends it, nothing measured is lost."""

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
from veribench.core.analysis.ranking.rankings import open_duels
from veribench.core.common.errors import UsageError
from veribench.core.common.files import append_line, working_folder, write_atomically
from veribench.core.process.signals import uninterrupted
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.schema import Cell, Report, Result, Run
from veribench.utils.machine.system import commit_of, working_commit
from veribench.utils.models.file_kinds import LIVE_SUFFIX
from veribench.utils.planning.plan import Plan
from veribench.utils.planning.workers import refresh_workers
from veribench.utils.reports.files import write_reports
from veribench.utils.reports.private_paths import in_every_text, without_paths
from veribench.utils.results import HISTORY, history_lock, journal, journal_path, read_run, run_lock, run_path
from veribench.utils.store.history_lines import Head, entry_of, scan
from veribench.utils.store.history_removal import remove_from_the_history

from filelock import FileLock, Timeout

MIN_FREE_BYTES = 5_000_000


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@contextlib.contextmanager
def _writing(folder: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {error.filename or folder}: {error.strerror}. {advice}") from error


def check_writable(output_dir: Path) -> None:
    """Fail now rather than after the first measurement."""
    with _writing(output_dir, "Choose another --output-dir."):
        (output_dir / "logs").mkdir(parents=True, exist_ok=True)
        (output_dir / HISTORY).open("ab").close()
        free = shutil.disk_usage(output_dir).free
    if free < MIN_FREE_BYTES:
        raise UsageError(
            f"the disk that holds {output_dir} is full ({free / 1e6:.1f} MB free). "
            "Free some space, or choose another --output-dir."
        )


def history_line(result: Result, run: Run) -> str:
    """Return a line that can be shared, since it holds no home folder. The id stays, and so does the series."""
    text = entry_of(result, run, _now()).model_dump_json(exclude_none=True, exclude={"quality": {"outcomes"}})
    fields = in_every_text(json.loads(text), without_paths) | {"id": result.id}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def in_its_working_folder(run: Run) -> contextlib.AbstractContextManager[None]:
    """Work where the run was started, since a script, its arguments or a config may hold relative paths."""
    folder = run.working_folder
    return contextlib.chdir(folder) if folder and os.path.isdir(folder) else contextlib.nullcontext()


class RunStore:
    """A context manager, which writes the reports on the way out, also after an interrupt."""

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
        self._advice = f"What was measured is kept: fix that, then use --resume {run.run_id}."
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(run_lock(self.output_dir, run.run_id))
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(f"run {run.run_id} is still going on in another process.") from None

    @classmethod
    def create(cls, output_dir: Path, plan: Plan) -> Self:
        return cls._begin(output_dir, plan, _claim_id(output_dir))

    @classmethod
    def create_pair(cls, sides: Sequence[tuple[Path, Plan]]) -> list[Self]:
        """For live pairs. Each file names the other from the start, so that neither ever passes for an ordinary run."""
        ids = [_claim_id(output_dir) for output_dir, _ in sides]
        return [cls._begin(*side, own, other) for side, own, other in zip(sides, ids, ids[::-1], strict=True)]

    @classmethod
    def _begin(cls, output_dir: Path, plan: Plan, run_id: str, paired_with: str | None = None) -> Self:
        commit, has_local_changes = _commit_of_a_side(plan) if paired_with else working_commit()
        with _writing(output_dir, "Choose another --output-dir."):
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
            )
            store = cls(run_path(output_dir, run_id), run)
            append_line(store._journal, json.dumps({"order": store._order}))
            store._save()
        return store

    @classmethod
    def reopen(cls, path: Path, config: dict[str, Any]) -> Self:
        """Open a run to resume it. `config` is saved at once, so that it outlives a kill."""
        check_writable(path.parent)
        store = cls(path, read_run(path))
        run = store.run
        refresh_workers([*run.pending, *run.contenders])
        run.config, run.export_pending = config, bool(config.get("export")) or None
        for entry in journal(path.parent, run.run_id):
            store._order = entry.get("order", store._order)
            if entry.get("cell") in store._pending:
                store.earlier_rounds[entry["cell"]].append(Report.model_validate(entry["report"]))
        history = scan(path.parent / HISTORY, Head, warn=lambda _: None)
        recorded = {line.id for line, _ in history if line.run_id == run.run_id}
        for result in run.results:
            if result.id not in recorded:  # the run died between its two writes
                store._add_to_history(result)
        with _writing(path.parent, store._advice):
            store._save()
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @uninterrupted()
    def close(self) -> None:
        """Saves the run and writes its reports, once."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            with _writing(self.output_dir, self._advice):
                if not self._pending:
                    self.run.finished_at = self.run.finished_at or _now()
                    self._keep_only_the_undecided()
                self.run.findings = findings(self.run.results)
                self._save()
                write_reports(self.run, self.path)
        finally:
            self._lock.release()
        if not self._pending:
            self._journal.unlink(missing_ok=True)
            Path(self._lock.lock_file).unlink(missing_ok=True)

    @uninterrupted()
    def note_the_export_is_over(self) -> None:
        """Save that --resume has no export left to make. This follows `close`."""
        self.run.export_pending = None
        with _writing(self.output_dir, self._advice):
            self._save()

    def _keep_only_the_undecided(self) -> None:
        if self.run.contenders:
            names = {name for duel in open_duels(self.run) for name in (duel.first, duel.second)}
            self.run.contenders = [
                cell for cell in self.run.contenders if cell.id in names and not cell.spec.source.endswith(LIVE_SUFFIX)
            ]

    def is_pending(self, cell_id: str) -> bool:
        return cell_id in self._pending

    @uninterrupted()
    def add_round(self, cell: Cell, report: Report) -> None:
        with _writing(self.output_dir, self._advice):
            append_line(self._journal, f'{{"cell": {json.dumps(cell.id)}, "report": {report.to_json()}}}')

    @uninterrupted()
    def add_result(self, result: Result) -> None:
        with _writing(self.output_dir, self._advice):
            append_line(self._journal, f'{{"result": {result.to_json()}}}')
            self.run.results.append(result)
            cell = self._pending.pop(result.id)
            if result.status == "PASS" and not self.run.paired_with and self.run.config.get("executor") != "slurm":
                self.run.contenders.append(cell)
            self._add_to_history(result)
            if time.monotonic() >= self._next_save:
                self._save()

    @uninterrupted()
    def correct(self, result: Result) -> None:
        """In place of the result of that id, in the history too."""
        with _writing(self.output_dir, self._advice):
            self.run.results = [result if each.id == result.id else each for each in self.run.results]
            self._save()
            remove_from_the_history(self.output_dir, self.run.run_id, self.run, result.id)
            self._add_to_history(result)

    def _add_to_history(self, result: Result) -> None:
        with FileLock(history_lock(self.output_dir)):
            append_line(self.output_dir / HISTORY, history_line(result, self.run))

    def _save(self) -> None:
        started = time.monotonic()
        position = {name: index for index, name in enumerate(self._order)}
        self.run.results.sort(key=lambda result: position.get(result.id, len(position)))
        self.run.pending = list(self._pending.values())
        write_atomically(self.path, self.run.to_json() + "\n")
        # Rewriting a huge run after every result would take quadratic time; the journal covers the gap.
        took = time.monotonic() - started
        self._next_save = time.monotonic() + 10 * took if len(position) > 200 else 0.0


def _commit_of_a_side(plan: Plan) -> tuple[str | None, bool | None]:
    """Return the commit that a live side's own scripts or models share. The working folder's would name both sides."""
    named = {cell.spec.script or cell.spec.source for cell in plan.cells}
    files = {Path(name if os.path.exists(name) else name.rpartition(":")[0]) for name in named if os.path.isabs(name)}
    commits = {commit_of(file.resolve()) for file in files}
    return commits.pop() if len(commits) == 1 else (None, None)


def _claim_id(output_dir: Path) -> str:
    """Creating the log folder is atomic, so two runs in the same second get different ids."""
    check_writable(output_dir)
    stamp = datetime.now(UTC).strftime("%Y%m%d_%H%M%S")
    for run_id in itertools.chain([stamp], (f"{stamp}_{n}" for n in itertools.count(2))):
        with _writing(output_dir, "Choose another --output-dir."), contextlib.suppress(FileExistsError):
            log_dir(output_dir, run_id).mkdir()
            if not run_path(output_dir, run_id).exists():
                break
    return run_id
