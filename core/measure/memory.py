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


def peak_rss(process: psutil.Process) -> int:
    """The process's high-water mark, or its present size where the system keeps none."""
    if sys.platform == "linux":
        match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        if match:
            return int(match[1]) * 1024
    info = process.memory_info()
    return int(getattr(info, "peak_wset", info.rss))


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
