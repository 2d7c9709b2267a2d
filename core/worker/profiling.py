"""Builds a profile from many calls: the median of each operator and layer, in rows that add up to a call's time."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from veribench.core.schema import Operator, Profile
from veribench.core.schema.profile import UNATTRIBUTED, Layer

MIN_CALLS, MAX_CALLS = 5, 40
ENOUGH_S = 1  # After this long, MIN_CALLS are enough.
LONGEST_S = 20  # After this long, any number of calls is.
MAX_OPERATORS = 30
OTHER_OPERATORS = "(other operators)"
NOTICEABLE_SHARE = 0.01

# The name and the milliseconds of everything that ran in one call, in order. A name may come several times.
CallTimes = Iterable[tuple[str, float]]


class GraphCall(NamedTuple):
    """One profiled call of a graph."""

    nodes: list[tuple[str, str, float]]  # the name, the operator and the milliseconds of each node, in order
    ms: float  # of the whole call


def profiled_calls() -> Iterator[int]:
    """Yield a number for each call to profile, for as long as more calls are worth their time."""
    started = time.monotonic()
    for number in range(MAX_CALLS):
        if number and time.monotonic() - started > (ENOUGH_S if number >= MIN_CALLS else LONGEST_S):
            return
        yield number


def median_by_name(calls: Iterable[CallTimes]) -> dict[str, float]:
    """Return the median over the calls of each name's total time, in the order in which the names first ran."""
    totals = []
    for call in calls:
        total: defaultdict[str, float] = defaultdict(float)
        for name, ms in call:
            total[name] += ms
        totals.append(total)
    names = dict.fromkeys(name for total in totals for name in total)
    return {name: median(total.get(name, 0) for total in totals) for name in names}


def with_remainder(times: CallTimes, call_ms: float) -> list[tuple[str, float]]:
    """Return one profiled call's times, and then the part of the whole call that none of them covers."""
    times = list(times)
    return [*times, (UNATTRIBUTED, max(0, call_ms - sum(ms for _, ms in times)))]


def _fit_to_call(times: Mapping[str, float], call_ms: float | None) -> dict[str, float]:
    """Return rows that add up to `call_ms`, the time of a call without a profiler, with any remainder last.

    A profiler slows what it watches, mostly between the rows. So the remainder is at most what `call_ms` leaves over.
    """
    rows = {name: ms for name, ms in times.items() if name != UNATTRIBUTED}
    total = sum(rows.values())
    if not call_ms or not total:
        return rows
    remainder = min(times.get(UNATTRIBUTED, 0), call_ms - total)
    if remainder > NOTICEABLE_SHARE * call_ms:
        rows[UNATTRIBUTED] = remainder
    return {name: ms * call_ms / sum(rows.values()) for name, ms in rows.items()}


def operator_rows(times: Mapping[str, float], counts: Mapping[str, int], call_ms: float | None) -> list[Operator]:
    """Return the slowest operator types, then the others as one row, then the rest of `call_ms` if that is given."""
    ranked = sorted((item for item in times.items() if item[0] != UNATTRIBUTED), key=lambda item: -item[1])
    rows, others = dict(ranked[:MAX_OPERATORS]), dict(ranked[MAX_OPERATORS:])
    counts = {**counts, OTHER_OPERATORS: sum(counts.get(name, 0) for name in others)}
    rows = _fit_to_call(
        rows | {OTHER_OPERATORS: sum(others.values()), UNATTRIBUTED: times.get(UNATTRIBUTED, 0)}, call_ms
    )
    total = sum(rows.values())
    return [
        Operator(name=name, ms=ms, share=ms / total, calls=counts.get(name, 0)) for name, ms in rows.items() if ms > 0
    ]


def layer_rows(
    times: Mapping[str, float], call_ms: float, fused: Mapping[str, list[str]] | None = None
) -> list[Layer] | None:
    """Return a row for each layer, or None if there are not even two to tell apart."""
    if len(times.keys() - {UNATTRIBUTED}) < 2:
        return None
    rows = _fit_to_call(times, call_ms)
    return [Layer(name=name, ms=float(f"{ms:.4g}"), fused=(fused or {}).get(name) or None) for name, ms in rows.items()]


def profile_of_nodes(
    calls: Sequence[GraphCall],
    call_ms: float,
    name_layers: Callable[[list[str]], Mapping[str, list[str]]] | None,
) -> Profile:
    """Return the profile of a graph, given its profiled calls and the time of a call without the profiler.

    `name_layers` maps the nodes' names to their layers, with the main one first. It is None if the times are only
    those of launching the nodes, which neither add up to the call nor show which layer is slow.
    """
    by_operator = median_by_name(
        with_remainder(((operator, ms) for _, operator, ms in call.nodes), call.ms) for call in calls
    )
    counts = Counter(operator for _, operator, _ in calls[-1].nodes)
    if not name_layers:
        return Profile(operators=operator_rows(by_operator, counts, None), compute_ms=call_ms, times_launches=True)
    layers = name_layers(list(dict.fromkeys(name for call in calls for name, _, _ in call.nodes)))
    times = median_by_name(
        with_remainder(((layers[name][0], ms) for name, _, ms in call.nodes), call.ms) for call in calls
    )
    fused: defaultdict[str, list[str]] = defaultdict(list)
    for main, *others in layers.values():
        fused[main] += [name for name in others if name not in fused[main]]
    return Profile(
        operators=operator_rows(by_operator, counts, call_ms),
        layers=layer_rows(times, call_ms, fused),
        compute_ms=call_ms,
    )
