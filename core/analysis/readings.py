"""A result's value of one metric in each round. The round is the statistical unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.definitions import OfSamples, metric_named
from veribench.core.analysis.metrics import round_values
from veribench.core.analysis.samples import percentile
from veribench.core.schema import Figure, Result, Round


@dataclass(frozen=True)
class Reading:
    metric: str
    unit: str
    higher_is_better: bool
    values: list[float]

    @property
    def request(self) -> str:
        """What `read` takes to give this metric in this direction."""
        return f"{self.metric}:{'higher' if self.higher_is_better else 'lower'}"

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
    headline = result.headline
    batch = result.batch_size or 1
    if headline.higher_is_better:
        own = Figure(kind="rate", amount=batch, unit=headline.unit, gated=True)
    else:
        own = Figure(kind="time", amount=1 if headline.unit == "ms" else 0.001 / batch, unit=headline.unit, gated=True)
    return {"latency_p50_ms": Figure(kind="time", unit="ms")} | (result.figures or {headline.name: own})


def metrics_to_judge(result: Result, chosen: Sequence[str]) -> list[str]:
    """The gated figures, or else those chosen. `gflops` stands for each `gflops[shape]`."""
    figures = figures_of(result)
    if not chosen:
        return [name for name, figure in figures.items() if figure.gated]
    return list(dict.fromkeys(name for metric in chosen for name in result.shapes_of(metric) or [metric]))


def family_of(result: Result, metric: str) -> str:
    """`gflops` for each of its shapes. Any other metric is its own family."""
    return result.headline.name if metric in result.shapes_of(result.headline.name) else metric


def depends_on_isolation(metric: str) -> bool:
    return metric_named(metric).depends_on_isolation


def split_direction(request: str) -> tuple[str, bool | None]:
    """`f1:higher` is the metric f1, of which more is better."""
    name, _, direction = request.rpartition(":")
    return (name, direction == "higher") if direction in ("higher", "lower") else (request, None)


def has_direction(result: Result, request: str) -> bool:
    name, stated = split_direction(request)
    is_timed = name in (*figures_of(result), result.headline.name)
    return stated is not None or is_timed or metric_named(name).better is not None


def read(result: Result, request: str) -> Reading | None:
    """A metric that rounds do not hold, such as parity error, has the one value of the result."""
    metric, stated = split_direction(request)
    if figure := figures_of(result).get(metric):
        typical = (_typical_ms(round_, figure) for round_ in result.rounds)
        values = [figure.value(milliseconds) for milliseconds in typical if milliseconds]
        unit, higher = figure.unit, figure.kind == "rate"
    else:
        values = [value for round_ in result.rounds if (value := _in_round(round_, metric)) is not None]
        definition = metric_named(metric)
        unit, higher = definition.unit, definition.better == "higher"
    if not values and metric in result.metrics:
        values = [result.metrics[metric]]
    return Reading(metric, unit, higher if stated is None else stated, values) if values else None


def _typical_ms(round_: Round, figure: Figure) -> float | None:
    timings = round_.timings(figure.series)
    if timings and figure.percentile not in (None, 50):
        return percentile(sorted(timings.samples_ms), figure.percentile or 50) if timings.samples_ms else None
    return timings.median() if timings else None


def _in_round(round_: Round, metric: str) -> float | None:
    definition = metric_named(metric)
    if isinstance(definition, OfSamples) and definition.by_round and round_.samples_ms:
        return definition.statistic(sorted(round_.samples_ms))
    return round_values(round_).get(metric)


def metrics_of(result: Result) -> list[str]:
    """Every name that `read` understands for this result."""
    in_rounds = [name for round_ in result.rounds[:1] for name in round_values(round_)]
    return [result.headline.name, *figures_of(result), *result.metrics, *in_rounds]


def typical_latency_ms(result: Result) -> float | None:
    """From the rounds' medians, so that it agrees with speed-ups, which the pooled median need not."""
    reading = read(result, "latency_p50_ms")
    return reading.typical if reading else None
