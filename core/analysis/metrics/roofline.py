"""Sets a cell's counted work against its device's ceilings: what share of each it reaches, and which one limits it."""

from statistics import geometric_mean, median
from typing import NamedTuple

from veribench.core.schema import Result, Round
from veribench.core.schema.profile import Bound, Ceilings, Phase, Work

SERIES_OF_PHASE: dict[Phase, str | None] = {"call": None, "prefill": "ttft", "decode": "decode_step"}
NEAR_PERCENT = 30  # From this share of a ceiling on, that ceiling is what limits a cell.
# Fixed costs cannot explain operators that take this long each. So a lower share then shows slow kernels, down to a
# share at which most of the time must go to something that was not counted.
LONG_OPERATOR_MS, FAR_PERCENT = 0.5, 5
NEGLIGIBLE_SHARE = 0.02  # of the FLOPs, in types that have no ceiling


class Utilization(NamedTuple):
    """The percentage of each ceiling that some work reaches. Each is None if it is not known."""

    compute: float | None
    bandwidth: float | None


def peak_gflops(work: Work, ceilings: Ceilings) -> float | None:
    """Return the ceiling for this work's mix of number types, or None if that of a notable one is unknown.

    A device without a half precision computes it in fp32.
    """
    rates = dict.fromkeys(["fp16", "bf16"], ceilings.gflops.get("fp32", 0)) | ceilings.gflops
    known = {name: gflop for name, gflop in work.gflop.items() if gflop and rates.get(name)}
    if not known or sum(known.values()) < (1 - NEGLIGIBLE_SHARE) * work.total_gflop:
        return None
    return sum(known.values()) / sum(gflop / rates[name] for name, gflop in known.items())


def utilization(work: Work, ceilings: Ceilings) -> Utilization:
    """Return how much of each ceiling the timed work reaches."""
    if not work.ms:
        return Utilization(None, None)
    seconds, peak = work.ms / 1000, peak_gflops(work, ceilings)
    compute = 100 * work.total_gflop / seconds / peak if peak else None
    return Utilization(
        compute if work.total_gflop else 0, None if work.gb is None else 100 * work.gb / seconds / ceilings.gb_per_s
    )


def bound_of(work: Work, ceilings: Ceilings) -> Bound | None:
    """Return what limits the work. It is None if an unknown share could change the answer."""
    compute, bandwidth = utilization(work, ceilings)
    nearest: Bound = "compute" if (compute or 0) >= (bandwidth or 0) else "memory"
    share = max(compute or 0, bandwidth or 0)
    if compute is None or bandwidth is None:
        return nearest if share >= 50 else None
    has_long_operators = work.operators and (work.ms or 0) / work.operators >= LONG_OPERATOR_MS
    return nearest if share >= (FAR_PERCENT if has_long_operators else NEAR_PERCENT) else "overhead"


def main_work(result: Result) -> Work | None:
    """Return the work that the cell's headline figure comes from: that of a call, or of a decode step."""
    return next((work for work in result.work or () if work.phase != "prefill"), None)


def _median_ms(result: Result, round_: Round, phase: Phase) -> float | None:
    """Return the median time that a round took for the counted work."""
    if phase == "call" and round_.pacing and result.spec.rate:  # Its samples include the wait for earlier calls.
        return None if result.batches else 10 * round_.pacing["busy_percent"] / result.spec.rate
    if phase == "call" and result.batches and round_.samples_ms:  # The counted batch is the typical one.
        return median(round_.samples_ms[result.batches.typical or 0 :: result.batches.timed])
    timings = round_.timings(SERIES_OF_PHASE[phase])
    return timings.median() if timings else None


def roofline_metrics(result: Result) -> dict[str, float]:
    """Fill in the time of the result's work and its `bound`, and return the metrics that follow."""
    metrics = {}
    for work in result.work or ():
        times = [ms for round_ in result.rounds if (ms := _median_ms(result, round_, work.phase))]
        work.ms = geometric_mean(times) if times else None
        compute, bandwidth = utilization(work, result.ceilings) if result.ceilings else (None, None)
        if work.phase != "decode" and compute is not None:
            metrics["peak_compute_percent"] = compute
        if work.phase != "prefill" and bandwidth is not None:
            metrics["peak_bandwidth_percent"] = bandwidth
    gflop = {work.phase: work.total_gflop for work in result.work or ()}
    if "prefill" in gflop and "decode" in gflop:
        gflop["call"] = gflop["prefill"] + (result.metrics.get("generated_tokens", 1) - 1) * gflop["decode"]
    if "call" in gflop:
        metrics["gflop_per_sample"] = gflop["call"] / (result.batch_size or 1)
    if result.ceilings and (main := main_work(result)):
        result.bound = bound_of(main, result.ceilings)
    return metrics
