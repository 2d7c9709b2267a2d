"""The ranking, the profile and the findings, as tables and sentences."""

from collections import defaultdict
from collections.abc import Sequence

from veribench.core.analysis.ranking import Place, Ranking, is_undecided, rankings
from veribench.core.analysis.readings import typical_latency_ms
from veribench.core.schema import Finding, Result, Run
from veribench.utils.reports.quality import judged_columns
from veribench.utils.reports.tables import Table, labels_of, short_name, table_of
from veribench.utils.reports.text import first_few, number, speed_up

Section = tuple[Table | None, list[str]]


def ranking_sections(results: Sequence[Result], limit: float | None = None) -> list[Section]:
    return [(_ranking_table(ranking), _verdict(ranking, limit)) for ranking in rankings(results, limit)]


LAUNCHES = "An operator on the device shows the time to launch it. A copy to the host waits for all before it."


def sections(run: Run) -> list[Section]:
    profiles = [_profile(result) for result in run.results if result.profile]
    return ranking_sections(run.results, run.config.get("max_latency_ms")) + profiles


def _megabytes(result: Result, *names: str) -> str:
    return next((number(1000 * result.metrics[name]) for name in names if name in result.metrics), "")


def _ranking_table(ranking: Ranking) -> Table | None:
    if all(place.rank == 1 and not place.tied for place in ranking.places) and not ranking.rejected:
        return None  # one cell at each batch size
    places = [*ranking.places, *ranking.rejected]
    results = [place.result for place in places]
    rows = [
        {"Batch": str(place.result.batch_size or ""), "Rank": _rank(place)}
        | labels_of(place.result)
        | {
            "Median ms": number(typical_latency_ms(place.result)),
            "Speed-up": speed_up(place.speed_up),
        }
        | judged
        | _costs(place.result)
        for place, judged in zip(places, judged_columns(results), strict=True)
    ]
    is_judged = any(
        result.spec.reference or (result.quality and result.quality.verdict == "reference") for result in results
    )
    baseline = "the reference" if is_judged else "the first eager fp32 cell"
    numeric = rows[0].keys() - {*labels_of(results[0]), "Quality"}
    return table_of(f"{ranking.model}: ranked, against {baseline} (= is a tie)", rows, numeric)


def _rank(place: Place) -> str:
    return f"={place.rank}" if place.tied else str(place.rank or "rejected")


def _costs(result: Result) -> dict[str, str]:
    error = None if result.spec.data else result.metrics.get("parity_relative_error")
    return {
        "Parity error": "" if error is None else f"{error:.2g}",
        "Host MB": _megabytes(result, "peak_host_memory_gb"),
        "Device MB": _megabytes(result, "peak_device_memory_gb", "peak_allocator_memory_gb"),
        "Weights MB": _megabytes(result, "weights_gb", "disk_gb"),
        "Compile s": number(result.metrics.get("compile_s")),
    }


def _winners(results: Sequence[Result], figure: str) -> str:
    winner, *tied = map(short_name, results[:5])
    return f"{winner}, {figure}; a tie with {first_few(tied, 3)}" if tied else f"{winner}, {figure}"


def _verdict(ranking: Ranking, limit: float | None) -> list[str]:
    if not ranking.places:
        return [f"Every cell of {ranking.model} lost too much quality."]
    if not ranking.for_latency:
        advice = f"To make that a FAIL, give --budget latency_p50_ms={limit:g}."
        return [f"No cell of {ranking.model} has a median latency within {limit:g} ms. {advice}"]
    within = f" within {limit:g} ms" if limit else ""
    quickest, fastest = ranking.for_latency[0], ranking.for_throughput[0]
    rate = f"{number(fastest.headline_value)} {fastest.headline.unit}"
    lines = [
        f"Best latency: {_winners(ranking.for_latency, number(typical_latency_ms(quickest)) + ' ms')}.",
        f"Best throughput{within}: {_winners(ranking.for_throughput, rate)}.",
    ]
    if ranking.flattens_at:
        lines.append(f"Throughput flattens at batch {ranking.flattens_at}.")
    elif ranking.still_rises:
        lines.append("Throughput still rises at the largest batch measured.")
    if is_undecided(fastest):
        lines.append("No cell is shown to keep the quality, so these are the best of the undecided.")
    elif any(is_undecided(place.result) for place in ranking.places):
        lines.append("A cell whose quality is undecided does not win.")
    files = (file for file in dict.fromkeys([quickest.model_file, fastest.model_file]) if file)
    return lines + [f"Winning file: {file} (--export DIR makes a copy to ship)" for file in files]


def _profile(result: Result) -> Section:
    profile = result.profile
    assert profile
    rows = [
        {"Operator": each.name[:80], "ms": number(each.ms), "Share": f"{each.share:.0%}", "Calls": str(each.calls)}
        for each in profile.operators[:5]
    ]
    parts = {"copy-in": profile.copy_in_ms, "compute": profile.compute_ms, "copy-out": profile.copy_out_ms}
    line = ", ".join(f"{name} {number(ms)} ms" for name, ms in parts.items() if ms is not None)
    trace = [f"Trace: {result.artifacts['trace']}"] if "trace" in result.artifacts else []
    caveat = [LAUNCHES] if profile.times_launches else []
    table = table_of(f"profile of {short_name(result)}", rows, {"ms", "Share", "Calls"}) if rows else None
    return table, [*caveat, f"{line}.", *trace]


def finding_lines(run: Run) -> list[tuple[str, str]]:
    """Each kind once, with its first cell as the evidence."""
    by_kind: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in run.findings:
        by_kind[finding.kind].append(finding)
    names = {result.id: short_name(result) for result in run.results}
    lines = []
    for kind, (first, *rest) in by_kind.items():
        more = f" (and {len(rest)} more)" if rest else ""
        lines.append((kind, f"{names.get(first.id, first.id)}: {first.evidence}{more}. Next: {first.next_step}."))
    return lines
