"""A worker that crashes, hangs or runs out of memory costs one cell and leaves no process behind."""

import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

from veribench.core.process import channel
from veribench.core.scheduler import reaper
from veribench.core.worker.faults import status_and_reason

import psutil
import pytest

from helpers import BRIEF, TOY, is_gone, posix_only, toy_that_also, variant_of_the_toy, wait_until


@pytest.mark.parametrize(
    ("fault", "reason", "in_log"),
    [
        ("raise", "ValueError: the model is upset", "Traceback"),
        ("exit", "exited with no result (exit code 0)", "only a line in the log"),
        ("hard_exit", "exited with no result (exit code 5)", "only a line in the log"),
        ("rubbish", "not valid JSON", "only a line in the log"),
        ("flood", "flooded its output", "xxx"),
        pytest.param("segfault", "crashed with SIGSEGV", "load_model", marks=posix_only),
        pytest.param("die_behind_a_child", "exit code 7", "only a line", marks=posix_only),
    ],
)
def test_a_fault_fails_one_cell_and_the_matrix_goes_on(bench, fault, reason, in_log):
    outcome = bench.toy(f"--fault {fault} --at 1", "--batch_size", 1, 2)
    failed = outcome.results[0]
    assert (outcome.code, outcome.statuses) == (1, ["FAIL", "PASS"])
    assert reason in failed["reason"]
    assert in_log in failed["log_tail"]
    assert (outcome.folder / failed["log"]).stat().st_size < 200_000


@posix_only
def test_a_crash_in_a_spawned_worker_is_named(bench):
    assert "SIGSEGV" in bench.toy("--fault segfault", "--isolation", "spawn").result["reason"]


def test_a_scripts_own_eof_error_is_reported(bench):
    words = variant_of_the_toy(bench, "FAULTS = {", "raise EOFError('empty checkpoint')\nFAULTS = {")
    assert bench(*words).result["reason"] == "EOFError: empty checkpoint"


def test_a_scripts_own_error_is_not_mistaken_for_a_full_disk(bench):
    found = bench(*toy_that_also("raise ValueError('File too large for this tokenizer')")).result
    assert (found["status"], "tokenizer" in found["reason"]) == ("FAIL", True)


def test_running_out_of_memory_skips_the_larger_batches(bench):
    outcome = bench.toy("--fault oom --at 4", "--batch_size", 8, 4, 1)
    assert [(r["batch_size"], r["status"]) for r in outcome.results] == [(1, "PASS"), (4, "FAIL"), (8, "SKIP")]
    assert outcome.results[1]["reason"].startswith("OOM:")
    assert (bench.cwd / "loads").read_text().split() == ["1", "4"]


def test_running_out_of_memory_while_preparing_skips_the_larger_batches(bench):
    words = variant_of_the_toy(
        bench, "    def load_model", "    def prepare(self):\n        raise MemoryError\n\n    def load_model"
    )
    assert bench(*words, "--batch_size", 1, 2, 4).statuses == ["FAIL", "SKIP", "SKIP"]


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer",
    ],
)
def test_each_runtimes_out_of_memory_error_is_recognised(text):
    assert status_and_reason(RuntimeError(text))[1].startswith("OOM: ")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("nan", "1 of 1 values are NaN"), ("late_nan", "on the last timed output"), ("no_check", "made no check")],
)
def test_a_wrong_answer_fails_but_keeps_its_timings(bench, fault, reason):
    outcome = bench.toy(f"--fault {fault}", "--rounds", 3)
    assert outcome.result["status"] == "FAIL"
    assert reason in outcome.result["reason"]
    assert [len(round_["samples_ms"]) for round_ in outcome.result["rounds"]] == [2]
    assert "samples/s" not in outcome.out


@pytest.mark.parametrize("isolation", ["auto", "spawn"])
def test_a_hang_times_out_and_its_whole_process_tree_is_killed(bench, isolation):
    outcome = bench.toy("--fault hang --at 1", "--batch_size", 1, 2, "--timeout", 6, "--isolation", isolation)
    assert outcome.statuses == ["FAIL", "PASS"]
    assert outcome.results[0]["reason"].startswith("timeout: no result after 6 s")
    assert {is_gone(int(pid)) for pid in (bench.cwd / "pids").read_text().split()} == {True}


@posix_only
def test_a_pause_longer_than_the_timeout_only_repeats_its_round(bench):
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


def test_polling_a_dead_workers_pipe_on_windows_does_not_raise():
    class Broken:
        def poll(self, seconds):
            raise BrokenPipeError

    ours, theirs = multiprocessing.Pipe()
    with contextlib.closing(ours), contextlib.closing(theirs):
        assert (channel.poll(ours), channel.poll(Broken())) == (False, True)


def test_the_reaper_passes_over_protected_processes_on_macos(monkeypatch):
    def environ(process):
        if process.pid != os.getpid():
            raise SystemError("<built-in function proc_environ> returned a result with an exception set")
        return {reaper.MARK_VARIABLE: "abc"}

    monkeypatch.setattr(psutil.Process, "environ", environ)
    assert reaper._marked("abc") == [os.getpid()]
