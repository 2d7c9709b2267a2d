"""What a scoring pass leaves: a file with some arrays for each row of the data, and facts about it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

from veribench.core.schema.base_models import Model
from veribench.core.schema.report import Check

if TYPE_CHECKING:
    import numpy as np

ScoreKind = Literal["classes", "embedding", "detection", "speech", "language", "forward"]
NEEDS_DATA = "give --data to compare it with the reference"
ROWS = "rows.npys"
REFERENCE_PARITY = "parity_with_reference"  # the check that stands in for quality where there is no data


class Split(Model):
    """How one output falls into parts of different scales, such as boxes and scores."""

    output: int
    axis: int  # counted from the end
    parts: list[int]  # the part of each slice along that axis, from 0 for the largest scale

    @property
    def count(self) -> int:
        return max(self.parts) + 1


class Scores(Model):
    """A row of `file` holds the right answer, or -1, then the outputs, and then the parts of those that are split.

    It is empty if its sample could not be read.
    """

    kind: ScoreKind | None = None
    file: str | None = None
    why_not: str | None = None  # this runtime or model has no measure of quality
    classes: list[str] = []  # their names, if they have any
    choice: int = 0  # the output that chooses among them
    lone_score: Literal["probability", "logit"] | None = None  # if that is one number, for the second of two classes
    index_among: int | None = None  # the number of classes, if that output is the index of one and no score
    splits: list[Split] = []  # found in the reference's outputs
    steady_norms: list[float | None] = []  # of the reference's parts: the yardstick of each that is nearly constant
    marks: list[str] = []  # of each row, if the rows have labels
    no_evidence: list[int] = []  # the rows that copy an earlier one, or that calibrated the model
    distinct_share: float = 1  # of a text that is scored in windows, the share that repeats no earlier line
    batch_size: int | None = None  # at which it was scored, if its answers depend on that
    timed_error: float | None = None  # on the inputs that are timed, against the original
    checks: list[Check] = []
    metrics: dict[str, float] = {}
    warnings: dict[str, str] = {}  # each text with its kind


def write_row(file: BinaryIO, arrays: Sequence["np.ndarray"]) -> None:
    import numpy as np

    file.write(len(arrays).to_bytes(4, "little"))
    for array in arrays:
        np.save(file, array, allow_pickle=False)


def read_rows(path: str | Path) -> Iterator[list["np.ndarray"]]:
    import numpy as np

    with open(path, "rb") as file:
        while count := file.read(4):
            yield [np.lib.format.read_array(file) for _ in range(int.from_bytes(count, "little"))]
