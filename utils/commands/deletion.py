"""What --delete-run and --clean-cache share: sizing files, asking first, and deleting without following links."""

import contextlib
import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import format_size


def files_under(folder: Path) -> Iterator[Path]:
    """Yield every file under a folder. Symbolic links are neither followed nor listed, since Veribench writes none."""
    if folder.is_symlink():
        return
    for parent, _, names in os.walk(folder):
        paths = (Path(parent, name) for name in names)
        yield from (path for path in paths if not path.is_symlink())


def total_bytes(files: Iterable[Path]) -> int:
    """Return the total size of the files. One that has disappeared counts as 0."""
    total = 0
    for file in files:
        with contextlib.suppress(OSError):  # A running benchmark may have moved it.
            total += file.stat().st_size
    return total


def format_bytes(count: int) -> str:
    """Return a size for people to read. Below 1 MB it is rounded up to whole kB."""
    return format_size(count / 1e9) if count >= 1e6 else f"{math.ceil(count / 1000)} kB"


def confirm_deletion(question: str, yes: bool) -> bool:
    """Ask the question unless --yes was given, and return whether to delete. Raise UsageError if nobody can answer."""
    if yes:
        return True
    print(f"{question} [y/N] ", end="", flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print()
        raise UsageError("nothing was deleted, since nobody answered. Add --yes to delete without asking.")
    if answer.strip().lower() not in ("y", "yes"):
        print("Nothing was deleted.")
        return False
    return True


def remove(files: Iterable[Path], folders: Iterable[Path]) -> None:
    """Delete the files, and then those of the folders and their subfolders that are empty."""
    for file in files:
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot delete {file}: {error.strerror}.") from error
    for folder in folders:
        if folder.is_symlink():
            continue
        for parent, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(parent)
