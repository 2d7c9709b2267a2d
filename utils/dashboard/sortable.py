"""A table whose figures read as in every other report, and sort as numbers."""

import math
import re
from typing import Any

from veribench.utils.reports.tables import Table
from veribench.utils.reports.text import one_line

import pandas as pd

FIRST_NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")


def sortable(table: Table) -> Any:
    columns: dict[str, list[Any]] = {
        name: [one_line(row[i]) for row in table.rows] for i, name in enumerate(table.header)
    }
    formats = {}
    for name in table.numeric & columns.keys():
        numbers = _numbers(columns[name])
        columns[name] = [numbers.get(text, math.nan) for text in columns[name]]
        formats[name] = {value: text for text, value in numbers.items()}.__getitem__
    frame = pd.DataFrame(columns)
    return frame.style.format(formats, na_rep="") if formats else frame  # type: ignore[arg-type]


def _numbers(texts: list[str]) -> dict[str, float]:
    """Another for each text, even for 226 and 226*, since the number must lead back to it. Words sort last."""
    found: dict[float, str] = {}
    for text in sorted(set(texts) - {""}):
        value = float(match[0].replace(",", "")) if (match := FIRST_NUMBER.search(text)) else 1e300
        while value in found:
            value = math.nextafter(value, math.inf)
        found[value] = text
    return {text: value for value, text in found.items()}
