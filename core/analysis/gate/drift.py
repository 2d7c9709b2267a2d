"""Estimates how much of a change in timing the machine may explain, from what was recorded beside each round."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.significance import Variance, pooled_variance
from veribench.core.schema import Result, Round

CONTROL_SENSITIVITY = 2  # a model may react this many times as strongly to the machine as the control workload does
# For runs without a control, whole runs are taken to vary by 5%. That is assumed, so it has many degrees of freedom.
ASSUMED_RUN_VARIANCE = Variance(0.05**2, 100)
# Contention is ignored up to this many cores, or up to this share of all the cores if that is more.
MIN_CONTENTION_CORES, MIN_CONTENTION_SHARE = 0.25, 0.05
# Threads spin at their barriers, so one competing process on 2 cores can cost a factor of 13.
CONTENTION_ALLOWANCE = math.log(100)


@dataclass(frozen=True)
class Drift:
    """The change in the machine's speed from the baseline's run to the candidate's, in natural logarithms of time."""

    allowance: float  # the most of a cell's change that the machine may explain; positive if it got slower
    variance: Variance  # of each run's measure of the machine
    cause: str  # as a phrase for the user


def drift_between(before: Result, after: Result, cores: int | None) -> Drift | None:
    """Return the machine's drift between two results, or None unless both recorded the speed of their hardware."""
    signals = [_drift_of(before, after, lambda round_: round_.control_ms, "the control workload", CONTROL_SENSITIVITY)]
    if any((result.ran.device or result.device) != "cpu" for result in (before, after)):
        signals.append(_drift_of(before, after, _gpu_cycle_time, "the GPU's clock cycle", 1))
    known = [signal for signal in signals if signal]
    if len(known) < len(signals):
        return None
    drift = max(known, key=lambda signal: abs(signal.allowance))
    old, new = (_oversubscribed_cores(result, cores) for result in (before, after))
    if abs(new - old) > max(MIN_CONTENTION_CORES, MIN_CONTENTION_SHARE * (cores or 0)):
        side = "candidate" if new > old else "baseline"
        cause = f"other processes competed for its cores in the {side}'s run"
        return Drift(math.copysign(CONTENTION_ALLOWANCE, new - old), drift.variance, cause)
    return drift


def _gpu_cycle_time(round_: Round) -> float | None:
    clock = (round_.device_state or {}).get("gpu_clock_mhz")
    return 1 / clock if clock else None


def _drift_of(
    before: Result, after: Result, time_of: Callable[[Round], float | None], name: str, sensitivity: float
) -> Drift | None:
    """Return the drift in the time that `time_of` reads from each round, or None if a result has no such time."""
    old, new = ([math.log(time) for time in map(time_of, result.rounds) if time] for result in (before, after))
    if not old or not new:
        return None
    change, within = fmean(new) - fmean(old), pooled_variance([old, new])
    variance = Variance(within.value * (1 / len(old) + 1 / len(new)) / 2, max(1, within.df))
    cause = f"{name} took {math.expm1(abs(change)):.0%} longer in the {'candidate' if change > 0 else 'baseline'}'s run"
    return Drift(sensitivity * change, variance, cause)


def _oversubscribed_cores(result: Result, cores: int | None) -> float:
    """Return by how many cores the cell's threads and other processes together exceeded the machine."""
    states = (round_.device_state or {} for round_ in result.rounds)
    other_cores = [state["other_cpu_cores"] for state in states if "other_cpu_cores" in state]
    if not (other_cores and cores and result.ran.threads) or result.ran.server:  # a server may itself be such a process
        return 0
    return max(0, fmean(other_cores) - max(0, cores - result.ran.threads))
