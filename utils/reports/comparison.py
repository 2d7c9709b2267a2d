"""Build the report of a comparison of two runs, with the gate's outcome first."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from veribench.core.analysis.gate.verdicts import WORST_FIRST, CellVerdict, Change, Comparison
from veribench.core.analysis.metrics.definitions import METRICS
from veribench.core.analysis.metrics.readings import is_tail_percentile
from veribench.core.common.formatting import pluralize
from veribench.core.schema import Result, Run
from veribench.utils.reports.charts import BARS_NOTE, headline_axis, median_mark
from veribench.utils.reports.document import (
    ANSWER,
    Block,
    Chart,
    Charts,
    Commands,
    Decision,
    Footnote,
    Mark,
    Report,
    Section,
    Sentences,
    Table,
    Tone,
)
from veribench.utils.reports.labels import build_label, distinct_names, run_name
from veribench.utils.reports.notes import missed_known_answers
from veribench.utils.reports.profiles import describe_layer_changes, difference_table
from veribench.utils.reports.tables import make_table, noise_warning
from veribench.utils.reports.text import format_number

LAYERS = "Layers that changed"
CELLS_IN_ANSWER = 3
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

    report: Report
    cases: list[JUnitCase]
    remarks: list[str]  # the notes and commands, for JUnit
    data: dict[str, Any]  # the JSON output


def _signed_percent(value: float | None) -> str:
    return "" if value is None else f"{round(value, 1) + 0:+,.1f}%"


def format_change(change: Change) -> str:
    """Return the size of a change as text: in points for a quality metric, and otherwise as a percentage."""
    if (lost := change.points_lost) is not None:
        # Adding 0 turns -0.0 into 0.0.
        return f"{round(-lost if change.higher_is_better else lost, 2) + 0:+.2f} points"
    return "from 0" if change.baseline == 0 and change.candidate else _signed_percent(change.change_percent)


def change_columns(change: Change, result: Result | None = None) -> dict[str, str]:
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
        "Interval": _format_interval(change),
    }


def _format_interval(change: Change) -> str:
    return "" if change.baseline == 0 else " to ".join(map(_signed_percent, change.interval_percent or ()))


def _change_with_interval(change: Change) -> str:
    interval = _format_interval(change)
    return f"{format_change(change)} ({interval})" if interval else format_change(change)


def describe_change(change: Change, result: Result | None = None) -> str:
    """Return a phrase that says how far a metric moved, with the confidence interval if there is one."""
    columns = change_columns(change, result)
    interval = f"; 95% confidence interval {columns['Interval']}" if columns["Interval"] else ""
    return f"{columns['Metric']} went from {columns['Before']} to {columns['After']} ({columns['Change']}{interval})"


def changes_chart(changes: Sequence[tuple[str, Change]], threshold: float | None = None) -> Chart:
    """Return a bar chart of the named changes that are percentages. Dashed lines mark the threshold."""
    marks = [
        Mark(each.verdict, name, each.change_percent, each.interval_percent, _change_with_interval(each))
        for name, each in changes
        if each.change_percent is not None and each.baseline
    ]
    # The threshold limits the rise in cost, so a rate meets it a little sooner than a time.
    rises = (
        {100 / (100 + threshold) if each.higher_is_better else 1 + threshold / 100 for _, each in changes}
        if threshold
        else set()
    )
    rules = [(100 * (rise - 1), "threshold") for rise in sorted(rises)]
    note = "A dashed line marks the threshold for a regression." if rules else ""
    return Chart("bars", "Change", "percent, with its 95% confidence interval", marks, rules=rules, note=note)


def verdict_in_words(change: Change) -> str:
    """Return the verdict, worded as "larger" or "smaller" for a size such as memory."""
    is_a_size = (change.unit in ("GB", "MB") or change.metric == "parameters") and not change.higher_is_better
    if is_a_size:
        return {"slower": "larger", "faster": "smaller"}.get(change.verdict, change.verdict)
    return change.verdict


def changes_table(rows: list[dict[str, str]], notes: Sequence[str | None] = ()) -> Table:
    """Return a table of rows that have the `change_columns`."""
    return make_table("", rows, {"Before", "After", "Change", "Interval", "Pairs"}, notes)


def junit_detail(change: Change, notes: Sequence[str]) -> str:
    """Return a change's figures and notes on one line, for a JUnit message."""
    return "; ".join([*(f"{name.lower()} {text}" for name, text in change_columns(change).items() if text), *notes])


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
    comparison: Comparison, strict: bool, exit_code: int, readable: bool = True, only: Container[str] | None = None
) -> ComparisonDocument:
    """Return the document for a comparison of two runs, with the worst verdicts first.

    `exit_code` is the gate's. Without `readable`, verdicts are spelt as in the JSON. `only` limits what is shown to
    those cell ids; the outcome still counts every cell.
    """

    def verdict_text(change: Change) -> str:
        return verdict_in_words(change).replace("_", " " if readable else "_")

    results = {result.id: result for run in comparison.runs or () for result in run.results}
    names = {cell.id: cell.id for cell in comparison.cells} | distinct_names(results.values())
    cells = sorted(comparison.cells, key=lambda cell: WORST_FIRST.index(cell.verdict))
    shown = [cell for cell in cells if not cell.skipped_in_both]
    listed = [cell for cell in shown if only is None or cell.id in only]
    rows = [
        {"Verdict": verdict_text(change), "Cell": names[cell.id]}
        | change_columns(change, results.get(cell.id))
        | {"Pairs": str(cell.pairs or "")}
        for cell in listed
        for change in cell.metrics or [cell]
    ]
    notable = [cell for cell in listed if cell.verdict not in ("same", "added")][:CELLS_IN_ANSWER]
    details = [_describe_cell(cell, verdict_text(cell), names, results.get(cell.id)) for cell in notable]
    details += missed_known_answers(comparison.runs[1].results if comparison.runs else ())
    notes = [f"{names[cell.id]}: {note}" for cell in listed if cell not in notable for note in _cell_notes(cell, names)]
    if len(listed) < len(shown):
        details.append(f"The filters hide {pluralize(len(shown) - len(listed), 'cell')}, which the gate still counts.")
    if comparison.system_differences:
        notes.append(f"The systems differ: {', '.join(map(str, comparison.system_differences))}.")
    notes += comparison.notes
    commands = list(dict.fromkeys(cell.settle for cell in listed if cell.settle))
    tone, outcome = _outcome(cells, exit_code, Counter(map(verdict_text, shown)))
    settling: list[Block] = [Commands("To settle what is inconclusive", commands)] if commands else []
    sections = [
        Section(ANSWER, [Decision(tone, [outcome], details), *settling]),
        Section("Verdicts", [changes_table(rows, _method_notes(listed, comparison.runs or ()))] if rows else []),
        Section("Charts", _chart_blocks(comparison, listed, names)),
        Section(
            LAYERS, [difference_table(names[c.id], c.layers, ("Before ms", "After ms")) for c in listed if c.layers]
        ),
        Section("Notes", [Sentences(notes)] if notes else []),
    ]
    subtitle = f"{_run_names(comparison)}, threshold {comparison.threshold_percent:g}%"
    return ComparisonDocument(
        Report("Veribench comparison", subtitle, [section for section in sections if section.blocks]),
        cases=[_junit_case(cell, strict) for cell in comparison.cells],
        remarks=details + notes + commands,
        data=comparison.model_dump(mode="json") | {"exit_code": exit_code},
    )


def _outcome(cells: Sequence[CellVerdict], exit_code: int, verdicts: Counter[str]) -> tuple[Tone, str]:
    """Return the gate's outcome as a sentence. A pass is good only if every cell was judged, and none is in doubt."""
    counts = [f"{count} {verdict}" for verdict, count in verdicts.items()]
    if unmeasured := sum(cell.skipped_in_both for cell in cells):
        counts.append(f"{unmeasured} never measured")
    outcome = ["The gate passes", "The gate fails", "Nothing could be compared"][exit_code]
    if exit_code == 2 and any(change.lacks_direction for cell in cells for change in cell.metrics):
        outcome = "A metric could not be judged"
    is_in_doubt = exit_code == 2 or any(cell.fails(strict=True) for cell in cells)
    if not exit_code and is_in_doubt:
        outcome += ", but a regression is not ruled out"
    tone: Tone = "bad" if exit_code == 1 else "warning" if is_in_doubt else "good"
    return tone, f"{outcome}: {', '.join(counts) or 'no cells'}."


def _describe_cell(cell: CellVerdict, verdict: str, names: dict[str, str], result: Result | None) -> str:
    """Return a sentence with a cell's verdict, its figures and its notes."""
    evidence = [*([describe_change(cell, result)] if cell.is_measured else []), *_cell_notes(cell, names)]
    return "; ".join([f"{names[cell.id]}: {verdict}", *(each.rstrip(".") for each in evidence)]) + "."


def _junit_case(cell: CellVerdict, strict: bool) -> JUnitCase:
    detail = junit_detail(cell, _cell_notes(cell, {}))
    return JUnitCase(cell.id, cell.verdict, detail, cell.fails(strict), cell.verdict not in PASSING_VERDICTS)


def _chart_blocks(comparison: Comparison, cells: Sequence[CellVerdict], names: dict[str, str]) -> list[Block]:
    """Return the chart of each metric's change, and those of the speeds before and after."""
    changes = [
        (f"{names[cell.id]}: {change.metric}" if len(cell.metrics) > 1 else names[cell.id], change)
        for cell in cells
        for change in cell.metrics
        if change.change_percent is not None
    ]
    charts = [changes_chart(changes, comparison.threshold_percent), *_speed_charts(comparison, cells, names)]
    charts = [chart for chart in charts if chart.marks]
    return [Charts("", charts), Footnote(BARS_NOTE)] if charts else []


def _speed_charts(comparison: Comparison, cells: Sequence[CellVerdict], names: dict[str, str]) -> Iterator[Chart]:
    """Yield a chart for each model, with a bar for each cell before and after. Only compared speeds are drawn."""
    sides = [{result.id: result for result in run.results} for run in comparison.runs or ()]
    by_model: defaultdict[tuple[str, str], list[Mark]] = defaultdict(list)
    for cell in cells if sides else ():
        before, after = sides[0].get(cell.baseline_id or cell.id), sides[1].get(cell.id)
        if (
            before
            and after
            and any(c.metric == after.headline.name and c.change_percent is not None for c in cell.metrics)
        ):
            for side, result in (("before", before), ("after", after)):
                if mark := median_mark(result, after.headline.name, f"{names[result.id]}, {side}"):
                    by_model[after.model, headline_axis(after)].append(replace(mark, group=side))
    for (model, axis), marks in by_model.items():
        yield Chart("bars", f"{model}, before and after", axis, marks)


def _cell_notes(cell: CellVerdict, names: dict[str, str]) -> list[str]:
    baseline_id = cell.baseline_id
    pairing = [f"paired with {names.get(baseline_id, baseline_id)}"] if baseline_id else []
    return [*pairing, *([describe_layer_changes(cell.layers)] if cell.layers else []), *cell.notes]
