"""Which axis of each input is the batch. Throughput is the batch over the time, so a wrong one is a wrong figure."""

import re
from typing import Literal

from veribench.core.common.errors import Unplannable
from veribench.core.schema import BATCH, BatchAxis
from veribench.utils.inputs.model_input import ModelInput

NAMES_THE_BATCH = re.compile(r"(b|bs|bsz|[^-+*/]*batch[^-+*/]*)", re.IGNORECASE)
NAMES_A_SEQUENCE = re.compile(r"seq|time|frame|sample|token|len|phoneme|step|duration|^[tls]$", re.IGNORECASE)
NAMES_A_PART = re.compile(r"height|width|^[hw]$|box|point|node|edge|anchor|detection", re.IGNORECASE)

Told = int | Literal["none"] | None


def with_batch_axes(inputs: list[ModelInput], chosen: BatchAxis | None) -> list[ModelInput]:
    """An input whose shape is not known yet is left alone."""
    shaped = [each for each in inputs if each.shape]
    for each in shaped:
        if chosen is not None and (typed := _typed(each)) not in (None, chosen):
            raise Unplannable(
                f"--batch-axis is {chosen}, but the shape of {each.name or 'the input'} has B at {typed}."
            )
    if chosen == "none" or not shaped:
        return inputs
    leader, axis, is_a_guess = _leader(shaped, chosen)

    def axis_of(each: ModelInput) -> int | None:
        found = axis if each is leader else _axis_beside(each, leader, axis, chosen)
        if found is not None and (each.shape or [])[found] == 0:
            raise Unplannable(f"axis {found} of {each.name or 'the input'} is the batch, so it cannot be 0.")
        return found

    return [each.but(batch_axis=axis_of(each), batch_is_a_guess=is_a_guess) if each.shape else each for each in inputs]


def cannot_be_the_batch(each: ModelInput, axis: int) -> bool:
    name = each.name_of(axis)
    return not NAMES_THE_BATCH.fullmatch(name) and bool(NAMES_A_SEQUENCE.search(name) or NAMES_A_PART.search(name))


def is_disputed(each: ModelInput, axis: int | None) -> bool:
    """The user's B is not where the graph has its batch."""
    return (
        axis == _typed(each)
        and each.used_as_batch not in (None, "none", axis)
        and not NAMES_THE_BATCH.fullmatch(each.name_of(axis or 0))
    )


def _typed(each: ModelInput) -> int | None:
    """Where the user wrote B."""
    return each.shape.index(BATCH) if each.shape_is_given and each.shape and BATCH in each.shape else None


def _told(each: ModelInput) -> Told:
    shape = each.shape or []
    named = [axis for axis in range(len(shape)) if NAMES_THE_BATCH.fullmatch(each.name_of(axis))]
    if BATCH in shape and not cannot_be_the_batch(each, shape.index(BATCH)):
        return shape.index(BATCH)
    if named:
        return named[0]
    used = each.used_as_batch
    if used is None and shape and each.name_of(0) in ("N", "n"):  # anywhere else, it may count anything
        return 0
    if isinstance(used, int) and used < len(shape):
        return None if cannot_be_the_batch(each, used) else used
    return "none" if used or all(cannot_be_the_batch(each, axis) for axis in range(len(shape))) else None


def _leader(shaped: list[ModelInput], chosen: int | None) -> tuple[ModelInput, int | None, bool]:
    """The input that sets the batch, its axis, and whether that is a guess."""
    if chosen is not None:
        if not (wide := [each for each in shaped if len(each.shape or []) > chosen]):
            raise Unplannable(f"--batch-axis is {chosen}, and no input has such an axis. The first is 0.")
        return wide[0], chosen, False
    told = [(each, axis) for each in shaped if isinstance(axis := _told(each), int)]
    if told:  # an input with a free batch goes before one that has a single row for all
        leader, axis = min(told, key=lambda pair: isinstance((pair[0].shape or [])[pair[1]], int))
        return leader, axis, is_disputed(leader, axis)
    if _told(shaped[0]) == "none":
        return shaped[0], None, False
    likely = next((each for each in shaped if _may_start_with_the_batch(each)), None)
    return likely or shaped[0], 0 if likely else None, True


def _may_start_with_the_batch(each: ModelInput) -> bool:
    first, *rest = each.shape or [0]
    is_a_list_of_samples = isinstance(first, str) and not each.file  # a file with one axis is one signal
    return first != 0 and (bool(rest) or is_a_list_of_samples) and not cannot_be_the_batch(each, 0)


def _axis_beside(each: ModelInput, leader: ModelInput, leading_axis: int | None, chosen: int | None) -> int | None:
    shape = each.shape or []
    if leading_axis is None:
        return None
    size, name = (leader.shape or [])[leading_axis], leader.name_of(leading_axis)
    same_name = [axis for axis in range(len(shape)) if name and each.name_of(axis) == name]
    told = _told(each) if chosen is None or len(shape) <= chosen else None
    if told == "none":
        return None
    axis = next(iter(same_name), (chosen or 0) if told is None else told)
    if axis >= len(shape) or (not same_name and cannot_be_the_batch(each, axis)):
        return None
    return axis if isinstance(shape[axis], str) or shape[axis] == size or same_name else None
