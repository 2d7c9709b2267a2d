"""Explains why a cell is slower than it could be. Each finding has its evidence and a next step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from veribench.core.analysis.metrics.from_rounds import NOISY_CV_PERCENT
from veribench.core.analysis.metrics.readings import typical_latency_ms
from veribench.core.analysis.ranking.gaps import SpeedComparer
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import WarningKind
from veribench.core.schema import Finding, Result

# Operators that only work out shapes are left on the CPU on purpose.
SHAPE_OPERATORS = {"Shape", "Gather", "Unsqueeze", "Squeeze", "Concat", "Reshape", "Slice", "Cast", "Constant"}

# A rule returns its evidence and the next step, or None if it does not apply to the cell.
Explanation = tuple[str, str] | None
Rule = Callable[[Result, "_Peers"], Explanation]


class _Peers(list[Result]):
    """The passing cells of one model, indexed so that a rule need not search them."""

    def __init__(self, results: Iterable[Result]) -> None:
        super().__init__(results)
        self._groups: dict[str, defaultdict[str, list[Result]]] = {}

    def differing_only_in(self, axis: str, result: Result) -> list[Result]:
        """Return the cells that equal `result` on every other axis, itself included, by ascending batch size."""
        if axis not in self._groups:
            self._groups[axis] = defaultdict(list)
            for peer in sorted(self, key=lambda cell: cell.batch_size or 0):
                self._groups[axis][peer.spec.key_ignoring(axis)].append(peer)
        return self._groups[axis][result.spec.key_ignoring(axis)]


def _partial_offload(result: Result, peers: _Peers) -> Explanation:
    """Explain a cell of which some part stayed on the CPU."""
    ran = result.ran
    on_cpu = (ran.device_shares or {}).get("cpu", 0)
    if ran.server and 0 < on_cpu < 1:
        return f"{on_cpu:.0%} of the model is on the CPU", "use a smaller quantization, or free some GPU memory"
    cpu_operators = {name: count for name, count in (ran.cpu_operators or {}).items() if name not in SHAPE_OPERATORS}
    if not ran.provider or not (cpu_operators or (0.2 < on_cpu < 1 and not ran.cpu_operators)):
        return None
    share = 1 - (ran.provider_shares or {}).get(ran.provider, 1) if on_cpu == 1 else on_cpu
    operators = ", ".join(
        f"{count} {name}" for name, count in sorted(cpu_operators.items(), key=lambda item: -item[1])[:5]
    )
    listed = f" ({operators})" if cpu_operators else ""
    return (
        f"{share:.0%} of the nodes stayed on the CPU{listed}, in {ran.partitions or 1} partition(s)",
        "replace the operators that the provider lacks: each change of device costs a copy",
    )


def _transfer_bound(result: Result, peers: _Peers) -> Explanation:
    """Explain a cell that spends longer copying to and from the device than computing."""
    profile = result.profile
    copy_ms = (profile.copy_in_ms or 0) + (profile.copy_out_ms or 0) if profile else 0
    if not profile or not profile.compute_ms or copy_ms <= profile.compute_ms:
        return None
    return (
        f"copying in and out takes {copy_ms:.3g} ms, and computing {profile.compute_ms:.3g} ms",
        "keep the data on the device, or send it in a narrower type",
    )


def _input_bound(result: Result, peers: _Peers) -> Explanation:
    """Explain a cell whose samples take longer to decode and preprocess than the model takes to compute."""
    profile = result.profile
    input_ms = (profile.decode_ms or 0) + (profile.preprocess_ms or 0) if profile else 0
    if not profile or not profile.compute_ms or input_ms <= profile.compute_ms:
        return None
    return (
        f"decoding and preprocessing a batch take {input_ms:.3g} ms, and the model {profile.compute_ms:.3g} ms",
        "prepare the inputs in parallel workers, or store them at the model's size, before you speed up the model",
    )


def _waiting_for_the_cpu(result: Result, peers: _Peers) -> Explanation:
    """Explain calls that took much longer than the CPU time they used, while other processes were running."""
    evidence, metrics = result.warning_text(WarningKind.BUSY_CPU), result.metrics
    cpu_ms, call_ms = metrics.get("cpu_time_ms"), metrics.get("latency_mean_ms", 0)
    if (
        not (evidence and cpu_ms and result.ran.device in ("cpu", None))
        or result.spec.is_paced
        or cpu_ms > 0.8 * call_ms
    ):
        return None
    return (
        f"{evidence}, so a call took {call_ms:,.1f} ms for {cpu_ms:,.1f} ms of CPU time",
        "stop the other work and measure again",
    )


def _small_batch(result: Result, peers: _Peers) -> Explanation:
    """Explain the smallest batch size, if a larger one gives at least 1.5 times its throughput."""
    series = peers.differing_only_in("batch_size", result)
    if len(series) < 2 or series[0] is not result or "throughput" not in result.metrics:
        return None
    comparer = SpeedComparer()
    best = max(series, key=lambda peer: comparer.level(peer, "throughput"))
    gap = comparer.gap(best, result, "throughput")
    gain = math.exp(gap.change)
    if gain < 1.5 or gap.outcome != "faster":
        return None
    return (
        f"batch {best.batch_size} gives {gain:.1f} times the throughput",
        "batch requests, if their latency allows it",
    )


def _slow_first_call(result: Result, peers: _Peers) -> Explanation:
    """Explain a first call that takes, with compiling, at least half a second and ten times as long as later calls."""
    metrics = result.metrics
    first_ms = metrics.get("first_call_ms", 0) + 1000 * metrics.get("compile_s", 0)
    usual_ms = typical_latency_ms(result)
    if not usual_ms or first_ms < max(10 * usual_ms, 500):
        return None
    usual_format = ".3g" if usual_ms < 999 else ",.0f"
    compiling = " with compiling" if "compile_s" in metrics else ""
    return (
        f"the first answer takes {first_ms / 1000:.1f} s{compiling}, later ones {usual_ms:{usual_format}} ms",
        "warm the model up before serving, or deploy it compiled or exported",
    )


def _recompiling(result: Result, peers: _Peers) -> Explanation:
    """Explain the time that the first calls on new shapes of the user's data lost."""
    if not (count := result.metrics.get("recompiles")):
        return None
    return (
        f"the first call on {pluralize(round(count), 'new input shape')} took {result.metrics['recompile_s']:.1f} s "
        "longer in all than later calls, which the figures leave out",
        "warm the model up on short and long inputs before serving, or pad to a few fixed lengths",
    )


def _low_int8_share(result: Result, peers: _Peers) -> Explanation:
    """Explain an int8 cell in which under half of the multiply-adds ran in int8."""
    by_type = result.ran.precision_shares
    if not result.is_int8 or not by_type or by_type.get("int8", 0) >= 0.5:
        return None
    advice = (
        "static int8 also covers convolutions"
        if result.precision == "int8_dynamic"
        else "try another framework or provider"
    )
    if result.use_case == "text_generation":
        advice = "try int8_weights, or a GGUF file on llama.cpp"
    return f"only {100 * by_type.get('int8', 0):.2g}% of the multiply-adds ran in int8", advice


def _int8_conversions(result: Result, peers: _Peers) -> Explanation:
    """Explain a cell that spends a fifth of its time or more on quantizing and dequantizing."""
    if (percent := result.metrics.get("conversion_time_percent", 0)) < 20:
        return None
    is_static = result.precision_info.needs_calibration
    return (
        f"{percent:.0f}% of the time goes on converting to and from int8",
        f"{'' if is_static else 'use static int8, and '}quantize whole chains of operators",
    )


def _emulated_precision(result: Result, peers: _Peers) -> Explanation:
    evidence = result.warning_text(WarningKind.EMULATED_PRECISION)
    return (evidence, "use fp32 or int8 on this CPU") if evidence else None


def _ineffective_pruning(result: Result, peers: _Peers) -> Explanation:
    """Explain that unstructured pruning saves no work."""
    if result.variant != "pruned":
        return None
    dense = next((peer for peer in peers.differing_only_in("variant", result) if peer.variant == "eager"), None)
    dense_ms, pruned_ms = dense and typical_latency_ms(dense), typical_latency_ms(result)
    ratio = (
        f", at {dense_ms / pruned_ms:.2f} times the dense speed" if isinstance(dense_ms, float) and pruned_ms else ""
    )
    return (
        f"the zeros are multiplied like any other weight{ratio}",
        "pruned_structured removes channels, but needs retraining",
    )


def _throttling(result: Result, peers: _Peers) -> Explanation:
    evidence = result.warning_text(WarningKind.THROTTLING)
    return (evidence, "check the cooling and the power limit, or lock the clocks") if evidence else None


def _noise(result: Result, peers: _Peers) -> Explanation:
    if result.metrics.get("cv_percent", 0) <= NOISY_CV_PERCENT:
        return None
    evidence = result.warning_text(WarningKind.NOISY) or f"CV {result.metrics['cv_percent']:.0f}%"
    return evidence, "stop other work on the machine or raise --rounds, and compare with live pairs"


# A finding that has a warning's kind is shown in place of that warning.
RULES: dict[str, Rule] = {
    WarningKind.PARTIAL_OFFLOAD: _partial_offload,
    "transfer-bound": _transfer_bound,
    "input-bound": _input_bound,
    WarningKind.BUSY_CPU: _waiting_for_the_cpu,
    "small batch": _small_batch,
    "slow first call": _slow_first_call,
    "recompiles": _recompiling,
    "little int8": _low_int8_share,
    "int8 conversions": _int8_conversions,
    WarningKind.EMULATED_PRECISION: _emulated_precision,
    "pruning changed no shapes": _ineffective_pruning,
    WarningKind.THROTTLING: _throttling,
    WarningKind.NOISY: _noise,
}


def findings(results: Iterable[Result]) -> list[Finding]:
    """Return the findings for all the passing cells, in the order of `RULES`."""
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
