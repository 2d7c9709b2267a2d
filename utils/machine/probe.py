"""Runs in a child of the interpreter under test: which libraries, GPUs and providers has it?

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

from veribench.core.common.providers import is_a_wheel, plugins
from veribench.core.process.channel import receive, send
from veribench.utils.machine.torch_gpus import gpu_facts, without_pytorch

LIBRARIES = re.compile(
    r"torch|torchvision|torchao|(pytorch-)?triton(-rocm|-windows)?|onnx|onnxscript|onnxruntime(-.*)?|transformers|diffusers|accelerate|timm"
    r"|ultralytics|numpy|safetensors|pillow|pydantic|psutil|platformdirs|filelock|huggingface-hub|requests"
    r"|aiohttp|gguf|nncf|torch-pruning|nvidia-cudnn.*|tensorrt(-cu\d+-libs)?"
)


def main(parent: Connection) -> None:
    """Asked for the system's facts, or to call a function of a back end."""
    gc.disable()  # this process only imports and answers, and collecting would take a fifth of its time
    request = receive(parent)
    if "call" in request:
        try:
            send(parent, {"value": pkgutil.resolve_name(request["call"])(*request["arguments"])})
        except Exception as error:
            send(parent, {"error": f"{type(error).__name__}: {error}"})
    else:
        folders = [folder for folder in sys.path if os.path.isdir(folder)]
        headers = sysconfig.get_path("include")
        send(parent, {"facts": _facts(request["packages"], request["apart"]), "folders": folders, "headers": headers})
    os._exit(0)


def _facts(packages: list[str], apart: bool) -> dict[str, Any]:
    libraries = _libraries(packages)
    facts: dict[str, Any] = {"python": platform.python_version(), "libraries": libraries, "warnings": []}
    if "torch" not in libraries:
        facts |= without_pytorch()
    for name, look in {"torch": lambda: gpu_facts(apart), "onnxruntime": _providers}.items():
        try:
            if name in libraries or any(is_a_wheel(each) for each in libraries if each.startswith(f"{name}-")):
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
            with contextlib.suppress(OSError, KeyError):  # an install that was cut off leaves a folder with no metadata
                found.setdefault(name, str(distribution.metadata.json["version"]))
    return dict(sorted(found.items()))


def _providers() -> dict[str, Any]:
    import onnxruntime

    built_in = onnxruntime.get_available_providers()
    return {"providers": [*built_in, *(name for name in plugins() if name not in built_in)]}
