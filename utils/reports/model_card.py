"""The card that goes with an exported model. It holds no local path."""

import re
from collections.abc import Sequence

from veribench.core.analysis.metrics.definitions import OF_QUALITY
from veribench.core.analysis.metrics.readings import headline_of, typical_latency_ms
from veribench.core.analysis.quality.assessment import told
from veribench.core.analysis.ranking.rankings import Place
from veribench.core.common.formatting import counted
from veribench.core.schema import Result
from veribench.core.schema.replies import Shipment
from veribench.utils.models.file_kinds import LIVE_SUFFIX
from veribench.utils.options.script_args import join
from veribench.utils.reports import quality
from veribench.utils.reports.export_choice import ExportChoice
from veribench.utils.reports.input_shapes import inputs_in_full
from veribench.utils.reports.private_paths import without_folders
from veribench.utils.reports.reproduce import flags_of
from veribench.utils.reports.tables import LEVELS, run_name, short_name, system_line
from veribench.utils.reports.text import first_few, markdown, markdown_code, markdown_table, number, speed_up

CARD = "README.md"
NOTICEABLE = 1.05


def card(place: Place, choice: ExportChoice, shipment: Shipment, files: Sequence[str]) -> str:
    """Return the Markdown of the card for a model's winner."""
    result, run = place.result, choice.run
    facts = _figures(place) | {
        "Recipe": result.recipe and quality.recipe_in_words(result.recipe),
        "Files": ", ".join(files) or "none: the lines below rebuild it",
        "Inputs": shipment.axes,
        "Machine": system_line(run.system),
        "Device": result.ran.device_name,
        "Run": run_name(run),
        "Too close to call": first_few(list(map(short_name, choice.rivals)), 5) or None,
    }
    parts = [
        f"# {markdown(short_name(result))}",
        markdown_table(
            ["What", "Value"], [[name, text] for name, text in facts.items() if isinstance(text, str)], set()
        ),
    ]
    notes = [*choice.passed_over(), *(f"{text}." for text in result.warnings)]
    if remarks := [*remarks_on(shipment), *map(without_folders, notes)]:
        parts.append("\n".join(f"- {markdown(line)}" for line in remarks))
    if shipment.lines:
        parts += ["## Running it", "From inside this folder:", markdown_code(shipment.lines).rstrip()]
    if shipment.checked:
        parts += ["## Checked in a fresh process", "\n".join(f"- {markdown(line)}" for line in shipment.checked)]
    if not result.spec.source.endswith(LIVE_SUFFIX):
        parts += ["## Measuring it again", markdown_code([command_of(result)])]
    return "\n\n".join(parts) + "\n"


def lists_file(text: str, name: str) -> bool:
    """Return whether `text` is a card that names the file as one of its export. A card counts as naming itself."""
    rows = dict(re.findall(r"^\| (Speed|Timed on|Files|Machine|Run) \| (.*) \|$", text, re.MULTILINE))
    return len(rows) == 5 and (name == CARD or f", {markdown(name)}, " in f", {rows['Files']}, ")


def command_of(result: Result) -> str:
    reference = ["--reference", result.spec.reference] if result.spec.reference else []
    return join(["veribench", *map(without_folders, flags_of(result) + reference)])


def _figures(place: Place) -> dict[str, object]:
    result, judged = place.result, place.result.quality
    metrics = [f"{name} {quality.figure(name, result.metrics[name])}" for name in OF_QUALITY if name in result.metrics]
    parity = next((check.detail for check in result.checks if check.name.startswith("parity")), None)
    threads = f", on {counted(result.ran.threads, 'thread')}" if result.ran.threads else ""
    rate = f"{number(headline_of(result))} {result.headline.unit}"
    return {
        "Speed": f"{rate} and {number(typical_latency_ms(result))} ms, from the rounds' medians",
        "Timed on": f"{inputs_in_full(result) or f'batch {result.batch_size}'}{threads}",
        "Speed-up": speed_up(place.speed_up),
        "Quality": f"{judged.verdict}: {told(judged)}"
        if judged
        else f"not scored on data; checked by {LEVELS[result.check_level]}",
        "Scores": ", ".join(metrics) if judged and metrics else None,
        "Parity": None if result.spec.data else parity,
    }


def remarks_on(shipment: Shipment) -> list[str]:
    """Return what the person who ships it must know."""
    remarks = list(shipment.notes)
    if shipment.fixed:
        remarks.append(f"An open {' or '.join(shipment.fixed)} axis could not be had. It takes {shipment.axes}.")
    if shipment.shipped_ms and shipment.timed_ms:
        ratio = shipment.shipped_ms / shipment.timed_ms
        shipped, timed = number(shipment.shipped_ms), number(shipment.timed_ms)
        speeds = f"As shipped, a call takes {shipped} ms, against {timed} ms as it was timed"
        cost = f": open axes and plain loading cost {ratio - 1:.0%}" if ratio > NOTICEABLE else ""
        remarks.append(f"{speeds}, measured in turn{cost}.")
    return remarks
