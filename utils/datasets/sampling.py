"""A seeded draw from a user's data. It follows what the rows hold, so their order and names change nothing."""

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
from veribench.core.common.files import check_is_text, digest, matching, sha256
from veribench.core.common.formatting import some_of
from veribench.core.schema.quality import Columns, DataSet, Target
from veribench.utils.datasets import tables
from veribench.utils.datasets.folders import open_folder
from veribench.utils.datasets.labels import Labels
from veribench.utils.datasets.parquet import PARQUET_ENDINGS, parquet_table
from veribench.utils.datasets.rows import Row, Source, Stray, checksum

UNUSED = 0  # stands for the fingerprint of what is no sample
MOST_LABELS = 100_000


def open_source(name: str, columns: Columns | None = None) -> Source:
    """Open a file, a folder, or the Parquet shards that a pattern matches. `columns` are those that the user named."""
    path, given = Path(os.path.abspath(os.path.expanduser(name))), columns or {}
    check_is_text(str(path), "the path")
    source = _opened(name, path, given)
    if idle := [role for role, column in given.items() if column and role not in source.columns]:
        raise UsageError(f"--columns {idle[0]} does not apply to {name}, which is no table with such a column.")
    return replace(source, answers=None) if source.answers and given.get(source.answers) == "" else source


def _opened(name: str, path: Path, given: Columns) -> Source:
    ending = path.suffix.lower()
    if os.path.isdir(path):
        return open_folder(path, given)
    if not os.path.isfile(path):
        if ending in PARQUET_ENDINGS and (shards := sorted(matching(path))):
            return tables.source_of(parquet_table(path, list(map(Path, shards))), given)
        raise UsageError(f"no such file or folder of data: {name}")
    if ending == ".npz":
        from veribench.utils.datasets.archives import open_archive  # NumPy is slow to import

        return open_archive(path, given)
    if ending in tables.TABLE_ENDINGS:
        return tables.source_of(tables.open_table(path, given), given)
    if ending in tables.TEXT_ENDINGS:
        return tables.open_text(path, given)
    raise UsageError(
        f"{name} is no kind of data that Veribench reads. Give a folder of pictures or audio, or save it as "
        ".txt, .csv, .tsv, .json, .jsonl, .parquet or .npz."
    )


class Index:
    """Reads the source through once, and keeps 8 bytes of each row."""

    def __init__(self, source: Source, target: Target | None) -> None:
        """With a `target`, rows that lack their right answer are left out."""
        self.source = source
        self.target = target
        self.labels: set[str] = set()
        self._left_out: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)
        self._fingerprints = array("Q", map(self._fingerprint, source.read()))
        self.rows = len(self._fingerprints) - self._left_out.total()
        if not self.rows:
            is_unlabelled = f"without a {target}" in self._left_out
            remedy = f" Use a split that has them, or give --columns {target}= to do without." if is_unlabelled else ""
            raise UsageError(
                f"{source.path} has no sample that can be used{self.left_out and ': '}{self.left_out}.{remedy}"
            )

    @property
    def left_out(self) -> str:
        return "; ".join(
            f"{count:,} {why} ({some_of(self._examples[why], count)})" for why, count in self._left_out.items()
        )

    def _fingerprint(self, row: Row | Stray) -> int:
        if isinstance(row, Stray):
            why = row.why
        elif self.target and row.answer is None:
            why = f"without a {self.target}"
        else:
            try:
                fingerprint = self._bare(row).fingerprint()
            except OSError as error:
                why = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
            else:
                if self.target == "label" and row.answer and len(self.labels) < MOST_LABELS:
                    self.labels.add(row.answer)
                return fingerprint
        self._left_out[why] += 1
        self._examples[why] = sorted([*self._examples[why], row.name])[:20]
        return UNUSED

    def _bare(self, row: Row) -> Row:
        return row if self.target else replace(row, answer=None)

    @property
    def known_labels(self) -> Labels:
        return Labels(sorted(self.labels), self.source.class_order, self.source.has_class_folders)

    def draw(self, samples: int, held_out: bool = False, unpack_to: Path | None = None) -> tuple[DataSet, list[Row]]:
        """Return the first of one fixed shuffle, or else the last. A larger draw holds a smaller one.

        Files that lie inside a table are written to the folder `unpack_to`, and the rows get their names there.
        """
        order = [
            fingerprint for _, fingerprint in (heapq.nlargest if held_out else heapq.nsmallest)(samples, self._lots())
        ]
        wanted, found = Counter(order), defaultdict[int, list[Row]](list)
        for fingerprint, row in zip(self._fingerprints, self.source.read(), strict=False):
            if isinstance(row, Row) and len(found.get(fingerprint, ())) < wanted[fingerprint]:
                found[fingerprint].append(_drawn(self._bare(row), unpack_to))
        if sum(map(len, found.values())) < len(order):
            raise UsageError(f"{self.source.path} changed while it was read.")
        rows = [found[fingerprint].pop() for fingerprint in order]
        classes = [self.source.class_order] if self.labels and self.source.class_order else []
        described = DataSet(
            path=str(self.source.path),
            kind=self.source.kind,
            rows=self.rows,
            samples=len(rows),
            held_out=held_out or None,
            target=self.target,
            digest=digest(sorted(self.source.arrays), sorted(self.labels), [row.summary for row in rows], *classes),
            arrays=self.source.arrays or None,
            has_pairs="text_pair" in self.source.columns or None,
        )
        return described, rows

    def _lots(self) -> Iterator[tuple[bytes, int]]:
        """Each row's place in the shuffle. Copies of a row each get their own."""
        import numpy as np

        for fingerprint, copies in itertools.groupby(map(int, np.sort(self._fingerprints))):
            for copy, _ in enumerate(copies if fingerprint != UNUSED else ()):
                yield hashlib.blake2b(b"%d %d" % (fingerprint, copy), digest_size=8).digest(), fingerprint


def _drawn(row: Row, unpack_to: Path | None) -> Row:
    if row.embedded is None:
        return replace(row, content=sha256(Path(row.file))[:16]) if row.file else row
    content = checksum(row.embedded)
    if unpack_to and not (unpack_to / content).exists():
        (unpack_to / content).write_bytes(row.embedded)
    return replace(row, content=content, file=content, embedded=None)
