"""Rounds that time batches of the user's data, on a model whose times are made up."""

import argparse

from veribench.benchmarks.samples.batch_choice import figure_over_passes
from veribench.core.analysis.gate.live_pairs import log_ratios
from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.analysis.metrics.readings import read_metric, reported_headline
from veribench.core.analysis.ranking.findings import findings
from veribench.core.common.errors import Skip
from veribench.core.harness import Harness
from veribench.core.schema import BatchCount, Cell, DataSet, Quality, Spec
from veribench.core.worker.passes import DataBatches
from veribench.core.worker.round import RoundInProgress
from veribench.utils.store.history_lines import without_samples

import numpy as np
import pytest

from simulate import run

LENGTHS = [10, 10, 20, 200]


class Lengths(DataBatches):
    shapes, typical, count = LENGTHS, 2, BatchCount(timed=4, available=40)
    fixed_shapes_advice = "Give --seq_len"

    def feed(self, index):
        return LENGTHS[index]

    def check_last(self, output, v):
        v.expect_equal("is_the_last_batch", output, 200)


class MillisecondPerToken(Harness):
    """Its first call on each length but the built-in one takes `compile_ms` longer."""

    def __init__(self, spec, slowdown=1, compile_ms=0):
        super().__init__(spec, argparse.Namespace())
        self.slowdown, self.compile_ms, self.seen = slowdown, compile_ms, {128}

    def load_model(self):
        return None

    def prepare_inputs(self):
        return 128

    def run_step(self, model, inputs):
        return inputs

    def sample(self, model, inputs):
        extra_ms = 0 if inputs in self.seen else self.compile_ms
        self.seen.add(inputs)
        return inputs * self.slowdown + extra_ms, self.run_step(model, inputs), None

    def validate_result(self, model, inputs, output, v):
        v.expect_equal("known_answer", output, 128)

    def data_batches(self, model):
        return Lengths()

    def figures(self):
        return {"throughput": figure_over_passes("throughput", self.batch_size)}


def measure(slowdowns=(1,), turns=0, compile_ms=0, harness=MillisecondPerToken, **fields):
    spec, reports = Spec(**{"batch_size": 3, "iterations": 5, "warmup": 1, "batching": "arrival"} | fields), []
    for slowdown in slowdowns:
        round_ = RoundInProgress(harness(spec, slowdown, compile_ms))
        round_.load()
        round_.warm_up()
        slices = [round_.time_slice(turn, turns) for turn in range(turns)] if turns else [round_.time()]
        assert not any(slices)
        reports.append(round_.finish())
    return assemble_result(Cell(id="c", spec=spec), reports)


def test_a_round_is_whole_passes_and_its_speed_is_total_work_over_total_time():
    result = measure(rates={"pages": {"per_sample": 2}})
    assert (result.status, result.rounds[0].samples_ms) == ("PASS", LENGTHS * 2)
    assert {check.name for check in result.checks} == {"known_answer", "is_the_last_batch"}
    # 12 samples take 240 ms. The median call would say 200 a second.
    speeds = [result.metrics["throughput"], reported_headline(result), reported_headline(without_samples(result))]
    assert (speeds, read_metric(result, "pages").typical) == (pytest.approx([50] * 3), pytest.approx(100))
    assert (result.metrics["latency_p50_ms"], result.metrics["latency_p95_ms"]) == (15, 200)


def test_the_spread_of_the_requests_is_no_noise_but_that_of_their_repeats_is():
    steady, noisy = measure([1, 1]), measure([1, 2], iterations=1)
    assert (steady.metrics["cv_percent"], steady.rounds[0].outliers, findings([steady])) == (0, None, [])
    assert noisy.metrics["cv_percent"] == pytest.approx(100 * np.std([1, 2], ddof=1) / 1.5)
    assert "noisy" in noisy.warning_kinds.values()
    assert "cv_percent" not in measure(iterations=1).metrics


def test_repeats_of_a_few_batches_support_no_tail_percentile():
    assert measure(iterations=400).unsupported == ["latency_p95_ms", "latency_p99_ms"]


def test_recompiling_is_a_finding_with_its_cost_and_is_not_timed():
    result = measure(compile_ms=3000)
    assert (result.metrics["recompiles"], result.metrics["recompile_s"]) == (3, 9)
    assert result.metrics["throughput"] == pytest.approx(50)
    (finding,) = findings([result])
    assert (finding.kind, "3 new input shapes took 9.0 s" in finding.evidence) == ("recompiles", True)
    assert measure(compile_ms=50).metrics["recompiles"] == 0


@pytest.mark.parametrize(("fields", "passes"), [({"iterations": 5}, 2), ({"iterations": None, "min_time_s": 0.4}, 3)])
def test_live_pairs_spread_whole_passes_over_their_turns_and_compare_the_totals(fields, passes):
    before, after = (measure([slowdown], turns=10, **fields) for slowdown in (1, 1.25))
    assert before.rounds[0].samples_ms == LENGTHS * passes
    old, new = (read_metric(result, "throughput") for result in (before, after))
    assert np.exp(log_ratios(before, after, old, new, [[({}, {})] * 10])) == pytest.approx([0.8])


def test_live_pairs_ignore_a_disturbed_call_and_weigh_a_slower_batch_by_its_time():
    before, after = measure(iterations=12), measure(iterations=12)
    old, new = (read_metric(result, "throughput") for result in (before, after))
    before.rounds[0].samples_ms = [10, 10, 20, 200, 15, 15, 30, 300, 10, 10, 20, 200]
    after.rounds[0].samples_ms = [10, 10, 20, 290, 15, 15, 30, 300, 10, 90, 20, 200]
    assert log_ratios(before, after, old, new, []) == pytest.approx([0])
    after.rounds[0].samples_ms = [10, 10, 20, 260, 15, 15, 30, 390, 10, 10, 20, 260]
    assert np.exp(log_ratios(before, after, old, new, [])) == pytest.approx([240 / 300])


def test_a_larger_batch_than_the_timed_ones_is_run_once():
    class WithLarger(Lengths):
        has_larger_batch = True

        def feed(self, index):
            fed.append(index)
            return [*LENGTHS, 512][index]

    class Model(MillisecondPerToken):
        def data_batches(self, model):
            return WithLarger()

    fed = []
    assert (measure(harness=Model).rounds[0].samples_ms, fed.count(4)) == (LENGTHS * 2, 1)


def test_a_paced_cell_has_no_throughput():
    result = measure(rate=4, slowdowns=[0.01], iterations=1)
    assert (len(result.rounds[0].samples_ms), "throughput" in result.metrics) == (4, False)


def test_a_model_that_takes_only_the_built_in_length_is_a_skip():
    class Fixed(MillisecondPerToken):
        def run_step(self, model, inputs):
            return np.zeros(inputs).reshape(128).size

    with pytest.raises(Skip, match=r"does not run on a batch of your data \(.*cannot reshape.*\). Give --seq_len"):
        measure(harness=Fixed)


@pytest.mark.parametrize(("accuracy", "verdict"), [(90, "not_comparable"), (80, "quality_lost")])
def test_the_gate_still_judges_quality_when_other_batches_were_timed(accuracy, verdict):
    def scored(workload, accuracy):
        result = measure(data=DataSet(path="t.csv", kind="text", rows=9, samples=9, digest="d"))
        result.workload, result.metrics["accuracy_percent"] = workload, accuracy
        result.quality = Quality(verdict="reference", limit=1, reference="r", data_digest="d")
        return run(result)

    (cell,) = compare_runs(scored("a", 90), scored("b", accuracy), GateSettings()).cells
    assert (cell.verdict, "not timed on the same batches" in cell.notes[0]) == (verdict, True)
