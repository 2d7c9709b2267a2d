"""Settles a ranking: times a leader against its rivals in live pairs, where the rounds were too close to call."""

import math
import time
from collections.abc import Callable, Sequence

from veribench.core.analysis.gate.live_pairs import log_ratios
from veribench.core.analysis.metrics.assemble import assemble_result, merge_checks
from veribench.core.analysis.ranking.gaps import (
    MIN_PAIRS_TO_ANALYSE,
    analyse_duel,
    pairs_for_next_analysis,
    speed_reading,
)
from veribench.core.analysis.ranking.rankings import undecided_duels
from veribench.core.common.notices import Fault, WarningKind
from veribench.core.scheduler.cell_runner import CellRunner
from veribench.core.scheduler.pairs import PairedCells, Side, prepare_side
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell, Report, Result, Run
from veribench.core.schema.run import Duel

DEFAULT_SECONDS_PER_DUEL = 60  # unless --settle gives a time for them all


class _NullRecorder:
    """A recorder that stores nothing. Slices timed beside another process must not be pooled with a cell's rounds."""

    def add_round(self, cell: Cell, report: Report) -> None: ...

    def add_result(self, result: Result) -> None: ...


class Settler:
    """Times the undecided duels of a run in live pairs, and stores them in `run.duels`.

    The duels take turns, one interim analysis at a time, so that none can use up the time of the others.
    """

    def __init__(
        self,
        run: Run,
        runner: CellRunner,
        on_pair: Callable[[Duel, Sequence[Cell]], None],
        replace_result: Callable[[Result], None],
    ) -> None:
        """Set up for a run.

        `on_pair` is given the duel and its two cells before each pair, and `replace_result` a cell that fails in one.
        """
        self._run = run
        self._replace_result = replace_result
        self._runner = runner
        self._on_pair = on_pair
        self._cells = {cell.id: cell for cell in run.contenders}
        self._results = {result.id: result for result in run.results}
        self._paired: dict[frozenset[str], PairedCells] = {}
        self._spent_s: dict[frozenset[str], float] = {}
        self._given_up: set[tuple[frozenset[str], str]] = set()

    def settle(self, seconds: float | None) -> None:
        """Time pairs until every duel is decided, or `seconds` have passed.

        Without `seconds`, each duel has DEFAULT_SECONDS_PER_DUEL, and always reaches its first interim analysis.
        """
        deadline = time.monotonic() + (seconds or math.inf)
        while time.monotonic() < deadline:
            waiting = list(filter(self._can_continue, undecided_duels(self._run)))
            if not waiting:
                break
            duel = min(waiting, key=lambda other: other.looks)
            time_left = DEFAULT_SECONDS_PER_DUEL - self._spent_s.get(_cell_ids(duel), 0) if duel.looks else math.inf
            self._run_to_next_analysis(duel, deadline if seconds else time.monotonic() + time_left)

    def _can_continue(self, duel: Duel) -> bool:
        return _cell_ids(duel) <= self._cells.keys() and _duel_key(duel) not in self._given_up

    def _run_to_next_analysis(self, duel: Duel, deadline: float) -> None:
        """Add pairs to a duel up to its next interim analysis, and store it. A duel that falls short is given up."""
        started, pairs_before, pairs_needed = time.monotonic(), len(duel.log_ratios), pairs_for_next_analysis(duel)
        paired = self._paired_cells(duel)
        duel = duel.model_copy(deep=True)
        try:
            while len(duel.log_ratios) < pairs_needed and time.monotonic() < deadline and not paired.has_ended:
                self._on_pair(duel, [self._cells[duel.first], self._cells[duel.second]])
                if paired.add_pair() and self._check_latest_pair(paired):
                    sign = 1 if paired.first.cell.id == duel.first else -1
                    duel.log_ratios += [sign * ratio for ratio in latest_log_ratio(paired, duel.metric)]
        finally:  # an interrupt keeps the pairs so far
            if len(duel.log_ratios) > pairs_before:
                self._store(analyse_duel(duel) if len(duel.log_ratios) >= MIN_PAIRS_TO_ANALYSE else duel)
        self._spent_s[_cell_ids(duel)] = self._spent_s.get(_cell_ids(duel), 0) + time.monotonic() - started
        if len(duel.log_ratios) < pairs_needed:
            self._given_up.add(_duel_key(duel))
        for side in (paired.first, paired.second):
            self._record_failure(side)

    def _store(self, duel: Duel) -> None:
        """Put the duel in the run, in place of its earlier state."""
        others = [other for other in self._run.duels if _duel_key(other) != _duel_key(duel)]
        self._run.duels = [*others, duel]

    def _paired_cells(self, duel: Duel) -> PairedCells:
        """Return the duel's two sides, which are prepared on first use."""
        cells = [self._cells[name] for name in (duel.first, duel.second)]
        if _cell_ids(duel) not in self._paired:
            self._runner.launcher.keep_only(rival for rival in self._cells.values() if _are_rivals(rival, cells[0]))
            paired = self._paired[_cell_ids(duel)] = unrecorded_pair(cells[0], cells[1], self._runner)
            prepare_side(paired.first)
            prepare_side(paired.second)
        return self._paired[_cell_ids(duel)]

    def _check_latest_pair(self, paired: PairedCells) -> bool:
        """Return whether the latest pair counts. A side whose weights differ from those of its rounds is ended."""
        for side in (paired.first, paired.second):
            if side.reports[-1].weights_digest != self._results[side.cell.id].weights_digest:
                side.ended = CellEnded("FAIL", Fault.MODEL_CHANGED.message("its weights are not those of its rounds"))
        return not paired.has_ended

    def _record_failure(self, side: Side) -> None:
        """Update a side's result if it ended in live pairs.

        A wrong answer or a crash is a FAIL here too. A SKIP or a changed file says nothing against the rounds, so it is
        only a warning.
        """
        result = self._results[side.cell.id]
        if side.ended and (side.ended.status == "SKIP" or side.ended.fault == Fault.MODEL_CHANGED):
            if not result.warning_text(WarningKind.NOT_SETTLED):
                result.warn(WarningKind.NOT_SETTLED.message(side.ended.reason))
        elif side.has_ended:
            failed = self._runner.result(side.cell, side.reports, side.ended)
            fields = {name: getattr(failed, name) for name in ("status", "fault", "log", "log_tail")}
            checks = merge_checks([*result.checks, *failed.checks])
            self._replace_result(
                result.model_copy(update=fields | {"reason": f"{failed.reason}, in live pairs", "checks": checks})
            )


def _cell_ids(duel: Duel) -> frozenset[str]:
    return frozenset([duel.first, duel.second])


def _duel_key(duel: Duel) -> tuple[frozenset[str], str]:
    return _cell_ids(duel), duel.metric


def _are_rivals(first: Cell, second: Cell) -> bool:
    return first.spec.ranking_group == second.spec.ranking_group


def unrecorded_pair(first: Cell, second: Cell, runner: CellRunner) -> PairedCells:
    """Return the two cells as the sides of live pairs whose rounds are not stored."""
    return PairedCells(Side(first, runner, _NullRecorder()), Side(second, runner, _NullRecorder()))


def latest_log_ratio(paired: PairedCells, metric: str) -> list[float]:
    """Return a list with the latest pair's log(first cell's speed / second cell's speed), if the pair gave one."""
    before, after = (assemble_result(side.cell, side.reports[-1:]) for side in (paired.first, paired.second))
    old, new = (speed_reading(result, metric) for result in (before, after))
    assert old and new
    sign = -1 if new.higher_is_better else 1
    return [sign * ratio for ratio in log_ratios(before, after, old, new, paired.pairs[-1:])]
