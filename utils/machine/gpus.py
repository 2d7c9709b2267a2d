"""The GPUs that the system has, whether or not PyTorch can use them. The probe imports this."""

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
# The small graphics of Ryzen processors, as the kernel numbers them. ROCm has no build for these.
WITHOUT_ROCM = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003}
HIDING = {
    "cuda": ["CUDA_VISIBLE_DEVICES"],
    "rocm": ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"],
    "mps": [],
}


@dataclass(frozen=True)
class Card:
    name: str
    backend: str  # cuda, rocm or mps
    has_a_driver: bool = True
    driver_cuda: int = 0  # the newest CUDA that the driver runs: 12040 is 12.4
    capability: float = 0


def cards() -> list[Card]:
    """Without those that the user has hidden."""
    found = [*_nvidia(), *_amd(), *_apple()]
    return [card for card in found if not any(os.environ.get(name) in ("", "-1") for name in HIDING[card.backend])]


def has_device_nodes() -> bool:
    """As on a Jetson, under WSL or without pynvml, where the card may not be found otherwise."""
    if sys.platform == "win32":
        return bool(ctypes.util.find_library("nvcuda"))
    return any(glob.glob(node) for node in ("/dev/nvidia*", "/dev/nvhost*", "/dev/kfd", "/dev/dxg"))


def driver() -> str | None:
    with contextlib.suppress(Exception):  # NVML is absent on most machines
        import pynvml

        pynvml.nvmlInit()
        return f"NVIDIA {pynvml.nvmlSystemGetDriverVersion()}"
    with contextlib.suppress(OSError):
        return f"amdgpu {Path('/sys/module/amdgpu/version').read_text().strip()}"
    return None


def _nvidia() -> list[Card]:
    try:
        import pynvml
    except ImportError:  # another environment, named by --python
        has_a_driver = ctypes.util.find_library("nvcuda" if sys.platform == "win32" else "cuda")
        return [Card("An NVIDIA GPU", "cuda")] if has_a_driver else []
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Card(pynvml.nvmlDeviceGetName(each), "cuda", True, cuda, float(".".join(map(str, capability))))
            for each in handles
            for capability in [pynvml.nvmlDeviceGetCudaComputeCapability(each)]
        ]
    except pynvml.NVMLError:
        return [Card("An NVIDIA GPU", "cuda", has_a_driver=False)] if NVIDIA_VENDOR in _display_vendors() else []


def _display_vendors() -> list[str]:
    found = []
    for device in PCI.glob("*"):
        with contextlib.suppress(OSError):
            if (device / "class").read_text().startswith("0x03"):
                found.append((device / "vendor").read_text().strip())
    return found


def _amd() -> list[Card]:
    if sys.platform == "win32":
        has_hip = any(ctypes.util.find_library(f"amdhip64{version}") for version in ("", "_6", "_7"))
        return [Card("An AMD GPU", "rocm")] if has_hip else []
    found = []
    for node in sorted(KFD.glob("*/properties")):
        with contextlib.suppress(OSError):
            told = re.search(r"^gfx_target_version (\d+)", node.read_text(), re.MULTILINE)
            if (version := int(told[1]) if told else 0) and version not in WITHOUT_ROCM:
                found.append(Card(f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}", "rocm"))
    return found


def _apple() -> list[Card]:
    if platform.system() != "Darwin":
        return []
    # An Intel build of Python sees an Intel processor, but this still tells.
    told = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.optional.arm64"], capture_output=True, text=True).stdout
    return [Card("Apple GPU", "mps")] if told.strip() == "1" else []
