"""The page "Did it get slower?", which shows a cell over time and compares any two runs."""

from typing import TYPE_CHECKING

from veribench.core.analysis.gate.stored_runs import RECENT_RUNS, GateSettings, compare_runs
from veribench.core.analysis.gate.verdicts import hardware_differences
from veribench.core.analysis.metrics.readings import metrics_to_judge
from veribench.core.schema import Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import HistoryIndex
from veribench.utils.dashboard.widgets import show_charts, show_table, show_text
from veribench.utils.reports import charts, tables
from veribench.utils.reports.comparison import comparison_document, describe_step_cause, format_change
from veribench.utils.reports.machines import hardware_mismatch
from veribench.utils.reports.text import format_number

import pandas as pd
import streamlit as st

if TYPE_CHECKING:
    from veribench.core.analysis.gate.history_steps import Step

MAX_RUNS = 2000
TABS = {"time": "Over time", "runs": "Two runs compared"}


def show_slower_page(index: HistoryIndex, rows: pd.DataFrame) -> None:
    """Draw the threshold and the page's two tabs."""
    with st.columns([1, 5])[0]:
        gate = GateSettings(widgets.pick_threshold())
    keys = {title: key for key, title in TABS.items()}
    open_tab = TABS.get(st.query_params.get("tab", ""), TABS["time"])
    over_time, two_runs = st.tabs(list(keys), **widgets.bind_to_url("tab", open_tab, keys.__getitem__))
    with over_time:
        _show_over_time(index, rows, gate)
    with two_runs:
        _show_two_runs(index, rows, gate)


def _show_over_time(index: HistoryIndex, rows: pd.DataFrame, gate: GateSettings) -> None:
    """Draw the chosen cell's charts over time, with its lasting steps."""
    from veribench.core.analysis.gate.history_steps import MIN_SERIES_RUNS, find_steps, group_into_series

    left, right = st.columns(2)
    with left:
        rows = widgets.pick_model(rows)
    with right:
        rows = widgets.pick_machine(rows)
    passes = (rows["status"] == "PASS").groupby(rows["id"]).sum().sort_values(ascending=False, kind="stable")
    rows = rows[rows["id"] == widgets.pick("Cell", "cell", list(passes.index))]
    all_series = group_into_series(index.entries(rows.tail(MAX_RUNS)))  # one for each workload that the cell has had
    if not all_series and passes.any():
        st.info("This cell has nothing to plot over time: failed runs, skipped runs and live pairs are left out.")
    for series in all_series:
        steps = find_steps(series, gate)
        for step in reversed(steps):
            _show_step(step, rows)
        if len(series) < MIN_SERIES_RUNS:
            st.info(f"A step needs {MIN_SERIES_RUNS} runs to show, and this cell has {len(series)}.")
        elif not steps:
            st.success(f"No lasting step of over {gate.threshold:g}% in {len(series):,} runs.")
        for metric in metrics_to_judge(series[-1], []):
            rules = [
                (s.time, f"{s.verdict}: {tables.build_label(s) or s.run_id}"[:60]) for s in steps if s.metric == metric
            ]
            show_charts([charts.history_chart(series, metric, rules)])
        show_text(" ".join(filter(None, [tables.MEDIANS_NOTE, tables.noise_warning(series)])), st.caption)
    widgets.show_failed_and_skipped(rows)


def _show_step(step: "Step", rows: pd.DataFrame) -> None:
    change = f"{step.metric} went from {format_number(step.baseline)} to {format_number(step.candidate)} {step.unit}"
    sentence = f"{step.verdict.capitalize()} since run {tables.run_name(step)}: {change}"
    with st.container(border=True):
        show_text(f"{sentence} ({format_change(step)}).", st.error if step.verdict == "slower" else st.success)
        show_text(f"What changed: {describe_step_cause(step)}.")
        machine_by_run = dict(zip(rows["run_id"], rows["machine"], strict=True))
        sides = {"baseline": step.previous_run_id, "candidate": step.run_id}
        link = {"tab": "runs"} | {
            side: widgets.run_key(run_id, machine_by_run[run_id]) for side, run_id in sides.items()
        }
        key = f"step {step.run_id} {step.metric}"
        st.button("Compare it with the run before", key, on_click=widgets.update_url, args=[link])


def _show_two_runs(index: HistoryIndex, rows: pd.DataFrame, gate: GateSettings) -> None:
    """Draw the gate's comparison of two chosen runs."""
    left, right = st.columns(2)
    with left:
        before = widgets.pick_run("Baseline", "baseline", rows, default=_run_position(rows, 1))
    with right:
        after = widgets.pick_run("Candidate", "candidate", rows, default=_run_position(rows, 0))
    (baseline, _), (candidate, _) = index.run(before), index.run(after)
    if hardware_differences(baseline.system, candidate.system):
        show_text(f"The gate gives no verdict, since {hardware_mismatch(baseline, candidate)}", st.warning)
        anyway = widgets.bind_to_url("anyway", "anyway" in st.query_params, lambda is_on: "yes" if is_on else "")
        if not st.checkbox("Compare them anyway", **anyway):
            return
    if baseline.paired_with or candidate.paired_with:
        st.info("Runs from live pairs are compared here by their rounds. The pairs' own verdict is more reliable.")
    comparison = compare_runs(baseline, candidate, gate, index.entries(_history_for_gate(index, baseline)))
    exit_code = comparison.exit_code(strict=False)
    document = comparison_document(comparison, False, exit_code, readable=True, only={*before["id"], *after["id"]})
    show_text(document.summary, [st.success, st.error, st.warning][exit_code])
    show_table(document.table)
    for note in document.notes:
        show_text(note, st.caption)


def _run_position(rows: pd.DataFrame, back: int) -> int:
    """Return the position among all runs, newest first, of the last run (`back` 0) or the previous one (1).

    Runs from live pairs are not counted, unless there are fewer than two others.
    """
    runs = rows.drop_duplicates(["machine", "run_id"])[::-1]
    positions = [position for position, paired_with in enumerate(runs["paired_with"]) if not paired_with]
    return positions[back] if len(positions) > 1 else back


def _history_for_gate(index: HistoryIndex, baseline: Run) -> pd.DataFrame:
    """Return all the rows that the gate could use, whatever the filters, so that verdicts match compare.py's."""
    rows = index.rows
    rows = rows[
        (rows["hardware"] == baseline.system.machine) & (rows["status"] == "PASS") & (rows["paired_with"] == "")
    ]
    rows = rows[rows["id"].isin([result.id for result in baseline.results])]
    return rows.groupby(["id", "workload", rows["time"] > (baseline.started_at or "~")]).tail(RECENT_RUNS + 2)
