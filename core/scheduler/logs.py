"""Names the log file of a cell, and reads or truncates it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.files import digest
from veribench.core.common.notices import COLOUR_CODES
from veribench.core.process.credentials import SERVER_TEXT_PREFIX, redact_secrets

FLOOD_BYTES = 32_000_000
KEPT_BYTES = 64_000
TAIL_LINES = 30
TAIL_BYTES = 4000
NATIVE_FRAME = re.compile(rb'(?m)^  Binary file ".*\n')  # from Python 3.14, these bury a crash's Python frames
MAX_QUOTES_SHOWN = 3


def file_stem(cell_id: str) -> str:
    """Return a name for a cell's files that is safe on any file system. A digest of the id keeps it unique."""
    return f"{re.sub(r'[^A-Za-z0-9_=-]+', '-', cell_id)[:100]}-{digest(cell_id, length=6)}"


def size(log: Path) -> int:
    """Return the size of a log in bytes, or 0 if it cannot be read."""
    try:
        return log.stat().st_size
    except OSError:
        return 0


@dataclass(frozen=True)
class LogTail:
    """The last KEPT_BYTES of a log."""

    content: bytes = b""
    is_truncated: bool = False  # the log is longer, so the first line may be incomplete

    def tail(self) -> str:
        """Return the last lines as a result may store them: without secrets, and without what a server said."""
        lines = NATIVE_FRAME.sub(b"", self.content).split(b"\n")
        whole_lines = lines[1:] if self.is_truncated and len(lines) > 2 else lines
        ending = b"\n".join(line for line in whole_lines if SERVER_TEXT_PREFIX.encode() not in line)[-TAIL_BYTES:]
        text = COLOUR_CODES.sub("", ending.decode(errors="replace"))
        return redact_secrets("\n".join(text.splitlines()[-TAIL_LINES:]))

    def server_quotes(self) -> list[str]:
        """Return the first few distinct lines in which the worker quoted a server, for the terminal."""
        lines = self.content.decode(errors="replace").splitlines()
        return list(dict.fromkeys(line for line in lines if line.startswith(SERVER_TEXT_PREFIX)))[:MAX_QUOTES_SHOWN]


def read_tail(log: Path) -> LogTail:
    """Return the end of a log. It is empty if the log does not exist."""
    if not size(log):
        return LogTail()
    with log.open("rb") as file:
        start = max(0, file.seek(0, os.SEEK_END) - KEPT_BYTES)
        file.seek(start)
        return LogTail(file.read(), is_truncated=start > 0)


def tail(log: Path) -> str:
    """Return the last lines of a log, without secrets and without what a server said."""
    return read_tail(log).tail()


def truncate(log: Path) -> None:
    """Cut the middle out of a flooded log, and keep its beginning and its end."""
    ending = read_tail(log).content
    os.truncate(log, KEPT_BYTES)
    with log.open("ab") as file:
        file.write(b"\n[... output dropped ...]\n" + ending)
