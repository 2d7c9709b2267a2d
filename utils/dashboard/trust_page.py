"""The page "Can I trust this figure?", which shows one result with its evidence."""

from pathlib import Path

from veribench.core.analysis.ranking.findings import findings
from veribench.core.schema import Result, Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.index import HistoryIndex
from veribench.utils.dashboard.widgets import show_charts, show_quality, show_table, show_text
from veribench.utils.options.script_args import join_words
from veribench.utils.reports import charts, profiles, tables
from veribench.utils.reports.conclusion import describe_speed
from veribench.utils.reports.reproduce import reproduce_flags
from veribench.utils.reports.text import format_number, one_line

import pandas as pd
import streamlit as st


def show_trust_page(index: HistoryIndex, rows: pd.DataFrame) -> None:
    """Draw the chosen result's status, samples, checks and files, and the command that measures it again."""
    left, right = st.columns(2)
    with left:
        rows = widgets.pick_model(rows)
    with right:
        rows = widgets.pick_run("Run", "run", rows)
    run, folder = index.run(rows)
    results = {result.id: result for result in run.results if result.id in set(rows["id"])}
    if not results:
        st.warning("This run's lines in the history are damaged.")
        return
    options = sorted(results, key=lambda name: results[name].status == "SKIP")
    result = results[widgets.pick("Result", "result", options, lambda name: one_line(f"{results[name].status} {name}"))]
    figure = f"{describe_speed(result)}, checked by {tables.CHECK_LEVEL_NAMES[result.check_level]}"
    show_text(
        f"{result.status}: {result.reason or figure}",
        {"PASS": st.success, "FAIL": st.error, "SKIP": st.info}[result.status],
    )
    if folder is None or run.is_baseline:
        st.warning("The run file is gone, so there are no samples to show. The history keeps each round's median.")
    show_charts(charts.sample_charts(result))
    show_quality([result])
    widgets.show_limits([result])
    for table in profiles.profile_tables(result):
        show_table(table)
    _show_evidence(result, run)
    _show_image_and_log(result, folder)
    st.subheader("Measure it again")
    st.code(f"veribench {one_line(join_words(reproduce_flags(result)))}", "bash", wrap_lines=True)


def _format_field(name: str, value: object) -> str:
    """Format a field of `ran`. A dict holds shares if the field's name says so, and otherwise counts."""
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key} {100 * n:.3g}%" if name.endswith("shares") else f"{n} {key}" for key, n in value.items())


def _show_evidence(result: Result, run: Run) -> None:
    """Draw a result's checks, what really ran, its rounds and its findings."""
    ran = result.ran.to_dict()
    rows_by_title = {
        "Checks": [{"Check": c.name, "Passed": "yes" if c.passed else "NO", "Detail": c.detail} for c in result.checks],
        "What really ran": [{name: _format_field(name, value) for name, value in ran.items()}] if ran else [],
        "Rounds": [
            {"Round": str(n), "Median ms": format_number(r.median()), "First call ms": format_number(r.first_call_ms)}
            | {"Load s": format_number(r.load_s), "Isolation": r.isolation or "", "Clock": r.clock or ""}
            for n, r in enumerate(result.rounds, 1)
        ],
    }
    for title, rows in rows_by_title.items():
        if rows:
            st.subheader(title)
            show_table(tables.make_table("", rows, {"Round", "Median ms", "First call ms", "Load s"}))
    finding_by_kind = {
        finding.kind: f"{finding.kind}: {finding.evidence}. Next: {finding.next_step}."
        for finding in findings(run.results)
        if finding.id == result.id
    }
    notes = [
        *finding_by_kind.values(),
        *(text for text in result.warnings if result.kind_of(text) not in finding_by_kind),
    ]
    if notes:
        st.subheader("Findings")
        for note in notes:
            show_text(note, st.warning)


def _show_image_and_log(result: Result, folder: Path | None) -> None:
    """Draw the result's generated image, if it lies inside the results folder, and the tail of its log."""
    if folder and "image" in result.artifacts:
        image = (folder / result.artifacts["image"]).resolve()
        if image.is_relative_to(folder.resolve()) and image.is_file():
            st.image(str(image), caption="The first image of the batch")
    if result.log_tail:
        st.subheader("Log tail")
        st.code("\n".join(map(one_line, result.log_tail.splitlines())), None)
