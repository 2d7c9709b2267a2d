"""Numbers for reading, and names and reasons that stay text wherever they are shown."""

import math
import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def one_line(text: str) -> str:
    """No line breaks, and no escape sequences for a terminal to act on."""
    return _CONTROL.sub(lambda match: " " if match[0].isspace() else ascii(match[0])[1:-1], text)


def markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(header: list[str], rows: list[list[str]], right: set[str]) -> str:
    rule = ["---:" if name in right else "---" for name in header]
    lines = [list(map(markdown, header)), rule, *(list(map(markdown, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_code(lines: list[str]) -> str:
    """Indented, since no content can end such a block early."""
    return "\n".join(f"    {one_line(line)}" for line in lines)


def spreadsheet(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def number(value: float | None) -> str:
    """Three significant digits, and every digit before the point."""
    if value is None:
        return ""
    if value == 0 or abs(value) < 1e-4:
        return f"{value:.2g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def speed_up(ratio: float | None) -> str:
    return "" if not ratio else f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def first_few(names: Sequence[str], count: int) -> str:
    return ", ".join(names if len(names) <= count else [*names[:count], "..."])


def utc(time: str | None) -> str:
    """A stored time, to the minute."""
    return f"{time[:16].replace('T', ' ')} UTC" if time else ""
