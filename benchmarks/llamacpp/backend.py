"""Planning for llama.cpp."""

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
    name = spec.server or os.environ.get("VERIBENCH_LLAMA_SERVER") or "llama-server"
    if found := shutil.which(os.path.expanduser(name)):
        return os.path.abspath(found)
    raise Skip(f"{name} was not found: install llama.cpp and put llama-server on PATH, or give --llama-server PATH")


def _describe(path: Path) -> dict[str, Any]:
    return {"use_case": "text_generation", "parameters_m": path.stat().st_size / 1e6}  # each takes about a byte


class LlamaCppBackend(ServedBackend):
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
        found = self.try_device("", python, "veribench.benchmarks.llamacpp.trial:compute_with", program)
        yield (
            self.placed(found.detail or "", system, "Install a build of llama.cpp for your GPU")
            if found.state == "computes"
            else found
        )
