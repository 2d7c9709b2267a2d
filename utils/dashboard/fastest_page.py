"""The page "What is fastest?", which ranks one model's newest cells on one machine."""

from collections import defaultdict

from veribench.core.analysis.ranking.rankings import Ranking, is_load_test, rankings
from veribench.core.schema import HistoryEntry, Result
from veribench.core.schema.run import Duel
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import HistoryIndex
from veribench.utils.dashboard.widgets import show_charts, show_quality, show_table, show_text
from veribench.utils.reports import charts, ranking_tables, serving, tables
from veribench.utils.reports.conclusion import summary_sentences

import pandas as pd
import streamlit as st


def show_fastest_page(index: HistoryIndex, rows: pd.DataFrame) -> None:
    """Draw the answer, the ranking, the charts and the tables for the chosen model and machine."""
    left, right = st.columns(2)
    with left:
        model_rows = widgets.pick_model(rows)
    with right:
        latest = widgets.newest_results(widgets.pick_machine(model_rows))
    entries = _entries_with_rivals(index, rows, latest)
    timed: list[Result] = list(filter(charts.is_charted, entries))
    duels = _live_pairs(index, rows[rows["machine"] == latest["machine"].iloc[0]], entries)
    ranked = rankings(timed, duels=duels)
    for sentence in summary_sentences(timed, ranked):
        show_text(sentence)
    if timed and is_load_test(timed[0]):
        _show_loads(timed)
    elif timed:
        _show_ranked_cells(timed, ranked, duels)
    widgets.show_failed_and_skipped(latest)


def _show_ranked_cells(results: list[Result], ranked: list[Ranking], duels: list[Duel]) -> None:
    rank_tables = list(filter(None, (ranking_tables.ranking_table(ranking, duels) for ranking in ranked)))
    if not rank_tables and (warning := tables.noise_warning(results)):  # a ranking's table has this warning itself
        show_text(warning, st.caption)
    model_charts = charts.model_charts(results)
    show_charts(model_charts[:1])
    show_text(f"Each cell's newest result; lines are 95% intervals. {tables.MEDIANS_NOTE}", st.caption)
    for table in rank_tables:
        show_table(table)
    show_charts([chart for chart in model_charts[1:] if chart.limit is not None])
    show_quality(results)
    show_charts(charts.trade_off_charts(results))
    show_charts([chart for chart in model_charts[1:] if chart.limit is None])
    widgets.show_limits(results, ranked)
    for table in tables.result_tables(results):
        show_table(table)
    for note in tables.evidence_notes(results):
        show_text(note, st.caption)


def _show_loads(results: list[Result]) -> None:
    show_charts(charts.model_charts(results))
    for curve in serving.load_curves(results):
        show_table(serving.load_table(curve))
    show_text(tables.MEDIANS_NOTE, st.caption)


def _entries_with_rivals(index: HistoryIndex, rows: pd.DataFrame, latest: pd.DataFrame) -> list[HistoryEntry]:
    """Return the entries behind `latest`, and those of the other models in any run that had a reference."""
    entries = index.entries(latest)
    runs = {entry.run_id for entry in entries if entry.spec.reference}
    others = rows[rows["run_id"].isin(runs) & rows["machine"].isin(latest["machine"]) & ~rows["id"].isin(latest["id"])]
    return entries + index.entries(widgets.newest_results(others))


def _live_pairs(index: HistoryIndex, rows: pd.DataFrame, entries: list[HistoryEntry]) -> list[Duel]:
    """Return the live pairs whose two cells are both shown from the run that measured them."""
    shown: defaultdict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if not is_load_test(entry):  # a load is never ranked, and its run file is large
            shown[entry.run_id].add(entry.id)
    duels = []
    for run_id, ids in shown.items():
        if len(ids) > 1:
            run, _ = index.run(rows[rows["run_id"] == run_id])
            duels += [duel for duel in run.duels if {duel.first, duel.second} <= ids]
    return duels
