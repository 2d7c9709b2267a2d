"""Checking a cell's metrics against the limits that --budget sets."""

import math

from veribench.core.common.errors import UsageError
from veribench.core.harness import InferenceHarness
from veribench.core.worker.runtime import Clock

import pytest

import onnx_graphs
from helpers import BRIEF, measure_here, plan


class TenMilliseconds(InferenceHarness):
    load_model = prepare_inputs = run_step = lambda *_: None

    def make_clock(self):
        return type("Fixed", (Clock,), {"stop": lambda *_: 10.0})()

    def validate_result(self, model, inputs, output, v):
        v.expect("ran", output is None)
        v.record("wobble", 0.5)
        v.record("f1", math.nan, direction="higher")


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ({"latency_p50_ms": 10, "throughput": 100}, ""),
        ({"latency_p50_ms": 9.9999}, "over budget: latency_p50_ms is 10, and the budget is at most 9.9999"),
        ({"throughput": 101}, "over budget: throughput is 100, and the budget is at least 101"),
        ({"wobble:higher": 0.6}, "over budget: wobble is 0.5, and the budget is at least 0.6"),
        ({"wobble": 0.6}, "budget unproven: say which way wobble is better"),
        ({"f1": 0.6}, "budget unproven: f1 is no finite number"),
        ({"latency_p95_ms": 20}, "budget unproven: latency_p95_ms needs 59 samples, and has 2. Raise --iterations"),
    ],
)
def test_the_metrics_direction_says_which_side_is_allowed(budget, reason):
    result = measure_here(TenMilliseconds, budget=budget)
    assert (result.status, result.reason[: len(reason)]) == ("FAIL" if reason else "PASS", reason)
    assert result.metrics["throughput"] == 100


def test_a_percentile_budget_takes_enough_samples_to_prove_it():
    result = measure_here(TenMilliseconds, budget={"latency_p99_ms": 20}, iterations=None, min_time_s=1e-9, rounds=1)
    assert (result.status, len(result.rounds[0].samples_ms)) == ("PASS", 299)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("ttft_p95_ms=500", "applies to no cell of this matrix. It is a metric of serving"),
        ("mean_power_w=50", "Add --power"),
        ("latency_p95=20", "unknown metric 'latency_p95'. Did you mean"),
        ("latency_p95_ms", "should be METRIC=LIMIT"),
        ("latency_p95_ms=20ms", "valid number"),
        ("latency_p95_ms=nan", "finite"),
    ],
)
def test_a_budget_that_cannot_apply_is_an_error(budget, message):
    with pytest.raises(UsageError, match=message):
        plan(f"--model resnet18 --budget {budget}")


def test_each_cell_gets_only_the_budgets_for_its_own_metrics():
    words = "--model resnet18 gemm_ops --framework pytorch --batch_size 1 --budget throughput=5 gflops=9"
    assert [cell.spec.budget for cell in plan(words).cells] == [{"throughput": 5}, {"gflops": 9}]


@pytest.mark.model
def test_budgets_set_the_exit_code_on_the_command_line(bench):
    words = ["--model", onnx_graphs.product("m.onnx"), *BRIEF]
    outcome = bench(*words, "--budget", "peak_host_memory_gb=0.000001", "throughput=0.001")
    assert (outcome.code, outcome.result["fault"], "samples/s" in outcome.out) == (1, "over budget", True)
    assert "--budget latency_p50_ms=1e-09" in bench(*words, "--max-latency-ms", 1e-9).out
    idle = bench.toy("", "--budget", "speed=1")
    assert (idle.code, "--budget speed applied to no cell" in idle.err, idle.statuses) == (2, True, ["PASS"])


def test_a_missing_metric_leaves_its_budget_unproven():
    def fault(**spec):
        return measure_here(TenMilliseconds, **spec).fault

    assert fault(budget={"mean_power_w": 100}, power=True) == "budget unproven"  # two calls are too short to meter
    assert fault(budget={"ttft_ms": 100}) is None  # which concerns only the text generators of a matrix
