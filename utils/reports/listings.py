"""Print what is shown before anything is measured: a run's plan, and the catalogue of workloads and models."""

from collections.abc import Sequence

from veribench.core.common.formatting import format_duration, format_size, pluralize
from veribench.core.schema.tuning import tune_seconds
from veribench.utils.config import presets, registry, torchvision_models
from veribench.utils.models.file_kinds import file_endings
from veribench.utils.planning.plan import Plan
from veribench.utils.reports import labels
from veribench.utils.reports.document import Table
from veribench.utils.reports.serving import describe_planned_traffic
from veribench.utils.reports.terminal import print_line, print_note, print_table, print_unused_gpus

from rich.console import Console


def print_plan_summary(console: Console, plan: Plan) -> None:
    """Print a summary of the plan: the system, the number of cells, the estimated time and the downloads."""
    print_unused_gpus(console, plan.system)
    print_line(console, labels.system_line(plan.system), "dim")
    for warning in plan.system.warnings:
        print_note(console, "warning", warning)
    skipped = sum(bool(cell.skip) for cell in plan.cells)
    measured = f"{pluralize(len(plan.cells) - skipped, 'cell')} to measure"
    parts = [f"{measured}, {skipped:,} skipped" if skipped else measured]
    if plan.tuning:
        parts = [f"{pluralize(len(plan.cells), 'candidate')} to search, within {tune_seconds(plan.config):g} s"]
    elif plan.estimate_s:
        live_pairs = ", then any live pairs" if plan.config.get("settle") else ""
        after = " after the download" if plan.downloads else ""
        parts.append(f"roughly {format_duration(plan.estimate_s)}{after} ({_source_of_estimate(plan)}){live_pairs}")
    elif plan.estimate_s is None:
        parts.append("how long that takes is not known yet")
    total_gb = sum(download.size_gb or 0 for download in plan.downloads)
    at_least = "at least " if any(download.size_gb is None for download in plan.downloads) else ""
    parts.append(f"{at_least}{format_size(total_gb)} to download" if plan.downloads else "nothing to download")
    print_line(console, "; ".join(parts) + ".")
    data_notes = dict.fromkeys(note for cell in plan.cells if not cell.skip for note in cell.data_notes)
    for line in (*data_notes, *describe_planned_traffic(plan.cells), *(plan.tuning.notes if plan.tuning else ())):
        print_line(console, line)


def _source_of_estimate(plan: Plan) -> str:
    has_run_before = [cell.has_run_before for cell in plan.cells if not cell.skip]
    if all(has_run_before):
        return "from earlier runs here"
    return "in part from earlier runs here" if any(has_run_before) else "from the size of the work"


def print_plan(console: Console, plan: Plan, with_config: bool = False) -> None:
    """Print the plan's summary, every cell and every download. `with_config` adds the resolved config first."""
    if with_config:
        import yaml

        print_line(console, "# The resolved config", "bold")
        config = yaml.safe_dump(plan.config, default_flow_style=None, sort_keys=False, allow_unicode=True)
        for line in config.split("\n"):
            print_line(console, line)
    print_plan_summary(console, plan)
    if plan.tuning:
        from veribench.utils.reports.tuning import space_table  # slow to import

        print_table(console, space_table(plan.cells, plan.tuning))
    console.print()
    for cell in [] if plan.tuning else plan.cells:
        remark = cell.skip or "; ".join(cell.warnings)
        line = f"{cell.id}: {remark}" if remark else cell.id
        if cell.skip:
            print_note(console, "SKIP", line)
        else:
            print_note(console, "run", f" {line}")
    if plan.downloads:
        console.print()
    for download in plan.downloads:
        print_line(
            console,
            f"Would download {download.name} ({format_size(download.size_gb) if download.size_gb else 'size unknown'})",
        )
    print_unused_gpus(console, plan.system)


def print_catalogue(console: Console) -> None:
    """Print the workloads, models, groups, presets and variants that can be named, and any broken backends."""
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
        flags = " ".join(
            f"--{param}" for param in {p: 0 for fw in workload.frameworks for p in workload.backend_params(fw)}
        )
        rows.append([name, workload.summary, " ".join(workload.frameworks), ", ".join(members), flags])
    header = ["Workload", "What", "Frameworks", "Models", "--script-args"]
    print_table(console, Table("", header, [list(row) for row in rows], set()))
    console.print()
    for name, members in registry().groups.items():
        print_line(console, f"Group {name}: {', '.join(members)}")
    for name, preset in presets().items():
        print_line(console, f"Preset {name}: {preset['summary']}")
    print_line(console, f"Variants: {', '.join(registry().variants)}")
    print_line(
        console, "--model also takes any torchvision or Ultralytics name, a Hugging Face id, an Ollama name:tag,"
    )
    print_line(console, f"module:callable, a model folder, or a file: {' '.join(file_endings())}")
    for cause in registry().broken_backends.values():
        print_note(console, "warning", cause)
