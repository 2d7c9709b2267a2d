"""Finds which axis of each input is the batch.

Throughput is the batch size over the time, so a wrong axis gives a wrong figure.
"""

import re
from typing import Literal

from veribench.core.common.errors import PlanningError
from veribench.core.schema import BATCH, BatchAxis
from veribench.utils.inputs.model_input import ModelInput

BATCH_NAME = re.compile(r"(b|bs|bsz|[^-+*/]*batch[^-+*/]*)", re.IGNORECASE)
SEQUENCE_NAME = re.compile(r"seq|time|frame|sample|token|len|phoneme|step|duration|^[tls]$", re.IGNORECASE)
SAMPLE_PART_NAME = re.compile(r"height|width|^[hw]$|box|point|node|edge|anchor|detection", re.IGNORECASE)

IndicatedAxis = int | Literal["none"] | None


def with_batch_axes(inputs: list[ModelInput], chosen: BatchAxis | None) -> list[ModelInput]:
    """Return the inputs with `batch_axis` and `batch_is_a_guess` set.

    `chosen` is the value of --batch-axis. An input whose shape is not known yet is left alone.
    """
    shaped = [input_ for input_ in inputs if input_.shape]
    for input_ in shaped:
        marked = _axis_marked_b(input_)
        if chosen is not None and marked not in (None, chosen):
            raise PlanningError(
                f"--batch-axis is {chosen}, but the shape of {input_.name or 'the input'} has B at {marked}."
            )
    if chosen == "none" or not shaped:
        return inputs
    leader, axis, is_a_guess = _leading_input(shaped, chosen)

    def axis_of(input_: ModelInput) -> int | None:
        batch_axis = axis if input_ is leader else _following_axis(input_, leader, axis, chosen)
        if batch_axis is not None and (input_.shape or [])[batch_axis] == 0:
            raise PlanningError(f"axis {batch_axis} of {input_.name or 'the input'} is the batch, so it cannot be 0.")
        return batch_axis

    return [
        input_.with_changes(batch_axis=axis_of(input_), batch_is_a_guess=is_a_guess) if input_.shape else input_
        for input_ in inputs
    ]


def is_non_batch_axis(input_: ModelInput, axis: int) -> bool:
    """Return whether the graph's name for an axis shows that it is a sequence or a part of one sample."""
    name = input_.axis_name(axis)
    return not BATCH_NAME.fullmatch(name) and bool(SEQUENCE_NAME.search(name) or SAMPLE_PART_NAME.search(name))


def _contradicts_graph(input_: ModelInput, axis: int | None) -> bool:
    """Return whether the user wrote B at this axis, though the graph uses another as its batch."""
    return (
        axis == _axis_marked_b(input_)
        and input_.used_as_batch not in (None, "none", axis)
        and not BATCH_NAME.fullmatch(input_.axis_name(axis or 0))
    )


def _axis_marked_b(input_: ModelInput) -> int | None:
    """Return the axis at which the user wrote B, if any."""
    return input_.shape.index(BATCH) if input_.shape_is_given and input_.shape and BATCH in input_.shape else None


def _indicated_axis(input_: ModelInput) -> IndicatedAxis:
    """Return the batch axis that the input's shape, axis names or use in the graph point to.

    It is "none" if they show that there is no batch axis, and None if they show nothing.
    """
    shape = input_.shape or []
    named = [axis for axis in range(len(shape)) if BATCH_NAME.fullmatch(input_.axis_name(axis))]
    if BATCH in shape and not is_non_batch_axis(input_, shape.index(BATCH)):
        return shape.index(BATCH)
    if named:
        return named[0]
    used = input_.used_as_batch
    if used is None and shape and input_.axis_name(0) in ("N", "n"):  # On any other axis, N may count anything.
        return 0
    if isinstance(used, int) and used < len(shape):
        return None if is_non_batch_axis(input_, used) else used
    return "none" if used or all(is_non_batch_axis(input_, axis) for axis in range(len(shape))) else None


def _leading_input(shaped: list[ModelInput], chosen: int | None) -> tuple[ModelInput, int | None, bool]:
    """Return the input that sets the batch size, its batch axis, and whether that is a guess."""
    if chosen is not None:
        with_that_axis = [input_ for input_ in shaped if len(input_.shape or []) > chosen]
        if not with_that_axis:
            raise PlanningError(f"--batch-axis is {chosen}, and no input has such an axis. The first is 0.")
        return with_that_axis[0], chosen, False
    indicated = [(input_, axis) for input_ in shaped if isinstance(axis := _indicated_axis(input_), int)]
    if indicated:  # An input with a dynamic batch goes before one with a single row that all samples share.
        leader, axis = min(indicated, key=lambda pair: isinstance((pair[0].shape or [])[pair[1]], int))
        return leader, axis, _contradicts_graph(leader, axis)
    if _indicated_axis(shaped[0]) == "none":
        return shaped[0], None, False
    likely = next((input_ for input_ in shaped if _may_start_with_the_batch(input_)), None)
    return likely or shaped[0], 0 if likely else None, True


def _may_start_with_the_batch(input_: ModelInput) -> bool:
    first, *rest = input_.shape or [0]
    is_a_list_of_samples = isinstance(first, str) and not input_.file  # A file with one axis is one signal.
    return first != 0 and (bool(rest) or is_a_list_of_samples) and not is_non_batch_axis(input_, 0)


def _following_axis(input_: ModelInput, leader: ModelInput, leading_axis: int | None, chosen: int | None) -> int | None:
    """Return the batch axis of another input than the leader, or None if it has none."""
    shape = input_.shape or []
    if leading_axis is None:
        return None
    size, name = (leader.shape or [])[leading_axis], leader.axis_name(leading_axis)
    same_name = [axis for axis in range(len(shape)) if name and input_.axis_name(axis) == name]
    indicated = _indicated_axis(input_) if chosen is None or len(shape) <= chosen else None
    if indicated == "none":
        return None
    axis = next(iter(same_name), (chosen or 0) if indicated is None else indicated)
    if axis >= len(shape) or (not same_name and is_non_batch_axis(input_, axis)):
        return None
    return axis if isinstance(shape[axis], str) or shape[axis] == size or same_name else None
