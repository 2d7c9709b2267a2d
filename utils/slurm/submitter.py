"""Sends a run's cells to the nodes, in one job for each model. Only this process writes the run and the history."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.common.errors import MachineError
from veribench.core.common.files import append_line, check_disk_space
from veribench.core.common.notices import Fault, WarningKind
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.scheduler.orchestrator import group_by_model
from veribench.core.schema import Cell, Result
from veribench.utils.commands.execute import run_stopped_error
from veribench.utils.commands.recorder import RunStore
from veribench.utils.options.request import Slurm
from veribench.utils.reports.progress import describe_outcome
from veribench.utils.reports.terminal import print_line, print_note
from veribench.utils.results import read_json_lines
from veribench.utils.slurm import jobs, node

from rich.console import Console

# A shared file system may show a job's last lines only after the job has left the queue.
POLLS_BEFORE_LOST = 5


@dataclass
class _Assignment:
    """One model's unfinished cells, and the job that is measuring them."""

    cells: list[Cell]
    attempts: int = 0
    job: Any = None
    spool: Path | None = None
    polls_gone: int = 0  # polls in which the job was not in the queue


class _Submitter:
    """Submits the jobs of one run, records their results, and retries those that are lost."""

    def __init__(self, store: RunStore, console: Console) -> None:
        self._store = store
        self._console = console
        self._settings = Slurm.model_validate(store.run.config.get("slurm", {}))
        self._folder = log_dir(store.output_dir, store.run.run_id) / "slurm"
        self._nodes: dict[tuple[str, ...], str] = {}
        self._waiting: list[_Assignment] = []
        self.running: list[_Assignment] = []

    def begin(self) -> None:
        """Queue up the pending cells, and record those that planning skipped.

        A submitter that was killed may have left jobs and spool files, so those are cancelled and collected first.
        """
        self._folder.mkdir(exist_ok=True)
        jobs.cancel(jobs.still_queued(line["job"] for line in read_json_lines(self._folder / "jobs.log")))
        self.collect(*self._folder.glob("*.spool"))
        pending = [cell for cell in self._store.run.pending if self._store.is_pending(cell.id)]
        for cell in pending:
            if cell.skip:
                self._store.add_result(assemble_result(cell, [], ("SKIP", cell.skip)))
        self._waiting = list(map(_Assignment, group_by_model(pending)))

    def advance(self, queued: set[str]) -> None:
        """Collect new results, deal with the jobs that are no longer `queued`, and submit more up to the limit."""
        for assignment in list(self.running):
            self.collect(assignment.spool)
            assignment.cells = [cell for cell in assignment.cells if self._store.is_pending(cell.id)]
            if assignment.job.job_id not in queued:
                assignment.polls_gone += 1
            if assignment.polls_gone >= (POLLS_BEFORE_LOST if assignment.cells else 1):
                self.running.remove(assignment)
                if assignment.cells:
                    self._retry_or_fail(assignment)
        while self._waiting and len(self.running) < self._settings.parallelism:
            self._submit(self._waiting.pop(0))

    def collect(self, *spools: Path | None) -> None:
        """Record the results in these spool files that the run does not have yet."""
        for line in (line for spool in spools if spool for line in read_json_lines(spool)):
            if "result" in line and self._store.is_pending(line["result"]["id"]):
                result = Result.model_validate(line["result"])
                if self._nodes.setdefault(result.spec.ranking_group, line["node"]) != line["node"]:
                    result.warn(
                        WarningKind.ANOTHER_NODE.message("this model's earlier cells ran elsewhere, before a retry")
                    )
                self._record(result)

    def _record(self, result: Result) -> None:
        self._store.add_result(result)
        print_note(self._console, result.status, describe_outcome(result))

    def _submit(self, assignment: _Assignment) -> None:
        run, assignment.spool = self._store.run, self._folder / f"{uuid.uuid4().hex}.spool"
        out_of_memory = [result for result in run.results if result.fault == Fault.OUT_OF_MEMORY]
        arguments = (
            assignment.cells,
            out_of_memory,
            run.system,
            self._store.output_dir.absolute(),
            run.run_id,
            assignment.spool,
        )
        assignment.job = jobs.submit(self._settings, self._folder, node.measure, *arguments)
        assignment.attempts, assignment.polls_gone = assignment.attempts + 1, 0
        self.running.append(assignment)
        append_line(self._folder / "jobs.log", f'{{"job": "{assignment.job.job_id}"}}')
        print_line(
            self._console,
            f"     job {assignment.job.job_id}: {assignment.cells[0].spec.model}, {len(self._waiting)} more to submit",
        )

    def _retry_or_fail(self, assignment: _Assignment) -> None:
        """Deal with a job that ended with cells left: submit them again, or fail them if no retries remain.

        Raise MachineError if the cause was the machine's, such as a full disk.
        """
        try:
            check_disk_space([self._folder])  # A job cannot report a full disk through its spool file.
        except MachineError as error:
            raise run_stopped_error(error, self._store.run) from error
        for line in read_json_lines(assignment.spool) if assignment.spool else []:
            if "machine_error" in line:
                raise run_stopped_error(line["machine_error"], self._store.run)
        problem = f"Slurm job {assignment.job.job_id} was pre-empted, lost or out of time"
        if assignment.attempts <= self._settings.retries:
            print_note(self._console, "warning", f"{problem}; submitting what it left again")
            self._waiting.insert(0, assignment)
            return
        for cell in assignment.cells:
            reason = Fault.LOST_JOB.message(
                f"{problem}, in attempt {assignment.attempts}. Raise --slurm time= or retries="
            )
            result = assemble_result(cell, [], ("FAIL", reason))
            result.log = Path(assignment.job.paths.stdout).relative_to(self._store.output_dir.absolute()).as_posix()
            result.log_tail = jobs.log_tail(assignment.job)
            self._record(result)


def execute_on_slurm(stores: Sequence[RunStore], console: Console) -> None:
    """Measure the stores' pending cells in Slurm jobs, and wait for them.

    An interrupt cancels the jobs and is raised to the caller, once every finished result has been saved.
    """
    with contextlib.ExitStack() as stack:
        submitters = [_Submitter(stack.enter_context(store), console) for store in stores]
        jobs.check_available()

        def job_ids() -> list[str]:
            return [assignment.job.job_id for submitter in submitters for assignment in submitter.running]

        try:
            for submitter in submitters:
                submitter.begin()
            while True:
                queued = jobs.still_queued(job_ids())
                for submitter in submitters:
                    submitter.advance(queued)
                if not job_ids():
                    break
                time.sleep(jobs.POLL_S)
        finally:
            jobs.cancel(job_ids())
            for submitter in submitters:
                submitter.collect(*(assignment.spool for assignment in submitter.running))
