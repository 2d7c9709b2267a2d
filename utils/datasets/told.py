"""Long lists of names, in a message."""

from collections.abc import Sequence

MOST_NAMED = 20


def some_of(names: Sequence[str], count: int | None = None) -> str:
    """`count`: how many there are, if `names` are not all."""
    shown = [name.encode(errors="backslashreplace").decode()[:80] for name in names[:MOST_NAMED]]
    more = (count or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")
