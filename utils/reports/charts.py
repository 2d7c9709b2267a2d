"""Describe the charts as data, which the HTML report, the dashboard and --plots all draw.

Each chart or panel shows one metric, so figures with different units never share an axis.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from veribench.core.analysis.metrics.definitions import DEVICE_MEMORY_METRICS
from veribench.core.analysis.metrics.readings import read_metric, reported_headline, reported_value
from veribench.core.analysis.ranking.rankings import (
    confidence_interval,
    has_valid_timings,
    is_load_test,
    is_ranked_by_decoding,
    is_rejected,
    size_label,
    size_params,
    swept_params,
)
from veribench.core.schema import HistoryEntry, Result
from veribench.utils.reports.serving import load_curves, served_model_name
from veribench.utils.reports.tables import label_columns, run_name

# This is the colour-blind-safe Okabe-Ito palette, without the shades that vanish on white or on black.
PALETTE = ["#3B8BC8", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#8C8C8C"]
MAX_SAMPLES_DRAWN = 2000
SLOWEST_DRAWN = 100  # each round's slowest samples are drawn on top of that limit


@dataclass(frozen=True)
class Mark:
    """One bar or point of a chart."""

    group: str  # decides the colour
    position: Any  # a bar's label, or a point's x
    value: float
    interval: tuple[float, float] | None = None
    label: str = ""  # drawn beside a point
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
    panels: list["Chart"] = field(default_factory=list)  # bar charts side by side, which share the rows of `marks`


def cell_label(result: Result, with_batch: bool = True) -> str:
    """Return a label that tells a cell from the other cells of the same model."""
    labels = label_columns(result)
    details = labels["Model"].removeprefix("" if result.spec.reference else result.model).strip()
    batch = f"b{result.batch_size}" if with_batch and result.batch_size else ""
    return " ".join(filter(None, [labels["Framework"], labels["Precision"], labels["Device"], details, batch]))


def _headline_axis(result: Result) -> str:
    return f"median {result.headline.unit} ({'higher' if result.headline.higher_is_better else 'lower'} is better)"


def _median_mark(result: Result, metric: str) -> Mark | None:
    """Return a cell's bar for a metric. Like the ranking and the gate, it uses the rounds' medians."""
    figure = reported_value(result, metric)
    return (
        None
        if figure is None
        else Mark(result.framework, cell_label(result), figure, confidence_interval(result, metric))
    )


def _bar_chart(title: str, axis: str, marks: Iterable[Mark | None], descending: bool = False) -> Chart:
    """Return a bar chart that is sorted by value, without the cells that lack the metric."""
    return Chart("bars", title, axis, sorted(filter(None, marks), key=lambda mark: mark.value, reverse=descending))


def model_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the main charts for the cells of one model and workload.

    If a workload parameter has several values, speed is drawn against it, and each value gets charts of its own, so
    that no chart ranks cells of different sizes.
    """
    swept = swept_params(results)
    by_size: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_size[size_label(result, sorted({*swept, "rate"}))].append(result)
    return [chart for name in swept for chart in _param_charts(results, name)] + [
        replace(chart, title=f"{chart.title}, at {size}") if size else chart
        for size, same_size in by_size.items()
        for chart in _same_size_charts(same_size)
    ]


def _param_charts(results: Sequence[Result], name: str) -> list[Chart]:
    """Return the charts of speed and latency against one workload parameter, with a line for each configuration."""
    points = sorted(
        (result for result in results if name in size_params(result) and not is_rejected(result)),
        key=lambda result: size_params(result)[name],
    )
    in_ms = "median ms (lower is better)"
    metrics = {result.headline.name: ("Speed", _headline_axis(result)) for result in points}
    metrics["latency_p50_ms"] = "Latency", in_ms
    if any(result.spec.is_paced for result in points):
        metrics["cpu_time_ms"] = "CPU time", "ms a call (lower is better)"
    metrics |= dict.fromkeys(["ttft_ms", "ttft_p50_ms"], ("Time to first token", in_ms))
    charts = []
    for metric, (title, axis) in metrics.items():
        marks = [
            replace(mark, group=_label_without_params(result, name), position=size_params(result)[name])
            for result in points
            if (mark := _median_mark(result, metric))
        ]
        if len({mark.position for mark in marks}) > 1:
            charts.append(Chart("lines", f"{title} against {name}", axis, marks, name, "ordinal"))
    return charts


def _label_without_params(result: Result, *names: str) -> str:
    others = {key: value for key, value in result.spec.params.items() if key not in names}
    spec = result.spec.model_copy(update={"params": others} | ({"rate": None} if "rate" in names else {}))
    return cell_label(result.model_copy(update={"spec": spec}))


def _same_size_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the charts that compare cells. One that lost too much quality is only in those that show quality."""
    if is_load_test(results[0]):
        return _load_charts(results)
    passed = [result for result in results if not is_rejected(result)]
    charts = [*(_speed_charts(passed) if passed else []), *_quality_charts(results)]
    if len(results) > 1 and all(map(is_ranked_by_decoding, results)):
        return [_llm_chart(results), *(chart for chart in charts if chart.title not in ("Speed", "Latency", "Prefill"))]
    return charts


def _llm_chart(results: Sequence[Result]) -> Chart:
    """Return the chart of a language model's files and settings, with a panel each for speed, memory and quality."""
    ordered = sorted(results, key=lambda result: (is_rejected(result), -(reported_headline(result) or 0)))
    shared = [
        name for name, value in results[0].spec.params.items() if all(r.spec.params.get(name) == value for r in results)
    ]
    labels = [_label_without_params(r, *shared) + (": quality lost" if is_rejected(r) else "") for r in ordered]

    def panel(title: str, axis: str, metrics: Sequence[str], scale: float = 1) -> Chart:
        """Return a panel that shows, for each cell, the first of the metrics that it has."""
        marks = []
        for label, result in zip(labels, ordered, strict=True):
            if metric := next((name for name in metrics if name in result.metrics), None):
                interval = confidence_interval(result, metric) if metric in result.figures else None
                marks.append(Mark(result.framework, label, scale * (reported_value(result, metric) or 0), interval))
        return Chart("bars", title, axis, marks)

    panels = [
        panel("Decode", "tokens/s", ["decode_tokens_per_sec"]),
        panel("Prefill", "tokens/s", ["prefill_tokens_per_sec"]),
        panel("Host memory", "MB", ["server_memory_gb", "peak_host_memory_gb"], 1000),
        panel("GPU memory", "MB", DEVICE_MEMORY_METRICS, 1000),
        panel("KL divergence", "nats (lower is better)", ["kl_divergence"]),
    ]
    if not panels[-1].marks and all(result.spec.data for result in results):
        panels[-1] = panel("Perplexity", "lower is better", ["perplexity"])
    return Chart("panels", "Speed, memory and quality", "", panels[0].marks, panels=[p for p in panels if p.marks])


def _load_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the charts of latency against throughput for a server under load, with the budget as a line."""
    points = [point for curve in load_curves(results) for point in curve if "output_tokens_per_sec" in point.metrics]
    budget = {name: limit for result in results for name, limit in (result.spec.budget or {}).items()}
    charts = []
    for prefix, title in {"latency": "Latency", "ttft": "Time to first token", "tpot": "Time per output token"}.items():
        percent = next((percentile for percentile in (95, 99, 50) if f"{prefix}_p{percentile}_ms" in budget), 95)
        metric = f"{prefix}_p{percent}_ms"
        marks = [
            Mark(_curve_name(p.result), p.metrics["output_tokens_per_sec"], p.metrics[metric], label=p.load.split()[0])
            for p in points
            if metric in p.metrics
        ]
        axis, limit = f"p{percent} ms (lower is better)", budget.get(metric)
        charts.append(Chart("lines", f"{title} against throughput", axis, marks, "output tokens/s", limit=limit))
    return [chart for chart in charts if chart.marks]


def _curve_name(result: Result) -> str:
    return f"{result.framework} {served_model_name(result)}, {'by rate' if result.spec.rate else 'by number of users'}"


def _quality_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the chart of quality loss against speed, or nothing if there are no two groups to compare."""
    scored = [
        (r, r.quality, speed.value)
        for r in results
        if r.quality and r.quality.samples and (speed := _median_mark(r, r.headline.name))
    ]
    marks = [
        Mark(f"{cell_label(r, with_batch=False)}: {quality.verdict}", speed, quality.loss or 0, quality.interval)
        for r, quality, speed in scored
    ]
    if len({mark.group for mark in marks}) < 2:
        return []
    first, quality, _ = scored[0]
    axis = f"points lost ({quality.measure})"
    return [Chart("points", "Quality against speed", axis, marks, _headline_axis(first), limit=quality.limit)]


def _speed_charts(results: Sequence[Result]) -> list[Chart]:
    """Return a bar chart for each metric that the cells have, or one chart by shape if they time several."""
    first, name = results[0], results[0].headline.name
    shapes = [(r, metric, figure.series) for r in results for metric, figure in r.figures_by_shape(name).items()]
    if shapes:
        marks = (
            Mark(r.precision, f"{shape}, {cell_label(r)}", reported_value(r, m) or 0, confidence_interval(r, m))
            for r, m, shape in shapes
        )
        return [Chart("bars", "Speed by shape", _headline_axis(first), list(marks))]
    charts = [
        _bar_chart(
            "Speed", _headline_axis(first), (_median_mark(r, name) for r in results), first.headline.higher_is_better
        ),
        _bar_chart("Latency", "median ms (lower is better)", (_median_mark(r, "latency_p50_ms") for r in results)),
        _bar_chart(
            "Prefill", "prompt tokens/s", (_median_mark(r, "prefill_tokens_per_sec") for r in results), descending=True
        ),
        _bar_chart("Time to first token", "ms (lower is better)", (_median_mark(r, "ttft_ms") for r in results)),
        _bar_chart("Energy", "joules a sample", (_median_mark(r, "joules_per_sample") for r in results)),
        _bar_chart("Energy", "joules a token", (_median_mark(r, "joules_per_token") for r in results)),
    ]
    if first.spec.is_paced:  # Its headline is the latency.
        cpu_marks = (_median_mark(r, "cpu_time_ms") for r in results)
        charts = [*charts[1:], _bar_chart("CPU time", "ms a call (lower is better)", cpu_marks)]
    sized = {cell_label(r, with_batch=False): r for r in results if r.metrics.keys() & {"weights_gb", "disk_gb"}}
    sizes = (
        Mark(r.framework, label, 1000 * r.metrics.get("weights_gb", r.metrics.get("disk_gb", 0)))
        for label, r in sized.items()
    )
    return [chart for chart in [*charts, _bar_chart("Model size", "MB of weights", sizes)] if chart.marks]


def trade_off_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the charts of speed against parity error, and of speed, latency and memory against batch size.

    A chart is left out if it would have only one configuration or one batch size.
    """
    first, charts = results[0], list[Chart]()
    if is_load_test(first):
        return charts
    results = [result for result in results if not is_rejected(result) and result.headline == first.headline]
    errors = [
        Mark(cell_label(r, with_batch=False), max(r.metrics["parity_relative_error"], 1e-8), speed)
        for r in results
        if "parity_relative_error" in r.metrics and not r.spec.data and (speed := reported_headline(r))
    ]
    if len({mark.group for mark in errors}) > 1:
        axis = "relative error against fp32 (exact is drawn at 1e-8)"
        charts.append(Chart("points", "Speed against parity error", _headline_axis(first), errors, axis, "log"))
    by_batch = {
        first.headline.name: ("Speed", _headline_axis(first), 1),
        "latency_p50_ms": ("Latency", "median ms", 1),
        "peak_host_memory_gb": ("Host memory", "peak MB", 1000),
        "peak_allocator_memory_gb": ("Allocator memory", "peak MB", 1000),
        "peak_device_memory_gb": ("Device memory", "peak MB", 1000),
        "server_memory_gb": ("Server memory", "MB", 1000),
    }
    for metric, (title, axis, scale) in by_batch.items():
        marks = [
            Mark(cell_label(r, False), r.batch_size, scale * (reported_value(r, metric) or 0))
            for r in results
            if metric in r.metrics
        ]
        if len({mark.position for mark in marks}) > 1:
            charts.append(Chart("lines", f"{title} against batch size", axis, marks, "batch size", "ordinal"))
    return charts


def model_title(model_key: Sequence[str]) -> str:
    """Return a heading that names a model, its workload and its mode."""
    model, use_case, mode = model_key
    return f"{model}: {use_case} ({mode})"


def is_charted(result: Result) -> bool:
    """Return whether a cell appears in charts.

    Passing cells do, as do cells that lost too much quality and loads whose timings are valid.
    """
    return result.status == "PASS" or is_rejected(result) or (is_load_test(result) and has_valid_timings(result))


def charts_by_model(
    results: Iterable[Result], make_charts: Callable[[Sequence[Result]], list[Chart]]
) -> dict[str, list[Chart]]:
    """Group the results by model, and return the charts that `make_charts` gives for each, keyed by heading.

    Models that are scored against the same reference form one group.
    """
    groups: defaultdict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        if is_charted(result):
            groups[result.spec.ranking_group if result.spec.reference else result.model_key].append(result)
    by_title = {model_title(members[0].model_key): make_charts(members) for members in groups.values()}
    return {title: charts for title, charts in by_title.items() if charts}


def history_chart(series: Sequence[HistoryEntry], metric: str, steps: list[tuple[str, str]]) -> Chart:
    """Return a line chart of one cell's metric across runs. `steps` holds the time and caption of each step."""
    readings = [(entry, reading) for entry in series if (reading := read_metric(entry, metric))]
    marks = [Mark(entry.id, entry.time, reading.typical, detail=run_name(entry)) for entry, reading in readings]
    better = "higher" if readings and readings[0][1].higher_is_better else "lower"
    axis = f"median {readings[0][1].unit if readings else ''} ({better} is better)"
    return Chart("lines", metric, axis, marks, "time (UTC)", "time", steps)


def machines_chart(entries: Sequence[HistoryEntry], names: dict[str | None, str]) -> Chart:
    """Return a bar chart of the same cells on several machines. `names` maps machine ids to names."""
    marks = [
        Mark(names[e.machine], f"{cell_label(e)} on {names[e.machine]}", mark.value, mark.interval)
        for e in sorted(entries, key=cell_label)
        if (mark := _median_mark(e, e.headline.name))
    ]
    return Chart("bars", "The same cells on each machine", _headline_axis(entries[0]), marks)


def sample_charts(result: Result) -> list[Chart]:
    """Return charts of a cell's timed samples and of its warm-up, round by round.

    Long rounds are thinned evenly, but their fastest and slowest samples are always drawn.
    """
    timed_marks, warmup_marks, settled_after = [], [], []
    for number, round_ in enumerate(result.rounds, 1):
        samples, warmup = round_.samples_ms or [], round_.warmup_ms or []
        stride = 1 + len(samples) * len(result.rounds) // MAX_SAMPLES_DRAWN
        by_time = sorted(range(len(samples)), key=samples.__getitem__)
        kept = sorted({*range(0, len(samples), stride), *by_time[:1], *by_time[-SLOWEST_DRAWN:]})
        timed_marks += [Mark(f"round {number}", i + 1, samples[i]) for i in kept]
        before_timing = [round_.first_call_ms, *warmup] if round_.first_call_ms and samples else []
        warmup_marks += [Mark(f"round {number}", i, ms) for i, ms in enumerate(before_timing)]
        if round_.warmup_settled:
            settled_after.append(len(warmup))
    total = sum(len(round_.samples_ms or []) for round_ in result.rounds)
    thinning_note = (
        f"{len(timed_marks):,} of {total:,}: evenly spaced, plus each round's fastest and its {SLOWEST_DRAWN} slowest"
    )
    charts = [
        Chart(
            "points",
            "Timed samples",
            "ms",
            timed_marks,
            "sample",
            note=thinning_note if len(timed_marks) < total else "",
        ),
        Chart(
            "lines",
            "First call and warm-up",
            "ms",
            warmup_marks,
            "call (0 is the first)",
            rules=[(n, "settled") for n in set(settled_after)],
        ),
    ]
    return [chart for chart in charts if chart.marks]
