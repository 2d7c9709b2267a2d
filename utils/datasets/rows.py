"""The types that every data reader shares: a sample, a table's record, and a source of samples."""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from veribench.core.schema.quality import SAMPLE_HASH_LENGTH, Columns, DataKind, NamedArray, Role, Target

MEDIA_EXTENSIONS: dict[DataKind, tuple[str, ...]] = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
FINGERPRINT_END_BYTES = 4096


def media_kind(name: str) -> DataKind | None:
    """Return "images" or "audio" by a file's extension, or None for any other file."""
    return next((kind for kind, endings in MEDIA_EXTENSIONS.items() if name.lower().endswith(endings)), None)


def checksum(data: bytes) -> str:
    """Return the first 16 hex digits of the data's SHA-256."""
    return hashlib.sha256(data).hexdigest()[:16]


class Box(NamedTuple):
    """One labelled object in an image."""

    label: str  # its class's name, or its index if the classes have no names
    left: float
    top: float
    right: float
    bottom: float
    is_crowd: bool = False  # it covers many objects, and a detection inside it is neither right nor wrong


class ImageBoxes(NamedTuple):
    """The labelled objects in one image. A row holds them as JSON, in place of a label."""

    boxes: list[Box]
    are_fractions: bool  # the corners are fractions of the image's width and height, and not pixels
    image_size: tuple[float, float] | None = None  # the width and height that the labels state

    def to_json(self) -> str:
        """Return the text that `from_json` reads."""
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> "ImageBoxes":
        """Return the boxes that `to_json` wrote."""
        boxes, *others = json.loads(text)
        return cls([Box(*box) for box in boxes], *others)


@dataclass(frozen=True, slots=True)
class Row:
    """One sample: a text, a file or a position in arrays, with its answer if it has one."""

    name: str  # for messages: a path inside the folder, or a line number
    answer: str | None = None  # its label, its transcript, or the JSON of its `ImageBoxes`
    text: str | None = None
    file: str | None = None
    position: int | None = None  # in the arrays of an .npz file
    content: str = ""  # a checksum: of its arrays, or of its file once it is drawn
    text_pair: str | None = None
    embedded: bytes | None = None  # the bytes of a file inside a table, kept until the row is drawn
    order: int = 0  # once it is drawn, its place among the drawn rows in the data's own order

    @property
    def identity(self) -> tuple[str | None, ...]:
        """Return a key that is equal for drawn rows which give a model the same input."""
        return self.text, self.content, self.text_pair

    @property
    def summary(self) -> tuple[str | None, ...]:
        """Return the fields that the data's digest is computed from."""
        return self.answer, self.text, self.content, *([self.text_pair] if self.text_pair else [])

    @property
    def sample_hash(self) -> str:
        """Return a short hash that identifies a drawn row in every run without revealing its content."""
        return base64.urlsafe_b64encode(hashlib.sha256(ascii(self.summary).encode()).digest()).decode()[
            :SAMPLE_HASH_LENGTH
        ]

    def fingerprint(self) -> int:
        """Return a 64-bit hash of the row's content, which ignores its name and position.

        Only a file's size and its first and last bytes are hashed, so that large data sets are indexed quickly.
        """
        hasher = hashlib.blake2b(ascii(self.summary).encode(), digest_size=8)
        if self.embedded is not None:
            hasher.update(
                b"%d" % len(self.embedded)
                + self.embedded[:FINGERPRINT_END_BYTES]
                + self.embedded[-FINGERPRINT_END_BYTES:]
            )
        elif self.file:
            with open(self.file, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                hasher.update(str(size).encode() + file.read(FINGERPRINT_END_BYTES))
                file.seek(max(0, size - FINGERPRINT_END_BYTES))
                hasher.update(file.read())
        return int.from_bytes(hasher.digest())


@dataclass(frozen=True, slots=True)
class UnusableRow:
    """A file or record that cannot be used as a sample, and why."""

    name: str
    why: str


class TableRecord(NamedTuple):
    """One row of a table, with all its columns."""

    place: str  # such as `line 3`
    values: dict[str, Any]
    file: Path  # the file that holds it; its relative paths start from that file's folder

    @property
    def where(self) -> str:
        """Return the record's place and its file's path, for messages."""
        return f"{self.place.removesuffix(f' of {self.file.name}')} of {self.file}"


@dataclass(frozen=True)
class DataTable:
    """A table in any file format, before its columns are given roles."""

    path: Path
    records: Callable[[], Iterator[TableRecord]]
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, where the file lists them
    media: dict[str, DataKind] = field(default_factory=dict)  # the columns that it declares to hold images or audio


@dataclass(frozen=True)
class DataSource:
    """An opened data set, whose samples can be read any number of times."""

    path: Path
    kind: DataKind
    read: Callable[[], Iterator[Row | UnusableRow]]  # in the same order every time
    answers: Target | None = None  # whether the answers are labels, transcripts or boxes
    arrays: dict[str, NamedArray] = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)  # the column that is used for each role
    column_warnings: dict[Role, str] = field(default_factory=dict)  # by role, a message about an unused column
    class_order: list[str] = field(default_factory=list)  # its own list of classes, if it has one
    has_class_folders: bool = False
    has_queries: bool = False  # its pairs of texts are queries and passages
    is_ordered_by_name: bool = False  # true of a folder's files, which `read` yields in whatever order the disk has
