"""The page "Can I trust this figure?", which shows one result with its evidence."""

from pathlib import Path

from veribench.core.analysis.ranking.findings import findings
from veribench.core.analysis.ranking.rankings import has_valid_timings, is_load_test
from veribench.core.schema import Result, Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.drawing import show_sections
from veribench.utils.dashboard.index import HistoryIndex, Selection
from veribench.utils.reports import charts, labels, notes, run_report, serving, tables
from veribench.utils.reports.conclusion import tone_of
from veribench.utils.reports.document import (
    ANSWER,
    Block,
    Charts,
    Commands,
    Decision,
    Footnote,
    KeyValues,
    Notes,
    Section,
)
from veribench.utils.reports.quality import quality_sentence
from veribench.utils.reports.reproduce import measuring_command
from veribench.utils.reports.text import format_number

import streamlit as st


def show_trust_page(index: HistoryIndex, selection: Selection) -> None:
    """Draw the chosen result's status, samples, checks and files, and the command that measures it again."""
    rows = widgets.pick_model_and_machine(index, selection.rows)
    left, right = st.columns(2)
    with left:
        rows = widgets.pick_run("Run", "run", rows)
    run, folder = index.run(rows)
    results = {result.id: result for result in run.results if result.id in set(rows["id"])}
    if not results:
        st.warning("This run's lines in the history are damaged.")
        return
    options, names = (
        sorted(results, key=lambda key: results[key].status == "SKIP"),
        labels.distinct_names(results.values()),
    )
    with right:
        result = results[widgets.pick("Result", "result", options, lambda key: f"{results[key].status} {names[key]}")]
    answer: list[Block] = [_verdict(result), *serving.serving_decisions([result])]
    if folder is None or run.is_baseline:
        answer.append(
            Footnote("The run file is gone, so there are no samples to show. The history keeps each round's median.")
        )
    drawn = [*serving.load_charts([result] if result.capacity else []), *charts.sample_charts(result)]
    caption = "With the same settings" if folder else "Without the run file its paths are shortened, so check them"
    show_sections(
        [
            Section(ANSWER, answer),
            run_report.serving_section([result]),
            run_report.results_section([result]),
            run_report.quality_section([result]),
            Section("Charts", [Charts("", drawn)] if drawn else []),
            *_evidence_sections(result, run),
            run_report.limits_section([result], [], with_charts=True),
            run_report.profiles_section([result], []),
            run_report.search_section(run),
            Section(
                "Measure it again",
                [Commands(caption, [measuring_command(result, index.output_dir(rows))])],
            ),
        ]
    )
    _show_image(result, folder)


def _verdict(result: Result) -> Decision:
    """Return the page's banner. It is green only for a pass that no check or verdict on quality leaves in doubt."""
    speed = (
        [f"It ran at {labels.describe_speed(result)}."]
        if has_valid_timings(result) and not is_load_test(result)
        else []
    )
    if result.status != "PASS":
        return Decision("bad" if result.status == "FAIL" else "neutral", [f"{result.status}: {result.reason}"], speed)
    headline = f"PASS: {labels.describe_speed(result)}." if speed else "PASS: the server's replies passed their checks."
    details = [quality_sentence(result)] if speed else []
    return Decision(tone_of([result]), [headline, *notes.missed_known_answers([result])], details)


def _format_field(name: str, value: object) -> str:
    """Format a field of `ran`. A dict holds shares if the field's name says so, and otherwise counts."""
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key} {100 * n:.3g}%" if name.endswith("shares") else f"{n} {key}" for key, n in value.items())


def _evidence_sections(result: Result, run: Run) -> list[Section]:
    """Return the sections with a result's checks, what really ran, its rounds, and its findings and log."""
    checks = [
        {"Check": check.name, "Passed": check.remark or ("yes" if check.passed else "NO"), "Detail": check.detail}
        for check in result.checks
    ]
    ran = [(name.replace("_", " "), _format_field(name, value)) for name, value in result.ran.to_dict().items()]
    rounds = [
        {"Round": str(n), "Median ms": format_number(r.median()), "First call ms": format_number(r.first_call_ms)}
        | {"Load s": format_number(r.load_s), "Isolation": r.isolation or "", "Clock": r.clock or ""}
        for n, r in enumerate(result.rounds, 1)
    ]
    own_findings = [finding for finding in findings(run.results) if finding.id == result.id]
    remarks = [*notes.finding_notes([result], own_findings), *notes.warning_notes([result], own_findings)]
    remarks += [note for note in notes.problem_notes([result]) if note.log]
    figures = {"Round", "Median ms", "First call ms", "Load s"}
    return [
        Section("Checks", [tables.make_table("", checks, set())] if checks else []),
        Section("What really ran", [KeyValues(ran)] if ran else []),
        Section("Rounds", [tables.make_table("", rounds, figures)] if rounds else []),
        Section("Findings", [Notes(remarks)] if remarks else []),
    ]


def _show_image(result: Result, folder: Path | None) -> None:
    """Draw the result's generated image, if it lies inside the results folder."""
    if folder and "image" in result.artifacts:
        image = (folder / result.artifacts["image"]).resolve()
        if image.is_relative_to(folder.resolve()) and image.is_file():
            st.image(str(image), caption="The first image of the batch")
