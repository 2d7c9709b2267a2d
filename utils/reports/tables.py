"""Build tables of formatted text, and above all those of a run's results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from veribench.core.analysis.metrics.definitions import METRICS, QUALITY_METRICS
from veribench.core.analysis.metrics.from_rounds import NOISY_CV_PERCENT
from veribench.core.analysis.metrics.readings import reported_value
from veribench.core.analysis.ranking.rankings import has_valid_timings, is_load_test
from veribench.core.schema import SERVING, CustomMetricInfo, Result
from veribench.utils.reports.document import Table
from veribench.utils.reports.input_shapes import summarize_inputs
from veribench.utils.reports.labels import label_columns, label_rows
from veribench.utils.reports.text import format_number

CHECK_LEVEL_NAMES = {"known_answer": "known answer", "parity": "parity", "finite": "finite only", None: ""}
# Built-in workloads record these metrics. If a user's script records one, it is shown as a custom metric.
BUILT_IN_WORKLOAD_METRICS = (
    *(name for name, metric in QUALITY_METRICS.items() if not metric.column),
    *(name for name, metric in METRICS.items() if SERVING in metric.use_cases),
    *("parity_rows", "audio_seconds", "steps", "image_height", "image_width"),
)
TOO_FEW_SAMPLES_NOTE = "* From under 59 samples, too few to support a p95. Raise --min-time or --iterations."
TOO_FEW_BATCHES_NOTE = "* From too few calls or batches to support a p95. --budget latency_p95_ms=LIMIT times more."
BATCHES_NOTE = (
    "Timed on batches of your data, chosen to have the lengths of them all. A speed is total work over total time. "
    "The p95 shows how your requests differ, and the CV how much repeats of one batch vary."
)
MEDIANS_NOTE = (
    "Speeds and times are medians: the geometric mean of each round's median. "
    "In the run file, the CSV and budgets, throughput comes from the mean of all samples."
)


def make_table(title: str, rows: list[dict[str, str]], numeric: set[str], notes: Iterable[str | None] = ()) -> Table:
    """Return a table of `rows`, which map column names to text. Empty columns and empty notes are left out."""
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows], numeric, list(filter(None, notes)))


def server_setting_columns(result: Result) -> dict[str, str]:
    """Return the settings that llama-server says it used, whether or not the user chose them."""
    ran = result.ran
    return {
        "KV cache": ran.kv_cache or "",
        "Flash attention": ran.flash_attention or "",
        "Micro-batch": str(ran.micro_batch or ""),
    }


def _metric_formatter(name: str, scale: float = 1) -> Callable[[Result], str]:
    """Return a function that formats one metric of a result. A * marks a figure from too few samples."""

    def formatter(result: Result) -> str:
        if not has_valid_timings(result) or name not in result.metrics:
            return ""
        figure = format_number((reported_value(result, name) or 0) * scale)
        return f"{figure}*" if name in result.unsupported else figure

    return formatter


def check_level_label(result: Result) -> str:
    """Return the strongest check that a passing cell's answer went through, with any remarks on its checks."""
    if result.status != "PASS":
        return ""
    remarks = dict.fromkeys(check.remark for check in result.checks if check.remark)
    return (
        f"{CHECK_LEVEL_NAMES[result.check_level]} ({'; '.join(remarks)})"
        if remarks
        else CHECK_LEVEL_NAMES[result.check_level]
    )


def result_tables(results: Iterable[Result]) -> list[Table]:
    """Return a table for each workload and headline metric, so that unlike figures never share a column."""
    groups: defaultdict[tuple[str, str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.status != "SKIP" and not is_load_test(result):  # a server has a table of its own
            groups[result.use_case, result.mode, result.headline.name, result.headline.unit].append(result)
    tables = []
    for (use_case, mode, headline, unit), members in groups.items():
        by_shape = _shapes_table(members, headline, unit)
        # Latency summed over different shapes means nothing. For generation, prefill and decode speeds say more.
        is_paced = members[0].spec.is_paced  # Its headline is the latency, which has a column of its own.
        hides_latency = by_shape or (use_case == "text_generation" and not is_paced)
        hidden = ("latency_p50_ms", "latency_p95_ms") if hides_latency else ()
        figures: dict[str, Callable[[Result], str]] = {
            "Batch": lambda result: str(result.batch_size or ""),
            "Timed batches": _timed_batches,
        }
        if not is_paced:
            figures[f"best {unit}" if by_shape else unit] = _metric_formatter(headline)
        for name, metric in METRICS.items():
            if metric.column and name not in hidden:
                figures[metric.column] = _metric_formatter(name, metric.column_scale)
        if is_paced:  # A runtime may spin between calls.
            figures["CPU ms"] = _metric_formatter("cpu_time_ms")
        for name, title in _custom_metrics(members).items():
            is_taken = title in (
                *label_columns(members[0]),
                *figures,
                "Status",
                "Settings",
                "Options",
                "Inputs",
                "Checked by",
            )
            figures[f"recorded {title}" if is_taken else title] = _metric_formatter(name)
        columns = {"Inputs": summarize_inputs} | figures | {"Checked by": check_level_label}
        rows = [
            {"Status": result.status} | labels | {name: formatter(result) for name, formatter in columns.items()}
            for result, labels in zip(members, label_rows(members), strict=True)
        ]
        has_too_few = any(row[name].endswith("*") for row in rows for name in figures)
        has_batches = any(result.batches for result in members)
        too_few = TOO_FEW_BATCHES_NOTE if has_batches else TOO_FEW_SAMPLES_NOTE
        notes = [BATCHES_NOTE if has_batches else None, too_few if has_too_few else None]
        tables.append(make_table(f"{use_case} ({mode})", rows, set(figures), notes))
        if by_shape:
            tables.append(by_shape)
    return tables


def _timed_batches(result: Result) -> str:
    return f"{result.batches.timed:,} of {result.batches.available:,}" if result.batches else ""


def _custom_metrics(results: Sequence[Result]) -> dict[str, str]:
    """Return the column title of each rate and metric that the user defined, by the metric's name."""
    titles = {name: name for result in results for name in result.spec.rates}
    for result in results:
        for name in result.metrics:
            is_built_in = name in result.figures or (name in METRICS and name not in result.recorded)
            if not is_built_in or (result.spec.script and name in BUILT_IN_WORKLOAD_METRICS):
                unit = result.recorded.get(name, CustomMetricInfo()).unit
                titles[name] = f"{name} ({unit})" if unit else titles.get(name, name)
    return titles


def _shapes_table(results: Sequence[Result], headline: str, unit: str) -> Table | None:
    """Return a table of the headline figure at each shape, or None if no cell timed several shapes."""
    names = ["Model", "Precision", "Device"]
    rows = [
        [
            *(label_columns(result)[name] for name in names),
            figure.series or "",
            format_number(reported_value(result, metric)),
        ]
        for result in results
        for metric, figure in result.figures_by_shape(headline).items()
        if result.status == "PASS"
    ]
    return Table("by shape", [*names, "Shape", unit], rows, {unit}) if rows else None


def noise_warning(results: Iterable[Result]) -> str | None:
    """Return a warning if the samples of any passing result vary too much, and None otherwise."""
    spreads = [result.metrics.get("cv_percent", 0) for result in results if result.status == "PASS"]
    noisy = [cv for cv in spreads if cv > NOISY_CV_PERCENT]
    if not noisy:
        return None
    which = f"{len(noisy)} of these {len(spreads)} results" if len(spreads) > 1 else "this result"
    return f"Noisy: the samples of {which} vary by over {NOISY_CV_PERCENT}% (CV up to {max(noisy):.0f}%)."
