"""Sends a run's cells to the nodes, a job for each model. Only this process writes the run and the history."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.core.analysis.metrics.assemble import assemble
from veribench.core.common.errors import MachineTrouble
from veribench.core.common.files import append_line, check_room
from veribench.core.common.notices import Caution, Fault
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.scheduler.orchestrator import by_model
from veribench.core.schema import Cell, Result
from veribench.utils.commands.execute import cannot_go_on
from veribench.utils.commands.recorder import RunStore
from veribench.utils.options.request import Slurm
from veribench.utils.reports.terminal import print_note, say
from veribench.utils.results import json_lines
from veribench.utils.slurm import jobs, node

from rich.console import Console

GONE_POLLS = 5  # a shared file system may show a job's last lines only after the job has left the queue


@dataclass
class _Assignment:
    cells: list[Cell]
    attempts: int = 0
    job: Any = None
    spool: Path | None = None
    polls_gone: int = 0


class _Submitter:
    def __init__(self, store: RunStore, console: Console) -> None:
        self._store = store
        self._console = console
        self._settings = Slurm.model_validate(store.run.config.get("slurm", {}))
        self._folder = log_dir(store.output_dir, store.run.run_id) / "slurm"
        self._nodes: dict[tuple[str, ...], str] = {}
        self._waiting: list[_Assignment] = []
        self.running: list[_Assignment] = []

    def begin(self) -> None:
        """A submitter that was killed has left jobs in the queue, and results in their spools."""
        self._folder.mkdir(exist_ok=True)
        jobs.cancel(jobs.still_queued(line["job"] for line in json_lines(self._folder / "jobs.log")))
        self.collect(*self._folder.glob("*.spool"))
        pending = [cell for cell in self._store.run.pending if self._store.is_pending(cell.id)]
        for cell in pending:
            if cell.skip:
                self._store.add_result(assemble(cell, [], ("SKIP", cell.skip)))
        self._waiting = list(map(_Assignment, by_model(pending)))

    def advance(self, queued: set[str]) -> None:
        for task in list(self.running):
            self.collect(task.spool)
            task.cells = [cell for cell in task.cells if self._store.is_pending(cell.id)]
            task.polls_gone += task.job.job_id not in queued
            if task.polls_gone >= (GONE_POLLS if task.cells else 1):
                self.running.remove(task)
                if task.cells:
                    self._lost(task)
        while self._waiting and len(self.running) < self._settings.parallelism:
            self._submit(self._waiting.pop(0))

    def collect(self, *spools: Path | None) -> None:
        for line in (line for spool in spools if spool for line in json_lines(spool)):
            if "result" in line and self._store.is_pending(line["result"]["id"]):
                result = Result.model_validate(line["result"])
                if self._nodes.setdefault(result.spec.contest, line["node"]) != line["node"]:
                    result.warn(Caution.ANOTHER_NODE.saying("this model's earlier cells ran elsewhere, before a retry"))
                self._add(result)

    def _add(self, result: Result) -> None:
        self._store.add_result(result)
        print_note(self._console, result.status, f"{result.id}: {result.reason[:160]}" if result.reason else result.id)

    def _submit(self, task: _Assignment) -> None:
        run, task.spool = self._store.run, self._folder / f"{uuid.uuid4().hex}.spool"
        ran_out = [result for result in run.results if result.fault == Fault.OUT_OF_MEMORY]
        arguments = task.cells, ran_out, run.system, self._store.output_dir.absolute(), run.run_id, task.spool
        task.job = jobs.submit(self._settings, self._folder, node.measure, *arguments)
        task.attempts, task.polls_gone = task.attempts + 1, 0
        self.running.append(task)
        append_line(self._folder / "jobs.log", f'{{"job": "{task.job.job_id}"}}')
        say(
            self._console,
            f"     job {task.job.job_id}: {task.cells[0].spec.model}, {len(self._waiting)} more to submit",
        )

    def _lost(self, task: _Assignment) -> None:
        try:
            check_room([self._folder])  # where the job could not even say so
        except MachineTrouble as trouble:
            raise cannot_go_on(trouble, self._store.run) from trouble
        for line in json_lines(task.spool) if task.spool else []:
            if "trouble" in line:
                raise cannot_go_on(line["trouble"], self._store.run)
        what = f"Slurm job {task.job.job_id} was pre-empted, lost or out of time"
        if task.attempts <= self._settings.retries:
            print_note(self._console, "warning", f"{what}; submitting what it left again")
            self._waiting.insert(0, task)
            return
        for cell in task.cells:
            reason = Fault.LOST_JOB.saying(f"{what}, in attempt {task.attempts}. Raise --slurm time= or retries=")
            result = assemble(cell, [], ("FAIL", reason))
            result.log = Path(task.job.paths.stdout).relative_to(self._store.output_dir.absolute()).as_posix()
            result.log_tail = jobs.log_tail(task.job)
            self._add(result)


def execute_on_slurm(stores: Sequence[RunStore], console: Console) -> None:
    """An interrupt cancels the jobs and passes through, with every finished result saved."""
    with contextlib.ExitStack() as stack:
        submitters = [_Submitter(stack.enter_context(store), console) for store in stores]
        jobs.check_available()

        def job_ids() -> list[str]:
            return [task.job.job_id for submitter in submitters for task in submitter.running]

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
                submitter.collect(*(task.spool for task in submitter.running))
