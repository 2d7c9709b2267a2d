"""A cell's shares of its device's ceilings, its bound, and how the reports explain them."""

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.analysis.ranking.findings import findings
from veribench.core.common.notices import WarningKind
from veribench.core.schema import BatchCount, Cell, Check, Profile, Ran, Report, Round, Series, Spec
from veribench.core.schema.profile import Ceilings, Work
from veribench.utils.reports import limits
from veribench.utils.reports.html_page import as_html
from veribench.utils.reports.markdown_page import as_markdown
from veribench.utils.reports.run_report import run_report
from veribench.utils.reports.vega import vega_lite

import pytest

from simulate import run

CEILINGS = Ceilings(gflops={"fp32": 100, "int8": 400}, gb_per_s=10)


def measured(*work, samples_ms=(100,), series=None, ceilings=CEILINGS, cpu_time_ms=None, **fields):
    round_ = Round(samples_ms=list(samples_ms), series=series, cpu_time_ms=cpu_time_ms)
    checks, ran = [Check(name="finite", passed=True)], Ran(device="cpu", threads=2)
    report = Report(use_case="forward", round=round_, checks=checks, ran=ran, work=list(work), **fields)
    later = report.model_copy(update={"work": None})
    return assemble_result(Cell(id="c", spec=Spec(model="m", batch_size=2)), [report, later], ceilings=ceilings)


def shares(result):
    return [result.metrics.get(f"peak_{kind}_percent") for kind in ("compute", "bandwidth")]


@pytest.mark.parametrize(
    ("gflop", "gb", "operators", "wanted", "bound"),
    [
        ({"fp32": 8}, 0.1, 5, [80, 10], "compute"),
        ({"fp32": 2, "int8": 16}, 0.1, 5, [60, 10], "compute"),
        ({"bf16": 8}, 0.1, 5, [80, 10], "compute"),
        ({}, 0.7, 5, [0, 70], "memory"),
        ({"fp32": 1}, 0.2, 1000, [10, 20], "overhead"),
        ({"fp32": 1}, 0.2, 3, [10, 20], "memory"),
        ({"fp32": 0.1}, 0.02, 3, [1, 2], "overhead"),
        ({"fp64": 8}, 0.1, 5, [None, 10], None),
    ],
)
def test_the_shares_and_the_bound_of_a_call_of_100_ms(gflop, gb, operators, wanted, bound):
    result = measured(Work(gflop=gflop, gb=gb, operators=operators))
    assert (shares(result), result.bound) == (pytest.approx(wanted), bound)
    assert result.metrics["gflop_per_sample"] == sum(gflop.values()) / 2


def test_without_ceilings_only_the_flops_are_reported():
    result = measured(Work(gflop={"fp32": 8}, gb=0.1), ceilings=None)
    assert (shares(result), result.bound, result.metrics["gflop_per_sample"]) == ([None, None], None, 4)


def test_the_typical_batch_is_judged_by_its_own_time():
    batches = BatchCount(timed=3, available=3, typical=1)
    result = measured(Work(gflop={"fp32": 8}, gb=0.1), samples_ms=[1, 200, 5] * 2, batches=batches)
    assert shares(result) == pytest.approx([40, 5])


def test_prefill_is_judged_by_compute_and_decoding_by_bandwidth():
    work = Work(phase="prefill", gflop={"fp32": 25}), Work(phase="decode", gflop={"fp32": 0.2}, gb=0.142)
    series = {"ttft": Series(samples_ms=[500]), "decode_step": Series(samples_ms=[20])}
    result = measured(*work, series=series, metrics={"generated_tokens": 11})
    assert (shares(result), result.metrics["gflop_per_sample"]) == (pytest.approx([50, 71]), pytest.approx(13.5))
    assert limits.explain_bound(result) == (
        "Decoding reads 71% of the memory bandwidth, so only smaller weights will speed it up. "
        "The prefill reaches 50% of the compute ceiling."
    )


@pytest.mark.parametrize(
    ("work", "word"),
    [(Work(gflop={"fp32": 15}, gb=0.1), "Winograd"), (Work(gflop={"fp32": 1}, gb=2), "fit in the cache")],
)
def test_a_share_over_100_percent_is_explained(work, word):
    assert word in as_markdown(run_report(run(measured(work))))
    assert word not in as_markdown(run_report(run(measured(Work(gflop={"fp32": 1}, gb=0.1)))))


def test_the_roofline_has_the_cell_under_its_roof():
    result = measured(Work(gflop={"fp32": 8}, gb=0.1))
    (chart,) = limits.roofline_charts([result])
    assert (chart.marks[0].position, chart.marks[0].value) == pytest.approx((80, 80))
    assert (list(chart.roofs), chart.roofs["fp32"][1]) == (["fp32"], (10, 100))
    assert vega_lite(chart)["layer"][0]["encoding"]["y"]["scale"]["type"] == "log"
    assert "Roofline of cpu with 2 threads" in as_html(run_report(run(result), with_charts=True))


def test_findings_on_waiting_for_the_cpu_and_on_slow_inputs():
    busy = WarningKind.BUSY_CPU.message("other processes used 2 cores")
    result = measured(samples_ms=[154], cpu_time_ms=43, warnings=[busy], warning_kinds={busy: busy.kind})
    assert "a call took 154.0 ms for 43.0 ms of CPU time" in findings([result])[0].evidence
    slow, quick = (measured(profile=Profile(compute_ms=5, decode_ms=ms, preprocess_ms=2)) for ms in (4, 2))
    assert ([finding.kind for finding in findings([slow])], findings([quick])) == (["input-bound"], [])
