"""Why PyTorch cannot use a card, and the command that mends it."""

import platform
import sys
from typing import Any

from veribench.utils.machine.gpus import Card

OLDEST_FOR_CUDA_13 = 7.5  # compute capabilities
NEWEST_FOR_CUDA_126 = 9.0


def reinstall(backend: str) -> str:
    """uv knows where each build of PyTorch is kept, and `auto` picks the one for the driver."""
    place = "--system " if sys.prefix == sys.base_prefix else ""
    return f"Run `pip install uv`, then `uv pip install {place}--reinstall --torch-backend={backend} torch torchvision`"


def diagnosis(card: Card, torch: Any, error: str | None) -> dict[str, str]:
    """`error`: what computing on it raised, if it came to that."""
    cause, remedy = {"cuda": _nvidia, "rocm": _amd, "mps": _apple}[card.backend](card, torch, error)
    return {"name": card.name, "cause": cause, "remedy": remedy}


def _nvidia(card: Card, torch: Any, error: str | None) -> tuple[str, str]:
    if not card.has_a_driver:
        return "no driver answers", "Install NVIDIA's driver and reboot, or start the container with `--gpus all`"
    build, driver = torch.version.cuda, f"{card.driver_cuda // 1000}.{card.driver_cuda % 1000 // 10}"
    is_old = 0 < card.capability < OLDEST_FOR_CUDA_13
    if 0 < card.driver_cuda < 12000:
        return f"its driver runs only CUDA {driver}", "Update NVIDIA's driver, to version 580 or later"
    fitting = "cu126" if is_old else "auto"
    if not build:
        return f"PyTorch {torch.__version__} was built without CUDA", reinstall(fitting)
    if 0 < card.driver_cuda // 1000 < int(build.partition(".")[0]):
        older = reinstall("cu126" if card.capability <= NEWEST_FOR_CUDA_126 else "cu128")
        cause = f"its driver is too old: it runs CUDA {driver}, and PyTorch {torch.__version__} needs {build}"
        return cause, f"{older}, or update NVIDIA's driver"
    if error and "kernel image" in error:
        cause = f"PyTorch {torch.__version__} has no kernels for compute capability {card.capability}"
        return cause, reinstall(fitting)
    remedy = f"Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. If they are right: {reinstall(fitting)}"
    return error or "PyTorch does not see it", remedy


def _amd(card: Card, torch: Any, error: str | None) -> tuple[str, str]:
    if not torch.version.hip:
        webgpu = "run `pip install onnxruntime-ep-webgpu` and give --provider WebGPU"
        remedy = f"Install AMD's PyTorch for Windows, or {webgpu}" if sys.platform == "win32" else reinstall("auto")
        return f"PyTorch {torch.__version__} was built without ROCm", remedy
    if error:
        unlisted = "If ROCm does not list this card, set HSA_OVERRIDE_GFX_VERSION to a relative that it does"
        return error, f"{unlisted}. Otherwise: {reinstall('auto')}"
    remedy = "Run `sudo usermod -aG render,video $USER` and log in again, or give the container /dev/kfd and /dev/dri"
    return "PyTorch cannot open it", remedy


def _apple(card: Card, torch: Any, error: str | None) -> tuple[str, str]:
    if platform.machine() != "arm64":
        remedy = "Run `brew install python` in a native terminal, and install Veribench there"
        return "this Python is an Intel build", remedy
    return error or f"PyTorch {torch.__version__} finds no MPS device", "Update macOS. A virtual machine cannot use it"
