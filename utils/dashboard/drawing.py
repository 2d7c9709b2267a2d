"""Draw a report's sections in the dashboard.

Text, tables and bars are the HTML of the reports, which wraps to fit any screen. Vega-Lite draws points and lines, so
that they have tooltips.
"""

import itertools
from collections.abc import Callable, Sequence

from veribench.utils.reports.chart_layout import group_colours
from veribench.utils.reports.document import ANSWER, Block, Chart, Charts, Commands, Section, Table
from veribench.utils.reports.files import rows_as_csv
from veribench.utils.reports.html_page import blocks_as_html
from veribench.utils.reports.terms import TERMS, with_terms
from veribench.utils.reports.text import escape_markdown, one_line
from veribench.utils.reports.vega import vega_lite

import streamlit as st


def show_text(text: str, element: Callable[[str], object] | None = None) -> None:
    """Show the text literally, as a paragraph or through another Streamlit `element` such as st.warning."""
    # Streamlit's Markdown also has :emoji: and :colour[...], and links bare addresses.
    (element or st.markdown)(escape_markdown(text).replace(":", "\\:").replace("www.", "www\\."))


def show_sections(sections: Sequence[Section]) -> None:
    """Show the sections that have any blocks, and then an explanation of the terms that they use."""
    for section in with_terms([section for section in sections if section.blocks]):
        if section.title == TERMS:
            with st.expander(TERMS):
                show_blocks(section.blocks)
            continue
        if section.title != ANSWER:  # The page's title is its question.
            st.subheader(section.title, anchor=False)
        show_blocks(section.blocks)


def show_blocks(blocks: Sequence[Block]) -> None:
    """Show the blocks of one section."""
    for kind, run in itertools.groupby(blocks, lambda block: isinstance(block, Table | Charts | Commands)):
        if not kind:
            st.html(blocks_as_html(list(run)))
            continue
        for block in run:
            match block:
                case Table():
                    _show_table(block)
                case Charts():
                    _show_charts(block)
                case Commands(caption, lines):
                    show_text(f"{caption}:")
                    for command in lines:
                        st.code(one_line(command), "bash", wrap_lines=True)


def _show_table(table: Table) -> None:
    """Show a table, with a button that downloads all of its columns as they read."""
    if not table.rows:
        return
    rows = [dict(zip(table.header, row, strict=True)) for row in table.rows]
    st.session_state["tables"] = st.session_state.get("tables", 0) + 1
    with st.container(gap=None):
        st.html(blocks_as_html([table]))
        key = f"table {st.session_state['tables']}"
        st.download_button(
            "Download this table",
            rows_as_csv(rows),
            "table.csv",
            "text/csv",
            key,
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )


def _show_charts(block: Charts) -> None:
    """Show the charts in their order. Bars take the whole width, and the others go two to a row."""
    colours = group_colours(block.charts)
    if block.title:
        st.html(blocks_as_html([Charts(block.title, [])]))
    for has_bars, run in itertools.groupby(block.charts, lambda chart: chart.kind in ("bars", "panels")):
        charts = list(run)
        if has_bars:
            st.html(blocks_as_html([Charts("", charts)], colours))
            continue
        per_row = 1 if len(charts) == 1 or charts[0].scale == "time" else 2
        for start in range(0, len(charts), per_row):
            for column, chart in zip(st.columns(per_row), charts[start : start + per_row], strict=False):
                with column:
                    _show_points(chart)


def _show_points(chart: Chart) -> None:
    # Vega would cut off a title that is wider than the chart.
    show_text(chart.title, lambda text: st.markdown(f"**{text}**"))
    if chart.note:
        show_text(chart.note, st.caption)
    specification = {name: value for name, value in vega_lite(chart).items() if name != "title"}
    st.vega_lite_chart(specification | {"autosize": {"type": "fit-x"}}, width="stretch")
