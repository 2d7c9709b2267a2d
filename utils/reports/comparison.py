"""A comparison, or the history's steps, as text, Markdown, JSON or JUnit."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from veribench.core.analysis.verdicts import WORST_FIRST, CellVerdict, Change, Comparison
from veribench.core.quantities import counted
from veribench.utils.reports import terminal
from veribench.utils.reports.tables import Table, table_of
from veribench.utils.reports.text import markdown, markdown_code, markdown_table, number, one_line

if TYPE_CHECKING:
    from veribench.core.analysis.steps import Step


@dataclass(frozen=True)
class Case:
    """One line of a JUnit report."""

    name: str
    verdict: str
    detail: str
    failed: bool
    skipped: bool = False


@dataclass(frozen=True)
class Document:
    """What every format shows."""

    title: str
    table: Table
    notes: list[str]
    commands: list[str]
    summary: str
    cases: list[Case]
    data: dict[str, Any]


def _signed(value: float | None) -> str:
    return "" if value is None else f"{value:+,.1f}%"


def _in_points(change: Change) -> str:
    lost = change.points_lost or 0
    return f"{round(-lost if change.higher_is_better else lost, 2) + 0:+.2f} points"


def _figures(change: Change) -> dict[str, str]:
    return {
        "Metric": f"{change.metric} ({change.unit})" if change.unit else change.metric or "",
        "Before": number(change.baseline),
        "After": number(change.candidate),
        "Change": _signed(change.change_percent) if change.points_lost is None else _in_points(change),
        "Interval": " to ".join(map(_signed, change.interval_percent or ())),
    }


def _table(rows: list[dict[str, str]]) -> Table:
    return table_of("", rows, {"Before", "After", "Change", "Interval"})


def _detail(change: Change, notes: Sequence[str]) -> str:
    return "; ".join([*(f"{name.lower()} {text}" for name, text in _figures(change).items() if text), *notes])


def comparison_document(comparison: Comparison, strict: bool, code: int) -> Document:
    cells = sorted(comparison.cells, key=lambda cell: WORST_FIRST.index(cell.verdict))
    shown = [cell for cell in cells if not cell.skipped_in_both]
    rows = [
        {"Verdict": change.verdict, "Cell": cell.id} | _figures(change) | {"Pairs": str(cell.pairs or "")}
        for cell in shown
        for change in cell.metrics or [cell]
    ]
    notes = [f"{cell.id}: {note}" for cell in shown for note in _notes(cell)]
    if comparison.system_differences:
        notes.append(f"The systems differ: {', '.join(map(str, comparison.system_differences))}.")
    counts = [f"{count} {verdict}" for verdict, count in Counter(cell.verdict for cell in shown).items()]
    if len(cells) > len(shown):
        counts.append(f"{len(cells) - len(shown)} never measured")
    outcome = ["The gate passes", "The gate fails", "Nothing could be compared"][code]
    if code == 2 and any(change.lacks_direction for cell in cells for change in cell.metrics):
        outcome = "A metric could not be judged"
    return Document(
        title=f"{comparison.baseline} -> {comparison.candidate}, threshold {comparison.threshold_percent:g}%",
        table=_table(rows),
        notes=notes + comparison.notes,
        commands=list(dict.fromkeys(cell.settle for cell in shown if cell.settle)),
        summary=f"{outcome}: {', '.join(counts) or 'no cells'}.",
        cases=[
            Case(cell.id, cell.verdict, _detail(cell, _notes(cell)), cell.fails(strict), cell.verdict not in SETTLED)
            for cell in comparison.cells
        ],
        data=comparison.model_dump(mode="json") | {"exit_code": code},
    )


SETTLED = ("same", "faster", "fixed")


def _notes(cell: CellVerdict) -> list[str]:
    return [f"paired with {cell.baseline_id}", *cell.notes] if cell.baseline_id else cell.notes


def steps_document(steps: Sequence["Step"], series: int, too_short: int, strict: bool, code: int) -> Document:
    causes = [
        ", ".join([*map(str, step.system_differences), *step.notes]) or "nothing in the fingerprint" for step in steps
    ]
    rows = [
        {"Step": step.verdict, "Cell": step.id, "Machine": step.machine_name or step.machine or ""}
        | {"Since run": step.run_id}
        | _figures(step)
        | {"What changed": cause}
        for step, cause in zip(steps, causes, strict=True)
    ]
    return Document(
        title="Lasting steps in the history",
        table=_table(rows),
        notes=[f"{too_short} of the series have under 6 runs, too few to show a step."] if too_short else [],
        commands=[],
        summary=f"{counted(len(steps), 'lasting step')} in {series} series.",
        cases=[
            Case(
                f"{s.id} since {s.run_id}",
                s.verdict,
                _detail(s, [cause]),
                strict and s.latest and s.verdict == "slower",
            )
            for s, cause in zip(steps, causes, strict=True)
        ],
        data={"steps": [step.model_dump(mode="json") for step in steps], "series": series, "exit_code": code},
    )


def show(document: Document, format_name: str) -> None:
    if format_name == "text":
        _print_text(document)
    else:
        print({"markdown": _markdown, "json": _json, "junit": _junit}[format_name](document))


def _print_text(document: Document) -> None:
    console = terminal.make_console()
    terminal.say(console, document.title, "bold")
    if document.table.rows:
        terminal.print_table(console, document.table)
    console.print()
    for note in document.notes:
        terminal.say(console, note)
    if document.commands:
        terminal.say(console, "To settle what is inconclusive:")
    for command in document.commands:
        terminal.say(console, f"  {command}")
    terminal.say(console, document.summary, "bold")


def _markdown(document: Document) -> str:
    table = document.table
    parts = [f"## {markdown(document.summary)}", markdown(document.title)]
    if table.rows:
        parts.append(markdown_table(table.header, table.rows, table.numeric))
    if document.notes:
        parts.append("\n".join(f"- {markdown(note)}" for note in document.notes))
    if document.commands:
        parts += ["To settle what is inconclusive:", markdown_code(document.commands)]
    return "\n\n".join(parts)


def _json(document: Document) -> str:
    return json.dumps(document.data, indent=2, allow_nan=False)


def _junit(document: Document) -> str:
    cases = document.cases
    counts = {
        "tests": str(len(cases)),
        "failures": str(sum(case.failed for case in cases)),
        "skipped": str(sum(case.skipped and not case.failed for case in cases)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="veribench")
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname="veribench", name=one_line(case.name))
        message = one_line(f"{case.verdict}: {case.detail}")
        if case.failed or case.skipped:
            ElementTree.SubElement(element, "failure" if case.failed else "skipped", message=message)
        ElementTree.SubElement(element, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(one_line, document.notes + document.commands))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode()
