"""Files that release bb3b428 wrote open whole, through the public routes alone."""

import json
import shutil

from veribench import api

import pytest

from helpers import ROOT
from openai_mock import running

RELEASED = ROOT / "tests" / "data" / "format1_optional_fields"
TAGS = ["quality", "load", "capacity", "interrupted", "live-baseline", "live-candidate", "failed", "settled"]


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


RUNS = {run["tag"]: run for run in map(read, (RELEASED / "results").glob("run_*.json"))}
HISTORY = lines_of(RELEASED / "results" / "history.jsonl")


def losses(stored, loaded, place=""):
    """Return the place of each stored value that is missing or changed. Fields may be added."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        return [
            loss
            for key, value in stored.items()
            for loss in (losses(value, loaded[key], f"{place}.{key}") if key in loaded else [f"{place}.{key}"])
        ]
    if isinstance(stored, list) and isinstance(loaded, list) and len(stored) == len(loaded):
        return [loss for index, value in enumerate(stored) for loss in losses(value, loaded[index], f"{place}.{index}")]
    return [] if stored == loaded and isinstance(stored, bool) == isinstance(loaded, bool) else [place]


def request_of(tag, **changes):
    return RUNS[tag]["config"] | changes


def workloads(results):
    return {result["id"]: result["workload"] for result in results if result["workload"]}


def cell_ids(run):
    return sorted(each["id"] for each in run["results"] + run["pending"])


@pytest.fixture(autouse=True)
def results(tmp_path):
    """The working folder holds a copy of the released files, as their user's would."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return (tmp_path / "results").rename(tmp_path / "benchmark_results")


@pytest.mark.parametrize("loaded", [{}, {"a": []}, {"a": [{}]}, {"a": [{"b": 1}]}, {"a": [{"b": False}]}])
def test_a_lost_value_would_be_noticed(loaded):
    assert losses({"a": [{"b": 0}]}, loaded)


@pytest.mark.parametrize("tag", TAGS)
def test_every_value_of_a_run_survives_loading(tag):
    assert losses(RUNS[tag], api.load(tag).to_dict()) == []


def test_every_value_of_the_baseline_survives_loading():
    assert losses(read(RELEASED / "baseline.json"), api.load("baseline.json").to_dict()) == []


def test_every_value_of_the_results_in_the_history_survives_loading():
    of_the_run = {"format", "run_id", "time", "tag", "paired_with", "machine", "machine_name", "system"}
    stored = [{key: line[key] for key in line.keys() - of_the_run} for line in HISTORY]
    assert losses(stored, [api.Result.model_validate(line).to_dict() for line in HISTORY]) == []


@pytest.mark.parametrize("tag", TAGS)
def test_the_dataframe_has_every_result_and_the_metrics_of_those_that_passed(tag):
    """The release, too, left the timings of a wrong answer empty."""
    stored = [
        {key: each[key] for key in ("id", "status", "reason")} | (each["metrics"] if each["status"] == "PASS" else {})
        for each in RUNS[tag]["results"]
    ]
    assert losses(stored, api.dataframe(api.load(tag)).to_dict("records")) == []


@pytest.mark.parametrize(
    ("tag", "words"),
    [
        ("quality", "quality on 360 samples of val.npz"),
        ("load", "414 tokens/s at 2 users"),
        ("capacity", "holds 2 users within latency_p50_ms=1000"),
        ("interrupted", "2 not measured"),
        ("live-baseline", "16,024"),
        ("live-candidate", "15,103"),
        ("failed", "check failed: parity"),
        ("settled", "In 6 live pairs"),
    ],
)
def test_reports_render_and_leave_the_run_as_it_was(bench, results, tag, words):
    path = results / f"run_{RUNS[tag]['run_id']}.json"
    outcome = bench("--report", tag)
    assert outcome.code == 0, outcome.err
    assert words in " ".join(outcome.out.split())
    for suffix in (".html", ".md", ".csv"):
        assert RUNS[tag]["results"][0]["model"] in path.with_suffix(suffix).read_text(encoding="utf-8")
    assert read(path) == RUNS[tag]


def test_the_history_is_read_with_all_its_series(compare):
    counted = [line for line in HISTORY if line["status"] == "PASS" and "paired_with" not in line]
    series = {(line["machine"], line["id"], line["workload"]) for line in counted}
    outcome = compare("--history", "--format", "json")
    assert (outcome.code, outcome.err) == (0, "")
    assert json.loads(outcome.out)["series"] == len(series)


def test_the_baseline_gates_its_own_run(compare):
    outcome = compare("baseline.json", "quality", "--format", "json")
    assert outcome.code == 0, outcome.err
    cells = json.loads(outcome.out)["cells"]
    assert {cell["id"]: cell["change_percent"] for cell in cells} == dict.fromkeys(cell_ids(RUNS["quality"]), 0)
    for cell in cells:
        assert {each["metric"]: each["verdict"] for each in cell["metrics"]}["accuracy_percent"] == "same"


def test_the_baseline_fails_a_slower_copy_of_its_run(compare, tmp_path):
    slower = read(RELEASED / "results" / f"run_{RUNS['quality']['run_id']}.json") | {"run_id": "slower"}
    for result in slower["results"]:
        for round_ in result["rounds"]:
            round_["samples_ms"] = [3 * sample for sample in round_["samples_ms"]]
    (tmp_path / "slower.json").write_text(json.dumps(slower), encoding="utf-8")
    outcome = compare("baseline.json", "slower.json", "--format", "json")
    assert outcome.code == 1, outcome.err
    assert [cell["verdict"] for cell in json.loads(outcome.out)["cells"]] == ["slower"] * 2


def test_the_stored_sides_of_live_pairs_can_be_compared(compare):
    outcome = compare("live-baseline", "live-candidate", "--format", "json")
    assert outcome.code == 0, outcome.err
    (cell,) = json.loads(outcome.out)["cells"]
    assert (round(cell["baseline"]), round(cell["candidate"])) == (16_024, 15_103)


@pytest.mark.parametrize("tag", ["quality", "interrupted", "live-baseline", "settled"])
def test_the_same_request_plans_the_same_cells(tag):
    assert sorted(cell.id for cell in api.plan(**request_of(tag, device="cpu"))) == cell_ids(RUNS[tag])


@pytest.mark.parametrize("tag", ["load", "capacity"])
def test_the_same_load_is_the_same_cell_and_workload(tag):
    with running(admits=2) as mock:
        run = api.run(**request_of(tag, server=mock.url))
    assert workloads(run.to_dict()["results"]) == workloads(RUNS[tag]["results"])


@pytest.mark.model
def test_the_same_model_and_data_are_the_same_workloads_and_samples():
    stored = RUNS["quality"]["results"]
    today = api.run(**request_of("quality", device="cpu", rounds=1)).to_dict()["results"]
    assert workloads(today) == workloads(stored)
    assert [each["quality"]["data_digest"] for each in today] == [each["quality"]["data_digest"] for each in stored]


@pytest.mark.model
def test_pending_cells_resume_and_do_the_work_that_they_did(bench, results):
    """A result has the workload digest of its last round, which is measured now."""
    stored = RUNS["interrupted"]
    path = results / f"run_{stored['run_id']}.json"
    journal = lines_of(results / "logs" / stored["run_id"] / "journal.jsonl")
    released = {line["cell"]: line["report"]["workload"] for line in journal if "report" in line}
    assert bench.toy("", "--output-dir", "toy").code == 0
    system = api.load(output_dir="toy").to_dict()["system"]

    # A run resumes only on the system where it began.
    path.write_text(json.dumps(stored | {"system": system}), encoding="utf-8")
    outcome = bench("--resume", path)
    assert outcome.code == 0, outcome.out + outcome.err
    resumed = read(path)
    by_id = {result["id"]: result for result in resumed["results"]}
    assert (resumed["pending"], cell_ids(resumed)) == ([], cell_ids(stored))
    assert losses(stored["results"], [by_id[result["id"]] for result in stored["results"]]) == []
    for cell in stored["pending"]:
        result = by_id[cell["id"]]
        assert (result["status"], len(result["rounds"])) == ("PASS", 2)
        assert losses(cell["spec"], result["spec"]) == []
    assert workloads(resumed["results"]) == released
    history = lines_of(results / "history.jsonl")
    assert history[: len(HISTORY)] == HISTORY
    assert sorted(line["id"] for line in history if line["run_id"] == stored["run_id"]) == cell_ids(stored)
