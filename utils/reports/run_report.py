"""Build the report of a run, with its answer first."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from veribench.core.analysis.ranking.rankings import Ranking, has_valid_timings, is_load_test, rank_run
from veribench.core.schema import Result, Run
from veribench.utils.reports import charts, labels, limits, notes, profiles, quality, ranking_tables, serving, tables
from veribench.utils.reports.conclusion import answer_blocks, next_steps
from veribench.utils.reports.document import (
    ANSWER,
    Block,
    Charts,
    Footnote,
    KeyValues,
    Note,
    Notes,
    Report,
    Section,
    Sentences,
)
from veribench.utils.reports.private_paths import map_strings, without_paths
from veribench.utils.reports.terms import with_terms
from veribench.utils.reports.text import format_utc
from veribench.utils.reports.tuning import dropped_table

GPU_SECTION = "GPU not used"


def run_report(run: Run, run_file: Path | None = None, with_charts: bool = False) -> Report:
    """Return the run's report, without private paths.

    Pass `run_file` for the terminal's report, which may name local files. `with_charts` adds the charts, the terms and
    the description of the system.
    """
    rankings = rank_run(run)
    sections = run_sections(run, rankings, run_file, with_charts)
    if lines := next_steps(run, rankings, run_file):
        sections[0].blocks.append(Sentences(lines))
    if gpu_notes := [Note("warning", "", str(gpu)) for gpu in run.system.unused_gpus]:
        sections.insert(0, Section(GPU_SECTION, [Notes(gpu_notes)]))
    if with_charts:
        sections = [*with_terms(sections), Section("System", [KeyValues(labels.system_rows(run.system))])]
    subtitle = ". ".join(
        filter(None, [format_utc(run.started_at), labels.status_summary(run), labels.system_line(run.system)])
    )
    report = Report(f"Veribench run {labels.run_name(run)}", subtitle, sections)
    return map_strings(report, partial(without_paths, is_for_local_use=bool(run_file)))


def run_sections(
    run: Run, rankings: Sequence[Ranking], run_file: Path | None = None, with_charts: bool = False
) -> list[Section]:
    """Return the sections that report the run's results, from the answer down to the details. None is empty."""
    results = run.results
    sections = [
        Section(ANSWER, answer_blocks(run, rankings, run_file)),
        Section("Ranking", [*filter(None, (ranking_tables.ranking_table(each, run.duels) for each in rankings))]),
        serving_section(results),
        Section("Charts", chart_blocks(results) if with_charts else []),
        search_section(run),
        _notes_section("Findings", notes.finding_notes(results, run.findings)),
        quality_section(results),
        results_section(results),
        limits_section(results, rankings, with_charts),
        profiles_section(results, rankings),
        _notes_section("Notes", notes.problem_notes(results) + notes.warning_notes(results, run.findings)),
    ]
    return [section for section in sections if section.blocks]


def _notes_section(title: str, listed: list[Note]) -> Section:
    return Section(title, [Notes(listed)] if listed else [])


def serving_section(results: Sequence[Result]) -> Section:
    """Return the section with a table for each load curve and each capacity search."""
    load_tables = [serving.load_table(curve) for curve in serving.load_curves(results)]
    return Section("Serving", [*load_tables, *map(Footnote, serving.column_notes(load_tables))])


def results_section(results: Sequence[Result]) -> Section:
    """Return the section with every timed cell's figures, and the notes that explain them."""
    section = Section("Results", list(tables.result_tables(results)))
    if any(has_valid_timings(result) and not is_load_test(result) for result in results):
        section.blocks.append(Footnote(tables.MEDIANS_NOTE))
    section.blocks.extend(map(Footnote, labels.evidence_notes(results)))
    return section


def quality_section(results: Sequence[Result]) -> Section:
    """Return the section with the scores on the user's data, the int8 recipes, and why a verdict is undecided."""
    section = Section("Quality", list(quality.quality_tables(results)))
    section.blocks.extend(map(Footnote, quality.recipe_lines(results)))
    if lines := list(quality.undecided_lines(results)):
        section.blocks.append(Sentences(lines))
    return section


def search_section(run: Run) -> Section:
    """Return the section that lists what a --tune search dropped."""
    return Section("Search", [dropped_table(run.tuning)] if run.tuning and run.tuning.dropped else [])


def limits_section(results: Sequence[Result], rankings: Sequence[Ranking], with_charts: bool) -> Section:
    """Return the section on how close the cells come to the hardware's ceilings."""
    section = Section("Hardware limits", list(filter(None, [limits.limits_table(results)])))
    if sentences := limits.limit_sentences(results, rankings):
        section.blocks.append(Sentences(sentences))
    if with_charts and (rooflines := limits.roofline_charts(results)):
        section.blocks.append(Charts("Speed against arithmetic intensity", rooflines))
    return section


def profiles_section(results: Sequence[Result], rankings: Sequence[Ranking]) -> Section:
    """Return the section on where the time of a call goes, for the cells that were profiled."""
    section = Section("Profiles", [table for ranking in rankings for table in profiles.difference_tables(ranking)])
    for result in (result for result in results if result.profile):
        section.blocks.extend([*profiles.profile_tables(result), Sentences(profiles.profile_sentences(result))])
    return section


def chart_blocks(results: Sequence[Result]) -> list[Block]:
    """Return a block of charts for each model, and a note on how to read the bars."""
    by_model = charts.charts_by_model(
        results, lambda group: charts.model_charts(group) + charts.trade_off_charts(group)
    )
    blocks = [Charts(title, model_charts) for title, model_charts in by_model.items()]
    has_bars = any(chart.kind in ("bars", "panels") for block in blocks for chart in block.charts)
    return [*blocks, Footnote(charts.BARS_NOTE)] if has_bars else list(blocks)
