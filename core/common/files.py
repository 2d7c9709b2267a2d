"""Reading what people save, and writing so that a crash leaves the old file or the new one."""

import contextlib
import errno
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO

from veribench.core.common.errors import MachineTrouble, UsageError
from veribench.core.common.formatting import size

# MERGED: Tells a disk's trouble from a model's.


FULL_BYTES = 256_000
NO_ROOM = {errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}
# Anyone's own message may say "File too large", so that counts only in Rust's form.
NO_ROOM_IN_WORDS = [os.strerror(n) + (f" (os error {n})" if n == errno.EFBIG else "") for n in NO_ROOM]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def trouble_behind(error: BaseException, place: Path | str) -> MachineTrouble | None:
    """`place` is named where the error names no file."""
    for cause in _causes(error):
        if isinstance(cause, MachineTrouble):
            return cause
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return MachineTrouble(f"cannot write to {cause.filename or place}: {cause.strerror}")
    # Libraries in C++ and Rust pass on only the system's words.
    said = next((words for words in NO_ROOM_IN_WORDS if words in str(error)), None)
    return MachineTrouble(f"cannot write to {place}: {said}") if said else None


def check_room(folders: Iterable[Path]) -> None:
    """After a fault of unknown cause. A write that fails leaves its disk with nothing free."""
    for folder in folders:
        try:
            is_full = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free < FULL_BYTES
        except OSError:
            continue
        if is_full:
            raise MachineTrouble(f"cannot write to {folder}: {os.strerror(errno.ENOSPC)}")


def user_path(text: str | Path) -> Path:
    """With `~` expanded. `~results`, where no user has that name, stays as it is."""
    return Path(os.path.expanduser(text))


def working_folder() -> str | None:
    """Return the working folder, or None if it was deleted or has a name that JSON cannot hold."""
    try:
        return os.getcwd().encode().decode()
    except (OSError, UnicodeEncodeError):
        return None


def matching(pattern: Path) -> list[str]:
    """Return the files that a path with `*` in it stands for. Every other character stands for itself."""
    return glob.glob("*".join(map(glob.escape, str(pattern).split("*"))))


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """A file of over `limit` bytes is refused without being read."""
    try:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            if limit is None or (S_ISREG(stat.st_mode) and stat.st_size <= limit):
                return file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    raise UsageError(f"{path} is not a file of under {size(limit / 1e9)}, which is the limit for its kind.")


def read_text(path: Path, limit: int | None = None) -> str:
    """Read text as editors and PowerShell save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from error


def check_starts_as_json(path: Path, expected: str) -> None:
    """Spares reading a huge file that is something else."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    text = start.decode("utf-8-sig", errors="replace").lstrip()
    if text and (not text.startswith("{") or "\0" in text[:2]):
        raise UsageError(f"{path} is not {expected}: it begins with {text[:4]!r}, and not as a JSON object in UTF-8.")


def check_is_text(text: str, what: str) -> None:
    """A name in another encoding reaches Python with surrogates for its odd bytes, and JSON cannot hold those."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        shown = text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
        raise UsageError(f"{what} {shown} is not UTF-8, so a run cannot record it. Rename it.") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_line(path: Path, line: str) -> None:
    """Append to a file whose last line a crash may have torn, without joining the two."""
    with path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 1))
        is_torn = size > 0 and file.read() != b"\n"
        file.write((f"\n{line}\n" if is_torn else f"{line}\n").encode())
        file.flush()
        os.fsync(file.fileno())


def digest(*parts: Any, length: int = 16) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
