"""Finds the GPUs on which PyTorch really computes, and the installed GPUs on which it does not.

The probe imports this module, so it must load with the standard library alone.
"""

import re
import subprocess
import sys
from importlib import metadata
from typing import Any

from veribench.utils.machine.gpu_remedies import diagnose_gpu, reinstall_advice
from veribench.utils.machine.gpus import InstalledGpu, driver_version, has_device_nodes, installed_gpus

# These errors mean that the GPU works, and another process is using it.
BUSY_ERRORS = re.compile(r"out of memory|busy or unavailable|ALLOC_FAILED", re.IGNORECASE)


def gpu_facts(isolated: bool = False) -> dict[str, Any]:
    """Try a computation on each GPU, and return the fields of `System` that describe the GPUs.

    `isolated` tries each in a separate process first, since a library may abort on a GPU that it does not know.
    """
    installed = installed_gpus()
    if not installed and not has_device_nodes() and "rocm" not in metadata.version("torch"):
        return {}  # This saves the seconds that importing torch takes.
    import torch

    gpus, unused, kind = [], [], "rocm" if torch.version.hip else "cuda"
    of_this_vendor = [device for device in installed if device.backend == kind]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = ""
        try:
            gpu = _describe_cuda_gpu(torch, index)
            name = gpu["name"]
            if isolated:
                _check_in_subprocess(gpu["device"])
            check_device_computes(gpu["device"], allow_busy=True)
            gpus.append(gpu)
        except Exception as error:
            device = next(
                (known for known in of_this_vendor if known.name == name), InstalledGpu(name or f"GPU {index}", kind)
            )
            unused.append(diagnose_gpu(device, torch, _first_line(error)))
    if torch.backends.mps.is_available():
        try:
            check_device_computes("mps")
            gpus.append(_describe_apple_gpu(torch))
        except Exception as error:
            unused.append(diagnose_gpu(InstalledGpu("Apple GPU", "mps"), torch, _first_line(error)))
    if not gpus and not unused:  # A build of PyTorch supports one vendor, so give advice for the first only.
        unused = [diagnose_gpu(device, torch, None) for device in installed if device.backend == installed[0].backend]
    elif all(gpu["is_integrated"] for gpu in gpus):
        unused += [diagnose_gpu(device, torch, None) for device in installed if device.backend not in (kind, "mps")]
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    facts: dict[str, Any] = {
        "gpus": gpus,
        "unused_gpus": [gpu for index, gpu in enumerate(unused) if gpu not in unused[:index]],
        "driver": driver_version(),
    }
    if gpus:
        facts["gpu_toolkit"] = toolkit
    return facts


def gpu_facts_without_pytorch() -> dict[str, Any]:
    """Return the fields of `System` that report the first GPU as unused, because PyTorch is missing."""
    cause = "this environment has no PyTorch, through which Veribench finds a GPU"
    return {
        "unused_gpus": [
            {"name": device.name, "cause": cause, "remedy": reinstall_advice("auto")} for device in installed_gpus()[:1]
        ]
    }


def _check_in_subprocess(device: str) -> None:
    """Raise RuntimeError if computing on the device crashes a process."""
    code = f"import torch; ones = torch.ones(64, 64, device='{device}'); (ones @ ones + 1).sum().item()"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
    if process.returncode not in (0, 1):  # Exit code 1 is an exception, which this process can catch itself.
        raise RuntimeError(f"computing on it crashes. {''.join(process.stderr.strip().splitlines()[:1])}")


def check_device_computes(device: str, allow_busy: bool = False) -> None:
    """Run a small computation on the device, and raise RuntimeError if it fails or is wrong.

    It uses one of PyTorch's kernels and one from the vendor's library. `allow_busy` accepts a GPU that another process
    has filled.
    """
    import torch

    try:
        ones = torch.ones(64, 64, device=device)
        total = (ones @ ones + 1).sum().item()
    except RuntimeError as error:
        if allow_busy and BUSY_ERRORS.search(str(error)):
            return
        raise
    if total != 64 * 64 * 65:
        raise RuntimeError(f"its arithmetic is wrong: {total} instead of {64 * 64 * 65}")


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def _describe_cuda_gpu(torch: Any, index: int) -> dict[str, Any]:
    from veribench.core.worker.gpu_properties import has_bf16, has_tf32, locator

    properties = torch.cuda.get_device_properties(index)
    return {
        "device": f"cuda:{index}",
        "name": properties.name,
        "backend": "rocm" if torch.version.hip else "cuda",
        "locator": locator(properties),
        "memory_gb": round(properties.total_memory / 1e9, 2),
        "capability": properties.gcnArchName if torch.version.hip else f"{properties.major}.{properties.minor}",
        "precisions": _precisions(bf16=has_bf16(properties), tf32=has_tf32(properties)),
        "is_integrated": bool(getattr(properties, "is_integrated", False)) or None,
    }


def _describe_apple_gpu(torch: Any) -> dict[str, Any]:
    return {
        "device": "mps",
        "name": "Apple GPU",
        "backend": "mps",
        "memory_gb": round(torch.mps.recommended_max_memory() / 1e9, 2),
        "precisions": _precisions(bf16=torch.backends.mps.is_macos_or_newer(14, 0)),
        "is_integrated": True,
    }


def _precisions(**native: bool) -> list[str]:
    return ["fp32", "fp16", *(name for name, is_native in native.items() if is_native)]
