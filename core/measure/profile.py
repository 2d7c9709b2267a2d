"""What every runtime's untimed profile pass shares."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median

from veribench.core.measure.clock import Clock
from veribench.core.schema import Operator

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
