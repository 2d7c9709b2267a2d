"""Puts a load on a server that a text generation harness starts, inspects and stops."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

from veribench.benchmarks.base.text_harness import TextHarness
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.harness import ServingHarness
from veribench.benchmarks.serving.stream import Endpoint
from veribench.core.schema import Ran


class ManagedServing(ServingHarness):
    """A load on a server whose life is managed by the backend's text generation harness."""

    client: Client  # `connect` must set it.

    @abstractmethod
    def new_manager(self) -> TextHarness:
        """Return a new text generation harness for the same model and server."""

    @cached_property
    def manager(self) -> Any:
        """Return the text generation harness that manages the server. Its warnings count as this cell's."""
        harness = self.new_manager()
        harness.warnings = self.warnings
        return harness

    def prepare(self) -> dict[str, Any]:
        return dict(self.manager.prepare())

    def observe(self, model: Endpoint, inputs: Any) -> Ran:
        return Ran.model_validate(self.manager.observe(self.client, None))

    def external_server_gpu_gb(self) -> float | None:
        return self.manager.external_server_gpu_gb()  # type: ignore[no-any-return]

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        return dict(self.manager.memory(0))

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.manager.close()
