"""The controls, tables and charts that the dashboard's pages share.

The URL holds every choice, so that a reload, the Back button and a link all give the same page. Each control takes its
value from the URL. Only a user's change writes to the URL, and in one step, so that Back undoes it.
"""

import argparse
import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from veribench.core.analysis.ranking.rankings import Ranking
from veribench.core.common.arguments import percentage
from veribench.core.schema import Result
from veribench.core.schema.axes import MODEL_KEY
from veribench.utils.reports import limits
from veribench.utils.reports.charts import Chart, model_title
from veribench.utils.reports.quality import quality_tables, recipe_lines, undecided_lines
from veribench.utils.reports.tables import Table, run_name
from veribench.utils.reports.text import escape_markdown, one_line
from veribench.utils.reports.vega import vega_lite

import pandas as pd
import streamlit as st

# These keys default to the newest result, which changes. So any other choice on their page writes them to the URL too.
PINNED_KEYS = ("of", "run", "baseline", "candidate")
# Changing one of these keys removes the keys that depend on it. "of" is the model, and "on" is the machine.
DEPENDENT_KEYS = {"of": ("cell", "run", "result"), "on": ("cell",), "run": ("result",)}
FIRST_NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")
ROW_PX = 35
MAX_CELLS = 300
MAX_UNMEASURED = 200
DEFAULT_THRESHOLD = 5.0


def begin_page() -> None:
    """Forget the values that the previous page pinned. Call this before drawing any control."""
    st.session_state["pinned"] = {}


def update_url(changes: Mapping[str, str | Sequence[str]], pinned: Mapping[str, str] | None = None) -> None:
    """Write `changes` and the `pinned` values to the URL. An empty value removes its key."""
    current = {key: st.query_params.get_all(key) for key in st.query_params}
    stale = {dependent: "" for key in changes for dependent in DEPENDENT_KEYS.get(key, ())}
    st.query_params.from_dict(
        {key: value for key, value in {**current, **(pinned or {}), **stale, **changes}.items() if value}
    )


def bind_to_url(
    key: str, value: Any, as_text: Callable[[Any], str | Sequence[str]] = str, pins: bool = True
) -> dict[str, Any]:
    """Return the Streamlit arguments for a control that shows `value` and writes the user's change to the URL.

    `as_text` turns the control's value into the URL's. With `pins`, a change also writes the page's pinned keys.
    """

    def on_change() -> None:
        update_url({key: as_text(st.session_state[key])}, st.session_state.get("pinned") if pins else None)

    st.session_state[key] = value
    if key in PINNED_KEYS:
        st.session_state.setdefault("pinned", {})[key] = value
    return {"key": key, "on_change": on_change}


def pick(
    label: str,
    key: str,
    options: Sequence[str],
    label_of: Callable[[str], str] = one_line,
    widget: Any = None,
    default: int = 0,
) -> str:
    """Draw a select box, or else `widget`, and return the chosen option.

    It shows the URL's value for `key` if that is among `options`, and otherwise the option at index `default`.
    """
    requested = st.query_params.get(key)
    value = requested if requested in options else options[min(default, len(options) - 1)]
    chosen = str(
        (widget or st.selectbox)(label, options, format_func=label_of, **bind_to_url(key, value, pins=not widget))
    )
    if requested and requested not in options:
        show_text(f"{requested} is not among these, so another is shown.", st.warning)
    return chosen


def pick_many(label: str, key: str, options: Sequence[str], label_of: Callable[[str], str] = one_line) -> list[str]:
    """Draw a multi-select, and return the values that the URL holds for `key`.

    A value that no result has stays chosen, so that a wrong link shows nothing instead of everything.
    """
    requested = list(dict.fromkeys(filter(None, st.query_params.get_all(key))))
    names = {value: one_line(value) for value in requested} | {value: label_of(value) for value in options}
    choices = [*options, *(value for value in requested if value not in options)]
    st.multiselect(
        label, choices, format_func=names.get, placeholder="All", **bind_to_url(key, requested, list, pins=False)
    )
    return requested


def pick_date(label: str, key: str) -> str | None:
    """Draw a date field, and return the URL's date for `key` as YYYY-MM-DD, or None if it has no valid one."""
    text = st.query_params.get(key, "")
    parsed = pd.to_datetime(text, format="%Y-%m-%d", errors="coerce")
    date = None if pd.isna(parsed) else parsed.date()
    st.date_input(label, format="YYYY-MM-DD", **bind_to_url(key, date, lambda chosen: str(chosen or ""), pins=False))
    if text and not date:
        show_text(f"{text} is not a date, so this filter is ignored.", st.warning)
    return str(date) if date else None


def pick_threshold() -> float:
    """Draw the field for the gate's threshold, and return it in percent."""
    threshold = DEFAULT_THRESHOLD
    with contextlib.suppress(argparse.ArgumentTypeError):
        threshold = percentage(st.query_params.get("threshold", ""))
    st.number_input("Threshold %", 0.0, step=1.0, **bind_to_url("threshold", threshold, "{:g}".format))
    return threshold


def name_key(machine: str) -> str:
    """Return the URL key that holds the name which the user typed for a machine."""
    return f"name.{machine}"


def machine_names(rows: pd.DataFrame) -> dict[Any, str]:
    """Return the name to show for each machine id, newest first. Machines with one name also show their ids."""
    latest = rows.drop_duplicates("machine", keep="last")[::-1]
    given = dict(rows.loc[rows["given_name"] != "", ["machine", "given_name"]].drop_duplicates().to_numpy())
    names = {
        key: st.query_params.get(name_key(key)) or given.get(key) or hardware
        for key, hardware in zip(latest["machine"], latest["machine_name"], strict=True)
    }
    counts = Counter(names.values())
    return {key: one_line(f"{name} ({key})" if counts[name] > 1 or not name else name) for key, name in names.items()}


def newest_results(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's newest row on each machine. A row from live pairs is used only if there is no other."""
    ordered = rows.sort_values("paired_with", key=lambda paired_with: paired_with == "", kind="stable")
    latest = ordered.drop_duplicates(["machine", "id"], keep="last").sort_index()
    if len(latest) > MAX_CELLS:
        st.caption(f"Showing the newest {MAX_CELLS} of {len(latest):,} cells. Narrow the filters to see others.")
    return latest.tail(MAX_CELLS)


def pick_machine(rows: pd.DataFrame) -> pd.DataFrame:
    """Draw the choice of a machine, and return that machine's rows."""
    names = machine_names(rows)
    return rows[rows["machine"] == pick("Machine", "on", list(names), names.__getitem__)]


def pick_model(rows: pd.DataFrame) -> pd.DataFrame:
    """Draw the choice of a model, and return its rows. Models that passed are listed first, newest first."""
    models = rows.sort_values("status", key=lambda status: status == "PASS", kind="stable")
    models = models.drop_duplicates(list(MODEL_KEY), keep="last")[::-1]
    names = {model_title(key): key for key in models[list(MODEL_KEY)].itertuples(index=False, name=None)}
    chosen = pd.Series(names[pick("Model", "of", list(names))], index=MODEL_KEY)
    return rows[rows[list(MODEL_KEY)].eq(chosen).all(axis="columns")]


def run_key(run_id: object, machine: object) -> str:
    """Return the value that identifies a run in the URL."""
    return f"{run_id}@{machine}"


def pick_run(label: str, key: str, rows: pd.DataFrame, default: int = 0) -> pd.DataFrame:
    """Draw the choice of a run, newest first, and return that run's rows."""
    runs, machines = rows.drop_duplicates(["machine", "run_id"])[::-1], machine_names(rows)
    names = {run_key(r.run_id, r.machine): f"{run_name(r)} on {machines[r.machine]}" for r in runs.itertuples()}  # type: ignore[arg-type]
    chosen = pick(label, key, list(names), lambda name: one_line(names[name]), default=default)
    run_id, _, machine = chosen.partition("@")
    return rows[(rows["run_id"] == run_id) & (rows["machine"] == machine)]


def show_text(text: str, element: Callable[[str], object] | None = None) -> None:
    """Show the text literally, as a paragraph or through another Streamlit `element` such as st.warning."""
    # Streamlit's Markdown also has :emoji: and :colour[...], and links bare addresses.
    (element or st.markdown)(escape_markdown(text).replace(":", "\\:").replace("www.", "www\\."))


def show_table(table: Table | None) -> None:
    """Show a table with its title and notes, tall enough for every row. An empty table shows nothing."""
    if not table or not table.rows:
        return
    if table.title:
        show_text(table.title, lambda text: st.markdown(f"**{text}**"))
    # Left to Streamlit, a column would cut off a text that is much longer than its others.
    longest = {name: max(len(row[i]) for row in (table.header, *table.rows)) for i, name in enumerate(table.header)}
    widths = {
        name: st.column_config.Column(width=min(700, 20 + 7 * longest[name])) for name in longest.keys() - table.numeric
    }
    height = ROW_PX * (len(table.rows) + 1) + 3
    st.dataframe(sortable_frame(table), hide_index=True, height=height, column_config=widths, placeholder="")
    for note in table.notes:
        show_text(note, st.caption)


def sortable_frame(table: Table) -> Any:
    """Return the table as a data frame whose figures read as in every other report, but sort as numbers."""
    columns: dict[str, list[Any]] = {
        name: [one_line(row[i]) for row in table.rows] for i, name in enumerate(table.header)
    }
    formats = {}
    for name in table.numeric & columns.keys():
        numbers = _sort_keys(columns[name])
        columns[name] = [numbers.get(text, math.nan) for text in columns[name]]
        formats[name] = {value: text for text, value in numbers.items()}.__getitem__
    frame = pd.DataFrame(columns)
    return frame.style.format(formats, na_rep="") if formats else frame  # type: ignore[arg-type]


def _sort_keys(texts: list[str]) -> dict[str, float]:
    """Return a distinct number to sort each text by. Texts without a number sort last.

    Even "226" and "226*" get different numbers, since the text is looked up from the number.
    """
    texts_by_value: dict[float, str] = {}
    for text in sorted(set(texts) - {""}):
        match = FIRST_NUMBER.search(text)
        value = float(match[0].replace(",", "")) if match else 1e300
        while value in texts_by_value:
            value = math.nextafter(value, math.inf)
        texts_by_value[value] = text
    return {text: value for value, text in texts_by_value.items()}


def show_charts(charts: Sequence[Chart]) -> None:
    """Show the charts. Bar charts take the whole width for their labels, and the others go two to a row."""
    for chart in charts:
        if chart.panels:
            st.vega_lite_chart(vega_lite(chart), width="content")
        elif chart.kind == "bars" or len(charts) == 1:
            st.vega_lite_chart(vega_lite(chart) | {"autosize": {"type": "fit-x"}}, width="stretch")
    curves = [chart for chart in charts if chart.kind in ("lines", "points") and len(charts) > 1]
    for start in range(0, len(curves), 2):
        for column, chart in zip(st.columns(2), curves[start : start + 2], strict=False):
            column.vega_lite_chart(vega_lite(chart) | {"autosize": {"type": "fit-x"}}, width="stretch")


def show_quality(results: list[Result]) -> None:
    """Show the quality tables, with the quantization recipes and the reasons for undecided verdicts."""
    for table in quality_tables(results):
        show_table(table)
    for line in [*recipe_lines(results), *undecided_lines(results)]:
        show_text(line, st.caption)


def show_limits(results: list[Result], ranked: Sequence[Ranking] = ()) -> None:
    """Show how close the cells come to the hardware's ceilings, with their roofline."""
    if table := limits.limits_table(results):
        show_table(table)
    for sentence in limits.limit_sentences(results, ranked):
        show_text(sentence)
    show_charts(limits.roofline_charts(results))


def show_failed_and_skipped(rows: pd.DataFrame) -> None:
    """Show a table of the newest failed and skipped rows, if there are any."""
    failed = rows[rows["status"] != "PASS"]
    if len(failed):
        st.subheader("Failed and skipped")
        shown = failed[["status", "reason", "id", "run_id"]][::-1].head(MAX_UNMEASURED)
        notes = [f"These are the newest {MAX_UNMEASURED} of {len(failed):,}."] if len(failed) > MAX_UNMEASURED else []
        show_table(Table("", list(shown.columns), shown.to_numpy().tolist(), set(), notes))
