"""An .npz with an array for each input of a model, whose first axis counts the samples."""

import contextlib
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import some_of
from veribench.core.schema.quality import Columns, NamedArray
from veribench.utils.datasets.rows import Row, Source, checksum

import numpy as np

LABELS = ("label", "labels")
BLOCK_BYTES = 1 << 26


def open_archive(path: Path, given: Columns) -> Source:
    with _opened(path) as members:
        headers = {name: _header(file, f"{name} in {path}") for name, file in members.items()}
    usual = next((name for name in LABELS if name in headers), None)
    if (label := given.get("label") or usual) and label not in headers:
        raise UsageError(f"{path} has no array {label}; it has {some_of(list(headers))}.")
    is_used = bool(given.get("label", label))
    counts = {name: shape[0] if shape else 0 for name, (shape, *_) in headers.items()}
    if len(set(counts.values())) != 1 or list(headers) == [label]:
        held = ", ".join(f"{name} has {count:,}" for name, count in counts.items()) or "it holds no array"
        raise UsageError(f"{path} must hold an array for each input, all with a row for each sample: {held}.")
    if label and is_used and math.prod(headers[label][0][1:]) != 1:
        raise UsageError(f"{label} in {path} has the shape {headers[label][0]}, and must hold one class for each row.")
    arrays = {
        name: NamedArray(shape=list(shape[1:]), dtype="string" if dtype.kind in "US" else dtype.name)
        for name, (shape, _, dtype) in headers.items()
        if name != label
    }

    def rows() -> Iterator[Row]:
        for position, values in enumerate(_rows(path)):
            held = values.pop(label) if label else None
            answer = _as_text(held.item(), path) if held is not None and is_used else None
            content = checksum(b"".join(values[name].tobytes() for name in sorted(values)))
            yield Row(f"row {position}", answer, position=position, content=content)

    columns: Columns = {"label": label} if label and is_used else {}
    return Source(path, "arrays", rows, "label" if columns else None, arrays, columns)


def _as_text(label: object, path: Path) -> str | None:
    try:
        return None if label != label else (label.decode() if isinstance(label, bytes) else str(label)).strip() or None
    except UnicodeDecodeError as error:
        raise UsageError(f"the labels in {path} are bytes that are not UTF-8 text.") from error


def copy_rows(path: Path, positions: Sequence[int], targets: Mapping[str, Path]) -> None:
    """Each named array's rows at `positions`, in that order, as an .npy file."""
    places, copies = {position: place for place, position in enumerate(positions)}, {}
    for position, values in enumerate(_rows(path)):
        for name, target in targets.items() if position in places else ():
            if name not in copies:
                shape, dtype = (len(positions), *values[name].shape), values[name].dtype.newbyteorder("=")
                copies[name] = np.lib.format.open_memmap(target, "w+", dtype, shape)
            copies[name][places[position]] = values[name]
    for copy in copies.values():
        copy.flush()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[dict[str, IO[bytes]]]:
    try:
        with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
            yield {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise UsageError(f"{path} is not a whole .npz file ({error}).") from error


def _header(file: IO[bytes], what: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, by_columns, dtype = read(file)
    if dtype.kind not in "biufUS":
        raise UsageError(f"{what} holds neither numbers nor text, as when its rows differ in length. Pad them.")
    return shape, by_columns, dtype


def _rows(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """`np.load` would hold each array whole."""
    with _opened(path) as members:
        for values in zip(*map(_rows_of, members.values()), strict=True):
            yield dict(zip(members, values, strict=True))


def _rows_of(file: IO[bytes]) -> Iterator[np.ndarray]:
    shape, by_columns, dtype = _header(file, "an array")
    if by_columns:
        yield from _rows_by_columns(file, shape, dtype)
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(dtype.itemsize * math.prod(shape[1:])), dtype).reshape(shape[1:])


def _rows_by_columns(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """A row's values lie all over such an array, so it is unpacked to a file in which blocks of rows can be sought."""
    count, columns = shape[0], math.prod(shape[1:])
    at_once = max(1, BLOCK_BYTES // max(1, columns * dtype.itemsize))
    with tempfile.TemporaryFile(buffering=0) as unpacked:
        shutil.copyfileobj(file, unpacked)
        if unpacked.tell() < count * columns * dtype.itemsize:
            raise EOFError("an array is cut short")
        for first in range(0, count, at_once):
            block = np.empty((columns, min(at_once, count - first)), dtype)
            for column, values in enumerate(block):
                unpacked.seek((column * count + first) * dtype.itemsize)
                unpacked.readinto(values.view(np.uint8).data)
            yield from (np.array(row).reshape(shape[1:], order="F") for row in block.T)
