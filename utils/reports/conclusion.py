"""The answer to a run, in a few sentences."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from veribench.core.analysis.metrics.readings import figure_of, headline_of, typical_latency_ms
from veribench.core.analysis.ranking.gaps import Gap
from veribench.core.analysis.ranking.rankings import Lead, Ranking, is_a_load, is_undecided
from veribench.core.common.formatting import counted
from veribench.core.schema import Result, Run
from veribench.utils.options.script_args import join
from veribench.utils.reports import serving
from veribench.utils.reports.export_choice import why_unproven
from veribench.utils.reports.reproduce import program
from veribench.utils.reports.tables import short_name
from veribench.utils.reports.text import number, speed_up

MOST_NAMED = 3
MOST_UNRANKED = 12


def answers(results: Sequence[Result], rankings: Sequence[Ranking], limit: float | None = None) -> list[str]:
    lines = [line for each in rankings for line in verdict(each, limit)]
    ranked = {place.result.id for each in rankings for place in (*each.places, *each.rejected)}
    alone = [r for r in results if r.status == "PASS" and r.id not in ranked and not is_a_load(r)]
    lines += [f"{short_name(result)}: {in_figures(result)}." for result in alone[:MOST_UNRANKED]]
    if len(alone) > MOST_UNRANKED:
        lines.append(f"The tables have {counted(len(alone) - MOST_UNRANKED, 'more cell')}.")
    return [*lines, *serving.best_loads(results), *serving.answers(results)]


def conclusion(run: Run, rankings: Sequence[Ranking], run_file: Path | None = None) -> list[str]:
    """With `run_file`, it is for the person at this machine."""
    lines = answers(run.results, rankings, run.config.get("max_latency_ms"))
    leads = [lead for each in rankings for lead in each.leads]
    for fastest in (lead for each in rankings for lead in each.leads[-1:] if run_file):
        if (file := fastest.leader.model_file) and all(rival.model_file == file for rival in fastest.too_close):
            whose = f" of {fastest.leader.model}" if len(rankings) > 1 else ""
            unproven = why_unproven(fastest.leader)
            advice = f"not one to ship, since {unproven}" if unproven else "--export DIR makes a copy to ship"
            lines.append(f"Winning file{whose}: {file} ({advice})")
    return [*lines, *_how_to_settle(run, leads, run_file)] or ["No cell passed. The notes say why."]


def in_figures(result: Result) -> str:
    rate = f"{number(headline_of(result))} {result.headline.unit}"
    if result.shapes_of(result.headline.name):
        return f"{rate} at its best shape"
    if first_token_ms := figure_of(result, "ttft_ms"):
        return f"{rate}, and the first token after {number(first_token_ms)} ms"
    return f"{rate}, at a median of {number(typical_latency_ms(result))} ms"


def verdict(ranking: Ranking, limit: float | None) -> list[str]:
    if not ranking.places:
        return [f"Every cell of {ranking.model} lost too much quality."]
    if not ranking.leads:
        advice = f"To make that a FAIL, give --budget latency_p50_ms={limit:g}."
        return [f"No cell of {ranking.model} has a median latency within {limit:g} ms. {advice}"]
    quickest, fastest = ranking.leads
    within = f" within {limit:g} ms" if limit else ""
    lines = [
        f"Best latency: {_standing(quickest, 'ms')}.",
        f"Best throughput{within}: {_standing(fastest, fastest.leader.headline.unit)}.",
        *dict.fromkeys(_in_pairs(lead.leader, *met) for lead in ranking.leads for met in _closest(lead)),
    ]
    if ranking.flattens_at:
        lines.append(f"Throughput flattens at batch {ranking.flattens_at}.")
    elif ranking.still_rises:
        lines.append("Throughput still rises at the largest batch measured.")
    if is_undecided(fastest.leader):
        lines.append("No cell is shown to keep the quality, so these are the best of the undecided.")
    elif any(is_undecided(place.result) for place in ranking.places):
        lines.append("A cell whose quality is undecided does not win.")
    return lines


def _standing(lead: Lead, unit: str) -> str:
    def named(results: Sequence[Result]) -> str:
        shown = [f"{short_name(r)} ({number(figure_of(r, lead.metric))} {unit})" for r in results[:MOST_NAMED]]
        if len(results) > MOST_NAMED:
            shown.append(f"{len(results) - MOST_NAMED} more")
        return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))

    if lead.too_close:
        return f"too close to call between {named(lead.cells)}"
    winner = f"{short_name(lead.leader)}, {number(figure_of(lead.leader, lead.metric))} {unit}"
    return f"{winner}; a tie with {named(lead.ties)}" if lead.ties else winner


def _closest(lead: Lead) -> list[tuple[Result, Gap]]:
    return sorted(lead.live, key=lambda met: met[1].change)[: max(1, min(len(lead.too_close), MOST_NAMED))]


def _in_pairs(leader: Result, rival: Result, gap: Gap) -> str:
    ratio, *ends = (speed_up(math.exp(each)) for each in (gap.change, *(gap.interval or ())))
    against = f"{short_name(leader)} was {ratio} as fast as {short_name(rival)}"
    return f"In {gap.pairs} live pairs, {against} ({' to '.join(ends)})."


def _how_to_settle(run: Run, leads: Sequence[Lead], run_file: Path | None) -> Iterator[str]:
    undecided = {result.id for lead in leads if lead.too_close for result in (lead.leader, *lead.too_close)}
    if not undecided or run.pending or run.paired_with:
        return
    if run.config.get("executor") == "slurm":
        yield "More --rounds may decide it."
    elif not undecided <= {cell.id for cell in run.contenders}:
        yield "To decide it, measure again with --settle."
    else:
        longer = [str(max(120, round(2 * run.config.get("settle", 0))))] if run.config.get("settle") else []
        words = ["--resume", str(run_file or run.run_id), "--settle", *longer]
        if run_file and (folder := run.config.get("export")):
            words += ["--export", run.path_from_here(folder)]
        where = "" if run_file else ", with the run's --output-dir if it had one"
        yield f"To decide it{where}: {program('benchmark')} {join(words)}"
