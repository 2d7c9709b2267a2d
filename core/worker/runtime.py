"""What a round needs from the library that computes: a clock, a reading of what ran, a profile, and memory use."""

import contextlib
import cProfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from veribench.core.common.providers import CPU, device_of
from veribench.core.schema import Profile, Ran, Spec
from veribench.core.schema.profile import Work
from veribench.core.worker.profiling import median_by_name, operator_rows, profiled_calls


class Clock:
    """The host's monotonic clock, for work that is finished when the call returns."""

    name = "host"

    def start(self) -> int:
        """Start timing, and return the value to pass to `stop`."""
        return time.perf_counter_ns()

    def stop(self, started: int) -> float:
        """Return the milliseconds since `start()` returned `started`."""
        return (time.perf_counter_ns() - started) / 1e6


class SynchronisedClock(Clock):
    """The host's clock, read only after `synchronise()` has waited for the device to finish its work."""

    name = "synchronised"

    def __init__(self, synchronise: Callable[[], object]) -> None:
        self._synchronise = synchronise

    def start(self) -> int:
        self._synchronise()
        return time.perf_counter_ns()

    def stop(self, started: int) -> float:
        self._synchronise()
        return (time.perf_counter_ns() - started) / 1e6


def median_ms(clock: Clock, action: Callable[[], object]) -> float:
    """Return the median time of many calls of `action`."""
    samples = []
    for _ in profiled_calls():
        started = clock.start()
        action()
        samples.append(clock.stop(started))
    return median(samples)


def find_onnx_session(model: Any) -> Any:
    """Return the ONNX Runtime session that a script's model is or directly holds, or None."""
    if isinstance(model, Mapping):
        parts = list(model.values())
    else:
        parts = list(model if isinstance(model, list | tuple) else getattr(model, "__dict__", {}).values())
    return next((part for part in (model, *parts) if hasattr(type(part), "get_providers")), None)


class RuntimeAdapter:
    """The adapter between a round and the library that computes. Each library has a subclass.

    This base class serves plain Python, and can only read back an ONNX Runtime session that a script holds.
    """

    trace_suffix = ".prof"
    observed_work: Work | None = None  # of the step that `observe` last called, if it could be counted

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def device(self) -> Any:
        """Return the device, in the form that the library uses."""
        return self.spec.device

    def clock(self, events: bool) -> Clock:
        """Return a clock that waits for the device.

        `events` allows device events, which cover only a step that uses one stream.
        """
        return Clock()

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the step is always called, such as inference mode."""
        return contextlib.nullcontext()

    def observe(self, model: Any, step: Callable[[], object]) -> Ran:
        """Return what really runs, such as the precision and the device. It may call `step` once, untimed."""
        if not (session := find_onnx_session(model)):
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

    def profile(self, model: Any, inputs: Any, step: Callable[[], object], trace: Path | None) -> Profile:
        """Return a profile of `step`, and save its trace at `trace` if that is given.

        This base class uses Python's profiler, whose trace pstats and snakeviz can read.
        """
        calls = []
        for _ in profiled_calls():
            profiler = cProfile.Profile()
            profiler.runcall(step)
            functions = [(getattr(entry.code, "co_name", str(entry.code)), entry) for entry in profiler.getstats()]
            calls.append([(name, 1000 * entry.inlinetime) for name, entry in functions])
        if trace:
            profiler.dump_stats(trace)
        counts: Counter[str] = Counter()
        for name, entry in functions:
            counts[name] += entry.callcount
        call_ms = median_ms(Clock(), step)
        return Profile(operators=operator_rows(median_by_name(calls), counts, call_ms), compute_ms=call_ms)

    def size(self, model: Any) -> dict[str, float]:
        """Return the model's `parameters` and `weights_gb`, as far as they are known."""
        return {}

    def reset_peak(self) -> None:
        """Reset the device's peak memory, so that what the checks allocated is not counted."""

    def memory(self) -> dict[str, float]:
        """Return the library's metrics of peak device memory."""
        return {}
