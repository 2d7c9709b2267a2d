"""Write the CSV, Markdown and HTML reports beside a run file, and flatten results into CSV rows."""

import csv
import io
from pathlib import Path
from typing import Any

from veribench.core.analysis.metrics.definitions import METRICS, SampleStatistic, TimedMetric
from veribench.core.analysis.metrics.readings import reported_headline, typical_latency_ms
from veribench.core.analysis.ranking.rankings import has_valid_timings
from veribench.core.common.files import write_atomically
from veribench.core.schema import Result, Run
from veribench.core.schema.axes import MAIN_AXES, OPTIONAL_AXES
from veribench.utils.reports.input_shapes import list_inputs, shape_origins
from veribench.utils.reports.labels import evidence_for
from veribench.utils.reports.private_paths import without_paths
from veribench.utils.reports.text import escape_formula

# The rows of a history's CSV begin with these columns.
RUN_COLUMNS = ("time", "run_id", "tag", "commit", "machine", "machine_id", "hardware")
QUALITY_COLUMNS = (
    "quality_verdict", "quality_data", "quality_samples", "quality_points_lost", "quality_points_low",
    "quality_points_high", "calibrated_on",
)  # fmt: skip


def write_reports(run: Run, run_file: Path) -> None:
    """Write the run's .html, .csv and .md reports beside `run_file`."""
    # The statistics behind the pages are slow to import.
    from veribench.utils.reports.html_page import as_html
    from veribench.utils.reports.markdown_page import as_markdown
    from veribench.utils.reports.run_report import run_report

    write_atomically(run_file.with_suffix(".html"), as_html(run_report(run, with_charts=True)))
    write_atomically(run_file.with_suffix(".csv"), rows_as_csv(list(map(flatten_result, run.results))))
    write_atomically(run_file.with_suffix(".md"), as_markdown(run_report(run)))


def flatten_result(result: Result) -> dict[str, object]:
    """Return a result as one flat row: what was requested, what ran, and every metric.

    Invalid timings, such as those of a wrong answer, are left empty. A metric whose name is already a column gets the
    prefix `recorded_`.
    """
    row: dict[str, object] = {
        "id": result.id,
        **{name: getattr(result, name) for name in MAIN_AXES},
        **{name: value for name in OPTIONAL_AXES if (value := getattr(result.spec, name)) is not None},
        **{f"param_{name}": value for name, value in result.spec.params.items()},
        "status": result.status,
        "reason": result.reason,
        "check_level": result.check_level,
        "ran_precision": result.ran.precision,
        "ran_device": result.ran.device,
        "ran_threads": result.ran.threads,
        "headline": result.headline.name,
        "headline_unit": result.headline.unit,
        "unsupported": " ".join(result.unsupported),
        "warnings": "; ".join(result.warnings),
        "precision_evidence": evidence_for(result, "precision"),
        "device_evidence": evidence_for(result, "device"),
        "inputs": list_inputs(result),
        "inputs_from": shape_origins(result),
    } | _quality_columns(result)
    if result.ran.device_name:
        row["ran_device_name"] = result.ran.device_name
    is_valid = has_valid_timings(result)
    if result.bound and is_valid:
        row["bound"] = result.bound
    row["median_headline"] = reported_headline(result) if is_valid else None
    row["median_latency_ms"] = typical_latency_ms(result) if is_valid else None
    reserved = {*row, *OPTIONAL_AXES, "bound", *RUN_COLUMNS, *QUALITY_COLUMNS}
    for name, value in result.metrics.items():
        column = name
        while column in reserved or (column != name and column in result.metrics):
            column = f"recorded_{column}"
        row[column] = value if is_valid or not _is_a_timing(result, name) else None
    return row


def _is_a_timing(result: Result, name: str) -> bool:
    is_energy = any(name in (round_.energy or {}) for round_ in result.rounds)
    if name in ("cpu_time_ms", "peak_compute_percent", "peak_bandwidth_percent"):
        return True
    return name in result.figures or isinstance(METRICS.get(name), TimedMetric | SampleStatistic) or is_energy


def _quality_columns(result: Result) -> dict[str, object]:
    """Return the quality and calibration columns that have a value for this result."""
    values: list[object] = [None] * (len(QUALITY_COLUMNS) - 1)
    if quality := result.quality:
        low, high = quality.interval or (None, None)
        values = [quality.verdict, quality.data, quality.samples, quality.loss, low, high]
    values.append(result.recipe and result.recipe.calibrated_on)
    return {name: value for name, value in zip(QUALITY_COLUMNS, values, strict=True) if value is not None}


def _csv_field(value: object) -> object:
    """Return a value that is safe in a shared CSV: it holds no private path, and cannot run as a formula."""
    return escape_formula(without_paths(value)) if isinstance(value, str) else value


def rows_as_csv(rows: list[dict[str, Any]]) -> str:
    """Return the rows as CSV text, with a column for every key that any row has."""
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["id"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_field, columns))
    writer.writerows([_csv_field(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()
