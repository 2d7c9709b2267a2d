"""Declares the Ollama backend, and tells the planner which cells it can run."""

import re
from collections.abc import Iterator
from typing import Any

from veribench.benchmarks.ollama.api import connect, listed_name, models_at, not_pulled_message, pulled_models
from veribench.benchmarks.serving.backend import ServedBackend
from veribench.benchmarks.serving.client import is_local
from veribench.core.common.errors import Failure, Skip
from veribench.core.schema import SERVING, Download, Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo

TRIAL_TIMEOUT_S = 120
FIRST_VERSION_WITH_MAIN_GPU = (0, 30)


def _why_gpu_cannot_be_chosen(spec: Spec, system: System) -> str | None:
    """Return why the server cannot be made to use the cell's GPU, or None if it can."""
    client, gpus = connect(), len(system.gpus) + len(system.unused_gpus)
    if is_local(client.url) and spec.device_index >= max(1, gpus):
        return f"there is no {spec.device} here"
    if is_local(client.url) and gpus <= 1:
        return None
    try:
        version = str(client.json("/api/version").get("version"))
    except Failure:
        return None  # The round will FAIL with the server's error.
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= FIRST_VERSION_WITH_MAIN_GPU:
        return None
    return f"Ollama {version} cannot be told which GPU to use. Update it to 0.30, or leave out --device"


class OllamaBackend(ServedBackend):
    """Runs the models of an Ollama server."""

    title = "Ollama"
    workloads = {
        "text_generation": "veribench.benchmarks.ollama.text_generation",
        SERVING: "veribench.benchmarks.ollama.serving",
    }
    params = {"text_generation": {"gpu_layers": "count", "draft_tokens": "count"}}
    loaders = ("ollama",)
    # No batch size: whether requests run side by side is a setting of the server that cannot be read.
    axes = frozenset({"device", "threads", "pull"})

    def begin_plan(self) -> None:
        self._listing: dict[str, Any] | Exception | None = None

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        """Leave out the device and threads for a load, since OpenAI's protocol has no field for them."""
        return super().axes_for(model) - ({"device", "threads"} if model.use_case == SERVING else set())

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if refusal := super().skip_reason(spec, model, system):
            return refusal
        if self._listing is None:
            try:
                self._listing = pulled_models()
            except (Skip, Failure) as error:
                self._listing = error
        if isinstance(self._listing, Exception):  # A server that misbehaves makes the round FAIL.
            return str(self._listing) if isinstance(self._listing, Skip) else None
        if spec.device_kind == "cuda" and (refusal := _why_gpu_cannot_be_chosen(spec, system)):
            return refusal
        if listed_name(spec.source) in self._listing:
            return None
        if spec.pull and spec.downloads != "all":
            return f"{spec.source} is not on the server, and --downloads {spec.downloads} rules out pulling it"
        return None if spec.pull else not_pulled_message(spec.source, self._listing)

    def downloads(self, spec: Spec, model: ModelInfo) -> list[Download]:
        if isinstance(self._listing, dict) and listed_name(spec.source) not in self._listing:
            return [Download(name=spec.source, size_gb=model.download_mb and model.download_mb / 1000)]
        return []

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        """Generate one token with a model that is loaded, or else with the smallest, which is then unloaded."""
        pulled, client = pulled_models(), connect(TRIAL_TIMEOUT_S)
        loaded = models_at(client, "/api/ps")
        local = [name for name, model in pulled.items() if not model.get("remote_host")]
        cheapest_first = sorted(local, key=lambda name: (name not in loaded, pulled[name].get("size", 0)))
        text_models = (
            n
            for n in cheapest_first
            if "completion" in client.json("/api/show", {"model": n}).get("capabilities", ["completion"])
        )
        if not (name := next(text_models, None)):
            yield Diagnosis(
                runtime=self.title, state="untried", detail="it has no model", remedy="Run `ollama pull smollm2:135m`"
            )
            return
        try:
            client.json(
                "/api/generate", {"model": name, "prompt": "1, 2,", "stream": False, "options": {"num_predict": 1}}
            )
            on_a_gpu = models_at(client, "/api/ps").get(name, {}).get("size_vram")
        finally:
            if name not in loaded:
                client.request("/api/generate", {"model": name, "keep_alive": 0})
        yield self.diagnose_device(
            "gpu" if on_a_gpu else "cpu", system, "See why in the log of `ollama serve`", f"with {name}"
        )
