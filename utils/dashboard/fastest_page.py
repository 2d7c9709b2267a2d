"""The page "What is fastest?", which ranks one model's newest cells on one machine."""

from collections import defaultdict

from veribench.core.analysis.ranking.findings import findings
from veribench.core.analysis.ranking.gaps import SpeedComparer
from veribench.core.analysis.ranking.rankings import Ranking, is_load_test, rankings
from veribench.core.schema import HistoryEntry, Result, Run
from veribench.core.schema.run import Duel
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.drawing import show_sections
from veribench.utils.dashboard.index import HistoryIndex, Selection, rows_where
from veribench.utils.reports.charts import chart_group
from veribench.utils.reports.document import Decision, Footnote
from veribench.utils.reports.labels import describe_speed, short_name
from veribench.utils.reports.run_report import run_sections
from veribench.utils.reports.text import first_few

import pandas as pd


def show_fastest_page(index: HistoryIndex, selection: Selection) -> None:
    """Draw the report of the chosen model's newest cells on the chosen machine, as if they were one run."""
    model_rows = widgets.pick_model_and_machine(index, selection.rows)
    machine = model_rows["machine"].iloc[0]
    every_cell = rows_where(selection.every_cell, selection.every_cell["machine"] == machine)
    entries = _with_rivals(index, every_cell, widgets.rows_of_model(every_cell, model_rows.iloc[0]))
    chosen = set(selection.rows.loc[selection.rows["machine"] == machine, "id"].unique())
    # A speed-up must not depend on the filters, so the baselines are those of all the cells.
    unfiltered = [
        ranking
        for ranking in rankings(entries)
        if any(place.result.id in chosen for place in (*ranking.places, *ranking.rejected))
    ]
    hidden_baselines = {each.id: each for ranking in unfiltered for each in ranking.baselines if each.id not in chosen}
    shown = [entry for entry in entries if entry.id in chosen or entry.id in hidden_baselines]
    results, duels = list[Result](shown), _live_pairs(index, every_cell, shown)
    ranked = rankings(results, duels=duels, cannot_lead=hidden_baselines)
    run = Run(run_id="", results=results, duels=duels, findings=findings(results))
    answer, *sections = run_sections(run, ranked, with_charts=True)
    if hidden := _fastest_that_are_hidden(unfiltered, chosen):
        answer.blocks.insert(
            0, Decision("warning", hidden, ["What follows is the best among the cells that they leave."])
        )
    runs = first_few(list(dict.fromkeys(entry.run_id for entry in reversed(shown))), 3)
    source = f"This is each cell's newest result, from {runs}."
    if hidden_baselines:
        source += (
            f" The baseline stays for comparison: {first_few(list(map(short_name, hidden_baselines.values())), 3)}."
        )
    answer.blocks.append(Footnote(source))
    show_sections([answer, *sections])


def _fastest_that_are_hidden(unfiltered: list[Ranking], chosen: set[str]) -> list[str]:
    """Return a sentence for each ranking whose fastest passing cell is not among the `chosen` ids."""
    comparer = SpeedComparer()
    fastest = (
        max((place.result for place in ranking.places), key=lambda each: comparer.level(each, each.headline.name))
        for ranking in unfiltered
        if ranking.places
    )
    return [
        f"The filters hide the fastest cell: {short_name(each)}, {describe_speed(each)}."
        for each in fastest
        if each.id not in chosen
    ]


def _with_rivals(index: HistoryIndex, rows: pd.DataFrame, model_rows: pd.DataFrame) -> list[HistoryEntry]:
    """Return the model's newest entries, and those of the other models that their runs set beside it."""
    entries = index.entries(widgets.newest_results(model_rows))
    groups = {(entry.run_id, chart_group(entry)) for entry in entries if chart_group(entry) != entry.model_key}
    others = rows[rows["run_id"].isin({run_id for run_id, _ in groups}) & ~rows["id"].isin(model_rows["id"].unique())]
    rivals = [
        entry for entry in index.entries(widgets.newest_results(others)) if (entry.run_id, chart_group(entry)) in groups
    ]
    return entries + rivals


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
