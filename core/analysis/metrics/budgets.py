"""Holds a result to the limits that the user set on its metrics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from veribench.core.analysis.metrics.definitions import metric_named
from veribench.core.analysis.metrics.from_rounds import pooled
from veribench.core.analysis.metrics.readings import directions, split_direction
from veribench.core.schema import SERVING, Result, Spec


@dataclass(frozen=True)
class Breach:
    metric: str
    value: float
    limit: float
    is_a_ceiling: bool

    def __str__(self) -> str:
        # As many digits as it takes to tell the two apart.
        digits = next(n for n in range(3, 18) if float(f"{self.value:.{n}g}") != self.limit)
        side = "at most" if self.is_a_ceiling else "at least"
        return f"{self.metric} is {float(f'{self.value:.{digits}g}'):.15g}, and the budget is {side} {self.limit:g}"


def budgeted(spec: Spec) -> list[str]:
    return [split_direction(request)[0] for request in spec.budget or ()]


def samples_a_round(spec: Spec) -> int:
    """That the percentiles in its budget need."""
    return math.ceil(max((metric_named(name).samples_needed for name in budgeted(spec)), default=0) / spec.rounds)


def breaches(result: Result) -> list[Breach]:
    found = []
    for request, limit in (result.spec.budget or {}).items():
        value, ways = result.metrics.get(metric := split_direction(request)[0]), directions(request, result)
        if value is not None and len(ways) == 1 and (value < limit if True in ways else value > limit):
            found.append(Breach(metric, value, limit, is_a_ceiling=False in ways))
    return found


def doubts(result: Result) -> list[str]:
    """Why a budget cannot be shown to hold."""
    found = []
    for request in result.spec.budget or ():
        definition = metric_named(metric := split_direction(request)[0])
        if metric in result.unsupported:
            taken = len(pooled(result.rounds, definition.series))
            more = "--iterations or --rounds" if result.spec.iterations else "--timeout or --rounds"
            found.append(f"{metric} needs {definition.samples_needed} samples, and has {taken}. Raise {more}")
        elif metric in result.metrics and len(directions(request, result)) != 1:
            found.append(f"say which way {metric} is better: --budget {metric}:higher=LIMIT or {metric}:lower=LIMIT")
        elif metric not in result.metrics and metric in result.recorded:
            found.append(f"{metric} is no finite number")
        elif metric not in result.metrics and _should_have(result, metric):
            found.append(f"the {'load' if result.spec.is_a_load else 'cell'} gave no figure for {metric}")
    return found


def _should_have(result: Result, metric: str) -> bool:
    """Return whether cells of its kind have the metric. A budget for another kind of cell does not concern it."""
    if metric in ("mean_power_w", "joules_per_sample", "joules_per_token"):
        unit = {"text_generation": "token", SERVING: "token", "kernels": None}.get(result.use_case, "sample")
        return result.spec.power and metric in ("mean_power_w", f"joules_per_{unit}")
    is_of_its_kind = result.use_case in metric_named(metric).use_cases
    return is_of_its_kind and not result.spec.script and result.use_case != "kernels"  # each kernel has one of two


def idle_budgets(results: Iterable[Result]) -> list[str]:
    """The metrics that have a budget, and that no cell turned out to have."""
    measured = [result for result in results if result.rounds]
    known = {name for result in measured for name in (*result.metrics, *result.recorded)}
    passed = (result for result in measured if result.status == "PASS")
    return list(dict.fromkeys(name for result in passed for name in budgeted(result.spec) if name not in known))
