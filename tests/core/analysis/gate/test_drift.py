"""How the gate allows for a machine whose speed changes from run to run."""

import json

from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.schema import Cpu, Ran, System

import pytest

from made_up_runs import QUIET, scaled, verdict_on
from simulate import entries, result, run


def test_a_shift_common_to_all_cells_points_at_the_machine():
    def notes(*factors):
        runs = [run(*(result(f"c{i}", scaled(QUIET, f)) for i, f in enumerate(side))) for side in ([1] * 4, factors)]
        return " ".join(compare_runs(*runs, GateSettings()).notes)

    assert "the machine may be the cause" in notes(1.1, 1.12, 1.09, 1.1)
    assert "the machine may be the cause" not in notes(1, 1, 1, 1.5)


def test_runs_without_a_control_get_a_wide_interval_until_there_is_a_history():
    runs = [run(result("c", scaled(QUIET, f), [None] * 3), run_id=name) for name, f in {"a": 1, "b": 1.1}.items()]
    earlier = [entry for day in range(4) for entry in entries(runs[0], day)]
    alone, with_a_history = (compare_runs(*runs, GateSettings(), each) for each in ([], earlier))
    assert [each.cells[0].verdict for each in (alone, with_a_history)] == ["inconclusive", "slower"]
    assert "whole runs are taken to vary by 5%" in alone.notes[0]


@pytest.mark.parametrize(
    ("model", "machine", "verdict"),
    [
        (1.1, 1, "slower"),
        (1.1, 1.1, "inconclusive"),
        (2, 1.1, "slower"),
        (1, 0.9, "inconclusive"),
        (1.1, 0.9, "slower"),
        (1, 1.1, "same"),
    ],
)
def test_a_slowdown_that_the_control_shares_is_inconclusive(model, machine, verdict):
    cell = verdict_on(result("c", QUIET), result("c", scaled(QUIET, model), [5 * machine] * 3))
    assert (cell.verdict, cell.change_percent) == (verdict, pytest.approx(100 / model - 100))
    assert any("the control workload took" in note for note in cell.notes) == (verdict == "inconclusive")


def test_a_slowdown_with_busy_cores_or_a_lower_gpu_clock_is_inconclusive():
    def verdict(ran, before, after):
        sides = [result("c", scaled(QUIET, factor), ran=ran) for factor in (1, 1.2)]
        for side, state in zip(sides, (before, after), strict=True):
            for round_ in side.rounds:
                round_.device_state = state
        return (
            compare_runs(*(run(side, system=System(cpu=Cpu(cores=4))) for side in sides), GateSettings())
            .cells[0]
            .verdict
        )

    idle, busy = {"other_cpu_cores": 0}, {"other_cpu_cores": 1}
    assert [verdict(Ran(threads=threads), idle, busy) for threads in (4, 2)] == ["inconclusive", "slower"]
    clocks = [verdict(Ran(device="cuda:0"), {"gpu_clock_mhz": 1800}, {"gpu_clock_mhz": mhz}) for mhz in (1500, 1800)]
    assert clocks == ["inconclusive", "slower"]


def test_history_widens_intervals_but_an_old_step_does_not():
    def history(*factors):
        return [e for day, f in enumerate(factors) for e in entries(run(result("c", scaled(QUIET, f))), day)]

    before, after = result("c", QUIET), result("c", scaled(QUIET, 1.1))
    moody = history(1, 1.1, 0.92, 1.07, 0.95)
    assert verdict_on(before, after, moody).verdict == "inconclusive"
    assert verdict_on(before, after, [e.model_copy(update={"machine": "other"}) for e in moody]).verdict == "slower"
    assert verdict_on(before, after, history(2, 2.01, 1.99, 1, 1.01, 0.995)).verdict == "slower"
    assert verdict_on(before, result("c", scaled(QUIET, 2)), history(1.05)).verdict == "slower"


def test_a_short_history_does_not_hide_a_doubling():
    def history(first_day, *factors):
        return [e for day, f in enumerate(factors, first_day) for e in entries(run(result("c", scaled(QUIET, f))), day)]

    baseline = run(result("c", QUIET), started_at="2026-01-01T000005")
    for others in (history(6, 2), history(6, 2, 2.01), history(0, 2, 2)):  # a red job run again; an undone speed-up
        (cell,) = compare_runs(baseline, run(result("c", scaled(QUIET, 2))), GateSettings(), others).cells
        assert cell.verdict == "slower"


def test_a_real_run_and_its_baseline_keep_the_control(bench, compare):
    (measured,) = bench.toy("", "--rounds", 2).passed()
    compare("last", "--save-baseline", "speed.json")
    (saved,) = json.loads((bench.cwd / "speed.json").read_text())["results"]
    controls = [[each["control_ms"] for each in side["rounds"]] for side in (measured, saved)]
    assert controls[0] == controls[1] and min(controls[0]) > 0
