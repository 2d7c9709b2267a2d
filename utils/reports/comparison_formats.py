"""Print a comparison in one of compare.py's formats: text, Markdown, HTML, JSON or JUnit."""

import json
from dataclasses import replace
from xml.etree import ElementTree

from veribench.core.process.credentials import redact_secrets
from veribench.utils.reports import terminal
from veribench.utils.reports.comparison import LAYERS, ComparisonDocument
from veribench.utils.reports.document import ANSWER, Charts, Commands, Decision, Footnote, Report, Section, Sentences
from veribench.utils.reports.markdown_page import markdown_block
from veribench.utils.reports.private_paths import map_strings, without_paths
from veribench.utils.reports.text import escape_markdown, one_line

FORMATS = ("text", "markdown", "html", "json", "junit")


def show(document: ComparisonDocument, format_name: str) -> None:
    """Print the document in one of the FORMATS. Private paths are removed from all but JSON."""
    match format_name:
        case "json":
            print(json.dumps(document.data, indent=2, allow_nan=False))
        case "junit":
            print(_as_junit(map_strings(replace(document, data={}), without_paths)))
        case "html":
            _print_html(map_strings(document.report, without_paths))
        case "markdown":
            print(_as_comment(map_strings(document.report, without_paths)))
        case _:
            _print_text(document.report)


def show_refusal(cause: str, format_name: str) -> None:
    """Print why the gate gave no verdict in the formats that are passed on to people, so that theirs is not empty."""
    refusal = Decision("bad", ["The gate gave no verdict"], [without_paths(redact_secrets(cause))])
    report = Report("Veribench comparison", "", [Section(ANSWER, [refusal])])
    if format_name == "html":
        _print_html(report)
    elif format_name == "markdown":
        print(_as_comment(report))


def _brief_sections(report: Report) -> list[Section]:
    """Return the sections that text and Markdown show. Their notes name the layers that changed, without tables."""
    return [each for each in report.sections if each.title != LAYERS and not isinstance(each.blocks[0], Charts)]


def _print_text(report: Report) -> None:
    # The commands keep their full paths, since a shell does not expand a quoted ~.
    answer, *rest = (
        Section(each.title, [b if isinstance(b, Commands) else map_strings(b, without_paths) for b in each.blocks])
        for each in _brief_sections(report)
    )
    if report.subtitle:
        answer.blocks.insert(1, Footnote(without_paths(report.subtitle)))
    terminal.print_sections(terminal.make_console(), [answer, *rest])


def _as_comment(report: Report) -> str:
    """Return the report as Markdown for a pull request, with the outcome as its heading."""
    decision, *blocks = (block for section in _brief_sections(report) for block in section.blocks)
    assert isinstance(decision, Decision)
    heading = [f"## {escape_markdown(decision.headlines[0])}", escape_markdown(report.subtitle)]
    return "\n\n".join(filter(None, [*heading, *map(markdown_block, [Sentences(decision.details), *blocks])]))


def _print_html(report: Report) -> None:
    # Jinja is slow to import.
    from veribench.utils.reports.html_page import as_html
    from veribench.utils.reports.terms import with_terms

    page = as_html(replace(report, sections=with_terms(report.sections)))
    print(page.encode("ascii", "xmlcharrefreplace").decode())  # A shell may save it in any encoding.


def _as_junit(document: ComparisonDocument) -> str:
    cases = document.cases
    counts = {
        "tests": str(len(cases)),
        "failures": str(sum(case.failed for case in cases)),
        "skipped": str(sum(case.skipped and not case.failed for case in cases)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="veribench")
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname="veribench", name=one_line(case.name))
        message = one_line(f"{case.verdict}: {case.detail}")
        if case.failed or case.skipped:
            ElementTree.SubElement(element, "failure" if case.failed else "skipped", message=message)
        ElementTree.SubElement(element, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(one_line, document.remarks))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode()
