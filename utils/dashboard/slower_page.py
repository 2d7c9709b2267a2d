"""Did it get slower? A cell over time, and any two runs compared."""

from typing import TYPE_CHECKING

from veribench.core.analysis.gate.stored_runs import RECENT_RUNS, Gate, compare_runs
from veribench.core.analysis.gate.verdicts import hardware_differences
from veribench.core.analysis.metrics.readings import metrics_to_judge
from veribench.core.schema import Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import Index
from veribench.utils.dashboard.widgets import say, show_charts, show_table
from veribench.utils.reports import charts, tables
from veribench.utils.reports.comparison import amount_of, cause_of, comparison_document
from veribench.utils.reports.machines import mismatch
from veribench.utils.reports.text import number

import pandas as pd
import streamlit as st

if TYPE_CHECKING:
    from veribench.core.analysis.gate.history_steps import Step

MOST_RUNS = 2000
TABS = {"time": "Over time", "runs": "Two runs compared"}


def slower(index: Index, rows: pd.DataFrame) -> None:
    with st.columns([1, 5])[0]:
        gate = Gate(widgets.pick_threshold())
    keys = {title: key for key, title in TABS.items()}
    shown = TABS.get(st.query_params.get("tab", ""), TABS["time"])
    over_time, two_runs = st.tabs(list(keys), **widgets.bound("tab", shown, keys.__getitem__))
    with over_time:
        _over_time(index, rows, gate)
    with two_runs:
        _two_runs(index, rows, gate)


def _over_time(index: Index, rows: pd.DataFrame, gate: Gate) -> None:
    from veribench.core.analysis.gate.history_steps import FEWEST_RUNS, series_in, steps_in

    left, right = st.columns(2)
    with left:
        rows = widgets.pick_model(rows)
    with right:
        rows = widgets.pick_machine(rows)
    passes = (rows["status"] == "PASS").groupby(rows["id"]).sum().sort_values(ascending=False, kind="stable")
    rows = rows[rows["id"] == widgets.pick("Cell", "cell", list(passes.index))]
    every_series = series_in(index.entries(rows.tail(MOST_RUNS)))  # one for each workload that the cell has had
    if not every_series and passes.any():
        st.info("This cell has no series: a FAIL, a SKIP and a side of live pairs count towards none.")
    for series in every_series:
        steps = steps_in(series, gate)
        for step in reversed(steps):
            _show_step(step, rows)
        if len(series) < FEWEST_RUNS:
            st.info(f"A step needs {FEWEST_RUNS} runs to show, and this cell has {len(series)}.")
        elif not steps:
            st.success(f"No lasting step of over {gate.threshold:g}% in {len(series):,} runs.")
        for metric in metrics_to_judge(series[-1], []):
            own = (step for step in steps if step.metric == metric)
            rules = [(s.time, f"{s.verdict}: {tables.build_of(s) or s.run_id}"[:60]) for s in own]
            show_charts([charts.over_time(series, metric, rules)])
        say(" ".join(filter(None, [tables.STATISTIC, tables.noise_warning(series)])), st.caption)
    widgets.show_unmeasured(rows)


def _show_step(step: "Step", rows: pd.DataFrame) -> None:
    change = f"{step.metric} went from {number(step.baseline)} to {number(step.candidate)} {step.unit}"
    told = f"{step.verdict.capitalize()} since run {tables.run_name(step)}: {change}"
    with st.container(border=True):
        say(f"{told} ({amount_of(step)}).", st.error if step.verdict == "slower" else st.success)
        say(f"What changed: {cause_of(step)}.")
        ids = dict(zip(rows["run_id"], rows["machine"], strict=True))
        sides = {"baseline": step.previous_run_id, "candidate": step.run_id}
        link = {"tab": "runs"} | {side: widgets.run_key(run_id, ids[run_id]) for side, run_id in sides.items()}
        key = f"step {step.run_id} {step.metric}"
        st.button("Compare it with the run before", key, on_click=widgets.go_to, args=[link])


def _two_runs(index: Index, rows: pd.DataFrame, gate: Gate) -> None:
    left, right = st.columns(2)
    with left:
        before = widgets.pick_run("Baseline", "baseline", rows, default=_position(rows, 1))
    with right:
        after = widgets.pick_run("Candidate", "candidate", rows, default=_position(rows, 0))
    (baseline, _), (candidate, _) = index.run(before), index.run(after)
    if hardware_differences(baseline.system, candidate.system):
        say(f"The gate gives no verdict, since {mismatch(baseline, candidate)}", st.warning)
        anyway = widgets.bound("anyway", "anyway" in st.query_params, lambda is_on: "yes" if is_on else "")
        if not st.checkbox("Compare them anyway", **anyway):
            return
    if baseline.paired_with or candidate.paired_with:
        st.info("A side of live pairs is judged here by its rounds. The verdict that the pairs gave is the surer one.")
    comparison = compare_runs(baseline, candidate, gate, index.entries(_neighbours(index, baseline)))
    code = comparison.exit_code(strict=False)
    document = comparison_document(comparison, False, code, readable=True, only={*before["id"], *after["id"]})
    say(document.summary, [st.success, st.error, st.warning][code])
    show_table(document.table)
    for note in document.notes:
        say(note, st.caption)


def _position(rows: pd.DataFrame, back: int) -> int:
    """Among all the runs, newest first, that of `last` or of `previous`."""
    runs = rows.drop_duplicates(["machine", "run_id"])[::-1]
    positions = [position for position, other in enumerate(runs["paired_with"]) if not other]
    return positions[back] if len(positions) > 1 else back


def _neighbours(index: Index, baseline: Run) -> pd.DataFrame:
    """All the history that the gate could use, whatever the filters, so that its verdicts are compare.py's."""
    rows = index.rows
    rows = rows[
        (rows["hardware"] == baseline.system.machine) & (rows["status"] == "PASS") & (rows["paired_with"] == "")
    ]
    rows = rows[rows["id"].isin([result.id for result in baseline.results])]
    return rows.groupby(["id", "workload", rows["time"] > (baseline.started_at or "~")]).tail(RECENT_RUNS + 2)
