"""Plans, runs and the catalogue on the terminal."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from veribench.core.schema import Run
from veribench.utils.config import presets, registry, torchvision_models
from veribench.utils.plan import Plan
from veribench.utils.reports import tables
from veribench.utils.reports.text import counted, duration, one_line, size

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

STYLES = {
    **dict.fromkeys(["PASS", "run", "faster", "fixed"], "green"),
    **dict.fromkeys(["FAIL", "slower", "newly_failing", "newly_skipped"], "bold red"),
    **dict.fromkeys(["SKIP", "warning", "inconclusive", "missing", "not_comparable"], "yellow"),
}
TAIL_LINES_SHOWN = 6
WIDE = 10_000
SHARED_COLUMNS = ("Device", "Checked by", "Precision", "Framework", "Model", "Metric", "Machine")
LEAST_NEEDED = ("What", "Compile s", "Allocator MB", "Host MB", "Weights MB", "p95 ms", "CV %", "Before", "After")


def make_console(stderr: bool = False) -> Console:
    """Takes nothing in a string for markup. In a pipe or a log, it wraps no line."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = WIDE
    return console


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(one_line(text), style), soft_wrap=True)


def narrowed(table: tables.Table, width: int) -> tuple[tables.Table, list[str]]:
    """To fit a terminal: what every row shares becomes a remark, and then the least needed columns go."""
    columns = {name: [row[index] for row in table.rows] for index, name in enumerate(table.header)}

    def too_wide() -> bool:
        return sum(2 + max(map(len, [name, *cells])) for name, cells in columns.items()) - 2 > width

    shared, dropped = [], []
    for name in SHARED_COLUMNS:
        if too_wide() and len(values := set(columns.get(name, ())) - {""}) == 1:
            shared.append(f"{name.lower()}: {values.pop()}")
            del columns[name]
    for name in LEAST_NEEDED:
        if too_wide() and name in columns:
            dropped.append(name)
            del columns[name]
    remarks = shared + [f"no room for {', '.join(dropped)}"] * bool(dropped)
    return replace(table, header=list(columns), rows=list(map(list, zip(*columns.values(), strict=True)))), remarks


def print_table(console: Console, table: tables.Table) -> None:
    table, remarks = narrowed(table, console.width)
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.header:
        # On a narrow terminal, names fold and figures stay whole.
        numeric = name in table.numeric
        width = max(len(row[table.header.index(name)]) for row in table.rows) if numeric else None
        drawn.add_column(Text(name), justify="right" if numeric else "left", overflow="fold", min_width=width)
    for row in table.rows:
        drawn.add_row(*(Text(one_line(cell), STYLES.get(cell, "")) for cell in row))
    console.print()
    if table.title:
        say(console, table.title, "bold")
    if remarks:
        say(console, "; ".join(remarks), "dim")
    console.print(drawn)


def print_note(console: Console, kind: str, text: str) -> None:
    if not (console.is_terminal or console.quiet):  # Rich takes a second over the 10,000 lines of a large plan
        print(kind, one_line(text), file=console.file, flush=True)
        return
    console.print(Text.assemble((kind, STYLES.get(kind, "bold")), " ", one_line(text)), soft_wrap=True)


def print_run(console: Console, run: Run, run_file: Path) -> None:
    for table in tables.result_tables(run.results):
        print_table(console, table)
    if footnote := tables.footnote(run.results):
        say(console, footnote, "dim")
    from veribench.utils.reports import answer  # its statistics are slow to import

    for ranked, lines in answer.sections(run):
        print_table(console, ranked) if ranked else console.print()
        for line in lines:
            say(console, line)
    console.print()
    for kind, text in answer.finding_lines(run):
        print_note(console, f"{kind}:", text)
    logs = {result.reason: result for result in reversed(run.results) if result.log_tail}
    for kind, which, text in tables.notes(run):
        print_note(console, kind, f"{which}: {text}")
        if kind == "FAIL" and (failed := logs.get(text)):
            for line in (failed.log_tail or "").splitlines()[-TAIL_LINES_SHOWN:]:
                say(console, f"    {line[:200]}", "dim")
            say(console, f"    Full log: {run_file.parent / (failed.log or '')}", "dim")
    say(console, f"{tables.tally(run)}. Saved as {run_file}, with .html, .csv and .md beside it.", "bold")


def print_outlook(console: Console, plan: Plan) -> None:
    say(console, tables.system_line(plan.system), "dim")
    for warning in plan.system.warnings:
        print_note(console, "warning", warning)
    skipped = sum(bool(cell.skip) for cell in plan.cells)
    parts = [f"{counted(len(plan.cells) - skipped, 'cell')} to measure" + f", {skipped:,} skipped" * bool(skipped)]
    if plan.estimate_s:
        parts.append(f"roughly {duration(plan.estimate_s)}")
    total = sum(download.size_gb or 0 for download in plan.downloads)
    unsized = "at least " * any(download.size_gb is None for download in plan.downloads)
    parts.append(f"{unsized}{size(total)} to download" if plan.downloads else "nothing to download")
    say(console, "; ".join(parts) + ".")


def print_plan(console: Console, plan: Plan, with_config: bool = False) -> None:
    if with_config:
        import yaml

        say(console, "# The resolved config", "bold")
        for line in yaml.safe_dump(plan.config, default_flow_style=None, sort_keys=False, allow_unicode=True).split(
            "\n"
        ):
            say(console, line)
    print_outlook(console, plan)
    console.print()
    for cell in plan.cells:
        remark = cell.skip or "; ".join(cell.warnings)
        print_note(
            console,
            "SKIP" if cell.skip else "run",
            f"{' ' * (not cell.skip)}{cell.id}" + f": {remark}" * bool(remark),
        )
    if plan.downloads:
        console.print()
    for download in plan.downloads:
        say(
            console,
            f"Would download {download.name} ({size(download.size_gb) if download.size_gb else 'size unknown'})",
        )


def print_catalogue(console: Console) -> None:
    models = registry().models | {
        entry["model"]: torchvision_models()[entry["model"]]
        for entry in presets()["full"]["models"]
        if entry["model"] in torchvision_models() and entry["model"] not in registry().models
    }
    rows: list[Sequence[str]] = []
    for name, workload in registry().workloads.items():
        members = [label for label, model in models.items() if model.use_case == name] or [
            "any classifier" if name == "training" else "your own"
        ]
        flags = " ".join(f"--{param}" for param in {p: 0 for fw in workload.frameworks for p in workload.params_on(fw)})
        rows.append([name, workload.summary, " ".join(workload.frameworks), ", ".join(members), flags])
    header = ["Workload", "What", "Frameworks", "Models", "--script-args"]
    print_table(console, tables.Table("", header, [list(row) for row in rows], set()))
    console.print()
    for name, members in registry().groups.items():
        say(console, f"Group {name}: {', '.join(members)}")
    for name, preset in presets().items():
        say(console, f"Preset {name}: {preset['summary']}")
    say(console, f"Variants: {', '.join(registry().variants)}")
    say(console, "--model also takes any torchvision or Ultralytics name, a Hugging Face id, an Ollama name:tag,")
    say(console, "module:callable, a model folder, or a PyTorch, ONNX, GGUF or ComfyUI workflow file.")
