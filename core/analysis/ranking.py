"""For each model: which way of running it is fastest, and by how much."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from veribench.core.analysis import significance
from veribench.core.analysis.readings import Reading, metrics_to_judge, read, typical_latency_ms
from veribench.core.notices import Fault
from veribench.core.schema import Result

# Closer than this is a tie whatever the statistics say. With one round there are none, and it is wider.
TIE_PERCENT = 2
TIE_PERCENT_FROM_ONE_ROUND = 10
FLAT_SHARE = 0.9
SAME_WORK = {
    "source",
    "architecture",
    "weights",
    "params",
    "script",
    "script_args",
    "inputs",
    "batch_axis",
    "kwargs",
    "data",
}


@dataclass(frozen=True)
class Place:
    result: Result
    rank: int  # among the cells of its batch size; ties share one
    tied: bool
    speed_up: float | None  # over the fp32 baseline at that batch size


@dataclass(frozen=True)
class Ranking:
    model: str
    places: list[Place]
    for_latency: list[Result]  # the winner, and whatever ties with it
    for_throughput: list[Result]
    flattens_at: int | None
    still_rises: bool
    rejected: list[Place] = field(default_factory=list)  # they lost too much quality, and have the rank 0


def configuration(result: Result) -> str:
    """What tells a cell from the others at its batch size."""
    return result.spec.but_for("batch_size")


def _same_work(result: Result) -> tuple[str, ...]:
    """Of one model's cells, those with the same weights and inputs are ranked against each other."""
    spec = result.spec
    if spec.reference:
        return *spec.contest, result.headline.name, spec.model_dump_json(include={"inputs", "data"})
    work = spec.model_dump_json(include=SAME_WORK)
    return *result.model_key, result.headline.name, result.weights_digest or "", work


def is_rejected(result: Result) -> bool:
    return result.fault == Fault.QUALITY_LOST


def is_a_load(result: Result) -> bool:
    return result.spec.is_a_load


def keeps_its_figures(result: Result) -> bool:
    """They are right, even if they are not good enough."""
    return result.status == "PASS" or result.fault in (Fault.OVER_BUDGET, Fault.BUDGET_UNPROVEN, Fault.REQUESTS_FAILED)


def is_undecided(result: Result) -> bool:
    return bool(result.quality and result.quality.verdict == "undecided")


def rankings(
    results: Iterable[Result], max_latency_ms: float | None = None, even_of_one: bool = False
) -> list[Ranking]:
    """A FAIL never ranks. Nor does a kernel, with a figure for each shape, or a server, with one for each load."""
    families: defaultdict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        was_timed = (result.status == "PASS" or is_rejected(result)) and not is_a_load(result)
        if was_timed and result.headline.name in metrics_to_judge(result, []) and _speed(result):
            families[_same_work(result)].append(result)
    return [
        _rank(members, max_latency_ms)
        for members in families.values()
        if len(members) > 1 or max_latency_ms or even_of_one
    ]


def _speed(result: Result) -> list[float]:
    """Logarithms of each round's headline figure, signed so that more is faster."""
    return _signed(read(result, result.headline.name))


def _quickness(result: Result) -> list[float]:
    return _signed(read(result, "latency_p50_ms"))


def _signed(reading: Reading | None) -> list[float]:
    return [value if reading.higher_is_better else -value for value in reading.logs] if reading else []


def is_tie(a: Sequence[float], b: Sequence[float]) -> bool:
    gap, within = 100 * math.expm1(abs(fmean(a) - fmean(b))), significance.pooled_variance([a, b])
    if not within.df:
        return gap < TIE_PERCENT_FROM_ONE_ROUND
    return gap < TIE_PERCENT or significance.difference(a, b, within, None).p_value > significance.ALPHA


def _tiers(results: Sequence[Result], values: dict[str, list[float]]) -> Iterator[list[Result]]:
    """From the best down: a cell, with those after it that tie with it."""
    tier: list[Result] = []
    for result in sorted(results, key=lambda result: -fmean(values[result.id])):
        if tier and not is_tie(values[tier[0].id], values[result.id]):
            yield tier
            tier = []
        tier.append(result)
    yield tier


def _leaders(results: Sequence[Result], values: dict[str, list[float]]) -> list[Result]:
    return next(_tiers(results, values))


def _speed_up(result: Result, at_its_batch: list[Result], speeds: dict[str, list[float]]) -> float | None:
    baseline = _baseline(at_its_batch)
    return math.exp(fmean(speeds[result.id]) - fmean(speeds[baseline.id])) if baseline else None


def _baseline(at_one_batch: list[Result]) -> Result | None:
    """The reference, or else the first eager fp32 cell."""
    own = [r for r in at_one_batch if r.spec.reference in (None, r.spec.source)]
    choices = [r for r in own if r.quality and r.quality.verdict == "reference"]
    choices += [r for r in own if r.variant == "eager" and r.precision == "fp32"]
    return next(iter(choices + [r for r in own if r.spec.reference]), None)


def _places(at_one_batch: list[Result], speeds: dict[str, list[float]]) -> list[Place]:
    places: list[Place] = []
    for tier in _tiers([result for result in at_one_batch if not is_rejected(result)], speeds):
        rank = len(places) + 1
        places += [Place(result, rank, len(tier) > 1, _speed_up(result, at_one_batch, speeds)) for result in tier]
    return places


def _rank(timed: list[Result], max_latency_ms: float | None) -> Ranking:
    speeds = {result.id: _speed(result) for result in timed}
    by_batch: defaultdict[int, list[Result]] = defaultdict(list)
    for result in timed:
        by_batch[result.batch_size or 0].append(result)
    places = [place for batch in sorted(by_batch) for place in _places(by_batch[batch], speeds)]
    rejected = sorted(filter(is_rejected, timed), key=lambda r: (r.batch_size or 0, -fmean(speeds[r.id])))
    members = [result for result in timed if not is_rejected(result)]

    allowed = [r for r in members if (typical_latency_ms(r) or 0) <= (max_latency_ms or math.inf)]
    allowed = [r for r in allowed if not is_undecided(r)] or allowed
    for_throughput = _leaders(allowed, speeds)
    flat = _flattens_at(for_throughput[0], members, speeds) if for_throughput else None
    winner = list(map(configuration, for_throughput[:1]))
    return Ranking(
        model=next((r.model for r in timed if r.spec.source == r.spec.reference), timed[0].model),
        places=places,
        for_latency=_leaders(allowed, {result.id: _quickness(result) or speeds[result.id] for result in allowed}),
        for_throughput=for_throughput,
        flattens_at=flat,
        still_rises=not flat and sum(configuration(r) in winner for r in members) > 1,
        rejected=[Place(r, 0, False, _speed_up(r, by_batch[r.batch_size or 0], speeds)) for r in rejected],
    )


def interval_of(result: Result, metric: str) -> tuple[float, float] | None:
    """95%, from the rounds, of the figure that their medians give."""
    reading = read(result, metric)
    if not reading or len(reading.values) < 2:
        return None
    low, high = significance.mean_of(reading.logs).interval()
    return math.exp(low), math.exp(high)


def _flattens_at(winner: Result, members: list[Result], speeds: dict[str, list[float]]) -> int | None:
    """The smallest batch that comes close to the best, or ties with it. None if only the largest one does."""
    curve = sorted((r.batch_size or 0, speeds[r.id]) for r in members if configuration(r) == configuration(winner))
    best = max((speed for _, speed in curve), key=fmean)
    close = (
        batch
        for batch, speed in curve[:-1]
        if fmean(speed) >= fmean(best) + math.log(FLAT_SHARE) or is_tie(speed, best)
    )
    return next(close, None)
