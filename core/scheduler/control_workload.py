"""A short, fixed workload whose time shows how fast the machine itself was during a round.

It runs in the parent while no worker does, and uses only the standard library. So no change to a model or to its
libraries can change its time. Changing the work here needs a new field in place of `Round.control_ms`.
"""

import ctypes
import math
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median

from veribench.core.process.environment import usable_cores

PASSES = 15  # about 45 ms
MAX_AGE_S = 0.5  # an older timing is not reused for the next round
COPIED_BYTES = 16 << 20  # by all the threads together


@cache
def _inputs() -> tuple[bytes, "ctypes.Array[ctypes.c_char]"]:
    text = bytes(random.Random(0).choices(b"aaaabbbccd efgh", k=24_000))
    return text, ctypes.create_string_buffer(b"x" * 2 * COPIED_BYTES)


def _control_ms(threads: int) -> float:
    """Return the time in which that many threads each compress a text and copy memory. Both release the GIL."""
    text, memory = _inputs()
    share = COPIED_BYTES // threads

    def passes(thread: int) -> float:
        start, times = ctypes.addressof(memory) + thread * share, []
        for _ in range(PASSES):
            began = time.perf_counter()
            zlib.compress(text, 6)
            ctypes.memmove(start + COPIED_BYTES, start, share)
            times.append(1000 * (time.perf_counter() - began))
        return median(times)

    with ThreadPoolExecutor(threads) as pool:
        return median(pool.map(passes, range(threads)))


class ControlWorkload:
    """Times the control workload between rounds. The timing after one round also serves as that before the next."""

    def __init__(self) -> None:
        self._threads, self._measured_at, self._milliseconds = 0, 0.0, 0.0

    def before_round(self, threads: int) -> None:
        """Time the control workload, unless there is a recent timing with the same number of threads."""
        threads = min(threads, usable_cores())  # more would only wait for each other
        if threads != self._threads or time.monotonic() - self._measured_at > MAX_AGE_S:
            self._measure(threads)

    def after_round(self) -> float:
        """Time the control workload again, and return the geometric mean of its times before and after the round."""
        before = self._milliseconds
        self._measure(self._threads)
        return round(math.sqrt(before * self._milliseconds), 4)

    def _measure(self, threads: int) -> None:
        self._threads, self._milliseconds = threads, _control_ms(threads)
        self._measured_at = time.monotonic()
