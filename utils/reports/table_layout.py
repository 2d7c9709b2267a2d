"""Fit a table to a width in characters without losing a figure, for the terminal and for pages."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from veribench.utils.reports.document import Table
from veribench.utils.reports.text import one_line

from rich.cells import cell_len

GAP = 2  # the characters between two columns
LONGEST_UNBROKEN_HEADER = 9
WRAPPED_WIDTHS = (32, 20, 12)  # a longer text wraps at the first of these that leaves room for the figures
# These columns say what a row is about. Those that tell the rows apart are in every part of a split table.
LABELS = ("Model", "Options", "Framework", "Precision", "Device", "Batch", "Load", "Cell", "Metric", "Machine", "Shape")
SERVER_SETTINGS = ("KV cache", "Flash attention", "Micro-batch")  # They are empty in the rows of other runtimes.
# These move into the heading if every row has the same value.
SHAREABLE = (
    *(name for name in LABELS if name not in ("Load", "Cell")),
    *SERVER_SETTINGS,
    "Settings",
    "Inputs",
    "Checked by",
)
# The reader decides by these, so they get their place first, in this order.
DECIDING = (
    *("Status", "Verdict", "Step", "Rank", "Speed-up", "Quality", "decode tokens/s", "Loss (95%)"),
    *("Change", "Interval", "Ratio", "Bound"),
)
# These get their place last.
LEAST_NEEDED = (
    *("KL", "To wrong", "To right", "CV %", "p95 ms", "Checked by", "Inputs", "Timed batches", "Parity error"),
    *("Host MB", "Server MB", "Allocator MB", "Weights MB", "Compile s", "requests/s", *SERVER_SETTINGS),
)

Columns = dict[str, list[str]]  # the cells of each column, by its name


@dataclass(frozen=True)
class TablePart:
    """Some of a table's columns, with all of its rows."""

    table: Table
    widths: list[int]  # that fill the available width
    narrowest: int  # the width of the part when its texts are wrapped


@dataclass(frozen=True)
class TableLayout:
    """A table that was fitted to a width."""

    shared: str  # what all the rows have in common, for the heading
    parts: list[TablePart]  # the first has the deciding columns, and the others have those that did not fit


def lay_out_table(table: Table, width: int) -> TableLayout:
    """Return the table with what its rows share taken out, and split by columns if it is still too wide."""
    columns = {name: [one_line(row[index]) for row in table.rows] for index, name in enumerate(table.header)}
    heading = ""
    if len(table.rows) > 1 or _total(_natural_width(name, cells) for name, cells in columns.items()) > width:
        shared = dict(itertools.islice(_shared_values(columns), len(columns) - 1))
        heading = "; ".join(
            f"{name if all(columns[name]) else f'{name} on the server'}: {value}" for name, value in shared.items()
        )
        columns = {name: cells for name, cells in columns.items() if name not in shared}
    keys = _row_keys(columns)
    labels = [name for name in columns if name in LABELS or name in keys]
    others = sorted((name for name in columns if name not in labels), key=_priority)
    # Texts wrap only as far as it takes to keep them beside the deciding columns.
    texts = (name for name in others if name not in table.numeric and name not in LEAST_NEEDED)
    essential = {*labels, *others[:1], *texts, *(name for name in others if name in DECIDING)}
    for wrapped_width in WRAPPED_WIDTHS:
        least = {name: _least_width(name, cells, table, wrapped_width) for name, cells in columns.items()}
        if _total(least[name] for name in essential) <= width:
            break
    groups = [[*labels, *others[:1]]]
    for name in others[1:]:
        if _total(least[each] for each in (*groups[-1], name)) > width:
            groups.append([*keys])
        groups[-1].append(name)
    parts = ({name: cells for name, cells in columns.items() if name in group} for group in groups)
    return TableLayout(heading, [_part(table, part, least, width) for part in parts])


def _shared_values(columns: Columns) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each column that can move into the heading."""
    for name, cells in columns.items():
        values = set(filter(None, cells) if name in SERVER_SETTINGS else cells)
        if name in SHAREABLE and len(values) == 1:
            yield name, values.pop()


def _row_keys(columns: Columns) -> list[str]:
    """Return the columns that it takes to tell the rows apart."""

    def distinct_rows(names: list[str]) -> int:
        return len(set(zip(*(columns[name] for name in names), strict=True))) or 1

    keys: list[str] = []
    for name in [name for name in (*LABELS, *SERVER_SETTINGS, "Since run") if name in columns] or list(columns)[:1]:
        if distinct_rows([*keys, name]) > distinct_rows(keys):
            keys.append(name)
    return keys


def _priority(name: str) -> int:
    """Return the order in which a column gets its place. Ordinary columns share one, and keep the table's order."""
    if name in DECIDING:
        return DECIDING.index(name) - len(DECIDING)
    return 1 + LEAST_NEEDED.index(name) if name in LEAST_NEEDED else 0


def _total(widths: Iterable[int]) -> int:
    return sum(width + GAP for width in widths) - GAP


def _natural_width(name: str, cells: list[str]) -> int:
    return max(map(cell_len, [name, *cells]))


def _least_width(name: str, cells: list[str], table: Table, wrapped_width: int) -> int:
    """Return the width of a column whose header and texts wrap. Figures and verdicts never do."""
    longest = max(map(cell_len, cells), default=0)
    body = longest if name in table.numeric or name in DECIDING else min(longest, wrapped_width)
    words = name.split() if len(name) > LONGEST_UNBROKEN_HEADER else [name]
    return max(1, body, *(min(cell_len(word), wrapped_width) for word in words))


def _part(table: Table, columns: Columns, least: dict[str, int], width: int) -> TablePart:
    """Return the part with these columns. Spare width keeps the cells from wrapping first, and then the headers."""
    widths = {name: least[name] for name in columns}
    narrowest = _total(widths.values())
    spare = max(0, width - narrowest)
    for with_header in (False, True):
        wanted = {
            name: max(0, _natural_width(name if with_header else "", cells) - widths[name])
            for name, cells in columns.items()
        }
        for position, name in enumerate(sorted(wanted, key=wanted.__getitem__)):
            given = min(wanted[name], spare // (len(wanted) - position))
            widths[name], spare = widths[name] + given, spare - given
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return TablePart(replace(table, header=list(columns), rows=rows), list(widths.values()), narrowest)
