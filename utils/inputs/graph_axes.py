"""Follows an input's axes into a graph, as far as the first operator that takes one of them for the batch."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

MOST_STEPS = 200

Axes = list[int | None]  # for each axis of a tensor, which of the input's it is; None for one that the graph added


@dataclass(frozen=True)
class Passes:
    """An operator that hands an operand's axes on to `result`."""

    result: str
    rearrange: Callable[[Axes], Axes] = list


@dataclass(frozen=True)
class Batches:
    """An operator that takes `axis` of an operand for the batch."""

    axis: int
    rank: int | None = None  # it tells nothing of an operand of another rank
    batchless_rank: int | None = None  # but one of this rank is a single sample
    is_weak: bool = False  # it treats all rows alike, so they may also be steps in time


Use = Passes | Batches


def used_as_batch(name: str, rank: int, uses: Mapping[str, Sequence[Use]]) -> int | Literal["none"] | None:
    waiting: deque[tuple[str, Axes]] = deque([(name, list(range(rank)))])
    weakly: list[int | Literal["none"]] = []
    for _ in range(MOST_STEPS):
        if not waiting:
            break
        tensor, axes = waiting.popleft()
        for use in uses.get(tensor, ()):
            if isinstance(use, Passes):
                try:
                    waiting.append((use.result, use.rearrange(axes)))
                except IndexError:  # broadcasting on the way has changed the rank
                    continue
            elif 0 not in axes:  # the graph has dropped the first axis, and may take frames for samples
                return next(iter(weakly), None)
            elif (told := _told(use, axes)) is not None:
                if not use.is_weak:
                    return told
                weakly.append(told)
    return next(iter(weakly), None)


def _told(use: Batches, axes: Axes) -> int | Literal["none"] | None:
    if len(axes) == use.batchless_rank:
        return "none"
    if use.rank not in (None, len(axes)) or use.axis >= len(axes):
        return None
    return "none" if (axis := axes[use.axis]) is None else axis


def permuted(order: Sequence[int] | None) -> Callable[[Axes], Axes]:
    return lambda axes: [axes[axis] for axis in order] if order else axes[::-1]


def unsqueezed(places: Sequence[int]) -> Callable[[Axes], Axes]:
    def rearrange(axes: Axes) -> Axes:
        rank, rest = len(axes) + len(places), list(axes)
        added = {place % rank for place in places}
        return [None if axis in added else rest.pop(0) for axis in range(rank)]

    return rearrange


def squeezed(places: Sequence[int]) -> Callable[[Axes], Axes]:
    return lambda axes: [each for axis, each in enumerate(axes) if not {axis, axis - len(axes)} & set(places)]


def looked_up(axes: Axes) -> Axes:
    """Indices into a table of vectors."""
    return [*axes, None]
