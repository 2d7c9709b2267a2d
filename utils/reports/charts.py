"""The charts, as data. The report, the dashboard and --plots all draw these same definitions.

A chart holds one metric, so unlike figures never share an axis.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from veribench.core.analysis.metrics.readings import figure_of, headline_of, read
from veribench.core.analysis.ranking.rankings import interval_of, is_a_load, is_rejected, keeps_its_figures
from veribench.core.schema import HistoryEntry, Result
from veribench.utils.reports.serving import curves, name_of
from veribench.utils.reports.tables import labels_of, run_name

# After Okabe and Ito, without the shades that vanish on white or on black.
PALETTE = ["#3B8BC8", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#8C8C8C"]
MOST_SAMPLES_DRAWN = 2000
SLOWEST_DRAWN = 100  # of each round, besides


@dataclass(frozen=True)
class Mark:
    group: str  # decides the colour
    position: Any  # a bar's label, or a point's x
    value: float
    interval: tuple[float, float] | None = None
    label: str = ""  # beside a point
    detail: str = ""  # in its tooltip


@dataclass(frozen=True)
class Chart:
    kind: Literal["bars", "lines", "points"]
    title: str
    value_axis: str
    marks: list[Mark]
    position_axis: str = ""
    scale: Literal["linear", "log", "ordinal", "time"] = "linear"
    rules: list[tuple[Any, str]] = field(default_factory=list)
    limit: float | None = None  # a line across the value axis
    note: str = ""  # under its title


def cell_label(result: Result, with_batch: bool = True) -> str:
    """A cell's name among the others of its model."""
    labels = labels_of(result)
    details = labels["Model"].removeprefix("" if result.spec.reference else result.model).strip()
    batch = f"b{result.batch_size}" if with_batch and result.batch_size else ""
    return " ".join(filter(None, [labels["Framework"], labels["Precision"], labels["Device"], details, batch]))


def _headline_axis(result: Result) -> str:
    return f"median {result.headline.unit} ({'higher' if result.headline.higher_is_better else 'lower'} is better)"


def _typical(result: Result, metric: str) -> Mark | None:
    """From the rounds' medians, as the ranking and the gate are."""
    figure = figure_of(result, metric)
    return None if figure is None else Mark(result.framework, cell_label(result), figure, interval_of(result, metric))


def _bars(title: str, axis: str, marks: Iterable[Mark | None], descending: bool = False) -> Chart:
    return Chart("bars", title, axis, sorted(filter(None, marks), key=lambda mark: mark.value, reverse=descending))


def model_charts(results: Sequence[Result]) -> list[Chart]:
    """For the cells of one model and workload. Those that lost too much quality show only beside that loss."""
    if is_a_load(results[0]):
        return _load_charts(results)
    passed = [result for result in results if not is_rejected(result)]
    return [*(_speed_charts(passed) if passed else []), *_quality_charts(results)]


def _load_charts(results: Sequence[Result]) -> list[Chart]:
    """Of the figures in the table."""
    points = [point for curve in curves(results) for point in curve if "output_tokens_per_sec" in point.metrics]
    budget = {name: limit for result in results for name, limit in (result.spec.budget or {}).items()}
    charts = []
    for stem, title in {"latency": "Latency", "ttft": "Time to first token", "tpot": "Time per output token"}.items():
        percent = next((each for each in (95, 99, 50) if f"{stem}_p{each}_ms" in budget), 95)
        metric = f"{stem}_p{percent}_ms"
        marks = [
            Mark(_curve_name(p.result), p.metrics["output_tokens_per_sec"], p.metrics[metric], label=p.load.split()[0])
            for p in points
            if metric in p.metrics
        ]
        axes = f"p{percent} ms (lower is better)", marks, "output tokens/s"
        charts.append(Chart("lines", f"{title} against throughput", *axes, limit=budget.get(metric)))
    return [chart for chart in charts if chart.marks]


def _curve_name(result: Result) -> str:
    return f"{result.framework} {name_of(result)}, {'by rate' if result.spec.rate else 'by number of users'}"


def _quality_charts(results: Sequence[Result]) -> list[Chart]:
    judged = [
        (r, r.quality, speed.value)
        for r in results
        if r.quality and r.quality.samples and (speed := _typical(r, r.headline.name))
    ]
    marks = [
        Mark(f"{cell_label(r, with_batch=False)}: {quality.verdict}", speed, quality.loss or 0, quality.interval)
        for r, quality, speed in judged
    ]
    if len({mark.group for mark in marks}) < 2:
        return []
    first, quality, _ = judged[0]
    axis = f"points lost ({quality.measure})"
    return [Chart("points", "Quality against speed", axis, marks, _headline_axis(first), limit=quality.limit)]


def _speed_charts(results: Sequence[Result]) -> list[Chart]:
    first, name = results[0], results[0].headline.name
    shapes = [(r, metric, figure.series) for r in results for metric, figure in r.shapes_of(name).items()]
    if shapes:
        marks = (
            Mark(r.precision, f"{shape}, {cell_label(r)}", figure_of(r, m) or 0, interval_of(r, m))
            for r, m, shape in shapes
        )
        return [Chart("bars", "Speed by shape", _headline_axis(first), list(marks))]
    charts = [
        _bars("Speed", _headline_axis(first), (_typical(r, name) for r in results), first.headline.higher_is_better),
        _bars("Latency", "median ms (lower is better)", (_typical(r, "latency_p50_ms") for r in results)),
        _bars("Prefill", "prompt tokens/s", (_typical(r, "prefill_tokens_per_sec") for r in results), descending=True),
        _bars("Time to first token", "ms (lower is better)", (_typical(r, "ttft_ms") for r in results)),
        _bars("Energy", "joules a sample", (_typical(r, "joules_per_sample") for r in results)),
        _bars("Energy", "joules a token", (_typical(r, "joules_per_token") for r in results)),
    ]
    sized = {cell_label(r, with_batch=False): r for r in results if r.metrics.keys() & {"weights_gb", "disk_gb"}}
    sizes = (
        Mark(r.framework, label, 1000 * r.metrics.get("weights_gb", r.metrics.get("disk_gb", 0)))
        for label, r in sized.items()
    )
    return [chart for chart in [*charts, _bars("Model size", "MB of weights", sizes)] if chart.marks]


def trade_off_charts(results: Sequence[Result]) -> list[Chart]:
    """Speed against parity error, and each figure against the batch size, where there is more than one."""
    first, charts = results[0], list[Chart]()
    if is_a_load(first):
        return charts
    results = [result for result in results if not is_rejected(result)]
    errors = [
        Mark(cell_label(r, with_batch=False), max(r.metrics["parity_relative_error"], 1e-8), speed)
        for r in results
        if "parity_relative_error" in r.metrics and not r.spec.data and (speed := headline_of(r))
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
            Mark(cell_label(r, False), r.batch_size, scale * (figure_of(r, metric) or 0))
            for r in results
            if metric in r.metrics
        ]
        if len({mark.position for mark in marks}) > 1:
            charts.append(Chart("lines", f"{title} against batch size", axis, marks, "batch size", "ordinal"))
    return charts


def model_title(model_key: Sequence[str]) -> str:
    model, use_case, mode = model_key
    return f"{model}: {use_case} ({mode})"


def is_drawn(result: Result) -> bool:
    return result.status == "PASS" or is_rejected(result) or (is_a_load(result) and keeps_its_figures(result))


def charts_by_model(
    results: Iterable[Result], make: Callable[[Sequence[Result]], list[Chart]]
) -> dict[str, list[Chart]]:
    groups: defaultdict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        if is_drawn(result):
            groups[result.spec.contest if result.spec.reference else result.model_key].append(result)
    drawn = {model_title(members[0].model_key): make(members) for members in groups.values()}
    return {title: found for title, found in drawn.items() if found}


def over_time(series: Sequence[HistoryEntry], metric: str, steps: list[tuple[str, str]]) -> Chart:
    readings = [(entry, reading) for entry in series if (reading := read(entry, metric))]
    marks = [Mark(entry.id, entry.time, reading.typical, detail=run_name(entry)) for entry, reading in readings]
    better = "higher" if readings and readings[0][1].higher_is_better else "lower"
    axis = f"median {readings[0][1].unit if readings else ''} ({better} is better)"
    return Chart("lines", metric, axis, marks, "time (UTC)", "time", steps)


def across_machines(entries: Sequence[HistoryEntry], names: dict[str | None, str]) -> Chart:
    marks = [
        Mark(names[e.machine], f"{cell_label(e)} on {names[e.machine]}", mark.value, mark.interval)
        for e in sorted(entries, key=cell_label)
        if (mark := _typical(e, e.headline.name))
    ]
    return Chart("bars", "The same cells on each machine", _headline_axis(entries[0]), marks)


def sample_charts(result: Result) -> list[Chart]:
    """Timed samples by round, and the warm-up that led to them."""
    timed, warming, settled = [], [], []
    for number, round_ in enumerate(result.rounds, 1):
        samples, warmup = round_.samples_ms or [], round_.warmup_ms or []
        stride = 1 + len(samples) * len(result.rounds) // MOST_SAMPLES_DRAWN
        by_time = sorted(range(len(samples)), key=samples.__getitem__)
        kept = sorted({*range(0, len(samples), stride), *by_time[:1], *by_time[-SLOWEST_DRAWN:]})
        timed += [Mark(f"round {number}", i + 1, samples[i]) for i in kept]
        lead_up = [round_.first_call_ms, *warmup] if round_.first_call_ms and samples else []
        warming += [Mark(f"round {number}", i, ms) for i, ms in enumerate(lead_up)]
        if round_.warmup_settled:
            settled.append(len(warmup))
    taken = sum(len(round_.samples_ms or []) for round_ in result.rounds)
    thinned = f"{len(timed):,} of {taken:,}: an even share, with each round's fastest and its {SLOWEST_DRAWN} slowest"
    charts = [
        Chart("points", "Timed samples", "ms", timed, "sample", note=thinned if len(timed) < taken else ""),
        Chart(
            "lines",
            "First call and warm-up",
            "ms",
            warming,
            "call (0 is the first)",
            rules=[(n, "settled") for n in set(settled)],
        ),
    ]
    return [chart for chart in charts if chart.marks]
