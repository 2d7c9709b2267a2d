"""The answer with which a run's report begins, and the notes that say each warning once."""

from pathlib import Path

from veribench.core.analysis.quality.assessment import describe_reference
from veribench.core.analysis.ranking.findings import findings
from veribench.core.common.notices import WarningKind
from veribench.core.schema import Check, Ran, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.core.schema.quality import Quality
from veribench.utils.reports.files import flatten_result
from veribench.utils.reports.html_page import as_html
from veribench.utils.reports.run_report import run_report
from veribench.utils.reports.terminal import make_console, print_run

import pytest
from drawn_pages import Page
from rich.console import Console

from simulate import result, run


def cell(ms, precision="fp32", batch=1, model="m", verdict=None, loss=0.0, **fields):
    """The reference's accuracy is 90%."""
    spec = Spec(framework="onnx", model=model, source=model, precision=precision, batch_size=batch)
    metrics = {"throughput": 1000 * batch / ms}
    if verdict:
        lost = {} if verdict == "reference" else {"loss": loss, "interval": (loss - 0.9, loss + 0.9)}
        scored = {"measure": "accuracy_percent", "samples": 500, "data": "val", "reference": "onnx m fp32"}
        fields["quality"], metrics["accuracy_percent"] = Quality(verdict=verdict, limit=1, **scored, **lost), 90 - loss
    if verdict == "lost":
        fields |= {"status": "FAIL", "reason": "quality lost: a lot", "log_tail": "an unrelated line"}
    ran = Ran(precision=precision, device="cpu", evidence="observed")
    return result(
        cell_id(spec), [ms / 1.01, ms, ms * 1.01], spec=spec, ran=ran, metrics=metrics, **spec.axes(), **fields
    )


def page_of(*results):
    return Page(as_html(run_report(run(*results), with_charts=True)))


def test_a_sweep_gives_the_range_of_its_speed_ups_first():
    times = {("a", 1): 60, ("a", 8): 80, ("b", 1): 100, ("b", 8): 70}
    cells = [
        cell(ms, name, batch, model)
        for (model, batch), fp32 in times.items()
        for name, ms in [("fp32", fp32), ("int8", 10)]
    ]
    overview, first, _ = (text for _, text in page_of(*cells).decisions)
    assert overview.startswith(
        "Against each model's baseline at the same batch size, onnx int8 cpu was 6.00x to 10.00x"
    )
    assert "800 samples/s. It is 8.00x as fast as the baseline, onnx fp32 cpu b8 (95% confidence interval" in first
    assert "onnx int8 cpu was 6.00x to 8.00x as fast" in first and "quality was not scored on data" in first


def test_a_faster_cell_whose_quality_is_undecided_leads_the_answer():
    reference = cell(30, verdict="reference")
    ((tone, text),) = page_of(reference, cell(10, "int8", verdict="undecided", loss=0.4)).decisions
    assert (tone, text.partition(",")[2][:58]) == (
        "warning",
        " but its quality is undecided: onnx m int8 cpu b1, 100 sam",
    )
    assert "3.00x as fast as the baseline" in text and "Fastest with proven quality: onnx m fp32" in text
    assert "accuracy worsened by 0.40 points, from 90.00% to 89.60%" in text
    ((tone, text),) = page_of(reference, cell(50, "int8", verdict="undecided", loss=0.4)).decisions
    assert (tone, text.startswith("Fastest: onnx m fp32"), "undecided" in text) == ("good", True, False)


def test_an_undecided_cell_that_leads_only_in_latency_is_not_called_the_fastest():
    cells = [
        cell(30, verdict="reference"),
        cell(40, batch=8, verdict="reference"),
        cell(10, "int8", verdict="undecided"),
    ]
    assert page_of(*cells).decisions[0][1].startswith("Best latency, but its quality is undecided: onnx m int8")


@pytest.mark.parametrize(
    ("fields", "tone"),
    [({}, "good"), ({"check_level": "finite"}, "warning"), ({"was_quantized": True}, "warning")],
)
def test_a_winner_is_green_only_if_it_is_shown_to_be_right(fields, tone):
    winner = cell(10, "fp16", **{"check_level": "parity"} | fields)
    assert [page_of(*cells).decisions[0][0] for cells in ([winner], [winner, cell(30)])] == [tone, tone]


def test_rejected_cells_are_in_the_answer_with_their_reason_and_speed_and_without_their_log():
    cells = [cell(60 * n, batch=n, verdict="reference") for n in (1, 2)]
    cells += [cell(10 * n, "int8", n, verdict="lost", loss=7) for n in (1, 2)]
    page = page_of(*cells)
    tone, text = page.decisions[1]
    assert (tone, text.startswith("2 cells lost too much quality. FAIL onnx m int8 cpu b1, b2 (6.00x as")) == (
        "bad",
        True,
    )
    assert "from 90.00% to 83.00%" in text and "unrelated" not in page.text
    assert page.column("samples/s", "Status") == ["16.7", "16.7", "100", "100"]
    assert flatten_result(cells[-1])["median_headline"] == pytest.approx(100)


def test_each_kind_of_failure_reaches_the_answer_and_the_notes_have_the_rest():
    slow = [cell(9, batch=n, status="FAIL", reason=f"over budget: by {n}") for n in range(1, 6)]
    page = page_of(
        *slow, cell(9, "int8", status="FAIL", reason="OOM: no room"), cell(9, "fp16", status="SKIP", reason="no GPU")
    )
    ((_, text),) = page.decisions
    assert text.startswith("No cell passed: 6 cells failed and 1 cell could not run.")
    assert [part in text for part in ("by 1", "no room", "no GPU", "3 more FAILs", "by 5")] == [True] * 4 + [False]
    assert [page.text.count(f"by {n}") for n in range(1, 6)] == [1] * 5


def test_a_missed_known_answer_is_in_the_answer():
    missed = Check(name="top1", passed=True, level="finite", remark="missed the built-in known answer")
    assert page_of(cell(10, checks=[missed])).decisions[1] == [
        "warning",
        "onnx m fp32 cpu b1 passed, but missed the built-in known answer. ",
    ]


@pytest.mark.parametrize(
    ("measure", "score", "loss", "shown"),
    [
        ("accuracy_percent", 80, 2.5, "whose accuracy is 82.50%"),
        ("word_error_percent", 12, 2, "whose word error rate is 10.00%"),
        ("perplexity", 55, 10, "whose perplexity is 50.00"),
        ("ndcg_at_10", 0.6, 5, "whose NDCG@10 is 0.6500"),
        ("map_50_95", 30, -1, "whose mAP 50-95 is 29.00"),
        ("embedding_cosine", 0.99, 1, "r"),
    ],
)
def test_the_references_score_is_shown_though_it_is_no_cell(measure, score, loss, shown):
    quality = Quality(verdict="lost", limit=1, reference="r", measure=measure, loss=loss)
    assert describe_reference(quality, {measure: score}).rpartition(", ")[2] == shown


@pytest.mark.parametrize("cpu_time_ms", [10, 1])
def test_a_warning_that_every_cell_words_differently_is_said_once(capsys, cpu_time_ms):
    cells = [cell(10, batch=n) for n in range(1, 5)]
    for each in cells:
        each.warn(WarningKind.BUSY_CPU.message(f"other processes used 0.{each.batch_size} cores"))
    cells[0].metrics |= {"cpu_time_ms": cpu_time_ms, "latency_mean_ms": 10}  # Little CPU time makes it a finding.
    print_run(make_console(), run(*cells, findings=findings(cells)), Path("run.json"))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "busy CPU" in line)
    assert "also in 3 other cells" in line


@pytest.mark.parametrize(("height", "times"), [(200, 1), (15, 2)])
def test_a_terminal_gets_the_answer_again_if_it_has_scrolled_away(capsys, height, times):
    console = Console(force_terminal=True, color_system=None, width=100, height=height)
    print_run(console, run(cell(30), cell(10, "int8")), Path("run.json"))
    out = capsys.readouterr().out
    assert (out.lstrip().startswith("Fastest: onnx m int8"), out.count("Fastest: ")) == (True, times)
