"""The dashboard's pages in Streamlit's AppTest, and its main path in a real browser."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

from veribench import compare
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import free_port
from veribench.core.analysis.metrics.definitions import headline_for
from veribench.core.common.errors import Failure
from veribench.core.schema import Cpu, Ran, Round, Spec, System
from veribench.core.schema.run import Duel
from veribench.utils.dashboard.index import build_index
from veribench.utils.dashboard.widgets import sortable_frame
from veribench.utils.reports.html_page import as_html
from veribench.utils.reports.tables import Table
from veribench.utils.results import read_run
from veribench.utils.store.history_lines import make_history_entry

import numpy as np
import psutil
import pyarrow
import pytest

import onnx_graphs
from helpers import BRIEF, ROOT, Command, card, lacking, made_up_system, wait_until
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


def frame_with(app, column):
    return next(frame for frame in app.dataframe if column in frame.value)


def table_with(app, column):
    """As it reads. Its `value` is what it sorts by."""
    frame = frame_with(app, column)
    shown = getattr(frame.proto, "arrow_data", frame.proto).styler.display_values
    texts = pyarrow.ipc.open_stream(shown).read_pandas() if shown else frame.value
    return texts.set_axis(frame.value.columns, axis="columns")


def said(app):
    kinds = (app.markdown, app.caption, app.info, app.warning, app.error, app.success)
    return " ".join(each.value for kind in kinds for each in kind).replace("\\", "")


def charts_of(app):
    return " ".join(
        chart.proto.spec for kind in ("vega_lite_chart", "arrow_vega_lite_chart") for chart in app.get(kind)
    )


def test_an_empty_history_says_how_to_make_one(open_page):
    assert open_page().code[0].value == "veribench --preset quick"


@pytest.mark.parametrize("page", PAGES)
def test_a_torn_line_and_missing_run_files_break_nothing(bench, open_page, page):
    write_history(bench.folder)
    with (bench.folder / "history.jsonl").open("a") as file:
        file.write('{"id": "torn')
    app = open_page(page=page)
    assert "1 torn line" in app.warning[0].value
    assert len(app.dataframe) >= 1


def test_filters_come_from_the_url_and_go_to_it(bench, open_page):
    write_history(bench.folder)
    app = open_page(framework="onnx", of="resnet18: classification (inference)")
    assert set(table_with(app, "Framework")["Framework"]) == {"onnx"}
    assert set(table_with(app, "reason")["status"]) == {"FAIL", "SKIP"}
    app.multiselect(key="framework").set_value(["pytorch"]).run()
    assert set(table_with(app, "Framework")["Framework"]) == {"pytorch"}
    assert app.query_params["framework"] in ("pytorch", ["pytorch"])
    assert open_page(**{"from": "2026-02-01"}).info[0].value == "No result matches the filters."


def test_a_link_with_an_unknown_value_says_so(bench, open_page):
    write_history(bench.folder, days=1)
    app = open_page(tag="nightly")
    assert "No result has the tag nightly" in said(app) and not app.dataframe
    assert "vgg is not among these" in said(open_page(of="vgg"))


def test_a_step_in_the_history_names_its_build_and_links_to_its_two_runs(bench, open_page):
    write_history(bench.folder)
    app = open_page(page="slower", of="resnet18: classification (inference)", precision="fp32", framework="onnx")
    assert "Slower since run day08 (build8)" in said(app) and "What changed: torch 2.14 -&gt; 2.15" in said(app)
    assert "slower: build8" in charts_of(app)
    next(each for each in app.button if "run before" in each.label).click().run()
    assert [app.selectbox(key=side).value for side in ("baseline", "candidate")] == ["day07@m1", "day08@m1"]
    assert "The gate fails" in said(app) and "The filters hide" in said(app)
    assert all(name.startswith("onnx") and "fp32" in name for name in table_with(app, "Verdict")["Cell"])
    assert "The gate passes" in said(
        open_page(page="slower", baseline="day07@m1", candidate="day08@m1", threshold="80")
    )
    assert "A step needs 6 runs to show, and this cell has 1." in said(open_page(page="slower", tag="build3"))


def test_figures_sort_as_numbers_and_read_as_in_the_reports():
    texts = ["11.1", "157", "20.3", "1,200*", "1,200", "", "rejected", "-3.0% to +1.0%"]
    styled = sortable_frame(Table("", ["n"], [[text] for text in texts], {"n"}))
    assert [texts[i] for i in styled.data["n"].sort_values().index] == [texts[i] for i in (7, 0, 2, 1, 4, 3, 6, 5)]
    assert [line.partition(" ")[2] for line in styled.to_string().splitlines()[1:]] == texts


def test_two_runs_get_the_verdicts_of_compare_py(bench, open_page, capsys):
    for number, ms in enumerate((10, 11, 12, 12.9), 1):
        cells = (result(f"b{n}", [ms * n, ms * n * 1.01], batch_size=n) for n in (1, 2))
        store(bench.folder, run(*cells, run_id=str(number), started_at=f"2026-01-0{number}"))
    compare.main(["previous", "last", "--format", "json", "--output-dir", str(bench.folder)])
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert {cell["method"] for cell in cells} == {"rounds+history"}
    expected = {cell["id"][-2:]: (cell["verdict"], f"{cell['change_percent']:+.1f}%") for cell in cells}
    shown = table_with(open_page(page="slower"), "Verdict")
    assert {row.Cell[-2:]: (row.Verdict, row.Change) for row in shown.itertuples()} == expected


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
    assert set(table_with(app, "Cell")["Machine"]) == {f"m1 {NASTY}", f"m2 {NASTY}"}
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
    shown = [(row["Machine"], row["samples/s"], row["Ratio"][:5]) for row in table_with(app, "Cell").to_dict("records")]
    assert shown == [("desk", "50.0", ""), ("left", "25.0", "0.50x"), ("right", "100", "2.00x")] and "Noisy" in said(
        app
    )
    assert table_with(app, "left").values.tolist()[0] == ["CPU generation", "m1", "m2", "m2"]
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
    assert "Best throughput: python flux bf16 cuda:0 b1, 3.10 s/image" in said(app) and "In 4 live pairs" in said(app)
    assert table_with(app, "Watts")[["s/image", "Device MB", "J/sample"]].values.tolist()[0] == ["3.00", "9,500", "900"]
    assert "joules a sample" in charts_of(app)
    assert list(table_with(open_page(page="slower"), "Verdict")["After"]) == ["3.00", "3.10"]
    assert set(table_with(open_page(page="machines"), "s/image")["s/image"]) == {"3.00", "3.10"}
    app = open_page(page="trust")
    assert "9.00 s/image" in said(app) and len(app.get("imgs")) + len(app.get("image")) == 1


@pytest.mark.model
def test_quality_is_shown_beside_speed_with_rejected_cells_last(bench, open_page):
    np.savez("val.npz", x=onnx_graphs.noise(500, 32))
    wrong = onnx_graphs.product("wrong.onnx", onnx_graphs.node("Neg", ["h"], ["y"]))
    bench(
        "--model",
        wrong,
        onnx_graphs.product("same.onnx"),
        "--reference",
        onnx_graphs.product("m.onnx"),
        "--data",
        "val.npz",
        *BRIEF,
    )
    app = open_page(of="same.onnx: forward (inference)")
    ranked = table_with(app, "Speed-up")
    assert dict(zip(ranked["Model"], ranked["Quality"], strict=True)) == {
        "m.onnx": "reference",
        "same.onnx": "kept",
        wrong: "lost",
    }
    assert ranked["Rank"].iloc[-1] == "rejected"
    assert "Quality against speed" in charts_of(app)
    assert "kept" in list(
        table_with(open_page(page="trust", of="same.onnx: forward (inference)"), "Quality")["Quality"]
    )
    assert "same" in list(table_with(open_page(page="slower"), "Verdict")["Verdict"])


def test_one_result_is_shown_with_its_evidence(bench, open_page):
    bench.toy("--fault markup")
    app = open_page(page="trust")
    assert r"\[bold\]x\[/nope\] &lt;script&gt;" in app.error[0].value
    assert "Traceback" in app.code[0].value
    assert app.code[1].value.endswith("--script-args '--fault markup'") and "--rounds 1" in app.code[1].value


@pytest.mark.server
def test_the_main_path_in_a_browser(bench):
    from playwright.sync_api import expect, sync_playwright

    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or lacking("chromium is not on PATH")
    shutil.copytree(ROOT / "tests/data/format1", bench.folder)
    write_history(bench.folder)
    url = f"http://127.0.0.1:{(port := free_port())}"
    server, requested = Command(bench.cwd, "dashboard.py").start("--port", port), []

    def is_up():
        try:
            return Client("Streamlit", url, 5).request("/_stcore/health")
        except Failure:
            return False

    try:
        wait_until(is_up)
        assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
        with sync_playwright() as playwright:
            quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
            page = playwright.chromium.launch(executable_path=browser_path, args=quiet).new_page()
            page.on("request", lambda request: requested.append(request.url))
            expect.set_options(timeout=60_000)
            page.goto(f"{url}/?model=resnet18")
            expect(page.get_by_test_id("stVegaLiteChart").first).to_be_visible()
            expect(page.get_by_text("Best latency")).to_be_visible()
            expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
            with page.expect_download(timeout=60_000) as download:
                page.get_by_test_id("stDownloadButton").get_by_role("button").click()
            assert {row["model"] for row in csv.DictReader(download.value.path().read_text().splitlines())} == {
                "resnet18"
            }
            page.get_by_text("Can I trust this figure?").click()
            expect(page.get_by_text("Measure it again")).to_be_visible()
            assert ("page=trust" in page.url, "model=resnet18" in page.url) == (True, True)
            page.go_back()
            expect(page.get_by_role("heading", name="What is fastest?")).to_be_visible()
            page.get_by_text("Did it get slower?").click()
            page.get_by_label("Threshold %").fill("7")
            page.keyboard.press("Enter")
            expect(page).to_have_url(re.compile("threshold=7"))
            page.get_by_role("tab", name="Two runs compared").click()
            expect(page).to_have_url(re.compile("tab=runs"))
            page.reload()
            expect(page.get_by_role("tab", name="Two runs compared")).to_have_attribute("aria-selected", "true")
            expect(page.get_by_label("Threshold %")).to_have_value("7.00")

            page.set_viewport_size({"width": 360, "height": 640})
            page.set_content(as_html(read_run(next(bench.folder.glob("run_*.json")))))
            expect(page.get_by_text("Best latency").first).to_be_in_viewport()
            too_wide = "[...document.querySelectorAll('html, .wide')].some(e => e.scrollWidth > e.clientWidth)"
            assert not page.evaluate(too_wide)
    finally:
        server.kill()
        server.communicate()
    assert [each for each in requested if not each.startswith((url, "data:", "blob:")) or each.endswith("/x")] == []


@pytest.mark.server
def test_a_server_has_latency_against_throughput_on_every_page(bench, open_page):
    with running(ttft_s=0.002, gap_s=0) as mock:
        bench("--server", mock.url, "--concurrency", 1, 2, "--max_tokens", 4, "--rounds", 1).passed()
    app = open_page()
    assert list(table_with(app, "TTFT p95")["Load"]) == ["1 user", "2 users"]
    assert "Latency against throughput" in charts_of(app)
    assert "ttft_p95_ms" in charts_of(open_page(page="slower"))
    assert len(table_with(open_page(page="machines"), "tokens/s")) == 2
    assert "--concurrency 1" in open_page(page="trust").code[-1].value
