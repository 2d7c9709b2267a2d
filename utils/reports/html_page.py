"""Render a report as HTML. A whole page is one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from veribench.utils.config import DATA
from veribench.utils.reports.chart_layout import group_colours, lay_out_bar, lay_out_scatter
from veribench.utils.reports.document import Block, Charts, Report
from veribench.utils.reports.table_layout import lay_out_table
from veribench.utils.reports.text import one_line

import jinja2

TABLE_WIDTH = 128  # in characters; that many fit beside the dashboard's sidebar on a screen of 1280 pixels


def as_html(report: Report) -> str:
    """Return the report as a whole HTML page."""
    return _render("report.html", [block for section in report.sections for block in section.blocks], report=report)


def as_fragment(report: Report) -> str:
    """Return the report as HTML to embed in another page, such as a notebook."""
    return _render("fragment.html", [block for section in report.sections for block in section.blocks], report=report)


def blocks_as_html(blocks: Sequence[Block], colours: dict[str, str] | None = None) -> str:
    """Return the blocks as HTML for a page that has the `dashboard_style`. `colours` are those of the bars."""
    return _render("fragment.html", blocks, report=None, **({"colours": colours} if colours else {}))


def dashboard_style() -> str:
    """Return the style element of the dashboard's pages."""
    return f"<style>{_environment().get_template('dashboard.css').render()}</style>"


def dashboard_script(query: Mapping[str, str], pinned: Mapping[str, str]) -> str:
    """Return the script of a dashboard page. It sorts tables, and adds `pinned` to the URL while that has `query`."""
    return f"<script>{_environment().get_template('dashboard.js').render(query=query, pinned=pinned)}</script>"


def _render(template: str, blocks: Sequence[Block], **values: object) -> str:
    charts = (chart for block in blocks if isinstance(block, Charts) for chart in block.charts)
    return _environment().get_template(template).render({"content": blocks, "colours": group_colours(charts)} | values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"line": one_line, "kind": lambda block: type(block).__name__}
    environment.filters |= {"bar": lay_out_bar, "scatter": lay_out_scatter}
    environment.filters["layout"] = partial(lay_out_table, width=TABLE_WIDTH)
    return environment
