"""A full disk, a damaged cache, a pause or a signal never becomes a verdict on a cell."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from veribench import benchmark
from veribench.core.common.cache import cached_folder
from veribench.utils.commands import recorder

import numpy as np
import psutil
import pytest

from helpers import BRIEF, TOY, hub_model, is_gone, posix_only, toy_that_also, wait_until
from tiny_models import save_product

model = pytest.mark.model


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


FILL = "Path('mended').exists() or subprocess.run('cat /dev/zero > disk/filler', shell=True)"


@pytest.mark.parametrize("then", ["print('x' * 99_999)", "Path('mended').exists() or os._exit(1)"])
def test_a_full_output_disk_stops_the_run_and_leaves_the_cell_pending(bench, small_disk, then):
    bench.folder = small_disk
    outcome = bench(*toy_that_also(f"{FILL}; {then}"), "--output-dir", small_disk)
    assert (outcome.code, outcome.results, len(outcome.run["pending"])) == (2, [], 1)
    assert [part for part in (str(small_disk), "No space left on device", "--resume") if part not in outcome.err] == []
    (small_disk / "filler").unlink()
    Path("mended").touch()
    assert len(bench("--resume", "last", "--output-dir", small_disk).passed()) == 1


@model
def test_a_full_cache_does_too_and_a_read_only_one_stops_only_what_must_write(bench, small_disk):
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


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_text("who"),
        lambda file: file.write_text("WHOLE"),
        lambda file: file.parent.with_suffix(".manifest").write_text("{"),
    ],
)
def test_a_damaged_cache_entry_is_built_again(tmp_path, damage):
    builds = []

    def entry():
        return cached_folder("test", tmp_path, lambda folder: builds.append((folder / "file").write_text("whole")))

    damage(entry() / "file")
    assert ((entry() / "file").read_text(), (entry() / "file").read_text(), len(builds)) == ("whole", "whole", 2)


def test_a_cache_deleted_in_mid_run_is_filled_again(bench):
    prepare = (
        "    def prepare(self):\n        from veribench.core.common.cache import cached_folder\n"
        "        return {'file': str(cached_folder('mine', 1, lambda folder: (folder / 'w').touch()) / 'w')}\n\n"
    )
    words = toy_that_also("open(self.prepared['file']); count == 1 and os.unlink(self.prepared['file'])")
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace("    def load_model", f"{prepare}    def load_model")
    )
    assert len(bench(*words, "--rounds", 2).passed()[0]["rounds"]) == 2


@model
def test_truncated_weights_in_the_hubs_cache_are_downloaded_again(bench):
    hub_model(repo := "timm/resnet18.a1_in1k")
    program = f"from veribench.utils.models import hub; print(hub.fetch({repo!r}, 'hub') / 'model.safetensors')"

    def fetch():
        env = os.environ | {"HF_HUB_CACHE": str(bench.cwd / "hub")}
        return Path(subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip())

    whole = fetch().stat().st_size
    os.truncate(fetch(), whole // 2)
    assert fetch().stat().st_size == whole


@posix_only
def test_a_pause_longer_than_the_timeout_only_costs_its_round(bench):
    words = toy_that_also("count == 1 and time.sleep(1)")
    process = bench.start(*words, "--timeout", 3)
    wait_until(Path("loads").exists)
    process.send_signal(signal.SIGSTOP)
    time.sleep(3.5)
    process.send_signal(signal.SIGCONT)
    (found,) = bench.wait(process).passed()
    assert (len(found["rounds"]), Path("loads").read_text().split()) == (1, ["1", "1"])
    assert "paused" not in found["warning_kinds"].values()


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


@posix_only
def test_a_watchdog_that_dies_is_replaced(bench):
    process = bench.start("--script", TOY, *BRIEF, "--script-args", "--fault hang")
    wait_until(Path("pids").exists)

    def watchdogs():
        children = [child for child in psutil.Process(process.pid).children() if not is_gone(child.pid)]
        return [child for child in children if "veribench.core.scheduler.reaper" in child.cmdline()]

    (first,) = watchdogs()
    first.kill()
    wait_until(lambda: is_gone(first.pid) and watchdogs())
    time.sleep(0.2)  # for the mark to reach it
    process.kill()
    bench.wait(process)
    wait_until(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()), 20)


def test_a_scripts_own_words_are_not_taken_for_the_disks(bench):
    found = bench(*toy_that_also("raise ValueError('File too large for this tokenizer')")).result
    assert (found["status"], "tokenizer" in found["reason"]) == ("FAIL", True)
