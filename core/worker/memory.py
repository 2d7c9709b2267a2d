"""Host memory, as growth over a baseline: a forked worker's absolute RSS reads far too low."""

import contextlib
import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

GB = 1e9
LARGEST_ADAPTIVE_BLOCK = 31 << 20  # bytes. glibc raises its mmap and trim thresholds for freed blocks under 32 MiB


def peak_rss(process: psutil.Process) -> int:
    """The process's high-water mark, or its present size where the system keeps none."""
    if sys.platform == "linux":
        match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        if match:
            return int(match[1]) * 1024
    info = process.memory_info()
    return int(getattr(info, "peak_wset", info.rss))


def settle_the_allocator() -> None:
    """Put glibc's malloc in the state that it reaches in any process that has once freed a large block.

    Until then it may hand a model's buffers back to the system after every call, and fault them in again. Whether it
    does is luck of the heap's layout. It can cost 10%, and forked workers share the luck, so no round would show it.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(LARGEST_ADAPTIVE_BLOCK)))  # never touched, so it takes no memory


class HostMemory:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._baseline = self._highest = self._process.memory_info().rss
        self._reset()

    def _reset(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._earlier_peak = self._peak()

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """For the checks, whose references and fp64 copies are no part of the model's needs."""
        self.growth_gb()
        yield
        self._reset()

    def forget(self) -> None:
        """After converting a model: what that took for a moment says nothing about running the result."""
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc keeps freed memory otherwise
        self._highest = self._baseline
        self._reset()

    def _peak(self) -> int:
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak_rss(self._process)

    def growth_gb(self) -> float:
        peak = self._peak()
        if peak <= self._earlier_peak:  # the mark dates from before the reset
            peak = self._process.memory_info().rss
        self._highest = max(self._highest, peak)
        return (self._highest - self._baseline) / GB
