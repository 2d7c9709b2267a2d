"""The dashboard and the HTML reports in Chromium, on a laptop's screen and a phone's, over real runs of each kind."""

import contextlib
import csv
import json
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlencode

from veribench import api
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import free_port
from veribench.core.common.errors import Failure

import numpy as np
import psutil
import pytest

import onnx_graphs
import tiny_models
from helpers import BRIEF, SCRIPTS, TOY, Command, lacking, wait_until
from openai_mock import running

pytestmark = [pytest.mark.model, pytest.mark.server, pytest.mark.xdist_group("browser")]
at_both_widths = pytest.mark.parametrize("width", [1280, 390])
TWICE = [*BRIEF, "--rounds", 2]
NASTY = "<img src=x>[a](b) :red[c]"
QUALITY, SWEEP = "quick.onnx: forward (inference)", "sweep.onnx: forward (inference)"
LLM, SERVER = "shallow: text_generation (inference)", "mock: serving (inference)"
# The text of these columns needs no explanation, or is a user's own unit.
PLAIN_COLUMNS = {"Model", "Device", "Status", "Quality", "Metric", "ms", "Why"}
# This returns whatever is cut off at the side of the screen or of its own box, or is too thin to see.
HIDDEN = """() => {
    const shown = [...document.querySelectorAll('.veribench :is(td, p), .bar, .figures, .role-legend-label text')];
    const edge = (e) => Math.min(innerWidth, (e.closest('.table, svg') ?? document.body).getBoundingClientRect().right);
    const cut = shown.filter((e) => e.getBoundingClientRect().right > edge(e) + 1 || e.textContent.endsWith('…'));
    const tracks = [...document.querySelectorAll('.track')].filter((e) => e.getBoundingClientRect().width < 100);
    return [...cut, ...tracks].map((e) => e.outerHTML.slice(0, 200));
}"""


def slow_classifier(name):
    """It gives the answers of `onnx_graphs.classifier`, after a hundred times the work."""
    steps = [("x", "widen", "a"), ("a", "same", "b"), ("b", "same", "c"), ("c", "w", "y")]
    nodes = [onnx_graphs.node("MatMul", [x, w], [y], name=f"to_{y}") for x, w, y in steps]
    weights = {"widen": np.eye(32, 1500), "same": np.eye(1500), "w": np.eye(1500, 32) @ onnx_graphs.CLASSIFIER_WEIGHTS}
    shapes = [onnx_graphs.tensor("x", ["batch", 32])], [onnx_graphs.tensor("y", ["batch", 5])]
    return onnx_graphs.save(name, nodes, *shapes, **{key: each.astype(np.float32) for key, each in weights.items()})


def measure_models(bench):
    weights = onnx_graphs.CLASSIFIER_WEIGHTS
    onnx_graphs.save_labelled_rows(rows=100)
    rivals = onnx_graphs.classifier("quick.onnx", weights * 1.1), onnx_graphs.classifier("broken.onnx", -weights)
    scored = ["--data", "val.npz", "--iterations", 50, "--rounds", 2]
    outcome = bench("--model", *rivals, "--reference", slow_classifier("original.onnx"), "--batch_size", 1, *scored)
    assert sorted(each["quality"]["verdict"] for each in outcome.results) == ["lost", "reference", "undecided"]
    sweep = ["--model", slow_classifier("sweep.onnx"), "--framework", "onnx", "openvino", "--batch_size", 1, 4]
    assert "PASS" in bench(*sweep, "--precision", "fp32", "int8_dynamic", "--profile", *scored).statuses
    assert (
        bench(
            "--model",
            onnx_graphs.classifier("tuned.onnx"),
            "--tune",
            600,
            "--framework",
            "onnx",
            "--batch_size",
            1,
            2,
            *TWICE,
        ).code
        == 0
    )
    for name, layers in {"shallow": 1, "deep": 24}.items():
        config = shutil.copytree(tiny_models.built("language") / "llama", Path(name)) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": layers}))
    llm = ["--weights", "random", "--framework", "pytorch", "--batch_size", 1, "--prompt_tokens", 16, "--max_tokens", 8]
    bench("--model", "deep", "shallow", *llm, *TWICE).passed()


def measure_servers(bench):
    """Each server is a machine of its own. Both refuse the users above their capacity."""
    for name, users in {"small server": 2, "large server": 3}.items():
        with running(admits=users, ttft_s=0.1) as mock:
            load = ["--server", mock.url, "--machine-name", name, "--max_tokens", 4, "--iterations", 4, "--warmup", 0]
            bench(*load, "--rounds", 1, "--find-capacity", "--concurrency", 4, "--budget", "ttft_p50_ms=9000").passed()
            assert bench(*load, "--rounds", 1, "--concurrency", 1, "--budget", "ttft_p50_ms=1").statuses == ["FAIL"]


def measure_machines(bench):
    for name, batch_size, ms in [("desk", 1, 20), (NASTY, 2, 100)]:
        machine = ["--script", TOY, "--machine-name", name, *TWICE]
        bench(*machine, "--model", "apart", "--batch_size", batch_size).passed()
        bench(*machine, "--model", "shared", "--batch_size", 1, 2, env={"TOY_MS": ms}).passed()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return an output folder with real runs of each kind, and a comparison of live pairs as HTML."""
    bench = Command(tmp_path_factory.mktemp("browser"))
    with contextlib.chdir(bench.cwd):
        measure_models(bench)
    measure_servers(bench)
    side = f"--script '{SCRIPTS / 'scripted.py'}' --warmup 0 --iterations 2"
    pairs = Command(bench.cwd, "compare.py")("--baseline", side, "--candidate", side, "--format", "html")
    (bench.folder / "comparison.html").write_text(pairs.out)
    measure_machines(bench)
    return bench.folder


@contextlib.contextmanager
def dashboard_of(folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    server = Command(folder.parent, "dashboard.py").start("--port", port)

    def is_up():
        with contextlib.suppress(Failure):
            return Client("Streamlit", url, 5).request("/_stcore/health")

    try:
        wait_until(is_up)
        listening = [each for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        yield url
    finally:
        server.kill()
        server.communicate()


@pytest.fixture(scope="module")
def dashboard(results):
    with dashboard_of(results) as url:
        yield url


@pytest.fixture
def page():
    """Return a browser's page. It must ask for nothing but what the test opens, and raise no error."""
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or lacking("chromium is not on PATH")
    requested, errors = [], []
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        opened = playwright.chromium.launch(executable_path=path, args=quiet).new_page()
        opened.on("request", lambda request: requested.append(request.url))
        opened.on("pageerror", lambda error: errors.append(error))
        opened.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield opened
    local = ("http://127.0.0.1:", "data:", "blob:", "file:")
    assert ([each for each in requested if not each.startswith(local) or each.endswith("/x")], errors) == ([], [])


def expect(subject):
    from playwright.sync_api import expect

    return expect(subject)


def wait_until_drawn(page):
    expect(page.locator(".decision").first).to_be_visible()
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
    for chart in page.get_by_test_id("stVegaLiteChart").all():
        expect(chart.locator("svg.marks")).to_be_visible()
    expect(page.get_by_test_id("stSkeleton")).to_have_count(0)
    page.wait_for_function("document.body.onclick !== null")  # The page's script is its last element.


def visit(page, url, width=1280, /, **query):
    """Open a page of the dashboard, check that it hides nothing, and return its text."""
    page.set_viewport_size({"width": width, "height": 844})
    page.goto(f"{url}/?{urlencode(query)}")
    wait_until_drawn(page)
    expect(page.locator(".headline").first).to_be_in_viewport()
    assert (page.evaluate(HIDDEN), page.get_by_test_id("stException").count()) == ([], 0)
    return page.get_by_test_id("stMain").inner_text()


def table_with(page, column):
    return page.locator("table", has=page.locator(f'td[data-name="{column}"]'))


def cells(table, column):
    """Return the text that is drawn in each visible cell of a column that has any."""
    return table.locator(f'td[data-name="{column}"]:not(:empty)').filter(visible=True).all_inner_texts()


def downloaded(page, button):
    with page.expect_download() as download:
        button.click()
    return list(csv.DictReader(download.value.path().read_text(encoding="utf-8").splitlines()))


def choose(page, label, option):
    page.get_by_test_id("stMain").get_by_role("combobox", name=label).click()
    page.get_by_role("option", name=option).click()


def machine_of(results, name):
    lines = map(json.loads, (results / "history.jsonl").read_text(encoding="utf-8").splitlines())
    return next(line["machine"] for line in lines if line.get("given_name") == name)


@at_both_widths
def test_a_quality_run_shows_its_undecided_leader_its_rejected_cell_and_their_verdicts(page, dashboard, width):
    text = visit(page, dashboard, width, of=QUALITY)
    assert (
        page.locator(".headline")
        .first.inner_text()
        .startswith("Fastest, but its quality is undecided: onnx quick.onnx")
    )
    assert "1 cell lost too much quality" in text and "whose accuracy is 90.00%" in text
    ranking = table_with(page, "Rank")
    assert (cells(ranking, "Rank")[-1], cells(ranking, "Quality")) == ("rejected", ["undecided", "reference", "lost"])
    assert (len(cells(ranking, "Speed-up")), len(cells(ranking, "Loss (95%)"))) == (3, 2)
    assert len(cells(table_with(page, "Bound"), "Bound")) == 3
    assert page.locator(".role-legend-label text").count() >= 3


def test_a_table_sorts_by_its_figures_and_downloads_them_whole(page, dashboard):
    visit(page, dashboard, of=QUALITY)
    ranking = table_with(page, "Rank")
    losses = cells(ranking, "Loss (95%)")
    rows = downloaded(page, page.get_by_role("button", name="Download this table").first)
    assert ([row["Loss (95%)"] for row in rows if row["Loss (95%)"]], rows[-1]["Rank"], " to " in losses[0]) == (
        losses,
        "rejected",
        True,
    )
    for order in (["1", "2", "rejected"], ["2", "1", "rejected"]):
        ranking.get_by_role("columnheader", name="Rank").click()
        assert cells(ranking, "Rank") == order


def test_measuring_a_damaged_model_again_still_judges_it_against_the_reference(page, dashboard, results, bench):
    text = visit(page, dashboard, of="broken.onnx: forward (inference)", page="trust")
    assert "FAIL: quality lost" in text and "It ran at" in text
    _, *words = shlex.split(page.get_by_test_id("stCode").inner_text())
    assert words[-2:] == ["--output-dir", str(results)]
    assert {each["model"]: each["status"] for each in bench(*words[:-2]).results}["broken.onnx"] == "FAIL"


def test_a_filter_does_not_change_a_speed_up(page, dashboard):
    def speed_ups(**filters):
        text = visit(page, dashboard, of=SWEEP, **filters)
        rows = downloaded(page, page.get_by_role("button", name="Download this table").first)
        return text, {(row["Framework"], row["Precision"], row["Batch"]): row["Speed-up"] for row in rows}

    _, everything = speed_ups()
    for filters in ({"precision": "int8_dynamic"}, {"framework": "openvino"}):
        text, filtered = speed_ups(**filters)
        assert (len(filtered), filtered.items() < everything.items(), "The baseline stays" in text) == (4, True, True)


@at_both_widths
def test_two_language_models_share_a_chart_and_show_all_their_figures(page, dashboard, width):
    text = visit(page, dashboard, width, of=LLM)
    assert re.search(r"shallow .* decodes [\d.]+x as fast as pytorch deep", text)
    shallow, deep = (row.locator(".bar").first.bounding_box()["width"] for row in page.locator(".panels .row").all())
    assert shallow > deep > 1
    for column in ("decode tokens/s", "TTFT ms", "prefill tokens/s", "Host MB"):
        assert len(cells(table_with(page, column), column)) == 2


@at_both_widths
def test_a_load_and_a_capacity_search_stay_apart_and_the_search_shows_its_evidence(page, dashboard, results, width):
    small = machine_of(results, "small server")
    text = visit(page, dashboard, width, of=SERVER, on=small)
    curves = [
        dict(zip(cells(each, "Load"), cells(each, "Status"), strict=True)) for each in table_with(page, "Status").all()
    ]
    assert curves == [{"1 user": "within", "2 users": "PASS", "3 users": "past", "4 users": "past"}, {"1 user": "FAIL"}]
    assert "good/s is the goodput" in text and "mean of all samples" not in text
    search = next(run for run in map(api.load, sorted(results.glob("run_*.json"))) if run.results[0].capacity)
    text = visit(page, dashboard, width, of=SERVER, run=f"{search.run_id}@{small}", page="trust")
    assert "holds 2 users within ttft_p50_ms=9000" in text and "Time to first token against throughput" in text
    assert [len(cells(table_with(page, name), name)) >= 2 for name in ("Load", "TTFT p50", "TPOT p50")] == [True] * 3


@at_both_widths
def test_machines_are_compared_only_by_what_they_share(page, dashboard, results, width):
    def machines(**query):
        return visit(page, dashboard, width, **query, page="machines")

    text = machines()
    assert "as fast as desk, over the 2 figures that both measured" in text and "The same cells on each machine" in text
    assert len(cells(table_with(page, "Ratio"), "Ratio")) >= 2 and page.locator(".bar").count() == 4
    text = machines(of="apart: toy (inference)")
    assert f"{NASTY} and desk ran no cell of this model in common" in text and "The same cells" not in text
    assert f"They differ in batch size: 2 on {NASTY}, and 1 on desk." in text
    assert "shared: toy (inference)" in cells(table_with(page, "Cells in common"), "Model")
    assert "large server holds 3 users and small server 2 users" in machines(of=SERVER)
    assert "The filters hide 1 other machine" in machines(of=SERVER, machine=machine_of(results, "small server"))


@at_both_widths
def test_comparisons_of_live_pairs_and_of_servers_show_their_numbers(page, dashboard, results, width):
    runs = list(map(api.load, sorted(results.glob("run_*.json"))))
    paired = [f"{run.run_id}@{run.system.machine}" for run in runs if run.paired_with]
    searches = [f"{run.run_id}@{run.system.machine}" for run in runs if run.results[0].capacity]
    for baseline, candidate in (paired, searches):
        sides = {"baseline": baseline, "candidate": candidate, "anyway": "yes"}
        visit(page, dashboard, width, tab="runs", **sides, page="slower")
        verdicts = table_with(page, "Verdict")
        assert [len(cells(verdicts, name)) for name in ("Verdict", "Before", "After", "Change")] == [1] * 4


def test_the_chosen_model_and_machine_last_through_pages_tabs_and_the_back_button(page, dashboard):
    def assert_choices():
        wait_until_drawn(page)
        choices = page.get_by_test_id("stMain").get_by_role("combobox")
        expect(choices.nth(0)).to_have_value("apart: toy (inference)")
        expect(choices.nth(1)).to_have_value("desk")
        assert page.get_by_test_id("stAlert").count() == 0

    visit(page, dashboard)
    choose(page, "Model", "apart")
    expect(page).to_have_url(re.compile("of=apart"))
    choose(page, "Machine", "desk")
    expect(page).to_have_url(re.compile("desk"))
    for title, proof in {
        "Can I trust": "Measure it again",
        "Which machine?": "in common",
        "Did it get": "too early to tell",
    }.items():
        page.get_by_test_id("stSidebar").get_by_text(title).click()
        expect(page.get_by_text(proof).first).to_be_visible()
        assert_choices()
    page.get_by_label("Threshold %").fill("7")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("threshold=7"))
    page.get_by_role("tab", name="Two runs compared").click()
    expect(page.get_by_text("Both sides are the same run")).to_be_visible()
    page.reload()
    expect(page.get_by_role("tab", name="Two runs compared")).to_have_attribute("aria-selected", "true")
    expect(page.get_by_label("Threshold %")).to_have_value("7.00")
    assert_choices()
    for _ in range(3):
        page.go_back()
    expect(page.get_by_role("heading", name="Which machine?")).to_be_visible()


def test_an_open_page_and_its_link_outlast_new_and_deleted_runs(page, results, bench):
    shutil.copytree(results, bench.folder)
    with dashboard_of(bench.folder) as url:
        assert "python shared" in visit(page, url)
        link = page.url
        bench.toy("", "--model", "newer").passed()
        page.goto(link)
        wait_until_drawn(page)
        assert "python shared" in page.locator(".headline").first.inner_text()

        visit(page, url, model="shared")
        assert bench("--delete-run", min(bench.folder.glob("run_*.json")), "--yes").code == 0
        rows = downloaded(page, page.get_by_role("button", name="results as CSV"))
        assert [row["model"] for row in rows] == ["shared"] * 4


@at_both_widths
def test_every_html_report_begins_with_its_answer_hides_nothing_and_explains_its_columns(page, results, width):
    page.set_viewport_size({"width": width, "height": 844})
    for file in results.glob("*.html"):
        page.goto(file.as_uri())
        expect(page.locator("#answer .headline").first).to_be_in_viewport()
        assert (file.name, page.evaluate(HIDDEN)) == (file.name, [])
        sections = page.locator("section").evaluate_all("all => all.map((each) => '#' + each.id)")
        assert page.locator("nav a").evaluate_all("all => all.map((each) => each.hash)") == sections[1:]
        assert "#profiles" not in sections or sections.index("#charts") < sections.index("#profiles")
        terms = {name.lower() for names in page.locator("#terms th").all_text_contents() for name in names.split(", ")}
        columns = set(page.locator("thead th").all_text_contents()) - PLAIN_COLUMNS
        assert (file.name, {name for name in columns if not {name.lower(), name.split()[0].lower()} & terms}) == (
            file.name,
            set(),
        )
