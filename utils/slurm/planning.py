"""Plans come from the nodes: the login host has other hardware, and often no GPU."""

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
from veribench.utils.planning.budget import MemoryBudget
from veribench.utils.planning.entries import entries_of
from veribench.utils.planning.plan import Plan, make_plan
from veribench.utils.reports.terminal import make_console, say
from veribench.utils.slurm import jobs

PLANNING_MINUTES = 10
FILE_SYSTEM_LAG_S = 10


def _on_the_node(
    request: Request, backends: Mapping[str, Backend], only_look: bool, dry_run: bool
) -> Plan | System | UsageError:
    try:
        system = fingerprint(find_python(request.python), remember=False)
        return system if only_look else make_plan(request, backends, system, dry_run)
    except UsageError as error:
        return error


def plan_on_nodes(
    request: Request, backends: Mapping[str, Backend], output_dir: Path, to_prepare: bool, dry_run: bool
) -> list[Plan]:
    """`to_prepare`: the node only tells its hardware, since it may be unable to see what can be downloaded."""
    jobs.check_available()
    entries_of(request, True, backends)  # a misspelt name need not wait in the queue
    settings = request.slurm or Slurm()
    kinds = [
        settings.model_copy(update={"partition": partition, "constraint": constraint})
        for partition, constraint in itertools.product(
            *([[n] for n in dict.fromkeys(names)] or [[]] for names in (settings.partition, settings.constraint))
        )
    ]
    requests = [request.model_copy(update={"slurm": kind}) for kind in kinds]
    shared = next(path for path in (output_dir.absolute(), *output_dir.absolute().parents) if path.is_dir())
    submitted = []
    try:
        with tempfile.TemporaryDirectory(prefix=".veribench-", dir=shared, ignore_cleanup_errors=True) as folder:
            for kind, each in zip(kinds, requests, strict=True):
                brief = kind.model_copy(update={"time": min(kind.time, PLANNING_MINUTES)})
                submitted.append(jobs.submit(brief, Path(folder), _on_the_node, each, backends, to_prepare, dry_run))
            say(
                make_console(stderr=True),
                f"Waiting for a node to plan on (job {', '.join(j.job_id for j in submitted)}).",
            )
            answers = list(map(_answer, submitted))
    except OSError as error:
        raise UsageError(f"cannot write to {shared}: {error.strerror}. Choose another --output-dir.") from error
    finally:
        jobs.cancel(jobs.still_queued(job.job_id for job in submitted))
    if not to_prepare:
        return answers
    unlimited = MemoryBudget.unlimited()
    return [
        make_plan(each, backends, system, dry_run, unlimited) for each, system in zip(requests, answers, strict=True)
    ]


def _answer(job: Any) -> Any:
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
    except RuntimeError as error:  # submitit's wrapper of whatever the job raised
        raise UsageError(f"the planning job {job.job_id} failed: {jobs.log_tail(job)[-300:]}") from error
    if isinstance(answer, UsageError):
        raise answer
    return answer
