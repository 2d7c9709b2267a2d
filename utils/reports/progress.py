"""Show a run's progress and the time left: as a bar on a terminal, and as plain lines elsewhere."""

import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from veribench.core.analysis.metrics.readings import reported_headline
from veribench.core.analysis.ranking.rankings import has_valid_timings
from veribench.core.common.formatting import format_duration
from veribench.core.scheduler.orchestrator import Progress
from veribench.core.schema import Cell, Result
from veribench.core.schema.run import Duel
from veribench.utils.reports.labels import planned_name, short_name
from veribench.utils.reports.terminal import print_line, print_note
from veribench.utils.reports.text import format_number, one_line

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as RichProgress

SCORING_LINE_INTERVAL_S = 10  # without a bar, the shortest time between two lines about scoring


def describe_outcome(result: Result) -> str:
    """Return a finished cell's name with its speed, if that is valid, and the start of any reason."""
    speed = f"{format_number(reported_headline(result))} {result.headline.unit}" if has_valid_timings(result) else ""
    reason = textwrap.shorten(result.reason, 160, placeholder="...")
    return f"{short_name(result)}: {'; '.join(filter(None, [speed, reason]))}"


class TimeLeft:
    """An estimate of the time that a run still needs.

    It starts from the plan's estimates, and corrects them by the rounds that have finished. `done` gives the rounds
    that each cell already has.
    """

    def __init__(
        self, cells: Sequence[Cell], done: Mapping[str, int], now: Callable[[], float] = time.monotonic
    ) -> None:
        self._now = now
        self._planned_round_s = {cell.id: cell.round_estimate_s for cell in cells}
        self._rounds_left = {cell.id: cell.spec.rounds - done.get(cell.id, 0) for cell in cells if not cell.skip}
        self._preparation_s = {cell.id: cell.prepare_estimate_s for cell in cells if not cell.skip}
        self._unknown = {cell.id for cell in cells if not cell.has_estimate}
        self._last_round_s: dict[str, float] = {}
        self._started = now()

    def round_started(self) -> None:
        """Start timing a round."""
        self._started = self._now()

    def prepared(self, cell_ids: Iterable[str]) -> None:
        """Stop counting the preparation time of these cells."""
        for cell_id in cell_ids:
            self._preparation_s.pop(cell_id, None)

    def round_finished(self, cell_id: str) -> None:
        """Record how long the round took, as the estimate for the cell's remaining rounds."""
        self._last_round_s[cell_id] = self._now() - self._started
        self._rounds_left[cell_id] -= 1

    def cell_finished(self, cell_id: str) -> None:
        """Stop counting a cell, even if it has rounds left."""
        self._rounds_left.pop(cell_id, None)
        self.prepared([cell_id])

    def seconds(self) -> float | None:
        """Return the estimated seconds left, or None while some cell has neither an estimate nor a finished round.

        A cell with no finished round uses the plan's estimate, scaled by how far off it was for the other cells.
        """
        if self._unknown & self._rounds_left.keys() - self._last_round_s.keys():
            return None
        planned_s = sum(self._planned_round_s[cell_id] for cell_id in self._last_round_s)
        correction = sum(self._last_round_s.values()) / planned_s if planned_s else 1.0
        rounds_s = sum(
            left * self._last_round_s.get(cell_id, self._planned_round_s[cell_id] * correction)
            for cell_id, left in self._rounds_left.items()
        )
        return sum(self._preparation_s.values()) + rounds_s


class ProgressDisplay(Progress):
    """Shows the scheduler's progress on a console.

    It draws only between rounds, so it takes no CPU time from a worker that is being timed.
    """

    def __init__(self, console: Console, cells: Sequence[Cell], done: Mapping[str, int]) -> None:
        self._console = console
        self._time_left = TimeLeft(cells, done)
        self._planned_skips = {cell.id for cell in cells if cell.skip}
        self._total = sum(not cell.skip for cell in cells)
        self._finished = 0
        self._next_line_at = 0.0
        self._being_prepared: list[str] = []
        columns = [BarColumn(20), TextColumn("{task.description}", markup=False)]
        self._bar = RichProgress(
            *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("", total=sum(cell.spec.rounds for cell in cells if not cell.skip))

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def preparing(self, cells: Sequence[Cell]) -> None:
        self._being_prepared = [cell.id for cell in cells]
        if any(cell.prepares for cell in cells):
            downloads = dict.fromkeys(download.name for cell in cells for download in cell.downloads)
            downloading = f" (downloading {', '.join(downloads)})" if downloads else ""
            self._show_with_time_left(f"preparing {cells[0].spec.model}{downloading}")

    def scoring(self, cell: Cell, done: int, total: int) -> None:
        if self._console.is_terminal or done in (0, total) or time.monotonic() > self._next_line_at:
            self._next_line_at = time.monotonic() + SCORING_LINE_INTERVAL_S
            self._show(f"scoring {done:,} of {total:,}: {planned_name(cell)}")

    def searching(self, cell: Cell, doing: str) -> None:
        self._show(f"{doing}: {planned_name(cell)}")

    def pair_started(self, duel: Duel, cells: Sequence[Cell]) -> None:
        first, second = (planned_name(cell) for cell in cells)
        self._show(f"live pair {len(duel.log_ratios) + 1}: {first} against {second}")

    def round_started(self, cell: Cell, number: int) -> None:
        self._time_left.prepared(self._being_prepared)
        self._being_prepared = []
        self._show_with_time_left(f"round {number}/{cell.spec.rounds} of {planned_name(cell)}")
        self._time_left.round_started()

    def round_finished(self, cell: Cell) -> None:
        self._time_left.round_finished(cell.id)
        self._bar.advance(self._task)

    def cell_finished(self, result: Result) -> None:
        self._time_left.cell_finished(result.id)
        if result.id not in self._planned_skips:
            self._finished += 1
            print_note(self._console, result.status, f"[{self._finished}/{self._total}] {describe_outcome(result)}")
        for line in result.server_quotes:
            print_line(self._console, f"     {line}")

    def _show_with_time_left(self, doing: str) -> None:
        seconds = self._time_left.seconds()
        self._show(doing if seconds is None else f"about {format_duration(seconds)} left: {doing}")

    def _show(self, text: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, description=one_line(text), refresh=True)
        else:
            print_line(self._console, f"     {text}")
