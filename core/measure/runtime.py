"""What a round needs from the library that computes."""

import contextlib
from collections.abc import Callable
from typing import Any

from veribench.core.measure.clock import Clock
from veribench.core.schema import Ran, Spec


class Runtime:
    """Plain Python, of which nothing can be read back. Each library's runtime overrides this."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def device(self) -> Any:
        return self.spec.device

    def clock(self, events: bool) -> Clock:
        """`events`: the step keeps to one stream, so device events bracket all of it."""
        return Clock()

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Entered around every call of the step."""
        return contextlib.nullcontext()

    def observe(self, model: Any, step: Callable[[], object]) -> Ran:
        """What really executes. May call `step` once, untimed."""
        return Ran()

    def size(self, model: Any) -> dict[str, float]:
        """`parameters` and `weights_gb`, as far as they are known."""
        return {}

    def reset_peak(self) -> None:
        """Forget the memory that the checks took."""

    def memory(self) -> dict[str, float]:
        return {}
