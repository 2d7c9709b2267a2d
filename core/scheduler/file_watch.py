"""Detects a change to a user's file during a run, which would mix rounds of two different models."""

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


def _stamp(name: str) -> Stamp:
    """Return a file's size and times, or None if it is missing. They change with any write, even of the same bytes."""
    try:
        stat = os.stat(name)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _stamps(names: Iterable[str]) -> dict[str, Stamp]:
    return {name: _stamp(name) for name in names}


def digests(names: Iterable[str]) -> dict[str, str]:
    """Return a digest of each file's content. It is computed again only after the file has been written to."""
    return {name: _digest(name, _stamp(name)) for name in names}


def changed_files(planned: Mapping[str, str]) -> list[str]:
    """Return the files whose digests are no longer those in `planned`."""
    return [name for name, current in digests(planned).items() if current != planned[name]]


@cache
def _digest(name: str, _: Stamp) -> str:
    """Return a file's digest. For Python only the syntax tree counts, since comments and layout change nothing."""
    try:
        return (
            digest(ast.dump(ast.parse(Path(name).read_bytes())))
            if name.endswith(".py")
            else file_digest(Path(name))[:16]
        )
    except (OSError, SyntaxError, ValueError, RecursionError):
        return "unreadable"


def check_unchanged(cell: Cell) -> None:
    """Raise CellEnded if one of the cell's files has changed since the run was planned."""
    _fail_if_changed(changed_files(cell.files))


def _fail_if_changed(changed: list[str]) -> None:
    if changed:
        detail = f"{changed[0]} was edited or removed during the run. Start a new run"
        raise CellEnded("FAIL", Fault.MODEL_CHANGED.message(detail))


class FileWatch:
    """Watches a cell's files over its rounds. Its methods raise CellEnded once the model has changed.

    A file that the user's code merely names may be that code's output. So it may change before the first round that
    counts, and it is no longer watched once it has been written to in two rounds in a row.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._named = digests(cell.named_files)
        self._has_valid_round = False
        self._written_last_round: set[str] = set()
        self._written_this_round: set[str] = set()  # in the attempts at it that did not count

    @property
    def named_files_digest(self) -> str | None:
        """Return one digest of the watched files that the user's code names, or None if there are none."""
        return digest(self._named) if self._named else None

    def before_round(self) -> None:
        """Note the state of the files at the start of a round."""
        self._stamps = _stamps([*self._cell.files, *self._named])
        check_unchanged(self._cell)

    def check_after_round(self) -> bool:
        """Return whether the round counts: no watched file was written to during it, not even to be put back."""
        check_unchanged(self._cell)
        written = {name for name, before in self._stamps.items() if _stamp(name) != before}
        for name in written & (self._written_last_round | self._written_this_round) & self._named.keys():
            del self._named[name]
            written.remove(name)
        self._written_this_round |= written
        if written:
            return False
        self._written_last_round, self._written_this_round = self._written_this_round, set()
        if not self._has_valid_round:
            self._named, self._has_valid_round = digests(self._named), True
        _fail_if_changed(changed_files(self._named))
        return True
