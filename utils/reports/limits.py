"""Report how close each cell comes to its hardware's ceilings, as a table, sentences and a roofline chart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from veribench.core.analysis.metrics.readings import reported_value
from veribench.core.analysis.metrics.roofline import NEAR_PERCENT, bound_of, main_work, peak_gflops, utilization
from veribench.core.analysis.ranking.rankings import Ranking, has_valid_timings
from veribench.core.common.notices import WarningKind
from veribench.core.schema import Result
from veribench.core.schema.profile import Ceilings, Work
from veribench.utils.reports.document import Chart, Mark, Table
from veribench.utils.reports.labels import label_rows, labeller_for, short_name
from veribench.utils.reports.tables import make_table
from veribench.utils.reports.text import first_few, format_number

MAX_EXPLAINED = 6
GOOD_PERCENT = 60  # From this share of a ceiling on, better kernels have little left to gain.
COLUMNS = {
    "GFLOP/sample": "gflop_per_sample",
    "Compute %": "peak_compute_percent",
    "Bandwidth %": "peak_bandwidth_percent",
    "CPU ms": "cpu_time_ms",
}
LLM_NOTE = "For a language model, Compute is that of the prefill, and Bandwidth and Bound are those of decoding."
OVER_COMPUTE = (
    "A runtime can pass 100% of the compute ceiling by doing fewer multiplications than are counted, as Winograd "
    "convolutions do, or with a better kernel than the one that measured the ceiling."
)
OVER_BANDWIDTH = "A cell can pass 100% of the memory bandwidth when its weights or activations fit in the cache."


def _counted(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.work and has_valid_timings(result)]


def limits_table(results: Sequence[Result]) -> Table | None:
    """Return the table of each counted cell's work and shares of the ceilings, or None if no cell was counted."""
    counted = _counted(results)
    left_out = [short_name(result) for result in results if not result.work and has_valid_timings(result)]
    notes = [*_notes(counted), *([f"The work could not be counted for {first_few(left_out, 3)}."] if left_out else [])]
    rows = [
        labels
        | {"Batch": str(result.batch_size or "")}
        | {title: format_number(reported_value(result, metric)) for title, metric in COLUMNS.items()}
        | {"Bound": result.bound or ""}
        for result, labels in zip(counted, label_rows(counted), strict=True)
    ]
    return make_table("how close to the hardware's limits", rows, {"Batch", *COLUMNS}, notes) if rows else None


def _notes(results: Sequence[Result]) -> Iterator[str]:
    yield from dict.fromkeys(_describe_ceilings(result, result.ceilings) for result in results if result.ceilings)
    if any(work.phase != "call" for result in results for work in result.work or ()):
        yield LLM_NOTE
    for metric, note in {"peak_compute_percent": OVER_COMPUTE, "peak_bandwidth_percent": OVER_BANDWIDTH}.items():
        if any(result.metrics.get(metric, 0) > 100 and not _has_doubtful_ceilings(result) for result in results):
            yield note


def _has_doubtful_ceilings(result: Result) -> bool:
    return bool(result.ceilings and result.ceilings.was_busy)


def _device_name(result: Result) -> str:
    threads = result.ran.threads if result.ran.device == "cpu" else None
    return (
        f"{result.ran.device} with {threads} thread{'s' if threads > 1 else ''}" if threads else str(result.ran.device)
    )


def _describe_ceilings(result: Result, ceilings: Ceilings) -> str:
    rates = ", ".join(f"{format_number(rate)} in {name}" for name, rate in ceilings.gflops.items())
    busy = " The machine was busy then, so they may be too low." if ceilings.was_busy else ""
    bandwidth = format_number(ceilings.gb_per_s)
    return f"The ceilings measured on {_device_name(result)} are {bandwidth} GB/s, and GFLOP/s of {rates}.{busy}"


def limit_sentences(results: Iterable[Result], rankings: Sequence[Ranking] = ()) -> list[str]:
    """Return a sentence on what limits each ranking's leaders and each cell that is not ranked."""
    ranked = {place.result.id for ranking in rankings for place in (*ranking.places, *ranking.rejected)}
    leaders = {lead.leader.id for ranking in rankings for lead in ranking.leads}
    chosen = [result for result in _counted(results) if result.bound and result.id not in ranked - leaders]
    return [f"{short_name(result)}: {explain_bound(result)}" for result in chosen[:MAX_EXPLAINED]]


def explain_bound(result: Result) -> str:
    """Return what limits a cell that has a `bound`, with the next step."""
    work, ceilings = main_work(result), result.ceilings
    assert work and ceilings
    sentence = _explain(result, work, ceilings)
    for prefill in (each for each in result.work or () if each.phase == "prefill"):
        if (percent := utilization(prefill, ceilings).compute) is not None:
            sentence += f" The prefill reaches {percent:.0f}% of the compute ceiling."
    return sentence


def _explain(result: Result, work: Work, ceilings: Ceilings) -> str:
    compute, bandwidth = (share or 0 for share in utilization(work, ceilings))
    is_decoding, bound = work.phase == "decode", bound_of(work, ceilings)
    subject = "Decoding" if is_decoding else "It"
    if _has_doubtful_ceilings(result) and max(compute, bandwidth) > 100:
        return f"{subject} passes ceilings that were measured on a busy machine. Measure it again on an idle one."
    if bound == "overhead":
        shares = (
            f"{subject} uses only {compute:.2g}% of the compute ceiling and {bandwidth:.2g}% of the memory bandwidth"
        )
        if result.warning_text(WarningKind.BUSY_CPU):
            return f"{shares}, but other processes were running. Measure it again on an idle machine."
        others = (
            "--variant compile or llama.cpp" if is_decoding else "--variant compile or a runtime that fuses operators"
        )
        advice = (
            f"Try a larger batch, or {others}"
            if (result.framework, result.variant) == ("pytorch", "eager")
            else "Try a larger batch"
        )
        if result.ran.server:
            advice = (
                "Try other values of --flash_attention, --kv_cache and --threads, or a larger batch"
                if result.framework == "llamacpp"
                else "Try a smaller quantization"
            )
        return f"{shares}, so overhead or slow kernels take most of its time. {advice}."
    if bound == "memory":
        reads = f"{subject} {'reads' if is_decoding else 'moves'} {bandwidth:.0f}% of the memory bandwidth"
        if bandwidth > 100:
            return f"{reads}, since much of its data fits in the cache. A narrower precision would move fewer bytes."
        fusing = " or fused operators" if (work.operators or 0) > 1 else ""
        fewer_bytes = "smaller weights" if is_decoding else f"a narrower precision{fusing}"
        if bandwidth >= GOOD_PERCENT:
            return f"{reads}, so only {fewer_bytes} will speed it up."
        return f"{reads}, so {fewer_bytes} would speed it up, and so might another runtime."
    reaches = f"{subject} reaches {compute:.0f}% of the compute ceiling"
    if compute > 100:
        reaches += ", since its runtime has better kernels or saves multiplications"
    if compute >= GOOD_PERCENT:
        return f"{reaches}, so only a narrower precision or a smaller model will speed it up."
    room = "far from" if compute < NEAR_PERCENT else "short of"
    return f"{reaches}. Arithmetic limits it, but it is {room} the ceiling, so try another runtime or precision."


def roofline_charts(results: Iterable[Result]) -> list[Chart]:
    """Return a roofline for each device, with a point for each cell whose FLOPs and bytes were both counted."""
    by_device: defaultdict[str, list[tuple[Result, Work, Ceilings]]] = defaultdict(list)
    for result in _counted(results):
        work = main_work(result)
        if result.ceilings and work and work.ms and work.gb and peak_gflops(work, result.ceilings):
            by_device[_device_name(result)].append((result, work, result.ceilings))
    return [_roofline(device, cells) for device, cells in by_device.items()]


def _roofline(device: str, cells: list[tuple[Result, Work, Ceilings]]) -> Chart:
    """Return a chart of speed against arithmetic intensity, under the roof of each main number type of the cells."""
    label = labeller_for([result for result, _, _ in cells])
    marks = [
        Mark(
            label(result),
            work.total_gflop / (work.gb or 1),
            1000 * work.total_gflop / (work.ms or 1),
        )
        for result, work, _ in cells
    ]
    ceilings = cells[-1][2]
    main_types = {max(work.gflop, key=work.gflop.__getitem__) for _, work, _ in cells}
    peaks = {name: rate for name, rate in ceilings.gflops.items() if name in main_types or name == "fp32"}
    ridges = {name: rate / ceilings.gb_per_s for name, rate in peaks.items()}
    positions = [*ridges.values(), *(mark.position for mark in marks)]
    left, right = min(positions) / 3, max(positions) * 3
    roofs = {
        name: [(left, left * ceilings.gb_per_s), (ridges[name], rate), (right, rate)] for name, rate in peaks.items()
    }
    return Chart("points", f"Roofline of {device}", "GFLOP/s", marks, "FLOP per byte", "log", roofs=roofs)
