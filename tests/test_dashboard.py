"""The dashboard's pages in Streamlit's AppTest. test_pages_in_a_browser.py checks what a browser makes of them."""

import csv
import io
import json
import shutil
from pathlib import Path

from veribench import benchmark, compare
from veribench.core.analysis.metrics.definitions import headline_for
from veribench.core.schema import Check, Cpu, Ran, Round, Spec, System
from veribench.core.schema.run import Duel
from veribench.utils.dashboard.index import build_index, current_index
from veribench.utils.store.history_lines import make_history_entry

import pytest
from drawn_pages import Page

from helpers import ROOT, TOY, card, made_up_system
from made_up_runs import NOISY, QUIET, result_on, scaled
from openai_mock import running
from simulate import result, run

PAGES = ["fastest", "slower", "machines", "trust"]
NASTY = "<img src=x>[a](b) :red[c]"


def write_history(folder, machine="m1", days=12):
    """The stored fixture as a daily series. From day 8 it is slower, and torch is newer."""
    folder.mkdir(exist_ok=True)
    with (folder / "history.jsonl").open("a", encoding="utf-8") as file:
        for day in range(days):
            for text in (ROOT / "tests/data/format1/history.jsonl").read_text(encoding="utf-8").splitlines():
                line = json.loads(text) | {"run_id": f"day{day:02}", "time": f"2026-01-{day + 1:02}T00:00:00+00:00"}
                line |= {"machine": machine, "machine_name": f"{machine} {NASTY}", "tag": f"build{day}"}
                line["system"] |= {"machine": machine, "libraries": {"torch": "2.15" if day >= 8 else "2.14"}}
                for number, round_ in enumerate(line["rounds"]):
                    round_["median_ms"] = (30 + 0.1 * number) * (1.5 if day >= 8 else 1)
                print(json.dumps(line), file=file)


@pytest.fixture
def open_page(bench, monkeypatch):
    from streamlit.testing.v1 import AppTest

    monkeypatch.setenv("VERIBENCH_RESULTS", str(bench.folder))
    monkeypatch.setattr("sys.argv", ["dashboard.py"])

    def open_(**query):
        app = AppTest.from_file(str(ROOT / "dashboard.py"), default_timeout=120)
        app.query_params.update(query)
        assert not app.run().exception
        return app

    return open_


def drawn(app):
    return Page("".join(each.proto.body for each in app.get("html")))


def said(app):
    kinds = (app.markdown, app.caption, app.info, app.warning, app.error, app.success)
    return " ".join(each.value for kind in kinds for each in kind).replace("\\", "") + drawn(app).text


def charts_of(app):
    return " ".join(
        chart.proto.spec for kind in ("vega_lite_chart", "arrow_vega_lite_chart") for chart in app.get(kind)
    )


def test_an_empty_history_says_how_to_make_one_where_the_dashboard_looks(bench, open_page):
    assert open_page().code[0].value == f"veribench --preset quick --output-dir {bench.folder}"


@pytest.mark.parametrize("page", PAGES)
def test_a_torn_line_and_missing_run_files_break_nothing(bench, open_page, page):
    write_history(bench.folder)
    with (bench.folder / "history.jsonl").open("a") as file:
        file.write('{"id": "torn')
    app = open_page(page=page)
    assert "1 torn line" in app.warning[0].value
    assert drawn(app).decisions


def test_filters_come_from_the_url_and_go_to_it(bench, open_page):
    write_history(bench.folder)
    app = open_page(framework="onnx", of="resnet18: classification (inference)")
    assert "FAIL onnx resnet18" in said(app) and "SKIP onnx resnet18" in said(app) and "SKIP pytorch" not in said(app)
    app.multiselect(key="framework").set_value(["pytorch"]).run()
    assert "pytorch resnet18" in said(app) and "onnx resnet18" not in said(app)
    assert app.query_params["framework"] in ("pytorch", ["pytorch"])
    assert open_page(**{"from": "2026-02-01"}).info[0].value == "No result matches the filters."


def test_a_link_with_an_unknown_value_says_so(bench, open_page):
    write_history(bench.folder, days=1)
    app = open_page(tag="nightly")
    assert "No result has the tag nightly" in said(app) and not drawn(app).tables
    assert "There are no results for vgg, so" in said(open_page(of="vgg"))


def test_a_step_in_the_history_names_its_build_and_links_to_its_two_runs(bench, open_page):
    write_history(bench.folder)
    app = open_page(page="slower", of="resnet18: classification (inference)", precision="fp32", framework="onnx")
    assert "Slower since run day08 (build8)" in said(app) and "What changed: torch 2.14 -> 2.15" in said(app)
    assert "slower: build8" in charts_of(app)
    next(each for each in app.button if "run before" in each.label).click().run()
    assert [app.selectbox(key=side).value for side in ("baseline", "candidate")] == ["day07@m1", "day08@m1"]
    assert "The gate fails" in said(app) and "The filters hide" in said(app)
    assert all(name.startswith("onnx") and "fp32" in name for name in drawn(app).column("Cell", "Verdict"))
    assert "The gate passes" in said(
        open_page(page="slower", tab="runs", baseline="day07@m1", candidate="day08@m1", threshold="80")
    )
    assert "a lasting change needs 6 runs to show, and this cell has 1." in said(open_page(page="slower", tag="build3"))


def test_two_runs_get_the_verdicts_of_compare_py(bench, open_page, capsys):
    for number, ms in enumerate((10, 11, 12, 12.9), 1):
        cells = (result(f"b{n}", [ms * n, ms * n * 1.01], batch_size=n) for n in (1, 2))
        store(bench.folder, run(*cells, run_id=str(number), started_at=f"2026-01-0{number}"))
    compare.main(["previous", "last", "--format", "json", "--output-dir", str(bench.folder)])
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert {cell["method"] for cell in cells} == {"rounds+history"}
    expected = {cell["id"][-2:]: (cell["verdict"], f"{cell['change_percent']:+.1f}%") for cell in cells}
    shown = drawn(open_page(page="slower", tab="runs")).table_with("Verdict")
    assert {row["Cell"][-2:]: (row["Verdict"], row["Change"]) for row in shown} == expected


def test_histories_merge_without_duplicates(bench, open_page):
    from veribench.utils.dashboard.app import as_csv

    write_history(bench.folder, days=2)
    other = shutil.copytree(bench.folder, bench.cwd / "other")
    write_history(other, "m2", days=2)
    alone, merged = (
        build_index([f / "history.jsonl" for f in folders]) for folders in ([bench.folder], [bench.folder, other])
    )
    assert (
        len(merged.rows) == 2 * len(alone.rows) == len(list(csv.DictReader(io.StringIO(as_csv(merged, merged.rows)))))
    )
    app = open_page(page="machines")
    app.text_area(key="more").set_value(str(other)).run()
    assert set(drawn(app).column("Machine", "Cell")) == {f"m1 {NASTY}", f"m2 {NASTY}"}
    assert app.query_params["more"] in (str(other), [str(other)])


def test_more_histories_accepts_a_run_file_and_names_files_it_cannot_read(open_page):
    Path("notes.txt").write_text("one\ntwo\n")
    app = open_page(more=["~results", "notes.txt", str(next((ROOT / "tests/data/format1").glob("run_*.json")))])
    assert "~results." in said(app) and "neither a history nor a run file" in said(app) and "torn" not in said(app)
    assert "decode tokens/s, and the first token after" in said(app)


def store(folder, stored):
    folder.mkdir(exist_ok=True)
    (folder / f"run_{stored.run_id}.json").write_text(stored.to_json(), encoding="utf-8")
    with (folder / "history.jsonl").open("a", encoding="utf-8") as file:
        file.writelines(
            make_history_entry(each, stored, f"2026-01-0{stored.run_id}").to_json() + "\n" for each in stored.results
        )


def test_machines_with_the_same_name_are_told_apart_in_the_chart_and_the_table(bench, open_page):
    from veribench.utils.dashboard.app import as_csv

    for number, (machine, name, ms) in enumerate([("m1", None, 20), ("m2", "left", 40), ("m2", "right", 10)], 1):
        system = System(machine=machine, machine_name="EPYC", given_name=name, cpu=Cpu(generation=machine))
        each = result("c", [ms / 1.01, ms, ms * 1.01], metrics={"throughput": ms, "cv_percent": 30})
        store(bench.folder, run(each, run_id=str(number), system=system))
    app = open_page(page="machines", **{"name.m1": "desk"})
    shown = [(row["Machine"], row["samples/s"], row["Ratio"][:5]) for row in drawn(app).table_with("Cell")]
    assert shown == [("desk", "50.0", ""), ("left", "25.0", "0.50x"), ("right", "100", "2.00x")] and "Noisy" in said(
        app
    )
    assert list(drawn(app).table_with("left")[0].values()) == ["CPU generation", "m1", "m2", "m2"]
    index = build_index([bench.folder / "history.jsonl"])
    rows = csv.DictReader(io.StringIO(as_csv(index, index.rows)))
    assert [(row["machine"], row["machine_id"]) for row in rows] == [("EPYC", "m1"), ("left", "m2"), ("right", "m2")]


def test_every_page_shows_gpu_energy_image_and_live_pair_results(bench, open_page):
    from PIL import Image

    def picture(precision, seconds):
        memory, energy = {"peak_device_memory_gb": 9.5}, {"mean_power_w": 300, "joules_per_sample": 300 * seconds}
        spec = Spec(model="flux", use_case="image_generation", precision=precision, device="cuda:0", batch_size=1)
        return result(
            precision,
            [],
            rounds=[Round(samples_ms=[1000 * seconds] * 3, memory=memory, energy=energy)],
            headline=headline_for("seconds_per_image"),
            metrics={"seconds_per_image": seconds} | memory | energy,
            ran=Ran(device="cuda:0", precision=precision),
            artifacts={"image": "a.png"},
            spec=spec,
            **spec.axes(),
        )

    system = made_up_system(card())
    duel = Duel(first="bf16", second="fp16", metric="seconds_per_image", outcome="faster", speed_up=1.1)
    duel.interval, duel.log_ratios = (1.05, 1.15), [0.1] * 4
    store(bench.folder, run(picture("fp16", 2), picture("bf16", 2), run_id="1", system=system))
    store(bench.folder, run(picture("fp16", 3), picture("bf16", 3.1), run_id="2", system=system, duels=[duel]))
    store(bench.folder, run(picture("fp16", 9), run_id="3", system=system, paired_with="4"))
    Image.new("RGB", (8, 8)).save(bench.folder / "a.png")
    app = open_page()
    assert "Fastest: python flux bf16 cuda:0 b1, 3.10 s/image" in said(app) and "In 4 live pairs" in said(app)
    assert [drawn(app).column(name, "Watts")[0] for name in ("s/image", "Device MB", "J/sample")] == [
        "3.00",
        "9,500",
        "900",
    ]
    assert "joules a sample" in said(app)
    assert drawn(open_page(page="slower", tab="runs")).column("After") == ["3.00", "3.10"]
    assert set(drawn(open_page(page="machines")).column("s/image")) == {"3.00", "3.10"}
    app = open_page(page="trust")
    assert "9.00 s/image" in said(app) and len(app.get("imgs")) + len(app.get("image")) == 1


def test_one_result_is_shown_with_its_evidence(bench, open_page):
    bench.toy("--fault markup")
    app = open_page(page="trust")
    tone, banner = drawn(app).decisions[0]
    assert (tone, "[bold]x[/nope] <script>" in banner, "Traceback" in said(app)) == ("bad", True, True)
    assert app.code[0].value.endswith(f"--script-args '--fault markup' --output-dir {bench.folder}")
    assert "--rounds 1" in app.code[0].value


def test_a_missed_known_answer_is_in_the_trust_pages_banner(bench, open_page):
    missed = Check(name="top1", passed=True, level="finite", remark="missed the built-in known answer")
    store(bench.folder, run(result("c", QUIET, checks=[missed], check_level="parity"), run_id="1"))
    tone, banner = drawn(open_page(page="trust")).decisions[0]
    assert (tone, "missed the built-in known answer" in banner) == ("warning", True)


@pytest.mark.parametrize(
    ("newest", "tone", "headline"),
    [
        ([10, 10], "good", "No lasting step of over 5% in 9 runs"),
        ([14, 14], "warning", "The newest 2 runs are slower than the median of the 7 runs before"),
        ([10, 14], "warning", "The newest run is slower than the median of the 8 runs before"),
        ([14, 10], "good", "No lasting step of over 5% in 9 runs"),
        ([10, None], "bad", "In the newest run, 9, this cell is a FAIL: it broke"),
    ],
)
def test_over_time_is_green_only_if_the_newest_runs_are_no_slower(bench, open_page, capsys, newest, tone, headline):
    for number, ms in enumerate([10] * 7 + newest, 1):
        each = result("c", [ms, ms * 1.01]) if ms else result("c", [], status="FAIL", reason="it broke")
        store(bench.folder, run(each, run_id=str(number)))
    decisions = drawn(open_page(page="slower")).decisions
    assert (decisions[0][0], decisions[0][1][: len(headline)]) == (tone, headline)
    assert ("good" in dict(decisions)) == (tone == "good")
    assert compare.main(["--history", "--output-dir", str(bench.folder)]) == 0
    assert (headline in capsys.readouterr().out) == (tone == "warning")


def test_one_earlier_spike_does_not_hide_two_slow_runs(bench, capsys):
    for number, ms in enumerate([2, 4, 2, 2, 2, 2, 3.4, 3.4], 1):
        store(bench.folder, run(result("c", [ms, ms * 1.01]), run_id=str(number)))
    compare.main(["--history", "--format", "html"])
    ((tone, text),) = Page(capsys.readouterr().out).decisions
    assert (tone, "The newest 2 runs are slower" in text) == ("warning", True)


def test_a_baseline_that_the_filters_hide_never_wins(bench, open_page):
    times = {"fp32": 10, "fp16": 5, "bf16": 20}
    store(
        bench.folder,
        run(*(result_on("cpu", precision=name, ms=[ms, ms * 1.01]) for name, ms in times.items()), run_id="1"),
    )
    hidden, best = (text for _, text in drawn(open_page(precision="bf16")).decisions)
    assert hidden.startswith("The filters hide the fastest cell: pytorch m fp16")
    assert best.startswith("Fastest: pytorch m bf16") and "0.50x as fast as the baseline" in best


def test_the_command_after_a_slowdown_has_the_run_files_whole_paths(bench, open_page):
    for ms in (1, 200):
        bench.toy("", env={"TOY_MS": ms}).passed()
    assert f"--script {TOY} " in open_page(page="slower").code[0].value


def test_an_inconclusive_comparison_is_not_green_and_has_its_command(bench, open_page):
    for number, factor in enumerate((1, 1.1), 1):
        store(bench.folder, run(result("c", scaled(NOISY, factor)), run_id=str(number)))
    app = open_page(page="slower", tab="runs")
    assert drawn(app).decisions[0][0] == "warning" and f"--output-dir {bench.folder}" in app.code[0].value


def test_rows_from_before_a_deletion_never_give_another_runs_results(bench):
    from veribench.utils.dashboard.app import as_csv

    for number in "123":
        store(bench.folder, run(result("c", QUIET), run_id=number))
    paths = [bench.folder / "history.jsonl"]
    old = current_index(paths)
    chosen = old.rows[old.rows["run_id"] != "3"]
    assert benchmark.main(["--delete-run", "1", "--yes"]) == 0
    assert [row["run_id"] for row in csv.DictReader(io.StringIO(as_csv(current_index(paths), chosen)))] == ["2"]
    assert "3" not in [entry.run_id for entry in old.entries(chosen)]


@pytest.mark.server
def test_a_server_has_latency_against_throughput_on_every_page(bench, open_page):
    with running(ttft_s=0.002, gap_s=0) as mock:
        bench("--server", mock.url, "--concurrency", 1, 2, "--max_tokens", 4, "--rounds", 1).passed()
    app = open_page()
    assert drawn(app).column("Load", "TTFT p95") == ["1 user", "2 users"]
    assert "Latency against throughput" in said(app)
    assert "ttft_p95_ms" in said(open_page(page="slower"))
    assert len(drawn(open_page(page="machines")).table_with("tokens/s")) == 2
    assert "--concurrency 1" in open_page(page="trust").code[-1].value
