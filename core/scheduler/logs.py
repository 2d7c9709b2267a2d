"""Where a cell's log lies, and how much of it is kept."""

import os
import re
from pathlib import Path

from veribench.core.common.files import digest
from veribench.core.common.notices import COLOUR_CODES
from veribench.core.process.credentials import SERVER_SAID, hidden

FLOOD_BYTES = 32_000_000
KEPT_BYTES = 64_000
TAIL_LINES = 30
TAIL_BYTES = 4000
NATIVE_FRAME = re.compile(rb'(?m)^  Binary file ".*\n')  # from Python 3.14, these bury a crash's Python frames
MOST_QUOTES_SHOWN = 3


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
    """Return the end of a log as a result may store it: without secrets, and without what a server said."""
    if not size(log):
        return ""
    lines = NATIVE_FRAME.sub(b"", _last_bytes(log, KEPT_BYTES)).split(b"\n")
    whole_lines = lines[1:] if size(log) > KEPT_BYTES and len(lines) > 2 else lines
    ending = b"\n".join(line for line in whole_lines if SERVER_SAID.encode() not in line)[-TAIL_BYTES:]
    text = COLOUR_CODES.sub("", ending.decode(errors="replace"))
    return hidden("\n".join(text.splitlines()[-TAIL_LINES:]))


def server_quotes(log: Path) -> list[str]:
    """Return the first few distinct lines that `quote_the_server` wrote, for the terminal."""
    lines = _last_bytes(log, KEPT_BYTES).decode(errors="replace").splitlines() if size(log) else []
    return list(dict.fromkeys(line for line in lines if line.startswith(SERVER_SAID)))[:MOST_QUOTES_SHOWN]


def shorten(log: Path) -> None:
    """Keep the beginning and the end of a flooded log."""
    ending = _last_bytes(log, KEPT_BYTES)
    os.truncate(log, KEPT_BYTES)
    with log.open("ab") as file:
        file.write(b"\n[... output dropped ...]\n" + ending)
