"""Settings that must be in the environment before a runtime is imported."""

import contextlib
import math
import os
import re
from functools import cache
from pathlib import Path

from veribench.core.common.cache import cache_dir

import psutil

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def asks_for_hub_kernels() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def runtime_settings() -> dict[str, str]:
    """No telemetry, no fetching or installing of code behind the user's back, and no CUDA start-up on import."""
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
    """Physical cores, less what affinity or a container's quota withholds."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # no cgroup, or a quota of "max"
    return min(limits)


def thread_count(requested: int | None) -> int:
    """The one thread count that every runtime gets."""
    inherited = os.environ.get("OMP_NUM_THREADS", "")
    return requested or (int(inherited) if inherited.isdecimal() else 0) or usable_cores()


def available_memory() -> int:
    """Bytes that could be taken without swapping, within a container's limit if there is one."""
    free = psutil.virtual_memory().available
    group = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free


def kernel_oom_kills() -> int:
    """How many processes the system has killed for want of memory."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
