"""Reading and finding run files, the history and saved baselines."""

import json
import random
import shutil
import subprocess
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import append_line
from veribench.core.schema import FORMAT, Cell, Result, Run, Spec
from veribench.utils.commands.recorder import history_line
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

import pytest

from helpers import FIXTURES, ROOT, read_history
from made_up_runs import skewed_result
from simulate import run

RUN = Run(run_id="1", results=[Result(id="a", model="café", status="PASS")])
LINE = history_line(RUN.results[0], RUN)
ENCODINGS = ["utf-8", "utf-8-sig"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding):
    path = tmp_path / "saved"
    path.write_bytes(json.dumps(RUN.to_dict(), indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert read_run(path) == RUN
    path.write_bytes(f"{LINE}\r\n\r\n{LINE}\r\n".encode(encoding))
    assert [entry.model for entry in read_history(path, pytest.fail)] == ["café"] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (RUN.to_json()[:-9], "not valid JSON"),
        ("[1]", "not a Veribench run file"),
        ('{"format": 99}', "format 99.*Upgrade"),
        (RUN.to_json().replace("PASS", "FINE"), "results.0.status"),
        (Run(run_id="1", results=RUN.results * 2).to_json(), "two results have the id a"),
    ],
)
def test_an_unreadable_run_names_the_cause(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=cause):
        read_run(tmp_path / "run.json")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_run_file_in_another_encoding_is_refused_with_the_cause(tmp_path, encoding):
    (tmp_path / "run.json").write_text(RUN.to_json(), encoding=encoding)
    with pytest.raises(UsageError, match="in UTF-8"):
        read_run(tmp_path / "run.json")


def test_a_torn_history_line_is_skipped_and_the_rest_are_read(tmp_path):
    path, warnings = tmp_path / "history.jsonl", []
    path.write_bytes(f"{LINE}\n{LINE[:50]}".encode())
    append_line(path, LINE)
    assert len(list(read_history(path, warnings.append))) == 2
    assert warnings == [f"line 2 of {path} is torn or not JSON. Skipped."]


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


def test_runs_are_found_by_id_order_and_tag(tmp_path):
    for run_id, tag in [("20260101_000000", "old"), ("20260101_000000_2", "main"), ("20260101_000000_10", None)]:
        (tmp_path / f"run_{run_id}.json").write_text(Run(run_id=run_id, tag=tag).to_json())
    names = ["last", "previous", "old", "20260101_000000_2"]
    assert [find_run(name, tmp_path).stem[19:] for name in names] == ["_10", "_2", "", "_2"]
    with pytest.raises(UsageError, match="Did you mean main"):
        find_run("mian", tmp_path)


def test_last_and_previous_pass_over_live_pairs_and_copies(tmp_path):
    def save(day, **fields):
        run_id = f"2026010{day}_000000"
        (path := tmp_path / f"run_{run_id}.json").write_text(run(run_id=run_id, started_at=run_id, **fields).to_json())
        return path

    renamed = save(1, tag="v1.json").rename(tmp_path / "run_best_99999999999.json")
    previous, last, live = save(2), save(3, tag="x" * 300), save(4, paired_with="other", tag="live-baseline")
    save(5, tag="live-candidate", pending=[Cell(id="killed before it named the other side", spec=Spec())])
    for name in ("run_20260103_000000 copy.json", "run_20260103_000000_2.json", "run_20990101_000000.json"):
        shutil.copy(last, tmp_path / name)
    shutil.copy(previous, tmp_path / "run_20260109_000000 (1).json")
    Path("v1.json").write_text('{"a config": "that happens to have the name of a tag"}')
    names = ["last", "previous", "live-baseline", "v1.json", "x" * 300]
    assert [find_run(name, tmp_path) for name in names] == [last, previous, live, renamed, last]


def test_a_run_records_its_commit_and_machine_name(bench):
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
def test_a_saved_baseline_gives_the_same_verdicts_as_its_run(cli, metric):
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


def test_saving_a_baseline_overwrites_only_another_baseline(cli):
    assert (
        cli("last --save-baseline speed.json", run(skewed_result(20)))[0]
        == cli("last --save-baseline speed.json")[0]
        == 0
    )
    Path("mine.json").write_text("{}")
    for name in ("mine.json", "benchmark_results/run_0.json"):
        before = Path(name).read_bytes()
        code, _, err = cli(f"last --save-baseline {name}")
        assert (code, "is not a saved baseline" in err, Path(name).read_bytes()) == (2, True, before)
    assert "could gate nothing" in cli("last --save-baseline speed.json", run(skewed_result(20, status="FAIL")))[2]
