"""Report how cells changed over the history: their lasting steps, and slowdowns that are too new to be one."""

from collections.abc import Sequence

from veribench.core.analysis.gate.history_steps import MIN_RUNS_PER_LEVEL, MIN_SERIES_RUNS, RecentSlowdown, Step
from veribench.core.analysis.metrics.readings import read_metric
from veribench.core.common.formatting import pluralize
from veribench.core.schema import HistoryEntry
from veribench.utils.reports.comparison import (
    ComparisonDocument,
    JUnitCase,
    change_columns,
    changes_chart,
    changes_table,
    describe_change,
    junit_detail,
    verdict_in_words,
)
from veribench.utils.reports.document import ANSWER, Chart, Charts, Decision, Mark, Report, Section, Tone
from veribench.utils.reports.labels import build_label, run_name


def describe_step_cause(step: Step) -> str:
    """Return what changed in the system or the cell at a step, as one line."""
    return ", ".join([*map(str, step.system_differences), *step.notes]) or "nothing that is recorded about the system"


def step_decision(step: Step) -> Decision:
    """Return the decision on one lasting step. It is coloured only while the series is still at that level."""
    tone: Tone = "neutral" if not step.latest else "bad" if step.verdict == "slower" else "good"
    headline = f"{verdict_in_words(step).capitalize()} since run {run_name(step)}: {describe_change(step)}."
    return Decision(tone, [headline], [f"What changed: {describe_step_cause(step)}."])


def describe_slowdown(slowdown: RecentSlowdown) -> str:
    """Return the start of a sentence on the newest runs of a series, which are slower than those before them."""
    newest = "newest run is" if slowdown.runs == 1 else f"newest {slowdown.runs} runs are"
    earlier = "run" if slowdown.earlier_runs == 1 else f"median of the {slowdown.earlier_runs:,} runs"
    return f"The {newest} {verdict_in_words(slowdown)} than the {earlier} before: {describe_change(slowdown)}"


def trend_decision(
    runs: int, steps: Sequence[Step], slowdowns: Sequence[RecentSlowdown], threshold: float
) -> Decision | None:
    """Return what a series of that many runs shows besides its steps. It is green only if nothing is in doubt."""
    if slowdowns:
        is_unusual = any(slowdown.is_unusual for slowdown in slowdowns)
        doubt = (
            "Earlier runs were seldom or never that slow"
            if is_unusual
            else "Earlier runs were often as slow, so it may be noise"
        )
        rule = f"A lasting step needs {MIN_RUNS_PER_LEVEL} runs at each level, and must be clear of the noise."
        headlines = [f"{describe_slowdown(slowdown)}." for slowdown in slowdowns]
        return Decision("warning" if is_unusual else "neutral", headlines, [f"{doubt}. {rule}"])
    if runs < MIN_SERIES_RUNS:
        needed = f"a lasting change needs {MIN_SERIES_RUNS} runs to show, and this cell has {runs}"
        return Decision("neutral", [f"It is too early to tell: {needed}."])
    steady = f"No lasting step of over {threshold:g}% in {runs:,} runs, and the newest run is no slower than that."
    return None if steps else Decision("good", [steady])


def history_chart(series: Sequence[HistoryEntry], metric: str, steps: Sequence[Step]) -> Chart:
    """Return a line chart of one cell's metric across runs, with a line at each of that metric's steps."""
    readings = [(entry, reading) for entry in series if (reading := read_metric(entry, metric))]
    marks = [Mark("each run", entry.time, reading.typical, detail=run_name(entry)) for entry, reading in readings]
    better = "higher" if readings and readings[0][1].higher_is_better else "lower"
    axis = f"median {readings[0][1].unit if readings else ''} ({better} is better)"
    rules = [(s.time, f"{s.verdict}: {build_label(s) or s.run_id}"[:60]) for s in steps if s.metric == metric]
    return Chart("lines", metric, axis, marks, "time (UTC)", "time", rules)


def steps_document(
    steps: Sequence[Step], slowdowns: Sequence[RecentSlowdown], run_counts: Sequence[int], strict: bool, exit_code: int
) -> ComparisonDocument:
    """Return the document for the lasting steps in a history. `run_counts` has the length of each series."""
    causes, series = list(map(describe_step_cause, steps)), len(run_counts)
    unusual = [slowdown for slowdown in slowdowns if slowdown.is_unusual]
    notes = [f"{each.id}: {describe_slowdown(each)}. That is not a lasting step yet." for each in unusual]
    if within_noise := len({each.id for each in slowdowns} - {each.id for each in unusual}):
        notes.append(f"In {within_noise} series the newest run is past the threshold, but earlier runs often were too.")
    if too_short := sum(count < MIN_SERIES_RUNS for count in run_counts):
        notes.append(
            f"{too_short:d} of {series} series have under {MIN_SERIES_RUNS} runs, which is too few to show a step."
        )
    rows = [
        {"Step": verdict_in_words(step), "Cell": step.id}
        | {"Machine": step.given_name or step.machine_name or step.machine or "", "Since run": run_name(step)}
        | change_columns(step)
        | {"What changed": cause}
        for step, cause in zip(steps, causes, strict=True)
    ]
    is_slower = any(step.latest and step.verdict == "slower" for step in steps)
    tone: Tone = "bad" if is_slower else "warning" if notes else "good"
    sections = [
        Section(ANSWER, [Decision(tone, [f"{pluralize(len(steps), 'lasting step')} in {series} series."], notes)])
    ]
    if steps:
        table = changes_table(rows, ["Before and After are the medians of the runs on each side of the step."])
        chart = changes_chart([(f"{step.id} since {run_name(step)}", step) for step in steps])
        sections += [Section("Steps", [table]), Section("Charts", [Charts("", [chart])])]
    return ComparisonDocument(
        Report("Veribench history", "Lasting steps in the history" if steps else "", sections),
        cases=[
            JUnitCase(
                f"{step.id} since {step.run_id}",
                step.verdict,
                junit_detail(step, [cause]),
                strict and step.latest and step.verdict == "slower",
            )
            for step, cause in zip(steps, causes, strict=True)
        ],
        remarks=notes,
        data={"steps": [step.model_dump(mode="json") for step in steps], "series": series, "exit_code": exit_code},
    )
