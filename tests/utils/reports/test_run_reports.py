"""A run's terminal, Markdown, HTML and CSV reports, and its plots."""

import csv
import shutil
import sys
from pathlib import Path

from veribench.core.analysis.ranking.findings import findings
from veribench.core.schema import Round
from veribench.utils.reports.charts import model_charts, sample_charts
from veribench.utils.reports.files import flatten_result, write_reports
from veribench.utils.reports.private_paths import without_folders, without_paths
from veribench.utils.reports.terminal import make_console, print_run

import pytest
from drawn_pages import Page

from helpers import FIXTURES, ROOT
from made_up_runs import skewed_result
from simulate import result, run


def reports(stored, capsys):
    write_reports(stored, path := Path("run_1.json"))
    print_run(make_console(), stored, path)
    written = {ending: path.with_suffix(f".{ending}").read_text(encoding="utf-8") for ending in ("md", "html", "csv")}
    return written | {"terminal": capsys.readouterr().out}


def test_every_view_shows_the_figure_that_the_gate_compares(cli, capsys):
    stored = run(skewed_result(20), skewed_result(40, "pytorch"), started_at="2026-03-04T05:06:07+00:00")
    stored.findings = findings(stored.results)
    shown = reports(stored, capsys)
    (row, _) = csv.DictReader(shown.pop("csv").splitlines())
    assert (float(row["throughput"]), float(row["median_headline"])) == (5, pytest.approx(50))
    shown["comment"] = cli("previous last --format markdown", stored, run(*stored.results, run_id="2"))[1]
    for text in shown.values():
        assert ("50.0" in text, "5.00" in text, "are medians" in text, "noisy" in text.lower()) == (
            True,
            False,
            True,
            True,
        )
    assert model_charts(stored.results)[0].marks[0].value == pytest.approx(50)
    assert "2026-03-04 05:06 UTC" in shown["html"] and "standard deviation" in shown["html"]


def test_the_answer_is_shown_first_and_skips_are_summarised(capsys):
    skipped = [result(f"s{n}", [], status="SKIP", reason="no GPU", use_case="kernels", model="k") for n in range(3)]
    shown = reports(run(skewed_result(20), skewed_result(40, "pytorch"), *skipped), capsys)
    assert shown["terminal"].startswith("Fastest: onnx m")
    assert shown["md"].split("## ")[1].startswith("Answer\n\n**Fastest: onnx m")
    assert shown["html"].index("Fastest: ") < shown["html"].index("<table")
    assert "kernels (inference)" not in shown["md"] and "3 cells): no GPU" in shown["md"]
    first_line = reports(run(skewed_result(20)), capsys)["terminal"].splitlines()[0]
    assert first_line.endswith("50.0 frames/s, at a median of 20.0 ms.")


def test_the_csv_gives_no_speed_for_a_wrong_answer(capsys):
    wrong = skewed_result(20, status="FAIL", reason="check failed: x")
    (row,) = csv.DictReader(reports(run(wrong), capsys)["csv"].splitlines())
    assert [row[name] for name in ("throughput", "latency_p50_ms", "median_headline")] == ["", "", ""]
    assert row["peak_host_memory_gb"] == "0.1"


def test_a_recorded_metric_never_overwrites_another_column():
    row = flatten_result(result("c", [1, 2], metrics={"precision": 0.9, "recorded_precision": 0.5}))
    assert [row[f"{'recorded_' * n}precision"] for n in range(3)] == ["fp32", 0.5, 0.9]


def test_the_report_is_self_contained_and_keeps_names_as_text(bench):
    name = '<img src=x onerror="f()">'
    outcome = bench.toy("--fault markup --at 4", "--model", name, "--batch_size", 1, 2, 4)
    page = Page(outcome.run_file.with_suffix(".html").read_text(encoding="utf-8"))
    assert "svg" in page.tags
    winner = page.decisions[0][1]  # Noise decides whether one cell leads in both latency and throughput.
    assert winner.startswith(("Best latency: ", "Fastest: ")) and name in winner
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "onerror"}
    assert page.links and all(link.startswith("#") for link in page.links)
    assert [part for part in (name, "[/nope] <script>", "samples/s", "Libraries") if part not in page.text] == []


def test_markup_in_names_and_reasons_is_escaped(bench):
    outcome = bench.toy("--fault markup", "--model", "=1+1|[red]<b>")
    with outcome.run_file.with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    markdown = outcome.run_file.with_suffix(".md").read_text(encoding="utf-8")
    assert row["model"] == "'=1+1|[red]<b>"
    assert r"=1+1\|\[red\]&lt;b&gt;" in markdown
    assert "<script>" not in markdown
    assert "[bold]x[/nope]" in outcome.out
    assert "\x1b" not in outcome.out + outcome.err + markdown + row["reason"]


@pytest.mark.parametrize(
    ("text", "shown", "kept_for_long"),
    [
        ('File "/opt/env/lib/python3.12/site-packages/torch/nn.py"', 'File "torch/nn.py"', None),
        (r"C:\Users\A B\env\Lib\site-packages\torch\nn.py", r"torch\nn.py", None),
        ("cannot read /home/someone/models/a.onnx", "cannot read ~/models/a.onnx", "cannot read a.onnx"),
        (r"in C:\Users\A B\a.onnx", r"in ~\a.onnx", "in a.onnx"),
        ("--a /data/x/y --b /data/my files/z", "--a /data/x/y --b /data/my files/z", "--a y --b z"),
        ("http://host/home/page, 3 tokens/s, org/root", "http://host/home/page, 3 tokens/s, org/root", None),
    ],
)
def test_private_paths_are_shortened(text, shown, kept_for_long):
    assert (without_paths(text), without_folders(text)) == (shown, kept_for_long or shown)


def test_no_report_holds_a_home_folder_or_the_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", "/srv/people/someone")
    folders = ["/srv/people/someone", sys.prefix, str(ROOT), str(tmp_path)]
    text = " ".join(f"{folder}/x.py" for folder in folders)
    failed = skewed_result(9, "openvino", status="FAIL", reason=text, log_tail=text, log="logs/a.log", warnings=[text])
    stored = run(skewed_result(20, model_file=f"{folders[0]}/.cache/m.onnx"), skewed_result(40, "pytorch"), failed)
    for shown in reports(stored, capsys).values():
        assert ("~/x.py" in shown.replace("\\", ""), [each for each in folders if each in shown]) == (True, [])


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("svg", b"<svg")])
def test_reports_and_plots_are_made_again_from_a_stored_run(bench, kind, start):
    shutil.copytree(FIXTURES / "format1", bench.folder)
    outcome = bench("--report", "last", "--plots", kind)
    assert "Model size" in Page(outcome.run_file.with_suffix(".html").read_text(encoding="utf-8")).text
    images = list(bench.folder.glob(f"plots/*/*.{kind}"))
    assert {path.read_bytes()[:4] for path in images} == {start}
    assert {"speed", "latency", "size"} <= {path.stem.rpartition("-")[2] for path in images}
    with (images[0].parent / "samples.csv").open(newline="") as file:
        timed = [float(row["ms"]) for row in csv.DictReader(file) if row["series"] == "timed"]
    assert timed == [ms for result in outcome.results for round_ in result["rounds"] for ms in round_["samples_ms"]]


def test_a_downsampled_chart_keeps_the_worst_samples_and_says_so():
    samples = [2.0 if n % 20 == 1 else 1.0 for n in range(10_000)]
    samples[9_998] = 500
    chart = sample_charts(result("c", [], rounds=[Round(samples_ms=samples)]))[0]
    assert max(mark.value for mark in chart.marks) == 500
    assert chart.note.startswith(f"{len(chart.marks):,} of 10,000")
