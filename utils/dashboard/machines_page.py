"""Which machine? The same cells on each, and how the machines differ."""

from functools import partial

from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import Index
from veribench.utils.dashboard.widgets import say, show_charts, show_table
from veribench.utils.reports import charts
from veribench.utils.reports.machines import differences_table, ratios_table

import pandas as pd
import streamlit as st


def machines(index: Index, rows: pd.DataFrame) -> None:
    left, right = st.columns(2)
    with left:
        rows = widgets.pick_model(rows)
    latest, names = widgets.newest(rows), widgets.machine_names(rows)
    entries = {names[machine]: index.entries(part) for machine, part in latest.groupby("machine", sort=False)}
    passed = {name: kept for name, found in entries.items() if (kept := [e for e in found if e.status == "PASS"])}
    if len(names) < 2:
        st.info("This model has run on one machine only. Add another's history under More histories.")
    if passed:
        with right:
            ids = [machine for machine, name in names.items() if name in passed][::-1]
            against = names[widgets.pick("Ratios against", "against", ids, names.__getitem__)]
        drawn = [entry.model_copy(update={"machine": name}) for name, found in passed.items() for entry in found]
        show_charts([charts.across_machines(drawn, {name: name for name in passed})])
        show_table(ratios_table(passed, against))
    show_table(differences_table({name: found[-1].system for name, found in entries.items() if found}))
    _name_them(names)
    widgets.show_unmeasured(latest)


def _name_them(names: dict[str, str]) -> None:
    with st.expander("Name these machines"):
        for machine in names:
            key = widgets.name_key(machine)
            say(names[machine], partial(st.text_input, **widgets.bound(key, st.query_params.get(key, ""), str.strip)))
        st.caption("These names are kept in the page's address. To store one with each run, give --machine-name.")
