"""A load of requests on a server that is already running."""

import asyncio
import time
from typing import Any

from veribench.benchmarks.openai.api import base_of, identity, models_if_allowed, route_in
from veribench.benchmarks.serving import prompts
from veribench.benchmarks.serving.client import is_local
from veribench.benchmarks.serving.harness import ServingHarness
from veribench.benchmarks.serving.requester import Requester
from veribench.benchmarks.serving.stream import Address
from veribench.core.common.errors import Skip, UsageError, suggestion
from veribench.core.common.notices import Caution
from veribench.core.harness import build_base_parser, run_main
from veribench.core.process.credentials import headers_for, hidden, query_for
from veribench.core.schema import Ran, Spec
from veribench.utils.reports.text import first_few

NO_SUCH_MODEL = "no--such--model"  # no repository has two dashes in its name, so no server will download it
PAUSE_S = 1


class OpenAiServing(ServingHarness):
    framework = "openai"
    uses_foreign_server = True

    @classmethod
    def complete(cls, spec: Spec, script_args: list[str]) -> Spec:
        raise UsageError("this one does not run alone. Give benchmark.py the --server.")

    @property
    def route(self) -> str | None:
        return super().route or route_in(self.spec.server or "")

    def connect(self) -> Address:
        url = self.spec.server or ""
        if self.spec.power and not is_local(url):
            self.warnings.append(Caution.REMOTE_SERVER.saying("its power cannot be read from here"))
        return Address(base_of(url), self.spec.source, headers_for(url), query_for(url))

    async def check_the_model(self, requester: Requester) -> None:
        """An unlisted name may be a gateway's alias. It is one if the server treats a made-up name differently."""
        name, served = self.spec.source, requester.first_reply.model
        self._listed = models_if_allowed(self.spec.server or "")
        self._served = hidden(served[:200]) if served and served != name else None
        if self._listed.keys() & {name, f"{name}:latest"}:
            return
        text, tokens = prompts.story(prompts.SHORT), requester.dialect.trial_tokens
        other = await requester.send(text, tokens, True, time.perf_counter(), NO_SUCH_MODEL)
        if other.status != 200 and not other.refusal:  # it may only have been busy
            await asyncio.sleep(PAUSE_S)
            other = await requester.send(text, tokens, True, time.perf_counter(), NO_SUCH_MODEL)
        is_an_echo = other.model == NO_SUCH_MODEL
        if other.status != 200 and not other.refusal:
            detail = f"the server does not list {name}, and nothing shows whether it answers to any name"
            self.warnings.append(Caution.UNVERIFIED_LABEL.saying(detail))
        if other.status != 200 or other.model == name or (other.model != served and not is_an_echo):
            return
        if has := list(self._listed) or ([] if is_an_echo else list(filter(None, [self._served]))):
            raise Skip(
                f"the server answers to any name, and has {first_few(has, 5)}, not {name}.{suggestion(name, has)}"
            )
        self.warnings.append(
            Caution.UNVERIFIED_LABEL.saying("the server answers to any name, and does not tell its model")
        )

    def observe(self, model: Address, inputs: Any) -> Ran:
        ran = identity(self.spec.server or "", self.spec.source, self._listed)
        ran.model = self._served
        return ran


if __name__ == "__main__":
    run_main(OpenAiServing, build_base_parser(__doc__))
