"""A chart as Vega-Lite, for the dashboard and for image files."""

from typing import Any

from veribench.utils.reports.charts import PALETTE, Chart
from veribench.utils.reports.text import one_line, utc

GREY = "#8C8C8C"


def vega_lite(chart: Chart) -> dict[str, Any]:
    rows = [
        {"group": one_line(m.group), "position": one_line(m.position) if isinstance(m.position, str) else m.position}
        | {"value": m.value}
        | ({"when": utc(m.position), "run": one_line(m.detail)} if chart.scale == "time" else {})
        | ({"label": m.label, "order": number} if m.label else {})
        | (dict(zip(("low", "high"), m.interval, strict=True)) if m.interval else {})
        for number, m in enumerate(chart.marks)
    ]
    legend = {
        "orient": "bottom",
        "title": None,
        "labelLimit": 400,
        "columns": 3 if chart.kind == "bars" else 2,
        "symbolSize": 80,
    }
    groups = {"domain": sorted({str(row["group"]) for row in rows})}  # or colours and shapes may get a legend each
    colour = {"field": "group", "type": "nominal", "scale": groups | {"range": PALETTE}, "legend": legend}
    where = {"field": "position", "title": chart.position_axis or "cell"}
    tooltip = [{"field": "when"}, {"field": "run"}] if chart.scale == "time" else [{"field": "group"}, where]
    tooltip.append({"field": "value", "type": "quantitative", "format": ".3r", "title": chart.value_axis})
    layers = (_bars if chart.kind == "bars" else _curves)(chart, {"color": colour, "tooltip": tooltip})
    for layer in layers:  # Streamlit would show each field raw
        layer["encoding"] = {"tooltip": {"value": None}} | layer["encoding"]
    height = {"step": 24} if chart.kind == "bars" else 260
    title = {"text": one_line(chart.title), "subtitle": chart.note} if chart.note else one_line(chart.title)
    return {"title": title, "data": {"values": rows}, "layer": layers, "height": height}


def _bars(chart: Chart, shared: dict[str, Any]) -> list[dict[str, Any]]:
    order = [one_line(mark.position) for mark in chart.marks]
    label = {"field": "position", "type": "nominal", "sort": order, "title": None, "axis": {"labelLimit": 420}}
    value = {"type": "quantitative", "title": chart.value_axis}
    return [
        {"mark": "bar", "encoding": shared | {"y": label, "x": value | {"field": "value", "stack": None}}},
        {
            "transform": [{"filter": {"field": "low", "valid": True}}],
            "mark": {"type": "rule", "color": GREY, "strokeWidth": 2},
            "encoding": {"y": label, "x": value | {"field": "low"}, "x2": {"field": "high"}},
        },
    ]


def _curves(chart: Chart, shared: dict[str, Any]) -> list[dict[str, Any]]:
    scales: dict[str, dict[str, Any]] = {
        "linear": {"type": "quantitative", "axis": {"tickMinStep": 1 if chart.limit is None else 0}},
        "log": {"type": "quantitative", "scale": {"type": "log"}, "axis": {"format": ".0e", "grid": False}},
        "ordinal": {"type": "ordinal", "axis": {"labelAngle": 0}},
        "time": {"type": "temporal", "scale": {"type": "utc"}, "axis": {"format": "%Y-%m-%d %H:%M", "tickCount": 6}},
    }
    position = scales[chart.scale] | {"field": "position", "title": chart.position_axis}
    axes = {"x": position, "y": {"field": "value", "type": "quantitative", "title": chart.value_axis}}
    # Shapes tell the groups apart for those who cannot tell the colours.
    shape = shared["color"] | {"scale": {"domain": shared["color"]["scale"]["domain"]}}
    layers: list[dict[str, Any]] = [
        {
            "mark": {"type": "point", "filled": True, "size": 50, "opacity": 1},
            "encoding": shared | axes | {"shape": shape},
        }
    ]
    has_labels = any(mark.label for mark in chart.marks)
    if chart.kind == "lines":
        order = {"order": {"field": "order"}} if has_labels else {}
        layers.insert(0, {"mark": "line", "encoding": axes | {"color": shared["color"]} | order})  # under the points
    if has_labels:
        beside = {"type": "text", "align": "right", "dx": -7, "dy": -7, "color": GREY}
        layers.append({"mark": beside, "encoding": axes | {"text": {"field": "label"}}})
    if chart.limit is not None:
        ends = {"y": axes["y"] | {"field": "low"}, "y2": {"field": "high"}, "color": shared["color"]}
        layers.append(
            {"transform": [{"filter": {"field": "low", "valid": True}}], "mark": "rule", "encoding": axes | ends}
        )
        line = {"type": "rule", "strokeDash": [4, 4], "color": GREY}
        words = {"type": "text", "text": "limit", "align": "left", "x": 4, "dy": -7, "color": GREY}
        limit = {"data": {"values": [{"value": chart.limit}]}, "encoding": {"y": axes["y"]}}
        layers += [limit | {"mark": line}, limit | {"mark": words}]
    if chart.rules:
        data = {"values": [{"position": place, "text": one_line(text)} for place, text in chart.rules]}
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
