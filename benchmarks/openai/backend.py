"""Planning for a server that is already running."""

from collections.abc import Iterator

from veribench.benchmarks.openai.api import base_of, models_if_allowed, models_on
from veribench.benchmarks.serving.backend import LOAD_OPTIONS, ServedBackend
from veribench.core.common.errors import Failure, Skip, UsageError, suggestion
from veribench.core.process.credentials import without_secrets
from veribench.core.schema import SERVING, Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo
from veribench.utils.reports.text import first_few


class OpenAiBackend(ServedBackend):
    title = "OpenAI-compatible server"
    workloads = {SERVING: "veribench.benchmarks.openai.serving"}
    loaders = ("openai",)
    axes = LOAD_OPTIONS | {"server"}
    server_option = "server"

    def begin_plan(self) -> None:
        self._listings: dict[str, dict[str, dict[str, object]]] = {}

    def models_at(self, server: str) -> list[str]:
        try:
            return list(models_on(server))
        except (Skip, Failure) as error:
            raise UsageError(f"{error}.") from error

    def identify(self, server: str) -> str:
        return base_of(server) + "".join(server.partition("#")[1:])

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        url = spec.server or ""
        try:
            listed = self._listings[url] = self._listings.get(url) or models_if_allowed(url)
        except Failure as error:
            return str(error)
        # llama-server answers to any name, with the one model that it has.
        is_unlisted = not listed.keys() & {spec.source, f"{spec.source}:latest"}
        if is_unlisted and any(each.get("owned_by") == "llamacpp" for each in listed.values()):
            return f"the server has {first_few(list(listed), 5)}, not {spec.source}.{suggestion(spec.source, listed)}"
        return super().skip_reason(spec, model, system)

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        """No request is sent, since it may be charged for."""
        if server:
            names = first_few(list(models_on(without_secrets(server))), 5) or "no model"
            yield Diagnosis(
                runtime=self.title, state="untried", detail=f"it lists {names}", remedy="Run it with --server"
            )
