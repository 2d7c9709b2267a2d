"""The dashboard's frame: its histories, its filters and its pages."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from veribench.core.common.files import user_path
from veribench.core.schema import HistoryEntry
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.fastest_page import fastest
from veribench.utils.dashboard.index import CHUNK, Index, history_paths, index_of
from veribench.utils.dashboard.machines_page import machines
from veribench.utils.dashboard.slower_page import slower
from veribench.utils.dashboard.trust_page import trust
from veribench.utils.reports.files import OF_THE_RUN, flat, rows_as_csv
from veribench.utils.reports.text import one_line

import pandas as pd
import streamlit as st

# MERGED: The four pages. Each gets the index and the rows that the filters let through.


PAGES = {
    "fastest": ("What is fastest?", fastest),
    "slower": ("Did it get slower?", slower),
    "machines": ("Which machine?", machines),
    "trust": ("Can I trust this figure?", trust),
}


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
    widgets.begin_page()
    with st.sidebar:
        st.header("Veribench")
        page = widgets.pick("Question", "page", list(PAGES), lambda name: PAGES[name][0], st.radio)
        filters = st.container()
        more = [line for line in st.query_params.get_all("more") if line.isprintable()]
        shown = widgets.bound("more", "\n".join(more), _places_in, pins=False)
        st.text_area("More histories", placeholder="A folder, history or run file on each line", **shown)
    index = index_of(paths := history_paths([*folders, *map(user_path, more)]))
    title, draw = PAGES[page]
    st.title(title)
    absent = [f"There is no {path}." for path in paths if not os.path.isfile(path) and len(paths) > 1]
    for warning in index.warnings + absent:
        widgets.say(warning, st.warning)
    if index.rows.empty:
        widgets.say(f"There are no results in {paths[0]} yet. Make some, then reload this page:", st.info)
        st.code("veribench --preset quick", "bash")
        return
    with filters:
        rows, names = _filtered(index.rows), widgets.machine_names(index.rows)
        label = f"Download {len(rows):,} results as CSV"
        st.download_button(label, lambda: as_csv(index, rows, names), "veribench.csv", "text/csv")
    for column, name in FILTERS.items():
        for value in filter(None, st.query_params.get_all(column)):
            if not (index.rows[column] == value).any():
                widgets.say(f"No result has the {name.lower()} {value}.", st.warning)
    if rows.empty:
        st.info("No result matches the filters.")
    else:
        draw(index, rows)


def _places_in(text: str) -> list[str]:
    """A path that was copied may come in quotes."""
    return [place for line in text.splitlines() if (place := line.strip().strip("\"'"))]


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


def as_csv(index: Index, rows: pd.DataFrame, names: Mapping[str, str] | None = None) -> str:
    """`names` has what each machine is called."""
    ids = dict(zip(zip(rows["hardware"], rows["given_name"], strict=True), rows["machine"], strict=True))

    def row_of(entry: HistoryEntry) -> dict[str, object]:
        name = (names or {}).get(ids[entry.machine or "", entry.given_name or ""])
        of_the_run = [entry.time, entry.run_id, entry.tag, entry.commit]
        machine = [name or entry.given_name or entry.machine_name, entry.machine, entry.machine_name]
        return dict(zip(OF_THE_RUN, [*of_the_run, *machine], strict=True)) | flat(entry)

    parts = (index.entries(rows[start : start + CHUNK]) for start in range(0, len(rows), CHUNK))
    return rows_as_csv([row_of(entry) for part in parts for entry in part])
