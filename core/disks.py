"""Tells a disk's trouble from a model's."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from veribench.core.errors import MachineTrouble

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
