"""Measures host memory as growth over a baseline, because the absolute RSS of a forked worker reads far too low."""

import contextlib
import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

GB = 1e9
LARGEST_ADAPTIVE_BLOCK = 31 << 20  # in bytes; glibc raises its mmap and trim thresholds for blocks under 32 MiB


def peak_rss(process: psutil.Process) -> int:
    """Return the peak resident memory of a process in bytes, or its current size if the system records no peak."""
    if sys.platform == "linux":
        match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        if match:
            return int(match[1]) * 1024
    info = process.memory_info()
    return int(getattr(info, "peak_wset", info.rss))


def warm_up_allocator() -> None:
    """Put glibc's malloc in the state that it reaches in any process that has once freed a large block.

    Until then it may return a model's buffers to the system after every call, and page them in again. Whether it does
    depends on the heap's layout. That can cost 10%, and forked workers share the layout, so the spread between rounds
    would not show it.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(LARGEST_ADAPTIVE_BLOCK)))  # never touched, so it takes no memory


class HostMemory:
    """Tracks how far this process's memory has grown at its peak since the object was created."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._baseline = self._highest = self._process.memory_info().rss
        self._reset()

    def _reset(self) -> None:
        """Start a new high-water mark where the system allows it, and note the present one."""
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._peak_at_reset = self._peak()

    @contextlib.contextmanager
    def excluded(self) -> Iterator[None]:
        """Leave the block's peak out of the measurement.

        The checks' references and fp64 copies are not the model's memory.
        """
        self.growth_gb()
        yield
        self._reset()

    def reset_peak(self) -> None:
        """Discard the peak so far. The memory that converting a model briefly took says nothing about running it."""
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # otherwise glibc keeps the freed memory
        self._highest = self._baseline
        self._reset()

    def _peak(self) -> int:
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak_rss(self._process)

    def growth_gb(self) -> float:
        """Return the peak growth so far, in GB."""
        peak = self._peak()
        if peak <= self._peak_at_reset:  # the high-water mark is from before the reset, so it says nothing
            peak = self._process.memory_info().rss
        self._highest = max(self._highest, peak)
        return (self._highest - self._baseline) / GB
