"""The dashboard's pages in Streamlit's AppTest, and its main path in a real browser."""

import csv
import io
import json
import shutil

from veribench import compare
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.own_server import free_port
from veribench.core.errors import Failure
from veribench.utils.dashboard.index import build_index

import numpy as np
import psutil
import pytest

import graphs
from helpers import BRIEF, ROOT, Command, lacking, wait_until
from openai_mock import running

PAGES = ["fastest", "slower", "machines", "trust"]
NASTY = "<img src=x>[a](b) :red[c]"


def write_history(folder, machine="m1", days=12):
    """The stored fixture as a daily series. From day 8 it is slower, and torch is newer."""
    folder.mkdir(exist_ok=True)
    with (folder / "history.jsonl").open("a", encoding="utf-8") as file:
        for day in range(days):
            for text in (ROOT / "tests/data/format1/history.jsonl").read_text(encoding="utf-8").splitlines():
                line = json.loads(text) | {"run_id": f"day{day:02}", "time": f"2026-01-{day + 1:02}T00:00:00+00:00"}
                line |= {"machine": machine, "machine_name": f"{machine} {NASTY}", "tag": "nightly"}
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


def table_with(app, column):
    return next(frame.value for frame in app.dataframe if column in frame.value)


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


def test_a_step_is_shown_with_its_cause(bench, open_page):
    write_history(bench.folder)
    app = open_page(
        page="slower",
        of="resnet18: classification (inference)",
        precision="fp32",
        baseline="day07@m1",
        candidate="day08@m1",
    )
    assert table_with(app, "Step")[["Step", "Since run", "What changed"]].values.tolist() == [
        ["slower", "day08", "torch 2.14 -> 2.15"]
    ]
    assert "The gate fails" in app.error[0].value


def test_two_runs_get_the_verdicts_of_compare_py(bench, open_page, capsys):
    for milliseconds in (1, 1, 9):
        outcome = bench.toy("", "--rounds", 2, "--batch_size", 1, 2, env={"TOY_MS": milliseconds})
    compare.main(["previous", "last", "--format", "json", "--output-dir", str(outcome.folder)])
    expected = {
        cell["id"]: (cell["verdict"], f"{cell['change_percent']:+.1f}%")
        for cell in json.loads(capsys.readouterr().out)["cells"]
    }
    shown = table_with(open_page(page="slower"), "Verdict")
    assert {row.Cell: (row.Verdict, row.Change) for row in shown.itertuples()} == expected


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
    assert sorted(table_with(app, "Cell").columns) == ["Cell", f"m1 {NASTY}", f"m2 {NASTY}"]


def test_quality_stands_beside_speed_with_the_rejected_below(bench, open_page):
    np.savez("val.npz", x=graphs.noise(500, 32))
    wrong = graphs.product("wrong.onnx", graphs.node("Neg", ["h"], ["y"]))
    bench(
        "--model",
        wrong,
        graphs.product("same.onnx"),
        "--reference",
        graphs.product("m.onnx"),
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
    charts = [*app.get("vega_lite_chart"), *app.get("arrow_vega_lite_chart")]  # its name in Streamlit 1.52
    assert any("Quality against speed" in chart.proto.spec for chart in charts)


def test_one_result_with_its_evidence(bench, open_page):
    bench.toy("--fault markup")
    app = open_page(page="trust")
    assert r"\[bold\]x\[/nope\] &lt;script&gt;" in app.error[0].value
    assert "Traceback" in app.code[0].value
    assert app.code[1].value.endswith("--script-args '--fault markup'")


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
            with page.expect_download() as download:
                page.get_by_test_id("stDownloadButton").get_by_role("button").click()
            assert {row["model"] for row in csv.DictReader(download.value.path().read_text().splitlines())} == {
                "resnet18"
            }
            page.get_by_text("Can I trust this figure?").click()
            expect(page.get_by_text("Measure it again")).to_be_visible()
            assert ("page=trust" in page.url, "model=resnet18" in page.url) == (True, True)
    finally:
        server.kill()
        server.communicate()
    assert [each for each in requested if not each.startswith((url, "data:", "blob:")) or each.endswith("/x")] == []


def test_a_server_has_latency_against_throughput_on_every_page(bench, open_page):
    with running(ttft_s=0.002, gap_s=0) as mock:
        bench("--server", mock.url, "--concurrency", 1, 2, "--max_tokens", 4, "--rounds", 1).passed()
    app = open_page()
    assert list(table_with(app, "TTFT p95")["Load"]) == ["1 user", "2 users"]
    charts = [*app.get("vega_lite_chart"), *app.get("arrow_vega_lite_chart")]
    assert any("Latency against throughput" in chart.proto.spec for chart in charts)
    for page in ("slower", "machines", "trust"):
        assert not open_page(page=page).exception
