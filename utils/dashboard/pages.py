"""The four pages. Each gets the index and the rows that the filters let through."""

from pathlib import Path

from veribench.core.analysis.findings import findings
from veribench.core.analysis.gate import RECENT_RUNS, Gate, compare_runs
from veribench.core.analysis.ranking import is_a_load
from veribench.core.analysis.readings import metrics_to_judge
from veribench.core.analysis.verdicts import hardware_differences
from veribench.core.schema import HistoryEntry, Result, Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import Index
from veribench.utils.dashboard.widgets import say, show_charts, show_table
from veribench.utils.options.shell import join
from veribench.utils.reports import answer, charts, quality, serving, tables
from veribench.utils.reports.comparison import comparison_document, steps_document
from veribench.utils.reports.reproduce import flags_of
from veribench.utils.reports.text import number, one_line

import pandas as pd
import streamlit as st

MOST_CELLS = 300
MOST_RUNS = 2000


def _latest(rows: pd.DataFrame) -> pd.DataFrame:
    """Each cell's newest result on each machine. A live pair's side only where there is nothing else."""
    ordered = rows.sort_values("paired_with", key=lambda column: column == "", kind="stable")
    latest = ordered.drop_duplicates(["machine", "id"], keep="last").sort_index()
    if len(latest) > MOST_CELLS:
        st.caption(f"Showing the newest {MOST_CELLS} of {len(latest):,} cells. Narrow the filters to see others.")
    return latest.tail(MOST_CELLS)


def fastest(index: Index, rows: pd.DataFrame) -> None:
    left, right = st.columns(2)
    with left:
        of_the_model = widgets.pick_model(rows)
    with right:
        latest = _latest(widgets.pick_machine(of_the_model))
    timed: list[Result] = list(filter(charts.is_drawn, _with_their_rivals(index, rows, latest)))
    if timed and is_a_load(timed[0]):
        _under_load(timed)
    elif timed:
        st.caption("Each cell's newest result. Bars come from the rounds' medians, and lines are 95% intervals.")
        drawn = charts.model_charts(timed)
        show_charts(drawn[:1])
        for table, sentences in answer.ranking_sections(timed):
            for sentence in sentences:
                say(sentence)
            show_table(table)
        show_charts([chart for chart in drawn[1:] if chart.limit is not None])
        _quality(timed)
        show_charts(charts.trade_off_charts(timed))
        show_charts([chart for chart in drawn[1:] if chart.limit is None])
        for table in tables.result_tables(timed):
            show_table(table)
    widgets.show_unmeasured(latest)


def _under_load(results: list[Result]) -> None:
    for sentence in serving.answers(results):
        say(sentence)
    show_charts(charts.model_charts(results))
    for curve in serving.curves(results):
        say((table := serving.table(curve)).title, st.caption)
        show_table(table)
        say(" ".join(serving.asides(curve)), st.caption)


def _with_their_rivals(index: Index, rows: pd.DataFrame, latest: pd.DataFrame) -> list[HistoryEntry]:
    """With the other models that a run ranked against the same reference."""
    entries = index.entries(latest)
    runs = {entry.run_id for entry in entries if entry.spec.reference}
    others = rows[rows["run_id"].isin(runs) & rows["machine"].isin(latest["machine"]) & ~rows["id"].isin(latest["id"])]
    return entries + index.entries(_latest(others))


def _quality(results: list[Result]) -> None:
    for table in quality.quality_tables(results):
        say(table.title, st.caption)
        show_table(table)
    for line in [*quality.recipe_lines(results), *quality.undecided_lines(results)]:
        say(line, st.caption)


def slower(index: Index, rows: pd.DataFrame) -> None:
    over_time, two_runs = st.tabs(["Over time", "Two runs compared"])
    with over_time:
        _over_time(index, rows)
    with two_runs:
        _two_runs(index, rows)


def _over_time(index: Index, rows: pd.DataFrame) -> None:
    from veribench.core.analysis.steps import FEWEST_RUNS, series_in, steps_in

    left, right = st.columns(2)
    with left:
        rows = widgets.pick_model(rows)
    with right:
        rows = widgets.pick_machine(rows)
    passes = (rows["status"] == "PASS").groupby(rows["id"]).sum().sort_values(ascending=False, kind="stable")
    rows = rows[rows["id"] == widgets.pick("Cell", "cell", list(passes.index))]
    for series in series_in(index.entries(rows.tail(MOST_RUNS))):  # one for each workload that the cell has had
        steps = steps_in(series, Gate())
        for metric in metrics_to_judge(series[-1], []):
            rules = [
                (s.time, ", ".join([s.verdict, *map(str, s.system_differences)])[:60])
                for s in steps
                if s.metric == metric
            ]
            show_charts([charts.over_time(series, metric, rules)])
        document = steps_document(steps, 1, len(series) < FEWEST_RUNS, strict=False, code=0)
        show_table(document.table)
        say(" ".join([document.summary, *document.notes]), st.caption)
    widgets.show_unmeasured(rows)


def _two_runs(index: Index, rows: pd.DataFrame) -> None:
    left, middle, right = st.columns([3, 3, 1])
    with left:
        baseline, _ = index.run(widgets.pick_run("Baseline", "baseline", rows, default=1))
    with middle:
        candidate, _ = index.run(widgets.pick_run("Candidate", "candidate", rows))
    gate = Gate(right.number_input("Threshold %", 0.0, 1000.0, 5.0, 1.0))
    if differences := hardware_differences(baseline.system, candidate.system):
        say(f"These runs come from different hardware: {', '.join(map(str, differences))}.", st.warning)
        if not st.checkbox("Compare them anyway"):
            return
    comparison = compare_runs(baseline, candidate, gate, index.entries(_neighbours(index, baseline)))
    document = comparison_document(comparison, strict=False, code=(code := comparison.exit_code(strict=False)))
    say(document.summary, [st.success, st.error, st.warning][code])
    show_table(document.table)
    for note in document.notes:
        say(note, st.caption)


def _neighbours(index: Index, baseline: Run) -> pd.DataFrame:
    """All the history that the gate could use, whatever the filters, so that its verdicts are compare.py's."""
    rows = index.rows
    rows = rows[(rows["machine"] == baseline.system.machine) & (rows["status"] == "PASS") & (rows["paired_with"] == "")]
    rows = rows[rows["id"].isin([result.id for result in baseline.results])]
    return rows.groupby(["id", "workload", rows["time"] > (baseline.started_at or "~")]).tail(RECENT_RUNS + 2)


def machines(index: Index, rows: pd.DataFrame) -> None:
    latest = _latest(widgets.pick_model(rows))
    names = widgets.machine_names(latest)
    if len(names) < 2:
        st.info("This model has run on one machine only. Add another's history under More histories.")
    if passed := [entry for entry in index.entries(latest) if entry.status == "PASS"]:
        if len({(entry.id, entry.workload) for entry in passed}) > len({entry.id for entry in passed}):
            st.warning("Some cells did other work on one machine than on another, so they are not comparable.")
        show_charts([charts.across_machines(passed, names)])
        figures: dict[str, dict[str, str]] = {name: {} for name in names.values()}
        for entry in passed:
            figures[names[entry.machine]][charts.cell_label(entry)] = (
                f"{number(entry.headline_value)} {entry.headline.unit}"
            )
        st.dataframe(pd.DataFrame(figures).fillna("").reset_index(names="Cell"), hide_index=True)
    widgets.show_unmeasured(latest)


def trust(index: Index, rows: pd.DataFrame) -> None:
    left, right = st.columns([2, 3])
    with left:
        rows = widgets.pick_run("Run", "run", rows)
    run, folder = index.run(rows)
    results = {result.id: result for result in run.results if result.id in set(rows["id"])}
    if not results:
        st.warning("This run's lines in the history are damaged.")
        return
    with right:
        options = sorted(results, key=lambda name: results[name].status == "SKIP")
        result = results[
            widgets.pick("Result", "result", options, lambda name: one_line(f"{results[name].status} {name}"))
        ]
    figure = f"{number(result.headline_value)} {result.headline.unit}, checked by {tables.LEVELS[result.check_level]}"
    say(
        f"{result.status}: {result.reason or figure}",
        {"PASS": st.success, "FAIL": st.error, "SKIP": st.info}[result.status],
    )
    if folder is None:
        st.warning("The run file is gone, so the samples are too. The history keeps each round's median.")
    show_charts(charts.sample_charts(result))
    _quality([result])
    _evidence(result, run)
    _files(result, folder)
    st.subheader("Measure it again")
    st.code(f"veribench {one_line(join(flags_of(result)))}", "bash", wrap_lines=True)


def _readable(name: str, value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key} {100 * n:.3g}%" if name.endswith("shares") else f"{n} {key}" for key, n in value.items())


def _evidence(result: Result, run: Run) -> None:
    ran = result.ran.to_dict()
    shown = {
        "Checks": [{"Check": c.name, "Passed": "yes" if c.passed else "NO", "Detail": c.detail} for c in result.checks],
        "What really ran": [{name: _readable(name, value) for name, value in ran.items()}] if ran else [],
        "Rounds": [
            {"Round": str(n), "Median ms": number(r.median()), "First call ms": number(r.first_call_ms)}
            | {"Load s": number(r.load_s), "Isolation": r.isolation or "", "Clock": r.clock or ""}
            for n, r in enumerate(result.rounds, 1)
        ],
    }
    for title, found in shown.items():
        if found:
            st.subheader(title)
            show_table(tables.table_of(title, found, set()))
    own = {f.kind: f"{f.kind}: {f.evidence}. Next: {f.next_step}." for f in findings(run.results) if f.id == result.id}
    if notes := [*own.values(), *(text for text in result.warnings if result.kind_of(text) not in own)]:
        st.subheader("Findings")
        for note in notes:
            say(note, st.warning)


def _files(result: Result, folder: Path | None) -> None:
    if folder and "image" in result.artifacts:
        image = (folder / result.artifacts["image"]).resolve()
        if image.is_relative_to(folder.resolve()) and image.is_file():
            st.image(str(image), caption="The first image of the batch")
    if result.log_tail:
        st.subheader("Log tail")
        st.code("\n".join(map(one_line, result.log_tail.splitlines())), None)


PAGES = {
    "fastest": ("What is fastest?", fastest),
    "slower": ("Did it get slower?", slower),
    "machines": ("Which machine?", machines),
    "trust": ("Can I trust this figure?", trust),
}
