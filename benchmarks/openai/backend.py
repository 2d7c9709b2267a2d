"""Declares the backend for --server, and tells the planner which cells it can run."""

from collections.abc import Iterator

from veribench.benchmarks.openai.api import base_url, list_models, list_models_if_allowed
from veribench.benchmarks.serving.backend import LOAD_OPTIONS, ServedBackend
from veribench.core.common.errors import Failure, Skip, UsageError, did_you_mean
from veribench.core.process.credentials import without_secrets
from veribench.core.schema import SERVING, Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo
from veribench.utils.reports.text import first_few


class OpenAiBackend(ServedBackend):
    """Puts loads on a server that is already running."""

    title = "OpenAI-compatible server"
    workloads = {SERVING: "veribench.benchmarks.openai.serving"}
    loaders = ("openai",)
    axes = LOAD_OPTIONS | {"server"}
    server_option = "server"

    def begin_plan(self) -> None:
        self._listings: dict[str, dict[str, dict[str, object]]] = {}

    def list_server_models(self, server: str) -> list[str]:
        try:
            return list(list_models(server))
        except (Skip, Failure) as error:
            raise UsageError(f"{error}.") from error

    def canonical_url(self, server: str) -> str:
        return base_url(server) + "".join(server.partition("#")[1:])

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        url = spec.server or ""
        try:
            listed = self._listings[url] = self._listings.get(url) or list_models_if_allowed(url)
        except Failure as error:
            return str(error)
        # llama-server answers to any name, with the one model that it has.
        is_unlisted = not listed.keys() & {spec.source, f"{spec.source}:latest"}
        if is_unlisted and any(entry.get("owned_by") == "llamacpp" for entry in listed.values()):
            return f"the server has {first_few(list(listed), 5)}, not {spec.source}.{did_you_mean(spec.source, listed)}"
        return super().skip_reason(spec, model, system)

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        """List the server's models. No completion is requested, since it may cost money."""
        if server:
            names = first_few(list(list_models(without_secrets(server))), 5) or "no model"
            yield Diagnosis(
                runtime=self.title, state="untried", detail=f"it lists {names}", remedy="Run it with --server"
            )
