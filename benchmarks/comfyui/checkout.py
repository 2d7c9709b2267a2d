"""Starts a ComfyUI server from a checkout, without disturbing one that the user runs from the same folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

from veribench.benchmarks.serving.gpu_numbering import environment_for_one_gpu
from veribench.benchmarks.serving.server_process import ServerProcess
from veribench.core.schema import Spec

INTERPRETERS = [f"{venv}/{python}" for venv in (".venv", "venv") for python in ("bin/python", "Scripts/python.exe")]


def _program(checkout: Path) -> list[str]:
    python = next((checkout / name for name in INTERPRETERS if (checkout / name).is_file()), sys.executable)
    return [str(python), "main.py"]


def known_flags(checkout: Path) -> list[str]:
    """Return the flags that this checkout accepts. They differ between releases, and an unknown one is an error."""
    shown = subprocess.run([*_program(checkout), "--help"], cwd=checkout, stdin=subprocess.DEVNULL, capture_output=True)
    return re.findall(r"(?<=\[)--[\w-]+|(?<=\| )--[\w-]+", shown.stdout.decode(errors="replace"))


def start(checkout: Path, port: int, spec: Spec, known: list[str], scratch: str, custom_nodes: bool) -> ServerProcess:
    """Start the server on loopback. `known` lists the flags that it accepts, and `scratch` is its temporary folder."""
    flags = ["--listen", "127.0.0.1", "--port", str(port), "--cache-classic"]
    flags.append("--offline" if "--offline" in known else "--disable-api-nodes")
    # As it starts, it empties its temporary folder and locks its database.
    isolating = {"--disable-assets": [], "--temp-directory": [scratch], "--database-url": ["sqlite:///:memory:"]}
    flags += [word for flag, values in isolating.items() if flag in known for word in (flag, *values)]
    if not custom_nodes:
        flags.append("--disable-all-custom-nodes")
    if spec.device == "cpu":
        flags.append("--cpu")
    # Its own --cuda-device would overwrite CUDA_VISIBLE_DEVICES, and so mean another GPU.
    gpu_variables = environment_for_one_gpu(spec.device_index) if spec.device_kind == "cuda" else {}
    return ServerProcess([*_program(checkout), *flags], cwd=checkout, env=os.environ | gpu_variables)
