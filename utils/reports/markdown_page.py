"""The run's report in Markdown."""

from veribench.core.schema import Run
from veribench.utils.reports.run_report import Aside, Block, Note, Notes, Sentences, run_report
from veribench.utils.reports.tables import Table
from veribench.utils.reports.text import markdown, markdown_table


def as_markdown(run: Run) -> str:
    report = run_report(run)
    parts = [
        f"# {markdown(report.title)}",
        markdown(". ".join(filter(None, [report.date, report.system]))),
        report.tally,
    ]
    for section in report.sections:
        if not isinstance(section.blocks[0], Table):  # a table brings its own heading
            parts.append(f"## {section.title}")
        parts += map(_block, section.blocks)
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str:
    match block:
        case Table(title, header, rows, numeric, notes):
            return "\n\n".join([f"## {markdown(title)}", markdown_table(header, rows, numeric), *map(markdown, notes)])
        case Sentences(lines):
            return "\n".join(f"- {markdown(line)}" for line in lines)
        case Aside(text):
            return markdown(text)
        case Notes():
            return "\n".join(map(_note, block.notes))
    raise TypeError(f"Markdown cannot show {type(block).__name__}")


def _note(note: Note) -> str:
    subject = f" {markdown(note.subject)}" if note.subject else ""
    return f"- **{note.kind}**{subject}: {markdown(note.text)}"
