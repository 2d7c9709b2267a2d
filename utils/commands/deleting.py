"""Asking first, and removing files without following a link out of their folder."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import size


def files_under(folder: Path) -> Iterator[Path]:
    """A link is neither followed nor counted: we write none."""
    for parent, _, names in () if folder.is_symlink() else os.walk(folder):
        yield from (path for name in names if not (path := Path(parent, name)).is_symlink())


def bytes_of(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with contextlib.suppress(OSError):  # a running benchmark may have moved it
            total += file.stat().st_size
    return total


def size_in_words(count: int) -> str:
    return size(count / 1e9) if count >= 1e6 else f"{-(-count // 1000)} kB"


def is_confirmed(question: str, yes: bool) -> bool:
    if yes:
        return True
    print(f"{question} [y/N] ", end="", flush=True)
    if not (answer := sys.stdin.readline() if sys.stdin else ""):
        print()
        raise UsageError("nothing was deleted, since nobody answered. Add --yes to delete without asking.")
    if answer.strip().lower() not in ("y", "yes"):
        print("Nothing was deleted.")
        return False
    return True


def remove(files: Iterable[Path], folders: Iterable[Path]) -> None:
    """Of the folders, only what is then empty goes."""
    for file in files:
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot delete {file}: {error.strerror}.") from error
    for folder in folders:
        for parent, _, _ in () if folder.is_symlink() else os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(parent)
