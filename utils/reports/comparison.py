"""Present a comparison of two runs, or the lasting steps in a history, as text, Markdown, JSON or JUnit."""

import json
from collections import Counter
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from veribench.core.analysis.gate.verdicts import WORST_FIRST, CellVerdict, Change, Comparison
from veribench.core.analysis.metrics.definitions import METRICS
from veribench.core.analysis.metrics.readings import is_tail_percentile
from veribench.core.common.formatting import pluralize
from veribench.core.process.credentials import redact_secrets
from veribench.core.schema import Result, Run
from veribench.utils.reports import terminal
from veribench.utils.reports.private_paths import map_strings, without_paths
from veribench.utils.reports.profiles import describe_layer_changes
from veribench.utils.reports.tables import Table, build_label, make_table, noise_warning, run_name, short_name
from veribench.utils.reports.text import escape_markdown, format_number, markdown_code, markdown_table, one_line

if TYPE_CHECKING:
    from veribench.core.analysis.gate.history_steps import Step

# JUnit shows any other verdict as skipped, unless it fails the gate.
PASSING_VERDICTS = ("same", "faster", "fixed")


@dataclass(frozen=True)
class JUnitCase:
    """One test case of a JUnit report."""

    name: str
    verdict: str
    detail: str
    failed: bool
    skipped: bool = False


@dataclass(frozen=True)
class ComparisonDocument:
    """The content of a comparison, from which every output format is rendered."""

    title: str
    table: Table
    notes: list[str]
    commands: list[str]  # that would settle the inconclusive cells
    summary: str
    cases: list[JUnitCase]
    data: dict[str, Any]  # the JSON output


def _signed_percent(value: float | None) -> str:
    return "" if value is None else f"{round(value, 1) + 0:+,.1f}%"


def format_change(change: Change) -> str:
    """Return the size of a change as text: in points for a quality metric, and otherwise as a percentage."""
    if (lost := change.points_lost) is not None:
        # Adding 0 turns -0.0 into 0.0.
        return f"{round(-lost if change.higher_is_better else lost, 2) + 0:+.2f} points"
    return "from 0" if change.baseline == 0 and change.candidate else _signed_percent(change.change_percent)


def _change_columns(change: Change, result: Result | None = None) -> dict[str, str]:
    """Return the table columns for a change. Given the cell's `result`, they use the units of the run's report."""
    name, scale = change.metric or "", 1.0
    title = f"{name} ({change.unit})" if change.unit else name
    if result and name == result.headline.name:
        title = result.headline.unit
    elif result and name not in result.recorded and (metric := METRICS.get(name)):
        title = metric.column or (f"{metric.memory} MB" if metric.memory else title)
        scale = metric.column_scale
    return {
        "Metric": f"{title} by round" if is_tail_percentile(name) else title,
        "Before": format_number(change.baseline and change.baseline * scale),
        "After": format_number(change.candidate and change.candidate * scale),
        "Change": format_change(change),
        "Interval": "" if change.baseline == 0 else " to ".join(map(_signed_percent, change.interval_percent or ())),
    }


def _verdict_in_words(change: Change) -> str:
    """Return the verdict, worded as "larger" or "smaller" for a size such as memory."""
    is_a_size = (change.unit in ("GB", "MB") or change.metric == "parameters") and not change.higher_is_better
    if is_a_size:
        return {"slower": "larger", "faster": "smaller"}.get(change.verdict, change.verdict)
    return change.verdict


def _table(rows: list[dict[str, str]], notes: Sequence[str | None] = ()) -> Table:
    return make_table("", rows, {"Before", "After", "Change", "Interval", "Pairs"}, notes)


def _detail(change: Change, notes: Sequence[str]) -> str:
    """Return a change's figures and notes on one line, for a JUnit message."""
    return "; ".join([*(f"{name.lower()} {text}" for name, text in _change_columns(change).items() if text), *notes])


def _readable_names(results: Collection[Result]) -> dict[str, str]:
    """Map each cell id to its short name, or to itself where two cells would share a name."""
    names = {result.id: short_name(result) for result in results}
    counts = Counter(names.values())
    return {cell_id: cell_id if counts[name] > 1 else name for cell_id, name in names.items()}


def _run_names(comparison: Comparison) -> str:
    """Return "baseline -> candidate", naming the runs by tag and commit if those tell them apart."""
    if not comparison.runs:
        return f"{comparison.baseline} -> {comparison.candidate}"
    builds = [build_label(run) for run in comparison.runs]
    return " -> ".join(builds if all(builds) and len(set(builds)) == 2 else map(run_name, comparison.runs))


def _method_notes(cells: Sequence[CellVerdict], runs: Sequence[Run]) -> list[str | None]:
    """Return the notes that explain how the table's figures are computed, and warn if they are noisy."""
    measured = {name for cell in cells if cell.change_percent is not None for name in (cell.id, cell.baseline_id)}
    if not measured:
        return []
    method = "Before and After are medians: the geometric mean of each round's median."
    if any(cell.pairs for cell in cells):
        method += " Change is computed within each live pair, so it can differ from the ratio of After to Before."
    timed = (result for run in runs for result in run.results if result.id in measured)
    return [method, noise_warning(timed)]


def comparison_document(
    comparison: Comparison, strict: bool, exit_code: int, readable: bool = False, only: Container[str] | None = None
) -> ComparisonDocument:
    """Return the document for a comparison of two runs, with the worst verdicts first.

    `exit_code` is the gate's. `readable` names cells in words instead of by id. `only` limits the table and its notes
    to those cell ids; the summary still counts every cell.
    """

    def verdict_text(change: Change) -> str:
        return _verdict_in_words(change).replace("_", " " if readable else "_")

    results = {result.id: result for run in comparison.runs or () for result in run.results}
    names = _readable_names(results.values()) if readable else {}
    cells = sorted(comparison.cells, key=lambda cell: WORST_FIRST.index(cell.verdict))
    shown = [cell for cell in cells if not cell.skipped_in_both]
    listed = [cell for cell in shown if only is None or cell.id in only]
    rows = [
        {"Verdict": verdict_text(change), "Cell": names.get(cell.id, cell.id)}
        | _change_columns(change, results.get(cell.id))
        | {"Pairs": str(cell.pairs or "")}
        for cell in listed
        for change in cell.metrics or [cell]
    ]
    notes = [f"{names.get(cell.id, cell.id)}: {note}" for cell in listed for note in _cell_notes(cell, names)]
    if len(listed) < len(shown):
        notes.append(f"The filters hide {pluralize(len(shown) - len(listed), 'cell')}, which the gate still counts.")
    if comparison.system_differences:
        notes.append(f"The systems differ: {', '.join(map(str, comparison.system_differences))}.")
    verdict_counts = Counter(verdict_text(cell) for cell in shown)
    counts = [f"{count} {verdict}" for verdict, count in verdict_counts.items()]
    if len(cells) > len(shown):
        counts.append(f"{len(cells) - len(shown)} never measured")
    outcome = ["The gate passes", "The gate fails", "Nothing could be compared"][exit_code]
    if exit_code == 2 and any(change.lacks_direction for cell in cells for change in cell.metrics):
        outcome = "A metric could not be judged"
    return ComparisonDocument(
        title=f"{_run_names(comparison)}, threshold {comparison.threshold_percent:g}%",
        table=_table(rows, _method_notes(listed, comparison.runs or ())),
        notes=notes + comparison.notes,
        commands=list(dict.fromkeys(cell.settle for cell in listed if cell.settle)),
        summary=f"{outcome}: {', '.join(counts) or 'no cells'}.",
        cases=[
            JUnitCase(
                cell.id,
                cell.verdict,
                _detail(cell, _cell_notes(cell, {})),
                cell.fails(strict),
                cell.verdict not in PASSING_VERDICTS,
            )
            for cell in comparison.cells
        ],
        data=comparison.model_dump(mode="json") | {"exit_code": exit_code},
    )


def _cell_notes(cell: CellVerdict, names: dict[str, str]) -> list[str]:
    baseline_id = cell.baseline_id
    pairing = [f"paired with {names.get(baseline_id, baseline_id)}"] if baseline_id else []
    return [*pairing, *([describe_layer_changes(cell.layers)] if cell.layers else []), *cell.notes]


def describe_step_cause(step: "Step") -> str:
    """Return what changed in the system or the cell at a step, as one line."""
    return ", ".join([*map(str, step.system_differences), *step.notes]) or "nothing that is recorded about the system"


def steps_document(
    steps: Sequence["Step"], series: int, too_short: int, strict: bool, exit_code: int
) -> ComparisonDocument:
    """Return the document for the lasting steps in a history.

    `series` is the number of series that were examined, and `too_short` how many of them had too few runs.
    """
    causes = list(map(describe_step_cause, steps))
    notes = []
    if too_short:
        notes.append(f"{too_short:d} of {series} series have under 6 runs, which is too few to show a step.")
    rows = [
        {"Step": _verdict_in_words(step), "Cell": step.id}
        | {"Machine": step.given_name or step.machine_name or step.machine or "", "Since run": run_name(step)}
        | _change_columns(step)
        | {"What changed": cause}
        for step, cause in zip(steps, causes, strict=True)
    ]
    return ComparisonDocument(
        title="Lasting steps in the history",
        table=_table(rows, ["Before and After are the medians of the runs on each side of the step."]),
        notes=notes,
        commands=[],
        summary=f"{pluralize(len(steps), 'lasting step')} in {series} series.",
        cases=[
            JUnitCase(
                f"{step.id} since {step.run_id}",
                step.verdict,
                _detail(step, [cause]),
                strict and step.latest and step.verdict == "slower",
            )
            for step, cause in zip(steps, causes, strict=True)
        ],
        data={"steps": [step.model_dump(mode="json") for step in steps], "series": series, "exit_code": exit_code},
    )


def show(document: ComparisonDocument, format_name: str) -> None:
    """Print the document as text, markdown, json or junit. Private paths are removed from all but JSON."""
    if format_name == "json":
        print(_as_json(document))
        return
    shareable = map_strings(replace(document, data={}), without_paths)
    if format_name == "text":
        # The commands keep their full paths, since a shell does not expand a quoted ~.
        _print_text(replace(shareable, commands=document.commands))
    else:
        print({"markdown": _as_markdown, "junit": _as_junit}[format_name](shareable))


def show_refusal(cause: str) -> None:
    """Print as Markdown why the gate gave no verdict, so that a pull request's comment is not left empty."""
    print(f"## The gate gave no verdict\n\n{escape_markdown(without_paths(redact_secrets(cause)))}")


def _print_text(document: ComparisonDocument) -> None:
    console = terminal.make_console()
    terminal.print_line(console, document.title, "bold")
    if document.table.rows:
        terminal.print_table(console, document.table)
    console.print()
    for note in document.notes:
        terminal.print_line(console, note)
    if document.commands:
        terminal.print_line(console, "To settle what is inconclusive:")
    for command in document.commands:
        terminal.print_line(console, f"  {command}")
    terminal.print_line(console, document.summary, "bold")


def _as_markdown(document: ComparisonDocument) -> str:
    table = document.table
    parts = [f"## {escape_markdown(document.summary)}", escape_markdown(document.title)]
    if table.rows:
        parts += [markdown_table(table.header, table.rows, table.numeric), *map(escape_markdown, table.notes)]
    if document.notes:
        parts.append("\n".join(f"- {escape_markdown(note)}" for note in document.notes))
    if document.commands:
        parts += ["To settle what is inconclusive:", markdown_code(document.commands)]
    return "\n\n".join(parts)


def _as_json(document: ComparisonDocument) -> str:
    return json.dumps(document.data, indent=2, allow_nan=False)


def _as_junit(document: ComparisonDocument) -> str:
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
