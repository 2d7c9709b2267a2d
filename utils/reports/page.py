"""The HTML report: one file, with no script and nothing to fetch."""

from veribench.core.schema import Run
from veribench.utils.config import DATA
from veribench.utils.reports import charts
from veribench.utils.reports.run_report import run_report
from veribench.utils.reports.scatter import scatter
from veribench.utils.reports.text import number, one_line

import jinja2


def as_html(run: Run) -> str:
    groups = dict.fromkeys(result.framework for result in run.results) | dict.fromkeys(r.precision for r in run.results)
    return _template("report.html").render(
        report=run_report(run, with_charts=True),
        colours={group: charts.PALETTE[index % len(charts.PALETTE)] for index, group in enumerate(groups)},
    )


def as_fragment(run: Run) -> str:
    """The tables and notes, for a page that is somebody else's."""
    return _template("fragment.html").render(report=run_report(run))


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "line": one_line, "kind": lambda block: type(block).__name__}
    environment.filters["scatter"] = scatter
    return environment.get_template(name)
