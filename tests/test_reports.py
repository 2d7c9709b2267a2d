"""The HTML report, the plots, and stored files of every released format."""

import csv
import io
import json
import shutil
from html.parser import HTMLParser

from veribench.core.schema import FORMAT
from veribench.utils.reports.tables import result_tables
from veribench.utils.reports.terminal import print_table
from veribench.utils.results import read_run

import pytest
from rich.console import Console

from helpers import ROOT, read_history

FIXTURES = ROOT / "tests" / "data"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_names_as_text(bench):
    name = '<img src=x onerror="f()">'
    outcome = bench.toy("--fault markup --at 4", "--model", name, "--batch_size", 1, 2, 4)
    page = Page(outcome.run_file.with_suffix(".html"))
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert [
        part for part in (name, "[/nope] <script>", "Best latency", "samples/s", "Libraries") if part not in page.text
    ] == []


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("svg", b"<svg")])
def test_reports_and_plots_are_made_again_from_a_stored_run(bench, kind, start):
    shutil.copytree(FIXTURES / "format1", bench.folder)
    outcome = bench("--report", "last", "--plots", kind)
    assert "Model size" in Page(outcome.run_file.with_suffix(".html")).text
    images = list(bench.folder.glob(f"plots/*/*.{kind}"))
    assert {path.read_bytes()[:4] for path in images} == {start}
    assert {"speed", "latency", "size"} <= {path.stem.rpartition("-")[2] for path in images}
    with (images[0].parent / "samples.csv").open(newline="") as file:
        timed = [float(row["ms"]) for row in csv.DictReader(file) if row["series"] == "timed"]
    assert timed == [ms for result in outcome.results for round_ in result["rounds"] for ms in round_["samples_ms"]]


def holds(now, stored):
    """Everything that was stored is still there. Later versions may add to it."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_files_of_every_format_open_whole(version):
    """These fixtures were written by the version that introduced the format. Never edit them."""
    folder = FIXTURES / f"format{version}"
    (run_file,) = folder.glob("run_*.json")
    assert holds(read_run(run_file).to_dict(), json.loads(run_file.read_bytes()))
    lines = list(map(json.loads, (folder / "history.jsonl").read_bytes().splitlines()))
    assert holds([entry.to_dict() for entry in read_history(folder / "history.jsonl", pytest.fail)], lines)
    assert {line["status"] for line in lines} == {"PASS", "FAIL", "SKIP"}


def test_tables_fit_an_80_column_terminal_without_breaking_words(bench):
    shutil.copytree(FIXTURES / "format1", bench.folder)
    run = read_run(next(bench.folder.glob("run_*.json")))
    (table,) = result_tables([r for r in run.results if r.model == "resnet18" and r.variant == "eager"])
    console = Console(width=80, file=io.StringIO())
    print_table(console, table)
    lines = console.file.getvalue().splitlines()
    assert "device: cpu; checked by: known answer" in lines[2]
    assert lines[5 + len(table.rows)].startswith("* From under 59 samples")
