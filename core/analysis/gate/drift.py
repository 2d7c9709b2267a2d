"""How much of a change in timing the machine may explain, from what was recorded of it beside each round."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.gate.significance import Variance, pooled_variance
from veribench.core.schema import Result, Round

SENSITIVITY = 2  # a model may react this many times as strongly to the machine as the control does
# For runs without a control, whole runs are taken to vary by 5%. That is assumed, so it has many degrees of freedom.
CAUTIOUS = Variance(0.05**2, 100)
RIVAL_CORES, RIVAL_SHARE = 0.25, 0.05  # other processes that used fewer cores, or less of them all, are no rivals
CROWDED_SLOWDOWN = math.log(100)  # threads spin at their barriers, so one rival on 2 cores can cost a factor of 13


@dataclass(frozen=True)
class Drift:
    """In natural logarithms of time, from the baseline's run to the candidate's."""

    allowance: float  # the most of a cell's change that the machine may explain; positive if it got slower
    variance: Variance  # of each run's measure of the machine
    cause: str  # in words


def drift_between(before: Result, after: Result, cores: int | None) -> Drift | None:
    """Return None unless both results recorded the speed of the machine that did their work."""
    found = [_by(before, after, lambda round_: round_.control_ms, "the control workload", SENSITIVITY)]
    if any((each.ran.device or each.device) != "cpu" for each in (before, after)):
        found.append(_by(before, after, _gpu_cycle, "the GPU's clock cycle", 1))
    known = [each for each in found if each]
    if len(known) < len(found):
        return None
    drift = max(known, key=lambda each: abs(each.allowance))
    old, new = (_crowding(each, cores) for each in (before, after))
    if abs(new - old) > max(RIVAL_CORES, RIVAL_SHARE * (cores or 0)):
        side = "candidate" if new > old else "baseline"
        cause = f"other processes competed for its cores in the {side}'s run"
        return Drift(math.copysign(CROWDED_SLOWDOWN, new - old), drift.variance, cause)
    return drift


def _gpu_cycle(round_: Round) -> float | None:
    clock = (round_.device_state or {}).get("gpu_clock_mhz")
    return 1 / clock if clock else None


def _by(
    before: Result, after: Result, time_of: Callable[[Round], float | None], name: str, sensitivity: float
) -> Drift | None:
    old, new = ([math.log(time) for time in map(time_of, each.rounds) if time] for each in (before, after))
    if not old or not new:
        return None
    moved, within = fmean(new) - fmean(old), pooled_variance([old, new])
    variance = Variance(within.value * (1 / len(old) + 1 / len(new)) / 2, max(1, within.df))
    cause = f"{name} took {math.expm1(abs(moved)):.0%} longer in the {'candidate' if moved > 0 else 'baseline'}'s run"
    return Drift(sensitivity * moved, variance, cause)


def _crowding(result: Result, cores: int | None) -> float:
    """Return by how many cores the cell's threads and other processes together exceeded the machine."""
    others = [
        state["other_cpu_cores"] for each in result.rounds if "other_cpu_cores" in (state := each.device_state or {})
    ]
    if not (others and cores and result.ran.threads) or result.ran.server:  # a server may itself be such a process
        return 0
    return max(0, fmean(others) - max(0, cores - result.ran.threads))
