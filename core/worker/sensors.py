"""Power, clocks, temperature and memory, from NVML, amdsmi and RAPL. What a sensor lacks is None."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

POWERCAP = Path("/sys/class/powercap")
NVML_POWER_CAP = 0x04  # which any card meets under load, as designed
# Being idle and clocks set by the user are among NVML's reasons too, but they are no throttling.
NVML_THROTTLES = {
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "hardware temperature limit",
    0x80: "power brake",
}
BUSY_PERCENT = 5
AMD_USUAL_LIMIT_C = 105
AMD_MARGIN_C = 5


def _reading(read: Callable[[], Any], scale: float = 1) -> float | None:
    try:
        return float(read()) * scale
    except Exception:  # each library has its own "not supported", and amdsmi may answer "N/A"
        return None


def _known(readings: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in readings.items() if value is not None}


class Sensor:
    def joules(self) -> float | None:
        """A counter that only rises."""
        return None

    def watts(self) -> float | None:
        return None

    def state(self) -> dict[str, float]:
        return {}

    def throttling(self) -> list[str]:
        return []

    def memory_used(self) -> float | None:
        return None

    def memory_free(self) -> float | None:
        return None

    def busy_processes(self, seconds: float) -> int:
        """How many computed lately. A count, because containers hide whose process ids they are."""
        return 0


class Nvml(Sensor):
    def __init__(self, uuid: str) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._api = pynvml
        self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)  # CUDA numbers the cards differently

    def joules(self) -> float | None:
        return _reading(lambda: self._api.nvmlDeviceGetTotalEnergyConsumption(self._card), 0.001)

    def watts(self) -> float | None:
        return _reading(lambda: self._api.nvmlDeviceGetPowerUsage(self._card), 0.001)

    def state(self) -> dict[str, float]:
        api, card = self._api, self._card
        return _known(
            {
                "gpu_clock_mhz": _reading(lambda: api.nvmlDeviceGetClockInfo(card, api.NVML_CLOCK_SM)),
                "gpu_memory_clock_mhz": _reading(lambda: api.nvmlDeviceGetClockInfo(card, api.NVML_CLOCK_MEM)),
                "gpu_temperature_c": _reading(lambda: api.nvmlDeviceGetTemperature(card, api.NVML_TEMPERATURE_GPU)),
                "at_power_cap": _reading(
                    lambda: bool(api.nvmlDeviceGetCurrentClocksThrottleReasons(card) & NVML_POWER_CAP)
                ),
            }
        )

    def throttling(self) -> list[str]:
        reasons = int(_reading(lambda: self._api.nvmlDeviceGetCurrentClocksThrottleReasons(self._card)) or 0)
        return [name for bit, name in NVML_THROTTLES.items() if reasons & bit]

    def memory_used(self) -> float | None:
        return _reading(lambda: self._api.nvmlDeviceGetMemoryInfo(self._card).used)

    def memory_free(self) -> float | None:
        return _reading(lambda: self._api.nvmlDeviceGetMemoryInfo(self._card).free)

    def busy_processes(self, seconds: float) -> int:
        def count() -> int:
            samples = self._api.nvmlDeviceGetProcessUtilization(self._card, int((time.time() - seconds) * 1e6))
            return len({sample.pid for sample in samples if sample.smUtil >= BUSY_PERCENT})

        return int(_reading(count) or 0)


class AmdSmi(Sensor):
    def __init__(self, pci_address: str) -> None:
        import amdsmi

        amdsmi.amdsmi_init()
        self._api = amdsmi
        self._card = amdsmi.amdsmi_get_processor_handle_from_bdf(pci_address)

    def joules(self) -> float | None:
        def microjoules() -> float | None:
            count = self._api.amdsmi_get_energy_count(self._card)
            return float(count.get("energy_accumulator", count.get("power"))) * count["counter_resolution"] or None

        return _reading(microjoules, 1e-6)

    def watts(self) -> float | None:
        return self._metric("current_socket_power") or self._metric("average_socket_power")

    def state(self) -> dict[str, float]:
        names = {
            "gpu_clock_mhz": "current_gfxclk",
            "gpu_memory_clock_mhz": "current_uclk",
            "gpu_temperature_c": "temperature_hotspot",
        }
        return _known({ours: self._metric(theirs) for ours, theirs in names.items()})

    def throttling(self) -> list[str]:
        """amdsmi folds the driver's reasons into one flag, which RDNA cards set even at idle, and MI300 lacks."""
        api, hotspot = self._api, self._metric("temperature_hotspot") or 0
        limit = _reading(
            lambda: api.amdsmi_get_temp_metric(
                self._card, api.AmdSmiTemperatureType.HOTSPOT, api.AmdSmiTemperatureMetric.CRITICAL
            )
        )
        is_hot = hotspot >= (limit or AMD_USUAL_LIMIT_C) - AMD_MARGIN_C
        return ["temperature"] if is_hot and self._metric("throttle_status") != 0 else []

    def memory_used(self) -> float | None:
        return _reading(lambda: self._api.amdsmi_get_gpu_vram_usage(self._card)["vram_used"], 2**20)

    def memory_free(self) -> float | None:
        total = _reading(lambda: self._api.amdsmi_get_gpu_vram_usage(self._card)["vram_total"], 2**20)
        return None if total is None else total - (self.memory_used() or 0)

    def busy_processes(self, seconds: float) -> int:
        def count() -> int:
            shares = (process.get("cu_occupancy") for process in self._api.amdsmi_get_gpu_process_list(self._card))
            return sum(isinstance(share, int) and share > 0 for share in shares)

        return int(_reading(count) or 0)

    def _metric(self, name: str) -> float | None:
        return _reading(lambda: self._api.amdsmi_get_gpu_metrics_info(self._card)[name])


class Rapl(Sensor):
    """The CPU packages. Their sub-zones, and the platform's zone, would count the same energy twice."""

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
    """A locator is an NVIDIA UUID or an AMD PCI address. With no usable sensor, one that knows nothing."""
    try:
        if gpu_locator:
            return Nvml(gpu_locator) if gpu_locator.startswith(("GPU-", "MIG-")) else AmdSmi(gpu_locator)
        return Rapl(POWERCAP) if on_cpu else Sensor()
    except Exception:  # no library, no driver, or no permission
        return Sensor()
