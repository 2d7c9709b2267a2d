"""What a scoring pass produces: a file with some arrays for each row of the data, and a description of that file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

from veribench.core.schema.base_models import BaseSchema
from veribench.core.schema.report import Check

if TYPE_CHECKING:
    import numpy as np

ScoreKind = Literal["classes", "embedding", "reranking", "detection", "speech", "language", "forward"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]  # as sentence-transformers names them
NEEDS_DATA_MESSAGE = "give --data to compare it with the reference"
ROWS = "rows.npys"
REFERENCE_PARITY_CHECK = "parity_with_reference"  # the name of the check that replaces quality if there is no data


class OutputSplit(BaseSchema):
    """How one output divides into parts of different scales, such as boxes and scores."""

    output: int  # the output's position
    axis: int  # counted from the end
    parts: list[int]  # the part of each slice along that axis, from 0 for the largest scale

    @property
    def count(self) -> int:
        """Return the number of parts."""
        return max(self.parts) + 1


class Query(BaseSchema):
    """One query of the data, with the rows of the scores file that hold its passages."""

    passages: list[int]
    relevance: list[float] | None = None  # of each passage, if the data has labels
    row: int | None = None  # the row of its own vector. A cross-encoder has none, since it scores each pair


class Scores(BaseSchema):
    """The outcome of running a cell's model over the data.

    Each row of `file` holds the right answer or -1, then the outputs, and then the parts of the outputs that are split.
    A row is empty if its sample could not be read.
    """

    kind: ScoreKind | None = None
    file: str | None = None
    why_unscored: str | None = None  # why this runtime or model has no measure of quality
    classes: list[str] = []  # the class names, if there are any
    choice: int = 0  # the position of the output that chooses the class
    binary_score_kind: Literal["probability", "logit"] | None = None  # if that output is one number, for class 1 of two
    index_class_count: int | None = None  # the number of classes, if that output is a class index and not scores
    splits: list[OutputSplit] = []  # found in the reference's outputs
    steady_norms: list[float | None] = []  # the norm of each nearly constant part of the reference, as its scale
    queries: list[Query] = []  # if there are any, the model is judged by its ranking of their passages
    corpus: list[int] = []  # if there are any, each query ranks the passages in these rows instead of its own
    similarity: Similarity = "cosine"  # by which an embedding model ranks them
    sample_hashes: list[str] = []  # a short digest of each row, if the rows have labels
    excluded_rows: list[int] = []  # the rows that duplicate an earlier row, or were used for calibration
    distinct_share: float = 1  # of a text that is scored in windows, the share that repeats no earlier line
    window_tokens: int | None = None  # the length of those windows
    why_not_kept: str | None = None  # why these scores cannot show that quality was kept, however good they are
    batch_size: int | None = None  # at which it was scored, if its answers depend on that
    timed_error: float | None = None  # the error against the original model, on the timed inputs
    checks: list[Check] = []
    metrics: dict[str, float] = {}
    warnings: dict[str, str] = {}  # each text with its kind


def write_row(file: BinaryIO, arrays: Sequence["np.ndarray"]) -> None:
    """Append one row to a scores file: the number of arrays, and then each in NumPy's .npy format."""
    import numpy as np

    file.write(len(arrays).to_bytes(4, "little"))
    for array in arrays:
        np.save(file, array, allow_pickle=False)


def read_rows(path: str | Path) -> Iterator[list["np.ndarray"]]:
    """Yield the arrays of each row that `write_row` wrote to the file."""
    import numpy as np

    with open(path, "rb") as file:
        while count := file.read(4):
            yield [np.lib.format.read_array(file) for _ in range(int.from_bytes(count, "little"))]
