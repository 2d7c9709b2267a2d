"""The kernel benchmarks: how their work is counted, and the checks that notice a wrong answer."""

from veribench.benchmarks.pytorch import operations
from veribench.benchmarks.pytorch.kernels import Kernels
from veribench.core.harness import KernelHarness, Shape
from veribench.core.worker.runtime import Clock

import pytest
import torch

from helpers import BRIEF, measure_here

GROUPS = ["gemm_ops", "conv_ops", "memory_ops", "elementwise_ops", "reduction_ops"]


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(operations.LARGE_TENSOR_ROWS, "cpu", 128)
    monkeypatch.setitem(operations.GEMMS, "cpu", [(32, 48, 1024)])
    monkeypatch.setattr(operations, "CONVOLUTIONS", [(8, 16, 6, 3)])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("group", GROUPS)
def test_every_kernel_agrees_with_fp64(small, group, precision):
    result = measure_here(Kernels, source=group, precision=precision)
    assert (result.status, result.ran.precision) == ("PASS", precision), result.reason
    assert result.metrics[result.headline.name] == max(result.metrics[name] for name in result.figures)


def test_work_is_counted_as_useful_flops_and_least_bytes(small):
    made = operations.Operations(torch.device("cpu"), torch.float16)
    work = {shape.name: shape.flops or shape.bytes for group in GROUPS for shape in getattr(made, group)()}
    tensor = 128 * 4096 * 2
    assert work == {
        "32x48x1024": 2 * 32 * 48 * 1024,
        "4x8x6x6 to 16, 3x3": 2 * (4 * 16 * 6 * 6) * (8 * 3 * 3),
        "copy": 2 * tensor,
        "fill": tensor,
        "add": 3 * tensor,
        "mul": 3 * tensor,
        "sigmoid": 2 * tensor,
        "tanh": 2 * tensor,
        "mean": tensor,
        "row sum": tensor + 128 * 2,
        "row max": tensor + 128 * 2,
    }


@pytest.mark.parametrize(("precision", "status"), [("fp32", "FAIL"), ("tf32", "PASS")])
def test_the_fp32_gemm_bound_catches_tf32_rounding(small, monkeypatch, precision, status):
    def to_tf32(tensor):
        """Round to the nearest number with 10 bits of mantissa."""
        return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    multiply = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: multiply(to_tf32(a), to_tf32(b), out=out))
    result = measure_here(Kernels, source="gemm_ops", precision=precision)
    assert result.status == status
    assert 1e-4 < result.metrics["parity_relative_error"] < 1e-3


@pytest.mark.parametrize("group", GROUPS)
def test_a_kernel_that_stops_working_after_its_first_call_fails(small, group):
    class Lazy(Kernels):
        answers = {}

        def run_step(self, model, inputs):
            if inputs not in self.answers:
                self.answers[inputs] = inputs.call()
            return self.answers[inputs]

    assert "on the last timed output" in measure_here(Lazy, source=group).reason


def test_a_sample_holds_about_5_ms_of_calls():
    class FakeClock(Clock):
        now = 0.0

        def start(self):
            return self.now

        def stop(self, started):
            return self.now - started

    class Mine(KernelHarness):
        def make_clock(self):
            return FakeClock()

        def prepare_inputs(self):
            return [Shape("quick", 0.125, flops=1e6), Shape("slow", 20, flops=1e9)]

        def run_step(self, model, inputs):
            self.clock.now += inputs
            return inputs

        def validate_result(self, model, inputs, output, v):
            v.expect_equal("echo", output, inputs)

    result = measure_here(Mine)
    assert {name: series.calls_per_sample for name, series in result.rounds[0].series.items()} == {
        "quick": 40,
        "slow": 1,
    }
    assert [result.metrics[name] for name in ("gflops[quick]", "gflops[slow]", "gflops")] == [8, 50, 50]
    assert [check.name for check in result.checks] == ["echo[quick]", "echo[slow]"]


@pytest.mark.model
def test_all_five_kernel_groups_run_at_full_size(bench):
    outcome = bench("--model", "gpu_ops", "--device", "cpu", *BRIEF)
    assert [result["headline"]["name"] for result in outcome.passed()] == ["gflops"] * 2 + ["gb_per_s"] * 3
    assert "1024x1024x1024" in outcome.out


def test_the_decoding_matmul_uses_more_weights_than_fit_in_a_cache(monkeypatch):
    seen = []
    monkeypatch.setattr(torch, "mm", lambda a, b, out: seen.append(b))
    *_, decoding = operations.Operations(torch.device("meta"), torch.float16).gemm_ops()
    for _ in range(40):
        decoding.inputs.call()
    assert sum({id(matrix): matrix.nbytes for matrix in seen}.values()) > 500e6
