"""Why a cell is slower than one would hope: each finding has its evidence and a next step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from veribench.core.analysis.metrics.from_rounds import NOISY_CV_PERCENT
from veribench.core.analysis.metrics.readings import typical_latency_ms
from veribench.core.analysis.ranking.gaps import Referee
from veribench.core.common.notices import Caution
from veribench.core.schema import Finding, Result

# Operators that only work out shapes are left on the CPU on purpose.
SHAPE_OPERATORS = {"Shape", "Gather", "Unsqueeze", "Squeeze", "Concat", "Reshape", "Slice", "Cast", "Constant"}

Explanation = tuple[str, str] | None
Rule = Callable[[Result, Sequence[Result]], Explanation]


class _Peers(list[Result]):
    """The passing cells of one model, indexed so that a rule need not search them."""

    def __init__(self, results: Iterable[Result]) -> None:
        super().__init__(results)
        self._groups: dict[str, defaultdict[str, list[Result]]] = {}

    def alike_but_for(self, axis: str, result: Result) -> list[Result]:
        """In ascending order of batch size."""
        if axis not in self._groups:
            self._groups[axis] = defaultdict(list)
            for peer in sorted(self, key=lambda each: each.batch_size or 0):
                self._groups[axis][peer.spec.but_for(axis)].append(peer)
        return self._groups[axis][result.spec.but_for(axis)]


def _alike_but_for(axis: str, result: Result, peers: Sequence[Result]) -> list[Result]:
    return (peers if isinstance(peers, _Peers) else _Peers(peers)).alike_but_for(axis, result)


def _partial_offload(result: Result, peers: Sequence[Result]) -> Explanation:
    ran = result.ran
    on_cpu = (ran.device_shares or {}).get("cpu", 0)
    if ran.server and 0 < on_cpu < 1:
        return f"{on_cpu:.0%} of the model is on the CPU", "use a smaller quantization, or free some GPU memory"
    left = {name: count for name, count in (ran.cpu_operators or {}).items() if name not in SHAPE_OPERATORS}
    if not ran.provider or not (left or (0.2 < on_cpu < 1 and not ran.cpu_operators)):
        return None
    share = 1 - (ran.provider_shares or {}).get(ran.provider, 1) if on_cpu == 1 else on_cpu
    operators = ", ".join(f"{count} {name}" for name, count in sorted(left.items(), key=lambda item: -item[1])[:5])
    which = f" ({operators})" if left else ""
    return (
        f"{share:.0%} of the nodes stayed on the CPU{which}, in {ran.partitions or 1} partition(s)",
        "replace the operators that the provider lacks: each change of device costs a copy",
    )


def _transfer_bound(result: Result, peers: Sequence[Result]) -> Explanation:
    profile = result.profile
    copies = (profile.copy_in_ms or 0) + (profile.copy_out_ms or 0) if profile else 0
    if not profile or not profile.compute_ms or copies <= profile.compute_ms:
        return None
    return (
        f"copying in and out takes {copies:.3g} ms, and computing {profile.compute_ms:.3g} ms",
        "keep the data on the device, or send it in a narrower type",
    )


def _small_batch(result: Result, peers: Sequence[Result]) -> Explanation:
    series = _alike_but_for("batch_size", result, peers)
    if len(series) < 2 or series[0] is not result or "throughput" not in result.metrics:
        return None
    referee = Referee()
    best = max(series, key=lambda peer: referee.level(peer, "throughput"))
    gap = referee.gap(best, result, "throughput")
    if (gain := math.exp(gap.change)) < 1.5 or gap.outcome != "faster":
        return None
    return (
        f"batch {best.batch_size} gives {gain:.1f} times the throughput",
        "batch requests, if their latency allows it",
    )


def _slow_first_call(result: Result, peers: Sequence[Result]) -> Explanation:
    metrics = result.metrics
    first_ms = metrics.get("first_call_ms", 0) + 1000 * metrics.get("compile_s", 0)
    usual_ms = typical_latency_ms(result)
    if not usual_ms or first_ms < max(10 * usual_ms, 500):
        return None
    compiling = " with compiling" if "compile_s" in metrics else ""
    return (
        f"the first answer takes {first_ms / 1000:.1f} s{compiling}, later ones {usual_ms:.3g} ms",
        "warm the model up before serving, or ship it compiled or exported",
    )


def _little_int8(result: Result, peers: Sequence[Result]) -> Explanation:
    by_type = result.ran.precision_shares
    if not result.is_int8 or not by_type or by_type.get("int8", 0) >= 0.5:
        return None
    advice = (
        "static int8 also covers convolutions"
        if result.precision == "int8_dynamic"
        else "try another framework or provider"
    )
    return f"only {100 * by_type.get('int8', 0):.2g}% of the multiply-adds ran in int8", advice


def _int8_conversions(result: Result, peers: Sequence[Result]) -> Explanation:
    if (percent := result.metrics.get("conversion_time_percent", 0)) < 20:
        return None
    return (
        f"{percent:.0f}% of the time goes on converting to and from int8",
        "use static int8, and quantize whole chains of operators",
    )


def _emulated_half(result: Result, peers: Sequence[Result]) -> Explanation:
    evidence = result.warning_of(Caution.EMULATED_PRECISION)
    return (evidence, "use fp32 or int8 on this CPU") if evidence else None


def _idle_pruning(result: Result, peers: Sequence[Result]) -> Explanation:
    if result.variant != "pruned":
        return None
    dense = next((peer for peer in _alike_but_for("variant", result, peers) if peer.variant == "eager"), None)
    dense_ms, own_ms = dense and typical_latency_ms(dense), typical_latency_ms(result)
    ratio = f", at {dense_ms / own_ms:.2f} times the dense speed" if isinstance(dense_ms, float) and own_ms else ""
    return (
        f"the zeros are multiplied like any other weight{ratio}",
        "pruned_structured removes channels, but needs retraining",
    )


def _throttling(result: Result, peers: Sequence[Result]) -> Explanation:
    evidence = result.warning_of(Caution.THROTTLING)
    return (evidence, "check the cooling and the power limit, or lock the clocks") if evidence else None


def _noise(result: Result, peers: Sequence[Result]) -> Explanation:
    if result.metrics.get("cv_percent", 0) <= NOISY_CV_PERCENT:
        return None
    evidence = result.warning_of(Caution.NOISY) or f"CV {result.metrics['cv_percent']:.0f}%"
    return evidence, "quieten the machine or add --rounds, and compare with live pairs"


# A finding that has a warning's kind is shown in place of that warning.
RULES: dict[str, Rule] = {
    Caution.PARTIAL_OFFLOAD: _partial_offload,
    "transfer-bound": _transfer_bound,
    "small batch": _small_batch,
    "slow first call": _slow_first_call,
    "little int8": _little_int8,
    "int8 conversions": _int8_conversions,
    Caution.EMULATED_PRECISION: _emulated_half,
    "pruning changed no shapes": _idle_pruning,
    Caution.THROTTLING: _throttling,
    Caution.NOISY: _noise,
}


def findings(results: Iterable[Result]) -> list[Finding]:
    by_model: dict[tuple[str, ...], _Peers] = {}
    for result in results:
        if result.status == "PASS":
            by_model.setdefault(result.model_key, _Peers([])).append(result)
    return [
        Finding(kind=kind, id=result.id, evidence=explanation[0], next_step=explanation[1])
        for kind, rule in RULES.items()
        for peers in by_model.values()
        for result in peers
        if (explanation := rule(result, peers))
    ]
