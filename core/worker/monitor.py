"""Watches the machine around the timed loop: energy, the GPU's state, and other people's load."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from statistics import fmean

from veribench.core.common.notices import Caution
from veribench.core.worker.memory import GB
from veribench.core.worker.sensors import Sensor

import psutil

# Energy counters and CPU accounting tick too coarsely for anything shorter.
SHORTEST_S = 0.5
POLL_S = 0.25
RAPL_POLL_S = 30


def other_cpu_seconds() -> float:
    """CPU time used so far by everything but this process and its children."""
    times = psutil.cpu_times()
    busy = sum(getattr(times, name, 0) for name in ("user", "nice", "system", "steal"))
    ours = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            ours += sum(process.cpu_times()[:4])
    return busy - ours


class Monitor:
    def __init__(self, sensor: Sensor, power: bool, now: Callable[[], float] = time.perf_counter) -> None:
        self._sensor = sensor
        self._power = power
        self._now = now
        self._memory_before = self._memory_peak = sensor.memory_used()
        self._seconds = self._joules = 0.0
        self._has_sensor = sensor.joules() is not None or sensor.watts() is not None
        self._throttles: dict[str, None] = {}
        self._rivals = 0
        self.state: dict[str, float] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """All readings are taken outside the loop, unless the sensor has no energy counter."""
        others = other_cpu_seconds()
        with self._metering() if self._power and self._has_sensor else contextlib.nullcontext():
            started = self._now()
            yield
            self._seconds = self._now() - started
        sensor = self._sensor
        self.state = sensor.state()
        self._throttles |= dict.fromkeys(sensor.throttling())
        if self.state:
            self.state["throttled"] = bool(self._throttles)
        if self._memory_peak is not None:
            self._memory_peak = max(self._memory_peak, sensor.memory_used() or 0)
        if self._seconds >= SHORTEST_S:
            self._rivals = sensor.busy_processes(self._seconds) - 1
            self.state["other_cpu_cores"] = max(0, other_cpu_seconds() - others) / self._seconds

    @contextlib.contextmanager
    def _metering(self) -> Iterator[None]:
        sensor, stop = self._sensor, threading.Event()
        before = sensor.joules()
        watts: list[float | None] = []

        def poll() -> None:
            # A counter is read now and then only so that it cannot wrap twice unseen.
            while not stop.wait(POLL_S if before is None else RAPL_POLL_S):
                watts.append(sensor.watts() if before is None else sensor.joules())

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        if before is not None:
            self._joules = (sensor.joules() or before) - before
        elif known := [reading for reading in [*watts, sensor.watts()] if reading is not None]:
            self._joules = fmean(known) * self._seconds

    def energy(self, units: dict[str, float]) -> dict[str, float] | None:
        """`units` is how many samples or tokens the timed loop made."""
        if self._joules <= 0 or self._seconds < SHORTEST_S:
            return None
        per_unit = {f"joules_per_{unit}": self._joules / count for unit, count in units.items() if count}
        return {"mean_power_w": self._joules / self._seconds} | per_unit

    def used_gb(self) -> float | None:
        used = self._sensor.memory_used()
        return None if used is None else used / GB

    def memory(self) -> dict[str, float]:
        if self._memory_before is None or self._memory_peak is None or self._memory_peak <= self._memory_before:
            return {}
        return {"peak_device_memory_gb": (self._memory_peak - self._memory_before) / GB}

    def warnings(self, shares_the_cpu: bool) -> list[str]:
        """`shares_the_cpu`: the work is done by a server that is no child of ours, and so looks like a rival."""
        found: list[str] = []
        if self._power and not self._has_sensor:
            detail = "neither NVML, amdsmi nor RAPL (which needs root) is readable, so no power is reported"
            found.append(Caution.NO_POWER_SENSOR.saying(detail))
        elif self._power and not self.energy({}):
            detail = f"the sensor needs over {SHORTEST_S} s of unbroken timing; raise --min-time"
            found.append(Caution.NO_POWER_FIGURE.saying(detail))
        if self._throttles:
            found.append(Caution.THROTTLING.saying(f"the GPU's clock was held down by {' and '.join(self._throttles)}"))
        if self._rivals > 0:
            found.append(Caution.BUSY_GPU.saying("another process computed on it during the timing"))
        cores = self.state.get("other_cpu_cores", 0)
        if cores > max(0.25, 0.05 * (os.cpu_count() or 1)) and not shares_the_cpu:
            found.append(Caution.BUSY_CPU.saying(f"other processes used {cores:.1f} cores during the timing"))
        return found
