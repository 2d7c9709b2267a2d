"""Planning for Ollama."""

from typing import Any

from veribench.benchmarks.ollama.api import not_pulled, pulled_models
from veribench.benchmarks.serving.backend import ServedBackend
from veribench.core.errors import Failure, Skip
from veribench.core.schema import Download, Spec, System
from veribench.utils.config import ModelInfo


class OllamaBackend(ServedBackend):
    title = "Ollama"
    workloads = {"text_generation": "veribench.benchmarks.ollama.text_generation"}
    params = {"text_generation": {"gpu_layers": "count"}}
    loaders = ("ollama",)
    # No batch size: whether requests run side by side is a setting of the server that cannot be read.
    axes = frozenset({"device", "threads", "pull"})

    def begin_plan(self) -> None:
        self._listing: dict[str, Any] | Exception | None = None

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if self._listing is None:
            try:
                self._listing = pulled_models()
            except (Skip, Failure) as error:
                self._listing = error
        if isinstance(self._listing, Exception):  # a server that misbehaves is for the round to FAIL
            return str(self._listing) if isinstance(self._listing, Skip) else None
        if spec.source.lower() in self._listing:
            return None
        if spec.pull and spec.downloads != "all":
            return f"{spec.source} is not on the server, and --downloads {spec.downloads} rules out pulling it"
        return None if spec.pull else not_pulled(spec.source, self._listing)

    def downloads(self, spec: Spec, model: ModelInfo) -> list[Download]:
        if isinstance(self._listing, dict) and spec.source.lower() not in self._listing:
            return [Download(name=spec.source, size_gb=model.download_mb and model.download_mb / 1000)]
        return []
