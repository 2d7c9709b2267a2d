"""Which of the limits in --budget apply to a cell. One that applies to none is a mistake."""

from collections.abc import Sequence

from veribench.core.analysis.metrics.definitions import METRICS, OF_QUALITY, metric_named
from veribench.core.analysis.metrics.readings import split_direction
from veribench.core.common.errors import UsageError, unknown
from veribench.core.schema import SERVING, Cell, Spec

OF_POWER = ("mean_power_w", "joules_per_sample", "joules_per_token")
WITHOUT_THROUGHPUT = (SERVING, "text_generation", "kernels")


def _may_have(spec: Spec, name: str) -> bool:
    """Only the run itself can tell for certain."""
    if spec.script or name in spec.rates:
        return True
    if not (metric := METRICS.get(name.partition("[")[0] if spec.use_case == "kernels" else name)):
        return False
    needs = {
        "throughput": spec.use_case not in WITHOUT_THROUGHPUT,
        "capacity_users": bool(spec.find_capacity),
        "peak_host_memory_gb": spec.precision != "native" or spec.device != "auto",
        **dict.fromkeys(OF_POWER, spec.power),
        **dict.fromkeys(OF_QUALITY.keys() - {"perplexity", "word_error_percent"}, bool(spec.data)),
    }
    return needs.get(name, True) and (not metric.use_cases or spec.use_case in metric.use_cases)


def apply_budgets(cells: Sequence[Cell]) -> None:
    """Leaves each cell the limits that it may have a figure for."""
    asked = dict.fromkeys(request for cell in cells for request in cell.spec.budget or ())
    for cell in (cell for cell in cells if cell.spec.budget):
        spec = cell.spec
        kept = {name: limit for name, limit in (spec.budget or {}).items() if _may_have(spec, split_direction(name)[0])}
        cell.spec = spec.model_copy(update={"budget": kept or None})
    for request in asked:
        name, direction = split_direction(request)
        takers = [cell.spec for cell in cells if request in (cell.spec.budget or ())]
        if not takers and name not in METRICS:
            raise unknown("metric", name, METRICS)
        if not takers:
            use_cases = " or ".join(METRICS[name].use_cases)
            advice = f" It is a metric of {use_cases}." if use_cases else " Add --power." if name in OF_POWER else ""
            raise UsageError(f"--budget {name} applies to no cell of this matrix.{advice}")
        if direction is None and name in METRICS and not METRICS[name].better and not any(s.script for s in takers):
            raise UsageError(f"neither more nor less {name} is better. Give {name}:higher=LIMIT or {name}:lower=LIMIT.")
    for cell in cells:
        if cell.spec.find_capacity and not any(map(_is_a_ceiling, cell.spec.budget or ())):
            raise UsageError("--find-capacity needs a --budget that more users would break, such as ttft_p95_ms=500.")


def _is_a_ceiling(request: str) -> bool:
    name, higher = split_direction(request)
    return higher is False or (higher is None and metric_named(name).better == "lower")
