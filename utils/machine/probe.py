"""The probe: a child process that reports the libraries, GPUs and providers of the Python environment under test.

It must start with nothing but the standard library, so that it can report what else is missing.
"""

import contextlib
import gc
import os
import pkgutil
import platform
import re
import sys
import sysconfig
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

from veribench.core.common.providers import is_onnxruntime_build, plugin_libraries
from veribench.core.process.channel import receive, send
from veribench.utils.machine.torch_gpus import gpu_facts, gpu_facts_without_pytorch

RECORDED_LIBRARIES = re.compile(
    r"torch|torchvision|torchao|(pytorch-)?triton(-rocm|-windows)?|onnx|onnxscript|onnxruntime(-.*)?|transformers|diffusers|accelerate|timm"
    r"|ultralytics|numpy|safetensors|pillow|pydantic|psutil|platformdirs|filelock|huggingface-hub|requests"
    r"|aiohttp|gguf|nncf|torch-pruning|nvidia-cudnn.*|tensorrt(-cu\d+-libs)?"
)


def main(parent: Connection) -> None:
    """Answer one request from the parent, and exit.

    The request is either for the facts about the system, or to call a backend's function.
    """
    gc.disable()  # this process only imports and answers, and collecting would take a fifth of its time
    request = receive(parent)
    if "call" in request:
        try:
            send(parent, {"value": pkgutil.resolve_name(request["call"])(*request["arguments"])})
        except Exception as error:
            send(parent, {"error": str(error), "kind": type(error).__name__})
    else:
        folders = [folder for folder in sys.path if os.path.isdir(folder)]
        headers = sysconfig.get_path("include")
        send(
            parent,
            {"facts": _system_facts(request["packages"], request["isolated"]), "folders": folders, "headers": headers},
        )
    os._exit(0)


def _system_facts(packages: list[str], isolated: bool) -> dict[str, Any]:
    """Return the fields of `System` that depend on this environment. A runtime that does not load is a warning."""
    libraries = _library_versions(packages)
    facts: dict[str, Any] = {"python": platform.python_version(), "libraries": libraries, "warnings": []}
    if "torch" not in libraries:
        facts |= gpu_facts_without_pytorch()
    for name, read_facts in {"torch": lambda: gpu_facts(isolated), "onnxruntime": _onnx_providers}.items():
        try:
            if name in libraries or any(
                is_onnxruntime_build(library) for library in libraries if library.startswith(f"{name}-")
            ):
                facts |= read_facts()
        except Exception as error:
            facts["warnings"].append(f"{name} is installed but does not load: {type(error).__name__}: {error}")
    return facts


def _library_versions(packages: list[str]) -> dict[str, str]:
    """Return the installed versions of the recorded libraries and of the backends' `packages`."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        # Filter by the folder's name first, since parsing every package's metadata takes a second.
        folder = getattr(getattr(distribution, "_path", None), "name", None)
        name = re.sub(r"[-_.]+", "-", re.split(r"-\d|\.egg", folder or distribution.name or "")[0]).lower()
        if RECORDED_LIBRARIES.fullmatch(name) or name in packages:
            with contextlib.suppress(OSError, KeyError):  # An interrupted install leaves a folder with no metadata.
                versions.setdefault(name, str(distribution.metadata.json["version"]))
    return dict(sorted(versions.items()))


def _onnx_providers() -> dict[str, Any]:
    import onnxruntime

    built_in = onnxruntime.get_available_providers()
    return {"providers": [*built_in, *(name for name in plugin_libraries() if name not in built_in)]}
