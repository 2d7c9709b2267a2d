"""Print tables, notes and reports on the terminal."""

import errno
import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from veribench.core.schema import Run, System
from veribench.utils.reports.document import (
    ANSWER,
    Block,
    Commands,
    Decision,
    Footnote,
    Note,
    Notes,
    Section,
    Sentences,
    Table,
)
from veribench.utils.reports.labels import status_summary
from veribench.utils.reports.private_paths import without_paths
from veribench.utils.reports.table_layout import TablePart, lay_out_table
from veribench.utils.reports.text import one_line

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

UNUSED_GPU = "GPU NOT USED"
_BAD_WORDS = (
    *("FAIL", "slower", "larger", "newly_failing", "newly_skipped", "device_changed"),
    *("quality_lost", "lost", "rejected", "fails", UNUSED_GPU),
)
_DOUBTFUL_WORDS = ("SKIP", "limited", "past", "warning", "inconclusive", "undecided", "missing", "not_comparable")
STYLES = {
    **dict.fromkeys(["PASS", "computes", "run", "kept", "faster", "smaller", "fixed"], "green"),
    **dict.fromkeys(_BAD_WORDS, "bold red"),
    **dict.fromkeys(_DOUBTFUL_WORDS, "yellow"),
}
TONE_STYLES = {"good": "bold", "neutral": "bold", "warning": "bold yellow", "bad": "bold red"}
LOG_LINES_SHOWN = 6
WIDTH_IN_A_LOG = 120  # of tables in a pipe or a file, unless COLUMNS is set


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which callers would read as a failed cell or gate.
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def make_console(stderr: bool = False) -> Console:
    """Return a console that never reads text as markup."""
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = shutil.get_terminal_size((WIDTH_IN_A_LOG, 0)).columns
    return console


def print_line(console: Console, text: str, style: str = "") -> None:
    """Print the text as one line, with its control characters escaped."""
    console.print(Text(one_line(text), style), soft_wrap=True)


def print_table(console: Console, table: Table) -> None:
    """Print a table with its title and notes, fitted to the console's width."""
    layout = lay_out_table(table, console.width)
    console.print()
    if table.title:
        print_line(console, table.title, "bold")
    if layout.shared:
        console.print(Text(layout.shared))
    for number, part in enumerate(layout.parts):
        if number:
            console.print()
        console.print(_rich_table(part))
    for note in table.notes:
        print_line(console, note, "dim")


def _rich_table(part: TablePart) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, width in zip(part.table.header, part.widths, strict=True):
        is_numeric = name in part.table.numeric
        table.add_column(Text(name), justify="right" if is_numeric else "left", overflow="fold", max_width=width)
    for row in part.table.rows:
        table.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
    return table


def print_note(console: Console, kind: str, text: str) -> None:
    """Print one line that starts with `kind`, such as FAIL or warning, in that word's colour."""
    if not (console.is_terminal or console.quiet):  # Rich takes a second over the 10,000 lines of a large plan
        print(kind, one_line(text), file=console.file, flush=True)
        return
    console.print(Text.assemble((kind, STYLES.get(kind, "bold")), " ", one_line(text)), soft_wrap=True)


def print_sections(console: Console, sections: Sequence[Section], output_dir: Path = Path()) -> None:
    """Print a report's sections. If the answer then has scrolled off a terminal's screen, print it again."""
    blocks = [block for section in sections for block in section.blocks]
    _print_blocks(console, blocks, output_dir)
    if not console.is_terminal:
        return
    with console.capture() as capture:
        _print_blocks(console, blocks, output_dir)
    screen_lines = sum(1 + len(line) // (console.width + 1) for line in Text.from_ansi(capture.get()).split())
    if screen_lines > console.height - 4:  # The last lines and the prompt need some too.
        console.print()
        console.rule(Text("The answer again"), align="left", style="dim")
        _print_blocks(console, next(section.blocks for section in sections if section.title == ANSWER), output_dir)


def _print_blocks(console: Console, blocks: Sequence[Block], output_dir: Path) -> None:
    for previous, block in itertools.pairwise([None, *blocks]):
        continues = isinstance(block, Footnote) or (isinstance(block, Sentences) and isinstance(previous, Table))
        if previous and not continues and not isinstance(block, Table):
            console.print()
        match block:
            case Decision(tone, headlines, details):
                for line in headlines:
                    print_line(console, line, TONE_STYLES[tone])
                for line in details:
                    print_line(console, line)
            case Table():
                print_table(console, block)
            case Footnote(text):
                print_line(console, text, "dim")
            case Sentences(lines):
                for line in lines:
                    print_line(console, line)
            case Commands(caption, lines):
                for line in (f"{caption}:", *(f"  {command}" for command in lines)):
                    print_line(console, line)
            case Notes(notes):
                for note in notes:
                    _print_report_note(console, note, output_dir)


def print_run(console: Console, run: Run, run_file: Path, plots: Path | None = None) -> None:
    """Print a run's report, where its files were saved, and last of all any unused GPUs."""
    # The statistics behind the report are slow to import.
    from veribench.utils.reports.run_report import GPU_SECTION, run_report

    sections = [section for section in run_report(run, run_file).sections if section.title != GPU_SECTION]
    if console.is_terminal:
        console.print()  # This sets the report apart from the progress.
    print_sections(console, sections, run_file.parent)
    console.print()
    saved = f"Saved as {run_file}, with .html, .csv and .md beside it."
    print_line(console, _shorten_paths(f"{status_summary(run)}. {saved}"))
    if plots:
        print_line(console, _shorten_paths(f"Plots and samples: {plots}"))
    print_unused_gpus(console, run.system)


def print_unused_gpus(console: Console, system: System) -> None:
    """Print a warning for each GPU that the machine has but the run cannot use."""
    for gpu in system.unused_gpus:
        print_note(console, UNUSED_GPU, str(gpu))


def _shorten_paths(text: str) -> str:
    return without_paths(text, is_for_local_use=True)


def _print_report_note(console: Console, note: Note, output_dir: Path) -> None:
    if note.subject:
        print_note(console, note.kind, f"{note.subject}: {note.text}")
    else:
        print_note(console, f"{note.kind}:", note.text)
    if note.log:
        for line in note.log.tail.splitlines()[-LOG_LINES_SHOWN:]:
            print_line(console, f"    {line[:200]}", "dim")
        print_line(console, _shorten_paths(f"    Full log: {output_dir / note.log.path}"), "dim")
