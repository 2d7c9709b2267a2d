"""Reads users' files, writes files so that a crash leaves the old or the new version, and recognises a full disk."""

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

from veribench.core.common.errors import MachineError, UsageError
from veribench.core.common.formatting import format_size

MIN_FREE_BYTES = 256_000  # a disk with less free space counts as full
DISK_FULL_CODES = {errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}
# Any library may say "File too large" for reasons of its own, so that text counts only in the form that Rust gives it.
DISK_FULL_TEXTS = [os.strerror(n) + (f" (os error {n})" if n == errno.EFBIG else "") for n in DISK_FULL_CODES]


def user_path(text: str | Path) -> Path:
    """Return the path with `~` expanded. `~results` stays as it is if no user has that name."""
    return Path(os.path.expanduser(text))


def working_folder() -> str | None:
    """Return the working folder, or None if it was deleted or has a name that JSON cannot hold."""
    try:
        return os.getcwd().encode().decode()
    except (OSError, UnicodeEncodeError):
        return None


def glob_paths(pattern: Path) -> list[str]:
    """Return the paths that match a pattern in which `*` is the only wildcard."""
    return glob.glob("*".join(map(glob.escape, str(pattern).split("*"))))


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """Return a file's contents, or raise UsageError. A file of over `limit` bytes is rejected without being read."""
    try:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            if limit is None or (S_ISREG(stat.st_mode) and stat.st_size <= limit):
                return file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    raise UsageError(f"{path} is not a file of under {format_size(limit / 1e9)}, which is the limit for such files.")


def read_text(path: Path, limit: int | None = None) -> str:
    """Return a file's text as editors and PowerShell save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from error


def check_starts_as_json(path: Path, expected: str) -> None:
    """Raise UsageError unless the file is blank or begins like a JSON object in UTF-8.

    This avoids reading the whole of a huge file of another kind. `expected` describes the file in the message.
    """
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    text = start.decode("utf-8-sig", errors="replace").lstrip()
    if text and (not text.startswith("{") or "\0" in text[:2]):
        raise UsageError(f"{path} is not {expected}: it begins with {text[:4]!r}, and not as a JSON object in UTF-8.")


def check_valid_utf8(text: str, what: str) -> None:
    """Raise UsageError if a name is not valid UTF-8. `what` says in the message what the name is of.

    Python represents the invalid bytes of a file name or an argument as surrogates, which JSON cannot hold.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        shown = text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
        raise UsageError(f"{what} {shown} is not UTF-8, so a run cannot record it. Rename it.") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that a crash leaves either the old contents or the new."""
    with atomic_replace(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def atomic_replace(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block ends without an error."""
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
    """Append a line and flush it to disk. If a crash left the last line unfinished, start a new line first."""
    with path.open("a+b") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 1))
        lacks_newline = length > 0 and file.read() != b"\n"
        file.write((f"\n{line}\n" if lacks_newline else f"{line}\n").encode())
        file.flush()
        os.fsync(file.fileno())


def digest(*parts: Any, length: int = 16) -> str:
    """Return a short hexadecimal SHA-256 of the values, serialised as JSON."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def as_machine_error(error: BaseException, default_location: Path | str) -> MachineError | None:
    """Return a MachineError if that, or a full disk, is what caused the error. Otherwise return None.

    The message names `default_location` if the error names no file.
    """
    for cause in _exception_chain(error):
        if isinstance(cause, MachineError):
            return cause
        if isinstance(cause, OSError) and cause.errno in DISK_FULL_CODES:
            return MachineError(f"cannot write to {cause.filename or default_location}: {cause.strerror}")
    # Libraries in C++ and Rust pass on only the text of the system's error.
    reason = next((text for text in DISK_FULL_TEXTS if text in str(error)), None)
    return MachineError(f"cannot write to {default_location}: {reason}") if reason else None


def check_disk_space(folders: Iterable[Path]) -> None:
    """Raise MachineError if the disk of any of the folders is full.

    Call it after a failure of unknown cause: a write that ran out of space leaves its disk with nothing free.
    """
    for folder in folders:
        try:
            is_full = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free < MIN_FREE_BYTES
        except OSError:
            continue
        if is_full:
            raise MachineError(f"cannot write to {folder}: {os.strerror(errno.ENOSPC)}")
