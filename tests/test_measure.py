"""Warm-up, the timed loop, the checks and the statistics, on fake clocks."""

import gc
import itertools
import math
import subprocess
import sys

from veribench.core.analysis.metrics.assemble import assemble
from veribench.core.analysis.metrics.statistics import outliers, percentile
from veribench.core.common.precision import label_that_ran
from veribench.core.harness import Validator
from veribench.core.schema import Cell, Check, Figure, Report, Round, Spec
from veribench.core.worker.faults import explain
from veribench.core.worker.loop import MAX_SAMPLES, Recording, warm_up
from veribench.core.worker.runtime import SynchronisedClock
from veribench.utils.reports.progress import TimeLeft

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import linux_only


class FakeStep:
    def __init__(self, milliseconds):
        self._durations = iter(milliseconds)
        self.now_ms = 0

    def __call__(self):
        duration = next(self._durations)
        self.now_ms += duration
        return duration, gc.isenabled(), None

    def now(self):
        return self.now_ms / 1000


@pytest.mark.parametrize(
    ("durations", "asked", "count", "settled"),
    [
        (itertools.repeat(20), None, 6, True),
        (itertools.chain([90] * 3, [50] * 3, itertools.repeat(20)), None, 12, True),
        ((300 * 0.9**n for n in itertools.count()), None, 11, False),
        (itertools.repeat(5000), None, 1, None),
        (itertools.repeat(0.001), None, 400, True),
        (itertools.repeat(20), 0, 0, None),
    ],
)
def test_warm_up_ends_when_stable_or_capped(durations, asked, count, settled):
    samples, verdict = warm_up(FakeStep(durations), asked)
    assert (len(samples), verdict) == (count, settled)


@pytest.mark.parametrize(
    ("step_ms", "at_least", "seconds", "count"),
    [(10, 5, 1, 100), (900, 5, 1, 5), (10, 7, 0, 7), (0, 5, 1, MAX_SAMPLES)],
)
def test_the_loop_is_bounded_by_time_with_the_collector_off(step_ms, at_least, seconds, count):
    step, recording = FakeStep(itertools.repeat(step_ms)), Recording()
    recording.record(step, at_least, seconds, step.now)
    assert (len(recording.samples_ms), recording.last_output, gc.isenabled()) == (count, False, True)


def test_a_synchronised_clock_counts_queued_work_and_no_earlier_work(monkeypatch):
    device = {"now": 0, "queued": 7_000_000}
    monkeypatch.setattr("time.perf_counter_ns", lambda: device["now"])
    clock = SynchronisedClock(lambda: device.update(now=device["now"] + device["queued"], queued=0))
    started = clock.start()
    device["queued"] = 3_000_000
    assert clock.stop(started) == 3


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.floats(0.001, 1e6), min_size=1, max_size=40), st.sampled_from([50, 95, 99]))
def test_percentiles_agree_with_numpy(samples, percent):
    assert percentile(sorted(samples), percent) == pytest.approx(np.percentile(samples, percent))


def result_of(*rounds):
    figures = {"throughput": Figure(kind="rate", amount=4, unit="samples/s")}
    checks = [Check(name="c", passed=True)]
    reports = [Report(use_case="x", round=Round(samples_ms=r), figures=figures, checks=checks) for r in rounds]
    return assemble(Cell(id="x", spec=Spec()), reports)


def test_metrics_keep_outliers_and_flag_noise():
    samples = [10.0] * 9 + [110.0]
    result = result_of(samples)
    assert outliers(samples) == [9]
    assert (result.metrics["throughput"], result.metrics["latency_p50_ms"]) == (200, 10)
    assert result.warnings == ["noisy: CV 158%"]
    assert "load_s" not in result.metrics


@pytest.mark.parametrize(("count", "unsupported"), [(58, 2), (59, 1), (298, 1), (299, 0)])
def test_percentiles_from_too_few_samples_are_marked(count, unsupported):
    assert len(result_of([1.0] * (count - 8), [1.0] * 8).unsupported) == unsupported


REFERENCE = np.random.default_rng(0).normal(size=(64, 10))


def one_row_off():
    output = REFERENCE.copy()
    output[40] *= 1.6
    return output


@pytest.mark.parametrize(
    ("output", "reference", "detail"),
    [
        (REFERENCE * 1.2, REFERENCE, "relative error 0.2,"),
        (REFERENCE[::-1], REFERENCE, "relative error 1.5"),
        (one_row_off(), REFERENCE, "one row is off"),
        (REFERENCE * math.nan, REFERENCE, "NaN"),
        (REFERENCE[:1], REFERENCE, "shapes"),
        (REFERENCE * 4e-9, REFERENCE * 4e-9, "proves nothing"),
    ],
)
def test_parity_can_fail(output, reference, detail):
    v = Validator(0.1)
    assert not v.expect_close("parity", output, reference)
    assert detail in v.checks[0].detail
    assert all(map(math.isfinite, v.metrics.values()))


def test_parity_is_stored():
    v = Validator(0.1)
    assert v.expect_close("parity", {"a": [REFERENCE * 1.05]}, REFERENCE)
    assert v.metrics == pytest.approx({"parity_relative_error": 0.05, "parity_cosine": 1})


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [
        ("expect_finite", [{"a": (1, np.ones(2))}], [{"a": (1, np.array([1, np.inf]))}]),
        ("expect_finite", [0.0], [None]),
        ("expect_equal", [np.array([3]), 3], [np.array([3, 4]), 3]),
        ("expect_equal", ["a", "a"], ["a", "b"]),
        ("expect_in", [1, [1, 2]], [3, [1, 2]]),
        ("expect_between", [1, 0, 2], [math.nan, 0, 2]),
        ("expect_shape", [np.ones((2, 3)), (2, 3)], [np.ones((2, 3)), (3, 2)]),
    ],
)
def test_every_check_passes_and_fails(method, good, bad):
    expect = getattr(Validator(), method)
    assert (expect("x", *good), expect("x", *bad)) == (True, False)


@pytest.mark.parametrize(
    ("requested", "mode", "by_type", "label", "warns"),
    [
        ("fp16", "inference", {"fp16": 0.5, "fp32": 0.5}, "fp16", False),
        ("fp16", "inference", {"fp16": 0.4, "fp32": 0.6}, "fp32", True),
        ("fp32", "inference", {"tf32": 1}, "tf32", True),
        ("mixed", "inference", {"fp16": 1}, "mixed", False),
        ("bf16", "training", {"bf16": 1}, "amp_bf16", False),
    ],
)
def test_labels(requested, mode, by_type, label, warns):
    ran, warning = label_that_ran(requested, mode, by_type)
    assert (ran, bool(warning)) == (label, warns)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer",
    ],
)
def test_each_runtimes_out_of_memory_is_recognised(text):
    assert explain(RuntimeError(text))[1].startswith("OOM: ")


def test_time_left_learns_from_finished_rounds():
    clock = FakeStep([4000])
    left = TimeLeft(
        [Cell(id=name, spec=Spec(), round_estimate_s=guess) for name, guess in (("a", 1), ("b", 10))], {}, clock.now
    )
    assert left.seconds() == 33
    clock()
    left.round_finished("a")
    assert left.seconds() == 2 * 4 + 3 * 40


@linux_only
def test_no_call_pays_for_page_faults_by_the_luck_of_the_heap():
    """Three buffers at the top of a fresh heap are handed back to the system at every free."""
    program = """
import ctypes, resource, sys
from veribench.core.worker.memory import settle_the_allocator
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def faults_of_a_call():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for buffer in [ctypes.memset(libc.malloc(4 << 20), 1, 4 << 20) for _ in range(3)]:
        libc.free(ctypes.c_void_p(buffer))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([faults_of_a_call() for _ in range(4)][-1])
settle_the_allocator()
print([faults_of_a_call() for _ in range(4)][-1])
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert after < before / 10
