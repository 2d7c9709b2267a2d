"""Submits, watches and cancels Slurm jobs."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from veribench.core.common.errors import UsageError
from veribench.core.scheduler.logs import tail
from veribench.utils.options.request import Slurm

POLL_S = 1


def check_available() -> None:
    """Raise UsageError if submitit or one of Slurm's commands is missing."""
    if not importlib.util.find_spec("submitit"):
        raise UsageError("--executor slurm needs submitit. Run `pip install submitit`.")
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
        raise UsageError("--executor slurm needs sbatch, srun, squeue and scancel on PATH. Use a login host.")


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # Slurm sends several signals, and the workers still have to be ended.
    sys.exit(128 + number)


def _run_in_job(function: Callable[..., Any], *arguments: Any) -> Any:
    # submitit ignores SIGTERM, which would keep a cancelled job on its node until Slurm kills it.
    signal.signal(signal.SIGTERM, _exit_on_signal)
    return function(*arguments)


def submit(settings: Slurm, folder: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Submit a job that calls the function, and return the submitit job.

    `settings` must have at most one partition and one constraint. The logs go to `folder`.
    """
    import submitit

    options = {
        "partition": next(iter(settings.partition), None),
        "constraint": next(iter(settings.constraint), None),
        "gres": f"gpu:{settings.gpus}" if settings.gpus else None,
        "cpus_per_task": settings.cpus,
        # 0 asks for all of an exclusive node's memory, since the site's default may be far less.
        "mem": settings.mem or ("0" if settings.exclusive else None),
    } | settings.model_dump(include={"time", "exclusive", "account", "qos"})
    executor = submitit.SlurmExecutor(folder=folder, max_num_timeout=0)
    # Retrying is the submitter's job, since only it knows what is left.
    fixed = {"job_name": "veribench", "stderr_to_stdout": True, "signal_delay_s": 10}
    # By default srun starts as many copies as fit the CPUs, and takes the CPU count from the environment.
    one_task = ["--ntasks=1"]
    if settings.cpus:
        one_task.append(f"--cpus-per-task={settings.cpus}")
    fixed |= {"ntasks_per_node": 1, "srun_args": one_task}
    given = {name: value for name, value in options.items() if value}
    executor.update_parameters(**fixed, **given, additional_parameters={"no-requeue": True})
    try:
        return executor.submit(_run_in_job, function, *arguments)
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the job: {' '.join(str(error).split())}") from error


def still_queued(job_ids: Iterable[str]) -> set[str]:
    """Return those of the jobs that are waiting or running.

    It asks squeue, because a cluster without accounting cannot report a job's state.
    """
    wanted = set(job_ids)
    # Hidden partitions, and the user's own defaults for squeue, would leave jobs out.
    command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
    listing = subprocess.run(command, capture_output=True, text=True, env=_environment_without("SQUEUE_"))
    # If the controller does not answer, assume that the jobs are still there.
    return wanted if listing.returncode else wanted & set(listing.stdout.split())


def cancel(job_ids: Iterable[str]) -> None:
    """Cancel the jobs. One that has already ended is ignored."""
    if ids := list(job_ids):
        subprocess.run(["scancel", *ids], capture_output=True, env=_environment_without("SCANCEL_"))


def _environment_without(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def log_tail(job: Any) -> str:
    """Return the last lines of the job's log."""
    return tail(Path(job.paths.stdout))
