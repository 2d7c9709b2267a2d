"""Clocks that wait for the device."""

import time
from collections.abc import Callable


class Clock:
    """The host's monotonic clock, for work that is finished when the call returns."""

    name = "host"

    def start(self) -> int:
        return time.perf_counter_ns()

    def stop(self, started: int) -> float:
        """Milliseconds since `start()` returned `started`."""
        return (time.perf_counter_ns() - started) / 1e6


class SynchronisedClock(Clock):
    """The host's clock, read only once the device has nothing left to do."""

    name = "synchronised"

    def __init__(self, synchronise: Callable[[], object]) -> None:
        self._synchronise = synchronise

    def start(self) -> int:
        self._synchronise()
        return time.perf_counter_ns()

    def stop(self, started: int) -> float:
        self._synchronise()
        return (time.perf_counter_ns() - started) / 1e6
