"""The ranking, the profile and the findings, as tables and sentences."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from veribench.core.analysis.metrics.readings import figure_of, typical_latency_ms
from veribench.core.analysis.ranking.gaps import TIE_WITHIN_PERCENT
from veribench.core.analysis.ranking.rankings import Place, Ranking
from veribench.core.schema import Finding, Result, Run
from veribench.core.schema.run import Duel
from veribench.utils.reports.quality import judged_columns
from veribench.utils.reports.tables import Table, labels_of, name_without_batch, noise_warning, short_name, table_of
from veribench.utils.reports.text import first_few, number, speed_up

Section = tuple[Table | None, list[str]]

LAUNCHES = "An operator on the device shows the time to launch it. A copy to the host waits for all before it."


def profiles(results: Iterable[Result]) -> list[Section]:
    return [_profile(result) for result in results if result.profile]


def _megabytes(result: Result, *names: str) -> str:
    return next((number(1000 * (figure_of(result, name) or 0)) for name in names if name in result.metrics), "")


def ranking_table(ranking: Ranking, duels: Sequence[Duel] = ()) -> Table | None:
    if len({place.result.batch_size for place in ranking.places}) == len(ranking.places) and not ranking.rejected:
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
    numeric = rows[0].keys() - {*labels_of(results[0]), "Quality"}
    return table_of(f"{ranking.model}: ranked by median speed", rows, numeric, _legend(ranking, duels))


def _rank(place: Place) -> str:
    if place.lowest_rank:
        return f"{place.rank}-{place.lowest_rank}"
    return f"={place.rank}" if place.tied else str(place.rank or "rejected")


def _legend(ranking: Ranking, duels: Sequence[Duel]) -> list[str | None]:
    results = [place.result for place in ranking.places]
    names = dict.fromkeys(map(name_without_batch, ranking.baselines))
    parts = [f"Speed-up is over {first_few(list(names), 3)}, at the same batch."] if names else []
    if any(place.lowest_rank for place in ranking.places):
        parts.append("A range of ranks is too close to call.")
    if any(place.tied and not place.lowest_rank for place in ranking.places):
        parts.append(f"= is a tie, shown to within {TIE_WITHIN_PERCENT}%.")
    if {duel.first for duel in duels if duel.looks} & {result.id for result in results}:
        parts.append("Ranks follow the live pairs, and the figures are those of the rounds.")
    return [" ".join(parts), noise_warning(results)]


def _costs(result: Result) -> dict[str, str]:
    error = None if result.spec.data else result.metrics.get("parity_relative_error")
    return {
        "Parity error": "" if error is None else f"{error:.2g}",
        "Host MB": _megabytes(result, "peak_host_memory_gb"),
        "Device MB": _megabytes(result, "peak_device_memory_gb", "peak_allocator_memory_gb"),
        "Weights MB": _megabytes(result, "weights_gb", "disk_gb"),
        "Compile s": number(result.metrics.get("compile_s")),
    }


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
