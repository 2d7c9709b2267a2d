"""Finds the GPUs that are installed, whether or not PyTorch can use them.

The probe imports this module, so it must load with the standard library alone.
"""

import contextlib
import ctypes.util
import glob
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PCI = Path("/sys/bus/pci/devices")
KFD = Path("/sys/class/kfd/kfd/topology/nodes")
NVIDIA_VENDOR = "0x10de"
# The small integrated GPUs of Ryzen processors, as the kernel numbers them. ROCm has no build for these.
WITHOUT_ROCM = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003}
VISIBILITY_VARIABLES = {
    "cuda": ["CUDA_VISIBLE_DEVICES"],
    "rocm": ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"],
    "mps": [],
}


@dataclass(frozen=True)
class InstalledGpu:
    """A GPU as the operating system or its driver reports it."""

    name: str
    backend: str  # cuda, rocm or mps
    has_driver: bool = True
    driver_cuda: int = 0  # the newest CUDA that the driver runs: 12040 is 12.4
    capability: float = 0  # the CUDA compute capability, or 0 if it is unknown


def installed_gpus() -> list[InstalledGpu]:
    """Return the installed GPUs. A vendor is left out if an environment variable hides all its GPUs."""
    gpus = [*_nvidia_gpus(), *_amd_gpus(), *_apple_gpus()]
    return [
        gpu for gpu in gpus if not any(os.environ.get(name) in ("", "-1") for name in VISIBILITY_VARIABLES[gpu.backend])
    ]


def has_device_nodes() -> bool:
    """Return whether a GPU driver's device files, or on Windows its library, are present.

    That finds a GPU which `installed_gpus` may miss: on a Jetson, under WSL, or without pynvml.
    """
    if sys.platform == "win32":
        return bool(ctypes.util.find_library("nvcuda"))
    return any(glob.glob(node) for node in ("/dev/nvidia*", "/dev/nvhost*", "/dev/kfd", "/dev/dxg"))


def driver_version() -> str | None:
    """Return the name and version of the NVIDIA or AMD driver, or None if there is neither."""
    with contextlib.suppress(Exception):  # NVML is absent on most machines.
        import pynvml

        pynvml.nvmlInit()
        return f"NVIDIA {pynvml.nvmlSystemGetDriverVersion()}"
    with contextlib.suppress(OSError):
        return f"amdgpu {Path('/sys/module/amdgpu/version').read_text().strip()}"
    return None


def _nvidia_gpus() -> list[InstalledGpu]:
    try:
        import pynvml
    except ImportError:  # The environment of --python may not have it.
        has_driver = ctypes.util.find_library("nvcuda" if sys.platform == "win32" else "cuda")
        return [InstalledGpu("An NVIDIA GPU", "cuda")] if has_driver else []
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            capability = float(".".join(map(str, pynvml.nvmlDeviceGetCudaComputeCapability(handle))))
            gpus.append(InstalledGpu(pynvml.nvmlDeviceGetName(handle), "cuda", driver_cuda=cuda, capability=capability))
        return gpus
    except pynvml.NVMLError:
        return [InstalledGpu("An NVIDIA GPU", "cuda", has_driver=False)] if NVIDIA_VENDOR in _display_vendors() else []


def _display_vendors() -> list[str]:
    """Return the PCI vendor id of each display controller."""
    vendors = []
    for device in PCI.glob("*"):
        with contextlib.suppress(OSError):
            if (device / "class").read_text().startswith("0x03"):
                vendors.append((device / "vendor").read_text().strip())
    return vendors


def _amd_gpus() -> list[InstalledGpu]:
    if sys.platform == "win32":
        has_hip = any(ctypes.util.find_library(f"amdhip64{version}") for version in ("", "_6", "_7"))
        return [InstalledGpu("An AMD GPU", "rocm")] if has_hip else []
    gpus = []
    for node in sorted(KFD.glob("*/properties")):
        with contextlib.suppress(OSError):
            match = re.search(r"^gfx_target_version (\d+)", node.read_text(), re.MULTILINE)
            version = int(match[1]) if match else 0
            if version and version not in WITHOUT_ROCM:
                gpus.append(InstalledGpu(f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}", "rocm"))
    return gpus


def _apple_gpus() -> list[InstalledGpu]:
    if platform.system() != "Darwin":
        return []
    # An Intel build of Python sees an Intel processor, but sysctl reports the real one.
    output = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.optional.arm64"], capture_output=True, text=True).stdout
    return [InstalledGpu("Apple GPU", "mps")] if output.strip() == "1" else []
