"""Plans a Slurm run on the nodes themselves, since the login host has other hardware, and often no GPU."""

import itertools
import math
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.schema import System
from veribench.utils.machine.system import find_python, fingerprint
from veribench.utils.options.request import Request, Slurm
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.memory import MemoryBudget
from veribench.utils.planning.plan import Plan, make_plan
from veribench.utils.planning.request import model_entries
from veribench.utils.reports.terminal import make_console, print_line
from veribench.utils.slurm import jobs

PLANNING_MINUTES = 10
FILE_SYSTEM_LAG_S = 10


def _plan_in_job(
    request: Request, backends: Mapping[str, Backend], only_fingerprint: bool, dry_run: bool
) -> Plan | System | UsageError:
    """Return the plan, or only the node's fingerprint. A UsageError is returned, for the submitter to raise."""
    try:
        system = fingerprint(find_python(request.python), remember=False)
        return system if only_fingerprint else make_plan(request, backends, system, dry_run)
    except UsageError as error:
        return error


def plan_on_nodes(
    request: Request, backends: Mapping[str, Backend], output_dir: Path, prepare_only: bool, dry_run: bool
) -> list[Plan]:
    """Return one plan for each kind of node, each made by a short job on such a node.

    With `prepare_only`, the node only reports its hardware and the plan is made here, since a node without internet
    cannot see what can be downloaded.
    """
    jobs.check_available()
    model_entries(request, True, backends)  # Catch a misspelt name before waiting in the queue.
    kinds = _node_kinds(request.slurm or Slurm())
    requests = [request.model_copy(update={"slurm": kind}) for kind in kinds]
    shared_folder = next(path for path in (output_dir.absolute(), *output_dir.absolute().parents) if path.is_dir())
    submitted = []
    try:
        with tempfile.TemporaryDirectory(prefix=".veribench-", dir=shared_folder, ignore_cleanup_errors=True) as folder:
            for kind, node_request in zip(kinds, requests, strict=True):
                short_job = kind.model_copy(update={"time": min(kind.time, PLANNING_MINUTES)})
                submitted.append(
                    jobs.submit(short_job, Path(folder), _plan_in_job, node_request, backends, prepare_only, dry_run)
                )
            job_ids = ", ".join(job.job_id for job in submitted)
            print_line(make_console(stderr=True), f"Waiting for a node to plan on (job {job_ids}).")
            answers = list(map(_wait_for_answer, submitted))
    except OSError as error:
        raise UsageError(f"cannot write to {shared_folder}: {error.strerror}. Choose another --output-dir.") from error
    finally:
        jobs.cancel(jobs.still_queued(job.job_id for job in submitted))
    if not prepare_only:
        return answers
    unlimited = MemoryBudget.unlimited()
    return [
        make_plan(node_request, backends, system, dry_run, unlimited)
        for node_request, system in zip(requests, answers, strict=True)
    ]


def _node_kinds(settings: Slurm) -> list[Slurm]:
    """Return the settings once for each combination of a partition and a constraint."""
    partitions = [[name] for name in dict.fromkeys(settings.partition)] or [[]]
    constraints = [[name] for name in dict.fromkeys(settings.constraint)] or [[]]
    return [
        settings.model_copy(update={"partition": partition, "constraint": constraint})
        for partition, constraint in itertools.product(partitions, constraints)
    ]


def _wait_for_answer(job: Any) -> Any:
    """Wait for a planning job, and return its answer. Raise UsageError if it failed or left none."""
    gone_at = math.inf
    while not job.paths.result_pickle.exists():
        if not jobs.still_queued([job.job_id]):
            gone_at = min(gone_at, time.monotonic())
        if time.monotonic() > gone_at + FILE_SYSTEM_LAG_S:
            cause = jobs.log_tail(job).rpartition("\n")[2] or "it left no log. Do the nodes share the output folder?"
            raise UsageError(f"the planning job {job.job_id} ended without a plan: {cause}")
        time.sleep(jobs.POLL_S)
    try:
        answer = job.result()
    except RuntimeError as error:  # submitit wraps whatever the job raised in this.
        raise UsageError(f"the planning job {job.job_id} failed: {jobs.log_tail(job)[-300:]}") from error
    if isinstance(answer, UsageError):
        raise answer
    return answer
