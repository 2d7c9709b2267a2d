"""Reads one metric's value in each round of a result. The round is the statistical unit.

A `request` is a metric's name as a user may give it, with or without a direction: `f1` or `f1:higher`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.metrics.definitions import SampleStatistic, metric_definition
from veribench.core.analysis.metrics.from_rounds import round_values
from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.schema import Figure, Result, Round

# These are reported as stored, over all the rounds, and not as a typical round's value.
WHOLE_CELL_METRICS = ("error_percent", "missed_deadlines_percent", "compile_s")
_MEDIAN_LATENCY = Figure(kind="time", unit="ms")


@dataclass(frozen=True)
class MetricReading:
    """The values of one metric in one result, with one for each round if the rounds hold it."""

    metric: str
    unit: str
    higher_is_better: bool
    values: list[float]

    @property
    def request(self) -> str:
        """Return the request that reads this metric in this direction, such as `f1:higher`."""
        return with_direction(self.metric, self.higher_is_better)

    @property
    def logs(self) -> list[float]:
        """Return the natural logarithm of each value, after raising it to the metric's floor."""
        floor = metric_definition(self.metric).floor
        return [math.log(max(value, floor)) for value in self.values]

    @property
    def level(self) -> float:
        """Return the mean of the logarithms."""
        return fmean(self.logs)

    @property
    def typical(self) -> float:
        """Return the geometric mean, which is what the gate compares, or the plain mean if a value is not positive."""
        return math.exp(fmean(map(math.log, self.values))) if min(self.values) > 0 else fmean(self.values)


def timed_figures(result: Result) -> dict[str, Figure]:
    """Return the figures that follow from a result's timings: median latency, plus its stated figures or headline."""
    return {"latency_p50_ms": _MEDIAN_LATENCY} | (result.figures or _headline_figure(result))


def _headline_figure(result: Result) -> dict[str, Figure]:
    """Return the headline as a figure that follows from the rounds' main samples."""
    headline, batch = result.headline, result.batch_size or 1
    if headline.higher_is_better:
        return {headline.name: Figure(kind="rate", amount=batch, unit=headline.unit, gated=True)}
    amount = 1 if headline.unit == "ms" else 0.001 / batch
    return {headline.name: Figure(kind="time", amount=amount, unit=headline.unit, gated=True)}


def metrics_to_judge(result: Result, chosen: Sequence[str]) -> list[str]:
    """Return a request for each `chosen` metric, or for the result's gated figures if none is chosen.

    A kernel's metric, such as `gflops` or `gflops:higher`, expands to one request for each shape.
    """
    if not chosen:
        gated = [name for name, figure in timed_figures(result).items() if figure.gated]
        return gated or [name for name in ["capacity_users"] if name in result.metrics]
    requests = {}
    for metric, higher in map(split_direction, chosen):
        for name in result.figures_by_shape(metric) or [metric]:
            if higher is not None or name not in requests:
                requests[name] = with_direction(name, higher)
    return list(requests.values())


def metric_family(result: Result, metric: str) -> str:
    """Return the headline's name for one shape of a kernel, such as `gflops`, and otherwise the metric's name."""
    return result.headline.name if metric in result.figures_by_shape(result.headline.name) else metric


def depends_on_isolation(metric: str) -> bool:
    """Return whether the metric differs between forked workers and fresh ones."""
    return metric_definition(split_direction(metric)[0]).depends_on_isolation


def split_direction(request: str) -> tuple[str, bool | None]:
    """Return a request's metric and whether higher is better: `f1:higher` gives ("f1", True), `f1` ("f1", None)."""
    name, _, direction = request.rpartition(":")
    return (name, direction == "higher") if direction in ("higher", "lower") else (request, None)


def with_direction(metric: str, higher: bool | None) -> str:
    """Return the request for a metric in a direction. This is the inverse of `split_direction`."""
    return metric if higher is None else f"{metric}:{'higher' if higher else 'lower'}"


def known_directions(request: str, *results: Result) -> set[bool]:
    """Return the possible answers to whether higher is better: none if it is unknown, both if the results disagree.

    The request decides, or else what the results declare, or else the metric's definition.
    """
    name, stated = split_direction(request)
    if stated is not None:
        return {stated}
    declarations = (_declared_direction(result, name) for result in results)
    declared = {higher for higher in declarations if higher is not None}
    better = metric_definition(name).better
    return declared or ({better == "higher"} if better else set())


def _declared_direction(result: Result, metric: str) -> bool | None:
    if figure := timed_figures(result).get(metric):
        return figure.kind == "rate"
    if metric == result.headline.name:
        return result.headline.higher_is_better
    recorded = result.recorded.get(metric)
    return recorded.direction == "higher" if recorded and recorded.direction else None


def has_direction(result: Result, request: str) -> bool:
    """Return whether it is known which direction of the metric is better."""
    return bool(known_directions(request, result))


def missing_direction_message(metric: str) -> str:
    """Return the message that asks the user which direction of a metric is better."""
    return f"say which way {metric} is better: --metric {metric}:higher or {metric}:lower"


def read_metric(result: Result, request: str) -> MetricReading | None:
    """Return a metric's value in each round, or None if the result lacks it.

    A metric that rounds do not hold, such as parity error, gives the result's one value.
    """
    metric, higher = split_direction(request)
    if figure := timed_figures(result).get(metric):
        typical = (_typical_ms(round_, figure) for round_ in result.rounds)
        values, unit = [figure.value(milliseconds) for milliseconds in typical if milliseconds], figure.unit
    else:
        values = [value for round_ in result.rounds if (value := _value_in_round(round_, metric)) is not None]
        unit = metric_definition(metric, result.recorded.get(metric)).unit
    if not values and metric in result.metrics:
        values = [result.metrics[metric]]
    if higher is None:
        higher = known_directions(metric, result) == {True}
    return MetricReading(metric, unit, higher, values) if values else None


def _typical_ms(round_: Round, figure: Figure) -> float | None:
    """Return the round's median time for a figure, or the tail percentile that the figure names."""
    timings = round_.timings(figure.series)
    if timings and figure.percentile not in (None, 50):
        stored = (timings.tails_ms or {}).get(str(figure.percentile))
        return percentile(sorted(timings.samples_ms), figure.percentile or 50) if timings.samples_ms else stored
    return timings.median() if timings else None


def _value_in_round(round_: Round, metric: str) -> float | None:
    definition = metric_definition(metric)
    if isinstance(definition, SampleStatistic) and definition.by_round and round_.samples_ms:
        return definition.statistic(sorted(round_.samples_ms))
    if isinstance(definition, SampleStatistic) and definition.percentile and round_.tails_ms:
        return round_.tails_ms.get(str(definition.percentile))
    if metric == "latency_mean_ms":
        return round_.mean_ms
    return round_values(round_).get(metric)


def directed_metric(series: Sequence[Result], request: str) -> str | None:
    """Return the metric `request` with its direction, as in `f1:higher`, or None if the direction is unknown.

    The direction comes from the request itself, or else from the newest result that recorded the metric.
    """
    metric = split_direction(request)[0]
    declaring = next((result for result in reversed(series) if metric in result.recorded), series[-1])
    higher_is_better = known_directions(request, declaring)
    return with_direction(metric, higher_is_better.pop()) if higher_is_better else None


def log_level(result: Result, request: str) -> float | None:
    """Return the mean logarithm of a metric over the rounds, or None if the metric is missing or negative."""
    reading = read_metric(result, request)
    return reading.level if reading and min(reading.values) >= 0 else None


def available_metrics(result: Result) -> list[str]:
    """Return every name that `read_metric` accepts for this result. A name may appear more than once."""
    in_rounds = [name for round_ in result.rounds[:1] for name in round_values(round_)]
    return [result.headline.name, *timed_figures(result), *result.metrics, *in_rounds]


def typical_latency_ms(result: Result) -> float | None:
    """Return the geometric mean of the rounds' median latencies. Unlike the pooled median, it agrees with speed-ups."""
    reading = read_metric(result, "latency_p50_ms")
    return reading.typical if reading else None


def is_tail_percentile(metric: str) -> bool:
    """Return whether the metric is a tail percentile. One round has too few samples for it, so tables pool them all."""
    return getattr(metric_definition(metric), "percentile", None) not in (None, 50)


def reported_value(result: Result, metric: str) -> float | None:
    """Return the value of a metric that every table and chart shows, or None if the result lacks it.

    It is the figure that the ranking and the gate compare, in place of the stored mean. Tail percentiles and
    `WHOLE_CELL_METRICS` are shown as stored, and a kernel shows its best shape.
    """
    if shapes := result.figures_by_shape(metric):
        return max(filter(None, (reported_value(result, shape) for shape in shapes)), default=None)
    if is_tail_percentile(metric) or metric in WHOLE_CELL_METRICS:
        return result.metrics.get(metric)
    reading = read_metric(result, metric)
    return reading.typical if reading else None


def reported_headline(result: Result) -> float | None:
    """Return the reported value of the result's headline metric."""
    return reported_value(result, result.headline.name)
