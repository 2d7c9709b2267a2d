"""A comparison, or the history's steps, as text, Markdown, JSON or JUnit."""

import json
from collections import Counter
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from veribench.core.analysis.gate.verdicts import WORST_FIRST, CellVerdict, Change, Comparison
from veribench.core.analysis.metrics.definitions import METRICS
from veribench.core.analysis.metrics.readings import is_a_tail
from veribench.core.common.formatting import counted
from veribench.core.process.credentials import hidden
from veribench.core.schema import Result, Run
from veribench.utils.reports import terminal
from veribench.utils.reports.private_paths import in_every_text, without_paths
from veribench.utils.reports.tables import Table, build_of, noise_warning, run_name, short_name, table_of
from veribench.utils.reports.text import markdown, markdown_code, markdown_table, number, one_line

if TYPE_CHECKING:
    from veribench.core.analysis.gate.history_steps import Step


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


def amount_of(change: Change) -> str:
    if (lost := change.points_lost) is not None:
        return f"{round(-lost if change.higher_is_better else lost, 2) + 0:+.2f} points"
    return "from 0" if change.baseline == 0 and change.candidate else _signed(change.change_percent)


def _figures(change: Change, result: Result | None = None) -> dict[str, str]:
    """With the cell's result, in the units of its run's table."""
    name, scale = change.metric or "", 1.0
    title = f"{name} ({change.unit})" if change.unit else name
    if result and name == result.headline.name:
        title = result.headline.unit
    elif result and name not in result.recorded and (metric := METRICS.get(name)):
        title = metric.column or (f"{metric.memory} MB" if metric.memory else title)
        scale = metric.column_scale
    return {
        "Metric": f"{title} by round" if is_a_tail(name) else title,
        "Before": number(change.baseline and change.baseline * scale),
        "After": number(change.candidate and change.candidate * scale),
        "Change": amount_of(change),
        "Interval": "" if change.baseline == 0 else " to ".join(map(_signed, change.interval_percent or ())),
    }


def verdict_in_words(change: Change) -> str:
    """Memory is not slower, but larger."""
    is_a_size = (change.unit in ("GB", "MB") or change.metric == "parameters") and not change.higher_is_better
    return (
        {"slower": "larger", "faster": "smaller"}.get(change.verdict, change.verdict) if is_a_size else change.verdict
    )


def _table(rows: list[dict[str, str]], notes: Sequence[str | None] = ()) -> Table:
    return table_of("", rows, {"Before", "After", "Change", "Interval", "Pairs"}, notes)


def _detail(change: Change, notes: Sequence[str]) -> str:
    return "; ".join([*(f"{name.lower()} {text}" for name, text in _figures(change).items() if text), *notes])


def _readable_names(results: Collection[Result]) -> dict[str, str]:
    names = {result.id: short_name(result) for result in results}
    counts = Counter(names.values())
    return {name: name if counts[readable] > 1 else readable for name, readable in names.items()}


def _sides(comparison: Comparison) -> str:
    if not comparison.runs:
        return f"{comparison.baseline} -> {comparison.candidate}"
    builds = [build_of(run) for run in comparison.runs]
    return " -> ".join(builds if all(builds) and len(set(builds)) == 2 else map(run_name, comparison.runs))


def _method(cells: Sequence[CellVerdict], runs: Sequence[Run]) -> list[str | None]:
    measured = {name for cell in cells if cell.change_percent is not None for name in (cell.id, cell.baseline_id)}
    if not measured:
        return []
    in_pairs = (
        " Change compares neighbouring slices, so it can differ from their ratio."
        if any(cell.pairs for cell in cells)
        else ""
    )
    timed = (result for run in runs for result in run.results if result.id in measured)
    return [f"Before and After are medians: the geometric mean of each round's median.{in_pairs}", noise_warning(timed)]


def comparison_document(
    comparison: Comparison, strict: bool, code: int, readable: bool = False, only: Container[str] | None = None
) -> Document:
    """`readable` names cells in words, and not by id. `only` limits the table and its notes to some ids."""

    def spelt(change: Change) -> str:
        return verdict_in_words(change).replace("_", " " if readable else "_")

    results = {result.id: result for run in comparison.runs or () for result in run.results}
    names = _readable_names(results.values()) if readable else {}
    cells = sorted(comparison.cells, key=lambda cell: WORST_FIRST.index(cell.verdict))
    shown = [cell for cell in cells if not cell.skipped_in_both]
    listed = [cell for cell in shown if only is None or cell.id in only]
    rows = [
        {"Verdict": spelt(change), "Cell": names.get(cell.id, cell.id)}
        | _figures(change, results.get(cell.id))
        | {"Pairs": str(cell.pairs or "")}
        for cell in listed
        for change in cell.metrics or [cell]
    ]
    notes = [f"{names.get(cell.id, cell.id)}: {note}" for cell in listed for note in _notes(cell, names)]
    if len(listed) < len(shown):
        notes.append(f"The filters hide {counted(len(shown) - len(listed), 'cell')}, which the gate still counts.")
    if comparison.system_differences:
        notes.append(f"The systems differ: {', '.join(map(str, comparison.system_differences))}.")
    words = Counter(spelt(cell) for cell in shown)
    counts = [f"{count} {verdict}" for verdict, count in words.items()]
    if len(cells) > len(shown):
        counts.append(f"{len(cells) - len(shown)} never measured")
    outcome = ["The gate passes", "The gate fails", "Nothing could be compared"][code]
    if code == 2 and any(change.lacks_direction for cell in cells for change in cell.metrics):
        outcome = "A metric could not be judged"
    return Document(
        title=f"{_sides(comparison)}, threshold {comparison.threshold_percent:g}%",
        table=_table(rows, _method(listed, comparison.runs or ())),
        notes=notes + comparison.notes,
        commands=list(dict.fromkeys(cell.settle for cell in listed if cell.settle)),
        summary=f"{outcome}: {', '.join(counts) or 'no cells'}.",
        cases=[
            Case(
                cell.id, cell.verdict, _detail(cell, _notes(cell, {})), cell.fails(strict), cell.verdict not in SETTLED
            )
            for cell in comparison.cells
        ],
        data=comparison.model_dump(mode="json") | {"exit_code": code},
    )


SETTLED = ("same", "faster", "fixed")


def _notes(cell: CellVerdict, names: dict[str, str]) -> list[str]:
    rival = cell.baseline_id
    return [f"paired with {names.get(rival, rival)}", *cell.notes] if rival else cell.notes


def cause_of(step: "Step") -> str:
    return ", ".join([*map(str, step.system_differences), *step.notes]) or "nothing in the fingerprint"


def steps_document(steps: Sequence["Step"], series: int, too_short: int, strict: bool, code: int) -> Document:
    causes = list(map(cause_of, steps))
    rows = [
        {"Step": verdict_in_words(step), "Cell": step.id}
        | {"Machine": step.given_name or step.machine_name or step.machine or "", "Since run": run_name(step)}
        | _figures(step)
        | {"What changed": cause}
        for step, cause in zip(steps, causes, strict=True)
    ]
    return Document(
        title="Lasting steps in the history",
        table=_table(rows, ["Before and After are the medians of the runs on each side of the step."]),
        notes=[f"Under 6 runs are too few to show a step, as in {too_short:d} of {series} series."]
        if too_short
        else [],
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
    if format_name == "json":
        print(_json(document))
        return
    shareable = in_every_text(replace(document, data={}), without_paths)
    if format_name == "text":
        _print_text(replace(shareable, commands=document.commands))  # a shell leaves a quoted ~ as it is
    else:
        print({"markdown": _markdown, "junit": _junit}[format_name](shareable))


def show_refusal(cause: str) -> None:
    """As Markdown, since a pull request's comment must not stay empty."""
    print(f"## The gate gave no verdict\n\n{markdown(without_paths(hidden(cause)))}")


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
        parts += [markdown_table(table.header, table.rows, table.numeric), *map(markdown, table.notes)]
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
