"""The controls that the dashboard's pages share.

The URL holds every choice, so that a reload, the Back button and a link all give the same page. Each control takes its
value from the URL. A user's change writes to the URL in one step, so that Back undoes it.
"""

import argparse
import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from veribench.core.common.arguments import percentage
from veribench.core.schema.axes import MODEL_KEY
from veribench.utils.dashboard.drawing import show_text
from veribench.utils.dashboard.index import HistoryIndex, rows_where
from veribench.utils.reports.charts import model_title
from veribench.utils.reports.html_page import dashboard_script
from veribench.utils.reports.labels import run_name
from veribench.utils.reports.text import one_line

import pandas as pd
import streamlit as st

# The default of each of these changes as runs arrive, so a page pins the one that it shows in its URL.
# "of" is the model, and "on" is the machine.
_RUN_KEYS = ("run", "result", "baseline", "candidate")
PINNED_KEYS = ("of", "on", "against", "cell", *_RUN_KEYS)
# Changing one of these keys removes the keys that depend on it.
DEPENDENT_KEYS = {
    "page": _RUN_KEYS,
    "of": ("against", "cell", *_RUN_KEYS),
    "on": ("against", "cell", *_RUN_KEYS),
    "run": ("result",),
    **dict.fromkeys(["model", "use_case"], ("of", "against", "cell", *_RUN_KEYS)),
    **dict.fromkeys(["framework", "device", "precision"], ("cell", "result")),
    **dict.fromkeys(["tag", "from", "to"], _RUN_KEYS),
    "machine": ("on", "against", *_RUN_KEYS),
}
MAX_CELLS = 300
DEFAULT_THRESHOLD = 5.0


def begin_page() -> None:
    """Forget what the previous page pinned and counted. Call this before drawing any control."""
    st.session_state["pinned"], st.session_state["tables"] = {}, 0


def pin_choices() -> None:
    """Add the page's defaults to the browser's address, so that a link to it shows the same once more runs arrive."""
    st.html(dashboard_script(st.query_params.to_dict(), st.session_state["pinned"]), unsafe_allow_javascript=True)


def update_url(changes: Mapping[str, str | Sequence[str]]) -> None:
    """Write `changes` and the page's pinned values to the URL. An empty value removes its key."""
    current = {key: st.query_params.get_all(key) for key in st.query_params}
    stale = {dependent: "" for key in changes for dependent in DEPENDENT_KEYS.get(key, ())}
    values = {**st.session_state.get("pinned", {}), **current, **stale, **changes}
    st.query_params.from_dict({key: value for key, value in values.items() if value})


def bind_to_url(key: str, value: Any, as_text: Callable[[Any], str | Sequence[str]] = str) -> dict[str, Any]:
    """Return the Streamlit arguments for a control that shows `value` and writes the user's change to the URL.

    `as_text` turns the control's value into the URL's.
    """
    st.session_state[key] = value
    if key in PINNED_KEYS and key not in st.query_params:
        st.session_state["pinned"][key] = value
    return {"key": key, "on_change": lambda: update_url({key: as_text(st.session_state[key])})}


def pick(
    label: str,
    key: str,
    options: Sequence[str],
    label_of: Callable[[str], str] = str,
    widget: Any = None,
    default: str | None = None,
    explain_absence: Callable[[str], str] | None = None,
) -> str:
    """Draw a select box, or else `widget`, and return the chosen option.

    It shows the URL's value for `key` if that is among `options`, or else `default`, or else the first option.
    `explain_absence` is given a value of the URL that is no option, and returns the start of a sentence about it.
    """
    requested = st.query_params.get(key)
    value = next(option for option in (requested, default, options[0]) if option in options)
    chosen = str(
        (widget or st.selectbox)(
            label, options, format_func=lambda option: one_line(label_of(option)), **bind_to_url(key, value)
        )
    )
    if requested and requested not in options:
        why = explain_absence(requested) if explain_absence else f"The link's choice for {label} is not among these"
        show_text(f"{why}, so {label_of(chosen)} is shown.", st.info)
    return chosen


def pick_many(label: str, key: str, options: Sequence[str], label_of: Callable[[str], str] = one_line) -> list[str]:
    """Draw a multi-select, and return the values that the URL holds for `key`.

    A value that no result has stays chosen, so that a wrong link shows nothing instead of everything.
    """
    requested = list(dict.fromkeys(filter(None, st.query_params.get_all(key))))
    names = {value: one_line(value) for value in requested} | {value: label_of(value) for value in options}
    choices = [*options, *(value for value in requested if value not in options)]
    st.multiselect(label, choices, format_func=names.get, placeholder="All", **bind_to_url(key, requested, list))
    return requested


def pick_date(label: str, key: str) -> str | None:
    """Draw a date field, and return the URL's date for `key` as YYYY-MM-DD, or None if it has no valid one."""
    text = st.query_params.get(key, "")
    parsed = pd.to_datetime(text, format="%Y-%m-%d", errors="coerce")
    date = None if pd.isna(parsed) else parsed.date()
    st.date_input(label, format="YYYY-MM-DD", **bind_to_url(key, date, lambda chosen: str(chosen or "")))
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


def rows_of_model(rows: pd.DataFrame, model: pd.Series) -> pd.DataFrame:
    """Return the rows that have the same model, workload and mode as the row `model`."""
    return rows[rows[list(MODEL_KEY)].eq(model[list(MODEL_KEY)]).all(axis="columns")]


def _models(rows: pd.DataFrame) -> dict[str, tuple[str, ...]]:
    """Return each model's key by its title. Models that passed come first, newest first."""
    models = (
        rows[[*MODEL_KEY, "status"]]
        .drop_duplicates(keep="last")
        .sort_values("status", key=lambda status: status == "PASS", kind="stable")
    )
    models = models.drop_duplicates(list(MODEL_KEY), keep="last")[::-1]
    return {model_title(key): key for key in models[list(MODEL_KEY)].itertuples(index=False, name=None)}


def pick_model(index: HistoryIndex, rows: pd.DataFrame, default: str | None = None) -> pd.DataFrame:
    """Draw the choice of a model, and return its rows. `default` is the title of one, in place of the newest."""

    def explain_absence(title: str) -> str:
        return f"The filters hide {title}" if title in _models(index.rows) else f"There are no results for {title}"

    models = _models(rows)
    chosen = pick("Model", "of", list(models), default=default, explain_absence=explain_absence)
    return rows_of_model(rows, pd.Series(models[chosen], index=MODEL_KEY))


def pick_model_and_machine(index: HistoryIndex, rows: pd.DataFrame) -> pd.DataFrame:
    """Draw the choice of a model beside that of a machine which ran it, and return their rows."""
    names = machine_names(index.rows)
    # A link may name only a machine, or only one of its runs.
    run_id, _, machine_of_run = st.query_params.get("run", "").partition("@")
    machine = st.query_params.get("on") or machine_of_run
    linked = rows[rows["run_id"] == run_id] if run_id else rows[rows["machine"] == machine] if machine else rows[:0]
    left, right = st.columns(2)
    with left:
        rows = pick_model(index, rows, next(iter(_models(linked)), None))
    with right:
        options = list(rows["machine"].drop_duplicates(keep="last")[::-1])
        chosen = pick(
            "Machine",
            "on",
            options,
            names.__getitem__,
            default=machine,
            explain_absence=lambda key: f"There are no such results on {names.get(key, 'the machine in the link')}",
        )
    return rows_where(rows, rows["machine"] == chosen)


def run_key(run_id: object, machine: object) -> str:
    """Return the value that identifies a run in the URL."""
    return f"{run_id}@{machine}"


def pick_run(label: str, key: str, rows: pd.DataFrame, default: str | None = None) -> pd.DataFrame:
    """Draw the choice of a run, newest first, and return that run's rows. `default` is a `run_key`."""
    runs, machines = rows.drop_duplicates(["machine", "run_id"])[::-1], machine_names(rows)
    names = {run_key(r.run_id, r.machine): f"{run_name(r)} on {machines[r.machine]}" for r in runs.itertuples()}  # type: ignore[arg-type]
    chosen = pick(label, key, list(names), names.__getitem__, default=default)
    run_id, _, machine = chosen.partition("@")
    return rows[(rows["run_id"] == run_id) & (rows["machine"] == machine)]
