"""For each model: which way of running it is fastest, and by how much."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from veribench.core.analysis.gate import significance
from veribench.core.analysis.metrics.readings import metrics_to_judge, read, typical_latency_ms
from veribench.core.analysis.ranking.gaps import (
    ALPHA_BEFORE_PAIRS,
    LATENCY,
    Gap,
    Referee,
    between_rounds,
    deciding_metric,
)
from veribench.core.common.notices import Fault
from veribench.core.schema import Result, Run
from veribench.core.schema.run import Duel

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
    rank: int  # among the cells of its batch size: one more than those that are shown to be faster
    tied: bool  # the interval shows another cell to be as fast
    speed_up: float | None  # over the baseline at that batch size
    lowest_rank: int | None = None  # that it may have, where some cell is too close to call


@dataclass(frozen=True)
class Lead:
    """The best cell by one metric, and those that it is not shown to beat."""

    metric: str
    leader: Result
    ties: list[Result]
    too_close: list[Result]
    live: list[tuple[Result, Gap]]  # each cell that the leader has met in live pairs

    @property
    def cells(self) -> list[Result]:
        return [self.leader, *self.ties, *self.too_close]


@dataclass(frozen=True)
class Ranking:
    model: str
    places: list[Place]
    for_latency: list[Result]  # the leader, and whatever it is not shown to beat
    for_throughput: list[Result]
    flattens_at: int | None
    still_rises: bool
    rejected: list[Place] = field(default_factory=list)  # they lost too much quality, and have the rank 0
    leads: list[Lead] = field(default_factory=list)  # for latency, then for throughput
    baselines: list[Result] = field(default_factory=list)  # of the speed-ups, at each batch size that has one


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
    results: Iterable[Result],
    max_latency_ms: float | None = None,
    even_of_one: bool = False,
    duels: Iterable[Duel] = (),
    alpha: float = significance.ALPHA,
) -> list[Ranking]:
    """A FAIL never ranks. Nor does a kernel, with a figure for each shape, or a server, with one for each load."""
    families: defaultdict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        was_timed = (result.status == "PASS" or is_rejected(result)) and not is_a_load(result)
        if was_timed and result.headline.name in metrics_to_judge(result, []) and read(result, result.headline.name):
            families[_same_work(result)].append(result)
    referee = Referee(duels, alpha)
    return [
        _rank(members, max_latency_ms, referee)
        for members in families.values()
        if len(members) > 1 or max_latency_ms or even_of_one
    ]


def rankings_of(run: Run, even_of_one: bool = False, alpha: float = significance.ALPHA) -> list[Ranking]:
    return rankings(run.results, run.config.get("max_latency_ms"), even_of_one, run.duels, alpha)


def open_duels(run: Run) -> list[Duel]:
    """Each leader against each cell that is too close to call, with the pairs that they have had."""
    known = {(frozenset([duel.first, duel.second]), duel.metric): duel for duel in run.duels}
    found = {}
    for lead in (lead for ranking in rankings_of(run, alpha=ALPHA_BEFORE_PAIRS) for lead in ranking.leads[::-1]):
        for rival in lead.too_close:
            metric = deciding_metric(lead.leader, rival, lead.metric)
            key = frozenset([lead.leader.id, rival.id]), metric
            found[key] = known.get(key) or Duel(first=lead.leader.id, second=rival.id, metric=metric)
    return list(found.values())


def is_tie(a: Sequence[float], b: Sequence[float]) -> bool:
    return between_rounds(a, b).outcome == "tie"


def _lead(allowed: Sequence[Result], metric: str, referee: Referee) -> Lead:
    ordered = sorted(allowed, key=lambda result: -referee.level(result, metric))
    leader, *rest = [result for result in ordered if not referee.has_lost_live(result, metric, ordered)] or ordered
    outcomes = [(rival, referee.outcome(leader, rival, metric, ordered)) for rival in rest]
    return Lead(
        metric,
        leader,
        ties=[rival for rival, outcome in outcomes if outcome == "tie"],
        too_close=[rival for rival, outcome in outcomes if outcome not in ("tie", "faster")],
        live=[(rival, gap) for rival in ordered if (gap := referee.in_pairs(leader, rival, metric))],
    )


def _speed_up(result: Result, baseline: Result | None, referee: Referee) -> float | None:
    metric = result.headline.name
    return math.exp(referee.level(result, metric) - referee.level(baseline, metric)) if baseline else None


def _baseline(at_one_batch: list[Result]) -> Result | None:
    """The reference, or else the first eager fp32 cell."""
    own = [r for r in at_one_batch if r.spec.reference in (None, r.spec.source)]
    choices = [r for r in own if r.quality and r.quality.verdict == "reference"]
    choices += [r for r in own if r.variant == "eager" and r.precision == "fp32"]
    return next(iter(choices + [r for r in own if r.spec.reference]), None)


def _places(at_one_batch: list[Result], referee: Referee) -> list[Place]:
    metric, baseline = at_one_batch[0].headline.name, _baseline(at_one_batch)
    ranked = sorted((r for r in at_one_batch if not is_rejected(r)), key=lambda r: -referee.level(r, metric))
    places = []
    for result in ranked:
        against = Counter(referee.outcome(result, other, metric, ranked) for other in ranked if other is not result)
        lowest = len(ranked) - against["faster"] if against["too_close"] else None
        speed_up = _speed_up(result, baseline, referee)
        places.append(Place(result, 1 + against["slower"], bool(against["tie"]), speed_up, lowest))
    # Live pairs may have overturned the order of the rounds.
    was_live = any(referee.has_lost_live(result, metric, ranked) for result in ranked)
    return sorted(places, key=lambda place: place.rank) if was_live else places


def _rank(timed: list[Result], max_latency_ms: float | None, referee: Referee) -> Ranking:
    headline = timed[0].headline.name
    by_batch: defaultdict[int, list[Result]] = defaultdict(list)
    for result in sorted(timed, key=lambda result: result.batch_size or 0):
        by_batch[result.batch_size or 0].append(result)
    baselines = {batch: _baseline(results) for batch, results in by_batch.items()}
    rejected = sorted(filter(is_rejected, timed), key=lambda r: (r.batch_size or 0, -referee.level(r, headline)))
    members = [result for result in timed if not is_rejected(result)]

    allowed = [r for r in members if (typical_latency_ms(r) or 0) <= (max_latency_ms or math.inf)]
    allowed = [r for r in allowed if not is_undecided(r)] or allowed
    leads = [_lead(allowed, metric, referee) for metric in (LATENCY, headline) if allowed]
    winner = configuration(leads[-1].leader) if leads else None
    curve = sorted((r for r in members if configuration(r) == winner), key=lambda r: r.batch_size or 0)
    flat = _flattens_at(curve, headline, referee)
    return Ranking(
        model=next((r.model for r in timed if r.spec.source == r.spec.reference), timed[0].model),
        places=[place for results in by_batch.values() for place in _places(results, referee)],
        for_latency=leads[0].cells if leads else [],
        for_throughput=leads[-1].cells if leads else [],
        flattens_at=flat,
        still_rises=not flat and len(curve) > 1 and referee.gap(curve[-1], curve[-2], headline).outcome == "faster",
        rejected=[Place(r, 0, False, _speed_up(r, baselines[r.batch_size or 0], referee)) for r in rejected],
        leads=leads,
        baselines=list(filter(None, baselines.values())),
    )


def interval_of(result: Result, metric: str) -> tuple[float, float] | None:
    """95%, from the rounds, of the figure that their medians give."""
    reading = read(result, metric)
    if not reading or len(reading.values) < 2:
        return None
    low, high = significance.mean_of(reading.logs).interval()
    return math.exp(low), math.exp(high)


def _flattens_at(curve: list[Result], metric: str, referee: Referee) -> int | None:
    """The smallest batch that the intervals show to come close to every larger one."""
    best_first = sorted(curve, key=lambda result: -referee.level(result, metric))
    for result in curve[:-1]:
        larger = (other for other in best_first if (other.batch_size or 0) > (result.batch_size or 0))
        gaps = (referee.gap(result, other, metric) for other in larger)
        if all(gap.interval[0] >= math.log(FLAT_SHARE) if gap.interval else gap.outcome == "faster" for gap in gaps):
            return result.batch_size
    return None
