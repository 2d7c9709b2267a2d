"""Read an .npz file that has an array for each input of a model, with the samples along the first axis."""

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
from veribench.core.common.formatting import abbreviated_list
from veribench.core.schema.quality import Columns, NamedArray
from veribench.utils.datasets.rows import DataSource, Row, checksum

import numpy as np

LABEL_ARRAYS = ("label", "labels")
BLOCK_BYTES = 1 << 26


def open_npz(path: Path, user_columns: Columns) -> DataSource:
    """Open an .npz file as a source. The array named label or labels, or by --columns, holds the answers."""
    with _open_arrays(path) as members:
        headers = {name: _read_header(file, f"{name} in {path}") for name, file in members.items()}
    label = user_columns.get("label") or next((name for name in LABEL_ARRAYS if name in headers), None)
    if label and label not in headers:
        raise UsageError(f"{path} has no array {label}; it has {abbreviated_list(list(headers))}.")
    uses_labels = bool(user_columns.get("label", label))  # an empty name turns the labels off
    counts = {name: shape[0] if shape else 0 for name, (shape, *_) in headers.items()}
    if len(set(counts.values())) != 1 or list(headers) == [label]:
        row_counts = ", ".join(f"{name} has {count:,}" for name, count in counts.items()) or "it holds no array"
        raise UsageError(f"{path} must hold an array for each input, all with a row for each sample: {row_counts}.")
    if label and uses_labels and math.prod(headers[label][0][1:]) != 1:
        raise UsageError(f"{label} in {path} has the shape {headers[label][0]}, and must hold one class for each row.")
    arrays = {
        name: NamedArray(shape=list(shape[1:]), dtype="string" if dtype.kind in "US" else dtype.name)
        for name, (shape, _, dtype) in headers.items()
        if name != label
    }

    def rows() -> Iterator[Row]:
        for position, values in enumerate(_rows(path)):
            raw_label = values.pop(label) if label else None
            answer = _label_as_text(raw_label.item(), path) if raw_label is not None and uses_labels else None
            content = checksum(b"".join(values[name].tobytes() for name in sorted(values)))
            yield Row(f"row {position}", answer, position=position, content=content)

    columns: Columns = {"label": label} if label and uses_labels else {}
    return DataSource(path, "arrays", rows, "label" if columns else None, arrays, columns)


def _label_as_text(label: object, path: Path) -> str | None:
    """Return a label as text, or None if it is NaN or blank."""
    if label != label:
        return None
    try:
        return (label.decode() if isinstance(label, bytes) else str(label)).strip() or None
    except UnicodeDecodeError as error:
        raise UsageError(f"the labels in {path} are bytes that are not UTF-8 text.") from error


def copy_rows(path: Path, positions: Sequence[int], targets: Mapping[str, Path]) -> None:
    """Write the rows at `positions`, in that order, to an .npy file for each array that `targets` names."""
    new_positions, copies = {position: new_position for new_position, position in enumerate(positions)}, {}
    for position, values in enumerate(_rows(path)):
        if position not in new_positions:
            continue
        for name, target in targets.items():
            if name not in copies:
                shape, dtype = (len(positions), *values[name].shape), values[name].dtype.newbyteorder("=")
                copies[name] = np.lib.format.open_memmap(target, "w+", dtype, shape)
            copies[name][new_positions[position]] = values[name]
    for copy in copies.values():
        copy.flush()


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[dict[str, IO[bytes]]]:
    """Open every array in the file, by name. Raise UsageError if the file is damaged."""
    try:
        with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
            yield {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise UsageError(f"{path} is not a whole .npz file ({error}).") from error


def _read_header(file: IO[bytes], what: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an array's .npy header, and return its shape, whether it is in Fortran order, and its dtype."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, is_fortran_order, dtype = read(file)
    if dtype.kind not in "biufUS":
        raise UsageError(f"{what} holds neither numbers nor text, as when its rows differ in length. Pad them.")
    return shape, is_fortran_order, dtype


def _rows(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """Yield each sample's values by array name. It streams them, where `np.load` would load each array whole."""
    with _open_arrays(path) as members:
        for values in zip(*map(_array_rows, members.values()), strict=True):
            yield dict(zip(members, values, strict=True))


def _array_rows(file: IO[bytes]) -> Iterator[np.ndarray]:
    shape, is_fortran_order, dtype = _read_header(file, "an array")
    if is_fortran_order:
        yield from _fortran_order_rows(file, shape, dtype)
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(dtype.itemsize * math.prod(shape[1:])), dtype).reshape(shape[1:])


def _fortran_order_rows(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield the rows of an array that is stored in Fortran order.

    A row's values are spread over the whole array, so it is unpacked to a temporary file, and blocks of rows are read
    from there.
    """
    count, columns = shape[0], math.prod(shape[1:])
    block_rows = max(1, BLOCK_BYTES // max(1, columns * dtype.itemsize))
    with tempfile.TemporaryFile(buffering=0) as unpacked:
        shutil.copyfileobj(file, unpacked)
        if unpacked.tell() < count * columns * dtype.itemsize:
            raise EOFError("an array is cut short")
        for first in range(0, count, block_rows):
            block = np.empty((columns, min(block_rows, count - first)), dtype)
            for column, values in enumerate(block):
                unpacked.seek((column * count + first) * dtype.itemsize)
                unpacked.readinto(values.view(np.uint8).data)
            yield from (np.array(row).reshape(shape[1:], order="F") for row in block.T)
