"""A run's report, as one document. The terminal, Markdown and HTML each only draw it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from veribench.core.analysis.ranking.rankings import Ranking, keeps_its_figures, rankings_of
from veribench.core.schema import Run
from veribench.utils.reports import charts, quality, ranking_tables, serving, tables
from veribench.utils.reports.charts import Chart
from veribench.utils.reports.conclusion import conclusion
from veribench.utils.reports.private_paths import in_every_text, without_paths
from veribench.utils.reports.tables import Table
from veribench.utils.reports.text import utc

# MERGED: What a report's words mean, for a reader who was not there.


ALWAYS = {
    "Cell": "One way of running a model: a framework, a precision, a device and a batch size, which b4 is short for.",
    "Round": "One fresh process that loads a cell, checks its answer and times it. Each timed call is a sample.",
    "PASS, FAIL, SKIP": "Its answer was right; it was wrong, broke or missed a limit; it could not run here.",
    "Latency, throughput": "The time of one call, and the work done in a second. A larger batch may raise both.",
}
OF_COLUMNS = {
    "Rank": (
        "Among the cells of one batch size. A cell is ahead only if the 95% interval shows it. "
        "A range gives the ranks that it may have."
    ),
    "Speed-up": "Its speed over that of the cell named under the table.",
    "Precision": "The number type that did most of the arithmetic, as the runtime reports it.",
    "Inputs": "The shapes that were timed.",
    "Median ms": "Half of the calls took less.",
    "p95 ms": "95% of all the calls took less.",
    "CV %": "How much the samples vary: their standard deviation over their mean. Over 10 is noisy.",
    "TTFT ms": "The time to the first token.",
    "prefill tokens/s": "How fast the prompt is read.",
    "Load": "Users who each keep one request going, or requests arriving in a second.",
    "good/s": "Requests a second that met the budget.",
    "Host MB": "The main memory that loading and running it added.",
    "Allocator MB": "The most GPU memory that PyTorch held.",
    "Device MB": "The GPU memory that it took.",
    "Weights MB": "The size of the model.",
    "Watts": "The whole device's mean power, idle draw included.",
    "Parity error": "How far its outputs are from the original's in fp32, relative to their size.",
    "Checked by": (
        "known answer: it solved a real task. parity: its outputs match the original's. "
        "finite only: they hold no NaN, which does not prove them right."
    ),
    "Quality": "kept or lost: the 95% interval shows the loss to be within the limit, or past it. Otherwise undecided.",
    "Loss (95%)": "Points lost against the reference on the same samples, with the interval.",
    "KL": "How far its probabilities are from the reference's. 0 is the same.",
    "WER %": "The share of words that were transcribed wrongly.",
}


def terms_in(tables: Iterable[Table]) -> list[tuple[str, str]]:
    used = {name for table in tables for name in table.header}
    return [*ALWAYS.items(), *((name, meaning) for name, meaning in OF_COLUMNS.items() if name in used)]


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
    section = Section("Ranking", [table for each in ranked if (table := ranking_tables.ranking_table(each, run.duels))])
    for table, lines in ranking_tables.profiles(run.results):
        if table:
            section.blocks.append(table)
        section.blocks.append(Sentences(lines))
    return section


def _findings(run: Run) -> Section:
    notes = [Note(kind, "", text) for kind, text in ranking_tables.finding_lines(run)]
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
