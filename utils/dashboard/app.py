"""Draw the dashboard's frame: load the histories, apply the sidebar's filters, and show the chosen page."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from veribench.core.common.files import user_path
from veribench.core.schema import HistoryEntry
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.drawing import show_blocks, show_text
from veribench.utils.dashboard.fastest_page import show_fastest_page
from veribench.utils.dashboard.index import (
    CHUNK_ROWS,
    HistoryIndex,
    Selection,
    current_index,
    history_paths,
    rows_where,
)
from veribench.utils.dashboard.machines_page import show_machines_page
from veribench.utils.dashboard.slower_page import show_slower_page
from veribench.utils.dashboard.trust_page import show_trust_page
from veribench.utils.options.script_args import join_words
from veribench.utils.reports.document import Commands
from veribench.utils.reports.files import RUN_COLUMNS, flatten_result, rows_as_csv
from veribench.utils.reports.html_page import dashboard_style
from veribench.utils.reports.reproduce import output_dir_flags, program_command
from veribench.utils.reports.text import one_line

import pandas as pd
import streamlit as st

# Each page has a title, and a function that gets the index and what the filters select.
PAGES = {
    "fastest": ("What is fastest?", show_fastest_page),
    "slower": ("Did it get slower?", show_slower_page),
    "machines": ("Which machine?", show_machines_page),
    "trust": ("Can I trust this figure?", show_trust_page),
}
# The label of the sidebar's filter for each column of the index.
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
    """Draw the dashboard for the histories in `folders` and those that the URL adds."""
    st.set_page_config("Veribench", layout="wide")
    st.html(dashboard_style())
    widgets.begin_page()
    with st.sidebar:
        st.header("Veribench")
        page = widgets.pick("Question", "page", list(PAGES), lambda name: PAGES[name][0], st.radio)
        filters = st.container()
        extra_paths = [line for line in st.query_params.get_all("more") if line.isprintable()]
        control = widgets.bind_to_url("more", "\n".join(extra_paths), _paths_in)
        st.text_area("More histories", placeholder="A folder, history or run file on each line", **control)
    paths = history_paths([*folders, *map(user_path, extra_paths)])
    index = current_index(paths)
    title, draw_page = PAGES[page]
    st.title(title, anchor=False)
    missing = [f"There is no {path}." for path in paths if not os.path.isfile(path) and len(paths) > 1]
    for warning in index.warnings + missing:
        show_text(warning, st.warning)
    if index.rows.empty:
        _show_how_to_begin(paths[0])
        return
    with filters:
        selection = _apply_filters(index.rows)
        rows, names = selection.rows, widgets.machine_names(index.rows)
        label = f"Download {len(rows):,} results as CSV"
        st.download_button(
            label, lambda: as_csv(current_index(paths), rows, names), "veribench.csv", "text/csv", on_click="ignore"
        )
    for column, name in FILTERS.items():
        for value in filter(None, st.query_params.get_all(column)):
            if not (index.rows[column] == value).any():
                show_text(f"No result has the {name.lower()} {value}.", st.warning)
    if rows.empty:
        st.info("No result matches the filters.")
    else:
        draw_page(index, selection)
        widgets.pin_choices()


def _show_how_to_begin(path: Path) -> None:
    """Show the command that puts a first run where the dashboard looks. `path` is a history, or a missing folder."""
    folder = path.parent if path.suffix.lower() in (".jsonl", ".json") else path
    show_text(f"There are no results in {path} yet.", st.info)
    command = f"{program_command('benchmark')} {join_words(['--preset', 'quick', *output_dir_flags(folder)])}"
    show_blocks([Commands("Make some, and then reload this page", [command])])


def _paths_in(text: str) -> list[str]:
    """Return the path on each line, without the quotation marks that a copied path may have."""
    paths = (line.strip().strip("\"'") for line in text.splitlines())
    return [path for path in paths if path]


def _apply_filters(rows: pd.DataFrame) -> Selection:
    """Draw the filters, and return the rows that pass them."""
    runs, cells, machines = pd.Series(True, rows.index), pd.Series(True, rows.index), widgets.machine_names(rows)
    for column, label in FILTERS.items():
        options = sorted(filter(None, rows[column].unique()))
        chosen = widgets.pick_many(label, column, options, machines.__getitem__ if column == "machine" else one_line)
        if chosen and column in ("machine", "tag"):
            runs &= rows[column].isin(chosen)
        elif chosen:
            cells &= rows[column].isin(chosen)
    if since := widgets.pick_date("From (UTC)", "from"):
        runs &= rows["time"] >= since
    if until := widgets.pick_date("To (UTC)", "to"):
        runs &= rows["time"] < f"{until}U"  # U sorts after the T in any ISO time on that day
    return Selection(rows_where(rows, runs & cells), rows_where(rows, runs))


def as_csv(index: HistoryIndex, rows: pd.DataFrame, names: Mapping[str, str] | None = None) -> str:
    """Return the results behind `rows` as CSV. `names` maps machine ids to the names that are shown.

    The rows may be those of an earlier index, since a page can stay open while runs are added or deleted.
    """
    machine_ids = dict(zip(zip(rows["hardware"], rows["given_name"], strict=True), rows["machine"], strict=True))

    def row_of(entry: HistoryEntry) -> dict[str, object]:
        name = (names or {}).get(machine_ids[entry.machine or "", entry.given_name or ""])
        run_values = [entry.time, entry.run_id, entry.tag, entry.commit]
        machine_values = [name or entry.given_name or entry.machine_name, entry.machine, entry.machine_name]
        return dict(zip(RUN_COLUMNS, [*run_values, *machine_values], strict=True)) | flatten_result(entry)

    rows = index.same_results(rows)
    chunks = (index.entries(rows[start : start + CHUNK_ROWS]) for start in range(0, len(rows), CHUNK_ROWS))
    return rows_as_csv([row_of(entry) for chunk in chunks for entry in chunk])
