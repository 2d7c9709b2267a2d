"""An .npz with an array for each input of a model, whose first axis counts the samples."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from veribench.core.errors import UsageError
from veribench.core.quality import NamedArray
from veribench.utils.datasets.rows import Row, Source, checksum

import numpy as np

LABELS = ("label", "labels")


def open_archive(path: Path) -> Source:
    with _opened(path) as members:
        headers = {name: _header(file, f"{name} in {path}") for name, file in members.items()}
    label = next((name for name in LABELS if name in headers), None)
    counts = {name: shape[0] if shape else 0 for name, (shape, *_) in headers.items()}
    if len(set(counts.values())) != 1 or list(headers) == [label]:
        held = ", ".join(f"{name} has {count:,}" for name, count in counts.items()) or "it holds no array"
        raise UsageError(f"{path} must hold an array for each input, all with a row for each sample: {held}.")
    if label and math.prod(headers[label][0][1:]) != 1:
        raise UsageError(f"{label} in {path} has the shape {headers[label][0]}, and must hold one class for each row.")
    arrays = {
        name: NamedArray(shape=list(shape[1:]), dtype="string" if dtype.kind in "US" else dtype.name)
        for name, (shape, _, dtype) in headers.items()
        if name != label
    }

    def rows() -> Iterator[Row]:
        for position, values in enumerate(_rows(path)):
            answer = values.pop(label).astype(str).item() if label else None
            content = checksum(b"".join(values[name].tobytes() for name in sorted(values)))
            yield Row(f"row {position}", answer, position=position, content=content)

    return Source(path, "arrays", rows, "label" if label else None, arrays)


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
    if by_columns:  # its rows do not lie together
        yield from map(np.asarray, np.frombuffer(file.read(), dtype).reshape(shape, order="F"))
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(dtype.itemsize * math.prod(shape[1:])), dtype).reshape(shape[1:])
