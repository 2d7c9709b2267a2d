"""Declares the llama.cpp backend, and tells the planner which cells it can run."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.llamacpp.arguments import check_user_arguments, user_arguments
from veribench.benchmarks.serving.backend import ServedBackend
from veribench.core.common.errors import Skip
from veribench.core.common.precision import GGUF_TYPES
from veribench.core.schema import SERVING, Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import FileKind
from veribench.utils.options.script_args import join_words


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
    axes = frozenset(
        {"device", "threads", "batch_size", "precision", "llama_server"}
        | {"kv_cache", "flash_attention", "micro_batch", "server_args"}
    )
    precisions = GGUF_TYPES
    server_option = "llama_server"

    def uses_precisions(self, requested: Sequence[str]) -> bool:
        return any(name in GGUF_TYPES for name in requested)

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        """Keep a precision that llama-quantize makes. Any other one stands for the file as it is."""
        arguments = join_words([word for group in user_arguments(spec) for word in group])
        precision = spec.precision if spec.precision in GGUF_TYPES else "native"
        spec = super().adapt(spec, model, system, device_named)
        spec = spec.model_copy(update={"precision": precision, "server_args": arguments or None})
        check_user_arguments(spec)
        return spec

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        find_server(spec)
        if spec.kv_cache != "f16" and spec.flash_attention == "off":
            return f"llama.cpp cannot have a {spec.kv_cache} cache without flash attention"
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
