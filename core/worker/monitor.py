"""Monitors the machine around the timed loop: energy, the GPU's state, and the load from other processes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from statistics import fmean

from veribench.core.common.notices import WarningKind
from veribench.core.worker.memory import GB
from veribench.core.worker.sensors import Sensor

import psutil

# Energy counters and CPU accounting tick too coarsely for anything shorter.
MIN_MEASURED_S = 0.5
POLL_S = 0.25
RAPL_POLL_S = 30


def other_cpu_seconds() -> float:
    """Return the CPU time used so far by everything except this process and its children."""
    times = psutil.cpu_times()
    busy = sum(getattr(times, name, 0) for name in ("user", "nice", "system", "steal"))
    own_seconds = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            own_seconds += sum(process.cpu_times()[:4])
    return busy - own_seconds


def is_cpu_busy(other_cores: float) -> bool:
    """Return whether other processes that use this many cores disturb a measurement."""
    return other_cores > max(0.25, 0.05 * (os.cpu_count() or 1))


class Monitor:
    """Reads a sensor around the timed loop, and turns the readings into metrics and warnings.

    `power` says whether to measure energy. `state` holds the readings from the latest timed block.
    """

    def __init__(self, sensor: Sensor, power: bool, now: Callable[[], float] = time.perf_counter) -> None:
        self._sensor = sensor
        self._power = power
        self._now = now
        self._memory_before = self._memory_peak = sensor.memory_used()
        self._seconds = self._joules = 0.0
        self._has_sensor = sensor.joules() is not None or sensor.watts() is not None
        self._throttle_reasons: dict[str, None] = {}
        self._other_gpu_processes = 0
        self.state: dict[str, float] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Take readings before and after the block.

        Power is polled during it only if the sensor has no energy counter.
        """
        other_cpu_before = other_cpu_seconds()
        with self._measuring_energy() if self._power and self._has_sensor else contextlib.nullcontext():
            started = self._now()
            yield
            self._seconds = self._now() - started
        sensor = self._sensor
        self.state = sensor.state()
        self._throttle_reasons |= dict.fromkeys(sensor.throttling())
        if self.state:
            self.state["throttled"] = bool(self._throttle_reasons)
        if self._memory_peak is not None:
            self._memory_peak = max(self._memory_peak, sensor.memory_used() or 0)
        if self._seconds >= MIN_MEASURED_S:
            self._other_gpu_processes = sensor.busy_processes(self._seconds) - 1
            self.state["other_cpu_cores"] = max(0, other_cpu_seconds() - other_cpu_before) / self._seconds

    @contextlib.contextmanager
    def _measuring_energy(self) -> Iterator[None]:
        """Measure the block's energy from the sensor's counter, or else from the mean of its power readings."""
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
        elif readings := [reading for reading in [*watts, sensor.watts()] if reading is not None]:
            self._joules = fmean(readings) * self._seconds

    def energy(self, units: dict[str, float]) -> dict[str, float] | None:
        """Return the mean power and the joules per unit, or None if nothing reliable was measured.

        `units` says how many samples or tokens the timed loop produced.
        """
        if self._joules <= 0 or self._seconds < MIN_MEASURED_S:
            return None
        per_unit = {f"joules_per_{unit}": self._joules / count for unit, count in units.items() if count}
        return {"mean_power_w": self._joules / self._seconds} | per_unit

    def used_gb(self) -> float | None:
        """Return the GPU memory that all processes are using, or None if the sensor does not report it."""
        used = self._sensor.memory_used()
        return None if used is None else used / GB

    def memory(self) -> dict[str, float]:
        """Return the peak growth of the GPU's memory since the monitor was created, as a metric, if it grew."""
        if self._memory_before is None or self._memory_peak is None or self._memory_peak <= self._memory_before:
            return {}
        return {"peak_device_memory_gb": (self._memory_peak - self._memory_before) / GB}

    def warnings(self, uses_external_server: bool) -> list[str]:
        """Return warnings about missing power readings, throttling, and other processes' load.

        A server that Veribench did not start looks like another process, so with one there is no warning of a busy CPU.
        """
        warnings: list[str] = []
        if self._power and not self._has_sensor:
            detail = "neither NVML, amdsmi nor RAPL (which needs root) is readable, so no power is reported"
            warnings.append(WarningKind.NO_POWER_SENSOR.message(detail))
        elif self._power and not self.energy({}):
            detail = f"the sensor needs over {MIN_MEASURED_S} s of unbroken timing; raise --min-time"
            warnings.append(WarningKind.NO_POWER_FIGURE.message(detail))
        if self._throttle_reasons:
            warnings.append(
                WarningKind.THROTTLING.message(
                    f"the GPU's clock was held down by {' and '.join(self._throttle_reasons)}"
                )
            )
        if self._other_gpu_processes > 0:
            warnings.append(WarningKind.BUSY_GPU.message("another process computed on it during the timing"))
        cores = self.state.get("other_cpu_cores", 0)
        if is_cpu_busy(cores) and not uses_external_server:
            warnings.append(WarningKind.BUSY_CPU.message(f"other processes used {cores:.1f} cores during the timing"))
        return warnings
