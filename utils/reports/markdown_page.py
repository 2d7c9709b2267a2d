"""Render a report as Markdown. It has no charts, and its tables keep all their columns."""

from veribench.utils.reports.document import Block, Commands, Decision, Footnote, Note, Notes, Report, Sentences, Table
from veribench.utils.reports.text import escape_markdown, markdown_code, markdown_table


def as_markdown(report: Report) -> str:
    """Return a report without charts as a Markdown page."""
    parts = [f"# {escape_markdown(report.title)}", escape_markdown(report.subtitle)]
    for section in report.sections:
        if not isinstance(section.blocks[0], Table):  # a table brings its own heading
            parts.append(f"## {section.title}")
        parts += map(markdown_block, section.blocks)
    return "\n\n".join(parts) + "\n"


def markdown_block(block: Block) -> str:
    """Return one block of a report as Markdown."""
    match block:
        case Decision(_, headlines, details):
            parts = [*(f"**{escape_markdown(line)}**" for line in headlines), markdown_block(Sentences(details))]
        case Table(title, header, rows, numeric, notes):
            heading = title and f"## {escape_markdown(title)}"
            parts = [heading, markdown_table(header, rows, numeric), *map(escape_markdown, notes)]
        case Sentences(lines):
            parts = ["\n".join(f"- {escape_markdown(line)}" for line in lines)]
        case Commands(caption, lines):
            parts = [f"{escape_markdown(caption)}:", markdown_code(lines)]
        case Footnote(text):
            parts = [escape_markdown(text)]
        case Notes(listed):
            parts = ["\n".join(map(_markdown_note, listed))]
        case _:
            raise TypeError(f"Markdown cannot show {type(block).__name__}")
    return "\n\n".join(filter(None, parts))


def _markdown_note(note: Note) -> str:
    subject = f" {escape_markdown(note.subject)}" if note.subject else ""
    return f"- **{note.kind}**{subject}: {escape_markdown(note.text)}"
