"""Work out where a chart's bars, points and ticks go in HTML, since the pages have no script to do that."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from veribench.utils.reports.document import Chart, Mark
from veribench.utils.reports.text import format_interval, format_number

# This is the colour-blind-safe Okabe-Ito palette, without the shades that vanish on white or on black.
PALETTE = ["#3B8BC8", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#8C8C8C"]
VERDICT_COLOURS = {"slower": "#D55E00", "faster": "#009E73", "inconclusive": "#E69F00", "same": "#8C8C8C"}
# The edges of a scatter plot's drawing area, in the coordinates of its SVG in data/blocks.html.
LEFT, RIGHT, TOP, BOTTOM = 48, 376, 12, 200


def group_colours(charts: Iterable[Chart]) -> dict[str, str]:
    """Return a colour for each group of the bar charts, so that it has the same one in all of them."""
    groups = sorted({mark.group for chart in charts if chart.kind in ("bars", "panels") for mark in chart.marks})
    return {group: PALETTE[index % len(PALETTE)] for index, group in enumerate(groups)} | VERDICT_COLOURS


@dataclass(frozen=True)
class Bar:
    """One bar. Its positions are percentages of the axis."""

    ends: tuple[float, float]
    interval: tuple[float, float] | None
    is_clipped: tuple[bool, bool]  # whether each end of the interval lies past the axis
    rules: list[float]
    figure: str
    interval_text: str


def lay_out_bar(mark: Mark, chart: Chart) -> Bar:
    """Return where a mark's bar and interval lie on the chart's axis, and their figures as text."""
    first, last = chart.value_range

    def percent(value: float) -> float:
        return round(100 * min(1, max(0, (value - first) / (last - first))), 1)

    low, high = mark.interval or (mark.value, mark.value)
    return Bar(
        ends=(percent(min(0, mark.value)), percent(max(0, mark.value))),
        interval=(percent(low), percent(high)) if mark.interval else None,
        is_clipped=(low < first, high > last),
        rules=[percent(position) for position, _ in chart.rules],
        figure=mark.label or format_number(mark.value),
        interval_text=f"({format_interval(mark.interval)})" if mark.interval and not mark.label else "",
    )


@dataclass(frozen=True)
class Point:
    """One point of a scatter plot, in SVG coordinates."""

    x: float
    y: float
    ends: tuple[float, float]  # the y coordinates of its interval
    is_clipped: tuple[bool, bool]
    key: int  # its group's number in the legend
    colour: str
    label: str


@dataclass(frozen=True)
class Scatter:
    """A point or line chart in SVG coordinates."""

    points: list[Point]
    legend: list[tuple[str, str]]  # each group, with its colour
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: float | None
    lines: list[tuple[str, str]]  # each line's SVG points, with its colour
    roofs: dict[str, list[tuple[float, float]]]  # the corners of each, by its name
    left: float = LEFT
    right: float = RIGHT


def _round_ticks(values: list[float]) -> list[float]:
    """Return about five round tick values that span `values` and include 0."""
    low, high = min(0, *values), max(0, *values)
    rough_step = (high - low or 1) / 4
    magnitude = 10 ** math.floor(math.log10(rough_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= rough_step)
    return [step * n for n in range(math.floor(low / step), math.floor(high / step) + 2)]


def _axis(
    values: list[Any], scale: str, start: float, end: float
) -> tuple[Callable[[Any], float], list[tuple[float, str]]]:
    """Return the function that gives a value's coordinate between `start` and `end`, and the axis's labelled ticks."""
    level: Callable[[Any], float] = float
    if scale == "ordinal":
        ticks = sorted(set(values))
        level, first, last = ticks.index, -0.5, len(ticks) - 0.5
    elif scale == "log":
        level, first, last = math.log10, math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        ticks = [10.0**power for power in range(int(first), int(last) + 1, 1 + int(last - first) // 6)]
    else:
        ticks = _round_ticks(values)
        first, last = ticks[0], ticks[-1]

    def coordinate(value: Any) -> float:
        return round(start + (end - start) * (level(value) - first) / (last - first), 1)

    return coordinate, [(coordinate(tick), tick if isinstance(tick, str) else f"{tick:,.10g}") for tick in ticks]


def lay_out_scatter(chart: Chart) -> Scatter:
    """Return the chart's points, lines and ticks in SVG coordinates."""
    corners = [corner for roof in chart.roofs.values() for corner in roof]
    heights = [*(mark.value for mark in chart.marks), *(up for _, up in corners)] if corners else [*chart.value_range]
    x, x_ticks = _axis(
        [*(mark.position for mark in chart.marks), *(across for across, _ in corners)], chart.scale, LEFT, RIGHT
    )
    y, y_ticks = _axis(heights, "log" if corners else "linear", BOTTOM, TOP)
    groups = list(dict.fromkeys(mark.group for mark in chart.marks))
    colours = [PALETTE[index % len(PALETTE)] for index in range(len(groups))]
    points = []
    for mark in chart.marks:
        low, high = map(y, mark.interval or (mark.value, mark.value))
        index, ends = groups.index(mark.group), (min(low, BOTTOM), max(high, TOP))
        is_clipped = low > BOTTOM, high < TOP
        points.append(Point(x(mark.position), y(mark.value), ends, is_clipped, index + 1, colours[index], mark.label))
    paths = (" ".join(f"{p.x},{p.y}" for p in points if p.key == index + 1) for index in range(len(groups)))
    return Scatter(
        points=points,
        legend=list(zip(groups, colours, strict=True)),
        x_ticks=x_ticks,
        y_ticks=y_ticks,
        limit=None if chart.limit is None else y(chart.limit),
        lines=list(zip(paths, colours, strict=True)) if chart.kind == "lines" else [],
        roofs={name: [(x(across), y(up)) for across, up in roof] for name, roof in chart.roofs.items()},
    )
