"""A load of requests on a server that is already running."""

from typing import Any

from veribench.benchmarks.openai.api import base_of, identity, route_in
from veribench.benchmarks.serving.client import is_local
from veribench.benchmarks.serving.harness import ServingHarness
from veribench.benchmarks.serving.stream import Address
from veribench.core.credentials import headers_for, query_for
from veribench.core.errors import UsageError
from veribench.core.harness import build_base_parser, run_main
from veribench.core.notices import Caution
from veribench.core.schema import Ran, Spec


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

    def observe(self, model: Address, inputs: Any) -> Ran:
        return identity(self.spec.server or "", self.spec.source)


if __name__ == "__main__":
    run_main(OpenAiServing, build_base_parser(__doc__))
