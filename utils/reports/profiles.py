"""Report where a call spends its time, by layer and by operator, and where two cells or two runs differ."""

from collections.abc import Iterator, Sequence

from veribench.core.analysis.metrics.layer_blame import layers_to_blame
from veribench.core.analysis.metrics.layers import LayerChange, compare_layers
from veribench.core.analysis.ranking.rankings import Ranking
from veribench.core.schema import Profile, Result
from veribench.utils.reports.document import Table
from veribench.utils.reports.labels import short_name
from veribench.utils.reports.tables import make_table
from veribench.utils.reports.text import first_few, format_number

ROWS_SHOWN = 5
LAYERS_NAMED = 3
LAUNCH_TIME_NOTE = (
    "An operator on the device shows the time to launch it, not to run it. "
    "A copy to the host includes the wait for all earlier operators."
)


def profile_tables(result: Result) -> list[Table]:
    """Return the tables of a profiled result's slowest layers and operator types. Each adds up to the whole call."""
    profile = result.profile or Profile()
    layers = [
        ({"Layer": layer.name, "Fused with": first_few(layer.fused or [], 3)}, layer.ms)
        for layer in profile.layers or ()
    ]
    operators = [({"Operator": each.name[:80], "Calls": str(each.calls or "")}, each.ms) for each in profile.operators]
    titled = {"layers": layers, "profile": operators}
    return [_slowest(f"{title} of {short_name(result)}", rows) for title, rows in titled.items() if rows]


def _slowest(title: str, rows: list[tuple[dict[str, str], float]]) -> Table:
    """Return a table of the slowest rows, and one more for all the rest."""
    ranked, total = sorted(rows, key=lambda row: -row[1]), sum(ms for _, ms in rows) or 1
    if rest := ranked[ROWS_SHOWN + 1 :] and ranked[ROWS_SHOWN:]:
        name_column, other_column = ranked[0][0]
        ranked[ROWS_SHOWN:] = [({name_column: f"{len(rest):,} others", other_column: ""}, sum(ms for _, ms in rest))]
    columns = [labels | {"ms": format_number(ms), "Share": f"{ms / total:.0%}"} for labels, ms in ranked]
    return make_table(title, columns, {"ms", "Share", "Calls"})


def profile_sentences(result: Result) -> list[str]:
    """Return the lines below a result's profile: the time of each stage from raw sample to output, and the trace."""
    profile = result.profile or Profile()
    stages = {
        "decoding": profile.decode_ms,
        "preprocessing": profile.preprocess_ms,
        "copy-in": profile.copy_in_ms,
        "compute": profile.compute_ms,
        "copy-out": profile.copy_out_ms,
    }
    line = ", ".join(f"{name} {format_number(ms)} ms" for name, ms in stages.items() if ms is not None)
    trace = [f"Trace: {result.artifacts['trace']}"] if "trace" in result.artifacts else []
    return [*([LAUNCH_TIME_NOTE] if profile.times_launches else []), f"{line}.", *trace]


def difference_tables(ranking: Ranking) -> Iterator[Table]:
    """Yield a table that sets each profiled cell beside the baseline of its batch size, or else beside the fastest."""
    results = [place.result for place in (*ranking.places, *ranking.rejected) if place.result.profile]
    for result in results:
        baseline = next(other for other in (*ranking.baselines, *results) if other.batch_size == result.batch_size)
        if baseline is not result and (changes := compare_layers(baseline, result)):
            yield difference_table(
                f"where the time differs: A is {short_name(baseline)}, B is {short_name(result)}", changes
            )


def difference_table(title: str, changes: Sequence[LayerChange], columns: tuple[str, str] = ("A ms", "B ms")) -> Table:
    """Return a table of the layers whose time differs most between two sides, whose times go in `columns`."""

    def total(name: str, rows: Sequence[LayerChange]) -> LayerChange:
        sums = {side: sum(getattr(row, side) for row in rows) for side in ("baseline_ms", "candidate_ms")}
        return LayerChange(name=name, **sums)

    rest = changes[ROWS_SHOWN:]
    shown = [*changes[:ROWS_SHOWN], *([total(f"{len(rest):,} others", rest)] if len(rest) > 1 else rest)]
    rows = [
        {"Part": row.name, columns[0]: format_number(row.baseline_ms), columns[1]: format_number(row.candidate_ms)}
        | {"Difference": f"{'-' if row.change_ms < 0 else '+'}{format_number(abs(row.change_ms))}"}
        for row in [*shown, total("whole call", changes)]
    ]
    return make_table(title, rows, {*columns, "Difference"})


def describe_layer_changes(changes: Sequence[LayerChange]) -> str:
    """Return a phrase that names the layers behind a change in speed, or says that none stands out."""
    blamed = layers_to_blame(changes)
    before, after = (sum(getattr(row, side) for row in changes) for side in ("baseline_ms", "candidate_ms"))
    whole = f"the call went from {format_number(before)} to {format_number(after)} ms"
    if not blamed:
        cause = "look at what they share, such as the threads, the inputs, the libraries or the machine"
        moved = "slowed down" if after > before else "sped up"
        return f"{whole}, and the layers {moved} about alike, so {cause}"
    named = (
        f"{row.name} ({format_number(row.baseline_ms)} to {format_number(row.candidate_ms)} ms)"
        for row in blamed[:LAYERS_NAMED]
    )
    more = f" and {len(blamed) - LAYERS_NAMED} more" if len(blamed) > LAYERS_NAMED else ""
    return f"{whole}, most clearly in {', '.join(named)}{more}"
