"""What somebody who was not there gets: the reports, the pull request's comment and a saved baseline."""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

from veribench.core.schema import Cpu, Headline, Round, Spec, System
from veribench.core.schema.cell_id import cell_id
from veribench.utils.reports.charts import model_charts, sample_charts
from veribench.utils.reports.files import write_reports
from veribench.utils.reports.private_paths import without_folders, without_paths
from veribench.utils.reports.terminal import make_console, print_run
from veribench.utils.results import read_run

import pytest

from helpers import ROOT
from simulate import result, run

HEADLINE = Headline(unit="frames/s")


def cell(ms, framework="onnx", memory_gb=0.1, source="m", **fields):
    """Its mean is ten times its median."""
    spec = Spec(model="m", source=source, framework=framework, batch_size=1)
    memory = {"peak_host_memory_gb": memory_gb}
    rounds = [Round(samples_ms=[ms * f, ms * f, 28 * ms * f], memory=memory) for f in (1 / 1.01, 1, 1.01)]
    metrics = {"throughput": 100 / ms, "latency_p50_ms": ms, "cv_percent": 135} | memory
    settings = {"spec": spec, "rounds": rounds, "metrics": metrics, "headline": HEADLINE} | spec.axes()
    return result(cell_id(spec), [], **settings | fields)


def reports(stored, capsys):
    write_reports(stored, path := Path("run_1.json"))
    print_run(make_console(), stored, path)
    written = {ending: path.with_suffix(f".{ending}").read_text(encoding="utf-8") for ending in ("md", "html", "csv")}
    return written | {"terminal": capsys.readouterr().out}


def test_every_view_shows_the_figure_that_the_gate_compares(cli, capsys):
    stored = run(cell(20), cell(40, "pytorch"), started_at="2026-03-04T05:06:07+00:00")
    shown = reports(stored, capsys)
    (row, _) = csv.DictReader(shown.pop("csv").splitlines())
    assert (float(row["throughput"]), float(row["median_headline"])) == (5, pytest.approx(50))
    shown["comment"] = cli("previous last --format markdown", stored, run(*stored.results, run_id="2"))[1]
    for text in shown.values():
        assert ("50.0" in text, "5.00" in text, "are medians" in text, "Noisy" in text) == (True, False, True, True)
    assert model_charts(stored.results)[0].marks[0].value == pytest.approx(50)
    assert "2026-03-04 05:06 UTC" in shown["html"] and "standard deviation" in shown["html"]


def test_the_answer_is_where_it_is_seen_first_and_skips_are_summed_up(capsys):
    skipped = [result(f"s{n}", [], status="SKIP", reason="no GPU", use_case="kernels", model="k") for n in range(3)]
    shown = reports(run(cell(20), cell(40, "pytorch"), *skipped), capsys)
    assert shown["terminal"].splitlines()[-1].startswith("Best throughput: onnx m")
    assert shown["md"].split("## ")[1].startswith("Answer\n\n- Best latency: onnx m")
    assert shown["html"].index("Best latency") < shown["html"].index("<table")
    assert "kernels (inference)" not in shown["md"] and "3 cells): no GPU" in shown["md"]
    assert reports(run(cell(20)), capsys)["terminal"].endswith("50.0 frames/s, at a median of 20.0 ms.\n")


def test_the_csv_gives_no_speed_for_a_wrong_answer(capsys):
    wrong = cell(20, status="FAIL", reason="check failed: x")
    (row,) = csv.DictReader(reports(run(wrong), capsys)["csv"].splitlines())
    assert [row[name] for name in ("throughput", "latency_p50_ms", "median_headline")] == ["", "", ""]
    assert row["peak_host_memory_gb"] == "0.1"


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
def test_paths(text, shown, kept_for_long):
    assert (without_paths(text), without_folders(text)) == (shown, kept_for_long or shown)


def test_no_report_holds_a_home_folder_or_the_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", "/srv/people/someone")
    folders = ["/srv/people/someone", sys.prefix, str(ROOT), str(tmp_path)]
    text = " ".join(f"{folder}/x.py" for folder in folders)
    failed = cell(9, "openvino", status="FAIL", reason=text, log_tail=text, log="logs/a.log", warnings=[text])
    stored = run(cell(20, model_file=f"{folders[0]}/.cache/m.onnx"), cell(40, "pytorch"), failed)
    for shown in reports(stored, capsys).values():
        assert ("~/x.py" in shown.replace("\\", ""), [each for each in folders if each in shown]) == (True, [])


def test_the_comment_names_runs_cells_and_units_as_people_do(cli):
    old, new = run(cell(20), run_id="1", tag="v1"), run(cell(30, memory_gb=0.3), run_id="2", commit="abcdef1234")
    code, out, _ = cli("previous last --format markdown", old, new)
    assert code == 1 and "v1 -&gt; abcdef1, threshold" in out and "onnx/custom" not in out
    assert "| slower | onnx m fp32 (unverified) cpu (unverified) b1 | frames/s | 50.0 | 33.3 |" in out
    assert "host memory is larger, from 100 MB to 300 MB. That is not gated" in out
    out = cli("v1 abcdef1 --format markdown --metric peak_host_memory_gb")[1]
    assert "| Host MB | 100 | 300 |" in out and "The gate fails: 1 larger" in out
    assert "slower" not in out and "not gated" not in out


def test_a_rise_from_zero_has_no_percentage(cli):
    old, new = (run(cell(20, metrics={"misses": n}), run_id=f"1{n}") for n in (0, 3))
    code, out, _ = cli("previous last --format markdown --metric misses:lower", old, new)
    assert (code, "| from 0 |" in out, "999" in out) == (1, True, False)


def test_the_comment_says_why_the_gate_refuses(cli):
    systems = [
        System(machine=name, machine_name="EPYC", given_name=name, cpu=Cpu(cores=n)) for n, name in enumerate("ab", 1)
    ]
    code, out, _ = cli("previous last --format markdown", *(run(cell(20), system=each) for each in systems))
    assert code == 2 and "cores 1 -&gt; 2" in out and "ran on a (EPYC)" in out and "ran on b (EPYC)" in out


def test_a_run_has_its_commit_and_its_machines_name(bench):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    Path("tracked").write_text("1")
    for words in (["init", "-q"], ["add", "tracked"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], check=True)
    Path("tracked").write_text("2")
    outcome = bench.toy("", env={"VERIBENCH_MACHINE_NAME": "rack 1"})
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert [(each["commit"], each["has_local_changes"]) for each in (outcome.run, *outcome.history)] == [
        (head, True)
    ] * 2
    assert outcome.history[0]["given_name"] == "rack 1" and "rack 1 (" in outcome.err


@pytest.mark.parametrize("metric", ["throughput", "latency_mean_ms", "latency_p95_ms", "peak_host_memory_gb", "load_s"])
def test_a_baseline_gates_as_its_run_does(cli, metric):
    old = read_run(next((ROOT / "tests/data/format1").glob("run_*.json")))
    old.results[0].spec = old.results[0].spec.model_copy(update={"source": "/data/models/mine.onnx"})
    new, rng = old.model_copy(update={"run_id": "new"}, deep=True), random.Random(0)
    for round_ in (round_ for each in new.results for round_ in each.rounds):
        round_.samples_ms = [ms * rng.uniform(0.9, 1.6) for ms in round_.samples_ms]
    assert cli("previous --save-baseline ci/speed.json", old, new)[0] == 0
    by_run, by_file = (cli(f"{name} last --format json --metric {metric}") for name in ("previous", "ci/speed.json"))
    assert by_file == by_run and json.loads(by_run[1])["cells"][0]["change_percent"] is not None
    text = Path("ci/speed.json").read_text()
    assert text.startswith('{\n  "format"') and '"/' not in text and "samples_ms" not in text


def test_a_baseline_replaces_only_a_baseline(cli):
    assert cli("last --save-baseline speed.json", run(cell(20)))[0] == cli("last --save-baseline speed.json")[0] == 0
    Path("mine.json").write_text("{}")
    for name in ("mine.json", "benchmark_results/run_0.json"):
        before = Path(name).read_bytes()
        code, _, err = cli(f"last --save-baseline {name}")
        assert (code, "is not a saved baseline" in err, Path(name).read_bytes()) == (2, True, before)
    assert "could gate nothing" in cli("last --save-baseline speed.json", run(cell(20, status="FAIL")))[2]


def test_a_thinned_chart_keeps_the_worst_samples_and_says_so():
    samples = [2.0 if n % 20 == 1 else 1.0 for n in range(10_000)]
    samples[9_998] = 500
    chart = sample_charts(result("c", [], rounds=[Round(samples_ms=samples)]))[0]
    assert max(mark.value for mark in chart.marks) == 500
    assert chart.note.startswith(f"{len(chart.marks):,} of 10,000")
