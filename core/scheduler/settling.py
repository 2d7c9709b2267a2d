"""Takes the contenders for a lead into live pairs, where the rounds were too close to call."""

import math
import time
from collections.abc import Callable

from veribench.core.analysis.gate.live_pairs import log_ratios
from veribench.core.analysis.metrics.assemble import assemble, merge_checks
from veribench.core.analysis.ranking.gaps import (
    FEWEST_PAIRS,
    after_a_look,
    pairs_for_the_next_look,
    speed_reading,
)
from veribench.core.analysis.ranking.rankings import open_duels
from veribench.core.common.notices import Caution, Fault
from veribench.core.scheduler.cell_runner import Bench
from veribench.core.scheduler.pairs import Couple, Side, make_ready
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result, Run
from veribench.core.schema.run import Duel

SECONDS_FOR_EACH_DUEL = 60  # where no time was given


class _Unrecorded:
    """Slices beside another process are not pooled with a cell's rounds."""

    def add_round(self, cell: Cell, report: Report) -> None: ...

    def add_result(self, result: Result) -> None: ...


class Settler:
    """Fills `run.duels`. The duels take turns, a look at a time, so that none can use up the time of the others."""

    def __init__(self, run: Run, bench: Bench, tell: Callable[[Duel], None], correct: Callable[[Result], None]) -> None:
        """`correct` stores a result in place of the one that its rounds gave."""
        self._run = run
        self._correct = correct
        self._bench = bench
        self._tell = tell
        self._cells = {cell.id: cell for cell in run.contenders}
        self._results = {result.id: result for result in run.results}
        self._couples: dict[frozenset[str], Couple] = {}
        self._spent_s: dict[frozenset[str], float] = {}
        self._given_up: set[tuple[frozenset[str], str]] = set()

    def settle(self, seconds: float | None) -> None:
        """Without a time, each duel has its own, and at least its first look."""
        deadline = time.monotonic() + (seconds or math.inf)
        while time.monotonic() < deadline and (waiting := list(filter(self._can_go_on, open_duels(self._run)))):
            duel = min(waiting, key=lambda each: each.looks)
            own_time = SECONDS_FOR_EACH_DUEL - self._spent_s.get(_both(duel), 0) if duel.looks else math.inf
            self._take_a_look(duel, deadline if seconds else time.monotonic() + own_time)

    def _can_go_on(self, duel: Duel) -> bool:
        return _both(duel) <= self._cells.keys() and (_both(duel), duel.metric) not in self._given_up

    def _take_a_look(self, duel: Duel, deadline: float) -> None:
        started, earlier, wanted = time.monotonic(), len(duel.log_ratios), pairs_for_the_next_look(duel)
        couple = self._couple(duel)
        duel = duel.model_copy(deep=True)
        try:
            while len(duel.log_ratios) < wanted and time.monotonic() < deadline and not couple.is_over:
                self._tell(duel)
                if couple.add_pair() and self._are_sound(couple):
                    duel.log_ratios += _latest_ratio(couple, duel)
        finally:  # an interrupt keeps the pairs so far
            if len(duel.log_ratios) > earlier:
                others = [each for each in self._run.duels if (_both(each), each.metric) != (_both(duel), duel.metric)]
                self._run.duels = [*others, after_a_look(duel) if len(duel.log_ratios) >= FEWEST_PAIRS else duel]
        self._spent_s[_both(duel)] = self._spent_s.get(_both(duel), 0) + time.monotonic() - started
        if len(duel.log_ratios) < wanted:
            self._given_up.add((_both(duel), duel.metric))
        for side in (couple.first, couple.second):
            self._note_its_end(side)

    def _couple(self, duel: Duel) -> Couple:
        cells = [self._cells[name] for name in (duel.first, duel.second)]
        if _both(duel) not in self._couples:
            self._bench.launcher.keep_only(each for each in self._cells.values() if _are_rivals(each, cells[0]))
            first, second = (Side(cell, self._bench, _Unrecorded()) for cell in cells)
            make_ready(first)
            make_ready(second)
            self._couples[_both(duel)] = Couple(first, second)
        return self._couples[_both(duel)]

    def _are_sound(self, couple: Couple) -> bool:
        for side in (couple.first, couple.second):
            if side.reports[-1].weights_digest != self._results[side.cell.id].weights_digest:
                side.ended = CellEnded("FAIL", Fault.MODEL_CHANGED.saying("its weights are not those of its rounds"))
        return not couple.is_over

    def _note_its_end(self, side: Side) -> None:
        """A wrong answer or a crash is a FAIL here too. A SKIP or a changed file says nothing against the rounds."""
        result = self._results[side.cell.id]
        if side.ended and (side.ended.status == "SKIP" or side.ended.fault == Fault.MODEL_CHANGED):
            if not result.warning_of(Caution.NOT_SETTLED):
                result.warn(Caution.NOT_SETTLED.saying(side.ended.reason))
        elif side.is_over:
            failed = self._bench.result(side.cell, side.reports, side.ended)
            kept = {name: getattr(failed, name) for name in ("status", "fault", "log", "log_tail")}
            checks = merge_checks([*result.checks, *failed.checks])
            self._correct(
                result.model_copy(update=kept | {"reason": f"{failed.reason}, in live pairs", "checks": checks})
            )


def _both(duel: Duel) -> frozenset[str]:
    return frozenset([duel.first, duel.second])


def _are_rivals(a: Cell, b: Cell) -> bool:
    return a.spec.contest == b.spec.contest


def _latest_ratio(couple: Couple, duel: Duel) -> list[float]:
    """The logarithm of the duel's first cell's speed over its second's."""
    before, after = (assemble(side.cell, side.reports[-1:]) for side in (couple.first, couple.second))
    a, b = (speed_reading(each, duel.metric) for each in (before, after))
    assert a and b
    favours_the_first = (after.id == duel.first) == b.higher_is_better
    return [ratio if favours_the_first else -ratio for ratio in log_ratios(before, after, a, b, couple.pairs[-1:])]
