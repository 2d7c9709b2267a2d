"""A large rise in memory, which a reader must hear of even where only speed is gated."""

from collections.abc import Iterator, Sequence

from veribench.core.analysis.definitions import METRICS
from veribench.core.analysis.readings import depends_on_isolation, read, split_direction
from veribench.core.schema import Result

LARGE_RISE = 1.25
SMALLEST_RISE_GB = 0.02


def memory_rises(before: Result, after: Result, gated: Sequence[str]) -> Iterator[str]:
    are_isolated_alike = len({round_.isolation for result in (before, after) for round_ in result.rounds}) <= 1
    chosen = {split_direction(request)[0] for request in gated}
    for name, metric in METRICS.items():
        if not metric.memory or name in chosen or (depends_on_isolation(name) and not are_isolated_alike):
            continue
        if name in before.metrics and (old := read(before, name)) and (new := read(after, name)):
            is_large = new.typical > max(LARGE_RISE * old.typical, old.typical + SMALLEST_RISE_GB)
            if is_large and min(new.values) > max(old.values):
                sizes = f"from {1000 * old.typical:,.0f} MB to {1000 * new.typical:,.0f} MB"
                yield f"its {metric.memory} is larger, {sizes}. That is not gated; --metric {name} would gate it"
