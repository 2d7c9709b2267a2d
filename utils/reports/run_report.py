"""Build a run's report as one document, which the terminal, Markdown and HTML renderers only draw.

The HTML templates tell the kinds of block apart by their class names.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from veribench.core.analysis.ranking.rankings import Ranking, has_valid_timings, rank_run
from veribench.core.schema import Run
from veribench.utils.reports import charts, limits, profiles, quality, ranking_tables, serving, tables
from veribench.utils.reports.charts import Chart
from veribench.utils.reports.conclusion import conclusion
from veribench.utils.reports.private_paths import map_strings, without_paths
from veribench.utils.reports.tables import Table
from veribench.utils.reports.text import format_utc
from veribench.utils.reports.tuning import dropped_table

GPU_SECTION = "GPU not used"
ANSWER = "Answer"

# The HTML report ends with a glossary: the general terms, and those of the columns that it has.
GENERAL_TERMS = {
    "Cell": "One way of running a model: a framework, a precision, a device and a batch size (b4 is batch 4).",
    "Round": "One fresh process that loads a cell, checks its answer and times it. Each timed call is a sample.",
    "PASS, FAIL, SKIP": (
        "PASS: its answer was right. FAIL: it was wrong, crashed or missed a limit. "
        "SKIP: it could not run on this machine."
    ),
    "Latency, throughput": "The time of one call, and the work done in a second. A larger batch may raise both.",
}
COLUMN_TERMS = {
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
    "decode tokens/s": "How fast the reply is written, over all the sequences of the batch.",
    "KV cache": "The type in which the server stored the keys and values of earlier tokens.",
    "Micro-batch": "How many prompt tokens the server computed at once.",
    "Drafts accepted %": "The share of the tokens drafted by speculative decoding that the model kept.",
    "Load": "The number of users who each keep one request in flight, or of requests that arrive each second.",
    "good/s": "Requests a second that met the budget.",
    "Missed %": "The share of calls that had not finished when the next one was due.",
    "Busy %": "The average call's own time, as a share of the time between calls. Above 100, calls queue without end.",
    "CPU ms": "The CPU time that all threads used for each call, including any spinning between calls.",
    "GFLOP/sample": "Billions of floating-point operations for one sample, in convolutions and matrix products.",
    "Compute %": "Its rate of arithmetic, as a share of the best that a large matrix product reaches on this device.",
    "Bandwidth %": "The bytes that it reads and writes each second, as a share of what this device's memory can move.",
    "Bound": "What limits its speed: compute, memory, or overhead if it is far from both ceilings.",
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


@dataclass(frozen=True)
class Sentences:
    """A block of sentences, each shown on its own line."""

    lines: list[str]


@dataclass(frozen=True)
class Footnote:
    """A remark that is shown in fainter type, such as how a figure is computed."""

    text: str


@dataclass(frozen=True)
class Log:
    """The last lines of a cell's log, and where the whole log is."""

    tail: str
    path: str  # relative to the output folder


@dataclass(frozen=True)
class Note:
    """A failure, skip, warning or finding. `kind` is the word that it is shown under."""

    kind: str
    subject: str  # the cells that it is about; empty where the text names them
    text: str
    log: Log | None = None


@dataclass(frozen=True)
class Notes:
    """A block that lists notes."""

    notes: list[Note]


@dataclass(frozen=True)
class Charts:
    """A block with the charts of one model."""

    title: str
    charts: list[Chart]


@dataclass(frozen=True)
class KeyValues:
    """A block of names and values, shown as a table without a header."""

    rows: list[tuple[str, str]]


Block = Table | Sentences | Footnote | Notes | Charts | KeyValues


@dataclass(frozen=True)
class Section:
    """A titled group of blocks."""

    title: str
    blocks: list[Block] = field(default_factory=list)


@dataclass(frozen=True)
class RunReport:
    """The whole report of a run: its heading and its sections, in the order in which they are shown."""

    title: str
    date: str
    system: str
    tally: str
    sections: list[Section]


def run_report(run: Run, run_file: Path | None = None, with_charts: bool = False) -> RunReport:
    """Return the run's report, without private paths or empty sections.

    A page opens with the answer. Pass `run_file` for the terminal's report, which ends with the answer and may name
    local files. `with_charts` adds the charts, the glossary and the description of the system.
    """
    rankings = rank_run(run)
    gpu_notes = [Note("warning", "", str(gpu)) for gpu in run.system.unused_gpus]
    unused_gpus = Section(GPU_SECTION, [Notes(gpu_notes)] if gpu_notes else [])
    answer = Section(ANSWER, [Sentences(conclusion(run, rankings, run_file))])
    ranking, findings = _ranking_section(run, rankings), _findings_section(run)
    results, scores, notes = _results_section(run), _quality_section(run), _notes_section(run)
    hardware, times = _limits_section(run, rankings, with_charts), _profiles_section(run, rankings)
    search = _search_section(run)
    if run_file:
        sections = [search, results, scores, ranking, hardware, times, findings, notes, answer, unused_gpus]
    else:
        sections = [unused_gpus, answer, ranking, search, findings, results, scores, hardware, times, notes]
    if with_charts:
        system = Section("System", [KeyValues(tables.system_rows(run.system))])
        sections += [_charts_section(run), _glossary_section(sections), system]
    report = RunReport(
        title=f"Veribench run {tables.run_name(run)}",
        date=format_utc(run.started_at),
        system=tables.system_line(run.system),
        tally=tables.status_summary(run),
        sections=[section for section in sections if section.blocks],
    )
    return map_strings(report, partial(without_paths, is_for_local_use=bool(run_file)))


def _glossary_section(sections: list[Section]) -> Section:
    blocks = (block for section in sections for block in section.blocks)
    columns = {name for block in blocks if isinstance(block, Table) for name in block.header}
    column_terms = [(name, meaning) for name, meaning in COLUMN_TERMS.items() if name in columns]
    return Section("Terms", [KeyValues([*GENERAL_TERMS.items(), *column_terms])])


def _results_section(run: Run) -> Section:
    section = Section("Results", list(tables.result_tables(run.results)))
    for curve in serving.load_curves(run.results):
        section.blocks.append(serving.load_table(curve))
    if any(map(has_valid_timings, run.results)):
        section.blocks.append(Footnote(tables.MEDIANS_NOTE))
    section.blocks.extend(map(Footnote, tables.evidence_notes(run.results)))
    return section


def _quality_section(run: Run) -> Section:
    section = Section("Quality", list(quality.quality_tables(run.results)))
    section.blocks.extend(map(Footnote, quality.recipe_lines(run.results)))
    if lines := list(quality.undecided_lines(run.results)):
        section.blocks.append(Sentences(lines))
    return section


def _ranking_section(run: Run, rankings: list[Ranking]) -> Section:
    section = Section("Ranking")
    section.blocks.extend(filter(None, (ranking_tables.ranking_table(ranking, run.duels) for ranking in rankings)))
    return section


def _search_section(run: Run) -> Section:
    return Section("Search", [dropped_table(run.tuning)] if run.tuning and run.tuning.dropped else [])


def _limits_section(run: Run, rankings: list[Ranking], with_charts: bool) -> Section:
    section = Section("Hardware limits", list(filter(None, [limits.limits_table(run.results)])))
    if sentences := limits.limit_sentences(run.results, rankings):
        section.blocks.append(Sentences(sentences))
    if with_charts and (rooflines := limits.roofline_charts(run.results)):
        section.blocks.append(Charts("Speed against arithmetic intensity", rooflines))
    return section


def _profiles_section(run: Run, rankings: list[Ranking]) -> Section:
    section = Section("Profiles", [table for ranking in rankings for table in profiles.difference_tables(ranking)])
    for result in (result for result in run.results if result.profile):
        section.blocks.extend([*profiles.profile_tables(result), Sentences(profiles.profile_sentences(result))])
    return section


def _findings_section(run: Run) -> Section:
    notes = [Note(kind, "", text) for kind, text in ranking_tables.finding_lines(run)]
    return Section("Findings", [Notes(notes)] if notes else [])


def _notes_section(run: Run) -> Section:
    logs: dict[tuple[str, str], Log] = {
        (r.status, r.reason): Log(r.log_tail, r.log or "") for r in reversed(run.results) if r.log_tail
    }
    notes = [Note(kind, cells, text, logs.get((kind, text))) for kind, cells, text in tables.run_notes(run)]
    return Section("Notes", [Notes(notes)] if notes else [])


def _charts_section(run: Run) -> Section:
    by_model = charts.charts_by_model(run.results, charts.model_charts)
    blocks = [Charts(title, model_charts) for title, model_charts in by_model.items()]
    method = Footnote("Bars come from each round's median. The line on a bar is its 95% interval.")
    has_bars = any(chart.kind in ("bars", "panels") for block in blocks for chart in block.charts)
    return Section("Charts", [method, *blocks] if has_bars else list(blocks))
