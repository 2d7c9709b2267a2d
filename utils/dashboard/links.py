"""The address holds every choice, so that a reload, Back and a link all give the same page.

Each control takes its value from the address. Only a user's change writes to it, and once, which Back undoes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import streamlit as st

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
