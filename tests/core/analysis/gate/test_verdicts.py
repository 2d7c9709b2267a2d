"""The gate's verdict on each cell of two stored runs."""

from veribench.core.analysis import significance
from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.schema import Figure, Headline, Ran, Round, Run, Series, System

import pytest
from scipy import stats

import simulate
from helpers import card
from made_up_runs import NOISY, QUIET, result_on, scaled, verdict_on
from simulate import TARGETS, result, run


@pytest.mark.parametrize("name", TARGETS)
def test_error_rates_by_simulation(name):
    rate, lowest, highest = TARGETS[name]
    assert lowest <= rate(200) <= highest


def test_a_lone_cell_gets_students_t_test():
    a, b = [1.0, 1.2, 0.9], [1.4, 1.3, 1.7, 1.5]
    estimate = significance.estimate_difference(a, b, significance.pooled_variance([a, b]), None)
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


def test_many_samples_do_not_make_up_for_noisy_rounds():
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
    comparison = compare_runs(*runs, GateSettings())
    assert comparison.cells[1].verdict == verdict
    assert (comparison.exit_code(strict=False), comparison.exit_code(strict=True)) == codes


def test_a_different_workload_is_not_compared_but_different_weights_are():
    before = result("c", QUIET, weights_digest="a", ran=Ran(precision="fp16", device="cuda:0"))
    assert verdict_on(before, result("c", QUIET, workload="other")).verdict == "not_comparable"
    cell = verdict_on(before, result("c", QUIET, weights_digest="b", ran=Ran(precision="fp32", device="cpu")))
    assert (cell.change_percent, cell.fails(strict=False)) == (0, False)
    assert cell.notes == ["now runs on cpu, was cuda:0", "now runs in fp32, was fp16", "the weights changed"]


def test_a_time_gets_worse_by_rising():
    headline = Headline(name="seconds_per_image", unit="s/image", higher_is_better=False)
    cell = verdict_on(result("c", QUIET, headline=headline), result("c", scaled(QUIET, 1.25), headline=headline))
    assert (cell.verdict, cell.change_percent) == ("slower", pytest.approx(25))


def test_the_threshold_is_on_time_for_rates_too():
    assert verdict_on(result("c", QUIET), result("c", scaled(QUIET, 2.1)), threshold=100).verdict == "slower"
    assert verdict_on(result("c", QUIET), result("c", scaled(QUIET, 1.9)), threshold=100).verdict == "same"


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


def test_a_cell_that_moved_to_another_device_gets_a_note():
    comparison = compare_runs(
        run(result("a", QUIET, device="cuda:0")), run(result("b", QUIET, device="cpu")), GateSettings()
    )
    assert comparison.cells[0].notes == ["now runs on cpu in fp32, as b"]


def test_a_missing_gpu_fails_the_gate_instead_of_being_refused(cli):
    before = run(result("c", QUIET), system=System(machine="m", gpus=[card()]))
    assert cli("previous last", before, run(result("c", [], status="SKIP")))[0] == 1


@pytest.mark.parametrize(
    ("before", "after", "gpus_after", "code"),
    [
        ([result_on("cuda:0", ms=[2, 2, 2])], [result_on("cpu", ms=[40, 40, 40])], [card()], 1),
        (
            [result_on("cuda:0", 32, precision="bf16")],
            [result_on("cpu", 4)],
            [card()],
            1,
        ),  # a CPU's defaults are others
        ([result_on("cuda:0", model="large")], [result_on("cpu", model="small")], [], 1),
        ([result_on("npu")], [result_on("cpu")], [card()], 1),
        ([result_on("cuda:0", 32)], [result_on("cuda:0", 4)], [card()], 0),
        ([result_on("cuda:0"), result_on("cpu")], [result_on("cpu")], [card()], 0),  # only left out
        ([result_on("cpu")], [result_on("cuda:0")], [card()], 0),
    ],
)
def test_losing_a_device_fails_though_other_cells_are_shared(cli, before, after, gpus_after, code):
    shared = result("shared", QUIET)
    systems = System(machine="m", gpus=[card()]), System(machine="m" if gpus_after else "without", gpus=gpus_after)
    found, out, _ = cli(
        "previous last", run(shared, *before, system=systems[0]), run(shared, *after, system=systems[1])
    )
    assert (found, "The device changed" in out) == (code, bool(code))


@pytest.mark.parametrize(("users", "verdict"), [(8, "same"), (7, "inconclusive"), (6, "slower"), (12, "faster")])
def test_the_gate_allows_for_the_resolution_of_a_capacity_search(users, verdict):
    def run(name, users):
        result = simulate.result("cell", [10] * 3)
        result.metrics["capacity_users"] = users
        result.figures = {"throughput": {"kind": "rate", "unit": "samples/s"}}
        return Run.model_validate({"run_id": name, "results": [dict(result)]})

    assert compare_runs(run("old", 8), run("new", users), GateSettings()).cells[0].verdict == verdict
