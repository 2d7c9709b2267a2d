"""Whatever a worker does, it costs one cell, and leaves nothing behind."""

import csv
import errno
import os
import signal

from veribench import benchmark
from veribench.utils.commands import recorder

import psutil
import pytest

from helpers import BRIEF, TOY, is_gone, posix_only, wait_until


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
def test_a_fresh_interpreter_names_its_crash_too(bench):
    assert "SIGSEGV" in bench.toy("--fault segfault", "--isolation", "spawn").result["reason"]


def test_running_out_of_memory_spares_the_larger_batches(bench):
    outcome = bench.toy("--fault oom --at 4", "--batch_size", 8, 4, 1)
    assert [(r["batch_size"], r["status"]) for r in outcome.results] == [(1, "PASS"), (4, "FAIL"), (8, "SKIP")]
    assert outcome.results[1]["reason"].startswith("OOM:")
    assert (bench.cwd / "loads").read_text().split() == ["1", "4"]


@pytest.mark.parametrize("isolation", ["auto", "spawn"])
def test_a_hang_times_out_and_its_whole_tree_is_gone(bench, isolation):
    outcome = bench.toy("--fault hang --at 1", "--batch_size", 1, 2, "--timeout", 6, "--isolation", isolation)
    assert outcome.statuses == ["FAIL", "PASS"]
    assert outcome.results[0]["reason"].startswith("timeout: no result after 6 s")
    assert {is_gone(int(pid)) for pid in (bench.cwd / "pids").read_text().split()} == {True}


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


def test_exit_is_3_when_everything_is_skipped(bench):
    outcome = bench.toy("--fault skip")
    assert (outcome.code, outcome.result["reason"]) == (3, "no widget here")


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


def test_runs_started_together_lose_nothing(bench):
    processes = [bench.start("--script", TOY, *BRIEF, "--batch_size", 1, 2) for _ in range(3)]
    outcomes = list(map(bench.wait, processes))
    assert [outcome.code for outcome in outcomes] == [0, 0, 0]
    assert len(list(bench.folder.glob("run_*.json"))) == 3
    assert len({(line["run_id"], line["id"]) for line in outcomes[0].history}) == 6


def test_an_unusable_folder_is_refused_before_measuring(bench):
    (bench.cwd / "file").touch()
    outcome = bench.toy("", "--output-dir", "file/results")
    assert outcome.code == 2
    assert "cannot write to file" in outcome.err
    assert not (bench.cwd / "loads").exists()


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


def test_names_and_reasons_stay_text(bench):
    outcome = bench.toy("--fault markup", "--model", "=1+1|[red]<b>")
    with outcome.run_file.with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    markdown = outcome.run_file.with_suffix(".md").read_text(encoding="utf-8")
    assert row["model"] == "'=1+1|[red]<b>"
    assert r"=1+1\|\[red\]&lt;b&gt;" in markdown
    assert "<script>" not in markdown
    assert "[bold]x[/nope]" in outcome.out
    assert "\x1b" not in outcome.out + outcome.err + markdown + row["reason"]


def variant_of_the_toy(bench, old, new):
    assert old in TOY.read_text()
    (bench.cwd / "mine.py").write_text(TOY.read_text().replace(old, new))
    return ["--script", "mine.py", *BRIEF]


def test_running_out_of_memory_while_preparing_spares_the_larger_batches(bench):
    words = variant_of_the_toy(
        bench, "    def load_model", "    def prepare(self):\n        raise MemoryError\n\n    def load_model"
    )
    assert bench(*words, "--batch_size", 1, 2, 4).statuses == ["FAIL", "SKIP", "SKIP"]


def test_a_scripts_own_eof_error_is_reported(bench):
    words = variant_of_the_toy(bench, "FAULTS = {", "raise EOFError('empty checkpoint')\nFAULTS = {")
    assert bench(*words).result["reason"] == "EOFError: empty checkpoint"


@posix_only
def test_rounds_of_edited_code_are_not_pooled_by_resuming(bench):
    process = bench.start(*variant_of_the_toy(bench, "toy", "toy"), "--script-args", "--fault hang")
    wait_until((bench.cwd / "pids").exists)
    process.terminate()
    bench.wait(process)
    variant_of_the_toy(bench, "0.1))", "5))")
    assert "mine.py was edited" in bench("--resume", "last").err
