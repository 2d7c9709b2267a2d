"""Can I trust this figure? One result, with its evidence."""

from pathlib import Path

from veribench.core.analysis.ranking.findings import findings
from veribench.core.schema import Result, Run
from veribench.utils.dashboard import widgets
from veribench.utils.dashboard.fastest_page import show_quality
from veribench.utils.dashboard.index import Index
from veribench.utils.dashboard.widgets import say, show_charts, show_table
from veribench.utils.options.script_args import join
from veribench.utils.reports import charts, tables
from veribench.utils.reports.conclusion import in_figures
from veribench.utils.reports.reproduce import flags_of
from veribench.utils.reports.text import number, one_line

import pandas as pd
import streamlit as st


def trust(index: Index, rows: pd.DataFrame) -> None:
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
    figure = f"{in_figures(result)}, checked by {tables.LEVELS[result.check_level]}"
    say(
        f"{result.status}: {result.reason or figure}",
        {"PASS": st.success, "FAIL": st.error, "SKIP": st.info}[result.status],
    )
    if folder is None or run.is_baseline:
        st.warning("The run file is gone, so the samples are too. The history keeps each round's median.")
    show_charts(charts.sample_charts(result))
    show_quality([result])
    _evidence(result, run)
    _files(result, folder)
    st.subheader("Measure it again")
    st.code(f"veribench {one_line(join(flags_of(result)))}", "bash", wrap_lines=True)


def _readable(name: str, value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key} {100 * n:.3g}%" if name.endswith("shares") else f"{n} {key}" for key, n in value.items())


def _evidence(result: Result, run: Run) -> None:
    ran = result.ran.to_dict()
    shown = {
        "Checks": [{"Check": c.name, "Passed": "yes" if c.passed else "NO", "Detail": c.detail} for c in result.checks],
        "What really ran": [{name: _readable(name, value) for name, value in ran.items()}] if ran else [],
        "Rounds": [
            {"Round": str(n), "Median ms": number(r.median()), "First call ms": number(r.first_call_ms)}
            | {"Load s": number(r.load_s), "Isolation": r.isolation or "", "Clock": r.clock or ""}
            for n, r in enumerate(result.rounds, 1)
        ],
    }
    for title, found in shown.items():
        if found:
            st.subheader(title)
            show_table(tables.table_of("", found, {"Round", "Median ms", "First call ms", "Load s"}))
    own = {f.kind: f"{f.kind}: {f.evidence}. Next: {f.next_step}." for f in findings(run.results) if f.id == result.id}
    if notes := [*own.values(), *(text for text in result.warnings if result.kind_of(text) not in own)]:
        st.subheader("Findings")
        for note in notes:
            say(note, st.warning)


def _files(result: Result, folder: Path | None) -> None:
    if folder and "image" in result.artifacts:
        image = (folder / result.artifacts["image"]).resolve()
        if image.is_relative_to(folder.resolve()) and image.is_file():
            st.image(str(image), caption="The first image of the batch")
    if result.log_tail:
        st.subheader("Log tail")
        st.code("\n".join(map(one_line, result.log_tail.splitlines())), None)
