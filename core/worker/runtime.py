"""What a round needs from the library that computes."""

import contextlib
import cProfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from veribench.core.common.providers import CPU, device_of
from veribench.core.schema import Operator, Profile, Ran, Spec

# MERGED: Clocks that wait for the device.


class Clock:
    """The host's monotonic clock, for work that is finished when the call returns."""

    name = "host"

    def start(self) -> int:
        return time.perf_counter_ns()

    def stop(self, started: int) -> float:
        """Milliseconds since `start()` returned `started`."""
        return (time.perf_counter_ns() - started) / 1e6


class SynchronisedClock(Clock):
    """The host's clock, read only once the device has nothing left to do."""

    name = "synchronised"

    def __init__(self, synchronise: Callable[[], object]) -> None:
        self._synchronise = synchronise

    def start(self) -> int:
        self._synchronise()
        return time.perf_counter_ns()

    def stop(self, started: int) -> float:
        self._synchronise()
        return (time.perf_counter_ns() - started) / 1e6


# MERGED: What every runtime's untimed profile pass shares.


SHOWN = 10
REPEATS = 5


def costliest(calls: Iterable[tuple[str, float, int]]) -> list[Operator]:
    """From each operator's name, own milliseconds and number of calls."""
    milliseconds: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, int] = defaultdict(int)
    for name, own_ms, count in calls:
        milliseconds[name] += own_ms
        counts[name] += count
    total = sum(milliseconds.values()) or 1
    ranked = sorted(milliseconds.items(), key=lambda item: -item[1])[:SHOWN]
    return [Operator(name=name, ms=ms, share=ms / total, calls=counts[name]) for name, ms in ranked if ms]


def median_ms(clock: Clock, action: Callable[[], object]) -> float:
    samples: list[float] = []
    while len(samples) < REPEATS and sum(samples) < 2000:
        started = clock.start()
        action()
        samples.append(clock.stop(started))
    return median(samples)


def session_in(model: Any) -> Any:
    """A script's own ONNX Runtime session: the model itself, or one of the things that it holds."""
    if isinstance(model, Mapping):
        parts = list(model.values())
    else:
        parts = list(model if isinstance(model, list | tuple) else getattr(model, "__dict__", {}).values())
    return next((each for each in (model, *parts) if hasattr(type(each), "get_providers")), None)


class Runtime:
    """Plain Python, of which nothing can be read back. Each library's runtime overrides this."""

    trace_suffix = ".prof"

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
        if not (session := session_in(model)):
            return Ran()
        provider = session.get_providers()[0]
        options = session.get_provider_options() if hasattr(session, "get_provider_options") else {}
        device = device_of(provider, int(options.get(provider, {}).get("device_id", 0)))
        # Only the CPU provider is sure to have taken the whole graph.
        return Ran(
            provider=provider,
            device=device,
            device_shares={"cpu": 1} if provider == CPU else None,
            evidence="configured",
        )

    def profile(self, inputs: Any, step: Callable[[], object], trace: Path | None) -> Profile:
        """Python's own profiler. `trace` gets its statistics, for pstats or snakeviz."""
        profiler = cProfile.Profile()
        profiler.runcall(step)
        if trace:
            profiler.dump_stats(trace)
        calls = (
            (getattr(e.code, "co_name", str(e.code)), 1000 * e.inlinetime, e.callcount) for e in profiler.getstats()
        )
        return Profile(operators=costliest(calls), compute_ms=median_ms(Clock(), step))

    def size(self, model: Any) -> dict[str, float]:
        """`parameters` and `weights_gb`, as far as they are known."""
        return {}

    def reset_peak(self) -> None:
        """Forget the memory that the checks took."""

    def memory(self) -> dict[str, float]:
        return {}
