"""Starts a ComfyUI server from a checkout, from which the user's own may be running too."""

import os
import re
import subprocess
import sys
from pathlib import Path

from veribench.benchmarks.serving.gpu_numbering import only_the_card
from veribench.benchmarks.serving.own_server import OwnServer
from veribench.core.schema import Spec

INTERPRETERS = [f"{venv}/{python}" for venv in (".venv", "venv") for python in ("bin/python", "Scripts/python.exe")]


def _program(checkout: Path) -> list[str]:
    python = next((checkout / name for name in INTERPRETERS if (checkout / name).is_file()), sys.executable)
    return [str(python), "main.py"]


def known_flags(checkout: Path) -> list[str]:
    """They differ from release to release, and an unknown one is an error."""
    shown = subprocess.run([*_program(checkout), "--help"], cwd=checkout, stdin=subprocess.DEVNULL, capture_output=True)
    return re.findall(r"(?<=\[)--[\w-]+|(?<=\| )--[\w-]+", shown.stdout.decode(errors="replace"))


def start(checkout: Path, port: int, spec: Spec, known: list[str], scratch: str, custom_nodes: bool) -> OwnServer:
    flags = ["--listen", "127.0.0.1", "--port", str(port), "--cache-classic"]
    flags.append("--offline" if "--offline" in known else "--disable-api-nodes")
    # As it starts, it empties its temporary folder and locks its database.
    apart = {"--disable-assets": [], "--temp-directory": [scratch], "--database-url": ["sqlite:///:memory:"]}
    flags += [word for flag, values in apart.items() if flag in known for word in (flag, *values)]
    if not custom_nodes:
        flags.append("--disable-all-custom-nodes")
    if spec.device == "cpu":
        flags.append("--cpu")
    # Its own --cuda-device would overwrite CUDA_VISIBLE_DEVICES, and so mean another card.
    card = only_the_card(spec.device_index) if spec.device_kind == "cuda" else {}
    return OwnServer([*_program(checkout), *flags], cwd=checkout, env=os.environ | card)
