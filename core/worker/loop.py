"""The warm-up and the timed loop, and the rules for when each ends."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

# A sample is its milliseconds, its output, and any named timings that were taken with it.
Sample = tuple[float, Any, dict[str, list[float]] | None]

# Warm-up compares windows of samples. A window ends once it has both this many samples and this much time.
WINDOW_SAMPLES = 3
WINDOW_MS = 40
SETTLED_WITHIN = 0.05
WARMUP_CAP_MS = 2000
TRIAL_WARMUP_CAP_MS = 150
MAX_WINDOW_SAMPLES = 200
MAX_SAMPLES = 100_000


def warm_up(
    sample: Callable[[], Sample], count: int | None, cap_ms: float = WARMUP_CAP_MS
) -> tuple[list[float], bool | None]:
    """Run the warm-up, and return its timings and whether they settled.

    With a `count`, it takes exactly that many samples. Otherwise it goes on until a window of samples is no longer
    clearly faster than the one before, or for `cap_ms`. Whether they settled is None if it was not judged.
    """
    if count is not None:
        return [sample()[0] for _ in range(count)], None
    samples: list[float] = []
    medians: list[float] = []
    window: list[float] = []
    while sum(samples) < cap_ms:
        window.append(sample()[0])
        samples.append(window[-1])
        if len(window) >= MAX_WINDOW_SAMPLES or (len(window) >= WINDOW_SAMPLES and sum(window) >= WINDOW_MS):
            medians.append(median(window))
            window = []
            if len(medians) > 1 and medians[-1] >= medians[-2] * (1 - SETTLED_WITHIN):
                return samples, True
    return samples, False if len(medians) > 1 else None


@dataclass
class TimedSamples:
    """The timed samples of a round, which may be taken in several slices."""

    samples_ms: list[float] = field(default_factory=list)
    series: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    last_output: Any = None
    cpu_s: float = 0  # of all the process's threads, during the calls and between them

    def record(
        self,
        sample: Callable[[], Sample],
        at_least: int,
        seconds: float,
        now: Callable[[], float] = time.perf_counter,
        multiple_of: int = 1,
        cpu_now: Callable[[], float] = time.process_time,
    ) -> None:
        """Take `at_least` more samples, and go on until `seconds` have passed, with garbage collection off.

        It then goes on until the number of samples is a multiple of `multiple_of`.
        """
        samples = self.samples_ms
        min_count, max_count = len(samples) + at_least, len(samples) + max(at_least, MAX_SAMPLES)
        gc_was_enabled = gc.isenabled()
        gc.disable()
        cpu_at_start = cpu_now()
        try:
            deadline = now() + seconds
            while (
                len(samples) < min_count
                or (now() < deadline and len(samples) < max_count)
                or len(samples) % multiple_of
            ):
                # Holding the last output during the next call would count it twice in peak memory.
                self.last_output = None
                milliseconds, self.last_output, series = sample()
                samples.append(milliseconds)
                if series:
                    for name, values in series.items():
                        self.series[name].extend(values)
        finally:
            self.cpu_s += cpu_now() - cpu_at_start
            if gc_was_enabled:
                gc.enable()
