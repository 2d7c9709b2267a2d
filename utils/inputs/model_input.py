"""`ModelInput` describes one input of a user's model."""

import re
from typing import Literal, Self

from veribench.core.schema import Input, ShapeOrigin, TimedInput, ValuesOrigin

Shape = list[int | str]
UNNAMED_AXIS = re.compile(r"axis \d+ of .*")


def unnamed_axis(axis: int, name: str | None) -> str:
    """Return the placeholder name for a dynamic axis that the graph does not name."""
    return f"axis {axis} of {name}"


class ModelInput(Input):
    """An input of a user's model, with what the model's file says of it and what planning works out."""

    # The model's file gives these.
    declared: Shape | None = None  # its shape in the graph, with the names of its dynamic axes
    used_as_batch: int | Literal["none"] | None = None  # the axis that the graph treats so; "none" if it adds one
    measures: tuple[str, int] | None = None  # the other input and the axis whose length it gives
    table_rows: int | None = None  # the size of the table that it indexes, as token ids do
    shape_like: str | None = None  # another input, whose shape it takes unless it is given one
    is_optional: bool | None = None

    # Planning works these out.
    shape_is_given: bool = False  # The user wrote the shape, and it does not come from a file of data.
    shape_from: ShapeOrigin = "graph"
    batch_axis: int | None = None
    batch_is_a_guess: bool = False
    values_from: ValuesOrigin = "noise"

    @classmethod
    def from_input(cls, input_: Input) -> Self:
        """Return a copy of any `Input` as a `ModelInput`, without validating it again."""
        return cls.model_construct(**dict(input_))

    def with_changes(self, **changes: object) -> Self:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)

    def axis_name(self, axis: int) -> str:
        """Return the graph's name for an axis, or an empty string if it has none."""
        declared = self.declared or []
        dim = declared[axis] if len(declared) == len(self.shape or declared) > axis else 0
        return dim if isinstance(dim, str) and not UNNAMED_AXIS.fullmatch(dim) else ""

    def to_timed_input(self) -> TimedInput:
        """Return the description that a result stores. A long value is left out."""
        fields = self.model_dump(include=TimedInput.model_fields.keys() - {"value", "batch_is_a_guess"})
        is_short = len(str(self.value)) <= 80
        return TimedInput(
            **fields, batch_is_a_guess=self.batch_is_a_guess or None, value=self.value if is_short else None
        )
