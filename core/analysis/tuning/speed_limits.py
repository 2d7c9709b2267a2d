"""The highest speed that the device's ceilings allow a candidate, from the work that was counted for the baseline."""

import re

from veribench.core.analysis.tuning.candidates import is_pruned
from veribench.core.common.precision import NUMBER_TYPES
from veribench.core.schema import Spec
from veribench.core.schema.profile import Ceilings
from veribench.core.schema.tuning import Trial

INT8_OVER_FP32 = 4  # A runtime's int8 kernels may be better than those that measured the ceiling.


def speed_limit(spec: Spec, baseline: Spec, trial: Trial, ceilings: Ceilings | None) -> float | None:
    """Return the speed at which the cell would reach a ceiling, if that is known. `trial` is the baseline's."""
    work = trial.work
    is_same_work = spec.device == baseline.device and not (is_pruned(spec) or spec.variant_source or spec.server_args)
    if not (work and ceilings and is_same_work) or ceilings.was_busy or spec.is_paced:
        return None
    if work.phase == "decode":  # Every step reads all the weights, for as many tokens as the batch has.
        bits = _weight_bits(spec)
        if not (work.gb and bits and trial.weight_bits):
            return None
        return (spec.batch_size or 1) * ceilings.gb_per_s / (work.gb * min(1, bits / trial.weight_bits))
    compute, gflops = spec.precision_info.compute, ceilings.gflops
    if spec.compute_precision != spec.precision or spec.precision == "native":
        return None
    rate = (
        max(gflops.get("int8", 0), INT8_OVER_FP32 * gflops.get("fp32", 0)) if compute == "int8" else gflops.get(compute)
    )
    return rate / work.total_gflop if rate and work.total_gflop else None


def _weight_bits(spec: Spec) -> float | None:
    """Return the fewest bits that the cell's weights can have on average, or None for a file as it is."""
    precision = spec.precision_info
    if precision.is_gguf:
        return int(re.findall(r"\d", spec.precision)[0])
    return (
        None if spec.precision == "native" else 8 * NUMBER_TYPES[precision.llm_weights or precision.storage].size_bytes
    )
