"""A run's report, as one document. The terminal, Markdown and HTML each only draw it."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from veribench.core.analysis.ranking import Ranking, keeps_its_figures, rankings_of
from veribench.core.schema import Run
from veribench.utils.reports import answer, charts, quality, serving, tables
from veribench.utils.reports.charts import Chart
from veribench.utils.reports.conclusion import conclusion
from veribench.utils.reports.paths import in_every_text, without_paths
from veribench.utils.reports.tables import Table
from veribench.utils.reports.terms import terms_in
from veribench.utils.reports.text import utc

GPU_SECTION = "GPU not used"
ANSWER = "Answer"


@dataclass(frozen=True)
class Sentences:
    lines: list[str]


@dataclass(frozen=True)
class Aside:
    text: str


@dataclass(frozen=True)
class Log:
    tail: str
    path: str  # relative to the output folder


@dataclass(frozen=True)
class Note:
    kind: str
    subject: str  # the cells that it is about; empty where the text names them
    text: str
    log: Log | None = None


@dataclass(frozen=True)
class Notes:
    notes: list[Note]


@dataclass(frozen=True)
class Charts:
    title: str
    charts: list[Chart]


@dataclass(frozen=True)
class Facts:
    rows: list[tuple[str, str]]


Block = Table | Sentences | Aside | Notes | Charts | Facts


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)


@dataclass(frozen=True)
class RunReport:
    title: str
    date: str
    system: str
    tally: str
    sections: list[Section]


def run_report(run: Run, run_file: Path | None = None, with_charts: bool = False) -> RunReport:
    """A page opens with the answer. With `run_file` it is the terminal's report, which ends with it."""
    ranked = rankings_of(run)
    unused = [Note("warning", "", str(gpu)) for gpu in run.system.unused_gpus]
    first = [Section(GPU_SECTION, [Notes(unused)] if unused else [])]
    first.append(Section(ANSWER, [Sentences(conclusion(run, ranked, run_file))]))
    ranking, findings, results, scores, notes = (
        _ranking(run, ranked),
        _findings(run),
        _results(run),
        _quality(run),
        _notes(run),
    )
    if run_file:
        sections = [results, scores, ranking, findings, notes, *first[::-1]]
    else:
        sections = [*first, ranking, findings, results, scores, notes]
    if with_charts:
        used = terms_in(block for section in sections for block in section.blocks if isinstance(block, Table))
        system = Section("System", [Facts(tables.system_rows(run.system))])
        sections += [_charts(run), Section("Terms", [Facts(used)]), system]
    report = RunReport(
        title=f"Veribench run {tables.run_name(run)}",
        date=utc(run.started_at),
        system=tables.system_line(run.system),
        tally=tables.tally(run),
        sections=[section for section in sections if section.blocks],
    )
    return in_every_text(report, partial(without_paths, is_for_here=bool(run_file)))


def _results(run: Run) -> Section:
    section = Section("Results", list(tables.result_tables(run.results)))
    for curve in serving.curves(run.results):
        section.blocks.append(serving.table(curve))
    if any(map(keeps_its_figures, run.results)):
        section.blocks.append(Aside(tables.STATISTIC))
    section.blocks.extend(map(Aside, tables.evidence_notes(run.results)))
    return section


def _quality(run: Run) -> Section:
    section = Section("Quality", list(quality.quality_tables(run.results)))
    section.blocks.extend(map(Aside, quality.recipe_lines(run.results)))
    if lines := list(quality.undecided_lines(run.results)):
        section.blocks.append(Sentences(lines))
    return section


def _ranking(run: Run, ranked: list[Ranking]) -> Section:
    section = Section("Ranking", [table for each in ranked if (table := answer.ranking_table(each, run.duels))])
    for table, lines in answer.profiles(run.results):
        if table:
            section.blocks.append(table)
        section.blocks.append(Sentences(lines))
    return section


def _findings(run: Run) -> Section:
    notes = [Note(kind, "", text) for kind, text in answer.finding_lines(run)]
    return Section("Findings", [Notes(notes)] if notes else [])


def _notes(run: Run) -> Section:
    logs: dict[tuple[str, str], Log] = {
        (r.status, r.reason): Log(r.log_tail, r.log or "") for r in reversed(run.results) if r.log_tail
    }
    notes = [Note(kind, which, text, logs.get((kind, text))) for kind, which, text in tables.notes(run)]
    return Section("Notes", [Notes(notes)] if notes else [])


def _charts(run: Run) -> Section:
    drawn = [Charts(*each) for each in charts.charts_by_model(run.results, charts.model_charts).items()]
    method = Aside("Bars come from each round's median. The line on a bar is its 95% interval.")
    has_bars = any(chart.kind == "bars" for each in drawn for chart in each.charts)
    return Section("Charts", [method, *drawn] if has_bars else list(drawn))
