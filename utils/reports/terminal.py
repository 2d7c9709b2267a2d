"""Print tables, notes and a run's report on the terminal."""

import errno
import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from veribench.core.schema import Run, System
from veribench.utils.reports import tables
from veribench.utils.reports.private_paths import without_paths
from veribench.utils.reports.text import one_line

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

if TYPE_CHECKING:
    from veribench.utils.reports.run_report import Note

UNUSED_GPU = "GPU NOT USED"
STYLES = {
    UNUSED_GPU: "bold red",
    **dict.fromkeys(["PASS", "computes", "run", "kept", "faster", "smaller", "fixed"], "green"),
    **dict.fromkeys(
        [
            "FAIL",
            "slower",
            "larger",
            "newly_failing",
            "newly_skipped",
            "device_changed",
            "quality_lost",
            "lost",
            "rejected",
            "fails",
        ],
        "bold red",
    ),
    **dict.fromkeys(
        ["SKIP", "limited", "past", "warning", "inconclusive", "undecided", "missing", "not_comparable"], "yellow"
    ),
}
LOG_LINES_SHOWN = 6
UNLIMITED_WIDTH = 10_000
# On a narrow terminal, these columns move above the table if every row has the same value.
SHARED_COLUMNS = ("Device", "Checked by", "Precision", "Framework", "Model", "Metric", "Machine")
# If the table is still too wide, these columns are dropped, in this order.
DROPPABLE_COLUMNS = (
    "What",
    "Compile s",
    "Allocator MB",
    "Host MB",
    "Weights MB",
    "p95 ms",
    "CV %",
    "Before",
    "After",
    "KL",
    "To right",
    "To wrong",
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which callers would read as a failed cell or gate.
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def make_console(stderr: bool = False) -> Console:
    """Return a console that never reads text as markup, and wraps no lines in a pipe or a log."""
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH
    return console


def print_line(console: Console, text: str, style: str = "") -> None:
    """Print the text as one line, with its control characters escaped."""
    console.print(Text(one_line(text), style), soft_wrap=True)


def _fit_to_width(table: tables.Table, width: int) -> tuple[tables.Table, list[str]]:
    """Return the table narrowed towards `width` characters, and remarks that say what was taken out.

    Columns with a single value become remarks first, then the inputs do, and then the least needed columns are dropped.
    """
    columns = {name: [row[index] for row in table.rows] for index, name in enumerate(table.header)}

    def is_too_wide() -> bool:
        return sum(2 + max(map(len, [name, *cells])) for name, cells in columns.items()) - 2 > width

    shared, dropped = [], []
    for name in SHARED_COLUMNS:
        if is_too_wide() and len(values := set(columns.get(name, ())) - {""}) == 1:
            shared.append(f"{name.lower()}: {values.pop()}")
            del columns[name]
    if is_too_wide() and "Inputs" in columns:  # the inputs say what was timed, so they are never dropped
        models = columns.get("Model", [""] * len(table.rows))
        shared += _inputs_by_model(models, columns.pop("Inputs"))
    for name in DROPPABLE_COLUMNS:
        if is_too_wide() and name in columns:
            dropped.append(name)
            del columns[name]
    remarks = [*shared, f"no room for {', '.join(dropped)}"] if dropped else shared
    return replace(table, header=list(columns), rows=list(map(list, zip(*columns.values(), strict=True)))), remarks


def _inputs_by_model(models: list[str], inputs: list[str]) -> list[str]:
    """Return the Inputs column as one remark for each model."""
    by_model: dict[str, dict[str, None]] = {}
    for model, text in zip(models, inputs, strict=True):
        if text:
            by_model.setdefault(model if len(set(models)) > 1 else "", {})[text] = None
    return [f"inputs{' of ' if model else ''}{model}: {' | '.join(texts)}" for model, texts in by_model.items()]


def print_table(console: Console, table: tables.Table) -> None:
    """Print a table with its title and notes, narrowed to fit the console."""
    table, remarks = _fit_to_width(table, console.width)
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.header:
        # On a narrow terminal, names fold and figures stay whole.
        numeric = name in table.numeric
        width = max(len(row[table.header.index(name)]) for row in table.rows) if numeric else None
        rich_table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold", min_width=width)
    for row in table.rows:
        rich_table.add_row(*(Text(one_line(cell), STYLES.get(cell, "")) for cell in row))
    console.print()
    if table.title:
        print_line(console, table.title, "bold")
    if remarks:
        print_line(console, "; ".join(remarks), "dim")
    console.print(rich_table)
    for note in table.notes:
        print_line(console, note, "dim")


def print_note(console: Console, kind: str, text: str) -> None:
    """Print one line that starts with `kind`, such as FAIL or warning, in that word's colour."""
    if not (console.is_terminal or console.quiet):  # Rich takes a second over the 10,000 lines of a large plan
        print(kind, one_line(text), file=console.file, flush=True)
        return
    console.print(Text.assemble((kind, STYLES.get(kind, "bold")), " ", one_line(text)), soft_wrap=True)


def print_run(console: Console, run: Run, run_file: Path, plots: Path | None = None) -> None:
    """Print a run's report, where its files were saved, and last of all its answer and any unused GPUs."""
    # The statistics behind the report are slow to import.
    from veribench.utils.reports.run_report import ANSWER, GPU_SECTION, Footnote, Notes, Sentences, run_report

    report = run_report(run, run_file)
    blocks = [
        block for section in report.sections if section.title not in (ANSWER, GPU_SECTION) for block in section.blocks
    ]
    for previous, block in itertools.pairwise([None, *blocks]):
        match block:
            case tables.Table():
                print_table(console, block)
            case Footnote(text):
                print_line(console, text, "dim")
            case Sentences(lines):
                if not isinstance(previous, tables.Table):
                    console.print()
                for line in lines:
                    print_line(console, line)
            case Notes(notes):
                if not isinstance(previous, Notes):
                    console.print()
                for note in notes:
                    _print_report_note(console, note, run_file.parent)
    console.print()
    print_line(console, _shorten_paths(f"{report.tally}. Saved as {run_file}, with .html, .csv and .md beside it."))
    if plots:
        print_line(console, _shorten_paths(f"Plots and samples: {plots}"))
    for block in (block for section in report.sections if section.title == ANSWER for block in section.blocks):
        if isinstance(block, Sentences):
            for line in block.lines:
                print_line(console, line, "bold")
    print_unused_gpus(console, run.system)


def print_unused_gpus(console: Console, system: System) -> None:
    """Print a warning for each GPU that the machine has but the run cannot use."""
    for gpu in system.unused_gpus:
        print_note(console, UNUSED_GPU, str(gpu))


def _shorten_paths(text: str) -> str:
    return without_paths(text, is_for_local_use=True)


def _print_report_note(console: Console, note: "Note", output_dir: Path) -> None:
    if note.subject:
        print_note(console, note.kind, f"{note.subject}: {note.text}")
    else:
        print_note(console, f"{note.kind}:", note.text)
    if note.log:
        for line in note.log.tail.splitlines()[-LOG_LINES_SHOWN:]:
            print_line(console, f"    {line[:200]}", "dim")
        print_line(console, _shorten_paths(f"    Full log: {output_dir / note.log.path}"), "dim")
