"""The model of a report: sections of blocks, which the terminal, Markdown, HTML and the dashboard only draw.

The HTML templates tell the kinds of block apart by their class names.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

ANSWER = "Answer"  # the title of the section with which every report begins
# How far past its values an axis may reach for the sake of an interval, as a share of the values' span.
BAR_OVERSHOOT, POINT_OVERSHOOT = 0.25, 1.0

Tone = Literal["good", "neutral", "warning", "bad"]


@dataclass(frozen=True)
class Decision:
    """A conclusion that the reader acts on. Its headlines are shown in bold, and the details give the evidence."""

    tone: Tone
    headlines: list[str]
    details: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    """A table of formatted text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[str]  # the columns that are aligned right
    notes: list[str] = field(default_factory=list)  # shown under the table in every format


@dataclass(frozen=True)
class Mark:
    """One bar or point of a chart."""

    group: str  # decides the colour
    position: Any  # a bar's label, or a point's x
    value: float
    interval: tuple[float, float] | None = None
    label: str = ""  # drawn beside a point, or written in place of a bar's figures
    detail: str = ""  # shown in the tooltip


@dataclass(frozen=True)
class Chart:
    """A chart's marks and axes, independent of the library that draws it."""

    kind: Literal["bars", "lines", "points", "panels"]
    title: str
    value_axis: str
    marks: list[Mark]
    position_axis: str = ""
    scale: Literal["linear", "log", "ordinal", "time"] = "linear"
    rules: list[tuple[Any, str]] = field(default_factory=list)  # vertical lines, as (position, caption)
    limit: float | None = None  # drawn as a horizontal line
    note: str = ""  # shown under the title
    roofs: dict[str, list[tuple[float, float]]] = field(default_factory=dict)  # named lines, which make both axes log
    panels: list["Chart"] = field(default_factory=list)  # bar charts that share the rows of `marks`

    @property
    def value_range(self) -> tuple[float, float]:
        """Return the ends of the value axis. The values set its scale, and a much wider interval is clipped."""
        lines = [position for position, _ in self.rules] if self.kind == "bars" else [self.limit or 0]
        values = [0, *lines, *(mark.value for mark in self.marks)]
        ends = [*values, *(end for mark in self.marks for end in mark.interval or ())]
        room = (max(values) - min(values) or 1) * (BAR_OVERSHOOT if self.kind == "bars" else POINT_OVERSHOOT)
        low, high = max(min(ends), min(values) - room), min(max(ends), max(values) + room)
        return low, high if high > low else low + 1


@dataclass(frozen=True)
class Charts:
    """A block of charts, such as those of one model."""

    title: str
    charts: list[Chart]


@dataclass(frozen=True)
class Sentences:
    """A block of sentences, each shown on its own line."""

    lines: list[str]


@dataclass(frozen=True)
class Commands:
    """A block of commands for the reader to copy, under a caption that says what they do."""

    caption: str
    lines: list[str]


@dataclass(frozen=True)
class Footnote:
    """A remark that is shown in fainter type, such as how a figure is computed."""

    text: str


@dataclass(frozen=True)
class Log:
    """The last lines of a cell's log, and where the whole log is."""

    tail: str
    path: str  # relative to the output folder


@dataclass(frozen=True)
class Note:
    """A failure, skip, warning or finding. `kind` is the word that it is shown under."""

    kind: str
    subject: str  # the cells that it is about; empty where the text names them
    text: str
    log: Log | None = None


@dataclass(frozen=True)
class Notes:
    """A block that lists notes."""

    notes: list[Note]


@dataclass(frozen=True)
class KeyValues:
    """A block of names and values, shown as a table without a header."""

    rows: list[tuple[str, str]]


Block = Decision | Table | Charts | Sentences | Commands | Footnote | Notes | KeyValues


@dataclass(frozen=True)
class Section:
    """A titled group of blocks."""

    title: str
    blocks: list[Block] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """A whole report: its heading and its sections, in the order in which they are shown."""

    title: str
    subtitle: str
    sections: list[Section]
