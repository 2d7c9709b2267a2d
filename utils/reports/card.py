"""The card that goes with an exported model. It holds no local path."""

from collections.abc import Sequence

from veribench.core.analysis.assessment import told
from veribench.core.analysis.definitions import OF_QUALITY
from veribench.core.analysis.ranking import Place, is_undecided, rankings_of
from veribench.core.analysis.readings import headline_of, typical_latency_ms
from veribench.core.quantities import counted
from veribench.core.schema import Result, Run
from veribench.core.shipment import Shipment
from veribench.utils.catalog.file_kinds import LIVE_SUFFIX
from veribench.utils.options.shell import join
from veribench.utils.reports import quality
from veribench.utils.reports.input_shapes import inputs_in_full
from veribench.utils.reports.paths import without_folders
from veribench.utils.reports.reproduce import flags_of
from veribench.utils.reports.tables import LEVELS, run_name, short_name, system_line
from veribench.utils.reports.text import first_few, markdown, markdown_code, markdown_table, number, speed_up

NOTICEABLE = 1.05


def card(place: Place, run: Run, shipment: Shipment, files: Sequence[str]) -> str:
    result = place.result
    facts = _figures(place) | {
        "Recipe": result.recipe and quality.recipe_in_words(result.recipe),
        "Files": ", ".join(files) or "none: the lines below rebuild it",
        "Inputs": shipment.axes,
        "Machine": system_line(run.system),
        "Device": result.ran.device_name,
        "Run": run_name(run),
        "Too close to call": _rivals(result, run),
    }
    parts = [
        f"# {markdown(short_name(result))}",
        markdown_table(
            ["What", "Value"], [[name, text] for name, text in facts.items() if isinstance(text, str)], set()
        ),
    ]
    if remarks := [*remarks_on(result, shipment), *(f"{without_folders(text)}." for text in result.warnings)]:
        parts.append("\n".join(f"- {markdown(line)}" for line in remarks))
    if shipment.lines:
        parts += ["## Running it", "From inside this folder:", markdown_code(shipment.lines).rstrip()]
    if shipment.checked:
        parts += ["## Checked in a fresh process", "\n".join(f"- {markdown(line)}" for line in shipment.checked)]
    if not result.spec.source.endswith(LIVE_SUFFIX):
        parts += ["## Measuring it again", markdown_code([command_of(result)])]
    return "\n\n".join(parts) + "\n"


def _rivals(result: Result, run: Run) -> str | None:
    leads = (lead for ranking in rankings_of(run) for lead in ranking.leads[-1:] if lead.leader.id == result.id)
    return first_few([short_name(rival) for lead in leads for rival in lead.too_close], 5) or None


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


def remarks_on(result: Result, shipment: Shipment) -> list[str]:
    """What the person who ships it must know."""
    remarks = list(shipment.notes)
    if is_undecided(result) and result.quality:
        why = quality.what_would_decide(result, result.quality)
        remarks.append(f"Its quality is undecided, and nothing else was left: {why}.")
    if shipment.fixed:
        remarks.append(f"An open {' or '.join(shipment.fixed)} axis could not be had. It takes {shipment.axes}.")
    if shipment.shipped_ms and shipment.timed_ms:
        ratio = shipment.shipped_ms / shipment.timed_ms
        shipped, timed = number(shipment.shipped_ms), number(shipment.timed_ms)
        speeds = f"As shipped, a call takes {shipped} ms, against {timed} ms as it was timed"
        cost = f": open axes and plain loading cost {ratio - 1:.0%}" if ratio > NOTICEABLE else ""
        remarks.append(f"{speeds}, measured in turn{cost}.")
    return remarks
