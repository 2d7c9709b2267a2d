"""Finds the layers that explain a difference in speed, and tells that apart from a change in all of them."""

import itertools
import math
from collections.abc import Sequence

from veribench.core.analysis.metrics.layers import LayerChange
from veribench.core.schema.profile import UNATTRIBUTED

# One layer is to blame if it explains this share of the whole difference, and this share of the call.
MIN_SHARE_OF_DIFFERENCE, MIN_SHARE_OF_CALL = 0.1, 0.015
STEADY_FACTOR = 1.1  # A layer within this factor of its old time counts as unchanged.
MIN_STEADY_SHARE = 0.15  # If this much of the call is unchanged, the cause is nothing that all the layers share.
CLEAR_FACTOR = 1.2  # From this factor on, a layer has clearly changed.
UNEVEN_FACTOR = 1.3  # A slower machine can slow one kind of layer by this factor more than another.
NOISE_DEVIATIONS = 3.5
MIN_LAYERS_FOR_NOISE, MAX_LAYERS_FOR_NOISE = 6, 200
QN_SCALE = 2.22  # It turns the lower quartile of the distances between normal values into their standard deviation.


def layers_to_blame(changes: Sequence[LayerChange]) -> list[LayerChange]:
    """Return the layers that moved clearly further than the usual one, in the direction of the whole call.

    It is empty if all the layers changed alike, as they do when the machine, the threads or the batch change. Many
    small layers are to blame if they explain half of the difference between them.
    """
    if not changes:
        return []
    call_ms, difference = sum(change.baseline_ms for change in changes), sum(change.change_ms for change in changes)
    floor = call_ms / len(changes) / 10
    noticeable = [
        each for each in changes if each.baseline_ms > floor and each.candidate_ms and each.name != UNATTRIBUTED
    ]
    noise = _noise_factor(noticeable)
    ratio = _usual_ratio(noticeable, noise, min(call_ms, call_ms + difference))
    factor = max(noise, STEADY_FACTOR if _as_factor(ratio) <= math.sqrt(STEADY_FACTOR) else UNEVEN_FACTOR)
    direction, half_ms = (1 if difference > 0 else -1), abs(difference) / 2
    explained = {}  # the milliseconds of the difference that each outlier explains
    for change in changes:
        expected, actual = ratio * change.baseline_ms, change.candidate_ms
        larger, smaller = (actual, expected) if difference > 0 else (expected, actual)
        ms = min(larger - smaller, direction * change.change_ms)
        # The time outside the layers is a remainder, and so far noisier than they are.
        if larger >= factor * smaller and ms > (half_ms if change.name == UNATTRIBUTED else 0):
            explained[change.name] = ms
    smallest = max(MIN_SHARE_OF_DIFFERENCE * abs(difference), MIN_SHARE_OF_CALL * call_ms)
    large = {name: ms for name, ms in explained.items() if ms >= smallest}
    is_spread = sum(large.values()) < half_ms <= sum(explained.values()) and half_ms >= MIN_SHARE_OF_CALL * call_ms
    return [change for change in changes if change.name in (explained if is_spread else large)]


def _ratio(change: LayerChange) -> float:
    return change.candidate_ms / change.baseline_ms


def _as_factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def _noise_factor(changes: Sequence[LayerChange]) -> float:
    """Return the factor by which chance alone may set a layer apart from the rest.

    The scatter is Rousseeuw and Croux's Qn, which stays small where the layers fall into two groups.
    """
    if len(changes) < MIN_LAYERS_FOR_NOISE:
        return CLEAR_FACTOR
    longest = sorted(changes, key=lambda change: -change.baseline_ms)[:MAX_LAYERS_FOR_NOISE]
    distances = sorted(abs(math.log(_ratio(a) / _ratio(b))) for a, b in itertools.combinations(longest, 2))
    return math.exp(NOISE_DEVIATIONS * QN_SCALE * distances[len(distances) // 4])


def _usual_ratio(changes: Sequence[LayerChange], noise: float, shorter_call_ms: float) -> float:
    """Return the factor by which the usual layer changed, which is the median.

    Of two middle values it is the one nearer to 1, so that one changed layer out of two still stands out. It is 1 if
    most layers moved far while a fair part of the call did not.
    """
    ratios = sorted(map(_ratio, changes))
    usual = min(ratios[(len(ratios) - 1) // 2 : len(ratios) // 2 + 1], key=_as_factor, default=1)
    steady_ms = sum(change.baseline_ms for change in changes if _as_factor(_ratio(change)) <= STEADY_FACTOR)
    has_two_groups = _as_factor(usual) >= max(CLEAR_FACTOR, noise) and steady_ms >= MIN_STEADY_SHARE * shorter_call_ms
    return 1 if has_two_groups else usual
