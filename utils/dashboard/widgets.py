"""Controls whose state lives in the address, and ways of showing that keep names as text."""

import argparse
import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from veribench.core.common.arguments import percentage
from veribench.core.schema.axes import MODEL_KEY
from veribench.utils.reports.charts import Chart, model_title
from veribench.utils.reports.tables import Table, run_name
from veribench.utils.reports.text import markdown, one_line
from veribench.utils.reports.vega import vega_lite

import pandas as pd
import streamlit as st

# MERGED: A table whose figures read as in every other report, and sort as numbers.


FIRST_NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")


def sortable(table: Table) -> Any:
    columns: dict[str, list[Any]] = {
        name: [one_line(row[i]) for row in table.rows] for i, name in enumerate(table.header)
    }
    formats = {}
    for name in table.numeric & columns.keys():
        numbers = _numbers(columns[name])
        columns[name] = [numbers.get(text, math.nan) for text in columns[name]]
        formats[name] = {value: text for text, value in numbers.items()}.__getitem__
    frame = pd.DataFrame(columns)
    return frame.style.format(formats, na_rep="") if formats else frame  # type: ignore[arg-type]


def _numbers(texts: list[str]) -> dict[str, float]:
    """Another for each text, even for 226 and 226*, since the number must lead back to it. Words sort last."""
    found: dict[float, str] = {}
    for text in sorted(set(texts) - {""}):
        value = float(match[0].replace(",", "")) if (match := FIRST_NUMBER.search(text)) else 1e300
        while value in found:
            value = math.nextafter(value, math.inf)
        found[value] = text
    return {text: value for value, text in found.items()}


# MERGED: The address holds every choice, so that a reload, Back and a link all give the same page.
# MERGED: Each control takes its value from the address. Only a user's change writes to it, and once, which Back undoes.


# These default to the newest result, so they are written down beside any other choice on their page.
PINNED = ("of", "run", "baseline", "candidate")
FORGOTTEN_WITH = {"of": ("cell", "run", "result"), "on": ("cell",), "run": ("result",)}


def begin_page() -> None:
    st.session_state["pinned"] = {}


def go_to(changes: Mapping[str, str | Sequence[str]], pinned: Mapping[str, str] | None = None) -> None:
    """An empty value takes its key out of the address."""
    now = {key: st.query_params.get_all(key) for key in st.query_params}
    stale = {dependent: "" for key in changes for dependent in FORGOTTEN_WITH.get(key, ())}
    st.query_params.from_dict(
        {key: value for key, value in {**now, **(pinned or {}), **stale, **changes}.items() if value}
    )


def bound(
    key: str, value: Any, as_text: Callable[[Any], str | Sequence[str]] = str, pins: bool = True
) -> dict[str, Any]:
    """The arguments for a control that shows `value`, and writes what the user makes of it to the address."""

    def changed() -> None:
        go_to({key: as_text(st.session_state[key])}, st.session_state.get("pinned") if pins else None)

    st.session_state[key] = value
    if key in PINNED:
        st.session_state.setdefault("pinned", {})[key] = value
    return {"key": key, "on_change": changed}


ROW_PX = 35
MOST_CELLS = 300
MOST_UNMEASURED = 200
DEFAULT_THRESHOLD = 5.0


def pick(
    label: str,
    key: str,
    options: Sequence[str],
    show: Callable[[str], str] = one_line,
    widget: Any = None,
    default: int = 0,
) -> str:
    """One of `options`: the address's, or else that at `default`."""
    wanted = st.query_params.get(key)
    value = wanted if wanted in options else options[min(default, len(options) - 1)]
    chosen = str((widget or st.selectbox)(label, options, format_func=show, **bound(key, value, pins=not widget)))
    if wanted and wanted not in options:
        say(f"{wanted} is not among these, so another is shown.", st.warning)
    return chosen


def pick_many(label: str, key: str, options: Sequence[str], show: Callable[[str], str] = one_line) -> list[str]:
    """A value that no result has stays chosen, so that a wrong link shows nothing, and not everything."""
    wanted = list(dict.fromkeys(filter(None, st.query_params.get_all(key))))
    names = {value: one_line(value) for value in wanted} | {value: show(value) for value in options}
    known = [*options, *(value for value in wanted if value not in options)]
    st.multiselect(label, known, format_func=names.get, placeholder="All", **bound(key, wanted, list, pins=False))
    return wanted


def pick_date(label: str, key: str) -> str | None:
    given = pd.to_datetime(text := st.query_params.get(key, ""), format="%Y-%m-%d", errors="coerce")
    date = None if pd.isna(given) else given.date()
    st.date_input(label, format="YYYY-MM-DD", **bound(key, date, lambda each: str(each or ""), pins=False))
    if text and not date:
        say(f"{text} is no date, so it is not applied.", st.warning)
    return str(date) if date else None


def pick_threshold() -> float:
    threshold = DEFAULT_THRESHOLD
    with contextlib.suppress(argparse.ArgumentTypeError):
        threshold = percentage(st.query_params.get("threshold", ""))
    st.number_input("Threshold %", 0.0, step=1.0, **bound("threshold", threshold, "{:g}".format))
    return threshold


def name_key(machine: str) -> str:
    return f"name.{machine}"


def machine_names(rows: pd.DataFrame) -> dict[Any, str]:
    """Newest first. Two with one name are told apart by their ids."""
    latest = rows.drop_duplicates("machine", keep="last")[::-1]
    given = dict(rows.loc[rows["given_name"] != "", ["machine", "given_name"]].drop_duplicates().to_numpy())
    names = {
        key: st.query_params.get(name_key(key)) or given.get(key) or hardware
        for key, hardware in zip(latest["machine"], latest["machine_name"], strict=True)
    }
    twins = Counter(names.values())
    return {key: one_line(f"{name} ({key})" if twins[name] > 1 or not name else name) for key, name in names.items()}


def newest(rows: pd.DataFrame) -> pd.DataFrame:
    """Each cell's newest result on each machine. A live pair's side only where there is nothing else."""
    ordered = rows.sort_values("paired_with", key=lambda each: each == "", kind="stable")
    latest = ordered.drop_duplicates(["machine", "id"], keep="last").sort_index()
    if len(latest) > MOST_CELLS:
        st.caption(f"Showing the newest {MOST_CELLS} of {len(latest):,} cells. Narrow the filters to see others.")
    return latest.tail(MOST_CELLS)


def pick_machine(rows: pd.DataFrame) -> pd.DataFrame:
    names = machine_names(rows)
    return rows[rows["machine"] == pick("Machine", "on", list(names), names.__getitem__)]


def pick_model(rows: pd.DataFrame) -> pd.DataFrame:
    """Models with a passing result come first, and the newest first among them."""
    models = rows.sort_values("status", key=lambda status: status == "PASS", kind="stable")
    models = models.drop_duplicates(list(MODEL_KEY), keep="last")[::-1]
    names = {model_title(key): key for key in models[list(MODEL_KEY)].itertuples(index=False, name=None)}
    chosen = pd.Series(names[pick("Model", "of", list(names))], index=MODEL_KEY)
    return rows[rows[list(MODEL_KEY)].eq(chosen).all(axis="columns")]


def run_key(run_id: object, machine: object) -> str:
    return f"{run_id}@{machine}"


def pick_run(label: str, key: str, rows: pd.DataFrame, default: int = 0) -> pd.DataFrame:
    runs, machines = rows.drop_duplicates(["machine", "run_id"])[::-1], machine_names(rows)
    names = {run_key(r.run_id, r.machine): f"{run_name(r)} on {machines[r.machine]}" for r in runs.itertuples()}  # type: ignore[arg-type]
    run_id, _, machine = pick(label, key, list(names), lambda name: one_line(names[name]), default=default).partition(
        "@"
    )
    return rows[(rows["run_id"] == run_id) & (rows["machine"] == machine)]


def say(text: str, how: Callable[[str], object] | None = None) -> None:
    # Streamlit's Markdown also has :emoji: and :colour[...], and links bare addresses.
    (how or st.markdown)(markdown(text).replace(":", "\\:").replace("www.", "www\\."))


def show_table(table: Table | None) -> None:
    """Whole, with its title and its notes."""
    if not table or not table.rows:
        return
    if table.title:
        say(table.title, lambda text: st.markdown(f"**{text}**"))
    # By itself, a column would cut off a text that is much longer than its others.
    longest = {name: max(len(row[i]) for row in (table.header, *table.rows)) for i, name in enumerate(table.header)}
    widths = {
        name: st.column_config.Column(width=min(700, 20 + 7 * longest[name])) for name in longest.keys() - table.numeric
    }
    height = ROW_PX * (len(table.rows) + 1) + 3
    st.dataframe(sortable(table), hide_index=True, height=height, column_config=widths, placeholder="")
    for note in table.notes:
        say(note, st.caption)


def show_charts(charts: Sequence[Chart]) -> None:
    """Bars take the whole width, for their labels. The others stand two abreast."""
    for chart in charts:
        if chart.kind == "bars" or len(charts) == 1:
            st.vega_lite_chart(vega_lite(chart) | {"autosize": {"type": "fit-x"}}, width="stretch")
    curves = [chart for chart in charts if chart.kind != "bars" and len(charts) > 1]
    for start in range(0, len(curves), 2):
        for column, chart in zip(st.columns(2), curves[start : start + 2], strict=False):
            column.vega_lite_chart(vega_lite(chart) | {"autosize": {"type": "fit-x"}}, width="stretch")


def show_unmeasured(rows: pd.DataFrame) -> None:
    if len(left := rows[rows["status"] != "PASS"]):
        st.subheader("Failed and skipped")
        shown = left[["status", "reason", "id", "run_id"]][::-1].head(MOST_UNMEASURED)
        more = [f"These are the newest {MOST_UNMEASURED} of {len(left):,}."] if len(left) > MOST_UNMEASURED else []
        show_table(Table("", list(shown.columns), shown.to_numpy().tolist(), set(), more))
