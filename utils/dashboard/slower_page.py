"""The page "Did it get slower?", which shows a cell over time and compares any two runs."""

from dataclasses import replace
from typing import TYPE_CHECKING

from veribench.core.analysis.gate.stored_runs import RECENT_RUNS, GateSettings, compare_runs
from veribench.core.analysis.gate.verdicts import hardware_differences
from veribench.core.analysis.metrics.readings import metrics_to_judge
from veribench.core.schema import HistoryEntry, Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.drawing import show_blocks, show_sections, show_text
from veribench.utils.dashboard.index import HistoryIndex, Selection
from veribench.utils.reports import labels, tables
from veribench.utils.reports.comparison import comparison_document
from veribench.utils.reports.document import Charts, Commands, Decision, Footnote, Section
from veribench.utils.reports.machines import hardware_mismatch
from veribench.utils.reports.reproduce import add_settling_commands, measuring_command

import pandas as pd
import streamlit as st

if TYPE_CHECKING:
    from veribench.core.analysis.gate.history_steps import Step

MAX_RUNS = 2000
MAX_UNMEASURED = 200
TABS = {"time": "Over time", "runs": "Two runs compared"}


def show_slower_page(index: HistoryIndex, selection: Selection) -> None:
    """Draw the choices that both tabs share, and the open tab."""
    model_and_machine, threshold = st.columns([5, 1])
    with model_and_machine:
        model_rows = widgets.pick_model_and_machine(index, selection.rows)
    with threshold:
        gate = GateSettings(widgets.pick_threshold())
    keys = {title: key for key, title in TABS.items()}
    open_tab = TABS.get(st.query_params.get("tab", ""), TABS["time"])
    over_time, two_runs = st.tabs(list(keys), **widgets.bind_to_url("tab", open_tab, keys.__getitem__))
    if open_tab == TABS["time"]:
        with over_time:
            _show_over_time(index, model_rows, gate)
    else:
        with two_runs:
            _show_two_runs(index, selection.rows, model_rows, gate)


def _show_over_time(index: HistoryIndex, rows: pd.DataFrame, gate: GateSettings) -> None:
    """Draw what the chosen cell's history shows, and its charts over time."""
    from veribench.core.analysis.gate.history_steps import group_into_series  # slow to import

    passes = (rows["status"] == "PASS").groupby(rows["id"]).sum().sort_values(ascending=False, kind="stable")
    names = labels.distinct_names(index.entries(widgets.newest_results(rows)))
    rows = rows[rows["id"] == widgets.pick("Cell", "cell", list(passes.index), lambda key: names.get(key, key))]
    all_series = group_into_series(index.entries(rows.tail(MAX_RUNS)))  # one for each workload that the cell has had
    newest = rows.iloc[-1]
    if has_stopped := newest["status"] != "PASS":
        headline = f"In the newest run, {newest['run_id']}, this cell is a {newest['status']}: {newest['reason']}"
        show_blocks([Decision("bad" if newest["status"] == "FAIL" else "warning", [headline])])
    elif not all_series:
        show_blocks([Decision("neutral", ["This cell has only live pairs, which are not plotted over time."])])
    for number, series in enumerate(sorted(all_series, key=lambda series: series[-1].time, reverse=True)):
        if number:
            st.subheader("With an earlier workload", anchor=False)
            st.caption("These runs timed other inputs or another version of the benchmark, so they stand apart.")
        _show_series(index, series, rows, gate, is_current=not (number or has_stopped))
    show_sections([_unmeasured_runs(rows)])


def _show_series(
    index: HistoryIndex, series: list[HistoryEntry], rows: pd.DataFrame, gate: GateSettings, is_current: bool
) -> None:
    """Draw a series' trend, its steps from the newest back, and its charts. Only a current series can be green."""
    from veribench.core.analysis.gate.history_steps import find_changes
    from veribench.utils.reports.history import history_chart, step_decision, trend_decision

    def show_decision(decision: Decision) -> None:
        is_outdated = decision.tone == "good" and (slowdowns or not is_current)
        show_blocks([replace(decision, tone="neutral") if is_outdated else decision])

    steps, slowdowns = find_changes(series, gate)
    if trend := trend_decision(len(series), steps, slowdowns, gate.threshold):
        show_decision(trend)
    if slowdowns and is_current:
        newest = rows[rows["run_id"] == series[-1].run_id]
        run, folder = index.run(newest)  # The history's paths are shortened, and a run file's are whole.
        commands = [measuring_command(result, folder) for result in run.results if result.id == series[-1].id]
        show_blocks([Commands("To measure it again", commands)] if folder else [])
    for step in sorted(steps, key=lambda step: step.time, reverse=True):
        show_decision(step_decision(step))
        _show_link_to_runs(step, rows["machine"].iloc[0])
    charts = [history_chart(series, metric, steps) for metric in metrics_to_judge(series[-1], [])]
    method = "Each point is one run: the geometric mean of its rounds' medians."
    show_blocks([Charts("", charts), Footnote(" ".join(filter(None, [method, tables.noise_warning(series)])))])


def _show_link_to_runs(step: "Step", machine: str) -> None:
    sides = {"baseline": step.previous_run_id, "candidate": step.run_id}
    link = {"tab": "runs"} | {side: widgets.run_key(run_id, machine) for side, run_id in sides.items()}
    key = f"step {step.run_id} {step.metric}"
    st.button("Compare it with the run before", key, on_click=widgets.update_url, args=[link])


def _unmeasured_runs(rows: pd.DataFrame) -> Section:
    """Return the section that lists the runs in which a cell failed or was skipped, newest first."""
    failed = rows[rows["status"] != "PASS"][::-1]
    listed = [
        {"Status": row.status, "Run": row.run_id, "Reason": row.reason}
        for row in failed.head(MAX_UNMEASURED).itertuples()
    ]
    note = f"These are the newest {MAX_UNMEASURED} of {len(failed):,}." if len(failed) > MAX_UNMEASURED else None
    return Section("Failed and skipped", [tables.make_table("", listed, set(), [note])] if listed else [])  # type: ignore[arg-type]


def _show_two_runs(index: HistoryIndex, rows: pd.DataFrame, model_rows: pd.DataFrame, gate: GateSettings) -> None:
    """Draw the gate's comparison of any two runs. They default to the chosen model's last two on its machine."""
    previous, last = _last_two_runs(model_rows)
    left, right = st.columns(2)
    with left:
        before = widgets.pick_run("Baseline", "baseline", rows, default=previous)
    with right:
        after = widgets.pick_run("Candidate", "candidate", rows, default=last)
    if before.equals(after):
        show_blocks(
            [Decision("neutral", ["Both sides are the same run. Choose another, or measure this model again."])]
        )
        return
    (baseline, _), (candidate, _) = index.run(before), index.run(after)
    if hardware_differences(baseline.system, candidate.system):
        show_text(f"The gate gives no verdict, since {hardware_mismatch(baseline, candidate)}", st.warning)
        anyway = widgets.bind_to_url("anyway", "anyway" in st.query_params, lambda is_on: "yes" if is_on else "")
        if not st.checkbox("Compare them anyway", **anyway):
            return
    comparison = compare_runs(baseline, candidate, gate, index.entries(_history_for_gate(index, baseline)))
    add_settling_commands(comparison, gate, index.output_dir(after))
    only = {*before["id"], *after["id"]}
    answer, *sections = comparison_document(comparison, False, comparison.exit_code(False), only=only).report.sections
    if baseline.paired_with or candidate.paired_with:
        caveat = "Runs from live pairs are compared here by their rounds. The pairs' own verdict is more reliable."
        answer.blocks.insert(1, Footnote(caveat))
    show_sections([answer, *sections])


def _last_two_runs(rows: pd.DataFrame) -> tuple[str, str]:
    """Return the URL's values for the previous run and the last. Live pairs count only if there are not two others."""
    runs = rows.drop_duplicates("run_id", keep="last")
    unpaired = runs[runs["paired_with"] == ""]
    keys = [
        widgets.run_key(row.run_id, row.machine)
        for row in (unpaired if len(unpaired) > 1 else runs).tail(2).itertuples()
    ]
    return keys[0], keys[-1]


def _history_for_gate(index: HistoryIndex, baseline: Run) -> pd.DataFrame:
    """Return all the rows that the gate could use, whatever the filters, so that verdicts match compare.py's."""
    rows = index.rows
    rows = rows[
        (rows["hardware"] == baseline.system.machine) & (rows["status"] == "PASS") & (rows["paired_with"] == "")
    ]
    rows = rows[rows["id"].isin([result.id for result in baseline.results])]
    return rows.groupby(["id", "workload", rows["time"] > (baseline.started_at or "~")]).tail(RECENT_RUNS + 2)
