"""Submitting, watching and cancelling jobs."""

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
    if not importlib.util.find_spec("submitit"):
        raise UsageError("--executor slurm needs submitit. Run `pip install submitit`.")
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
        raise UsageError("--executor slurm needs sbatch, srun, squeue and scancel on PATH. Use a login host.")


def _leave(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # Slurm sends several, and the workers are yet to be ended
    sys.exit(128 + number)


def _start(function: Callable[..., Any], *arguments: Any) -> Any:
    # submitit ignores SIGTERM, which would keep a cancelled job on its node until Slurm kills it.
    signal.signal(signal.SIGTERM, _leave)
    return function(*arguments)


def submit(settings: Slurm, folder: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """`settings` has at most one partition and one constraint."""
    import submitit

    options = {
        "partition": next(iter(settings.partition), None),
        "constraint": next(iter(settings.constraint), None),
        "gres": f"gpu:{settings.gpus}" if settings.gpus else None,
        "cpus_per_task": settings.cpus,
        # All of a node that is ours alone, where the site's default might be far less.
        "mem": settings.mem or ("0" if settings.exclusive else None),
    } | settings.model_dump(include={"time", "exclusive", "account", "qos"})
    executor = submitit.SlurmExecutor(folder=folder, max_num_timeout=0)
    # Retrying is the submitter's job, since only it knows what is left.
    fixed = {"job_name": "veribench", "stderr_to_stdout": True, "signal_delay_s": 10}
    # Left to itself, srun starts as many copies as fit the CPUs, and it takes its own count from the environment.
    one_task = ["--ntasks=1", *([f"--cpus-per-task={settings.cpus}"] if settings.cpus else [])]
    fixed |= {"ntasks_per_node": 1, "srun_args": one_task}
    given = {name: value for name, value in options.items() if value}
    executor.update_parameters(**fixed, **given, additional_parameters={"no-requeue": True})
    try:
        return executor.submit(_start, function, *arguments)
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the job: {' '.join(str(error).split())}") from error


def still_queued(job_ids: Iterable[str]) -> set[str]:
    """From squeue, because a job's state is unknown on a cluster without accounting."""
    wanted = set(job_ids)
    # Hidden partitions, and the user's own defaults for squeue, would leave jobs out.
    command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
    listing = subprocess.run(command, capture_output=True, text=True, env=_without("SQUEUE_"))
    # A controller that does not answer has not lost the jobs.
    return wanted if listing.returncode else wanted & set(listing.stdout.split())


def cancel(job_ids: Iterable[str]) -> None:
    if ids := list(job_ids):
        subprocess.run(["scancel", *ids], capture_output=True, env=_without("SCANCEL_"))


def _without(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def log_tail(job: Any) -> str:
    return tail(Path(job.paths.stdout))
