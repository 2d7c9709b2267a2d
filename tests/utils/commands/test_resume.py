"""A run that is stopped by a signal or a full disk keeps its results and can be resumed."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

from veribench import benchmark
from veribench.utils.commands import recorder
from veribench.utils.commands.recorder import RunStore
from veribench.utils.options.request import Request
from veribench.utils.planning.backend import installed_backends
from veribench.utils.planning.plan import make_plan
from veribench.utils.results import read_run

import numpy as np
import psutil
import pytest

from helpers import BRIEF, TOY, is_gone, posix_only, toy_that_also, wait_until
from onnx_graphs import relu, tensor
from tiny_models import save_product

FILL = "Path('mended').exists() or subprocess.run('cat /dev/zero > disk/filler', shell=True)"


@posix_only
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
def test_a_killed_run_keeps_its_work_and_resumes(bench, name, code):
    # The fourth load is the last round of the second cell.
    words = ["--script-args", "--fault hang --from-load 4", "--batch_size", 1, 2, "--rounds", 2]
    process = bench.start("--script", TOY, *BRIEF, *words)
    wait_until((bench.cwd / "pids").exists)
    started = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert "still going on" in bench("--resume", "last").err
    process.send_signal(getattr(signal, name))
    stopped = bench.wait(process)
    assert (stopped.code, stopped.statuses, len(stopped.history)) == (code, ["PASS"], 1)
    started += map(int, (bench.cwd / "pids").read_text().split())
    wait_until(lambda: all(map(is_gone, started)), 20)

    (bench.cwd / "mended").touch()
    first = stopped.result
    resumed = bench("--resume", "last" if name == "SIGINT" else stopped.run["run_id"])
    assert [len(result["rounds"]) for result in resumed.passed()] == [2, 2]
    assert resumed.results[0] == first
    assert (bench.cwd / "loads").read_text().split() == ["1", "2", "1", "2", "2"]
    assert (len(resumed.history), resumed.run["pending"]) == (2, [])


def test_resuming_a_finished_run_measures_nothing(bench):
    done = bench.toy("")
    again = bench("--resume", done.run_file)
    assert (again.code, len(again.history), (bench.cwd / "loads").read_text()) == (0, 1, "1\n")
    assert "--rounds does not apply beside --resume" in bench("--resume", "last", "--rounds", 5).err


@pytest.mark.model
def test_a_run_resumes_though_its_cells_name_modules_that_are_gone(bench):
    relu("relu.onnx", tensor("x", ["batch", 4]))
    np.savez("rows.npz", x=np.random.default_rng(0).standard_normal((20, 4), "float32"))
    plan = make_plan(Request(model="relu.onnx", data="rows.npz", rounds=1, iterations=3), installed_backends())
    (planned,) = plan.cells
    for cell in (planned, planned.reference):
        cell.module, cell.imports = "veribench.gone.forward", ["veribench.gone.session", "veribench.gone.forward"]
    with RunStore.create(Path("benchmark_results"), plan) as store:
        pass
    assert "veribench.gone.forward" in store.path.read_text(encoding="utf-8")

    bench("--resume", store.run.run_id)

    assert [result.status for result in read_run(store.path).results] == ["PASS"]


def test_runs_started_together_lose_nothing(bench):
    processes = [bench.start("--script", TOY, *BRIEF, "--batch_size", 1, 2) for _ in range(3)]
    outcomes = list(map(bench.wait, processes))
    assert [outcome.code for outcome in outcomes] == [0, 0, 0]
    assert len(list(bench.folder.glob("run_*.json"))) == 3
    assert len({(line["run_id"], line["id"]) for line in outcomes[0].history}) == 6


def test_a_disk_that_fills_up_is_named_and_the_run_resumes(bench, monkeypatch, capsys):
    append = recorder.append_line

    def full_at_the_history(path, line):
        if path.name == "history.jsonl":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(path, line)

    monkeypatch.chdir(bench.cwd)
    monkeypatch.setattr(recorder, "append_line", full_at_the_history)
    assert benchmark.main(["--script", str(TOY), *BRIEF, "--batch_size", "1", "2"]) == 2
    assert "No space left on device. What was measured is kept" in capsys.readouterr().err
    resumed = bench("--resume", "last")
    assert (len(resumed.passed()), len(resumed.history)) == (2, 2)
    assert (bench.cwd / "loads").read_text().split() == ["1", "2"]


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 8 MB."""
    (folder := tmp_path / "disk").mkdir()
    if (
        sys.platform != "linux"
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder], capture_output=True).returncode
    ):
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("then", ["print('x' * 99_999)", "Path('mended').exists() or os._exit(1)"])
def test_a_full_output_disk_stops_the_run_and_leaves_the_cell_pending(bench, small_disk, then):
    bench.folder = small_disk
    outcome = bench(*toy_that_also(f"{FILL}; {then}"), "--output-dir", small_disk)
    assert (outcome.code, outcome.results, len(outcome.run["pending"])) == (2, [], 1)
    assert [part for part in (str(small_disk), "No space left on device", "--resume") if part not in outcome.err] == []
    (small_disk / "filler").unlink()
    Path("mended").touch()
    assert len(bench("--resume", "last", "--output-dir", small_disk).passed()) == 1


@pytest.mark.model
def test_a_full_cache_stops_the_run_and_a_read_only_one_stops_only_cells_that_write(bench, small_disk):
    env = {"VERIBENCH_CACHE": small_disk}
    large = ["--model", save_product(bench.cwd / "large.onnx", np.eye(2500)), "--precision", "fp16", "--device", "cpu"]
    outcome = bench(*large, *BRIEF, env=env)
    assert (outcome.code, outcome.results, str(small_disk) in outcome.err) == (2, [], True), outcome.err
    assert len(bench("--resume", "last").passed()) == 1

    small = ["--model", save_product(bench.cwd / "small.onnx", np.eye(600)), *BRIEF]
    bench(*small, "--precision", "int8_dynamic", env=env).passed()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    os.utime("small.onnx")  # so that its digest is not remembered
    assert len(bench(*small, "--precision", "fp32", "int8_dynamic", env=env).passed()) == 2
    outcome = bench(*small, "--precision", "int8", env=env)
    assert (outcome.code, outcome.results, "Read-only file system" in outcome.err) == (2, [], True)


@posix_only
@pytest.mark.parametrize("step", ["append_line", "findings", "write_atomically", "write_reports"])
def test_a_signal_after_the_last_cell_loses_nothing(monkeypatch, capsys, step):
    real = getattr(recorder, step)

    def interrupted(*arguments):
        if Path("loads").exists():
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(recorder, step, interrupted)
    assert benchmark.main(["--script", str(TOY), *BRIEF]) == 130
    assert "Saved as" in capsys.readouterr().out
    assert sorted(path.suffix for path in Path("benchmark_results").glob("run_*")) == [".csv", ".html", ".json", ".md"]
    monkeypatch.setattr(recorder, step, real)
    assert benchmark.main(["--resume", "last"]) == 0
    assert (len(Path("benchmark_results/history.jsonl").read_text().splitlines()), Path("loads").read_text()) == (
        1,
        "1\n",
    )
