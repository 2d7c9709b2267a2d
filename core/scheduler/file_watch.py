"""Notices when a user's file changes under a run, whose rounds would then be of two models."""

import ast
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from veribench.core.common.cache import file_digest
from veribench.core.common.files import digest
from veribench.core.common.notices import Fault
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell

Stamp = tuple[int, int, int] | None


def stamp(name: str) -> Stamp:
    """Changes with any write, even one of the same bytes."""
    try:
        stat = os.stat(name)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def stamps(names: Iterable[str]) -> dict[str, Stamp]:
    return {name: stamp(name) for name in names}


def digests(names: Iterable[str]) -> dict[str, str]:
    return {name: _digest(name, stamp(name)) for name in names}


def changed_files(planned: Mapping[str, str]) -> list[str]:
    return [name for name, now in digests(planned).items() if now != planned[name]]


@cache
def _digest(name: str, _: Stamp) -> str:
    """Of Python, only the code counts: comments and layout change nothing that runs."""
    try:
        return (
            digest(ast.dump(ast.parse(Path(name).read_bytes())))
            if name.endswith(".py")
            else file_digest(Path(name))[:16]
        )
    except (OSError, SyntaxError, ValueError, RecursionError):
        return "unreadable"


def check_unchanged(cell: Cell) -> None:
    _fail_for(changed_files(cell.files))


def _fail_for(changed: list[str]) -> None:
    if changed:
        detail = f"{changed[0]} was edited or removed during the run. Start a new run"
        raise CellEnded("FAIL", Fault.MODEL_CHANGED.saying(detail))


class FileWatch:
    """Over the rounds of one cell. Its methods raise CellEnded once the model is another.

    A file that the code merely names may be its own output. It may write that before its first round counts, and a
    file that is written to in two rounds in a row is no longer watched.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._named = digests(cell.named_files)
        self._has_a_round = False
        self._written_last_round: set[str] = set()
        self._written_this_round: set[str] = set()  # in the attempts at it that did not count

    @property
    def named_digest(self) -> str | None:
        return digest(self._named) if self._named else None

    def before_round(self) -> None:
        self._stamps = stamps([*self._cell.files, *self._named])
        check_unchanged(self._cell)

    def held_still(self) -> bool:
        """No watched file was written to during the round, not even to be put back."""
        check_unchanged(self._cell)
        written = {name for name, before in self._stamps.items() if stamp(name) != before}
        for name in written & (self._written_last_round | self._written_this_round) & self._named.keys():
            del self._named[name]
            written.remove(name)
        self._written_this_round |= written
        if written:
            return False
        self._written_last_round, self._written_this_round = self._written_this_round, set()
        if not self._has_a_round:
            self._named, self._has_a_round = digests(self._named), True
        _fail_for(changed_files(self._named))
        return True
