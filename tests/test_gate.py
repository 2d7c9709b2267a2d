"""Verdicts on stored runs and on the history."""

import json
import math
from xml.etree import ElementTree

from veribench.core.analysis import significance
from veribench.core.analysis.gate.history_steps import change_points
from veribench.core.analysis.gate.stored_runs import Gate, compare_runs
from veribench.core.schema import Cpu, Figure, Headline, Ran, Round, Series, Spec, System
from veribench.core.schema.quality import Quality
from veribench.utils.options.script_args import split_words

import pytest
from scipy import stats

from helpers import card, plan, strict_json
from simulate import TARGETS, entries, result, run

QUIET = [30, 30.1, 29.9]
NOISY = [25, 30, 41]


def scaled(medians, factor):
    return [median * factor for median in medians]


def verdict_on(before, after, history=(), **gate):
    (cell,) = compare_runs(run(before), run(after), Gate(**gate), history).cells
    return cell


@pytest.mark.parametrize("name", TARGETS)
def test_error_rates_by_simulation(name):
    rate, lowest, highest = TARGETS[name]
    assert lowest <= rate(200) <= highest


def test_a_lone_cell_gets_students_t_test():
    a, b = [1.0, 1.2, 0.9], [1.4, 1.3, 1.7, 1.5]
    estimate = significance.difference(a, b, significance.pooled_variance([a, b]), None)
    expected = stats.ttest_ind(b, a)
    assert estimate.p_value == pytest.approx(expected.pvalue)
    assert estimate.interval() == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(
    ("before", "after", "verdict", "change"),
    [
        (QUIET, scaled(QUIET, 1.25), "slower", -20),
        (QUIET, scaled(QUIET, 0.8), "faster", 25),
        (QUIET, scaled(QUIET, 1.03), "same", -2.913),
        (QUIET, scaled(QUIET, 1.05), "inconclusive", -4.762),
        (NOISY, scaled(NOISY, 1.25), "inconclusive", -20),
        (NOISY, NOISY, "inconclusive", 0),
        ([30] * 3, [30] * 3, "same", 0),
        ([30], [33], "slower", -9.091),
        ([30], [31], "same", -3.226),
    ],
)
def test_verdicts_from_rounds(before, after, verdict, change):
    cell = verdict_on(result("c", before), result("c", after))
    assert (cell.verdict, cell.change_percent) == (verdict, pytest.approx(change, abs=0.001))
    assert cell.method == ("rounds" if len(before) > 1 else "threshold")


def test_many_samples_do_not_stand_in_for_rounds():
    def dense(factor):
        return result("c", [], rounds=[Round(samples_ms=[median * factor] * 1000) for median in NOISY])

    assert verdict_on(dense(1), dense(1.2)).verdict == "inconclusive"
    assert verdict_on(dense(1), dense(1.2), plain_threshold=True).verdict == "slower"


@pytest.mark.parametrize(
    ("before", "after", "verdict", "codes"),
    [
        ("PASS", "FAIL", "newly_failing", (1, 1)),
        ("SKIP", "FAIL", "newly_failing", (1, 1)),
        ("PASS", "SKIP", "newly_skipped", (1, 1)),
        ("FAIL", "PASS", "fixed", (0, 0)),
        ("FAIL", "FAIL", "not_comparable", (0, 1)),
        ("SKIP", "SKIP", "not_comparable", (0, 0)),
        ("PASS", None, "missing", (0, 1)),
        (None, "PASS", "added", (0, 0)),
    ],
)
def test_verdicts_from_statuses(before, after, verdict, codes):
    runs = [
        run(result("steady", QUIET), *[result("c", QUIET, status=s) for s in [status] if s])
        for status in (before, after)
    ]
    comparison = compare_runs(*runs, Gate())
    assert comparison.cells[1].verdict == verdict
    assert (comparison.exit_code(strict=False), comparison.exit_code(strict=True)) == codes


def test_other_work_is_not_compared_but_other_weights_are():
    before = result("c", QUIET, weights_digest="a", ran=Ran(precision="fp16", device="cuda:0"))
    assert verdict_on(before, result("c", QUIET, workload="other")).verdict == "not_comparable"
    cell = verdict_on(before, result("c", QUIET, weights_digest="b", ran=Ran(precision="fp32", device="cpu")))
    assert (cell.change_percent, cell.fails(strict=False)) == (0, False)
    assert cell.notes == ["now runs on cpu, was cuda:0", "now runs in fp32, was fp16", "the weights changed"]


def test_a_cell_that_moved_to_another_device_is_called_out():
    comparison = compare_runs(run(result("a", QUIET, device="cuda:0")), run(result("b", QUIET, device="cpu")), Gate())
    assert comparison.cells[0].notes == ["now runs on cpu in fp32, as b"]


def test_a_time_gets_worse_by_rising():
    headline = Headline(name="seconds_per_image", unit="s/image", higher_is_better=False)
    cell = verdict_on(result("c", QUIET, headline=headline), result("c", scaled(QUIET, 1.25), headline=headline))
    assert (cell.verdict, cell.change_percent) == ("slower", pytest.approx(25))


def test_kernels_are_judged_shape_by_shape():
    def kernel(small):
        figures = {f"gflops[{n}]": Figure(kind="rate", unit="GFLOP/s", series=n, gated=True) for n in ("small", "big")}
        rounds = [
            Round(series={"small": Series(samples_ms=[ms * small]), "big": Series(samples_ms=[ms])}, control_ms=5)
            for ms in QUIET
        ]
        return result("k", [], rounds=rounds, figures=figures, headline=Headline(name="gflops"))

    for metrics in ([], ["gflops"]):
        cell = verdict_on(kernel(1), kernel(2), metrics=metrics)
        assert (cell.verdict, cell.metric) == ("slower", "gflops[small]")
        assert [change.verdict for change in cell.metrics] == ["slower", "same"]


def test_memory_and_parity_can_be_gated():
    def cell(gb, error, isolation="fork"):
        rounds = [Round(samples_ms=[30], memory={"peak_host_memory_gb": gb}, isolation=isolation)] * 3
        return result("c", [], rounds=rounds, metrics={"parity_relative_error": error})

    memory, parity = {"metrics": ["peak_host_memory_gb"]}, {"metrics": ["parity_relative_error"]}
    assert verdict_on(cell(1, 0), cell(1.5, 0), **memory).verdict == "slower"
    assert verdict_on(cell(1, 0), cell(1.5, 0, "spawn"), **memory).verdict == "not_comparable"
    assert verdict_on(cell(1, 0), cell(1, 0.01), **parity).verdict == "slower"
    assert verdict_on(cell(1, 1e-7), cell(1, 3e-7), **parity).verdict == "same"


def test_a_common_shift_points_at_the_machine():
    def notes(*factors):
        runs = [run(*(result(f"c{i}", scaled(QUIET, f)) for i, f in enumerate(side))) for side in ([1] * 4, factors)]
        return " ".join(compare_runs(*runs, Gate()).notes)

    assert "the machine may be the cause" in notes(1.1, 1.12, 1.09, 1.1)
    assert "the machine may be the cause" not in notes(1, 1, 1, 1.5)


def test_runs_that_recorded_nothing_of_the_machine_get_a_cautious_interval_until_there_is_a_history():
    runs = [run(result("c", scaled(QUIET, f), [None] * 3), run_id=name) for name, f in {"a": 1, "b": 1.1}.items()]
    earlier = [entry for day in range(4) for entry in entries(runs[0], day)]
    alone, with_a_history = (compare_runs(*runs, Gate(), each) for each in ([], earlier))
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
def test_a_change_that_the_control_shares_is_not_held_against_the_model(model, machine, verdict):
    cell = verdict_on(result("c", QUIET), result("c", scaled(QUIET, model), [5 * machine] * 3))
    assert (cell.verdict, cell.change_percent) == (verdict, pytest.approx(100 / model - 100))
    assert any("the control workload took" in note for note in cell.notes) == (verdict == "inconclusive")


def test_noisy_timings_do_not_hide_that_the_quality_was_not_compared():
    def scored(data, accuracy):
        quality = Quality(verdict="reference", limit=1, reference="r", data_digest=data)
        return run(result("c", NOISY, quality=quality, metrics={"accuracy_percent": accuracy}))

    comparison = compare_runs(scored("a", 100), scored("b", 48), Gate())
    assert (comparison.cells[0].verdict, comparison.exit_code(strict=False)) == ("not_comparable", 2)


def test_rivals_for_the_cores_and_a_gpus_clock_are_the_machines_doing_too():
    def verdict(ran, before, after):
        sides = [result("c", scaled(QUIET, factor), ran=ran) for factor in (1, 1.2)]
        for side, state in zip(sides, (before, after), strict=True):
            for round_ in side.rounds:
                round_.device_state = state
        return compare_runs(*(run(side, system=System(cpu=Cpu(cores=4))) for side in sides), Gate()).cells[0].verdict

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


@pytest.mark.parametrize(
    ("series", "edges"),
    [
        ([30] * 10 + [33] * 10, [10]),
        ([30] * 3 + [60] * 3, [3]),
        ([30] * 10 + [40] * 10 + [30] * 10, [10, 20]),
        ([30] * 10 + [31] * 10, []),
        ([30] * 10 + [90] + [30] * 10, []),
        ([30] * 10 + [90, 80] + [30] * 10, []),
        ([30] * 10 + [90, 90], []),
        ([90, 90] + [30] * 10, []),
        ([30] * 10 + [90] * 3, [10]),
        ([10] * 6 + [14, 10] + [13] * 6, [8]),
    ],
)
def test_steps_last_and_spikes_do_not(series, edges):
    assert change_points([math.log(ms) + 0.003 * (-1) ** i for i, ms in enumerate(series)], 5) == edges


def test_every_format_tells_the_same_story(cli):
    name = "a|<b>\x1b[0m"
    runs = [run(result(name, scaled(QUIET, factor)), result("c", QUIET), tag=f"v{factor}") for factor in (1, 2)]
    runs[1].system.libraries["torch"] = "3.0"
    shown = {}
    for format_name in ("text", "markdown", "json", "junit"):
        code, shown[format_name], _ = cli(f"v1 last --format {format_name}", *runs)
        assert code == 1
    assert "-50.0%" in shown["text"]
    assert "torch none -> 3.0" in shown["text"]
    assert r"| slower | a\|&lt;b&gt;" in shown["markdown"]
    assert [(cell["id"], cell["verdict"]) for cell in strict_json(shown["json"])["cells"]] == [
        (name, "slower"),
        ("c", "same"),
    ]
    assert [case.find("failure") is not None for case in ElementTree.fromstring(shown["junit"]).iter("testcase")] == [
        True,
        False,
    ]
    assert "\x1b" not in "".join(shown.values())


def test_the_settling_command_measures_the_same_cell(cli):
    (cell,) = plan("--model resnet18 --framework onnx --batch_size 4 --threads 1 --weights random").cells
    runs = [run(result(cell.id, scaled([29, 30, 31.5], f), spec=cell.spec, **cell.spec.axes())) for f in (1, 1.06)]
    code, out, _ = cli("previous last --strict --format json", *runs)
    words = split_words(json.loads(out)["cells"][0]["settle"].partition("#")[0], "settle")
    (again,) = plan(words[words.index("--model") :]).cells
    assert (code, again.id) == (1, cell.id)
    assert again.spec.rounds > 3
    runs[1].results[0].spec = Spec(**dict(cell.spec) | {"python": "/new/python"})
    assert "--baseline" in cli("previous last", *runs)[1]


def test_other_hardware_is_refused_unless_allowed(cli):
    runs = [run(result("c", QUIET), system=System(machine=name, cpu=Cpu(name=name))) for name in ("old", "new")]
    code, _, err = cli("previous last", *runs)
    assert (code, "different hardware (CPU old -> new" in err) == (2, True)
    assert cli("previous last --allow-different-hardware")[0] == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("previous last", "nothing could be compared: the runs have no cell in common"),
        ("last absent.json", "no such run file: absent.json"),
        ("last last --metric througput", "Did you mean throughput"),
        ("last", "give two runs"),
        ("--baseline x", "both --baseline and --candidate"),
        ("--history", "cannot read"),
    ],
)
def test_exit_2_names_the_cause(cli, words, cause):
    code, _, err = cli(words, run(result("a", QUIET)), run(result("b", QUIET)))
    assert (code, cause in err) == (2, True), err


def test_the_history_names_what_changed_at_a_step(cli, tmp_path):
    lines = []
    for day in range(16):
        for machine, slowdown in (("m1", 1.2 if day >= 10 else 1), ("m2", 5 if day == 4 else 2)):
            system = System(machine=machine, libraries={"torch": "2.15" if day >= 10 else "2.14"})
            lines += [e.to_json() for e in entries(run(result("c", scaled(QUIET, slowdown)), system=system), day)]
    (tmp_path / "benchmark_results" / "history.jsonl").write_text("\n".join([*lines, lines[0][:40]]))
    code, out, err = cli("--history --format json")
    (step,) = json.loads(out)["steps"]
    assert (code, step["machine"], step["run_id"], step["verdict"]) == (0, "m1", "day10", "slower")
    assert step["change_percent"] == pytest.approx(-100 / 6)
    assert "line 33" in err
    code, out, _ = cli("--history --strict")
    assert (code, "torch 2.14 -> 2.15" in out) == (1, True)


def test_a_short_history_does_not_hide_a_doubling():
    def history(first_day, *factors):
        return [e for day, f in enumerate(factors, first_day) for e in entries(run(result("c", scaled(QUIET, f))), day)]

    baseline = run(result("c", QUIET), started_at="2026-01-01T000005")
    for others in (history(6, 2), history(6, 2, 2.01), history(0, 2, 2)):  # a red job run again; an undone speed-up
        (cell,) = compare_runs(baseline, run(result("c", scaled(QUIET, 2))), Gate(), others).cells
        assert cell.verdict == "slower"


def test_the_threshold_is_on_time_for_rates_too():
    assert verdict_on(result("c", QUIET), result("c", scaled(QUIET, 2.1)), threshold=100).verdict == "slower"
    assert verdict_on(result("c", QUIET), result("c", scaled(QUIET, 1.9)), threshold=100).verdict == "same"


def test_the_direction_of_a_users_metric_is_never_guessed(cli):
    runs = [run(result("c", QUIET, metrics={"f1": value, "score": -value})) for value in (0.9, 0.4)]
    assert "f1:higher or f1:lower" in cli("previous last --metric f1", *runs)[2]
    assert [cli(f"previous last --metric {name}")[0] for name in ("f1:higher", "f1:lower", "score:higher")] == [1, 0, 2]


def test_a_gpu_that_is_no_longer_seen_fails_the_gate_instead_of_being_refused(cli):
    before = run(result("c", QUIET), system=System(machine="m", gpus=[card()]))
    assert cli("previous last", before, run(result("c", [], status="SKIP")))[0] == 1


def test_a_baseline_that_was_only_skipped_compares_nothing(cli):
    assert cli("previous last", run(result("c", [], status="SKIP")), run(result("c", QUIET)))[0] == 2


def test_a_real_run_and_its_baseline_keep_the_control(bench, compare):
    (measured,) = bench.toy("", "--rounds", 2).passed()
    compare("last", "--save-baseline", "speed.json")
    (saved,) = json.loads((bench.cwd / "speed.json").read_text())["results"]
    controls = [[each["control_ms"] for each in side["rounds"]] for side in (measured, saved)]
    assert controls[0] == controls[1] and min(controls[0]) > 0
