"""Write the model card that goes with an exported model. It holds no local path."""

import re
from collections.abc import Sequence

from veribench.core.analysis.metrics.budgets import budget_breaches
from veribench.core.analysis.metrics.definitions import QUALITY_METRICS
from veribench.core.analysis.metrics.readings import reported_headline, typical_latency_ms
from veribench.core.analysis.quality.assessment import describe_quality
from veribench.core.analysis.ranking.rankings import RankedCell
from veribench.core.common.formatting import pluralize
from veribench.core.schema import Result, Run
from veribench.core.schema.replies import ExportReport
from veribench.utils.models.file_kinds import LIVE_SUFFIX
from veribench.utils.options.script_args import join_words
from veribench.utils.reports import quality
from veribench.utils.reports.export_choice import ExportChoice
from veribench.utils.reports.input_shapes import describe_batches, list_inputs
from veribench.utils.reports.labels import run_name, short_name, system_line
from veribench.utils.reports.private_paths import without_folders
from veribench.utils.reports.reproduce import reproduce_flags
from veribench.utils.reports.tables import CHECK_LEVEL_NAMES
from veribench.utils.reports.text import (
    escape_markdown,
    first_few,
    format_number,
    format_speed_up,
    markdown_code,
    markdown_table,
)

MODEL_CARD = "README.md"
NOTICEABLE_SLOWDOWN = 1.05


def render_model_card(place: RankedCell, choice: ExportChoice, exported: ExportReport, files: Sequence[str]) -> str:
    """Return the model card for the winner at `place`, as Markdown. `files` are the names of the exported files."""
    result, run = place.result, choice.run
    facts = _speed_and_quality(place) | {
        "Recipe": result.recipe and quality.describe_recipe(result.recipe),
        "Files": ", ".join(files) or "none: the lines below rebuild it",
        "Inputs": exported.axes,
        "Machine": system_line(run.system),
        "Device": result.ran.device_name,
        "Run": run_name(run),
        "Too close to call": first_few(list(map(short_name, choice.rivals)), 5) or None,
    }
    parts = [
        f"# {escape_markdown(short_name(result))}",
        markdown_table(
            ["What", "Value"], [[name, text] for name, text in facts.items() if isinstance(text, str)], set()
        ),
    ]
    notes = [*choice.ruled_out_sentences(), *(f"{text}." for text in result.warnings)]
    if remarks := [*deployment_notes(exported, result, run), *map(without_folders, notes)]:
        parts.append("\n".join(f"- {escape_markdown(line)}" for line in remarks))
    if exported.lines:
        parts += ["## Running it", "From inside this folder:", markdown_code(exported.lines).rstrip()]
    if exported.checked:
        parts += ["## Checked in a fresh process", "\n".join(f"- {escape_markdown(line)}" for line in exported.checked)]
    if not result.spec.source.endswith(LIVE_SUFFIX):
        parts += ["## Measuring it again", markdown_code([reproduce_command(result)])]
    return "\n\n".join(parts) + "\n"


def lists_file(text: str, name: str) -> bool:
    """Return whether `text` is a model card that lists the file `name`. A model card counts as listing itself."""
    rows = dict(re.findall(r"^\| (Speed|Timed on|Files|Machine|Run) \| (.*) \|$", text, re.MULTILINE))
    return len(rows) == 5 and (name == MODEL_CARD or f", {escape_markdown(name)}, " in f", {rows['Files']}, ")


def reproduce_command(result: Result) -> str:
    """Return the command that measures the cell again, without private folders."""
    return join_words(["veribench", *map(without_folders, reproduce_flags(result))])


def _speed_and_quality(place: RankedCell) -> dict[str, object]:
    """Return the model card's rows about speed and quality. A row that does not apply is None."""
    result, scored = place.result, place.result.quality
    metrics = [
        f"{name} {quality.format_quality_metric(name, result.metrics[name])}"
        for name in QUALITY_METRICS
        if name in result.metrics
    ]
    parity = next((check.detail for check in result.checks if check.name.startswith("parity")), None)
    threads = f", on {pluralize(result.ran.threads, 'thread')}" if result.ran.threads else ""
    batches = f"{describe_batches(result)}: " if result.batches else ""
    rate = f"{format_number(reported_headline(result))} {result.headline.unit} and"
    if result.spec.is_paced:
        missed = format_number(result.metrics.get("missed_deadlines_percent"))
        rate = f"At {result.spec.rate:g} calls a second, with {missed}% of deadlines missed:"
    if scored:
        verdict = f"{scored.verdict}: {describe_quality(scored)}"
    else:
        verdict = f"not scored on data; checked by {CHECK_LEVEL_NAMES[result.check_level]}"
    return {
        "Speed": f"{rate} {format_number(typical_latency_ms(result))} ms, from the rounds' medians",
        "Timed on": f"{batches}{list_inputs(result) or f'batch {result.batch_size}'}{threads}",
        "Speed-up": format_speed_up(place.speed_up) or None,
        "Quality": verdict,
        "Scores": ", ".join(metrics) if scored and metrics else None,
        "Parity": None if result.spec.data else parity,
    }


def deployment_notes(exported: ExportReport, result: Result, run: Run) -> list[str]:
    """Return what someone who deploys the export must know: its notes, its fixed axes and its speed."""
    remarks = list(exported.notes)
    if exported.fixed:
        axes = f"{' and '.join(exported.fixed)} {'axes' if len(exported.fixed) > 1 else 'axis'}"
        remarks.append(f"The {axes} could not be made dynamic. The model takes {exported.axes}.")
    if exported.exported_ms and exported.benchmarked_ms:
        slowdown = exported.exported_ms / exported.benchmarked_ms
        exported_ms, benchmarked_ms = format_number(exported.exported_ms), format_number(exported.benchmarked_ms)
        remark = (
            f"The exported model runs at {format_number(1 / slowdown)} times the speed of the benchmarked model "
            f"({exported_ms} ms a call against {benchmarked_ms} ms, timed alternately)."
        )
        if slowdown > NOTICEABLE_SLOWDOWN:
            remark += f" Its dynamic axes and default loading add {slowdown - 1:.0%} to each call."
            if missed := _limit_missed(result, run.config.get("max_latency_ms"), slowdown):
                remark += f" At that speed it misses {missed}. Fix its input shapes as you load it."
        remarks.append(remark)
    return remarks


def _limit_missed(result: Result, max_latency_ms: float | None, slowdown: float) -> str | None:
    """Return a limit on its speed that the cell would miss if each call took that many times as long."""
    slowed = {name: value * slowdown for name, value in result.metrics.items() if name.startswith("latency_")}
    slowed |= {name: result.metrics[name] / slowdown for name in ["throughput"] if name in result.metrics}
    for breach in budget_breaches(result.model_copy(update={"metrics": slowed})):
        return f"--budget {breach.metric}={breach.limit:g}"
    is_too_slow = max_latency_ms and (typical_latency_ms(result) or 0) * slowdown > max_latency_ms
    return f"--max-latency-ms {max_latency_ms:g}" if is_too_slow else None
