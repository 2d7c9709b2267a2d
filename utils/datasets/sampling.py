"""Open a user's data, and draw a fixed sample from it.

The draw depends only on what the rows hold, so reordering or renaming them changes nothing.
"""

import hashlib
import heapq
import itertools
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import check_valid_utf8, digest, glob_paths, sha256
from veribench.core.common.formatting import abbreviated_list
from veribench.core.schema.quality import SEQUENCE_KINDS, Columns, DataSet, Target
from veribench.utils.datasets import tables
from veribench.utils.datasets.folders import open_folder
from veribench.utils.datasets.labels import Labels
from veribench.utils.datasets.parquet import PARQUET_EXTENSIONS, parquet_table
from veribench.utils.datasets.rows import DataSource, Row, UnusableRow, checksum

SKIPPED_FINGERPRINT = 0  # the fingerprint of anything that is left out
MAX_LABELS = 100_000


def open_source(name: str, columns: Columns | None = None) -> DataSource:
    """Open a file, a folder, or the Parquet shards that a pattern matches. `columns` are those that the user named."""
    path, user_columns = Path(os.path.abspath(os.path.expanduser(name))), columns or {}
    check_valid_utf8(str(path), "the path")
    source = _open_by_format(name, path, user_columns)
    for role, column in user_columns.items():
        if column and role not in source.columns:
            raise UsageError(f"--columns {role} does not apply to {name}, which is not a table with such a column.")
    return replace(source, answers=None) if source.answers and user_columns.get(source.answers) == "" else source


def _open_by_format(name: str, path: Path, user_columns: Columns) -> DataSource:
    ending = path.suffix.lower()
    if os.path.isdir(path):
        return open_folder(path, user_columns)
    if not os.path.isfile(path):
        if ending in PARQUET_EXTENSIONS and (shards := sorted(glob_paths(path))):
            return tables.table_source(parquet_table(path, list(map(Path, shards))), user_columns)
        raise UsageError(f"no such file or folder of data: {name}")
    if ending == ".npz":
        from veribench.utils.datasets.archives import open_npz  # NumPy is slow to import

        return open_npz(path, user_columns)
    if ending in tables.TABLE_EXTENSIONS:
        return tables.table_source(tables.open_table(path, user_columns), user_columns)
    if ending in tables.TEXT_EXTENSIONS:
        return tables.open_text(path, user_columns)
    raise UsageError(
        f"{name} is not in a format that Veribench reads. Give a folder of images or audio, or save it as "
        ".txt, .csv, .tsv, .json, .jsonl, .parquet or .npz."
    )


class RowIndex:
    """A fingerprint of every usable row of a source, from which samples are drawn.

    It reads the source once, and keeps 8 bytes for each row.
    """

    def __init__(self, source: DataSource, target: Target | None) -> None:
        """Index the source, or raise UsageError if no row is usable.

        With a `target`, rows that lack that answer are left out.
        """
        self.source = source
        self.target = target
        self.labels: set[str] = set()
        self._left_out: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)
        self._fingerprints = array("Q", map(self._fingerprint, source.read()))
        self.rows = len(self._fingerprints) - self._left_out.total()
        if not self.rows:
            is_unlabelled = f"without a {target}" in self._left_out
            remedy = f" Use a split that has {target}s, or give --columns {target}= to score without them."
            reasons = f": {self.left_out}" if self.left_out else ""
            raise UsageError(f"{source.path} has no sample that can be used{reasons}.{remedy if is_unlabelled else ''}")

    @property
    def left_out(self) -> str:
        """Return how many rows were left out for each reason, with examples, or "" if none was."""
        return "; ".join(
            f"{count:,} {why} ({abbreviated_list(self._examples[why], count)})" for why, count in self._left_out.items()
        )

    def _fingerprint(self, row: Row | UnusableRow) -> int:
        """Return a row's fingerprint and note its label, or else count the row as left out."""
        if isinstance(row, UnusableRow):
            why = row.why
        elif self.target and row.answer is None:
            why = f"without a {self.target}"
        else:
            try:
                fingerprint = self._without_unused_answer(row).fingerprint()
            except OSError as error:
                why = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
            else:
                if self.target == "label" and row.answer and len(self.labels) < MAX_LABELS:
                    self.labels.add(row.answer)
                return fingerprint
        self._left_out[why] += 1
        self._examples[why] = sorted([*self._examples[why], row.name])[:20]
        return SKIPPED_FINGERPRINT

    def _without_unused_answer(self, row: Row) -> Row:
        """Return the row without its answer if the answers are not used, so that they cannot affect the draw."""
        return row if self.target else replace(row, answer=None)

    @property
    def known_labels(self) -> Labels:
        """Return the labels that occur in the usable rows."""
        return Labels(sorted(self.labels), self.source.class_order, self.source.has_class_folders)

    def draw(self, samples: int, held_out: bool = False, unpack_to: Path | None = None) -> tuple[DataSet, list[Row]]:
        """Return a description of the draw, and up to `samples` rows from the start of one fixed shuffle.

        A larger draw therefore contains a smaller one. With `held_out`, the rows come from the end of the shuffle.
        Files that are embedded in a table are written to the folder `unpack_to`, and the rows get their names there.
        """
        take = heapq.nlargest if held_out else heapq.nsmallest
        order = [fingerprint for _, fingerprint in take(samples, self._shuffle_keys())]
        wanted, by_fingerprint = Counter(order), defaultdict[int, list[Row]](list)
        found: list[tuple[int, Row]] = []
        for fingerprint, row in zip(self._fingerprints, self.source.read(), strict=False):
            if isinstance(row, Row) and wanted[fingerprint]:
                wanted[fingerprint] -= 1
                found.append((fingerprint, _with_checksum(self._without_unused_answer(row), unpack_to)))
        if len(found) < len(order):
            raise UsageError(f"{self.source.path} changed while it was read.")
        if self.source.is_ordered_by_name:
            found.sort(key=lambda item: item[1].name)
        for place, (fingerprint, row) in enumerate(found):
            by_fingerprint[fingerprint].append(replace(row, order=place))
        rows = [by_fingerprint[fingerprint].pop() for fingerprint in order]
        classes = [self.source.class_order] if self.labels and self.source.class_order else []
        data_set = DataSet(
            path=str(self.source.path),
            kind=self.source.kind,
            rows=self.rows,
            samples=len(rows),
            held_out=held_out or None,
            target=self.target,
            digest=digest(sorted(self.source.arrays), sorted(self.labels), [row.summary for row in rows], *classes),
            sequence_digest=digest([row.identity for _, row in found]) if self.source.kind in SEQUENCE_KINDS else None,
            arrays=self.source.arrays or None,
            has_pairs="text_pair" in self.source.columns or None,
        )
        return data_set, rows

    def _shuffle_keys(self) -> Iterator[tuple[bytes, int]]:
        """Yield (position in the shuffle, fingerprint) for each usable row. Duplicate rows each get their own."""
        import numpy as np

        for fingerprint, copies in itertools.groupby(map(int, np.sort(self._fingerprints))):
            for copy, _ in enumerate(copies if fingerprint != SKIPPED_FINGERPRINT else ()):
                yield hashlib.blake2b(b"%d %d" % (fingerprint, copy), digest_size=8).digest(), fingerprint


def _with_checksum(row: Row, unpack_to: Path | None) -> Row:
    """Return a drawn row with the checksum of its whole file. An embedded file is written to `unpack_to`."""
    if row.embedded is None:
        return replace(row, content=sha256(Path(row.file))[:16]) if row.file else row
    content = checksum(row.embedded)
    if unpack_to and not (unpack_to / content).exists():
        (unpack_to / content).write_bytes(row.embedded)
    return replace(row, content=content, file=content, embedded=None)
