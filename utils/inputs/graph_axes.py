"""Follows an input's axes through a graph, up to the first operator that treats one of them as the batch."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

MAX_STEPS = 200

Axes = list[int | None]  # For each axis of a tensor, the input's axis that it came from; None if the graph added it.


@dataclass(frozen=True)
class ForwardsAxes:
    """An operator that passes the axes of its operand on to the tensor `result`, possibly rearranged."""

    result: str
    rearrange: Callable[[Axes], Axes] = list


@dataclass(frozen=True)
class UsesBatchAxis:
    """An operator that treats `axis` of its operand as the batch."""

    axis: int
    rank: int | None = None  # An operand of any other rank shows nothing,
    batchless_rank: int | None = None  # except that one of this rank is a single sample.
    is_weak: bool = False  # It treats all rows alike, so they may also be time steps.


TensorUse = ForwardsAxes | UsesBatchAxis


def find_batch_axis(name: str, rank: int, uses: Mapping[str, Sequence[TensorUse]]) -> int | Literal["none"] | None:
    """Return the axis of an input that the graph treats as the batch.

    `uses` lists what is done with each tensor. The result is "none" if the input is a single sample, and None if the
    graph does not show it.
    """
    waiting: deque[tuple[str, Axes]] = deque([(name, list(range(rank)))])
    weak_evidence: list[int | Literal["none"]] = []
    for _ in range(MAX_STEPS):
        if not waiting:
            break
        tensor, axes = waiting.popleft()
        for use in uses.get(tensor, ()):
            if isinstance(use, ForwardsAxes):
                try:
                    waiting.append((use.result, use.rearrange(axes)))
                except IndexError:  # Broadcasting on the way has changed the rank.
                    continue
            elif 0 not in axes:  # The graph has dropped the first axis, and may treat frames as samples.
                return next(iter(weak_evidence), None)
            elif (axis := _batch_axis_of(use, axes)) is not None:
                if not use.is_weak:
                    return axis
                weak_evidence.append(axis)
    return next(iter(weak_evidence), None)


def _batch_axis_of(use: UsesBatchAxis, axes: Axes) -> int | Literal["none"] | None:
    """Return the axis of the input that this operator treats as the batch, "none", or None if it shows nothing."""
    if len(axes) == use.batchless_rank:
        return "none"
    if use.rank not in (None, len(axes)) or use.axis >= len(axes):
        return None
    axis = axes[use.axis]
    return "none" if axis is None else axis


def permuted(order: Sequence[int] | None) -> Callable[[Axes], Axes]:
    """Return the rearrangement that a transpose makes. Without an order, it reverses the axes."""
    return lambda axes: [axes[axis] for axis in order] if order else axes[::-1]


def unsqueezed(places: Sequence[int]) -> Callable[[Axes], Axes]:
    """Return the rearrangement that inserts new axes at these places."""

    def rearrange(axes: Axes) -> Axes:
        rank, rest = len(axes) + len(places), list(axes)
        added = {place % rank for place in places}
        return [None if axis in added else rest.pop(0) for axis in range(rank)]

    return rearrange


def squeezed(places: Sequence[int]) -> Callable[[Axes], Axes]:
    """Return the rearrangement that removes the axes at these places."""
    return lambda axes: [source for axis, source in enumerate(axes) if not {axis, axis - len(axes)} & set(places)]


def after_embedding_lookup(axes: Axes) -> Axes:
    """Return the axes after an embedding lookup, which adds one at the end."""
    return [*axes, None]
