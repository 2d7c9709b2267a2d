"""The CSV, Markdown and HTML files that stand beside a run file."""

import csv
import io
from pathlib import Path
from typing import Any

from veribench.core.analysis.metrics.definitions import METRICS, OfSamples, Timed
from veribench.core.analysis.metrics.readings import headline_of, typical_latency_ms
from veribench.core.analysis.ranking.rankings import keeps_its_figures
from veribench.core.common.files import write_atomically
from veribench.core.schema import Result, Run
from veribench.core.schema.axes import MAIN_AXES, OPTIONAL_AXES
from veribench.utils.reports.input_shapes import inputs_in_full, origins
from veribench.utils.reports.private_paths import without_paths
from veribench.utils.reports.tables import evidence_for
from veribench.utils.reports.text import spreadsheet

OF_THE_RUN = (
    "time",
    "run_id",
    "tag",
    "commit",
    "machine",
    "machine_id",
    "hardware",
)  # columns that rows from a history begin with
OF_QUALITY = (
    "quality_verdict", "quality_data", "quality_samples", "quality_points_lost", "quality_points_low",
    "quality_points_high", "calibrated_on",
)  # fmt: skip


def write_reports(run: Run, run_file: Path) -> None:
    # Their statistics are slow to import.
    from veribench.utils.reports.html_page import as_html
    from veribench.utils.reports.markdown_page import as_markdown

    write_atomically(run_file.with_suffix(".html"), as_html(run))
    write_atomically(run_file.with_suffix(".csv"), rows_as_csv(list(map(flat, run.results))))
    write_atomically(run_file.with_suffix(".md"), as_markdown(run))


def flat(result: Result) -> dict[str, object]:
    """One row: what was asked for, what ran, and every metric. The timings of a wrong answer are left empty."""
    row: dict[str, object] = {
        "id": result.id,
        **{name: getattr(result, name) for name in MAIN_AXES},
        **{name: value for name in OPTIONAL_AXES if (value := getattr(result.spec, name)) is not None},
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
        "inputs": inputs_in_full(result),
        "inputs_from": origins(result),
    } | _of_quality(result)
    if result.ran.device_name:
        row["ran_device_name"] = result.ran.device_name
    counts = keeps_its_figures(result)
    row["median_headline"] = headline_of(result) if counts else None
    row["median_latency_ms"] = typical_latency_ms(result) if counts else None
    taken = {*row, *OPTIONAL_AXES, *OF_THE_RUN, *OF_QUALITY}
    for name, value in result.metrics.items():
        column = name
        while column in taken or (column != name and column in result.metrics):
            column = f"recorded_{column}"
        row[column] = value if counts or not _is_a_timing(result, name) else None
    return row


def _is_a_timing(result: Result, name: str) -> bool:
    is_energy = any(name in (round_.energy or {}) for round_ in result.rounds)
    return name in result.figures or isinstance(METRICS.get(name), Timed | OfSamples) or is_energy


def _of_quality(result: Result) -> dict[str, object]:
    values: list[object] = [None] * (len(OF_QUALITY) - 1)
    if quality := result.quality:
        low, high = quality.interval or (None, None)
        values = [quality.verdict, quality.data, quality.samples, quality.loss, low, high]
    values.append(result.recipe and result.recipe.calibrated_on)
    return {name: value for name, value in zip(OF_QUALITY, values, strict=True) if value is not None}


def _field(value: object) -> object:
    return spreadsheet(without_paths(value)) if isinstance(value, str) else value


def rows_as_csv(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["id"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_field, columns))
    writer.writerows([_field(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()
