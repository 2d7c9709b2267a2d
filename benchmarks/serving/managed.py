"""A load on a server that another of our harnesses knows how to start, question and leave."""

from functools import cached_property
from typing import Any

from veribench.benchmarks.base.text_harness import TextHarness
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.harness import ServingHarness
from veribench.benchmarks.serving.stream import Address
from veribench.core.schema import Ran


class ManagedServing(ServingHarness):
    client: Client  # which `connect` sets

    def new_keeper(self) -> TextHarness:
        raise NotImplementedError

    @cached_property
    def keeper(self) -> Any:
        keeper = self.new_keeper()
        keeper.warnings = self.warnings
        return keeper

    def prepare(self) -> dict[str, Any]:
        return dict(self.keeper.prepare())

    def observe(self, model: Address, inputs: Any) -> Ran:
        return Ran.model_validate(self.keeper.observe(self.client, None))

    def foreign_gpu_gb(self) -> float | None:
        return self.keeper.foreign_gpu_gb()  # type: ignore[no-any-return]

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        return dict(self.keeper.memory(0))

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.keeper.close()
