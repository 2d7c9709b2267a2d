"""The page "Which machine?", which shows the same cells on each machine and how the machines differ."""

from functools import partial

from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import HistoryIndex
from veribench.utils.dashboard.widgets import show_charts, show_table, show_text
from veribench.utils.reports import charts
from veribench.utils.reports.machines import differences_table, ratios_table

import pandas as pd
import streamlit as st


def show_machines_page(index: HistoryIndex, rows: pd.DataFrame) -> None:
    """Draw the chosen model's speeds on each machine, their ratios, and the differences between the machines."""
    left, right = st.columns(2)
    with left:
        rows = widgets.pick_model(rows)
    latest, names = widgets.newest_results(rows), widgets.machine_names(rows)
    entries = {names[machine]: index.entries(part) for machine, part in latest.groupby("machine", sort=False)}
    passed = {name: [entry for entry in results if entry.status == "PASS"] for name, results in entries.items()}
    passed = {name: results for name, results in passed.items() if results}
    if len(names) < 2:
        st.info("This model has run on one machine only. Add another's history under More histories.")
    if passed:
        with right:
            ids = [machine for machine, name in names.items() if name in passed][::-1]
            against = names[widgets.pick("Ratios against", "against", ids, names.__getitem__)]
        renamed = [entry.model_copy(update={"machine": name}) for name, results in passed.items() for entry in results]
        show_charts([charts.machines_chart(renamed, {name: name for name in passed})])
        show_table(ratios_table(passed, against))
    show_table(differences_table({name: results[-1].system for name, results in entries.items() if results}))
    _show_name_fields(names)
    widgets.show_failed_and_skipped(latest)


def _show_name_fields(names: dict[str, str]) -> None:
    with st.expander("Name these machines"):
        for machine in names:
            key = widgets.name_key(machine)
            show_text(
                names[machine],
                partial(st.text_input, **widgets.bind_to_url(key, st.query_params.get(key, ""), str.strip)),
            )
        st.caption("These names are kept in the page's address. To store one with each run, give --machine-name.")
