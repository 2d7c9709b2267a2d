"""Sets the layers of two profiled results side by side."""

import difflib
import re
from collections import defaultdict
from collections.abc import Container, Iterable

from veribench.core.analysis.metrics.readings import typical_latency_ms
from veribench.core.schema import BaseSchema, Profile, Result
from veribench.core.schema.profile import TOP_LEVEL, UNATTRIBUTED

RENUMBERING_GAIN = 0.75  # Layers count as renumbered if that leaves under this share of the sides' differences.
MIN_SHARED_TIME = 0.3  # With less of a call in layers that both results name, they are compared by operator.
MAX_FUSED_LAYERS = 4  # A container whose numbers run further than this for each row does not count its layers.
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
    sides = [(old, baseline), (new, candidate)]
    layers = [_scaled({layer.name: layer.ms for layer in profile.layers or ()}, result) for profile, result in sides]
    before, after = _matched_layers(layers, fuses_alike) or [
        _scaled(_rows_by_operator(profile, fuses_alike), result) for profile, result in sides
    ]
    changes = [
        LayerChange(name=name, baseline_ms=_rounded(before.get(name, 0)), candidate_ms=_rounded(after.get(name, 0)))
        for name in before | after
    ]
    return sorted(changes, key=lambda change: -abs(change.change_ms)) if before and after else []


def _matched_layers(rows: list[dict[str, float]], fuses_alike: bool) -> list[dict[str, float]] | None:
    """Return both sides' times under common names, or None if their layers have too few names in common."""
    if fuses_alike:
        rows = [_renumbered(*rows), _renumbered(*reversed(rows))]
    shared = (rows[0].keys() & rows[1].keys()) - {TOP_LEVEL, UNATTRIBUTED}
    if not shared or all(sum(times[name] for name in shared) < MIN_SHARED_TIME * sum(times.values()) for times in rows):
        return None
    return [_renamed(*rows), rows[1]] if fuses_alike else [_fold(times, shared) for times in rows]


def _container_sizes(names: Iterable[str]) -> dict[str, int]:
    """Return the number of children of each numbered container, by the start of their names, such as `blocks.`."""
    sizes: defaultdict[str, int] = defaultdict(int)
    for name in names:
        for index in re.finditer(r"(?<![^.])\d+(?![^.])", name):
            sizes[name[: index.start()]] = max(sizes[name[: index.start()]], int(index[0]) + 1)
    return sizes


def _renumbered(times: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    """Return the times with the other side's numbers, where that has more layers in a container such as a Sequential.

    An inserted layer renumbers those after it. It is taken to be where the two sides then differ least.
    """

    def shifted(prefix: str, start: int, by: int) -> dict[str, float]:
        index = re.compile(rf"(?<=^{re.escape(prefix)})\d+(?![^.])")
        return {
            index.sub(lambda found: str(int(found[0]) + by) if int(found[0]) >= start else found[0], name): ms
            for name, ms in times.items()
        }

    def distance(rows: dict[str, float]) -> float:
        return sum(abs(rows.get(name, 0) - other.get(name, 0)) for name in rows | other)

    other_sizes = _container_sizes(other)
    for prefix, size in _container_sizes(times).items():
        if (added := other_sizes.get(prefix, 0) - size) > 0 and size <= len(times) * MAX_FUSED_LAYERS:
            best = min((shifted(prefix, start, added) for start in range(size)), key=distance)
            times = best if distance(best) < RENUMBERING_GAIN * distance(times) else times
    return times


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
    return {name: scale * ms for name, ms in times.items()}


def _rounded(ms: float) -> float:
    return float(f"{ms:.4g}")
