"""Warm-up, the timed loop, the statistics of its samples and the time that is left, on fake clocks."""

import gc
import itertools
import subprocess
import sys

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.analysis.metrics.statistics import outliers, percentile
from veribench.core.schema import Cell, Check, Figure, Report, Round, Spec
from veribench.core.worker.loop import MAX_SAMPLES, TimedSamples, warm_up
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
def test_the_loop_is_bounded_by_time_and_runs_with_garbage_collection_off(step_ms, at_least, seconds, count):
    step, recording = FakeStep(itertools.repeat(step_ms)), TimedSamples()
    recording.record(step, at_least, seconds, step.now)
    assert (len(recording.samples_ms), recording.last_output, gc.isenabled()) == (count, False, True)


def test_a_synchronised_clock_counts_queued_work_and_no_earlier_work(monkeypatch):
    device = {"now": 0, "queued": 7_000_000}
    monkeypatch.setattr("time.perf_counter_ns", lambda: device["now"])
    clock = SynchronisedClock(lambda: device.update(now=device["now"] + device["queued"], queued=0))
    started = clock.start()
    device["queued"] = 3_000_000
    assert clock.stop(started) == 3


@linux_only
def test_settling_the_allocator_removes_page_faults_from_each_call():
    """Three buffers at the top of a fresh heap are handed back to the system at every free."""
    program = """
import ctypes, resource, sys
from veribench.core.worker.memory import warm_up_allocator
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def faults_of_a_call():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for buffer in [ctypes.memset(libc.malloc(4 << 20), 1, 4 << 20) for _ in range(3)]:
        libc.free(ctypes.c_void_p(buffer))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([faults_of_a_call() for _ in range(4)][-1])
warm_up_allocator()
print([faults_of_a_call() for _ in range(4)][-1])
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert after < before / 10


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.floats(0.001, 1e6), min_size=1, max_size=40), st.sampled_from([50, 95, 99]))
def test_percentiles_agree_with_numpy(samples, percent):
    assert percentile(sorted(samples), percent) == pytest.approx(np.percentile(samples, percent))


def result_of(*rounds):
    figures = {"throughput": Figure(kind="rate", amount=4, unit="samples/s")}
    checks = [Check(name="c", passed=True)]
    reports = [Report(use_case="x", round=Round(samples_ms=r), figures=figures, checks=checks) for r in rounds]
    return assemble_result(Cell(id="x", spec=Spec()), reports)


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


def test_time_left_learns_from_finished_rounds():
    clock = FakeStep([4000])
    left = TimeLeft(
        [
            Cell(id=name, spec=Spec(), round_estimate_s=guess, has_estimate=True)
            for name, guess in (("a", 1), ("b", 10))
        ],
        {},
        clock.now,
    )
    assert left.seconds() == 33
    clock()
    left.round_finished("a")
    assert left.seconds() == 2 * 4 + 3 * 40


def test_there_is_no_time_left_to_show_until_every_unknown_cell_has_had_a_round():
    clock, seconds = FakeStep([4000, 4000]), []
    left = TimeLeft([Cell(id=name, spec=Spec()) for name in "ab"], {}, clock.now)
    for name in "ab":
        seconds.append(left.seconds())
        left.round_started()
        clock()
        left.round_finished(name)
    assert [*seconds, left.seconds()] == [None, None, 4 * 4]
