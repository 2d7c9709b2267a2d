"""One sample, wherever it is kept."""

import base64
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from veribench.core.schema.quality import MARK_LENGTH, Columns, DataKind, NamedArray, Role, Target

ENDINGS: dict[DataKind, tuple[str, ...]] = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
END_BYTES = 4096


def media_of(name: str) -> DataKind | None:
    return next((kind for kind, endings in ENDINGS.items() if name.lower().endswith(endings)), None)


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class Row:
    name: str  # for messages: a path inside the folder, or a line
    answer: str | None = None  # its label or transcript
    text: str | None = None
    file: str | None = None
    position: int | None = None  # in an archive's arrays
    content: str = ""  # a checksum: of its arrays, or of its file once it is drawn
    text_pair: str | None = None
    embedded: bytes | None = None  # a file that lies inside a table, until it is drawn

    @property
    def identity(self) -> tuple[str | None, ...]:
        """Equal for drawn rows that give a model the same input."""
        return self.text, self.content, self.text_pair

    @property
    def summary(self) -> tuple[str | None, ...]:
        """What a digest of the data is made of."""
        return self.answer, self.text, self.content, *([self.text_pair] if self.text_pair else [])

    @property
    def mark(self) -> str:
        """A short name that a drawn row has in every run, and from which its content cannot be read."""
        return base64.urlsafe_b64encode(hashlib.sha256(ascii(self.summary).encode()).digest()).decode()[:MARK_LENGTH]

    def fingerprint(self) -> int:
        """Follows its content and not its name or place. A file is known by its size and its two ends."""
        hasher = hashlib.blake2b(ascii(self.summary).encode(), digest_size=8)
        if self.embedded is not None:
            hasher.update(b"%d" % len(self.embedded) + self.embedded[:END_BYTES] + self.embedded[-END_BYTES:])
        elif self.file:
            with open(self.file, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                hasher.update(str(size).encode() + file.read(END_BYTES))
                file.seek(max(0, size - END_BYTES))
                hasher.update(file.read())
        return int.from_bytes(hasher.digest())


@dataclass(frozen=True, slots=True)
class Stray:
    """Something that is no sample."""

    name: str
    why: str


class Record(NamedTuple):
    """One row of a table, with all its columns."""

    place: str  # such as `line 3`
    values: dict[str, Any]
    file: Path  # that holds it, and where its relative paths start

    @property
    def where(self) -> str:
        return f"{self.place.removesuffix(f' of {self.file.name}')} of {self.file}"


@dataclass(frozen=True)
class Table:
    path: Path
    records: Callable[[], Iterator[Record]]
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of each column for which the file lists them
    media: dict[str, DataKind] = field(default_factory=dict)  # the columns that it declares to hold images or audio


@dataclass(frozen=True)
class Source:
    path: Path
    kind: DataKind
    read: Callable[[], Iterator[Row | Stray]]  # in the same order every time
    answers: Target | None = None  # what its rows' answers are
    arrays: dict[str, NamedArray] = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)  # that are used
    doubts: dict[Role, str] = field(default_factory=dict)  # for a role, a question about a column that is not used
    class_order: list[str] = field(default_factory=list)  # its own list of classes, if it has one
    has_class_folders: bool = False
