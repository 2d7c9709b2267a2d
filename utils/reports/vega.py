"""Convert a chart to a Vega-Lite specification, for the dashboard and for image files."""

import textwrap
from typing import Any

from veribench.utils.reports.chart_layout import PALETTE
from veribench.utils.reports.document import Chart, Mark
from veribench.utils.reports.text import format_interval, format_utc, one_line

GREY = "#8C8C8C"
PANEL_WIDTH = 130
LEGEND_CHARACTERS = 40  # a line of that many fits a phone


def vega_lite(chart: Chart) -> dict[str, Any]:
    """Return the Vega-Lite specification of a chart, with its data inline."""
    if chart.panels:
        return _panels(chart)
    rows = [_data_row(chart, mark, order) for order, mark in enumerate(chart.marks)]
    legend = {
        "orient": "bottom",
        "title": None,
        "labelLimit": 0,
        "labelFontSize": 12,
        "labelExpr": "split(datum.label, '\\n')",
        "columns": 1 if any(len(mark.group) > LEGEND_CHARACTERS // 4 for mark in chart.marks) else 3,
        "symbolSize": 80,
    }
    # Without a common domain, colours and shapes may each get a legend of their own.
    groups = {"domain": sorted({str(row["group"]) for row in rows})}
    colour = {"field": "group", "type": "nominal", "scale": groups | {"range": PALETTE}, "legend": legend}
    position = {"field": "position", "title": chart.position_axis or "cell"}
    tooltip = [{"field": "when"}, {"field": "run"}] if chart.scale == "time" else [{"field": "group"}, position]
    tooltip.append({"field": "value", "type": "quantitative", "format": ".3r", "title": chart.value_axis})
    if any(mark.interval for mark in chart.marks):
        tooltip.append({"field": "interval", "title": "95% confidence interval"})
    layers = (_bar_layers if chart.kind == "bars" else _point_layers)(chart, {"color": colour, "tooltip": tooltip})
    for layer in layers:  # where a layer has no tooltip, Streamlit would show every raw field
        layer["encoding"] = {"tooltip": {"value": None}} | layer["encoding"]
    height = {"step": 24} if chart.kind == "bars" else 260
    title = {"text": one_line(chart.title), "subtitle": chart.note} if chart.note else one_line(chart.title)
    return {"title": title, "data": {"values": rows}, "layer": layers, "height": height}


def _panels(chart: Chart) -> dict[str, Any]:
    """Return bar charts side by side. Only the first shows the labels of the rows, which they all share."""
    rows = [one_line(mark.position) for mark in chart.marks]
    panels: list[dict[str, Any]] = [vega_lite(panel) | {"width": PANEL_WIDTH} for panel in chart.panels]
    for panel in panels:
        for layer in panel["layer"]:
            hidden = {} if panel is panels[0] else {"axis": None}
            layer["encoding"]["y"] = layer["encoding"]["y"] | {"sort": None, "scale": {"domain": rows}} | hidden
            layer["encoding"]["x"] = layer["encoding"]["x"] | {"axis": {"tickCount": 3}}
    return {"title": one_line(chart.title), "hconcat": panels}


def _data_row(chart: Chart, mark: Mark, order: int) -> dict[str, Any]:
    position = one_line(mark.position) if isinstance(mark.position, str) else mark.position
    row = {"group": textwrap.fill(one_line(mark.group), LEGEND_CHARACTERS), "position": position, "value": mark.value}
    if chart.scale == "time":
        row |= {"when": format_utc(mark.position), "run": one_line(mark.detail)}
    if mark.label:
        row |= {"label": mark.label, "order": order}
    if mark.interval:
        (low, high), (first, last) = mark.interval, chart.value_range
        row |= {
            "low": max(low, first),
            "high": min(high, last),
            "low clipped": low < first,
            "high clipped": high > last,
        }
        row["interval"] = format_interval(mark.interval)
    return row


def _bar_layers(chart: Chart, encoding: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the layers of a bar chart: the bars, and a line for each interval."""
    order = [one_line(mark.position) for mark in chart.marks]
    label = {"field": "position", "type": "nominal", "sort": order, "title": None, "axis": {"labelLimit": 420}}
    value = {"type": "quantitative", "title": chart.value_axis}
    return [
        {"mark": "bar", "encoding": encoding | {"y": label, "x": value | {"field": "value", "stack": None}}},
        {
            "transform": [{"filter": {"field": "low", "valid": True}}],
            "mark": {"type": "rule", "color": GREY, "strokeWidth": 2},
            "encoding": {"y": label, "x": value | {"field": "low"}, "x2": {"field": "high"}},
        },
        *_arrowheads({"y": label, "x": value}, "x", ("triangle-left", "triangle-right")),
    ]


def _arrowheads(axes: dict[str, Any], value_axis: str, shapes: tuple[str, str]) -> list[dict[str, Any]]:
    """Return the layers that mark each end of an interval that runs past the axis."""
    return [
        {
            "transform": [{"filter": {"field": f"{end} clipped", "equal": True}}],
            "mark": {"type": "point", "shape": shape, "filled": True, "color": GREY, "size": 70, "opacity": 1},
            "encoding": axes | {value_axis: axes[value_axis] | {"field": end}},
        }
        for end, shape in zip(("low", "high"), shapes, strict=True)
    ]


def _point_layers(chart: Chart, encoding: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the layers of a point or line chart, with its labels, its limit and its vertical rules."""
    scales: dict[str, dict[str, Any]] = {
        "linear": {"type": "quantitative", "axis": {"tickMinStep": 1 if chart.limit is None else 0}},
        "log": {"type": "quantitative", "scale": {"type": "log"}, "axis": {"format": ".0e", "grid": False}},
        "ordinal": {"type": "ordinal", "axis": {"labelAngle": 0}},
        "time": {
            "type": "temporal",
            "scale": {"type": "utc"},
            "axis": {"format": "%Y-%m-%d %H:%M", "tickCount": 6, "labelOverlap": "greedy", "labelSeparation": 8},
        },
    }
    position = scales[chart.scale] | {"field": "position", "title": chart.position_axis}
    axes = {"x": position, "y": {"field": "value", "type": "quantitative", "title": chart.value_axis}}
    if chart.roofs:
        for axis in axes.values():
            axis |= {"scale": {"type": "log", "nice": False, "padding": 12}, "axis": {"format": "~r", "tickCount": 4}}
    # Shapes tell the groups apart for colour-blind readers.
    shape = encoding["color"] | {"scale": {"domain": encoding["color"]["scale"]["domain"]}}
    layers: list[dict[str, Any]] = [
        {
            "mark": {"type": "point", "filled": True, "size": 50, "opacity": 1},
            "encoding": encoding | axes | {"shape": shape},
        }
    ]
    has_labels = any(mark.label for mark in chart.marks)
    if chart.kind == "lines":
        order = {"order": {"field": "order"}} if has_labels else {}
        layers.insert(0, {"mark": "line", "encoding": axes | {"color": encoding["color"]} | order})  # under the points
    if has_labels:
        label_mark = {"type": "text", "align": "right", "dx": -7, "dy": -7, "color": GREY}
        layers.append({"mark": label_mark, "encoding": axes | {"text": {"field": "label"}}})
    if any(mark.interval for mark in chart.marks):
        interval = {"y": axes["y"] | {"field": "low"}, "y2": {"field": "high"}, "color": encoding["color"]}
        layers.append(
            {"transform": [{"filter": {"field": "low", "valid": True}}], "mark": "rule", "encoding": axes | interval}
        )
        layers += _arrowheads(axes, "y", ("triangle-down", "triangle-up"))
    if chart.limit is not None:
        line = {"type": "rule", "strokeDash": [4, 4], "color": GREY}
        limit_caption = {"type": "text", "text": "limit", "align": "left", "x": 4, "dy": -7, "color": GREY}
        limit = {"data": {"values": [{"value": chart.limit}]}, "encoding": {"y": axes["y"]}}
        layers += [limit | {"mark": line}, limit | {"mark": limit_caption}]
    for name, corners in chart.roofs.items():
        roof = [{"position": x, "value": y} for x, y in corners]
        roof_caption = {"type": "text", "text": name, "align": "right", "dy": -7, "color": GREY}
        layers.append({"data": {"values": roof}, "mark": {"type": "line", "color": GREY}, "encoding": axes})
        layers.append({"data": {"values": roof[-1:]}, "mark": roof_caption, "encoding": axes})
    if chart.rules:
        data = {"values": [{"position": x, "text": one_line(text)} for x, text in chart.rules]}
        caption = {
            "type": "text",
            "align": "right",
            "baseline": "bottom",
            "dx": -4,
            "dy": -4,
            "y": "height",
            "color": GREY,
        }
        layers.append(
            {"data": data, "mark": {"type": "rule", "strokeDash": [4, 4], "color": GREY}, "encoding": {"x": position}}
        )
        layers.append({"data": data, "mark": caption, "encoding": {"x": position, "text": {"field": "text"}}})
    return layers
