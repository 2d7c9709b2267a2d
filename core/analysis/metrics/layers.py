"""Compares two profiled results layer by layer, and finds the layers that explain their difference in speed."""

import difflib
import re
from collections import defaultdict
from collections.abc import Container, Sequence

from veribench.core.analysis.metrics.readings import typical_latency_ms
from veribench.core.schema import BaseSchema, Profile, Result
from veribench.core.schema.profile import TOP_LEVEL, UNATTRIBUTED

# A layer is to blame if it differs from what the usual change would give by this share of the whole difference, by
# this share of the call, and by this factor. Many smaller ones are to blame if they explain most of it between them.
MIN_SHARE_OF_DIFFERENCE, MIN_SHARE_OF_CALL, MIN_FACTOR = 0.1, 0.015, 1.3
STEADY_FACTOR, MIN_STEADY_SHARE = (
    1.1,
    0.15,
)  # A part of the call is unchanged within this factor, and fair at this share.
MIN_SHARED_TIME = 0.3  # With less of a call in layers that both results name, they are compared by operator.
# The kinds of operator that every runtime has, each with the names that they give it.
OPERATOR_KINDS = {
    "convolutions": r"conv(?!ert)",
    "attention": r"attention|attn|sdpa|softmax",
    "matrix products": r"mm\b|matmul|gemm|(?<!ze)linear|fullyconnected",
    "normalization": r"norm|mvn",
    "pooling": r"pool",
}
OTHER_KINDS = "other operators"


class LayerChange(BaseSchema):
    """One layer's time in a call of the baseline, and in a call of the candidate."""

    name: str
    baseline_ms: float
    candidate_ms: float

    @property
    def change_ms(self) -> float:
        """Return how much longer the layer takes in the candidate."""
        return self.candidate_ms - self.baseline_ms


def compare_layers(baseline: Result, candidate: Result) -> list[LayerChange]:
    """Return each layer's time on both sides, with the largest change first. It is empty without two profiles.

    Each side's rows are scaled to its median latency, since the machine may have drifted while it was profiled.
    """
    old, new = baseline.profile, candidate.profile
    if not (old and new) or old.times_launches or new.times_launches:
        return []
    fuses_alike = all(
        getattr(baseline, name) == getattr(candidate, name) for name in ("framework", "precision", "variant")
    )
    rows = _rows_by_layer(old, new, fuses_alike) or [_rows_by_operator(side, fuses_alike) for side in (old, new)]
    before, after = (_scaled(times, result) for times, result in zip(rows, (baseline, candidate), strict=True))
    changes = [
        LayerChange(name=name, baseline_ms=before.get(name, 0), candidate_ms=after.get(name, 0))
        for name in before | after
    ]
    return sorted(changes, key=lambda change: -abs(change.change_ms)) if before and after else []


def _rows_by_layer(old: Profile, new: Profile, fuses_alike: bool) -> list[dict[str, float]] | None:
    """Return both sides' times by layer, or None if their layers have too few names in common."""
    rows = [{layer.name: layer.ms for layer in side.layers or ()} for side in (old, new)]
    shared = (rows[0].keys() & rows[1].keys()) - {TOP_LEVEL, UNATTRIBUTED}
    if not shared or all(sum(times[name] for name in shared) < MIN_SHARED_TIME * sum(times.values()) for times in rows):
        return None
    return [_renamed(*rows), rows[1]] if fuses_alike else [_fold(times, shared) for times in rows]


def _renamed(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
    """Return the old times, with each layer that a new one has replaced in the same place under that one's name."""
    successors: dict[str, str] = {}
    old_names, new_names = list(old), list(new)
    for _, start, stop, new_start, new_stop in difflib.SequenceMatcher(None, old_names, new_names).get_opcodes():
        gone, come = old_names[start:stop], new_names[new_start:new_stop]
        if len(gone) == len(come) and not (new.keys() & gone or old.keys() & come or UNATTRIBUTED in gone + come):
            successors |= dict(zip(gone, come, strict=True))
    return {successors.get(name, name): ms for name, ms in old.items()}


def _fold(times: dict[str, float], shared: Container[str]) -> dict[str, float]:
    """Add each layer that the other runtime has fused away to the shared layer that runs before it."""
    folded: defaultdict[str, float] = defaultdict(float)
    latest = TOP_LEVEL
    for name, ms in times.items():
        latest = name if name in shared else latest
        folded[name if name in (TOP_LEVEL, UNATTRIBUTED) else latest] += ms
    return folded


def _rows_by_operator(profile: Profile, has_same_names: bool) -> dict[str, float]:
    times: defaultdict[str, float] = defaultdict(float)
    for operator in profile.operators:
        kinds = (kind for kind, names in OPERATOR_KINDS.items() if re.search(names, operator.name.lower()))
        times[operator.name if has_same_names or operator.name == UNATTRIBUTED else next(kinds, OTHER_KINDS)] += (
            operator.ms
        )
    return times


def _scaled(times: dict[str, float], result: Result) -> dict[str, float]:
    total = sum(times.values())
    scale = (typical_latency_ms(result) or total) / total if total else 0
    return {name: float(f"{scale * ms:.4g}") for name, ms in times.items()}


def usual_ratio(changes: Sequence[LayerChange]) -> float:
    """Return the factor by which the usual layer changed: the median among those that take a noticeable time.

    Of two middle values it is the one nearer to 1, so that one changed layer out of two still stands out. It is 1 if
    most layers moved far while a fair part of the call did not, since nothing that they all share can do that.
    """
    total = sum(change.baseline_ms for change in changes)
    floor = total / len(changes) / 10
    ratios = sorted(
        (change.candidate_ms / change.baseline_ms, change.baseline_ms)
        for change in changes
        if change.baseline_ms > floor and change.candidate_ms and change.name != UNATTRIBUTED
    )
    middle = ratios[(len(ratios) - 1) // 2 : len(ratios) // 2 + 1]
    usual = min((ratio for ratio, _ in middle), key=_as_factor, default=1)
    steady_ms = sum(ms for ratio, ms in ratios if _as_factor(ratio) <= STEADY_FACTOR)
    shorter_call_ms = min(total, sum(change.candidate_ms for change in changes))
    return 1 if _as_factor(usual) >= MIN_FACTOR and steady_ms >= MIN_STEADY_SHARE * shorter_call_ms else usual


def _as_factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def layers_to_blame(changes: Sequence[LayerChange]) -> list[LayerChange]:
    """Return the layers that moved clearly further than the usual one, in the direction of the whole call.

    It is empty if all the layers changed alike, as they do when the machine, the threads or the batch change.
    """
    if not changes:
        return []
    ratio, difference = usual_ratio(changes), sum(change.change_ms for change in changes)
    direction, most_ms = (1 if difference > 0 else -1), abs(difference) / 2
    explained = {}  # the milliseconds of the difference that each outlier explains
    for change in changes:
        expected, actual = ratio * change.baseline_ms, change.candidate_ms
        larger, smaller = (actual, expected) if difference > 0 else (expected, actual)
        ms = min(larger - smaller, direction * change.change_ms)
        # The time outside the layers is a remainder, and so far noisier than they are.
        if larger >= MIN_FACTOR * smaller and ms > (most_ms if change.name == UNATTRIBUTED else 0):
            explained[change.name] = ms
    call_ms = sum(change.baseline_ms for change in changes)
    smallest = max(MIN_SHARE_OF_DIFFERENCE * abs(difference), MIN_SHARE_OF_CALL * call_ms)
    large = {name: ms for name, ms in explained.items() if ms >= smallest}
    is_spread = sum(large.values()) < most_ms <= sum(explained.values()) and most_ms >= MIN_SHARE_OF_CALL * call_ms
    return [change for change in changes if change.name in (explained if is_spread else large)]
