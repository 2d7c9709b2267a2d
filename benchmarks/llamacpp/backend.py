"""Declares the llama.cpp backend, and tells the planner which cells it can run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.serving.backend import ServedBackend
from veribench.core.common.errors import Skip
from veribench.core.schema import SERVING, Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import FileKind


def find_server(spec: Spec) -> str:
    """Return the path of llama-server. Raise Skip if it is not installed."""
    name = spec.server or os.environ.get("VERIBENCH_LLAMA_SERVER") or "llama-server"
    if path := shutil.which(os.path.expanduser(name)):
        return os.path.abspath(path)
    raise Skip(f"{name} was not found: install llama.cpp and put llama-server on PATH, or give --llama-server PATH")


def _describe(path: Path) -> dict[str, Any]:
    """Describe a GGUF file without reading it. A quantized parameter takes about a byte."""
    return {"use_case": "text_generation", "parameters_m": path.stat().st_size / 1e6}


class LlamaCppBackend(ServedBackend):
    """Runs GGUF files on llama-server."""

    title = "llama.cpp"
    workloads = {
        "text_generation": "veribench.benchmarks.llamacpp.text_generation",
        SERVING: "veribench.benchmarks.llamacpp.serving",
    }
    params = {"text_generation": {"gpu_layers": "count"}, SERVING: {"gpu_layers": "count", "slots": "int"}}
    file_kinds = (FileKind("gguf", (".gguf",), b"GGUF", _describe),)
    axes = frozenset({"device", "threads", "batch_size", "llama_server"})
    server_option = "llama_server"

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        find_server(spec)
        return super().skip_reason(spec, model, system)

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        program = find_server(Spec(server=server))
        if "gguf" not in system.libraries:
            yield Diagnosis(
                runtime=self.title,
                state="absent",
                detail="reading its files needs gguf",
                remedy="Run `pip install gguf`",
            )
            return
        diagnosis = self.try_device("", python, "veribench.benchmarks.llamacpp.smoke_check:generate_one_token", program)
        if diagnosis.state == "computes":
            diagnosis = self.diagnose_device(
                diagnosis.detail or "", system, "Install a build of llama.cpp for your GPU"
            )
        yield diagnosis
