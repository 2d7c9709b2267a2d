"""Builds the system's fingerprint, and asks a child process for what only a runtime can tell.

The fingerprint holds no host name, user name, path or secret.
"""

import contextlib
import ipaddress
import json
import math
import os
import platform
import shutil
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from veribench import __version__
from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import UsageError
from veribench.core.common.files import digest, user_path, write_atomically
from veribench.core.common.providers import is_onnxruntime_build
from veribench.core.process.channel import poll, receive, send
from veribench.core.process.environment import THREAD_VARIABLES, runtime_settings
from veribench.core.scheduler import logs
from veribench.core.scheduler.children import spawn
from veribench.core.schema import System
from veribench.utils.config import registry
from veribench.utils.machine.cpu import describe_cpu
from veribench.utils.machine.toolchain import missing_tools

import psutil

DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)
# Only these are recorded: a pattern would sooner or later match somebody's token.
RECORDED_VARIABLES = (
    *THREAD_VARIABLES,
    *DEVICE_VARIABLES,
    *("OMP_PROC_BIND", "OMP_PLACES", "OMP_WAIT_POLICY", "KMP_AFFINITY", "KMP_BLOCKTIME", "GOMP_SPINCOUNT"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTORCH_ENABLE_MPS_FALLBACK"),
    *("PYTORCH_CUDA_ALLOC_CONF", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE"),
)
PROBE_TIMEOUT_S = 180
PROBE_VERSION = 3  # Raise this when the probe's answer changes, so that cached answers are not used.


def _is_recorded(name: str) -> bool:
    """Return whether an environment variable goes into the fingerprint.

    The GGML_* variables do, because llama.cpp needs them to find devices and so they reach the servers that Veribench
    starts. Its LLAMA_* variables do not reach them.
    """
    return name in RECORDED_VARIABLES or name.startswith("GGML_")


def is_local(url: str) -> bool:
    """Return whether the URL's host is this machine: `localhost`, a loopback address or an unspecified one."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


def find_python(name: str | None) -> str | None:
    """Return the absolute path of the interpreter that --python names, or None if it was not given.

    `name` may be a program or a virtual environment. Links are not resolved, since following one would leave the
    virtual environment.
    """
    if name is None:
        return None
    path = user_path(name)
    candidates = [path / "bin" / "python", path / "Scripts" / "python.exe"] if os.path.isdir(path) else [path]
    for candidate in candidates:
        if executable := shutil.which(str(candidate)):  # On Windows, it takes no Path before Python 3.12.
            return os.path.abspath(executable)
    raise UsageError(f"--python {name} is not a Python interpreter or a virtual environment.")


def fingerprint(python: str | None = None, remember: bool = True) -> System:
    """Return the hardware of this machine, and the software of a Python environment (by default this one).

    `remember` lets the probe's answer be written to the cache, which a dry run must not do.
    """
    memory = psutil.virtual_memory().total
    answer = _cached_probe(python or sys.executable, remember)
    system = System(
        **answer["facts"],
        cpu=describe_cpu(),
        memory_gb=round(memory / 1e9, 1),
        os=platform.platform(),
        environment={name: value for name, value in sorted(os.environ.items()) if _is_recorded(name)},
    )
    system.missing_tools = missing_tools(answer["headers"], {gpu.backend for gpu in system.gpus})
    if python:
        for gpu in system.unused_gpus:
            gpu.remedy += ", with the environment of --python activated"
    system.libraries["veribench"] = __version__
    system.warnings += registry().broken_backends.values()
    cpu, gpus = system.cpu, sorted(gpu.name for gpu in system.gpus)
    memory_gib = 4 * math.ceil(memory / 2**32)  # Rounded up, since each kernel reserves a different amount.
    system.machine = digest(
        cpu.name, cpu.generation, cpu.logical_cores, memory_gib, _pci_accelerators() or gpus, length=12
    )
    gpu_names = [f"{gpus.count(name)}x {name}".removeprefix("1x ") for name in dict.fromkeys(gpus)]
    system.machine_name = ", ".join([*gpu_names, cpu.name, f"{cpu.cores} cores", f"{memory_gib} GiB"])
    wheels = [name for name, version in system.libraries.items() if is_onnxruntime_build(name, version)]
    if len(wheels) > 1:
        system.warnings.append(f"{' and '.join(wheels)} overwrite each other: uninstall them all, then install one")
    return system


def _pci_accelerators() -> list[str]:
    """Return the PCI ids of the display controllers and accelerators, on Linux.

    They do not depend on the driver, the PyTorch build or CUDA_VISIBLE_DEVICES, so the machine's id does not either.
    """
    ids = []
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            if (device / "class").read_text().startswith(("0x03", "0x12")):
                ids.append(":".join((device / name).read_text().strip() for name in ("vendor", "device")))
    return sorted(ids)


def _modification_times(folders: list[str]) -> list[int]:
    return [os.stat(folder).st_mtime_ns for folder in folders]


def _cached_probe(python: str, remember: bool) -> dict[str, Any]:
    """Return the probe's answer. It is cached until a reboot, an install, or a change in the visible devices."""
    variables = [
        os.environ.get(name)
        for name in (*DEVICE_VARIABLES, "HSA_OVERRIDE_GFX_VERSION", "PYTHONPATH", "LD_LIBRARY_PATH")
    ]
    packages = [package for backend in registry().backends.values() for package in backend.packages]
    key = digest(
        PROBE_VERSION, python, __version__, packages, variables, platform.node(), round(psutil.boot_time(), -2)
    )
    cache_file = cache_dir() / "probes" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        cached = json.loads(cache_file.read_bytes())
        if cached["modified"] == _modification_times(cached["folders"]):
            return dict(cached)
    try:
        answer = _ask_probe(python, {"packages": packages, "isolated": False})
    except UsageError:  # A GPU may have crashed the probe, so try each in a process of its own.
        answer = _ask_probe(python, {"packages": packages, "isolated": True})
    # An answer that reports a problem is not cached, since the user may fix the problem.
    if remember and not answer["facts"]["warnings"] and not answer["facts"].get("unused_gpus"):
        with contextlib.suppress(OSError):  # An unwritable cache only costs the next run some time.
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cache_file, json.dumps(answer | {"modified": _modification_times(answer["folders"])}))
    return answer


class ChildError(UsageError):
    """The function that `call_in_child` ran raised an exception. `kind` is the name of its class."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)  # Both are its arguments, so that a Slurm job can pickle it.
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def call_in_child(python: str | None, function: str, *arguments: str) -> Any:
    """Call a `module:function` in a child process and return its value. An exception there becomes a UsageError.

    Use it for a function that imports a runtime, which the parent process must never do.
    """
    answer = _ask_probe(python or sys.executable, {"call": function, "arguments": arguments})
    if "error" in answer:
        raise ChildError(answer["kind"], answer["error"])
    return answer["value"]


def _ask_probe(python: str, request: dict[str, Any]) -> dict[str, Any]:
    """Start the probe with that interpreter, send it one request, and return its answer."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "probe.log"
        try:
            child = spawn(python, "veribench.utils.machine.probe", runtime_settings(), uuid.uuid4().hex, log)
            try:
                send(child.connection, request)
                if not poll(child.connection, PROBE_TIMEOUT_S):
                    raise TimeoutError(f"no answer in {PROBE_TIMEOUT_S} s")
                return receive(child.connection)
            finally:
                child.end()
        except (OSError, EOFError, ValueError) as error:
            detail = logs.tail(log).rpartition("\n")[2] or str(error) or "it ended without an answer"
            raise UsageError(f"could not ask {python} about its libraries and devices: {detail}") from error
