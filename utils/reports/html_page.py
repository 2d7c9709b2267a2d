"""Render a run's report as a Markdown or HTML page. The HTML is one file, with no script and nothing to fetch."""

import math
from dataclasses import dataclass

from veribench.core.schema import Run
from veribench.utils.config import DATA
from veribench.utils.reports.charts import PALETTE, Chart
from veribench.utils.reports.run_report import Block, Footnote, Note, Notes, Sentences, run_report
from veribench.utils.reports.tables import Table
from veribench.utils.reports.text import escape_markdown, format_number, markdown_table, one_line

import jinja2

# The edges of a scatter plot's drawing area, in the coordinates of its SVG in data/blocks.html.
LEFT, RIGHT, TOP, BOTTOM = 44, 470, 10, 220


def as_markdown(run: Run) -> str:
    """Return the run's report as Markdown, without charts."""
    report = run_report(run)
    parts = [
        f"# {escape_markdown(report.title)}",
        escape_markdown(". ".join(filter(None, [report.date, report.system]))),
        report.tally,
    ]
    for section in report.sections:
        if not isinstance(section.blocks[0], Table):  # a table brings its own heading
            parts.append(f"## {section.title}")
        parts += map(_markdown_block, section.blocks)
    return "\n\n".join(parts) + "\n"


def _markdown_block(block: Block) -> str:
    match block:
        case Table(title, header, rows, numeric, notes):
            return "\n\n".join(
                [f"## {escape_markdown(title)}", markdown_table(header, rows, numeric), *map(escape_markdown, notes)]
            )
        case Sentences(lines):
            return "\n".join(f"- {escape_markdown(line)}" for line in lines)
        case Footnote(text):
            return escape_markdown(text)
        case Notes():
            return "\n".join(map(_markdown_note, block.notes))
    raise TypeError(f"Markdown cannot show {type(block).__name__}")


def _markdown_note(note: Note) -> str:
    subject = f" {escape_markdown(note.subject)}" if note.subject else ""
    return f"- **{note.kind}**{subject}: {escape_markdown(note.text)}"


def as_html(run: Run) -> str:
    """Return the run's report as a whole HTML page, with charts."""
    groups = dict.fromkeys(result.framework for result in run.results) | dict.fromkeys(r.precision for r in run.results)
    return _template("report.html").render(
        report=run_report(run, with_charts=True),
        colours={group: PALETTE[index % len(PALETTE)] for index, group in enumerate(groups)},
    )


def as_fragment(run: Run) -> str:
    """Return the run's report without charts, as HTML to embed in another page such as a notebook."""
    return _template("fragment.html").render(report=run_report(run))


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": format_number, "line": one_line, "kind": lambda block: type(block).__name__}
    environment.filters["scatter"] = _lay_out_scatter
    return environment.get_template(name)


@dataclass(frozen=True)
class Point:
    """One point of a scatter plot, in SVG coordinates."""

    x: float
    y: float
    ends: tuple[float, float]  # the y coordinates of its interval
    key: int  # its group's number in the legend
    colour: str
    label: str


@dataclass(frozen=True)
class Scatter:
    """A point or line chart in SVG coordinates. It is laid out here because the page has no script to do that."""

    points: list[Point]
    legend: list[tuple[str, str]]  # each group, with its colour
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: float | None
    lines: list[tuple[str, str]]  # each line's SVG points, with its colour
    roofs: dict[str, list[tuple[float, float]]]  # the corners of each, by its name


def _ticks(values: list[float]) -> list[float]:
    """Return about five round tick values that span `values` and include 0."""
    low, high = min(0, *values), max(0, *values)
    rough_step = (high - low or 1) / 5
    magnitude = 10 ** math.floor(math.log10(rough_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= rough_step)
    return [step * n for n in range(math.floor(low / step), math.floor(high / step) + 2)]


def _powers_of_ten(values: list[float]) -> list[float]:
    """Return the ticks of a logarithmic axis that spans `values`."""
    return [
        10.0**power for power in range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
    ]


def _lay_out_scatter(chart: Chart) -> Scatter:
    """Return the chart's points, lines and ticks in SVG coordinates."""
    corners = [corner for roof in chart.roofs.values() for corner in roof]
    ticks, limits = (_powers_of_ten, []) if chart.roofs else (_ticks, [chart.limit or 0])
    x_values = ticks([*(mark.position for mark in chart.marks), *(across for across, _ in corners)])
    ends = [end for mark in chart.marks for end in mark.interval or [mark.value]]
    y_values = ticks([*limits, *ends, *(up for _, up in corners)])

    def along(value: float, axis: list[float]) -> float:
        """Return how far along an axis with those ticks the value lies, from 0 to 1."""
        here, first, last = map(math.log10 if chart.roofs else float, (value, axis[0], axis[-1]))
        return (here - first) / (last - first)

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * along(value, x_values), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * along(value, y_values), 1)

    indices = {group: index for index, group in enumerate(dict.fromkeys(mark.group for mark in chart.marks))}
    colours = {group: PALETTE[index % len(PALETTE)] for group, index in indices.items()}
    points = []
    for mark in chart.marks:
        low, high = mark.interval or (mark.value, mark.value)
        key, colour = indices[mark.group] + 1, colours[mark.group]
        points.append(Point(x(mark.position), y(mark.value), (y(low), y(high)), key, colour, mark.label))
    paths = {colour: " ".join(f"{p.x},{p.y}" for p in points if p.colour == colour) for colour in colours.values()}
    return Scatter(
        points=points,
        legend=list(colours.items()),
        x_ticks=[(x(value), f"{value:,g}") for value in x_values],
        y_ticks=[(y(value), f"{value:,g}") for value in y_values],
        limit=None if chart.limit is None else y(chart.limit),
        lines=[(path, colour) for colour, path in paths.items()] if chart.kind == "lines" else [],
        roofs={name: [(x(across), y(up)) for across, up in roof] for name, roof in chart.roofs.items()},
    )
