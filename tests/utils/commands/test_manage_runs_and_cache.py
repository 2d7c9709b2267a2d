"""Listing and deleting runs and cached models with --list-runs, --delete-run, --cache and --clean-cache."""

import io
import json
import shutil
from pathlib import Path

from veribench.benchmark import main
from veribench.core.common import cache

import pytest
from filelock import FileLock

from helpers import BRIEF, ROOT, TOY, wait_until

STORED = "20261225_111915"
FOLDER = Path("benchmark_results")


@pytest.fixture
def call(capsys, monkeypatch):
    def call_(words, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(words.split()), *capsys.readouterr()

    return call_


def test_runs_are_listed_even_beside_a_damaged_one(call):
    assert "There are no runs" in call("--list-runs")[1]
    shutil.copytree(ROOT / "tests/data/format1", FOLDER)
    (FOLDER / "run_20270101_000000.json").write_text("{")
    code, out, err = call("--list-runs")
    assert (code, STORED in out, "resnet18" in out, "is not valid JSON" in err) == (0, True, True, True)
    assert [each["run_id"] for each in json.loads(call("--list-runs --json")[1])] == [STORED]


def everything(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("typed", "code"), [("n\n", 0), ("\n", 0), ("", 2)])
def test_nothing_is_deleted_without_a_yes(call, typed, code):
    shutil.copytree(ROOT / "tests/data/format1", FOLDER)
    before = everything(FOLDER)
    assert (call("--delete-run last", typed)[0], everything(FOLDER)) == (code, before)


def test_deleting_a_run_keeps_other_machines_history_lines_and_torn_ones(call):
    shutil.copytree(ROOT / "tests/data/format1", FOLDER)
    history = FOLDER / "history.jsonl"
    lines = history.read_text(encoding="utf-8").splitlines()
    kept = [json.dumps(json.loads(lines[0]) | {"machine": "another"}), '{"torn']
    history.write_text("\n".join([*lines, *kept]), encoding="utf-8")
    assert call(f"--delete-run {STORED}", "y\n")[0] == 0
    assert history.read_text(encoding="utf-8").splitlines() == kept


def test_a_copy_of_a_run_file_is_not_deleted(call):
    shutil.copytree(ROOT / "tests/data/format1", FOLDER)
    shutil.copy(FOLDER / f"run_{STORED}.json", "mine.json")
    code, _, err = call("--delete-run mine.json --yes")
    assert (code, "Delete it yourself" in err, len(everything("."))) == (2, True, 3)


def test_a_run_is_deleted_while_another_is_running(bench, call):
    old = bench.toy("", "--tag", "old", "--profile", "--plots", "svg").run["run_id"]
    mine = {f"logs/{old}/notes.log", f"plots/{old}/mine.svg", f"run_{old}.txt"}
    for name in mine:
        (FOLDER / name).write_text("mine")
    waits = "        while self.batch_size == 2 and not Path('go').exists():\n            time.sleep(0.01)\n"
    Path("waits.py").write_text(TOY.read_text().replace("        self.calls = 0\n", f"{waits}        self.calls = 0\n"))
    running = bench.start("--script", "waits.py", *BRIEF, "--batch_size", 1, 2, "--tag", "new")
    try:
        wait_until(lambda: (FOLDER / "history.jsonl").read_text().count("\n") == 2)
        code, _, err = call("--delete-run new --yes")
        assert (code, "is still going on" in err) == (2, True)
        code, out, _ = call("--delete-run old --yes")
    finally:
        Path("go").touch()
        outcome = bench.wait(running)
    assert (code, "holds files that the run did not write" in out) == (0, True)
    assert [line["tag"] for line in outcome.history] == ["new", "new"]
    new = outcome.run["run_id"]
    assert {name for name in everything(FOLDER) if old in name and new not in name} == mine


def test_the_cache_is_listed_by_model_and_cleaning_deletes_only_our_files(tmp_path, monkeypatch, call):
    monkeypatch.setenv("VERIBENCH_CACHE", str(folder := tmp_path / "cache"))
    built = {}
    for model, size in {"big": 3_000_000, "small": 1000, "busy": 10}.items():
        monkeypatch.setattr(cache, "usage", cache.CacheUsage(model))
        built[model] = cache.cached_folder("onnx", model, lambda to, size=size: (to / "m").write_bytes(b"x" * size))
    mine = {"notes.txt", "onnx/mine.onnx", f"onnx/{built['big'].name}/mine.txt", f"photos/{'a' * 24}/cat.png"}
    for name in mine:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    out = call("--cache")[1]
    assert str(folder) in out and out.index("big") < out.index("3 MB  onnx") < out.index("small")
    assert "Did you mean small" in call("--clean-cache --model smal")[2]
    assert call("--clean-cache")[0] == 2 and call("--clean-cache --model small --yes")[0] == 0
    assert [model for model, path in built.items() if cache.is_intact(path)] == ["big", "busy"]
    with FileLock(built["busy"].with_suffix(".lock")):
        assert "is building was left" in call("--clean-cache --yes")[1]
    assert cache.is_intact(built["busy"]) and call("--clean-cache", "yes\n")[0] == 0
    assert everything(folder) == mine | {f"onnx/{built['big'].name}.manifest"}
