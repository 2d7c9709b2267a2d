"""Runs in a child of the interpreter under test: which libraries, GPUs and providers has it?

It must start with nothing but the standard library, so that it can report what else is missing.
"""

import contextlib
import ctypes.util
import glob
import os
import pkgutil
import platform
import re
import sys
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

from veribench.core.channel import receive, send

LIBRARIES = re.compile(
    r"torch|torchvision|torchao|triton|onnx|onnxscript|onnxruntime(-.*)?|transformers|diffusers|accelerate|timm"
    r"|ultralytics|numpy|safetensors|pillow|pydantic|psutil|platformdirs|filelock|huggingface-hub|requests"
    r"|gguf|nncf|torch-pruning|nvidia-cudnn.*|tensorrt"
)


def main(parent: Connection) -> None:
    """Asked for the system's facts, or to call a function of a back end."""
    request = receive(parent)
    if "call" in request:
        try:
            send(parent, {"value": pkgutil.resolve_name(request["call"])(*request["arguments"])})
        except Exception as error:
            send(parent, {"error": f"{type(error).__name__}: {error}"})
    else:
        folders = [folder for folder in sys.path if os.path.isdir(folder)]
        send(parent, {"facts": _facts(request["packages"]), "folders": folders})
    os._exit(0)


def _facts(packages: list[str]) -> dict[str, Any]:
    libraries = _libraries(packages)
    facts: dict[str, Any] = {"python": platform.python_version(), "libraries": libraries, "warnings": []}
    for name, look in {"torch": _gpus, "onnxruntime": _providers}.items():
        try:
            if any(library == name or library.startswith(f"{name}-") for library in libraries):
                facts |= look()
        except Exception as error:
            facts["warnings"].append(f"{name} is installed but does not load: {type(error).__name__}: {error}")
    return facts


def _libraries(packages: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        # The folder's name is enough to pass over the rest; parsing all metadata takes a second.
        folder = getattr(getattr(distribution, "_path", None), "name", None)
        name = re.sub(r"[-_.]+", "-", re.split(r"-\d|\.egg", folder or distribution.name or "")[0]).lower()
        if LIBRARIES.fullmatch(name) or name in packages:
            found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))


def _may_have_a_gpu() -> bool:
    """False spares the seconds that importing torch takes."""
    if sys.platform == "linux":
        return any(glob.glob(node) for node in ("/dev/nvidia*", "/dev/nvhost*", "/dev/kfd", "/dev/dxg"))
    return sys.platform == "darwin" or any(map(ctypes.util.find_library, ("nvcuda", "amdhip64", "amdhip64_6")))


def _gpus() -> dict[str, Any]:
    if not _may_have_a_gpu():
        return {}
    from veribench.core.measure.torch_work import has_tf32, locator

    import torch

    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        with torch.cuda.device(index):
            native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        gpus.append(
            {
                "device": f"cuda:{index}",
                "name": card.name,
                "backend": "rocm" if torch.version.hip else "cuda",
                "locator": locator(card),
                "memory_gb": round(card.total_memory / 1e9, 2),
                "capability": card.gcnArchName if torch.version.hip else f"{card.major}.{card.minor}",
                "precisions": _precisions(bf16=native_bf16, tf32=has_tf32(card)),
            }
        )
    if torch.backends.mps.is_available():
        bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        gpus.append(
            {
                "device": "mps",
                "name": "Apple GPU",
                "backend": "mps",
                "memory_gb": round(torch.mps.recommended_max_memory() / 1e9, 2),
                "precisions": _precisions(bf16=bf16),
            }
        )
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    return {"gpus": gpus, "driver": _driver(), "gpu_toolkit": toolkit} if gpus else {}


def _precisions(**native: bool) -> list[str]:
    return ["fp32", "fp16", *(name for name, is_native in native.items() if is_native)]


def _driver() -> str | None:
    with contextlib.suppress(Exception):  # NVML is absent on most machines
        import pynvml

        pynvml.nvmlInit()
        return f"NVIDIA {pynvml.nvmlSystemGetDriverVersion()}"
    with contextlib.suppress(OSError), open("/sys/module/amdgpu/version") as file:
        return f"amdgpu {file.read().strip()}"
    return None


def _providers() -> dict[str, Any]:
    import onnxruntime

    return {"providers": onnxruntime.get_available_providers()}
