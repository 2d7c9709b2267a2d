"""Times two cells in live pairs: alternating slices of time, so that the machine's noise affects both alike."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from veribench.core.analysis.gate.live_pairs import Pair, SliceMedians, judge_pairs
from veribench.core.analysis.gate.stored_runs import GateSettings
from veribench.core.analysis.gate.verdicts import CellVerdict, add_layer_changes
from veribench.core.analysis.metrics.assemble import assemble_result, check_failure_reason
from veribench.core.analysis.sequential import SequentialTest
from veribench.core.common.notices import Fault
from veribench.core.process.environment import available_memory
from veribench.core.scheduler.cell_runner import CellRunner, retry_if_disturbed
from veribench.core.scheduler.orchestrator import Recorder
from veribench.core.scheduler.worker_handle import CellEnded, Worker
from veribench.core.schema import Cell, Report

TURNS = 10
TURNS_ON_DATA = 24  # A cell on the user's batches makes more calls, and short turns pair them more closely.
MIN_TURNS = 2
PAIR_BUDGET_S = 10  # slow steps get fewer turns
MEMORY_MARGIN = 1.25  # the second worker is loaded only if this many times the first one's memory is free


@dataclass
class Side:
    """One of the two cells of a live pair, with its rounds so far."""

    cell: Cell
    runner: CellRunner
    recorder: Recorder
    reports: list[Report] = field(default_factory=list)
    ended: CellEnded | None = None

    @property
    def has_ended(self) -> bool:
        """Return whether the cell has failed, been skipped or failed a check, and so gets no more rounds."""
        return bool(self.ended) or any(check_failure_reason(report.checks) for report in self.reports)

    def add_report(self, report: Report) -> None:
        """Keep the report of a round, and store it."""
        self.reports.append(report)
        self.recorder.add_round(self.cell, report)

    @contextlib.contextmanager
    def catch_failure(self) -> Iterator[None]:
        """Record a CellEnded from the block as this side's, and raise _SideFailed to abandon the pair."""
        try:
            yield
        except CellEnded as ended:
            self.ended = ended
            raise _SideFailed from ended


class _SideFailed(Exception):
    """One side failed, so the pair is incomplete. That side's `ended` has the reason."""


class _BothDoNotFit(Exception):
    """The two models do not fit in memory together."""


def prepare_side(side: Side) -> None:
    """Prepare and score a side's cell, unless its runner already has. A failure or a skip is left in `side.ended`."""
    if side.cell.skip:
        side.ended = CellEnded("SKIP", side.cell.skip)
    else:
        side.ended = next((ended for _, ended in side.runner.prepare_once(side.cell)), None)
    if not side.ended:
        with contextlib.suppress(_SideFailed), side.catch_failure(), side.runner.scoring() as scorer:
            scorer.assess(side.cell, [side.cell], lambda *_: None)


@dataclass
class PairedCells:
    """Two prepared sides, and the live pairs that they have been timed in."""

    first: Side
    second: Side
    whole_rounds: bool = False  # alternate whole rounds and not slices, with one side in memory at a time
    pairs: list[Pair] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        """Return whether either side can get no more rounds."""
        return self.first.has_ended or self.second.has_ended

    def add_pair(self) -> bool:
        """Time one more pair, and return False if a side failed during it. The sides take turns to go first."""
        is_swapped = len(self.pairs) % 2 == 1
        order = (self.second, self.first) if is_swapped else (self.first, self.second)
        try:
            # A slice would end before the calls that queue behind a slow one are made.
            if self.whole_rounds or any(side.cell.spec.is_paced for side in order):
                pair = _time_whole_rounds(order)
            else:
                pair = retry_if_disturbed(partial(_time_in_slices, order))
        except _BothDoNotFit:
            self.whole_rounds = True
            return self.add_pair()
        except _SideFailed:
            return False
        self.pairs.append([(second, first) for first, second in pair] if is_swapped else pair)
        return True


def run_pairs(
    baseline: Side,
    candidate: Side,
    gate: GateSettings,
    test: SequentialTest,
    whole_rounds: bool,
    on_pair: Callable[[int], None],
    profile: bool = False,
) -> CellVerdict:
    """Time live pairs until the sequential test decides or ends, store both results, and return the verdict.

    `on_pair` is called with the number of each pair as it starts. With `profile`, both sides of a cell that changed are
    profiled after the verdict.
    """
    sides = (baseline, candidate)
    are_loads = any(side.cell.spec.is_load_test for side in sides)  # a slice would be all ramp-up
    for side in sides:
        prepare_side(side)
    paired = PairedCells(baseline, candidate, whole_rounds or are_loads)
    pairs = paired.pairs
    while not paired.has_ended:
        on_pair(len(pairs) + 1)
        if not paired.add_pair():
            break
        before, after = (assemble_result(side.cell, side.reports) for side in sides)
        verdict_so_far = judge_pairs(before, after, pairs, gate, test).verdict
        is_decided = len(pairs) in test.analysis_points and verdict_so_far != "inconclusive"
        if is_decided or verdict_so_far == "not_comparable" or len(pairs) == test.max_pairs:
            break
    for side in sides:
        if not side.ended and not side.reports:  # whether it works at all decides the verdict
            with contextlib.suppress(_SideFailed):
                _time_whole_rounds([side])
    before, after = (side.runner.result(side.cell, side.reports, side.ended) for side in sides)
    verdict = judge_pairs(before, after, pairs, gate, test)
    try:
        if profile and verdict.has_changed_speed and not are_loads:
            before.profile, after.profile = (side.runner.profile(side.cell) for side in sides)
            add_layer_changes(verdict, before, after)
    except CellEnded as ended:
        verdict.notes.append(f"it could not be profiled: {ended.reason}")
    finally:
        baseline.recorder.add_result(before)
        candidate.recorder.add_result(after)
    if paired.whole_rounds and pairs and not are_loads:
        verdict.notes.append("timed in alternating whole rounds, with one side in memory at a time")
    return verdict


def _time_whole_rounds(order: Sequence[Side]) -> Pair:
    """Time one whole round of each side in turn, and return their medians as a pair with a single turn."""
    medians = []
    for side in order:
        with side.catch_failure():
            side.add_report(side.runner.measure(side.cell))
        round_ = side.reports[-1].round
        timings = {"": round_, **(round_.series or {})}
        medians.append({name: median for name, timing in timings.items() if (median := timing.median())})
    return [(medians[0], medians[-1])]


def _time_in_slices(order: Sequence[Side]) -> Pair:
    """Load both sides and time them in alternating slices. Raise _BothDoNotFit if memory is too short for that."""
    first, second = order
    with contextlib.ExitStack() as stack:
        first_worker = stack.enter_context(_load_side(first))
        first_worker.suspend()
        if available_memory() < MEMORY_MARGIN * first_worker.resident_bytes():
            raise _BothDoNotFit
        second_worker = stack.enter_context(_load_side(second, is_second=True))
        second_worker.suspend()
        turns = _take_turns([(first, first_worker), (second, second_worker)])
        reports = []
        for side, worker in ((first, first_worker), (second, second_worker)):
            worker.resume()
            with side.catch_failure():
                reports.append(worker.finish())
    first.add_report(reports[0])
    second.add_report(reports[1])
    return turns


@contextlib.contextmanager
def _load_side(side: Side, is_second: bool = False) -> Iterator[Worker]:
    """Yield a loaded worker for a side. If the second one runs out of memory, raise _BothDoNotFit."""
    with side.catch_failure(), contextlib.ExitStack() as stack:
        try:
            worker = stack.enter_context(side.runner.load_worker(side.cell))
        except CellEnded as ended:
            if is_second and ended.fault == Fault.OUT_OF_MEMORY:  # the other side's memory may be the cause
                raise _BothDoNotFit from ended
            raise
        yield worker


def _take_turns(workers: list[tuple[Side, Worker]]) -> Pair:
    """Time slices in the order A B, B A, A B and so on, with the other worker suspended.

    In any even number of turns, each side goes first equally often.
    """
    iterations = [side.cell.spec.iterations for side, _ in workers]
    has_batches = [bool(side.cell.spec.batching) for side, _ in workers]
    max_turns = TURNS_ON_DATA if all(has_batches) else min(TURNS, *(count or TURNS for count in iterations))
    # The passes over the user's batches are spread over all the turns, and must be whole.
    can_stop_early = not any(iterations) and not any(has_batches)
    started, turns = time.monotonic(), Pair()
    for turn in range(max_turns):
        is_over_budget = can_stop_early and time.monotonic() - started > PAIR_BUDGET_S
        if is_over_budget and turn >= MIN_TURNS and turn % 2 == 0:
            break
        slices: dict[int, SliceMedians] = {}
        for index in (0, 1) if turn % 2 == 0 else (1, 0):
            side, worker = workers[index]
            worker.resume()
            with side.catch_failure():
                slices[index] = worker.ask("time_slice", turn=turn, turns=max_turns)
            worker.suspend()
        turns.append((slices[0], slices[1]))
    return turns
