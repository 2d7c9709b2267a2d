"""An input of a user's own model, with all that planning finds out about it."""

import re
from typing import Literal, Self

from veribench.core.schema import Input, Origin, TimedInput, ValuesOrigin

Shape = list[int | str]
UNNAMED = re.compile(r"axis \d+ of .*")


def unnamed(axis: int, name: str | None) -> str:
    """What stands for a free size that the graph does not name."""
    return f"axis {axis} of {name}"


class ModelInput(Input):
    # What the model's file says.
    declared: Shape | None = None  # its shape in the graph, with the names of the free sizes
    used_as_batch: int | Literal["none"] | None = None  # by the first operator that tells; "none": it adds that axis
    measures: tuple[str, int] | None = None  # it is the length of this input's axis
    table_rows: int | None = None  # it only looks up rows of a table, as tokens do
    shape_like: str | None = None  # another input, whose shape it takes unless it is given one
    is_optional: bool | None = None

    # What planning settles.
    shape_is_given: bool = False  # in so many words, rather than by its data
    shape_from: Origin = "graph"
    batch_axis: int | None = None
    batch_is_a_guess: bool = False
    values_from: ValuesOrigin = "noise"

    @classmethod
    def of(cls, each: Input) -> Self:
        return cls.model_construct(**dict(each))

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def name_of(self, axis: int) -> str:
        """The graph's name for an axis; empty if it has none."""
        declared = self.declared or []
        dim = declared[axis] if len(declared) == len(self.shape or declared) > axis else 0
        return dim if isinstance(dim, str) and not UNNAMED.fullmatch(dim) else ""

    def as_timed(self) -> TimedInput:
        fields = self.model_dump(include=TimedInput.model_fields.keys() - {"value", "batch_is_a_guess"})
        is_short = len(str(self.value)) <= 80
        return TimedInput(
            **fields, batch_is_a_guess=self.batch_is_a_guess or None, value=self.value if is_short else None
        )
