"""Describe the charts as data, which the HTML report, the dashboard and --plots all draw.

Each chart or panel shows one metric, so figures with different units never share an axis.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from veribench.core.analysis.metrics.definitions import DEVICE_MEMORY_METRICS, QUALITY_METRICS
from veribench.core.analysis.metrics.readings import reported_headline, reported_value
from veribench.core.analysis.quality.assessment import MEASURE_NAMES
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
from veribench.core.schema import Result
from veribench.utils.reports.document import Chart, Mark
from veribench.utils.reports.labels import cell_label, labeller_for
from veribench.utils.reports.quality import format_loss, format_quality_metric
from veribench.utils.reports.serving import load_charts
from veribench.utils.reports.text import first_few

BARS_NOTE = (
    "Bars come from each round's median. A line and the figures in brackets give the 95% confidence interval, "
    "and an arrowhead shows that it runs past the chart."
)
MAX_SAMPLES_DRAWN = 2000
SLOWEST_DRAWN = 100  # each round's slowest samples are drawn on top of that limit


def headline_axis(result: Result) -> str:
    """Return the title of an axis that shows the cell's headline metric."""
    return f"median {result.headline.unit} ({'higher' if result.headline.higher_is_better else 'lower'} is better)"


def median_mark(result: Result, metric: str, label: str = "") -> Mark | None:
    """Return a cell's bar for a metric. Like the ranking and the gate, it uses the rounds' medians."""
    figure = reported_value(result, metric)
    return None if figure is None else Mark(result.framework, label, figure, confidence_interval(result, metric))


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
    metrics = {result.headline.name: ("Speed", headline_axis(result)) for result in points}
    metrics["latency_p50_ms"] = "Latency", in_ms
    if any(result.spec.is_paced for result in points):
        metrics["cpu_time_ms"] = "CPU time", "ms a call (lower is better)"
    metrics |= dict.fromkeys(["ttft_ms", "ttft_p50_ms"], ("Time to first token", in_ms))
    charts, label = [], labeller_for(results, name)
    for metric, (title, axis) in metrics.items():
        marks = [
            replace(mark, group=label(result), position=size_params(result)[name])
            for result in points
            if (mark := median_mark(result, metric))
        ]
        if len({mark.position for mark in marks}) > 1:
            charts.append(Chart("lines", f"{title} against {name}", axis, marks, name, "ordinal"))
    return charts


def _same_size_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the charts that compare cells. One that lost too much quality keeps its bars, whose labels say so."""
    if is_load_test(results[0]):
        return load_charts(results)
    speed_charts = _speed_charts(results)
    charts = [*speed_charts[:1], *_quality_charts(results), *speed_charts[1:]]
    if len(results) > 1 and all(map(is_ranked_by_decoding, results)):
        return [_llm_chart(results), *(chart for chart in charts if chart.title not in ("Speed", "Latency", "Prefill"))]
    return charts


def _llm_chart(results: Sequence[Result]) -> Chart:
    """Return the chart of a language model's files and settings, with a panel each for speed, memory and quality."""
    ordered = sorted(results, key=lambda result: (is_rejected(result), -(reported_headline(result) or 0)))
    label_of = labeller_for(results)
    labels = [label_of(r) + _quality_remark(r) for r in ordered]

    def panel(title: str, axis: str, metrics: Sequence[str], scale: float = 1) -> Chart:
        """Return a panel that shows, for each cell, the first of the metrics that it has."""
        marks = []
        for label, result in zip(labels, ordered, strict=True):
            if metric := next((name for name in metrics if name in result.metrics), None):
                interval = confidence_interval(result, metric) if metric in result.figures else None
                value = scale * (reported_value(result, metric) or 0)
                text = format_quality_metric(metric, value) if metric in QUALITY_METRICS else ""
                marks.append(Mark(result.framework, label, value, interval, text))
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
    title = "Speed, memory and quality" if panels[-1].marks else "Speed and memory"
    return Chart("panels", title, "", panels[0].marks, panels=[each for each in panels if each.marks])


def _quality_remark(result: Result) -> str:
    """Return what follows a bar's label if the cell is not shown to keep its quality."""
    verdict = result.quality.verdict if result.quality else None
    return f": quality {verdict}" if verdict in ("lost", "undecided") else ""


def _quality_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the chart of quality loss against speed, or nothing if there are no two groups to compare."""
    label = labeller_for(results)
    scored = [
        (r, r.quality, speed.value)
        for r in results
        if r.quality and r.quality.samples and (speed := median_mark(r, r.headline.name))
    ]
    marks = [
        Mark(
            f"{label(r, with_batch=False)}: {quality.verdict} {format_loss(quality)}".strip(),
            speed,
            quality.loss or 0,
            quality.interval,
        )
        for r, quality, speed in scored
    ]
    if len({mark.group for mark in marks}) < 2:
        return []
    first, quality, _ = scored[0]
    axis = f"points lost in {MEASURE_NAMES.get(quality.measure or '', quality.measure)}"
    return [Chart("points", "Quality against speed", axis, marks, headline_axis(first), limit=quality.limit)]


def _speed_charts(results: Sequence[Result]) -> list[Chart]:
    """Return a bar chart for each metric that the cells have, or one chart by shape if they time several."""
    first, name = results[0], results[0].headline.name
    shapes = [(r, metric, figure.series) for r in results for metric, figure in r.figures_by_shape(name).items()]
    if shapes:
        marks = (
            Mark(r.precision, f"{shape}, {cell_label(r)}", reported_value(r, m) or 0, confidence_interval(r, m))
            for r, m, shape in shapes
        )
        return [Chart("bars", "Speed by shape", headline_axis(first), list(marks))]
    label = labeller_for(results)

    def bars(title: str, axis: str, metric: str, descending: bool = False) -> Chart:
        marks = (median_mark(r, metric, label(r) + _quality_remark(r)) for r in results)
        return _bar_chart(title, axis, marks, descending)

    charts = [
        bars("Speed", headline_axis(first), name, first.headline.higher_is_better),
        bars("Latency", "median ms (lower is better)", "latency_p50_ms"),
        bars("Prefill", "prompt tokens/s", "prefill_tokens_per_sec", descending=True),
        bars("Time to first token", "ms (lower is better)", "ttft_ms"),
        bars("Energy", "joules a sample", "joules_per_sample"),
        bars("Energy", "joules a token", "joules_per_token"),
    ]
    if first.spec.is_paced:  # Its headline is the latency.
        charts = [*charts[1:], bars("CPU time", "ms a call (lower is better)", "cpu_time_ms")]
    sized = {label(r, with_batch=False): r for r in results if r.metrics.keys() & {"weights_gb", "disk_gb"}}
    sizes = (
        Mark(r.framework, text, 1000 * r.metrics.get("weights_gb", r.metrics.get("disk_gb", 0)))
        for text, r in sized.items()
    )
    return [chart for chart in [*charts, _bar_chart("Model size", "MB of weights", sizes)] if chart.marks]


def trade_off_charts(results: Sequence[Result]) -> list[Chart]:
    """Return the charts of speed against parity error, and of speed, latency and memory against batch size.

    A chart is left out if it would have only one configuration or one batch size.
    """
    first, charts, label = results[0], list[Chart](), labeller_for(results)
    if is_load_test(first):
        return charts
    results = [result for result in results if not is_rejected(result) and result.headline == first.headline]
    errors = [
        Mark(label(r, with_batch=False), max(r.metrics["parity_relative_error"], 1e-8), speed)
        for r in results
        if "parity_relative_error" in r.metrics and not r.spec.data and (speed := reported_headline(r))
    ]
    if len({mark.group for mark in errors}) > 1:
        axis = "relative error against fp32 (exact is drawn at 1e-8)"
        charts.append(Chart("points", "Speed against parity error", headline_axis(first), errors, axis, "log"))
    by_batch = {
        first.headline.name: ("Speed", headline_axis(first), 1),
        "latency_p50_ms": ("Latency", "median ms", 1),
        "peak_host_memory_gb": ("Host memory", "peak MB", 1000),
        "peak_allocator_memory_gb": ("Allocator memory", "peak MB", 1000),
        "peak_device_memory_gb": ("Device memory", "peak MB", 1000),
        "server_memory_gb": ("Server memory", "MB", 1000),
    }
    for metric, (title, axis, scale) in by_batch.items():
        marks = [
            Mark(label(r, with_batch=False), r.batch_size, scale * (reported_value(r, metric) or 0))
            for r in sorted(results, key=lambda result: result.batch_size or 0)
            if metric in r.metrics and r.batch_size
        ]
        if len({mark.position for mark in marks}) > 1:
            charts.append(Chart("lines", f"{title} against batch size", axis, marks, "batch size", "ordinal"))
    return charts


def model_title(model_key: Sequence[str]) -> str:
    """Return a heading that names a model, its workload and its mode."""
    model, use_case, mode = model_key
    return f"{model}: {use_case} ({mode})"


def is_charted(result: Result) -> bool:
    """Return whether a cell is charted: it passed, lost too much quality, or is a load whose timings are valid."""
    return result.status == "PASS" or is_rejected(result) or (is_load_test(result) and has_valid_timings(result))


def charts_by_model(
    results: Iterable[Result], make_charts: Callable[[Sequence[Result]], list[Chart]]
) -> dict[str, list[Chart]]:
    """Group the results by `chart_group`, and return the charts that `make_charts` gives for each, keyed by heading."""
    groups: defaultdict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in filter(is_charted, results):
        groups[chart_group(result)].append(result)
    by_title = {}
    for members in groups.values():
        models = first_few(list(dict.fromkeys(result.model for result in members)), 3)
        by_title[model_title((models, *members[0].model_key[1:]))] = make_charts(members)
    return {title: charts for title, charts in by_title.items() if charts}


def chart_group(result: Result) -> tuple[str, ...]:
    """Return a key that is equal for the cells of a run that are charted together.

    Those are the cells of one model, models that have one reference, and language models, whose job is the same.
    """
    if result.spec.reference:
        return result.spec.ranking_group
    return result.model_key[1:] if is_ranked_by_decoding(result) or is_load_test(result) else result.model_key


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
