"""Checks a result against its budgets, which are the limits that the user set on its metrics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from veribench.core.analysis.metrics.definitions import metric_definition
from veribench.core.analysis.metrics.from_rounds import pooled_samples
from veribench.core.analysis.metrics.readings import known_directions, split_direction
from veribench.core.schema import Result, Spec


@dataclass(frozen=True)
class BudgetBreach:
    """A metric that is on the wrong side of its budget."""

    metric: str
    value: float
    limit: float
    is_ceiling: bool

    def __str__(self) -> str:
        # The value gets as many digits as it takes to tell it from the limit.
        digits = next(n for n in range(3, 18) if float(f"{self.value:.{n}g}") != self.limit)
        side = "at most" if self.is_ceiling else "at least"
        return f"{self.metric} is {float(f'{self.value:.{digits}g}'):.15g}, and the budget is {side} {self.limit:g}"


def budgeted_metrics(spec: Spec) -> list[str]:
    """Return the names of the metrics that have a budget."""
    return [split_direction(request)[0] for request in spec.budget or ()]


def samples_for_percentiles(spec: Spec) -> int:
    """Return how many samples support the percentiles that have a budget."""
    return max((metric_definition(name).samples_needed for name in budgeted_metrics(spec)), default=0)


def samples_per_round(spec: Spec) -> int:
    """Return how many of `samples_for_percentiles` each round must take."""
    return math.ceil(samples_for_percentiles(spec) / spec.rounds)


def budget_breaches(result: Result) -> list[BudgetBreach]:
    """Return the budgets that the result breaks. A metric with no value or no known direction breaks none."""
    breaches = []
    for request, limit in (result.spec.budget or {}).items():
        metric = split_direction(request)[0]
        value, higher_is_better = result.metrics.get(metric), known_directions(request, result)
        if value is None or len(higher_is_better) != 1:
            continue
        is_ceiling = False in higher_is_better
        is_broken = value > limit if is_ceiling else value < limit
        if is_broken:
            breaches.append(BudgetBreach(metric, value, limit, is_ceiling))
    return breaches


def unproven_budgets(result: Result) -> list[str]:
    """Return a reason for each budget that cannot be shown to hold, such as a percentile with too few samples."""
    reasons = []
    for request in result.spec.budget or ():
        metric = split_direction(request)[0]
        definition = metric_definition(metric)
        if metric in result.unsupported:
            taken = len(pooled_samples(result.rounds, definition.series))
            flags = "--iterations or --rounds" if result.spec.iterations else "--timeout or --rounds"
            reasons.append(f"{metric} needs {definition.samples_needed} samples, and has {taken}. Raise {flags}")
        elif metric in result.metrics and len(known_directions(request, result)) != 1:
            reasons.append(f"say which way {metric} is better: --budget {metric}:higher=LIMIT or {metric}:lower=LIMIT")
        elif metric not in result.metrics and metric in result.recorded:
            reasons.append(f"{metric} is no finite number")
        elif metric not in result.metrics and definition.is_required_for(result):
            reasons.append(f"the {'load' if result.spec.is_load_test else 'cell'} gave no figure for {metric}")
    return reasons


def unmeasured_budgets(results: Iterable[Result]) -> list[str]:
    """Return the metrics that have a budget in a passing cell, but that no cell measured."""
    measured = [result for result in results if result.rounds]
    known = {name for result in measured for name in (*result.metrics, *result.recorded)}
    passed = (result for result in measured if result.status == "PASS")
    return list(dict.fromkeys(name for result in passed for name in budgeted_metrics(result.spec) if name not in known))
