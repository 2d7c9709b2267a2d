"""The system fingerprint. It holds no host name, user name, path or secret."""

import contextlib
import ipaddress
import json
import math
import os
import platform
import shutil
import subprocess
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
from veribench.core.common.providers import is_a_wheel
from veribench.core.process.channel import poll, receive, send
from veribench.core.process.environment import THREAD_VARIABLES, runtime_settings
from veribench.core.scheduler import logs
from veribench.core.scheduler.children import spawn
from veribench.core.schema import System
from veribench.utils.config import registry
from veribench.utils.machine.cpu import describe_cpu
from veribench.utils.machine.toolchain import missing_tools

import psutil

# MERGED: The commit that the working folder, or a file, is at.


PATIENCE_S = 10


def commit_of(file: Path) -> tuple[str | None, bool | None]:
    """Return `working_commit` of the repository that tracks a file or folder. An untracked one has none."""
    command = ["git", "--literal-pathspecs", "ls-files", "--error-unmatch", "--", file.name]
    try:
        subprocess.run(command, cwd=file.parent, capture_output=True, timeout=PATIENCE_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return None, None
    return working_commit(file if file.is_dir() else file.parent)


def working_commit(folder: Path | None = None) -> tuple[str | None, bool | None]:
    """The commit, and whether tracked files differ from it. Neither outside a repository, or without git."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=PATIENCE_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return None, None
    lines = done.stdout.splitlines()
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")), "")
    return (commit, any(not line.startswith(b"#") for line in lines) or None) if commit.isalnum() else (None, None)


# MERGED: Whether an address is this machine's.


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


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
PROBE_PATIENCE_S = 180
PROBE_VERSION = 3  # raise it when its answer changes


def _is_recorded(name: str) -> bool:
    """llama.cpp needs its GGML_* variables to find devices, so they reach our servers. Its LLAMA_* ones do not."""
    return name in RECORDED_VARIABLES or name.startswith("GGML_")


def find_python(name: str | None) -> str | None:
    """Links are left unresolved: following a virtual environment's would leave that environment."""
    if name is None:
        return None
    path = user_path(name)
    candidates = [path / "bin" / "python", path / "Scripts" / "python.exe"] if os.path.isdir(path) else [path]
    for candidate in candidates:
        if found := shutil.which(str(candidate)):  # on Windows it takes no Path before Python 3.12
            return os.path.abspath(found)
    raise UsageError(f"--python {name} is not a Python interpreter or a virtual environment.")


def fingerprint(python: str | None = None, remember: bool = True) -> System:
    """`remember` lets the device probe be cached, which a dry run must not do."""
    memory = psutil.virtual_memory().total
    answer = _probe(python or sys.executable, remember)
    system = System(
        **answer["facts"],
        cpu=describe_cpu(),
        memory_gb=round(memory / 1e9, 1),
        os=platform.platform(),
        environment={name: value for name, value in sorted(os.environ.items()) if _is_recorded(name)},
    )
    system.missing_tools = missing_tools(answer["headers"], {gpu.backend for gpu in system.gpus})
    for gpu in system.unused_gpus:
        gpu.remedy += ", with the environment of --python activated" if python else ""
    system.libraries["veribench"] = __version__
    system.warnings += registry().broken_backends.values()
    cpu, gpus = system.cpu, sorted(gpu.name for gpu in system.gpus)
    memory_gib = 4 * math.ceil(memory / 2**32)  # a new kernel reserves a little more or less
    system.machine = digest(
        cpu.name, cpu.generation, cpu.logical_cores, memory_gib, _cards_on_the_bus() or gpus, length=12
    )
    cards = [f"{gpus.count(name)}x {name}".removeprefix("1x ") for name in dict.fromkeys(gpus)]
    system.machine_name = ", ".join([*cards, cpu.name, f"{cpu.cores} cores", f"{memory_gib} GiB"])
    wheels = [name for name, version in system.libraries.items() if is_a_wheel(name, version)]
    if len(wheels) > 1:
        system.warnings.append(f"{' and '.join(wheels)} overwrite each other: uninstall them all, then install one")
    return system


def _cards_on_the_bus() -> list[str]:
    """Display controllers and accelerators on Linux, whatever the driver, the wheel or CUDA_VISIBLE_DEVICES."""
    cards = []
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            if (device / "class").read_text().startswith(("0x03", "0x12")):
                cards.append(":".join((device / name).read_text().strip() for name in ("vendor", "device")))
    return sorted(cards)


def _modified(folders: list[str]) -> list[int]:
    return [os.stat(folder).st_mtime_ns for folder in folders]


def _probe(python: str, remember: bool) -> dict[str, Any]:
    """Cached until a reboot, an install, or a change in which devices are visible."""
    variables = [
        os.environ.get(name)
        for name in (*DEVICE_VARIABLES, "HSA_OVERRIDE_GFX_VERSION", "PYTHONPATH", "LD_LIBRARY_PATH")
    ]
    packages = [package for backend in registry().backends.values() for package in backend.packages]
    key = digest(
        PROBE_VERSION, python, __version__, packages, variables, platform.node(), round(psutil.boot_time(), -2)
    )
    memo = cache_dir() / "probes" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        known = json.loads(memo.read_bytes())
        if known["modified"] == _modified(known["folders"]):
            return dict(known)
    try:
        answer = _ask(python, {"packages": packages, "apart": False})
    except UsageError:
        answer = _ask(python, {"packages": packages, "apart": True})
    if remember and not answer["facts"]["warnings"] and not answer["facts"].get("unused_gpus"):  # which may be mended
        with contextlib.suppress(OSError):  # an unwritable cache only costs the next run some time
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(memo, json.dumps(answer | {"modified": _modified(answer["folders"])}))
    return answer


class ChildError(UsageError):
    """The function that `call_in_child` ran raised an exception. `kind` is the name of its class."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)  # Both are its arguments, so that a Slurm job can pickle it.
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def call_in_child(python: str | None, function: str, *arguments: str) -> Any:
    """The value of a `module:function` that imports a runtime, which this process must not."""
    answer = _ask(python or sys.executable, {"call": function, "arguments": arguments})
    if "error" in answer:
        raise ChildError(answer["kind"], answer["error"])
    return answer["value"]


def _ask(python: str, request: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "probe.log"
        try:
            child = spawn(python, "veribench.utils.machine.probe", runtime_settings(), uuid.uuid4().hex, log)
            try:
                send(child.connection, request)
                if not poll(child.connection, PROBE_PATIENCE_S):
                    raise TimeoutError(f"no answer in {PROBE_PATIENCE_S} s")
                return receive(child.connection)
            finally:
                child.end()
        except (OSError, EOFError, ValueError) as error:
            detail = logs.tail(log).rpartition("\n")[2] or str(error) or "it ended without an answer"
            raise UsageError(f"could not ask {python} about its libraries and devices: {detail}") from error
