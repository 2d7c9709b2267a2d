"""A result's value of one metric in each round. The round is the statistical unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.metrics.definitions import OfSamples, metric_named
from veribench.core.analysis.metrics.from_rounds import round_values
from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.schema import Figure, Result, Round

OF_ALL_THE_ROUNDS = ("error_percent", "compile_s")
_MEDIAN_LATENCY = Figure(kind="time", unit="ms")


@dataclass(frozen=True)
class Reading:
    metric: str
    unit: str
    higher_is_better: bool
    values: list[float]

    @property
    def request(self) -> str:
        """What `read` takes to give this metric in this direction."""
        return with_direction(self.metric, self.higher_is_better)

    @property
    def logs(self) -> list[float]:
        floor = metric_named(self.metric).floor
        return [math.log(max(value, floor)) for value in self.values]

    @property
    def level(self) -> float:
        return fmean(self.logs)

    @property
    def typical(self) -> float:
        """The geometric mean, which is what a change in logs compares."""
        return math.exp(fmean(map(math.log, self.values))) if min(self.values) > 0 else fmean(self.values)


def figures_of(result: Result) -> dict[str, Figure]:
    """A result that states no figures has one: its headline, from its rounds' own samples."""
    return {"latency_p50_ms": _MEDIAN_LATENCY} | (result.figures or _headline_figure(result))


def _headline_figure(result: Result) -> dict[str, Figure]:
    headline, batch = result.headline, result.batch_size or 1
    if headline.higher_is_better:
        return {headline.name: Figure(kind="rate", amount=batch, unit=headline.unit, gated=True)}
    amount = 1 if headline.unit == "ms" else 0.001 / batch
    return {headline.name: Figure(kind="time", amount=amount, unit=headline.unit, gated=True)}


def metrics_to_judge(result: Result, chosen: Sequence[str]) -> list[str]:
    """The gated figures, or else those chosen. `gflops` stands for each of its shapes, as `gflops:higher` does."""
    if not chosen:
        gated = [name for name, figure in figures_of(result).items() if figure.gated]
        return gated or [name for name in ["capacity_users"] if name in result.metrics]
    requests = {}
    for metric, higher in map(split_direction, chosen):
        for name in result.shapes_of(metric) or [metric]:
            if higher is not None or name not in requests:
                requests[name] = with_direction(name, higher)
    return list(requests.values())


def family_of(result: Result, metric: str) -> str:
    """`gflops` for each of its shapes. Any other metric is its own family."""
    return result.headline.name if metric in result.shapes_of(result.headline.name) else metric


def depends_on_isolation(metric: str) -> bool:
    return metric_named(split_direction(metric)[0]).depends_on_isolation


def split_direction(request: str) -> tuple[str, bool | None]:
    """`f1:higher` is the metric f1, of which more is better."""
    name, _, direction = request.rpartition(":")
    return (name, direction == "higher") if direction in ("higher", "lower") else (request, None)


def with_direction(metric: str, higher: bool | None) -> str:
    return metric if higher is None else f"{metric}:{'higher' if higher else 'lower'}"


def directions(request: str, *results: Result) -> set[bool]:
    """Whether more is better: as the request says, or else as the results declare, or else as its name tells.

    Empty where nothing tells, and both where the results disagree.
    """
    name, stated = split_direction(request)
    if stated is not None:
        return {stated}
    declared = {way for result in results if (way := _declared_direction(result, name)) is not None}
    better = metric_named(name).better
    return declared or ({better == "higher"} if better else set())


def _declared_direction(result: Result, metric: str) -> bool | None:
    if figure := figures_of(result).get(metric):
        return figure.kind == "rate"
    if metric == result.headline.name:
        return result.headline.higher_is_better
    recorded = result.recorded.get(metric)
    return recorded.direction == "higher" if recorded and recorded.direction else None


def has_direction(result: Result, request: str) -> bool:
    return bool(directions(request, result))


def ask_for_direction(metric: str) -> str:
    return f"say which way {metric} is better: --metric {metric}:higher or {metric}:lower"


def read(result: Result, request: str) -> Reading | None:
    """A metric that rounds do not hold, such as parity error, has the one value of the result."""
    metric, higher = split_direction(request)
    if figure := figures_of(result).get(metric):
        typical = (_typical_ms(round_, figure) for round_ in result.rounds)
        values, unit = [figure.value(milliseconds) for milliseconds in typical if milliseconds], figure.unit
    else:
        values = [value for round_ in result.rounds if (value := _in_round(round_, metric)) is not None]
        unit = metric_named(metric, result.recorded.get(metric)).unit
    if not values and metric in result.metrics:
        values = [result.metrics[metric]]
    if higher is None:
        higher = directions(metric, result) == {True}
    return Reading(metric, unit, higher, values) if values else None


def _typical_ms(round_: Round, figure: Figure) -> float | None:
    timings = round_.timings(figure.series)
    if timings and figure.percentile not in (None, 50):
        kept = (timings.tails_ms or {}).get(str(figure.percentile))
        return percentile(sorted(timings.samples_ms), figure.percentile or 50) if timings.samples_ms else kept
    return timings.median() if timings else None


def _in_round(round_: Round, metric: str) -> float | None:
    definition = metric_named(metric)
    if isinstance(definition, OfSamples) and definition.by_round and round_.samples_ms:
        return definition.statistic(sorted(round_.samples_ms))
    if isinstance(definition, OfSamples) and definition.percentile and round_.tails_ms:
        return round_.tails_ms.get(str(definition.percentile))
    if metric == "latency_mean_ms":
        return round_.mean_ms
    return round_values(round_).get(metric)


def metrics_of(result: Result) -> list[str]:
    """Every name that `read` understands for this result."""
    in_rounds = [name for round_ in result.rounds[:1] for name in round_values(round_)]
    return [result.headline.name, *figures_of(result), *result.metrics, *in_rounds]


def typical_latency_ms(result: Result) -> float | None:
    """From the rounds' medians, so that it agrees with speed-ups, which the pooled median need not."""
    reading = read(result, "latency_p50_ms")
    return reading.typical if reading else None


def is_a_tail(metric: str) -> bool:
    """One round has too few samples for these, so tables give them over all the rounds."""
    return getattr(metric_named(metric), "percentile", None) not in (None, 50)


def figure_of(result: Result, metric: str) -> float | None:
    """What every table and chart shows: the figure that the ranking and the gate compare, in place of a stored mean."""
    if shapes := result.shapes_of(metric):
        return max(filter(None, (figure_of(result, shape) for shape in shapes)), default=None)
    if is_a_tail(metric) or metric in OF_ALL_THE_ROUNDS:
        return result.metrics.get(metric)
    reading = read(result, metric)
    return reading.typical if reading else None


def headline_of(result: Result) -> float | None:
    return figure_of(result, result.headline.name)
