"""Sum up a run in a few sentences: which cell won, how sure that is, and what to do next."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from veribench.core.analysis.metrics.readings import reported_headline, reported_value, typical_latency_ms
from veribench.core.analysis.ranking.gaps import SpeedGap
from veribench.core.analysis.ranking.rankings import Lead, Ranking, is_load_test, is_quality_undecided, is_rejected
from veribench.core.common.formatting import pluralize
from veribench.core.schema import Result, Run
from veribench.utils.options.script_args import join_words
from veribench.utils.reports import serving
from veribench.utils.reports.export_choice import export_refusal
from veribench.utils.reports.reproduce import program_command, tuning_command
from veribench.utils.reports.tables import short_name
from veribench.utils.reports.text import format_number, format_speed_up

MAX_NAMED = 3
MAX_UNRANKED = 12


def summary_sentences(
    results: Sequence[Result], rankings: Sequence[Ranking], max_latency_ms: float | None = None
) -> list[str]:
    """Return the sentences that sum up the results: each ranking's winners, unranked cells, and servers.

    `max_latency_ms` is the limit within which the best throughput is chosen.
    """
    lines = [line for ranking in rankings for line in winner_sentences(ranking, max_latency_ms)]
    ranked = {place.result.id for ranking in rankings for place in (*ranking.places, *ranking.rejected)}
    unranked = [r for r in results if r.status == "PASS" and r.id not in ranked and not is_load_test(r)]
    lines += [f"{short_name(result)}: {describe_speed(result)}." for result in unranked[:MAX_UNRANKED]]
    if len(unranked) > MAX_UNRANKED:
        lines.append(f"The tables have {pluralize(len(unranked) - MAX_UNRANKED, 'more cell')}.")
    return [*lines, *serving.best_load_sentences(results), *serving.capacity_sentences(results)]


def conclusion(run: Run, rankings: Sequence[Ranking], run_file: Path | None = None) -> list[str]:
    """Return the sentences of a report's Answer section.

    Pass `run_file` if the reader is at this machine. The sentences then name local files, such as the winning model.
    """
    settling = _how_to_settle(run, [lead for ranking in rankings for lead in ranking.leads], run_file)
    if run.tuning:
        from veribench.utils.reports.tuning import tuning_answer

        return [*tuning_answer(run, describe_speed, run_file), *settling]
    lines = summary_sentences(run.results, rankings, run.config.get("max_latency_ms"))
    if run_file:
        lines += dict.fromkeys(_winning_files(rankings))
    lines += settling
    lost = {result.spec.reference or result.spec.source: result for result in run.results if is_rejected(result)}
    advice = "To search for a fast setting that keeps the quality"
    commands = filter(None, (tuning_command(result, run.config) for result in list(lost.values())[:MAX_NAMED]))
    return [*(lines or ["No cell passed. The notes say why."]), *(f"{advice}: {command}" for command in commands)]


def _winning_files(rankings: Sequence[Ranking]) -> Iterator[str]:
    """Name the model file with the best throughput in each ranking, unless another file is too close to call."""
    for fastest in (ranking.leads[-1] for ranking in rankings if ranking.leads):
        file = fastest.leader.model_file
        if file and all(rival.model_file == file for rival in fastest.too_close):
            of_model = f" of {fastest.leader.model}" if len(rankings) > 1 else ""
            refusal = export_refusal(fastest.leader)
            advice = f"do not deploy it, since {refusal}" if refusal else "--export DIR writes a copy to deploy"
            yield f"Winning file{of_model}: {file} ({advice})"


def describe_speed(result: Result) -> str:
    """Return a cell's headline figure and its latency as a phrase."""
    if result.spec.is_paced:
        missed = format_number(result.metrics.get("missed_deadlines_percent"))
        return f"a median latency of {format_number(typical_latency_ms(result))} ms, and {missed}% of deadlines missed"
    rate = f"{format_number(reported_headline(result))} {result.headline.unit}"
    if result.figures_by_shape(result.headline.name):
        return f"{rate} at its best shape"
    if first_token_ms := reported_value(result, "ttft_ms"):
        return f"{rate}, and the first token after {format_number(first_token_ms)} ms"
    return f"{rate}, at a median of {format_number(typical_latency_ms(result))} ms"


def winner_sentences(ranking: Ranking, max_latency_ms: float | None) -> list[str]:
    """Return the sentences that name a ranking's best latency and best throughput, with their caveats."""
    if not ranking.places:
        return [f"Every cell of {ranking.model} lost too much quality."]
    if not ranking.leads:
        advice = f"To make that a FAIL, give --budget latency_p50_ms={max_latency_ms:g}."
        return [f"No cell of {ranking.model} has a median latency within {max_latency_ms:g} ms. {advice}"]
    best_latency, best_throughput = ranking.leads
    within = f" within {max_latency_ms:g} ms" if max_latency_ms else ""
    throughput = f"Best throughput{within}: {_describe_lead(best_throughput, best_throughput.leader.headline.unit)}."
    lines = [
        f"Best latency: {_describe_lead(best_latency, 'ms')}.",
        *([] if best_latency.leader.spec.is_paced else [throughput]),
        *dict.fromkeys(
            _describe_live_pairs(lead.leader, rival, gap)
            for lead in ranking.leads
            for rival, gap in _closest_rivals(lead)
        ),
    ]
    if best_latency.leader.spec.is_paced and (missed := best_latency.leader.metrics.get("missed_deadlines_percent")):
        advice = "To rule such cells out, give --budget missed_deadlines_percent=0."
        lines.append(f"{short_name(best_latency.leader)} missed {format_number(missed)}% of its deadlines. {advice}")
    if ranking.plateau_batch_size:
        lines.append(f"Throughput flattens at batch {ranking.plateau_batch_size}.")
    elif ranking.is_still_rising:
        lines.append("Throughput still rises at the largest batch measured.")
    if is_quality_undecided(best_throughput.leader):
        lines.append("No cell is shown to keep the quality, so these are the best of those whose quality is undecided.")
    elif any(is_quality_undecided(place.result) for place in ranking.places):
        lines.append("A cell whose quality is undecided does not win.")
    return lines


def _describe_lead(lead: Lead, unit: str) -> str:
    """Name the leader with its figure and any ties, or else the cells that are too close to call."""

    def list_cells(results: Sequence[Result]) -> str:
        shown = [
            f"{short_name(r)} ({format_number(reported_value(r, lead.metric))} {unit})" for r in results[:MAX_NAMED]
        ]
        if len(results) > MAX_NAMED:
            shown.append(f"{len(results) - MAX_NAMED} more")
        return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))

    if lead.too_close:
        return f"too close to call between {list_cells(lead.cells)}"
    winner = f"{short_name(lead.leader)}, {format_number(reported_value(lead.leader, lead.metric))} {unit}"
    return f"{winner}; a tie with {list_cells(lead.ties)}" if lead.ties else winner


def _closest_rivals(lead: Lead) -> list[tuple[Result, SpeedGap]]:
    """Return the rivals that came closest to the leader in live pairs, each with its gap."""
    return sorted(lead.live, key=lambda rival_and_gap: rival_and_gap[1].change)[
        : max(1, min(len(lead.too_close), MAX_NAMED))
    ]


def _describe_live_pairs(leader: Result, rival: Result, gap: SpeedGap) -> str:
    ratio, *bounds = (format_speed_up(math.exp(log_ratio)) for log_ratio in (gap.change, *(gap.interval or ())))
    against = f"{short_name(leader)} was {ratio} as fast as {short_name(rival)}"
    return f"In {gap.pairs} live pairs, {against} ({' to '.join(bounds)})."


def _how_to_settle(run: Run, leads: Sequence[Lead], run_file: Path | None) -> Iterator[str]:
    """Yield advice on how to decide between cells that are too close to call, if there are any."""
    undecided = {result.id for lead in leads if lead.too_close for result in (lead.leader, *lead.too_close)}
    if not undecided or run.pending or run.paired_with:
        return
    if run.config.get("executor") == "slurm":
        yield "More --rounds may decide it."
    elif not undecided <= {cell.id for cell in run.contenders}:
        yield "To decide it, measure again with --settle."
    else:
        longer_time = [str(max(120, round(2 * run.config.get("settle", 0))))] if run.config.get("settle") else []
        arguments = ["--resume", str(run_file or run.run_id), "--settle", *longer_time]
        if run_file and (folder := run.config.get("export")):
            arguments += ["--export", run.resolve_config_path(folder)]
        where = "" if run_file else ", with the run's --output-dir if it had one"
        yield f"To decide it{where}: {program_command('benchmark')} {join_words(arguments)}"
