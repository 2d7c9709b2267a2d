"""Report a run's rankings as tables."""

from collections.abc import Sequence

from veribench.core.analysis.metrics.definitions import DEVICE_MEMORY_METRICS
from veribench.core.analysis.metrics.readings import reported_headline, reported_value, typical_latency_ms
from veribench.core.analysis.ranking.gaps import TIE_WITHIN_PERCENT
from veribench.core.analysis.ranking.rankings import RankedCell, Ranking, is_ranked_by_decoding
from veribench.core.schema import Result
from veribench.core.schema.axes import DEFAULTS
from veribench.core.schema.run import Duel
from veribench.utils.reports.document import Table
from veribench.utils.reports.labels import label_rows, name_without_batch
from veribench.utils.reports.quality import quality_columns, reference_note
from veribench.utils.reports.tables import make_table, server_setting_columns
from veribench.utils.reports.text import format_number, format_speed_up


def _megabytes(result: Result, *names: str) -> str:
    """Return, in MB, the first of the named GB metrics that the result has."""
    return next(
        (format_number(1000 * (reported_value(result, name) or 0)) for name in names if name in result.metrics), ""
    )


def ranking_table(ranking: Ranking, duels: Sequence[Duel] = ()) -> Table | None:
    """Return the table of a ranking, or None if no batch size has two cells to rank and no cell was rejected."""
    if len({place.result.batch_size for place in ranking.places}) == len(ranking.places) and not ranking.rejected:
        return None
    places = [*ranking.places, *ranking.rejected]
    results = [place.result for place in places]
    labels = label_rows(list(map(_without_shown_settings, results)))
    rows = [
        {"Batch": str(place.result.batch_size or ""), "Rank": _rank(place)}
        | label
        | server_setting_columns(place.result)
        | _speed_columns(place)
        | quality
        | _cost_columns(place.result)
        for place, label, quality in zip(places, labels, quality_columns(results), strict=True)
    ]
    numeric = rows[0].keys() - {*labels[0], "Quality", "KV cache", "Flash attention"}
    return make_table(f"{ranking.model}: ranked by {_ranked_by(results[0])}", rows, numeric, _legend(ranking, duels))


def _without_shown_settings(result: Result) -> Result:
    """Return a language model's result without the settings that the table's title or own columns show."""
    if not is_ranked_by_decoding(result):
        return result
    spec = result.spec
    shown = (
        name
        for name in ("kv_cache", "flash_attention", "micro_batch")
        if getattr(spec, name) == getattr(result.ran, name)
    )
    update = {name: DEFAULTS[name] for name in shown}
    update["params"] = {name: value for name, value in spec.params.items() if name != "prompt_tokens"}
    return result.model_copy(update={"spec": spec.model_copy(update=update)})


def _ranked_by(result: Result) -> str:
    if result.spec.is_paced:
        return f"median latency at {result.spec.rate:g} calls a second"
    if is_ranked_by_decoding(result):
        return f"median decode speed, after {result.metrics.get('prompt_tokens', 0):,.0f} prompt tokens"
    return "speed" if result.batches else "median speed"


def _speed_columns(place: RankedCell) -> dict[str, str]:
    """Return the columns of speed. The first is the figure that the rank and the speed-up come from."""
    result, speed_up = place.result, {"Speed-up": format_speed_up(place.speed_up)}
    headline = {result.headline.unit: format_number(reported_headline(result))}
    if is_ranked_by_decoding(result):
        others = {"prefill tokens/s": "prefill_tokens_per_sec", "Drafts accepted %": "draft_acceptance_percent"}
        return (
            headline | speed_up | {title: format_number(reported_value(result, name)) for title, name in others.items()}
        )
    figure = result.figures.get(result.headline.name)
    follows_latency = result.spec.is_paced or not (figure and figure.series)
    return ({} if follows_latency else headline) | {"Median ms": format_number(typical_latency_ms(result))} | speed_up


def _rank(place: RankedCell) -> str:
    """Return the Rank column: "2", "=2" for a tie, "2-4" if too close to call, or "rejected"."""
    if place.lowest_rank:
        return f"{place.rank}-{place.lowest_rank}"
    return f"={place.rank}" if place.tied else str(place.rank or "rejected")


def _legend(ranking: Ranking, duels: Sequence[Duel]) -> list[str | None]:
    """Return the notes that explain a ranking's table."""
    results = [place.result for place in ranking.places]
    names = dict.fromkeys(map(name_without_batch, ranking.baselines))
    parts = [f"Speed-up is over the baseline, {' or '.join(list(names)[:3])}, at the same batch."] if names else []
    if any(place.lowest_rank for place in ranking.places):
        parts.append("A range of ranks is too close to call.")
    if any(place.tied and not place.lowest_rank for place in ranking.places):
        parts.append(f"= is a tie, shown to within {TIE_WITHIN_PERCENT}%.")
    if {duel.first for duel in duels if duel.looks} & {result.id for result in results}:
        parts.append("The ranks come from the live pairs, and the figures from the rounds.")
    return [" ".join(parts), reference_note([*results, *(place.result for place in ranking.rejected)])]


def _cost_columns(result: Result) -> dict[str, str]:
    """Return the columns for what a cell's speed costs: parity error, memory, size and compile time."""
    error = None if result.spec.data else result.metrics.get("parity_relative_error")
    return {
        "Parity error": "" if error is None else f"{error:.2g}",
        "Missed %": format_number(reported_value(result, "missed_deadlines_percent")),
        "CPU ms": format_number(reported_value(result, "cpu_time_ms")) if result.spec.is_paced else "",
        "Host MB": _megabytes(result, "peak_host_memory_gb"),
        "Server MB": _megabytes(result, "server_memory_gb"),
        "Device MB": _megabytes(result, *DEVICE_MEMORY_METRICS),
        "Weights MB": _megabytes(result, "weights_gb", "disk_gb"),
        "Compile s": format_number(result.metrics.get("compile_s")),
    }
