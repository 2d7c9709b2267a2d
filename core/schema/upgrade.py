"""Fills in what the first files of format 1 held only as words, once, as they are read.

A script that appends plain text to `self.warnings` comes this way too. Nothing else reads meaning into a message
or an id.
"""

from veribench.core.common.notices import Fault


def warning_kind(text: str) -> str:
    return text.partition(":")[0]


def fault(reason: str) -> str | None:
    return next((kind.value for kind in Fault if kind.label and reason.startswith(kind.saying(""))), None)


def ordinal(cell_id: str) -> int | None:
    _, mark, number = cell_id.rpartition("#")
    return int(number) if mark and number.isdecimal() else None
