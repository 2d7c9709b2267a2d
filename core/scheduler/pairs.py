"""Times two cells in alternating slices, so that the machine's noise falls on both alike."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from veribench.core.analysis.gate.live_pairs import Pair, Schedule, Slice, judge_pairs
from veribench.core.analysis.gate.stored_runs import Gate
from veribench.core.analysis.gate.verdicts import CellVerdict
from veribench.core.analysis.metrics.assemble import assemble, check_failure
from veribench.core.common.notices import Fault
from veribench.core.process.environment import available_memory
from veribench.core.scheduler.cell_runner import Bench, until_unspoilt
from veribench.core.scheduler.orchestrator import Recorder
from veribench.core.scheduler.worker_handle import CellEnded, Worker
from veribench.core.schema import Cell, Report

TURNS = 10
FEWEST_TURNS = 2
PAIR_BUDGET_S = 10  # slow steps get fewer turns
MEMORY_MARGIN = 1.25


@dataclass
class Side:
    cell: Cell
    bench: Bench
    recorder: Recorder
    reports: list[Report] = field(default_factory=list)
    ended: CellEnded | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.ended) or any(check_failure(report.checks) for report in self.reports)

    def keep(self, report: Report) -> None:
        self.reports.append(report)
        self.recorder.add_round(self.cell, report)

    @contextlib.contextmanager
    def to_blame(self) -> Iterator[None]:
        """A fault inside ends this side, and with it the pair."""
        try:
            yield
        except CellEnded as ended:
            self.ended = ended
            raise _PairBroken from ended


class _PairBroken(Exception):
    pass


class _BothDoNotFit(Exception):
    pass


def make_ready(side: Side) -> None:
    """Prepares and scores it, unless its bench already has."""
    if side.cell.skip:
        side.ended = CellEnded("SKIP", side.cell.skip)
    else:
        side.ended = next((ended for _, ended in side.bench.prepare_once(side.cell)), None)
    if not side.ended:
        with contextlib.suppress(_PairBroken), side.to_blame():
            side.bench.scorer.assess(side.cell, [side.cell], lambda *_: None)


@dataclass
class Couple:
    """Two sides that are ready, and the pairs that they have been timed in."""

    first: Side
    second: Side
    whole_rounds: bool = False
    pairs: list[Pair] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        return self.first.is_over or self.second.is_over

    def add_pair(self) -> bool:
        """False if a side failed before the pair was whole."""
        is_turned = len(self.pairs) % 2 == 1
        order = (self.second, self.first) if is_turned else (self.first, self.second)
        try:
            pair = _whole_rounds(order) if self.whole_rounds else until_unspoilt(partial(_in_slices, order))
        except _BothDoNotFit:
            self.whole_rounds = True
            return self.add_pair()
        except _PairBroken:
            return False
        self.pairs.append([(second, first) for first, second in pair] if is_turned else pair)
        return True


def run_pairs(
    baseline: Side, candidate: Side, gate: Gate, schedule: Schedule, whole_rounds: bool, tell: Callable[[int], None]
) -> CellVerdict:
    """`tell` hears the number of each pair as it starts."""
    sides = (baseline, candidate)
    are_loads = any(side.cell.spec.is_a_load for side in sides)  # a slice would be all ramp-up
    for side in sides:
        make_ready(side)
    couple = Couple(baseline, candidate, whole_rounds or are_loads)
    pairs = couple.pairs
    while len(pairs) < schedule.most and not couple.is_over:
        tell(len(pairs) + 1)
        if not couple.add_pair():
            break
        before, after = (assemble(side.cell, side.reports) for side in sides)
        so_far = judge_pairs(before, after, pairs, gate, schedule).verdict
        if so_far == "not_comparable" or (len(pairs) in schedule.looks and so_far != "inconclusive"):
            break
    for side in sides:
        if not side.ended and not side.reports:  # whether it works at all decides the verdict
            with contextlib.suppress(_PairBroken):
                _whole_rounds([side])
    before, after = (side.bench.result(side.cell, side.reports, side.ended) for side in sides)
    baseline.recorder.add_result(before)
    candidate.recorder.add_result(after)
    verdict = judge_pairs(before, after, pairs, gate, schedule)
    if couple.whole_rounds and pairs and not are_loads:
        verdict.notes.append("timed in alternating whole rounds, with one side in memory at a time")
    return verdict


def _whole_rounds(order: Sequence[Side]) -> Pair:
    medians = []
    for side in order:
        with side.to_blame():
            side.keep(side.bench.measure(side.cell))
        round_ = side.reports[-1].round
        timings = {"": round_, **(round_.series or {})}
        medians.append({name: median for name, timing in timings.items() if (median := timing.median())})
    return [(medians[0], medians[-1])]


def _in_slices(order: Sequence[Side]) -> Pair:
    first, second = order
    with contextlib.ExitStack() as stack:
        one = stack.enter_context(_loaded(first))
        one.suspend()
        if available_memory() < MEMORY_MARGIN * one.resident_bytes():
            raise _BothDoNotFit
        other = stack.enter_context(_loaded(second, beside_the_other=True))
        other.suspend()
        turns = _take_turns([(first, one), (second, other)])
        reports = []
        for side, worker in ((first, one), (second, other)):
            worker.resume()
            with side.to_blame():
                reports.append(worker.finish())
    first.keep(reports[0])
    second.keep(reports[1])
    return turns


@contextlib.contextmanager
def _loaded(side: Side, beside_the_other: bool = False) -> Iterator[Worker]:
    with side.to_blame(), contextlib.ExitStack() as stack:
        try:
            worker = stack.enter_context(side.bench.loaded(side.cell))
        except CellEnded as ended:
            if beside_the_other and ended.fault == Fault.OUT_OF_MEMORY:  # which says nothing about this side
                raise _BothDoNotFit from ended
            raise
        yield worker


def _take_turns(workers: list[tuple[Side, Worker]]) -> Pair:
    """A B, B A, A B, ...: in any even number of turns, each side goes first equally often."""
    iterations = [side.cell.spec.iterations for side, _ in workers]
    most = min(TURNS, *(count or TURNS for count in iterations))
    started, turns = time.monotonic(), Pair()
    for turn in range(most):
        in_a_hurry = not any(iterations) and time.monotonic() - started > PAIR_BUDGET_S
        if in_a_hurry and turn >= FEWEST_TURNS and turn % 2 == 0:
            break
        slices: dict[int, Slice] = {}
        for index in (0, 1) if turn % 2 == 0 else (1, 0):
            (side, worker), count = workers[index], iterations[index]
            share = (
                {"count": (count + turn) // most, "seconds": 0}
                if count
                else {"seconds": side.cell.spec.min_time_s / TURNS}
            )
            worker.resume()
            with side.to_blame():
                slices[index] = worker.ask("time_slice", **share)
            worker.suspend()
        turns.append((slices[0], slices[1]))
    return turns
