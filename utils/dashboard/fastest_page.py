"""What is fastest? One model's newest cells on one machine."""

from collections import defaultdict

from veribench.core.analysis.ranking.rankings import is_a_load, rankings
from veribench.core.schema import HistoryEntry, Result
from veribench.core.schema.run import Duel
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import Index
from veribench.utils.dashboard.widgets import say, show_charts, show_table
from veribench.utils.reports import charts, quality, serving, tables
from veribench.utils.reports import ranking_tables as answer
from veribench.utils.reports.conclusion import answers

import pandas as pd
import streamlit as st


def fastest(index: Index, rows: pd.DataFrame) -> None:
    left, right = st.columns(2)
    with left:
        of_the_model = widgets.pick_model(rows)
    with right:
        latest = widgets.newest(widgets.pick_machine(of_the_model))
    entries = _with_their_rivals(index, rows, latest)
    timed: list[Result] = list(filter(charts.is_drawn, entries))
    duels = _duels(index, rows[rows["machine"] == latest["machine"].iloc[0]], entries)
    ranked = rankings(timed, duels=duels)
    for sentence in answers(timed, ranked):
        say(sentence)
    if timed and is_a_load(timed[0]):
        _under_load(timed)
    elif timed:
        ranking_tables = [table for each in ranked if (table := answer.ranking_table(each, duels))]
        if not ranking_tables and (noisy := tables.noise_warning(timed)):
            say(noisy, st.caption)
        drawn = charts.model_charts(timed)
        show_charts(drawn[:1])
        say(f"Each cell's newest result; lines are 95% intervals. {tables.STATISTIC}", st.caption)
        for table in ranking_tables:
            show_table(table)
        show_charts([chart for chart in drawn[1:] if chart.limit is not None])
        show_quality(timed)
        show_charts(charts.trade_off_charts(timed))
        show_charts([chart for chart in drawn[1:] if chart.limit is None])
        for table in tables.result_tables(timed):
            show_table(table)
        for note in tables.evidence_notes(timed):
            say(note, st.caption)
    widgets.show_unmeasured(latest)


def _under_load(results: list[Result]) -> None:
    show_charts(charts.model_charts(results))
    for curve in serving.curves(results):
        show_table(serving.table(curve))
    say(tables.STATISTIC, st.caption)


def _with_their_rivals(index: Index, rows: pd.DataFrame, latest: pd.DataFrame) -> list[HistoryEntry]:
    """With the other models that a run ranked against the same reference."""
    entries = index.entries(latest)
    runs = {entry.run_id for entry in entries if entry.spec.reference}
    others = rows[rows["run_id"].isin(runs) & rows["machine"].isin(latest["machine"]) & ~rows["id"].isin(latest["id"])]
    return entries + index.entries(widgets.newest(others))


def show_quality(results: list[Result]) -> None:
    for table in quality.quality_tables(results):
        show_table(table)
    for line in [*quality.recipe_lines(results), *quality.undecided_lines(results)]:
        say(line, st.caption)


def _duels(index: Index, rows: pd.DataFrame, entries: list[HistoryEntry]) -> list[Duel]:
    """Live pairs count while both of their cells are shown from the run that took them."""
    shown: defaultdict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if not is_a_load(entry):  # which is never ranked, and whose run file is large
            shown[entry.run_id].add(entry.id)
    duels = []
    for run_id, ids in shown.items():
        if len(ids) > 1:
            run, _ = index.run(rows[rows["run_id"] == run_id])
            duels += [duel for duel in run.duels if {duel.first, duel.second} <= ids]
    return duels
