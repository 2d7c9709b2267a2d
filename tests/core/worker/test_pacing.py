"""--rate spaces the calls evenly, counts latency from when each was due, and reports deadlines and CPU time."""

import json
from pathlib import Path

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.analysis.metrics.definitions import PACED_HEADLINE
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.common.errors import UsageError
from veribench.core.schema import Cell, Check, Figure, Report, Round, Spec
from veribench.core.worker.loop import TimedSamples
from veribench.core.worker.pacing import Pacer, paced_figures
from veribench.utils.reports.conclusion import ranking_decision

import numpy as np
import pytest

from helpers import BRIEF, plan
from tiny_models import save_product


class FakeTime:
    """A clock whose sleep wakes `oversleep_s` late, and during which other threads use `idle_cpu` of a core."""

    def __init__(self, oversleep_s=0.0, idle_cpu=0.0):
        self.now = self.cpu = 0.0
        self.oversleep_s, self.idle_cpu, self.starts = oversleep_s, idle_cpu, []

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.now += seconds + self.oversleep_s
        self.cpu += self.idle_cpu * seconds

    def run(self, rate, calls_ms, series=None):
        """Return the pacer and its samples, for calls that take those times."""
        durations = iter(calls_ms)

        def call():
            self.starts.append(self.now)
            milliseconds = next(durations)
            self.now += milliseconds / 1000
            self.cpu += milliseconds / 1000
            return milliseconds, None, series

        pacer = Pacer(call, rate, self)
        sample, samples, self.recording = pacer.schedule(), [], TimedSamples()

        def keep():
            samples.append(sample())
            return samples[-1]

        self.recording.record(keep, len(calls_ms), 0, self.perf_counter, cpu_now=self.process_time)
        return pacer, samples


def test_calls_are_evenly_spaced_and_a_late_wake_up_counts_without_adding_up():
    clock = FakeTime(oversleep_s=0.001)
    pacer, samples = clock.run(10, [20, 30, 20])
    assert clock.starts == pytest.approx([0.101, 0.201, 0.301])
    assert [sample[0] for sample in samples] == pytest.approx([21, 31, 21])
    assert pacer.metrics() == pytest.approx({"missed_deadlines_percent": 0, "busy_percent": 70 / 3})
    assert clock.recording.cpu_s == pytest.approx(0.07)


def test_one_stall_delays_the_calls_behind_it():
    pacer, samples = FakeTime().run(10, [10, 250, 10, 10, 10])
    assert [sample[0] for sample in samples] == pytest.approx([10, 250, 160, 70, 10])
    assert (pacer.metrics()["missed_deadlines_percent"], pacer.metrics()["busy_percent"]) == pytest.approx((40, 58))


def test_a_model_that_cannot_keep_up_queues():
    pacer, samples = FakeTime().run(10, [150] * 4)
    assert [sample[0] for sample in samples] == pytest.approx([150, 200, 250, 300])
    assert pacer.metrics() == pytest.approx({"missed_deadlines_percent": 100, "busy_percent": 150})


def test_spinning_between_calls_counts_as_cpu_time():
    (clock := FakeTime(idle_cpu=1)).run(10, [1] * 100)
    assert clock.recording.cpu_s == pytest.approx(10, rel=0.001)


def test_the_first_token_waits_too_and_decoding_does_not():
    _, samples = FakeTime().run(10, [150, 150], {"ttft": [5], "decode_step": [2]})
    assert samples[1][2] == {"ttft": [pytest.approx(55)], "decode_step": [2]}
    kinds = {
        "throughput": ("rate", None),
        "prefill": ("rate", "ttft"),
        "ttft": ("time", "ttft"),
        "decode": ("rate", "d"),
    }
    figures = {name: Figure(kind=kind, unit="", series=series) for name, (kind, series) in kinds.items()}
    assert list(paced_figures(figures)) == ["latency_p50_ms", "ttft", "decode"]


def test_each_rate_is_a_cell_of_every_inference_workload_but_kernels():
    cells = plan("--model resnet18 gemm_ops --framework pytorch --batch_size 1 --rate 30 5 --downloads all").cells
    assert [(cell.id.rpartition("/")[2], cell.headline.name) for cell in cells] == [
        ("rate=5", "latency_p50_ms"),
        ("rate=30", "latency_p50_ms"),
        ("cpu", "gflops"),
    ]
    (slow,) = plan("--model resnet18 --framework pytorch --batch_size 1 --rate 0.005 --downloads all").cells
    assert "past the timeout" in slow.skip


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode training --rate 5", "--rate applies to no cell"),
        ("--rate 5 --budget throughput=1", "With --rate, limit the latency"),
        ("--budget missed_deadlines_percent=1", "Add --rate"),
    ],
)
def test_what_does_not_go_together_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        plan(f"--model resnet18 --downloads all {flags}")


SLEEPER = """
import time
from veribench.core.harness import InferenceHarness, build_base_parser, run_main

class Sleeper(InferenceHarness):
    def load_model(self): return []
    def prepare_inputs(self): return 1.0
    def run_step(self, starts, inputs):
        starts.append(time.perf_counter())
        time.sleep(0.02)
        return inputs
    def validate_result(self, starts, inputs, output, v):
        v.expect_finite("output", output)
        v.record("span_s", starts[-1] - starts[0])

if __name__ == "__main__":
    run_main(Sleeper, build_base_parser("sleeper"))
"""


def test_a_script_is_paced_and_fails_at_a_rate_that_it_cannot_keep(bench):
    """Only lower bounds are asserted, since a sleep never ends early however busy the machine is."""
    Path("sleeper.py").write_text(SLEEPER)
    words = ["--script", "sleeper.py", "--rounds", 1, "--warmup", 0, "--iterations", 5]
    (easy,) = bench(*words, "--rate", 2).passed()
    assert (easy["metrics"]["span_s"] >= 5 / 2, "throughput" in easy["metrics"]) == (True, False)
    hard = bench(*words, "--rate", 1000).result
    assert (hard["status"], hard["fault"], hard["metrics"]["missed_deadlines_percent"]) == (
        "FAIL",
        "rate too high",
        100,
    )
    assert all(ms >= 20 + 19 * calls_before for calls_before, ms in enumerate(hard["rounds"][0]["samples_ms"]))


def test_live_pairs_keep_the_calls_that_queue_behind_a_stall(compare):
    Path("stalls.py").write_text(SLEEPER.replace("sleep(0.02)", "sleep(0.2 if len(starts) == 2 else 0)"))
    side = "--script stalls.py --rate 20 --warmup 0 --iterations 10"
    outcome = compare("--baseline", side, "--candidate", side, "--max-pairs", 5)
    first_three = np.array([each["samples_ms"][:3] for each in outcome.result["rounds"]])
    assert (first_three.min(axis=0) >= [200, 150, 100]).all()


def test_a_winner_that_misses_deadlines_says_so_and_a_budget_fails_it():
    def paced(name, ms, missed, budget=None):
        spec = Spec(framework=name, model="m", rate=10, budget=budget)
        round_ = Round(samples_ms=[ms, ms, 9 * ms], pacing={"missed_deadlines_percent": missed, "busy_percent": 50})
        report = Report(round=round_, use_case="custom", headline=PACED_HEADLINE, checks=[Check(name="c", passed=True)])
        return assemble_result(Cell(id=name, spec=spec), [report] * 3)

    (ranking,) = rankings([paced("steady", 4, 0), stalling := paced("stalling", 2, 40)])
    assert "stalling m (rate=10) fp32 (unverified) cpu (unverified) missed 40" in ranking_decision(ranking).details[1]
    assert (stalling.warnings, paced("a", 2, 40, {"missed_deadlines_percent": 1}).fault) == ([], "over budget")


@pytest.mark.model
def test_paced_cells_are_ranked_charted_exported_and_gated_by_latency_within_each_rate(bench, compare):
    model = save_product(Path("models/m.onnx"), np.eye(4))
    words = ["--model", model, "--framework", "onnx", "openvino", "--batch_size", 1, "--rate", 2, 5, *BRIEF]
    outcome = bench(*words, "--export", "out")
    assert len(outcome.passed()) == 4
    assert (outcome.out.count("Best latency"), "Best throughput" in outcome.out, "CPU ms" in outcome.out) == (
        2,
        False,
        True,
    )
    assert "Latency against rate" in outcome.run_file.with_suffix(".html").read_text(encoding="utf-8")
    assert "At 2 calls a second" in Path("out/m.onnx-rate-2/README.md").read_text(encoding="utf-8")
    bench(*words).passed()
    cells = json.loads(compare("previous", "last", "--format", "json").out)["cells"]
    assert [[each["metric"] for each in cell["metrics"]] for cell in cells] == [["latency_p50_ms"]] * 4
