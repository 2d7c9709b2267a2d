"""Planning for llama.cpp."""

import os
import shutil

from veribench.benchmarks.served import ServedBackend
from veribench.core.errors import Skip
from veribench.core.schema import Spec, System
from veribench.utils.config import ModelInfo


def find_server(spec: Spec) -> str:
    name = spec.server or os.environ.get("VERIBENCH_LLAMA_SERVER") or "llama-server"
    if found := shutil.which(os.path.expanduser(name)):
        return os.path.abspath(found)
    raise Skip(f"{name} was not found: install llama.cpp and put llama-server on PATH, or give --llama-server PATH")


class LlamaCppBackend(ServedBackend):
    axes = frozenset({"device", "threads", "batch_size", "llama_server"})
    server_option = "llama_server"

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        find_server(spec)
        return None
