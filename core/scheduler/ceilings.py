"""Keeps each device's measured ceilings in the cache, and has a worker measure those that are missing or in doubt."""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from veribench.core.common.cache import cache_dir
from veribench.core.common.files import digest, write_atomically
from veribench.core.common.notices import WarningKind
from veribench.core.common.precision import NUMBER_TYPES
from veribench.core.process.environment import thread_count
from veribench.core.scheduler.control_workload import ControlWorkload
from veribench.core.scheduler.worker_handle import CellEnded, Worker
from veribench.core.schema import Cell, Report, System
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.profile import Ceilings

METHOD_VERSION = 1  # raise it when the worker measures in another way
MEASURABLE_DEVICES = ("cpu", "cuda", "mps", "gpu")
MIN_SHARE_ON_DEVICE = 0.8  # of the operators; those that only work out shapes stay on the CPU
# A neighbour can slow a virtual machine unseen. That shows once the control workload runs this much faster.
FASTER_MACHINE = 1.25


def ceilings_file(machine: str | None, device: str, threads: int, gpu_locator: str | None = None) -> Path:
    """Return where the cache keeps the ceilings of a device. The threads matter only on a CPU."""
    key = digest(METHOD_VERSION, machine, threads if device == "cpu" else gpu_locator or device)
    return cache_dir() / "ceilings" / f"{key}.json"


def save_ceilings(file: Path, ceilings: Ceilings, control_ms: float) -> None:
    """Cache the ceilings with the control workload's time. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps({"ceilings": ceilings.to_dict(), "control_ms": control_ms}))


def load_ceilings(file: Path, control_ms: float | None = None) -> Ceilings | None:
    """Return the cached ceilings, unless the machine has since proved faster than it was when they were measured."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_bytes())
        if not control_ms or stored["control_ms"] <= FASTER_MACHINE * control_ms:
            return Ceilings.model_validate(stored["ceilings"])
    return None


def _measurable_device(report: Report) -> str | None:
    """Return the one device of this machine that did the cell's work, or None if there is none that we can measure."""
    ran = report.ran
    if not ran.device or kind_of_device(ran.device) not in MEASURABLE_DEVICES:
        return None
    if any(report.warning_text(kind) for kind in (WarningKind.PARTIAL_OFFLOAD, WarningKind.REMOTE_SERVER)):
        return None
    if ran.device != "cpu" and (ran.device_name or (ran.device == "gpu" and not ran.server)):
        return None  # It belongs to a runtime such as OpenVINO, and PyTorch cannot reach it.
    return ran.device if (ran.device_shares or {}).get(ran.device, 1) >= MIN_SHARE_ON_DEVICE else None


class CeilingStore:
    """Gives each cell the ceilings of its device. Within a run, none is measured twice."""

    def __init__(self, system: System, start_worker: Callable[[Cell], Worker]) -> None:
        self._system = system
        self._start_worker = start_worker
        self._known: dict[Path, Ceilings | None] = {}

    def ceilings_for(self, cell: Cell, reports: Sequence[Report]) -> Ceilings | None:
        """Return the ceilings for a cell whose work was counted, or None if they cannot be measured."""
        device = _measurable_device(reports[-1]) if any(report.work for report in reports) else None
        if not device:
            return None
        threads = reports[-1].ran.threads or thread_count(cell.spec.threads)
        file = ceilings_file(self._system.machine, device, threads, cell.gpu_locator)
        if file not in self._known:
            is_comparable = device == "cpu" and threads == thread_count(cell.spec.threads)
            controls = [report.round.control_ms for report in reports if report.round.control_ms and is_comparable]
            cached = load_ceilings(file, max(controls, default=None))
            self._known[file] = cached or self._measure(cell, device, threads, file)
        return self._known[file]

    def _measure(self, cell: Cell, device: str, threads: int, file: Path) -> Ceilings | None:
        instructions = set(self._system.cpu.instruction_sets)
        cpu_types = [name for name in ("fp16", "bf16") if NUMBER_TYPES[name].cpu_instructions & instructions]
        arguments = {"device_name": device, "threads": threads, "cpu_types": cpu_types, "gpu_locator": cell.gpu_locator}
        control = ControlWorkload()
        control.before_round(threads)
        try:
            with self._start_worker(cell) as worker:
                ceilings = Ceilings.model_validate(worker.ask("ceilings", **arguments))
        except CellEnded:  # The environment may have no PyTorch for this device. The log says so.
            return None
        if worker.was_paused:
            ceilings.was_busy = True
        if not ceilings.was_busy:
            save_ceilings(file, ceilings, control.after_round())
        return ceilings
