"""Power and device state, read from fake NVML, amdsmi and RAPL sensors."""

import sys
import time
import types

from veribench.core.harness import InferenceHarness
from veribench.core.schema import Ran
from veribench.core.worker import monitor, sensors
from veribench.core.worker import round as round_module
from veribench.core.worker.monitor import Monitor
from veribench.core.worker.sensors import Sensor, sensor_for

import pytest

from helpers import measure_here


def watched(sensor, during=lambda: None, seconds=2, power=True):
    watcher = Monitor(sensor, power, now=iter([0, seconds]).__next__)
    with watcher.watching():
        during()
    return watcher


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    monkeypatch.setattr(monitor, "other_cpu_seconds", lambda: 0)


@pytest.fixture
def card(monkeypatch):
    """Replaces the real pynvml's functions, so a misspelt name still fails."""
    pynvml = pytest.importorskip("pynvml")
    state = types.SimpleNamespace(millijoules=5000, reasons=0x1, used=10**9, pids=[1])

    def energy(handle):
        if state.millijoules is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return state.millijoules

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-abc": "handle"}.__getitem__,
        "nvmlDeviceGetTotalEnergyConsumption": energy,
        "nvmlDeviceGetPowerUsage": lambda handle: 111_000,
        "nvmlDeviceGetClockInfo": lambda handle, kind: 1980 if kind == pynvml.NVML_CLOCK_SM else 2619,
        "nvmlDeviceGetTemperature": lambda handle, kind: 61,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: state.reasons,
        "nvmlDeviceGetMemoryInfo": lambda handle: types.SimpleNamespace(used=state.used),
        "nvmlDeviceGetProcessUtilization": lambda *_: [types.SimpleNamespace(pid=pid, smUtil=40) for pid in state.pids],
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return state


def test_nvml_prefers_the_energy_counter_and_idle_is_not_throttling(card):
    watcher = watched(sensor_for("GPU-abc"), lambda: vars(card).update(millijoules=605_000, used=3 * 10**9))
    assert watcher.energy({"sample": 100}) == {"mean_power_w": 300, "joules_per_sample": 6}
    assert watcher.memory() == {"peak_device_memory_gb": 2}
    assert (watcher.state["gpu_clock_mhz"], watcher.state["gpu_temperature_c"]) == (1980, 61)
    assert watcher.warnings(False) == []


def test_a_gpu_without_an_energy_counter_is_polled(card):
    card.millijoules = None
    assert watched(sensor_for("GPU-abc")).energy({"token": 2}) == {"mean_power_w": 111, "joules_per_token": 111}


def test_throttling_and_other_processes_give_warnings(card, monkeypatch):
    card.reasons, card.pids = 0x1 | 0x4 | 0x20, [1, 1, 2]
    monkeypatch.setattr(monitor, "other_cpu_seconds", iter([0, 2000]).__next__)
    assert watched(sensor_for("GPU-abc"), power=False).warnings(False) == [
        "throttling: the GPU's clock was held down by temperature",
        "busy GPU: another process computed on it during the timing",
        "busy CPU: other processes used 1000.0 cores during the timing",
    ]


def test_the_power_cap_is_recorded_and_does_not_count_as_throttling(card):
    card.reasons = 0x4
    watcher = watched(sensor_for("GPU-abc"), power=False)
    assert (watcher.warnings(False), watcher.state["at_power_cap"], watcher.state["throttled"]) == ([], 1, 0)


@pytest.mark.parametrize(("hotspot", "reasons"), [(45, []), (108, ["temperature"])])
def test_an_rdna_cards_throttle_bit_counts_only_when_it_is_hot(monkeypatch, hotspot, reasons):
    fake = types.SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf=lambda address: address,
        amdsmi_get_gpu_metrics_info=lambda handle: {"temperature_hotspot": hotspot, "throttle_status": True},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", fake)
    assert sensor_for("0000:03:00.0").throttling() == reasons


def test_cpu_energy_is_not_reported_for_a_model_on_a_gpu(monkeypatch):
    class OnAGpu(InferenceHarness):
        served = True
        load_model = prepare_inputs = lambda *_: None

        def run_step(self, model, inputs):
            time.sleep(0.3)

        def observe(self, model, inputs):
            return Ran(device=self.spec.model, device_shares={self.spec.model: 1})

        def validate_result(self, model, inputs, output, v):
            v.expect("ran", output is None, "")

    counting = type("Counting", (Sensor,), {"joules": lambda self: 50 * time.monotonic()})
    monkeypatch.setattr(round_module, "sensor_for", lambda *_, **__: counting())
    on_cpu, on_gpu = (
        measure_here(OnAGpu, model=where, device="auto", power=True, iterations=4) for where in ("cpu", "gpu")
    )
    assert on_cpu.metrics["mean_power_w"] > 0
    assert "mean_power_w" not in on_gpu.metrics
    assert any("the model ran on gpu" in each for each in on_gpu.warnings)


def test_too_short_a_loop_gives_no_power_figure(card):
    watcher = watched(sensor_for("GPU-abc"), lambda: vars(card).update(millijoules=9000), seconds=0.1)
    assert (watcher.energy({}), watcher.warnings(False)[0][:15]) == (None, "no power figure")


def test_amdsmi_may_answer_not_available(monkeypatch):
    metrics = {"current_socket_power": "N/A", "average_socket_power": 250, "current_gfxclk": 2100}
    metrics |= {"current_uclk": "N/A", "temperature_hotspot": 70, "throttle_status": "N/A"}
    fake = types.SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf=lambda address: address,
        amdsmi_get_energy_count=lambda handle: {"energy_accumulator": "N/A", "counter_resolution": 15.3},
        amdsmi_get_gpu_metrics_info=lambda handle: metrics,
    )
    monkeypatch.setitem(sys.modules, "amdsmi", fake)
    watcher = watched(sensor_for("0000:03:00.0"))
    assert watcher.energy({}) == {"mean_power_w": 250}
    assert watcher.state == {"gpu_clock_mhz": 2100, "gpu_temperature_c": 70, "throttled": 0, "other_cpu_cores": 0}


@pytest.mark.skipif(sys.platform == "win32", reason="the zones' names hold colons")
def test_rapl_sums_only_packages_and_survives_a_counter_wrap(tmp_path, monkeypatch):
    zones = {"0": "package-0", "0:0": "core", "1": "package-1", "2": "psys"}

    def set_counters(*joules):
        for (zone, name), value in zip(zones.items(), joules, strict=True):
            (folder := tmp_path / f"intel-rapl:{zone}").mkdir(exist_ok=True)
            for file, text in {"name": name, "energy_uj": value * 10**6, "max_energy_range_uj": 1000 * 10**6}.items():
                (folder / file).write_text(f"{text}\n")

    set_counters(100, 100, 990, 100)
    monkeypatch.setattr(sensors, "POWERCAP", tmp_path)
    watcher = watched(sensor_for(None, on_cpu=True), lambda: set_counters(160, 150, 30, 900))
    assert watcher.energy({"sample": 10}) == {"mean_power_w": 50, "joules_per_sample": 10}


def test_without_a_sensor_there_is_a_warning_and_no_power_metric(bench):
    assert watched(Sensor()).energy({"sample": 1}) is None
    (result,) = bench.toy("", "--power").passed()
    assert any(warning.startswith("no power") for warning in result["warnings"])
    assert not [name for name in result["metrics"] if "power" in name or "joules" in name]
