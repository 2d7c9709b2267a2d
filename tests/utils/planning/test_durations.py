"""The plan's estimate of how long a run will take."""

from pathlib import Path

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.schema import Preparation, Round
from veribench.utils.planning.durations import update_estimates_from_history
from veribench.utils.store.history_lines import make_history_entry

import pytest

from helpers import plan
from simulate import run

ONE = "--model resnet18 --weights random --device cpu --batch_size 1 --warmup 0 --rounds 2"


def test_a_guess_counts_each_conversion_once():
    def preparing(words):
        return sum(cell.prepare_estimate_s for cell in plan(f"{ONE} {words}").cells)

    assert 0 < preparing("--framework pytorch") < preparing("--framework onnx") - 5
    assert preparing("--framework onnx --batch_size 2 4") == preparing("--framework onnx")


@pytest.mark.parametrize(
    ("words", "machine", "is_cached", "seconds"),
    [
        ("--iterations 10", "m1", True, 4 + 2 * 30),
        ("--iterations 10", "m1", False, 24 + 2 * 30),
        ("--iterations 20", "m1", True, 4 + 2 * 50),
        ("--iterations 10", "another", True, None),
    ],
)
def test_earlier_runs_on_this_machine_replace_the_guess(tmp_path, monkeypatch, words, machine, is_cached, seconds):
    monkeypatch.setenv("VERIBENCH_CACHE", str(tmp_path))
    earlier = plan(f"{ONE} --framework onnx --iterations 10")
    past = assemble_result(earlier.cells[0], [], ("PASS", ""))
    past.rounds = [Round(samples_ms=[2000], wall_s=30)] * 2
    past.preparation = Preparation(seconds=24, building_s=20, folders=["onnx/a"])
    line = make_history_entry(past, run(system=earlier.system), "2026-01-01").to_json()
    Path("history.jsonl").write_text(f"torn\n{line}\n")
    if is_cached:
        Path("onnx/a").mkdir(parents=True)
    now = plan(f"{ONE} --framework onnx {words}")
    guess = now.estimate_s
    update_estimates_from_history(now.cells, machine, tmp_path)
    assert (now.estimate_s, now.cells[0].has_run_before) == (pytest.approx(seconds or guess), bool(seconds))


def test_a_run_records_the_times_that_the_next_estimate_uses(bench):
    first, second = bench.toy("--ms 100"), bench.toy("--ms 100", "--dry-run")
    assert "(a guess)" in first.err and "(from earlier runs here)" in second.out
    assert first.result["rounds"][0]["wall_s"] > 0.3  # three timed or warming calls, which sleep
