"""Format numbers for reading, and escape text so that no terminal, Markdown viewer or spreadsheet acts on it."""

import math
import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def one_line(text: str) -> str:
    """Return the text with line breaks turned into spaces and other control characters escaped."""
    return _CONTROL.sub(lambda match: " " if match[0].isspace() else ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    """Return the text on one line, escaped so that Markdown shows it literally."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(header: list[str], rows: list[list[str]], numeric: set[str]) -> str:
    """Return a Markdown table with escaped text. The columns named in `numeric` are aligned right."""
    rule = ["---:" if name in numeric else "---" for name in header]
    lines = [list(map(escape_markdown, header)), rule, *(list(map(escape_markdown, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_code(lines: list[str]) -> str:
    """Return the lines as a Markdown code block. It is indented, not fenced, so no content can end it early."""
    return "\n".join(f"    {one_line(line)}" for line in lines)


def escape_formula(value: object) -> object:
    """Return the value with a leading apostrophe if a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_number(value: float | None) -> str:
    """Format a value with three significant digits, keeping every digit before the point. None gives ""."""
    if value is None:
        return ""
    if value == 0 or abs(value) < 1e-4:
        return f"{value:.2g}"
    rounded = float(f"{value:.3g}")  # so that 9.996 gets the decimals of 10.0
    decimals = max(0, 2 - math.floor(math.log10(abs(rounded))))
    return f"{value:,.{decimals}f}"


def format_interval(interval: tuple[float, float]) -> str:
    """Format the two ends of an interval, such as "39.0 to 41.0"."""
    return " to ".join(map(format_number, interval))


def format_speed_up(ratio: float | None) -> str:
    """Format a ratio of speeds, such as "1.25x". None gives ""."""
    if not ratio:
        return ""
    return f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def format_speed_up_range(ratios: Sequence[float]) -> str:
    """Format the smallest and the largest of the ratios, such as "6.10x to 9.80x", or one if they read the same."""
    return " to ".join(dict.fromkeys(map(format_speed_up, (min(ratios), max(ratios)))))


def first_few(names: Sequence[str], count: int) -> str:
    """Join the first `count` names with commas, and add "..." if there are more."""
    return ", ".join(names if len(names) <= count else [*names[:count], "..."])


def format_utc(time: str | None) -> str:
    """Format a stored ISO time to the minute. None gives ""."""
    return f"{time[:16].replace('T', ' ')} UTC" if time else ""
