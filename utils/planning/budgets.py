"""Decides which limits of --budget apply to each cell. A limit that applies to no cell is refused."""

from collections.abc import Sequence

from veribench.core.analysis.metrics.definitions import (
    BATCHING_METRICS,
    METRICS,
    PACED_METRICS,
    QUALITY_METRICS,
    metric_definition,
)
from veribench.core.analysis.metrics.readings import split_direction
from veribench.core.common.errors import UsageError, unknown_name_error
from veribench.core.schema import Cell, Spec
from veribench.utils.config import registry

POWER_METRICS = ("mean_power_w", "joules_per_sample", "joules_per_token")
TIGHT_LOOP_METRICS = (
    "input_tokens_per_sec",
    "throughput",
    "seconds_per_image",
    "audio_seconds_per_sec",
    "prefill_tokens_per_sec",
)


def apply_budgets(cells: Sequence[Cell]) -> None:
    """Leave in each cell's spec only the limits on metrics that it may report. Raise UsageError for a useless limit."""
    keys = dict.fromkeys(key for cell in cells for key in cell.spec.budget or ())
    for cell in cells:
        spec = cell.spec
        if spec.budget:
            kept = {key: limit for key, limit in spec.budget.items() if _may_report(spec, split_direction(key)[0])}
            cell.spec = spec.model_copy(update={"budget": kept or None})
    is_any_paced = any(cell.spec.is_paced for cell in cells)
    for key in keys:
        _check_limit(key, [cell.spec for cell in cells if key in (cell.spec.budget or ())], is_any_paced)
    for cell in cells:
        if cell.spec.find_capacity and not any(map(_is_upper_limit, cell.spec.budget or ())):
            raise UsageError("--find-capacity needs a --budget that more users would break, such as ttft_p95_ms=500.")


def _may_report(spec: Spec, name: str) -> bool:
    """Return whether the cell may report a metric. Only running it can tell for certain."""
    if name in PACED_METRICS and not spec.script:
        return spec.is_paced
    if spec.is_paced and (name in TIGHT_LOOP_METRICS or name in spec.rates):
        return False
    if spec.script or name in spec.rates:
        return True
    workload = registry().workload(spec.use_case, "inference")
    metric = METRICS.get(name.partition("[")[0] if workload.has_metrics_per_shape else name)
    if not metric:
        return False
    conditions = {
        "throughput": workload.has_throughput,
        "capacity_users": bool(spec.find_capacity),
        "peak_host_memory_gb": spec.device != "auto",
        "draft_acceptance_percent": bool(spec.server_args),
        **dict.fromkeys(BATCHING_METRICS, bool(spec.batching)),
        "input_tokens_per_sec": bool(spec.batching and spec.data and spec.data.kind == "text"),
        **dict.fromkeys(POWER_METRICS, spec.power),
        **dict.fromkeys(QUALITY_METRICS.keys() - {"perplexity", "word_error_percent"}, bool(spec.data)),
    }
    return conditions.get(name, True) and (not metric.use_cases or spec.use_case in metric.use_cases)


def _check_limit(key: str, specs: list[Spec], is_any_paced: bool) -> None:
    """Raise UsageError if no spec kept this limit, or if it is unclear whether it is an upper or a lower one."""
    name, direction = split_direction(key)
    if not specs and name not in METRICS:
        raise unknown_name_error("metric", name, METRICS)
    if not specs:
        advice = ""
        if name in PACED_METRICS:
            advice = " Add --rate."
        elif name in TIGHT_LOOP_METRICS and is_any_paced:
            advice = " With --rate, limit the latency or missed_deadlines_percent."
        elif name in BATCHING_METRICS:
            advice = " It needs a cell that is timed on the texts or clips of --data."
        elif METRICS[name].use_cases:
            advice = f" It is a metric of {' or '.join(METRICS[name].use_cases)}."
        elif name in POWER_METRICS:
            advice = " Add --power."
        raise UsageError(f"--budget {name} applies to no cell of this matrix.{advice}")
    if direction is None and name in METRICS and not METRICS[name].better and not any(spec.script for spec in specs):
        raise UsageError(f"neither more nor less {name} is better. Give {name}:higher=LIMIT or {name}:lower=LIMIT.")


def _is_upper_limit(key: str) -> bool:
    name, higher_is_better = split_direction(key)
    return higher_is_better is False or (higher_is_better is None and metric_definition(name).better == "lower")
