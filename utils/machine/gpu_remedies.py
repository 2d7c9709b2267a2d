"""Explains why PyTorch cannot use a GPU, and gives the command that fixes it.

The probe imports this module, so it must load with the standard library alone.
"""

import platform
import sys
from typing import Any

from veribench.utils.machine.gpus import InstalledGpu

# The compute capabilities that the CUDA builds of PyTorch support.
OLDEST_FOR_CUDA_13 = 7.5
NEWEST_FOR_CUDA_126 = 9.0


def reinstall_advice(backend: str) -> str:
    """Return the advice to reinstall PyTorch in a given build, such as `cu126`.

    It uses uv, which knows where each build is kept. `auto` picks the one that suits the driver.
    """
    option = "--system " if sys.prefix == sys.base_prefix else ""
    command = f"uv pip install {option}--reinstall --torch-backend={backend} torch torchvision"
    return f"Run `pip install uv`, then `{command}`"


def diagnose_gpu(gpu: InstalledGpu, torch: Any, error: str | None) -> dict[str, str]:
    """Return the name, cause and remedy of a GPU that PyTorch cannot use, as the fields of an `UnusedGpu`.

    `error` is what computing on it raised, or None if PyTorch did not see the GPU at all.
    """
    diagnose = {"cuda": _diagnose_nvidia, "rocm": _diagnose_amd, "mps": _diagnose_apple}[gpu.backend]
    cause, remedy = diagnose(gpu, torch, error)
    return {"name": gpu.name, "cause": cause, "remedy": remedy}


def _diagnose_nvidia(gpu: InstalledGpu, torch: Any, error: str | None) -> tuple[str, str]:
    if not gpu.has_driver:
        return "no driver answers", "Install NVIDIA's driver and reboot, or start the container with `--gpus all`"
    build, driver = torch.version.cuda, f"{gpu.driver_cuda // 1000}.{gpu.driver_cuda % 1000 // 10}"
    is_old = 0 < gpu.capability < OLDEST_FOR_CUDA_13
    if 0 < gpu.driver_cuda < 12000:
        return f"its driver runs only CUDA {driver}", "Update NVIDIA's driver, to version 580 or later"
    suitable_build = "cu126" if is_old else "auto"
    if not build:
        return f"PyTorch {torch.__version__} was built without CUDA", reinstall_advice(suitable_build)
    if 0 < gpu.driver_cuda // 1000 < int(build.partition(".")[0]):
        older = reinstall_advice("cu126" if gpu.capability <= NEWEST_FOR_CUDA_126 else "cu128")
        cause = f"its driver is too old: it runs CUDA {driver}, and PyTorch {torch.__version__} needs {build}"
        return cause, f"{older}, or update NVIDIA's driver"
    if error and "kernel image" in error:
        cause = f"PyTorch {torch.__version__} has no kernels for compute capability {gpu.capability}"
        return cause, reinstall_advice(suitable_build)
    remedy = f"Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. If they are right: {reinstall_advice(suitable_build)}"
    return error or "PyTorch does not see it", remedy


def _diagnose_amd(gpu: InstalledGpu, torch: Any, error: str | None) -> tuple[str, str]:
    if not torch.version.hip:
        webgpu = "run `pip install onnxruntime-ep-webgpu` and give --provider WebGPU"
        remedy = (
            f"Install AMD's PyTorch for Windows, or {webgpu}" if sys.platform == "win32" else reinstall_advice("auto")
        )
        return f"PyTorch {torch.__version__} was built without ROCm", remedy
    if error:
        unlisted = "If ROCm does not list this GPU, set HSA_OVERRIDE_GFX_VERSION to a similar one that it does list"
        return error, f"{unlisted}. Otherwise: {reinstall_advice('auto')}"
    remedy = "Run `sudo usermod -aG render,video $USER` and log in again, or give the container /dev/kfd and /dev/dri"
    return "PyTorch cannot open it", remedy


def _diagnose_apple(gpu: InstalledGpu, torch: Any, error: str | None) -> tuple[str, str]:
    if platform.machine() != "arm64":
        remedy = "Run `brew install python` in a native terminal, and install Veribench there"
        return "this Python is an Intel build", remedy
    return error or f"PyTorch {torch.__version__} finds no MPS device", "Update macOS. A virtual machine cannot use it"
