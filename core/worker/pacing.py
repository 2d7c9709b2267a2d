"""Spaces the timed calls evenly, for --rate, so that the model runs with cold caches and sleeping threads."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from veribench.core.analysis.metrics.definitions import EACH_PASS
from veribench.core.schema import Figure
from veribench.core.worker.loop import Sample

MEDIAN_LATENCY = Figure(kind="time", unit="ms", percentile=50, gated=True)


class Pacer:
    """Makes each call when it is due, and counts its latency from then.

    A call that is late does not move the schedule, so the calls behind it wait in a queue, as requests would. `clock`
    has the functions `perf_counter` and `sleep`.
    """

    def __init__(self, sample: Callable[[], Sample], rate: float, clock: Any = time) -> None:
        self._sample = sample
        self._clock = clock
        self._period_s = 1 / rate
        self._calls = self._missed = 0
        self._busy_ms = 0.0

    def schedule(self) -> Callable[[], Sample]:
        """Return a function that makes the next call of a new schedule.

        The first call is due one period from now, so that it too follows a pause.
        """
        self._due = self._clock.perf_counter() + self._period_s
        return self._sample_when_due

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

    def metrics(self) -> dict[str, float]:
        """Return the metrics of the calls so far."""
        return {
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
