"""The CSV, Markdown and HTML files that stand beside a run file."""

import csv
import io
from pathlib import Path
from typing import Any

from veribench.core.files import write_atomically
from veribench.core.schema import Axes, Result, Run
from veribench.utils.reports import tables
from veribench.utils.reports.text import markdown, markdown_table, spreadsheet


def write_reports(run: Run, run_file: Path) -> None:
    from veribench.utils.reports.page import as_html

    write_atomically(run_file.with_suffix(".html"), as_html(run))
    write_atomically(run_file.with_suffix(".csv"), rows_as_csv(list(map(flat, run.results))))
    write_atomically(run_file.with_suffix(".md"), as_markdown(run))


def flat(result: Result) -> dict[str, object]:
    """One row: what was asked for, what ran, and every metric."""
    return {
        "id": result.id,
        **{name: getattr(result, name) for name in Axes.model_fields},
        "weights": result.spec.weights,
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
    } | result.metrics


def rows_as_csv(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["id"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(spreadsheet, columns))
    writer.writerows([spreadsheet(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def as_markdown(run: Run) -> str:
    tag = f" ({markdown(run.tag)})" if run.tag else ""
    parts = [
        f"# Veribench run {run.run_id}{tag}",
        markdown(tables.system_line(run.system)),
        tables.tally(run),
    ]
    for table in tables.result_tables(run.results):
        parts += [f"## {markdown(table.title)}", markdown_table(table.header, table.rows, table.numeric)]
    if footnote := tables.footnote(run.results):
        parts.append(markdown(footnote))
    from veribench.utils.reports import answer  # its statistics are slow to import

    for ranked, sentences in answer.sections(run):
        if ranked:
            parts += [f"## {markdown(ranked.title)}", markdown_table(ranked.header, ranked.rows, ranked.numeric)]
        parts.append("\n".join(f"- {markdown(sentence)}" for sentence in sentences))
    if findings := answer.finding_lines(run):
        parts += ["## Findings", "\n".join(f"- **{kind}**: {markdown(text)}" for kind, text in findings)]
    if notes := tables.notes(run):
        lines = [f"- **{kind}** {markdown(which)}: {markdown(text)}" for kind, which, text in notes]
        parts += ["## Notes", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"
