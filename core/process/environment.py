"""The environment that workers run in: the variables that runtimes read on import, and the usable cores and memory."""

import contextlib
import math
import os
import re
from functools import cache
from pathlib import Path

from veribench.core.common.cache import cache_dir

import psutil

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def hub_kernels_enabled() -> bool:
    """Return whether the environment switches on transformers' kernels from the Hugging Face Hub."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def runtime_settings() -> dict[str, str]:
    """Return the environment variables that must be set before a runtime is imported.

    They switch off telemetry, the unasked download or installation of code, and starting CUDA on import.
    """
    return {
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "USE_HUB_KERNELS": "NO",
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(cache_dir() / "ultralytics"),
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "NNCF_CI": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


@cache
def usable_cores() -> int:
    """Return the number of physical cores, limited by the CPU affinity and by a container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # there is no cgroup, or its quota is "max"
    return min(limits)


def thread_count(requested: int | None) -> int:
    """Return the thread count for every runtime: the requested one, else OMP_NUM_THREADS, else the usable cores."""
    inherited = os.environ.get("OMP_NUM_THREADS", "")
    return requested or (int(inherited) if inherited.isdecimal() else 0) or usable_cores()


def available_memory() -> int:
    """Return the bytes that can be allocated without swapping, within a container's limit if there is one."""
    free = psutil.virtual_memory().available
    group = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free


def kernel_oom_kills() -> int:
    """Return how many processes Linux has killed for lack of memory since it booted, or 0 elsewhere."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
