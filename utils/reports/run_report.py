"""A run's report, as one document. The terminal, Markdown and HTML each only draw it."""

from dataclasses import dataclass, field

from veribench.core.schema import Run
from veribench.utils.reports import answer, charts, quality, serving, tables
from veribench.utils.reports.charts import Chart
from veribench.utils.reports.tables import Table

GPU_SECTION = "GPU not used"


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
    is_answer: bool = False  # a page, which is read from its top, puts these first


@dataclass(frozen=True)
class RunReport:
    title: str
    system: str
    tally: str
    sections: list[Section]


def run_report(run: Run, for_a_page: bool = False) -> RunReport:
    unused = [Note("warning", "", str(gpu)) for gpu in run.system.unused_gpus]
    sections = [Section(GPU_SECTION, [Notes(unused)] if unused else [], is_answer=True)]
    sections += [_results(run), _quality(run), _ranking(run), _capacity(run), _findings(run), _notes(run)]
    if for_a_page:
        sections.sort(key=lambda section: not section.is_answer)
        sections += [_charts(run), Section("System", [Facts(tables.system_rows(run.system))])]
    return RunReport(
        title=f"Veribench run {run.run_id} ({run.tag})" if run.tag else f"Veribench run {run.run_id}",
        system=tables.system_line(run.system),
        tally=tables.tally(run),
        sections=[section for section in sections if section.blocks],
    )


def _results(run: Run) -> Section:
    section = Section("Results", list(tables.result_tables(run.results)))
    if footnote := tables.footnote(run.results):
        section.blocks.append(Aside(footnote))
    for curve in serving.curves(run.results):
        section.blocks.extend([serving.table(curve), *map(Aside, serving.asides(curve))])
    section.blocks.extend(map(Aside, tables.evidence_notes(run.results)))
    return section


def _quality(run: Run) -> Section:
    section = Section("Quality", list(quality.quality_tables(run.results)))
    section.blocks.extend(map(Aside, quality.recipe_lines(run.results)))
    if lines := list(quality.undecided_lines(run.results)):
        section.blocks.append(Sentences(lines))
    return section


def _ranking(run: Run) -> Section:
    section = Section("Ranking", is_answer=True)
    for table, lines in answer.sections(run):
        if table:
            section.blocks.append(table)
        section.blocks.append(Sentences(lines))
    return section


def _capacity(run: Run) -> Section:
    lines = list(serving.answers(run.results))
    return Section("Capacity", [Sentences(lines)] if lines else [], is_answer=True)


def _findings(run: Run) -> Section:
    notes = [Note(kind, "", text) for kind, text in answer.finding_lines(run)]
    return Section("Findings", [Notes(notes)] if notes else [], is_answer=True)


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
