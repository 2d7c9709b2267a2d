"""Where a cell's log lies, and how much of it is kept."""

import os
import re
from pathlib import Path

from veribench.core.files import digest
from veribench.core.notices import COLOUR_CODES

FLOOD_BYTES = 32_000_000
KEPT_BYTES = 64_000
TAIL_LINES = 30
TAIL_BYTES = 4000
NATIVE_FRAME = re.compile(rb'(?m)^  Binary file ".*\n')  # from Python 3.14, these bury a crash's Python frames


def file_stem(cell_id: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_=-]+', '-', cell_id)[:100]}-{digest(cell_id, length=6)}"


def size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0


def _last_bytes(log: Path, count: int) -> bytes:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - count))
        return file.read()


def tail(log: Path) -> str:
    if not size(log):
        return ""
    ending = NATIVE_FRAME.sub(b"", _last_bytes(log, KEPT_BYTES))[-TAIL_BYTES:]
    text = COLOUR_CODES.sub("", ending.decode(errors="replace"))
    return "\n".join(text.splitlines()[-TAIL_LINES:])


def shorten(log: Path) -> None:
    """Keep the beginning and the end of a flooded log."""
    ending = _last_bytes(log, KEPT_BYTES)
    os.truncate(log, KEPT_BYTES)
    with log.open("ab") as file:
        file.write(b"\n[... output dropped ...]\n" + ending)
