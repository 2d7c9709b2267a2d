"""The dashboard's frame: its histories, its filters and its pages."""

from collections.abc import Sequence
from pathlib import Path

from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import CHUNK, Index, history_paths, index_of
from veribench.utils.dashboard.pages import PAGES
from veribench.utils.reports.files import flat, rows_as_csv
from veribench.utils.reports.text import one_line

import pandas as pd
import streamlit as st

FILTERS = {
    "use_case": "Workload",
    "model": "Model",
    "framework": "Framework",
    "device": "Device",
    "precision": "Precision",
    "machine": "Machine",
    "tag": "Tag",
}


def show(folders: Sequence[Path]) -> None:
    st.set_page_config("Veribench", layout="wide")
    with st.sidebar:
        st.header("Veribench")
        page = widgets.pick("Question", "page", list(PAGES), lambda name: PAGES[name][0], st.radio)
        filters = st.container()
        more = st.text_area("More histories", placeholder="A folder or file on each line", key="more")
    places = [*folders, *(Path(line.strip()).expanduser() for line in more.splitlines() if line.strip())]
    index = index_of(paths := history_paths(places))
    title, draw = PAGES[page]
    st.title(title)
    absent = [f"There is no {path}." for path in paths if not path.is_file() and len(paths) > 1]
    for warning in index.warnings + absent:
        widgets.say(warning, st.warning)
    if index.rows.empty:
        widgets.say(f"There are no results in {paths[0]} yet. Make some, then reload this page:", st.info)
        st.code("veribench --preset quick", "bash")
        return
    with filters:
        rows = _filtered(index.rows)
        st.download_button(
            f"Download {len(rows):,} results as CSV", lambda: as_csv(index, rows), "veribench.csv", "text/csv"
        )
    if rows.empty:
        st.info("No result matches the filters.")
    else:
        draw(index, rows)


def _filtered(rows: pd.DataFrame) -> pd.DataFrame:
    keep, machines = pd.Series(True, rows.index), widgets.machine_names(rows)
    for column, label in FILTERS.items():
        options = sorted(filter(None, rows[column].unique()))
        if chosen := widgets.pick_many(
            label, column, options, machines.__getitem__ if column == "machine" else one_line
        ):
            keep &= rows[column].isin(chosen)
    if since := widgets.pick_date("From (UTC)", "from"):
        keep &= rows["time"] >= since
    if until := widgets.pick_date("To (UTC)", "to"):
        keep &= rows["time"] < f"{until}U"  # after the T of any time on that day
    return rows[keep]


def as_csv(index: Index, rows: pd.DataFrame) -> str:
    parts = (index.entries(rows[start : start + CHUNK]) for start in range(0, len(rows), CHUNK))
    return rows_as_csv(
        [
            {"time": e.time, "run_id": e.run_id, "tag": e.tag, "machine": e.machine_name} | flat(e)
            for part in parts
            for e in part
        ]
    )
