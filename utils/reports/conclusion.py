"""Build the answer with which a run's report begins: what won, by how much, its quality, and what to do next."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from veribench.core.analysis.metrics.readings import reported_headline, reported_value, typical_latency_ms
from veribench.core.analysis.ranking.gaps import SpeedComparer, SpeedGap
from veribench.core.analysis.ranking.rankings import (
    Lead,
    Ranking,
    is_load_test,
    is_quality_undecided,
    is_ranked_by_decoding,
    is_rejected,
)
from veribench.core.common.formatting import pluralize
from veribench.core.schema import Result, Run
from veribench.utils.options.script_args import join_words
from veribench.utils.reports import serving
from veribench.utils.reports.document import Block, Decision, Tone
from veribench.utils.reports.export_choice import export_refusal
from veribench.utils.reports.labels import cell_label, describe_gap, describe_speed, short_name
from veribench.utils.reports.notes import problems_decision
from veribench.utils.reports.quality import quality_sentence
from veribench.utils.reports.reproduce import program_command, tuning_command
from veribench.utils.reports.text import format_number, format_speed_up, format_speed_up_range

MAX_NAMED = 3
MAX_UNRANKED = 12


def answer_blocks(run: Run, rankings: Sequence[Ranking], run_file: Path | None = None) -> list[Block]:
    """Return the decisions of a report's Answer section. Pass `run_file` if the reader is at this machine."""
    if run.tuning:
        from veribench.utils.reports.tuning import tuning_decision

        decisions = [tuning_decision(run, run_file)]
    else:
        decisions = _decisions(run, rankings)
    # However many models follow, what failed comes second.
    blocks: list[Block | None] = [*decisions[:1], problems_decision(run.results, rankings), *decisions[1:]]
    return list(filter(None, blocks)) or [Decision("warning", ["No cell was measured."])]


def next_steps(run: Run, rankings: Sequence[Ranking], run_file: Path | None = None) -> list[str]:
    """Return the sentences that end a run's answer. Given `run_file`, they name local files, such as the winner's."""
    lines = list(_how_to_settle(run, [lead for ranking in rankings for lead in ranking.leads], run_file))
    if run.tuning:
        return lines
    files = dict.fromkeys(_winning_files(rankings)) if run_file and not run.config.get("export") else {}
    lost = {result.spec.reference or result.spec.source: result for result in run.results if is_rejected(result)}
    commands = filter(None, (tuning_command(result, run.config) for result in list(lost.values())[:MAX_NAMED]))
    return [
        *files,
        *lines,
        *(f"To search for a fast setting that keeps the quality: {command}" for command in commands),
    ]


def tone_of(results: Iterable[Result]) -> Tone:
    """Return the tone of a decision for passing cells. It is good only if each is shown to give the right answers."""
    is_in_doubt = any(
        export_refusal(result) or result.check_level == "finite" or any(check.remark for check in result.checks)
        for result in results
    )
    return "warning" if is_in_doubt else "good"


def _decisions(run: Run, rankings: Sequence[Ranking]) -> list[Decision]:
    """Return what holds across the models, and then the decision on each ranking, the unranked cells and servers."""
    ranked = {place.result.id for ranking in rankings for place in (*ranking.places, *ranking.rejected)}
    unranked = [r for r in run.results if r.status == "PASS" and r.id not in ranked and not is_load_test(r)]
    leaders = [ranking.leads[-1].leader for ranking in rankings if ranking.leads]
    limit_ms = run.config.get("max_latency_ms")
    decisions = [
        *_fastest_language_models([*leaders, *unranked]),
        *(
            ranking_decision(ranking, limit_ms)
            for ranking in rankings
            if ranking.leads or (limit_ms and ranking.places)
        ),
        *([_unranked_decision(unranked)] if unranked else []),
        *serving.serving_decisions(run.results),
    ]
    if len(rankings) > 1 and (overview := _speed_ups_sentence(rankings)):
        decisions.insert(0, Decision("neutral", [overview]))
    return decisions


def _brief_name(result: Result, with_batch: bool = True) -> str:
    """Return a cell's name for a decision that has already said which model and workload it is about."""
    return cell_label(result, with_batch, without=result.spec.params)


def _unranked_decision(results: Sequence[Result]) -> Decision:
    """Return the speed and the quality of the cells that have no rival."""
    shown = results[:MAX_UNRANKED]
    details = [
        quality_sentence(result, short_name(result) if len(shown) > 1 else "")
        for result in shown
        if result.quality or len(shown) == 1
    ]
    if len(results) > MAX_UNRANKED:
        details.append(f"The tables have {pluralize(len(results) - MAX_UNRANKED, 'more cell')}.")
    headlines = [f"{short_name(result)}: {describe_speed(result)}." for result in shown]
    return Decision(tone_of(shown), headlines, details)


def _fastest_language_models(results: Sequence[Result]) -> Iterator[Decision]:
    """Yield the decision between different language models, given the best cell of each. They must do the same job."""
    by_job: defaultdict[tuple[object, ...], list[Result]] = defaultdict(list)
    for result in filter(is_ranked_by_decoding, results):
        by_job[result.batch_size, *map(result.metrics.get, ("prompt_tokens", "generated_tokens"))].append(result)
    for rivals in by_job.values():
        first, *others = sorted(rivals, key=lambda result: -(reported_headline(result) or 0))
        if second := next((other for other in others if other.model != first.model), None):
            gap = SpeedComparer().gap(first, second, first.headline.name)
            headline = f"{short_name(first)} decodes {describe_gap(gap, short_name(second))}"
            advice = "Their quality was not compared. To rank them by it too, give --reference and --data."
            yield Decision("neutral", [headline], [advice])


def _speed_ups_sentence(rankings: Sequence[Ranking]) -> str | None:
    """Return the range of each configuration's speed-ups over the rankings, or None if none has more than one."""
    ratios: defaultdict[str, list[float]] = defaultdict(list)
    for ranking in rankings:
        baselines = {baseline.id for baseline in ranking.baselines}
        for place in ranking.places:
            result = place.result
            if place.speed_up and result.id not in baselines:
                label = _brief_name(result, with_batch=False)
                ratios[f"{label}, whose quality is undecided," if is_quality_undecided(result) else label].append(
                    place.speed_up
                )
    if all(len(each) == 1 for each in ratios.values()):
        return None
    fastest = sorted(ratios, key=lambda label: -max(ratios[label]))[:MAX_NAMED]
    ranges = "; ".join(f"{label} was {format_speed_up_range(ratios[label])} as fast" for label in fastest)
    baseline = "each model's baseline" if len({ranking.model for ranking in rankings}) > 1 else "the baseline"
    return f"Against {baseline} at the same batch size, {ranges}."


def ranking_decision(ranking: Ranking, max_latency_ms: float | None = None) -> Decision:
    """Return the decision on one ranking. A faster cell whose quality is undecided comes before the winners."""
    if not ranking.leads:
        advice = f"To make that a FAIL, give --budget latency_p50_ms={max_latency_ms:g}."
        return Decision(
            "warning", [f"No cell of {ranking.model} has a median latency within {max_latency_ms:g} ms."], [advice]
        )
    unproven = _faster_but_undecided(ranking, max_latency_ms)
    headlines = [
        f"{title}, but its quality is undecided: {short_name(result)}, {describe_speed(result)}."
        + _against_baseline(result, ranking, "It")
        for title, result in unproven.items()
    ]
    headlines += _winner_sentences(ranking, max_latency_ms, " with proven quality" if unproven else "")
    named = (*unproven.values(), *(lead.leader for lead in ranking.leads))
    judged = {_brief_name(result, with_batch=False): result for result in named}
    details = [quality_sentence(result, name if len(judged) > 1 else "") for name, result in judged.items()]
    details += filter(None, [_speed_ups_sentence([ranking]), *_caveats(ranking)])
    is_too_close = any(lead.too_close for lead in ranking.leads)
    return Decision("warning" if is_too_close else tone_of(named), headlines, details)


def _faster_but_undecided(ranking: Ranking, max_latency_ms: float | None) -> dict[str, Result]:
    """Return the cells that would win if their quality were shown to be kept, by the title that each would have."""
    comparer, found = SpeedComparer(), dict[str, Result]()
    undecided = [
        place.result
        for place in ranking.places
        if is_quality_undecided(place.result)
        and (typical_latency_ms(place.result) or 0) <= (max_latency_ms or math.inf)
    ]
    for title, lead in zip(("Best latency", "Best throughput"), ranking.leads, strict=True):
        best = max([lead.leader, *undecided], key=partial(comparer.level, metric=lead.metric))
        if not is_quality_undecided(lead.leader) and best is not lead.leader:
            found[title] = best
    leads_in_both = len(found) == 2 and len({result.id for result in found.values()}) == 1
    return {"Fastest": found["Best throughput"]} if leads_in_both else found


def _winner_sentences(ranking: Ranking, max_latency_ms: float | None, condition: str) -> list[str]:
    """Return a sentence on the best latency and one on the best throughput, or one on both if the same cells lead."""
    latency, throughput = ranking.leads
    within = f" within {max_latency_ms:g} ms" if max_latency_ms else ""
    if latency.leader.spec.is_paced:
        leads = [(f"Best latency{condition}", latency, "ms")]
    elif (latency.leader, latency.ties, latency.too_close) == (
        throughput.leader,
        throughput.ties,
        throughput.too_close,
    ):
        leads = [(f"Fastest{within}{condition}", throughput, throughput.leader.headline.unit)]
    else:
        leads = [
            (f"Best latency{condition}", latency, "ms"),
            (f"Best throughput{within}{condition}", throughput, throughput.leader.headline.unit),
        ]
    return [
        f"{title}: {_describe_lead(lead, unit, is_only_lead=len(leads) == 1)}."
        + _against_baseline(lead.leader, ranking, "The first" if len(lead.cells) > 1 else "It")
        for title, lead, unit in leads
    ]


def _against_baseline(result: Result, ranking: Ranking, subject: str) -> str:
    """Return a sentence, after a space, on a cell's speed against the baseline or else against the next fastest."""
    baseline = next((each for each in ranking.baselines if each.batch_size == result.batch_size), None)
    comparer, metric = SpeedComparer(), result.headline.name
    if baseline and baseline is not result:
        rival = f"the baseline, {_brief_name(baseline)}"
        return f" {subject} is {describe_gap(comparer.gap(result, baseline, metric), rival)}"
    slower = [
        place.result
        for place in ranking.places
        if place.result.batch_size == result.batch_size
        and comparer.level(place.result, metric) < comparer.level(result, metric)
    ]
    if not slower:
        return f" {subject} is the baseline." if baseline and len(ranking.places) > len(ranking.baselines) else ""
    gap = describe_gap(comparer.gap(result, slower[0], metric), f"the next fastest, {_brief_name(slower[0])}")
    return f" {subject} is {'the baseline, and ' if baseline else ''}{gap}"


def _caveats(ranking: Ranking) -> Iterator[str]:
    """Yield what else bears on a ranking's winners: live pairs, missed deadlines, and how throughput grows."""
    yield from dict.fromkeys(
        _describe_live_pairs(lead.leader, rival, gap) for lead in ranking.leads for rival, gap in _closest_rivals(lead)
    )
    leader = ranking.leads[0].leader
    if leader.spec.is_paced and (missed := leader.metrics.get("missed_deadlines_percent")):
        advice = "To rule such cells out, give --budget missed_deadlines_percent=0."
        yield f"{short_name(leader)} missed {format_number(missed)}% of its deadlines. {advice}"
    if ranking.plateau_batch_size:
        yield f"Throughput flattens at batch {ranking.plateau_batch_size}."
    elif ranking.is_still_rising:
        yield "Throughput still rises at the largest batch measured."
    if is_quality_undecided(ranking.leads[-1].leader):
        yield "No cell is shown to keep the quality, so these are the best of those whose quality is undecided."


def _winning_files(rankings: Sequence[Ranking]) -> Iterator[str]:
    """Name the model file with the best throughput in each ranking, unless another file is too close to call."""
    for fastest in (ranking.leads[-1] for ranking in rankings if ranking.leads):
        file = fastest.leader.model_file
        if file and all(rival.model_file == file for rival in fastest.too_close):
            of_model = f" of {fastest.leader.model}" if len(rankings) > 1 else ""
            refusal = export_refusal(fastest.leader)
            advice = f"do not deploy it, since {refusal}" if refusal else "--export DIR writes a copy to deploy"
            yield f"Winning file{of_model}: {file} ({advice})"


def _describe_lead(lead: Lead, unit: str, is_only_lead: bool) -> str:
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
    figure = f"{format_number(reported_value(lead.leader, lead.metric))} {unit}"
    winner = f"{short_name(lead.leader)}, {describe_speed(lead.leader) if is_only_lead else figure}"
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
