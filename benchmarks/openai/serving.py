"""Puts a load of requests on an OpenAI-compatible server that is already running."""

import asyncio
import time
from typing import Any

from veribench.benchmarks.openai.api import base_url, identify_server, list_models_if_allowed, route_in
from veribench.benchmarks.serving import prompts
from veribench.benchmarks.serving.client import is_local
from veribench.benchmarks.serving.harness import ServingHarness
from veribench.benchmarks.serving.requester import Requester
from veribench.benchmarks.serving.stream import Endpoint
from veribench.core.common.errors import Skip, UsageError, did_you_mean
from veribench.core.common.notices import WarningKind
from veribench.core.harness import build_base_parser, run_main
from veribench.core.process.credentials import auth_headers, query_parameters, redact_secrets
from veribench.core.schema import Ran, Spec
from veribench.utils.reports.text import first_few

NO_SUCH_MODEL = "no--such--model"  # No hub repository has two dashes in its name, so no server will download it.
PAUSE_S = 1


class OpenAiServing(ServingHarness):
    """Measures the server that --server names."""

    framework = "openai"
    uses_external_server = True

    @classmethod
    def complete_spec(cls, spec: Spec, script_args: list[str]) -> Spec:
        raise UsageError("this workload does not run alone. Use benchmark.py with --server.")

    @property
    def route(self) -> str | None:
        return super().route or route_in(self.spec.server or "")

    def connect(self) -> Endpoint:
        url = self.spec.server or ""
        if self.spec.power and not is_local(url):
            self.warnings.append(WarningKind.REMOTE_SERVER.message("its power cannot be read from here"))
        return Endpoint(base_url(url), self.spec.source, auth_headers(url), query_parameters(url))

    async def check_model_name(self, requester: Requester) -> None:
        """Raise Skip if the server would answer with another model than the one that was asked for.

        A name that it does not list may be a gateway's alias. That is so if it treats a made-up name differently.
        """
        name, served = self.spec.source, requester.first_reply.model
        self._listed = list_models_if_allowed(self.spec.server or "")
        self._served = redact_secrets(served[:200]) if served and served != name else None
        if self._listed.keys() & {name, f"{name}:latest"}:
            return
        text, tokens = prompts.story_prompt(prompts.SHORT_PROBE_WORDS), requester.request_format.probe_tokens
        made_up_reply = await requester.send(text, tokens, True, time.perf_counter(), NO_SUCH_MODEL)
        if made_up_reply.status != 200 and not made_up_reply.refusal:  # It may only have been busy.
            await asyncio.sleep(PAUSE_S)
            made_up_reply = await requester.send(text, tokens, True, time.perf_counter(), NO_SUCH_MODEL)
        is_an_echo = made_up_reply.model == NO_SUCH_MODEL
        if made_up_reply.status != 200 and not made_up_reply.refusal:
            detail = f"the server does not list {name}, and nothing shows whether it answers to any name"
            self.warnings.append(WarningKind.UNVERIFIED_LABEL.message(detail))
        if (
            made_up_reply.status != 200
            or made_up_reply.model == name
            or (made_up_reply.model != served and not is_an_echo)
        ):
            return
        available = list(self._listed)
        if not available and self._served and not is_an_echo:
            available = [self._served]
        if available:
            hint = did_you_mean(name, available)
            raise Skip(f"the server answers to any name, and has {first_few(available, 5)}, not {name}.{hint}")
        self.warnings.append(
            WarningKind.UNVERIFIED_LABEL.message("the server answers to any name, and does not report its model")
        )

    def observe(self, model: Endpoint, inputs: Any) -> Ran:
        ran = identify_server(self.spec.server or "", self.spec.source, self._listed)
        ran.model = self._served
        return ran


if __name__ == "__main__":
    run_main(OpenAiServing, build_base_parser(__doc__))
