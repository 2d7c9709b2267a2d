"""Reads power, clocks, temperature and memory from NVML, amdsmi and RAPL."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

POWERCAP = Path("/sys/class/powercap")
NVML_POWER_CAP = 0x04  # any GPU reaches its power cap under load, by design, so that is not throttling
# Being idle and clocks set by the user are among NVML's reasons too, but they are not throttling.
NVML_THROTTLES = {
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "hardware temperature limit",
    0x80: "power brake",
}
BUSY_PERCENT = 5  # the utilization from which a process counts as computing
AMD_DEFAULT_LIMIT_C = 105
AMD_MARGIN_C = 5


def _try_read(read: Callable[[], Any], scale: float = 1) -> float | None:
    """Return a reading times `scale`, or None if the sensor does not support it."""
    try:
        return float(read()) * scale
    except Exception:  # each library has its own "not supported", and amdsmi may answer "N/A"
        return None


def _without_missing(readings: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in readings.items() if value is not None}


class Sensor:
    """The readings of one device. This base class has none, and a subclass overrides those that it supports."""

    def joules(self) -> float | None:
        """Return the value of an energy counter that only rises, or None if there is none."""
        return None

    def watts(self) -> float | None:
        """Return the present power draw, or None if it is unknown."""
        return None

    def state(self) -> dict[str, float]:
        """Return the present clocks and temperature by name, as far as they are known."""
        return {}

    def throttling(self) -> list[str]:
        """Return the reasons, in words, for which the device is slowing its clock."""
        return []

    def memory_used(self) -> float | None:
        """Return the bytes of device memory that all processes are using, or None if that is unknown."""
        return None

    def memory_free(self) -> float | None:
        """Return the bytes of device memory that are free, or None if that is unknown."""
        return None

    def busy_processes(self, seconds: float) -> int:
        """Return how many processes computed on the device in the last `seconds`.

        It is only a count, because inside a container the process ids cannot be matched with ours.
        """
        return 0


class Nvml(Sensor):
    """The sensors of an NVIDIA GPU."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._api = pynvml
        self._gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)  # CUDA numbers the GPUs differently

    def joules(self) -> float | None:
        return _try_read(lambda: self._api.nvmlDeviceGetTotalEnergyConsumption(self._gpu), 0.001)

    def watts(self) -> float | None:
        return _try_read(lambda: self._api.nvmlDeviceGetPowerUsage(self._gpu), 0.001)

    def state(self) -> dict[str, float]:
        api, gpu = self._api, self._gpu
        return _without_missing(
            {
                "gpu_clock_mhz": _try_read(lambda: api.nvmlDeviceGetClockInfo(gpu, api.NVML_CLOCK_SM)),
                "gpu_memory_clock_mhz": _try_read(lambda: api.nvmlDeviceGetClockInfo(gpu, api.NVML_CLOCK_MEM)),
                "gpu_temperature_c": _try_read(lambda: api.nvmlDeviceGetTemperature(gpu, api.NVML_TEMPERATURE_GPU)),
                "at_power_cap": _try_read(
                    lambda: bool(api.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) & NVML_POWER_CAP)
                ),
            }
        )

    def throttling(self) -> list[str]:
        reasons = int(_try_read(lambda: self._api.nvmlDeviceGetCurrentClocksThrottleReasons(self._gpu)) or 0)
        return [name for bit, name in NVML_THROTTLES.items() if reasons & bit]

    def memory_used(self) -> float | None:
        return _try_read(lambda: self._api.nvmlDeviceGetMemoryInfo(self._gpu).used)

    def memory_free(self) -> float | None:
        return _try_read(lambda: self._api.nvmlDeviceGetMemoryInfo(self._gpu).free)

    def busy_processes(self, seconds: float) -> int:
        def count() -> int:
            samples = self._api.nvmlDeviceGetProcessUtilization(self._gpu, int((time.time() - seconds) * 1e6))
            return len({sample.pid for sample in samples if sample.smUtil >= BUSY_PERCENT})

        return int(_try_read(count) or 0)


class AmdSmi(Sensor):
    """The sensors of an AMD GPU."""

    def __init__(self, pci_address: str) -> None:
        import amdsmi

        amdsmi.amdsmi_init()
        self._api = amdsmi
        self._gpu = amdsmi.amdsmi_get_processor_handle_from_bdf(pci_address)

    def joules(self) -> float | None:
        def microjoules() -> float | None:
            count = self._api.amdsmi_get_energy_count(self._gpu)
            return float(count.get("energy_accumulator", count.get("power"))) * count["counter_resolution"] or None

        return _try_read(microjoules, 1e-6)

    def watts(self) -> float | None:
        return self._metric("current_socket_power") or self._metric("average_socket_power")

    def state(self) -> dict[str, float]:
        names = {
            "gpu_clock_mhz": "current_gfxclk",
            "gpu_memory_clock_mhz": "current_uclk",
            "gpu_temperature_c": "temperature_hotspot",
        }
        return _without_missing({metric: self._metric(amd_name) for metric, amd_name in names.items()})

    def throttling(self) -> list[str]:
        """Report throttling only when the GPU is near its temperature limit.

        amdsmi folds the driver's reasons into one flag, which RDNA GPUs set even when idle, and which MI300 lacks.
        """
        api, hotspot = self._api, self._metric("temperature_hotspot") or 0
        limit = _try_read(
            lambda: api.amdsmi_get_temp_metric(
                self._gpu, api.AmdSmiTemperatureType.HOTSPOT, api.AmdSmiTemperatureMetric.CRITICAL
            )
        )
        is_hot = hotspot >= (limit or AMD_DEFAULT_LIMIT_C) - AMD_MARGIN_C
        return ["temperature"] if is_hot and self._metric("throttle_status") != 0 else []

    def memory_used(self) -> float | None:
        return _try_read(lambda: self._api.amdsmi_get_gpu_vram_usage(self._gpu)["vram_used"], 2**20)

    def memory_free(self) -> float | None:
        total = _try_read(lambda: self._api.amdsmi_get_gpu_vram_usage(self._gpu)["vram_total"], 2**20)
        return None if total is None else total - (self.memory_used() or 0)

    def busy_processes(self, seconds: float) -> int:
        def count() -> int:
            shares = (process.get("cu_occupancy") for process in self._api.amdsmi_get_gpu_process_list(self._gpu))
            return sum(isinstance(share, int) and share > 0 for share in shares)

        return int(_try_read(count) or 0)

    def _metric(self, name: str) -> float | None:
        return _try_read(lambda: self._api.amdsmi_get_gpu_metrics_info(self._gpu)[name])


class Rapl(Sensor):
    """The energy counters of the CPU packages.

    Their sub-zones and the platform's zone would count the same energy twice.
    """

    def __init__(self, root: Path) -> None:
        zones = [zone for zone in root.iterdir() if re.fullmatch(r"intel-rapl:\d+", zone.name)]
        packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
        self._last = {zone: int((zone / "energy_uj").read_text()) for zone in packages}
        self._total = 0

    def joules(self) -> float | None:
        for zone, last in self._last.items():
            self._last[zone] = now = int((zone / "energy_uj").read_text())
            self._total += now - last + (int((zone / "max_energy_range_uj").read_text()) if now < last else 0)
        return self._total / 1e6 if self._last else None


def sensor_for(gpu_locator: str | None, on_cpu: bool = False) -> Sensor:
    """Return the sensor of the GPU with that NVIDIA UUID or AMD PCI address, or else the CPU's if `on_cpu` is set.

    If there is no usable sensor, the one returned has no readings.
    """
    try:
        if gpu_locator:
            return Nvml(gpu_locator) if gpu_locator.startswith(("GPU-", "MIG-")) else AmdSmi(gpu_locator)
        return Rapl(POWERCAP) if on_cpu else Sensor()
    except Exception:  # no library, no driver, or no permission
        return Sensor()
