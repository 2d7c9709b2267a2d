"""Spaces the timed calls evenly, for --rate, so that the model runs with cold caches and sleeping threads."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from veribench.core.analysis.metrics.definitions import EACH_PASS
from veribench.core.schema import Figure
from veribench.core.worker.loop import Sample

MEDIAN_LATENCY = Figure(kind="time", unit="ms", percentile=50, gated=True)


class Pacer:
    """Makes each call when it is due, and counts its latency from then.

    A call that is late does not move the schedule, so the calls behind it wait in a queue, as requests would. `clock`
    has the functions `perf_counter`, `process_time` and `sleep`.
    """

    def __init__(self, sample: Callable[[], Sample], rate: float, clock: Any = time) -> None:
        self._sample = sample
        self._clock = clock
        self._period_s = 1 / rate
        self._calls = self._missed = 0
        self._busy_ms = self._cpu_s = 0.0

    @contextlib.contextmanager
    def schedule(self) -> Iterator[Callable[[], Sample]]:
        """Yield a function that makes the next call of a new schedule, and add up the CPU time that is used meanwhile.

        The first call is due one period from now, so that it too follows a pause. The CPU time is that of all the
        process's threads, during the calls and between them.
        """
        self._due, cpu_at_start = self._clock.perf_counter() + self._period_s, self._clock.process_time()
        yield self._sample_when_due
        self._cpu_s += self._clock.process_time() - cpu_at_start

    def _sample_when_due(self) -> Sample:
        """Wait until the next call is due, make it, and return its sample with any lateness added."""
        clock = self._clock
        # It sleeps and never spins, since spinning would keep the core awake and count as the model's CPU time.
        while (wait_s := self._due - clock.perf_counter()) > 0:
            clock.sleep(wait_s)
        late_ms = -1000 * wait_s
        milliseconds, output, series = self._sample()
        self._due += self._period_s
        self._calls += 1
        self._busy_ms += milliseconds
        self._missed += late_ms + milliseconds > 1000 * self._period_s
        if series and "ttft" in series:
            series = series | {"ttft": [late_ms + ms for ms in series["ttft"]]}
        return late_ms + milliseconds, output, series

    def metrics(self, is_served: bool) -> dict[str, float]:
        """Return the metrics of the calls so far. If a server did the work, this process's CPU time is left out."""
        cpu = {} if is_served else {"cpu_ms_per_call": 1000 * self._cpu_s / self._calls}
        return cpu | {
            "missed_deadlines_percent": 100 * self._missed / self._calls,
            "busy_percent": 100 * self._busy_ms / self._calls / (1000 * self._period_s),
        }


def paced_figures(figures: Mapping[str, Figure]) -> dict[str, Figure]:
    """Return the figures of a paced cell, given those that its harness has in a tight loop.

    A paced call's latency includes its wait, so no throughput follows from it, and no prefill speed from its first
    token. The figures of other series, such as the speed of decoding, still hold.
    """
    kept = {
        name: figure
        for name, figure in figures.items()
        if figure.series not in (None, EACH_PASS) and (figure.series, figure.kind) != ("ttft", "rate")
    }
    return {"latency_p50_ms": MEDIAN_LATENCY} | kept
