"""Controls whose state lives in the URL, and ways of showing that keep names as text."""

from collections.abc import Callable, Sequence
from typing import Any

from veribench.core.axes import MODEL_KEY
from veribench.utils.reports.charts import Chart, model_title
from veribench.utils.reports.tables import Table
from veribench.utils.reports.text import markdown, one_line
from veribench.utils.reports.vega import vega_lite

import pandas as pd
import streamlit as st


def _remember(key: str, values: Sequence[str]) -> None:
    if values:
        st.query_params[key] = list(values)
    elif key in st.query_params:
        del st.query_params[key]


def pick(
    label: str, key: str, options: Sequence[str], show: Callable[[str], str] = one_line, widget: Any = None
) -> str:
    """One of `options`; the first, unless the URL or the user says otherwise."""
    if st.session_state.get(key) not in options:
        st.session_state[key] = wanted if (wanted := st.query_params.get(key)) in options else options[0]
    chosen = str((widget or st.selectbox)(label, options, key=key, format_func=show))
    _remember(key, [chosen])
    return chosen


def pick_many(label: str, key: str, options: Sequence[str], show: Callable[[str], str] = one_line) -> list[str]:
    wanted = st.session_state.get(key, st.query_params.get_all(key))
    st.session_state[key] = [value for value in wanted if value in options]
    chosen: list[str] = st.multiselect(label, options, key=key, format_func=show, placeholder="All")
    _remember(key, chosen)
    return chosen


def pick_date(label: str, key: str) -> str | None:
    if key not in st.session_state:
        given = pd.to_datetime(st.query_params.get(key, ""), errors="coerce")
        st.session_state[key] = None if pd.isna(given) else given.date()
    chosen = st.date_input(label, key=key, format="YYYY-MM-DD")
    _remember(key, [str(chosen)] if chosen else [])
    return str(chosen) if chosen else None


def machine_names(rows: pd.DataFrame) -> dict[Any, str]:
    """Newest first. Two kinds of machine with one name are told apart by their digests."""
    latest = rows.drop_duplicates("machine", keep="last")[::-1]
    twins = latest["machine_name"].duplicated(keep=False)
    parts = zip(latest["machine"], latest["machine_name"], twins, strict=True)
    return {machine: one_line(f"{name} ({machine[:6]})" if twin or not name else name) for machine, name, twin in parts}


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


def pick_run(label: str, key: str, rows: pd.DataFrame, default: int = 0) -> pd.DataFrame:
    runs, machines = rows.drop_duplicates(["machine", "run_id"])[::-1], machine_names(rows)
    names = {f"{r.run_id}@{r.machine}": f"{r.run_id} {r.tag} on {machines[r.machine]}" for r in runs.itertuples()}
    if key not in st.session_state and key not in st.query_params:
        st.session_state[key] = list(names)[min(default, len(names) - 1)]
    run_id, _, machine = pick(label, key, list(names), lambda name: one_line(names[name])).partition("@")
    return rows[(rows["run_id"] == run_id) & (rows["machine"] == machine)]


def say(text: str, how: Callable[[str], object] | None = None) -> None:
    # Streamlit's Markdown also has :emoji: and :colour[...], and links bare addresses.
    (how or st.markdown)(markdown(text).replace(":", "\\:").replace("www.", "www\\."))


def show_table(table: Table | None) -> None:
    if table and table.rows:
        st.dataframe(pd.DataFrame(table.rows, columns=table.header), hide_index=True)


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
        st.dataframe(left[["status", "reason", "id", "run_id"]][::-1].head(1000), hide_index=True)
