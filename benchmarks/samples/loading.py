"""Loads, in a worker, the samples of the user's data that planning drew."""

import json
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import SkipModel, UsageError
from veribench.core.common.files import sha256
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import Query
from veribench.utils.datasets.labels import Labels
from veribench.utils.datasets.rows import Row
from veribench.utils.datasets.sampling import RowIndex, open_source

import numpy as np

LISTING_FILE = "rows.json"


@dataclass(frozen=True)
class Samples:
    """The samples drawn from a data set, their labels, and the cache folder that holds any that were unpacked."""

    data: DataSet
    rows: list[Row]
    labels: Labels
    folder: Path
    queries: list[Query] = field(default_factory=list)  # set if its rows are the separate texts of a table of queries
    corpus: list[int] = field(
        default_factory=list
    )  # the rows that all those queries rank, if they do not rank their own

    def file_of(self, array: str) -> Path:
        """Return the .npy file that holds the drawn rows of one array of an .npz."""
        return _file_of(self.data, array, self.folder)

    @property
    def numbers_in_data_order(self) -> list[int]:
        """Return the numbers of the rows, which are shuffled, in the order that the user's data has them."""
        return sorted(range(len(self.rows)), key=lambda number: self.rows[number].order)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Return the drawn rows of each array of an .npz, memory-mapped. Other data has none."""
        return {name: np.load(self.file_of(name), mmap_mode="r") for name in self.data.arrays or ()}


def load_samples(data: DataSet) -> Samples:
    """Return the samples that planning drew. Raise SkipModel if they must be drawn again and the data has changed."""
    key = [data.path, data.columns, data.digest, data.sequence_digest]
    folder = cached_folder("data", key, lambda target: _save(data, target))
    stored_rows, label_fields = json.loads((folder / LISTING_FILE).read_bytes())
    rows, labels = _with_absolute_paths([Row(*values) for values in stored_rows], folder), Labels(*label_fields)
    if not all(map(_is_unchanged, rows)):  # The files may only have been renamed.
        rows = _with_absolute_paths(_draw(data, folder)[0], folder)
    return Samples(data, rows, labels, folder)


def _with_absolute_paths(rows: list[Row], folder: Path) -> list[Row]:
    """Return the rows with absolute paths. A file that was unpacked from a table lies in `folder`."""
    return [replace(row, file=str(folder / row.file)) if row.file else row for row in rows]


def _is_unchanged(row: Row) -> bool:
    return not row.file or (Path(row.file).is_file() and sha256(Path(row.file)).startswith(row.content))


def _draw(data: DataSet, folder: Path) -> tuple[list[Row], Labels]:
    """Draw the samples again. Raise SkipModel if they are not the ones that planning drew."""
    try:
        index = RowIndex(open_source(data.path, data.columns, data.target == "boxes"), data.target)
        drawn, rows = index.draw(data.samples, bool(data.held_out), folder, data.after or 0)
    except UsageError as error:
        raise SkipModel(f"the data can no longer be read: {error}") from error
    if drawn.digest != data.digest or data.sequence_digest not in (None, drawn.sequence_digest):
        raise SkipModel(f"{data.path} has changed since the run was planned. Start a new run")
    return rows, index.known_labels


def _file_of(data: DataSet, array: str, folder: Path) -> Path:
    return folder / f"{sorted(data.arrays or ()).index(array)}.npy"


def _save(data: DataSet, folder: Path) -> None:
    """Write the list of drawn samples into a cache folder, with their rows of each array of an .npz."""
    rows, labels = _draw(data, folder)
    (folder / LISTING_FILE).write_text(json.dumps([list(map(astuple, rows)), labels]))
    if data.arrays:
        from veribench.utils.datasets.archives import copy_rows

        targets = {name: _file_of(data, name, folder) for name in data.arrays}
        copy_rows(Path(data.path), [row.position or 0 for row in rows], targets)
