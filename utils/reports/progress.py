"""Progress with the time left: a bar on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from veribench.core.analysis.metrics.readings import headline_of
from veribench.core.common.formatting import duration
from veribench.core.scheduler.orchestrator import Progress
from veribench.core.schema import Cell, Result
from veribench.core.schema.run import Duel
from veribench.utils.reports.terminal import print_note, say
from veribench.utils.reports.text import number, one_line

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

QUIET_S = 10  # between two lines about one pass, where there is no bar


class TimeLeft:
    """Starts from the plan's estimates, and corrects them by the rounds seen so far."""

    def __init__(
        self, cells: Sequence[Cell], done: Mapping[str, int], now: Callable[[], float] = time.monotonic
    ) -> None:
        self._now = now
        self._guess = {cell.id: cell.round_estimate_s for cell in cells}
        self._rounds = {cell.id: cell.spec.rounds - done.get(cell.id, 0) for cell in cells if not cell.skip}
        self._preparing = {cell.id: cell.prepare_estimate_s for cell in cells if not cell.skip}
        self._seen: dict[str, float] = {}
        self._started = now()

    def round_started(self) -> None:
        self._started = self._now()

    def prepared(self, cell_ids: Iterable[str]) -> None:
        for name in cell_ids:
            self._preparing.pop(name, None)

    def round_finished(self, cell_id: str) -> None:
        self._seen[cell_id] = self._now() - self._started
        self._rounds[cell_id] -= 1

    def cell_finished(self, cell_id: str) -> None:
        self._rounds.pop(cell_id, None)
        self.prepared([cell_id])

    def seconds(self) -> float:
        guessed = sum(self._guess[name] for name in self._seen)
        correction = sum(self._seen.values()) / guessed if guessed else 1.0
        rounds = (left * self._seen.get(name, self._guess[name] * correction) for name, left in self._rounds.items())
        return sum(self._preparing.values()) + sum(rounds)


class ProgressDisplay(Progress):
    """It draws only between rounds, so it takes nothing from a worker that is being timed."""

    def __init__(self, console: Console, cells: Sequence[Cell], done: Mapping[str, int]) -> None:
        self._console = console
        self._left = TimeLeft(cells, done)
        self._planned_skips = {cell.id for cell in cells if cell.skip}
        self._total = sum(not cell.skip for cell in cells)
        self._finished = 0
        self._next_line = 0.0
        self._being_prepared: list[str] = []
        columns = [BarColumn(20), TextColumn("{task.description}", markup=False)]
        self._bar = Bar(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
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
            self._status(f"preparing {cells[0].spec.model}{downloading}")

    def scoring(self, cell: Cell, done: int, total: int) -> None:
        if self._console.is_terminal or done in (0, total) or time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + QUIET_S
            self._show(f"scoring {done:,} of {total:,}: {cell.id}")

    def searching(self, cell: Cell, doing: str) -> None:
        self._show(f"{doing}: {cell.id}")

    def pair_started(self, duel: Duel) -> None:
        self._show(f"live pair {len(duel.log_ratios) + 1}: {duel.first} against {duel.second}")

    def round_started(self, cell: Cell, number: int) -> None:
        self._left.prepared(self._being_prepared)
        self._being_prepared = []
        self._status(f"round {number}/{cell.spec.rounds} of {cell.id}")
        self._left.round_started()

    def round_finished(self, cell: Cell) -> None:
        self._left.round_finished(cell.id)
        self._bar.advance(self._task)

    def cell_finished(self, result: Result) -> None:
        self._left.cell_finished(result.id)
        if result.id not in self._planned_skips:
            self._finished += 1
            outcome = result.reason or f"{number(headline_of(result))} {result.headline.unit}"
            print_note(self._console, result.status, f"[{self._finished}/{self._total}] {result.id}: {outcome[:160]}")
        for line in result.server_quotes:
            say(self._console, f"     {line}")

    def _status(self, doing: str) -> None:
        self._show(f"about {duration(self._left.seconds())} left: {doing}")

    def _show(self, text: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, description=one_line(text), refresh=True)
        else:
            say(self._console, f"     {text}")
