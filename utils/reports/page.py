"""The HTML report: one file, with no script and nothing to fetch."""

from veribench.core.schema import Run
from veribench.utils.config import DATA
from veribench.utils.reports import charts
from veribench.utils.reports.run_report import run_report
from veribench.utils.reports.text import number, one_line

import jinja2


def as_html(run: Run) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": number, "line": one_line, "kind": lambda block: type(block).__name__}
    groups = dict.fromkeys(result.framework for result in run.results) | dict.fromkeys(r.precision for r in run.results)
    return environment.from_string((DATA / "report.html").read_text(encoding="utf-8")).render(
        report=run_report(run, for_a_page=True),
        colours={group: charts.PALETTE[index % len(charts.PALETTE)] for index, group in enumerate(groups)},
    )
