"""Sizes, durations and counts, in words."""

from collections.abc import Sequence

# MERGED: Long lists of names, in a message.


MOST_NAMED = 20


def some_of(names: Sequence[str], count: int | None = None) -> str:
    """`count`: how many there are, if `names` are not all."""
    shown = [name.encode(errors="backslashreplace").decode()[:80] for name in names[:MOST_NAMED]]
    more = (count or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def size(gigabytes: float) -> str:
    return f"{gigabytes:.1f} GB" if gigabytes >= 1 else f"{max(1, round(gigabytes * 1000))} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
