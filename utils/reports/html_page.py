"""The HTML report: one file, with no script and nothing to fetch."""

import math
from dataclasses import dataclass

from veribench.core.schema import Run
from veribench.utils.config import DATA
from veribench.utils.reports import charts
from veribench.utils.reports.charts import PALETTE, Chart
from veribench.utils.reports.run_report import run_report
from veribench.utils.reports.text import number, one_line

import jinja2

# MERGED: Where the points of a chart lie in the HTML report, which has no script to draw them.


LEFT, RIGHT, TOP, BOTTOM = 44, 470, 10, 220


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    ends: tuple[float, float]  # of its interval
    key: int  # in the legend
    colour: str
    label: str


@dataclass(frozen=True)
class Scatter:
    points: list[Point]
    legend: list[tuple[str, str]]  # each group, with its colour
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: float | None
    lines: list[tuple[str, str]]  # the points of each, and its colour


def _ticks(values: list[float]) -> list[float]:
    low, high = min(0, *values), max(0, *values)
    rough = (high - low or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    return [step * n for n in range(math.floor(low / step), math.floor(high / step) + 2)]


def scatter(chart: Chart) -> Scatter:
    across = _ticks([mark.position for mark in chart.marks])
    up = _ticks([chart.limit or 0, *(end for mark in chart.marks for end in mark.interval or [mark.value])])

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - across[0]) / (across[-1] - across[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    keys = {group: number for number, group in enumerate(dict.fromkeys(mark.group for mark in chart.marks))}
    colours = {group: PALETTE[number % len(PALETTE)] for group, number in keys.items()}
    points = [
        Point(x(mark.position), y(mark.value), (y(low), y(high)), keys[mark.group] + 1, colours[mark.group], mark.label)
        for mark in chart.marks
        for low, high in [mark.interval or (mark.value, mark.value)]
    ]
    x_ticks, y_ticks = [(x(each), f"{each:,g}") for each in across], [(y(each), f"{each:,g}") for each in up]
    joined = {colour: [f"{p.x},{p.y}" for p in points if p.colour == colour] for colour in colours.values()}
    lines = [(" ".join(each), colour) for colour, each in joined.items() if chart.kind == "lines"]
    return Scatter(
        points, list(colours.items()), x_ticks, y_ticks, None if chart.limit is None else y(chart.limit), lines
    )


def as_html(run: Run) -> str:
    groups = dict.fromkeys(result.framework for result in run.results) | dict.fromkeys(r.precision for r in run.results)
    return _template("report.html").render(
        report=run_report(run, with_charts=True),
        colours={group: charts.PALETTE[index % len(charts.PALETTE)] for index, group in enumerate(groups)},
    )


def as_fragment(run: Run) -> str:
    """The tables and notes, for a page that is somebody else's."""
    return _template("fragment.html").render(report=run_report(run))


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "line": one_line, "kind": lambda block: type(block).__name__}
    environment.filters["scatter"] = scatter
    return environment.get_template(name)
