"""When warm-up ends, and when the timed loop ends."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

# Milliseconds, the output, and any named timings that belong to the same sample.
Sample = tuple[float, Any, dict[str, list[float]] | None]

WINDOW_SAMPLES = 3
WINDOW_MS = 40
SETTLED_WITHIN = 0.05
WARMUP_CAP_MS = 2000
MAX_WINDOW_SAMPLES = 200
MAX_SAMPLES = 100_000


def warm_up(sample: Callable[[], Sample], count: int | None) -> tuple[list[float], bool | None]:
    """The warm-up's samples, and whether they settled (None where that was not judged).

    They have settled once a window is no longer clearly faster than the one before.
    """
    if count is not None:
        return [sample()[0] for _ in range(count)], None
    samples: list[float] = []
    medians: list[float] = []
    window: list[float] = []
    while sum(samples) < WARMUP_CAP_MS:
        window.append(sample()[0])
        samples.append(window[-1])
        if len(window) >= MAX_WINDOW_SAMPLES or (len(window) >= WINDOW_SAMPLES and sum(window) >= WINDOW_MS):
            medians.append(median(window))
            window = []
            if len(medians) > 1 and medians[-1] >= medians[-2] * (1 - SETTLED_WITHIN):
                return samples, True
    return samples, False if len(medians) > 1 else None


@dataclass
class Recording:
    """The timed samples of a round, which may be taken in several slices."""

    samples_ms: list[float] = field(default_factory=list)
    series: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    last_output: Any = None

    def record(
        self,
        sample: Callable[[], Sample],
        at_least: int,
        seconds: float,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Take `at_least` samples, and go on until `seconds` have passed."""
        samples = self.samples_ms
        fewest, most = len(samples) + at_least, len(samples) + max(at_least, MAX_SAMPLES)
        collecting = gc.isenabled()
        gc.disable()
        try:
            deadline = now() + seconds
            while len(samples) < fewest or (now() < deadline and len(samples) < most):
                # Held over the next call, the last output would double its share of peak memory.
                self.last_output = None
                milliseconds, self.last_output, series = sample()
                samples.append(milliseconds)
                if series:
                    for name, values in series.items():
                        self.series[name].extend(values)
        finally:
            if collecting:
                gc.enable()
