"""The plan's estimate of how long a run will take."""

from pathlib import Path

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.scheduler.ceilings import ceilings_file, save_ceilings
from veribench.core.schema import Preparation, Round
from veribench.core.schema.profile import Ceilings
from veribench.utils.planning.durations import update_estimates_from_history
from veribench.utils.store.history_lines import make_history_entry

import pytest

from helpers import plan
from simulate import run

ONE = "--model resnet18 --weights random --device cpu --batch_size 1 --warmup 0 --rounds 2"


@pytest.mark.parametrize("words", ["--variant compile", "--precision bf16", "--model vit_b_16 --batch_size 512"])
def test_work_that_is_not_known_gets_no_figure(words):
    assert plan(f"{ONE} --framework pytorch").estimate_s > 0
    unknown = plan(f"{ONE} --framework pytorch --downloads all {words}")
    assert (unknown.estimate_s, any(not cell.skip for cell in unknown.cells)) == (None, True)


def test_a_long_loop_gets_a_figure_only_from_measured_ceilings(tmp_path, monkeypatch):
    def seconds(iterations):
        return plan(f"{ONE} --framework pytorch --threads 1 --iterations {iterations}").estimate_s

    monkeypatch.setenv("VERIBENCH_CACHE", str(tmp_path))
    assert seconds(100) is None
    save_ceilings(ceilings_file("m1", "cpu", 1), Ceilings(gflops={"fp32": 80}, gb_per_s=20), control_ms=1)
    # ResNet-18 takes 3.6 GFLOP, which is 0.1 s at 45% of that ceiling, and there are two rounds.
    assert seconds(1100) - seconds(100) == pytest.approx(2 * 1000 * 0.1)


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
    update_estimates_from_history(now.cells, machine, tmp_path)
    assert (now.estimate_s, now.cells[0].has_run_before) == (seconds and pytest.approx(seconds), bool(seconds))


def test_a_run_records_the_times_that_the_next_estimate_uses(bench):
    first, second = bench.toy("--ms 100"), bench.toy("--ms 100", "--dry-run")
    assert (
        "how long that takes is not known yet" in first.err
        and "roughly" not in first.err
        and "(from earlier runs here)" in second.out
    )
    assert first.result["rounds"][0]["wall_s"] > 0.3  # three timed or warming calls, which sleep
