"""The page "Which machine?", which compares the cells that several machines ran, and says how the machines differ."""

from functools import partial

from veribench.core.common.formatting import pluralize
from veribench.core.schema.axes import MODEL_KEY
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.drawing import show_sections, show_text
from veribench.utils.dashboard.index import HistoryIndex, Selection
from veribench.utils.reports.charts import model_title
from veribench.utils.reports.document import ANSWER, Block, Decision, Section, Sentences, Table
from veribench.utils.reports.machines import differences_table, is_measured, machine_sections
from veribench.utils.reports.notes import problems_decision
from veribench.utils.reports.tables import make_table

import pandas as pd
import streamlit as st


def show_machines_page(index: HistoryIndex, selection: Selection) -> None:
    """Draw the chosen model's speeds on each machine, their ratios, and the differences between the machines."""
    left, right = st.columns(2)
    names = widgets.machine_names(index.rows)
    in_common = _models_in_common(selection.rows, names)
    with left:
        rows = widgets.pick_model(index, selection.rows, in_common.rows[0][0] if in_common.rows else None)
    entries = {key: index.entries(part) for key, part in widgets.newest_results(rows).groupby("machine", sort=False)}
    measured = {key: cells for key, results in entries.items() if (cells := list(filter(is_measured, results)))}
    answer, sections = Section(ANSWER), list[Section]()
    if measured:
        with right:
            options, default = list(map(str, measured)), st.query_params.get("on")
            against = widgets.pick("Ratios against", "against", options, names.__getitem__, default=default)
        answer, *sections = machine_sections({names[key]: cells for key, cells in measured.items()}, names[against])
    if len(entries) < 2:
        answer.blocks.append(_why_one_machine(index, rows, names, has_other_models=bool(in_common.rows)))
    for key, results in entries.items():
        if problems := problems_decision(results):
            headlines = [f"On {names[key]}: {line}" for line in problems.headlines]
            answer.blocks.append(Decision(problems.tone, headlines, problems.details))
    systems = {names[key]: results[-1].system for key, results in entries.items() if results}
    table, alike = differences_table(systems), Sentences(["Nothing that is recorded about them differs."])
    differences: list[Block] = [table if table.rows else alike] if len(systems) > 1 else []
    common = Section("Models that ran on several machines", [in_common] if in_common.rows else [])
    show_sections([answer, *sections, common, Section("How the machines differ", differences)])
    _show_name_fields({str(key): names[key] for key in entries})


def _models_in_common(rows: pd.DataFrame, names: dict[str, str]) -> Table:
    """Return a table of the models that passed on several machines, with those that share most cells first."""
    cells = rows[rows["status"] == "PASS"].drop_duplicates(["machine", "id"])
    cells = cells[cells.groupby(list(MODEL_KEY))["machine"].transform("nunique") > 1]
    models = [
        (model_title(list(map(str, key))), part["machine"].unique(), (part["id"].value_counts() > 1).sum())
        for key, part in cells.groupby(list(MODEL_KEY))
    ]
    listed = [
        {"Model": title, "Machines": ", ".join(names[key] for key in machines), "Cells in common": str(shared)}
        for title, machines, shared in sorted(models, key=lambda model: -model[2])
    ]
    return make_table("", listed, {"Cells in common"})


def _why_one_machine(
    index: HistoryIndex, rows: pd.DataFrame, names: dict[str, str], has_other_models: bool
) -> Decision:
    """Return why the page has no second machine: the filters hide it, or the model ran on no other."""
    machine = rows["machine"].iloc[0]
    hidden = [
        names[key] for key in widgets.rows_of_model(index.rows, rows.iloc[0])["machine"].unique() if key != machine
    ]
    if hidden:
        headline = (
            f"The filters hide {pluralize(len(hidden), 'other machine')} that ran this model: {', '.join(hidden)}."
        )
        return Decision("warning", [headline])
    advice = "Run it on another, and add that machine's history under More histories."
    if has_other_models:
        advice = "The models that ran on several are listed below."
    return Decision("neutral", [f"This model has run only on {names[machine]}."], [advice])


def _show_name_fields(names: dict[str, str]) -> None:
    with st.expander("Name these machines"):
        for machine in names:
            key = widgets.name_key(machine)
            show_text(
                names[machine],
                partial(st.text_input, **widgets.bind_to_url(key, st.query_params.get(key, ""), str.strip)),
            )
        st.caption("These names are kept in the page's address. To store one with each run, give --machine-name.")
