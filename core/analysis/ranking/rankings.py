"""Ranks the cells of each model: which configuration is fastest, and by how much."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from veribench.core.analysis import significance
from veribench.core.analysis.metrics.readings import metrics_to_judge, read_metric, typical_latency_ms
from veribench.core.analysis.ranking.gaps import (
    ALPHA_BEFORE_PAIRS,
    LATENCY,
    SpeedComparer,
    SpeedGap,
    deciding_metric,
)
from veribench.core.common.notices import Fault
from veribench.core.schema import Result, Run
from veribench.core.schema.run import Duel

PLATEAU_SHARE = 0.9  # throughput has flattened once it reaches this share of that at every larger batch size
# The fields of a spec that decide what work a cell does.
WORK_FIELDS = {
    "source",
    "architecture",
    "weights",
    "params",
    "rate",
    "script",
    "script_args",
    "inputs",
    "batch_axis",
    "kwargs",
    "data",
}


@dataclass(frozen=True)
class RankedCell:
    """One cell's position in a ranking."""

    result: Result
    rank: int  # among the cells of its batch size: one more than those that are shown to be faster
    tied: bool  # the interval shows another cell to be as fast
    speed_up: float | None  # over the baseline at that batch size
    lowest_rank: int | None = None  # the worst rank that it may have, if some cell is too close to call


@dataclass(frozen=True)
class Lead:
    """The best cell by one metric, with the cells that it is not shown to beat."""

    metric: str
    leader: Result
    ties: list[Result]
    too_close: list[Result]
    live: list[tuple[Result, SpeedGap]]  # each cell that the leader has met in live pairs

    @property
    def cells(self) -> list[Result]:
        """Return the leader, then the cells that tie with it, then those that are too close to call."""
        return [self.leader, *self.ties, *self.too_close]


@dataclass(frozen=True)
class Ranking:
    """The ranking of one model's cells, with the best for latency and for throughput."""

    model: str
    places: list[RankedCell]
    for_latency: list[Result]  # the leader, and whatever it is not shown to beat
    for_throughput: list[Result]
    plateau_batch_size: int | None  # the batch size from which the fastest configuration gains little throughput
    is_still_rising: bool  # its throughput is still rising at the largest batch size
    rejected: list[RankedCell] = field(default_factory=list)  # they lost too much quality, and have the rank 0
    leads: list[Lead] = field(default_factory=list)  # for latency, then for throughput
    baselines: list[Result] = field(default_factory=list)  # of the speed-ups, at each batch size that has one


def configuration_key(result: Result) -> str:
    """Return a key that is equal for cells that differ only in batch size."""
    return result.spec.key_ignoring("batch_size")


def size_params(result: Result) -> dict[str, Any]:
    """Return the settings that decide how much work a cell does: its workload's parameters, and any rate of calls."""
    return result.spec.params | ({"rate": result.spec.rate} if result.spec.is_paced else {})


def swept_params(results: Iterable[Result]) -> list[str]:
    """Return the names of the `size_params` that have more than one value among the cells."""
    values = defaultdict(set)
    for result in results:
        for name, value in size_params(result).items():
            values[name].add(value)
    return sorted(name for name in values if len(values[name]) > 1)


def size_label(result: Result, swept: Sequence[str]) -> str:
    """Return the cell's values of the swept parameters, such as `seq_len=64`. It is empty if the cell has none."""
    values = size_params(result)
    return ", ".join(f"{name}={values[name]}".removesuffix(".0") for name in swept if name in values)


def _work_key(result: Result, swept: Sequence[str]) -> tuple[str, ...]:
    """Return a key that is equal for cells that are ranked together: one model, with the same weights and inputs."""
    spec = result.spec
    if spec.reference:  # Its rivals may run on other backends, which have other parameters.
        inputs = spec.model_dump_json(include={"inputs", "data", "rate"})
        return *spec.ranking_group, result.headline.name, inputs, size_label(result, swept)
    work = spec.model_dump_json(include=WORK_FIELDS)
    return *result.model_key, result.headline.name, result.weights_digest or "", work


def is_rejected(result: Result) -> bool:
    """Return whether the cell failed because it lost too much quality."""
    return result.fault == Fault.QUALITY_LOST


def is_load_test(result: Result) -> bool:
    """Return whether the cell measured a server under a load of requests."""
    return result.spec.is_load_test


def is_ranked_by_decoding(result: Result) -> bool:
    """Return whether the cell's main figure is the speed at which a language model decodes."""
    return result.headline.name == "decode_tokens_per_sec"


def has_valid_timings(result: Result) -> bool:
    """Return whether the timings are valid. A cell that only missed a limit or had failed requests keeps them."""
    faults = (Fault.QUALITY_LOST, Fault.OVER_BUDGET, Fault.BUDGET_UNPROVEN, Fault.REQUESTS_FAILED)
    return result.status == "PASS" or result.fault in faults


def is_quality_undecided(result: Result) -> bool:
    """Return whether the cell's quality was scored, but is shown neither to be kept nor to be lost."""
    return bool(result.quality and result.quality.verdict == "undecided")


def rankings(
    results: Iterable[Result],
    max_latency_ms: float | None = None,
    include_single_cells: bool = False,
    duels: Iterable[Duel] = (),
    alpha: float = significance.ALPHA,
    cannot_lead: Container[str] = (),
) -> list[Ranking]:
    """Return a ranking for each group of cells that do the same work.

    A failed cell gets no rank. Nor does a kernel, which has a figure for each shape, or a server, which has one for
    each load. A group of one cell is left out, unless there is a latency limit or `include_single_cells` is set.
    `cannot_lead` has the ids of cells that are there only to be compared with.
    """
    groups: defaultdict[tuple[str, ...], list[Result]] = defaultdict(list)
    results = list(results)
    swept = swept_params(results)
    for result in results:
        was_timed = (result.status == "PASS" or is_rejected(result)) and not is_load_test(result)
        if (
            was_timed
            and result.headline.name in metrics_to_judge(result, [])
            and read_metric(result, result.headline.name)
        ):
            groups[_work_key(result, swept)].append(result)
    comparer = SpeedComparer(duels, alpha)
    return [
        _rank_model(members, max_latency_ms, comparer, cannot_lead)
        for members in groups.values()
        if len(members) > 1 or max_latency_ms or include_single_cells
    ]


def rank_run(run: Run, include_single_cells: bool = False, alpha: float = significance.ALPHA) -> list[Ranking]:
    """Return the rankings of a run, with its latency limit and its live pairs."""
    return rankings(run.results, run.config.get("max_latency_ms"), include_single_cells, run.duels, alpha)


def undecided_duels(run: Run) -> list[Duel]:
    """Return a duel for each leader and each cell that is too close to call against it, with their pairs so far."""
    stored = {(frozenset([duel.first, duel.second]), duel.metric): duel for duel in run.duels}
    duels = {}
    for lead in (lead for ranking in rank_run(run, alpha=ALPHA_BEFORE_PAIRS) for lead in ranking.leads[::-1]):
        for rival in lead.too_close:
            metric = deciding_metric(lead.leader, rival, lead.metric)
            key = frozenset([lead.leader.id, rival.id]), metric
            duels[key] = stored.get(key) or Duel(first=lead.leader.id, second=rival.id, metric=metric)
    return list(duels.values())


def _find_lead(eligible: Sequence[Result], metric: str, comparer: SpeedComparer) -> Lead:
    """Return the fastest cell that has lost no live pairs, with its outcome against the others."""
    ordered = sorted(eligible, key=lambda result: -comparer.level(result, metric))
    leader, *rest = [result for result in ordered if not comparer.has_lost_in_pairs(result, metric, ordered)] or ordered
    outcomes = [(rival, comparer.outcome(leader, rival, metric, ordered)) for rival in rest]
    return Lead(
        metric,
        leader,
        ties=[rival for rival, outcome in outcomes if outcome == "tie"],
        too_close=[rival for rival, outcome in outcomes if outcome not in ("tie", "faster")],
        live=[(rival, gap) for rival in ordered if (gap := comparer.live_gap(leader, rival, metric))],
    )


def _speed_up(result: Result, baseline: Result | None, comparer: SpeedComparer) -> float | None:
    metric = result.headline.name
    return math.exp(comparer.level(result, metric) - comparer.level(baseline, metric)) if baseline else None


def _baseline(same_batch: list[Result]) -> Result | None:
    """Return the cell that speed-ups are measured against: the reference, or else the first eager fp32 cell.

    A language model is often not run in fp32, so its first eager cell that is not quantized also serves.
    """
    originals = [cell for cell in same_batch if cell.spec.reference in (None, cell.spec.source)]
    originals.sort(key=lambda cell: cell.spec.threads is not None)  # One with fewer threads would flatter the others.
    choices = [cell for cell in originals if cell.quality and cell.quality.verdict == "reference"]
    choices += [cell for cell in originals if cell.variant == "eager" and cell.precision == "fp32"]
    choices += [
        cell
        for cell in originals
        if cell.use_case == "text_generation" and cell.variant == "eager" and not cell.was_quantized
    ]
    return next(iter(choices + [cell for cell in originals if cell.spec.reference]), None)


def _places(same_batch: list[Result], comparer: SpeedComparer) -> list[RankedCell]:
    """Return the places of the cells of one batch size, fastest first."""
    metric, baseline = same_batch[0].headline.name, _baseline(same_batch)
    ranked = sorted(
        (cell for cell in same_batch if not is_rejected(cell)), key=lambda cell: -comparer.level(cell, metric)
    )
    places = []
    for result in ranked:
        outcomes = Counter(comparer.outcome(result, other, metric, ranked) for other in ranked if other is not result)
        lowest = len(ranked) - outcomes["faster"] if outcomes["too_close"] else None
        speed_up = _speed_up(result, baseline, comparer)
        places.append(RankedCell(result, 1 + outcomes["slower"], bool(outcomes["tie"]), speed_up, lowest))
    # Live pairs may have overturned the order of the rounds.
    has_live_result = any(comparer.has_lost_in_pairs(result, metric, ranked) for result in ranked)
    return sorted(places, key=lambda place: place.rank) if has_live_result else places


def _rank_model(
    timed: list[Result], max_latency_ms: float | None, comparer: SpeedComparer, cannot_lead: Container[str]
) -> Ranking:
    """Return the ranking of cells that do the same work.

    A leader must be within the latency limit. One whose quality is undecided leads only if no other cell can.
    """
    headline = timed[0].headline.name
    by_batch: defaultdict[int, list[Result]] = defaultdict(list)
    for result in sorted(timed, key=lambda result: result.batch_size or 0):
        by_batch[result.batch_size or 0].append(result)
    baselines = {batch: _baseline(results) for batch, results in by_batch.items()}
    rejected = sorted(
        filter(is_rejected, timed), key=lambda cell: (cell.batch_size or 0, -comparer.level(cell, headline))
    )
    members = [result for result in timed if not is_rejected(result)]

    eligible = [cell for cell in members if cell.id not in cannot_lead]
    eligible = [cell for cell in eligible if (typical_latency_ms(cell) or 0) <= (max_latency_ms or math.inf)]
    eligible = [cell for cell in eligible if not is_quality_undecided(cell)] or eligible
    leads = [_find_lead(eligible, metric, comparer) for metric in (LATENCY, headline) if eligible]
    winner = configuration_key(leads[-1].leader) if leads else None
    curve = sorted(
        (cell for cell in members if configuration_key(cell) == winner), key=lambda cell: cell.batch_size or 0
    )
    if timed[0].spec.is_paced:  # The rate decides its throughput.
        curve = []
    plateau_batch_size = _plateau_batch_size(curve, headline, comparer)
    return Ranking(
        model=next((cell.model for cell in timed if cell.spec.source == cell.spec.reference), timed[0].model),
        places=[place for results in by_batch.values() for place in _places(results, comparer)],
        for_latency=leads[0].cells if leads else [],
        for_throughput=leads[-1].cells if leads else [],
        plateau_batch_size=plateau_batch_size,
        is_still_rising=not plateau_batch_size and _rises_at_end(curve, headline, comparer),
        rejected=[
            RankedCell(cell, 0, False, _speed_up(cell, baselines[cell.batch_size or 0], comparer)) for cell in rejected
        ],
        leads=leads,
        baselines=list(filter(None, baselines.values())),
    )


def confidence_interval(result: Result, metric: str) -> tuple[float, float] | None:
    """Return the 95% confidence interval of a metric's geometric mean over the rounds. One round gives None."""
    reading = read_metric(result, metric)
    if not reading or len(reading.values) < 2:
        return None
    low, high = significance.estimate_mean(reading.logs).interval()
    return math.exp(low), math.exp(high)


def _rises_at_end(curve: list[Result], metric: str, comparer: SpeedComparer) -> bool:
    """Return whether the largest batch size is shown to have more throughput than the one before it."""
    return len(curve) > 1 and comparer.gap(curve[-1], curve[-2], metric).outcome == "faster"


def _plateau_batch_size(curve: list[Result], metric: str, comparer: SpeedComparer) -> int | None:
    """Return the smallest batch size whose throughput is shown to come close to that of every larger one."""
    best_first = sorted(curve, key=lambda result: -comparer.level(result, metric))
    for result in curve[:-1]:
        larger = (other for other in best_first if (other.batch_size or 0) > (result.batch_size or 0))
        gaps = (comparer.gap(result, other, metric) for other in larger)
        if all(gap.interval[0] >= math.log(PLATEAU_SHARE) if gap.interval else gap.outcome == "faster" for gap in gaps):
            return result.batch_size
    return None
