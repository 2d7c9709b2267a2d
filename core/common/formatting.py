"""Formats lists of names, durations, sizes and counts for messages."""

from collections.abc import Sequence

MAX_NAMES_LISTED = 20


def abbreviated_list(names: Sequence[str], count: int | None = None) -> str:
    """Return the first few names, joined by commas and followed by "and N more" if there are others.

    `count` is the total, if `names` holds only some of them.
    """
    shown = [name.encode(errors="backslashreplace").decode()[:80] for name in names[:MAX_NAMES_LISTED]]
    more = (count or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")


def format_duration(seconds: float) -> str:
    """Return a rounded duration, such as "40 s", "12 min" or "1.5 h"."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_size(gigabytes: float) -> str:
    """Return a rounded size, such as "45 MB" or "1.2 GB"."""
    return f"{gigabytes:.1f} GB" if gigabytes >= 1 else f"{max(1, round(gigabytes * 1000))} MB"


def pluralize(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun if count == 1 else plural_of(noun)}"


def plural_of(noun: str) -> str:
    """Return the plural of a regular English noun, such as "runs", "batches" or "queries"."""
    if noun.endswith("ry"):
        return f"{noun[:-1]}ies"
    return f"{noun}es" if noun.endswith("ch") else f"{noun}s"
