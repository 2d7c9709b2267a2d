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
from veribench.core.schema.quality import SEQUENCE_KINDS, Columns, DataSet, Role, Target
from veribench.utils.datasets import tables
from veribench.utils.datasets.coco import open_coco
from veribench.utils.datasets.columns import normalize_column_name
from veribench.utils.datasets.folders import open_folder
from veribench.utils.datasets.labels import Labels
from veribench.utils.datasets.parquet import PARQUET_EXTENSIONS, parquet_table
from veribench.utils.datasets.rows import DataSource, ImageBoxes, Row, UnusableRow, checksum
from veribench.utils.datasets.yolo import YAML_EXTENSIONS, open_image_list, read_data_yaml, with_yolo_boxes

SKIPPED_FINGERPRINT = 0  # the fingerprint of anything that is left out
MAX_LABELS = 100_000
TEXT_ROLES: dict[Role, Role] = {
    "query": "text",
    "passage": "text_pair",
}  # These also say that the pairs are to be ranked.
QUERY_BITS = 32  # In a table of queries, the fingerprints of a query's rows begin with the same bits.


def open_source(name: str, columns: Columns | None = None, for_detection: bool = False) -> DataSource:
    """Open a file, a folder, or the Parquet shards that a pattern matches. `columns` are those that the user named.

    With `for_detection`, the answers for a folder of images are the boxes that YOLO or COCO files give them.
    """
    path, columns = Path(os.path.abspath(os.path.expanduser(name))), columns or {}
    check_valid_utf8(str(path), "the path")
    user_columns = {TEXT_ROLES.get(role, role): column for role, column in columns.items()}
    if len(user_columns) < len(columns):
        raise UsageError("--columns takes either text and text_pair, or query and passage.")
    source = _open_by_format(name, path, user_columns)
    if for_detection and source.kind == "images" and os.path.isdir(path) and user_columns.get("label") != "":
        source = _with_boxes(source)
    if "text_pair" in source.columns:
        is_named_so = normalize_column_name(source.columns["text"]) == "query"
        source = replace(source, has_queries=is_named_so or not TEXT_ROLES.keys().isdisjoint(columns))
    for role, column in user_columns.items():
        if column and role not in source.columns:
            raise UsageError(f"--columns {role} does not apply to {name}, which is not a table with such a column.")
    is_declined = source.answers and user_columns.get(role_of(source.answers)) == ""
    return replace(source, answers=None) if is_declined else source


def role_of(target: Target) -> Role:
    """Return the role by which --columns names answers of this kind. Boxes count as labels."""
    return "label" if target == "boxes" else target


def _with_boxes(folder: DataSource) -> DataSource:
    """Return a folder of images with the boxes of its COCO file or of its YOLO label files, if it has either."""
    files = [
        *sorted(folder.path.glob("[!.]*.json")),
        folder.path.parent / "annotations" / f"instances_{folder.path.name}.json",
    ]
    sources = [source for file in files if file.is_file() and (source := open_coco(file))]
    if len(sources) > 1:
        names = abbreviated_list([source.path.name for source in sources])
        raise UsageError(f"{folder.path} has several COCO files ({names}). Give one of them as --data.")
    return next(iter(sources), None) or with_yolo_boxes(folder) or folder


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
    if ending in YAML_EXTENSIONS:
        place, class_names = read_data_yaml(path)
        images = open_folder(place, {}) if place.is_dir() else open_image_list(place)
        return with_yolo_boxes(images, class_names or None) or images
    if ending == ".json" and (coco := open_coco(path)):
        return coco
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
                elif self.target == "boxes" and row.answer:
                    self.labels.update(box.label for box in ImageBoxes.from_json(row.answer).boxes)
                if self.source.has_queries:
                    query = Row("", text=row.text).fingerprint() >> QUERY_BITS
                    return query << QUERY_BITS | fingerprint >> QUERY_BITS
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

    def draw(
        self, samples: int, held_out: bool = False, unpack_to: Path | None = None, after: int = 0
    ) -> tuple[DataSet, list[Row]]:
        """Return a description of the draw, and up to `samples` rows from the start of one fixed shuffle.

        A larger draw therefore contains a smaller one. With `held_out`, the rows come from the end of the shuffle.
        With `after`, they follow that many rows, and copy none of those.
        Files that are embedded in a table are written to the folder `unpack_to`, and the rows get their names there.
        """
        take = heapq.nlargest if held_out else heapq.nsmallest
        passed = {fingerprint for _, fingerprint in take(after, self._shuffle_keys())}
        keys = (key for key in self._shuffle_keys() if key[1] not in passed)
        order = [fingerprint for _, fingerprint in take(samples + 1, keys)]
        order, next_row = order[:samples], order[samples:]
        if self.source.has_queries and next_row and not held_out:  # A query is drawn whole, unless it is the only one.
            order = [row for row in order if row >> QUERY_BITS != next_row[0] >> QUERY_BITS] or order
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
            after=after or None,
            target=self.target,
            digest=digest(sorted(self.source.arrays), sorted(self.labels), [row.summary for row in rows], *classes),
            sequence_digest=digest([row.identity for _, row in found]) if self.source.kind in SEQUENCE_KINDS else None,
            arrays=self.source.arrays or None,
            has_pairs="text_pair" in self.source.columns or None,
            has_queries=self.source.has_queries or None,
        )
        return data_set, rows

    def _shuffle_keys(self) -> Iterator[tuple[bytes, int]]:
        """Yield (position in the shuffle, fingerprint) for each usable row. Duplicate rows each get their own.

        The rows of a query stay together.
        """
        import numpy as np

        for fingerprint, copies in itertools.groupby(map(int, np.sort(self._fingerprints))):
            query = (fingerprint >> QUERY_BITS).to_bytes(8) if self.source.has_queries else b""
            for copy, _ in enumerate(copies if fingerprint != SKIPPED_FINGERPRINT else ()):
                yield query + hashlib.blake2b(b"%d %d" % (fingerprint, copy), digest_size=8).digest(), fingerprint


def _with_checksum(row: Row, unpack_to: Path | None) -> Row:
    """Return a drawn row with the checksum of its whole file. An embedded file is written to `unpack_to`."""
    if row.embedded is None:
        return replace(row, content=sha256(Path(row.file))[:16]) if row.file else row
    content = checksum(row.embedded)
    if unpack_to and not (unpack_to / content).exists():
        (unpack_to / content).write_bytes(row.embedded)
    return replace(row, content=content, file=content, embedded=None)
