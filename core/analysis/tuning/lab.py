"""The measurements that a search can ask for, and its notebook, which makes each of them only once."""

import contextlib
import math
from collections.abc import Iterator
from statistics import fmean
from typing import Protocol

from veribench.core.analysis.tuning.candidates import answers_key
from veribench.core.analysis.tuning.screening import Outlook, outlook
from veribench.core.common.errors import OutOfTime
from veribench.core.schema import Cell
from veribench.core.schema.quality import DataSet
from veribench.core.schema.tuning import Rejection, RepairStep, Screening, Trial, Tuning

# Each verdict calls a loss past the limit `kept` at most 2.5% of the time, so two of them stay within 5%.
MAX_LOSSY_VERDICTS = 2
MAX_PAIRS = 4
DECISIVE_LOG_RATIO = 0.14  # of one live pair. The mean of several needs less


class Lab(Protocol):
    """Measures candidates. A method raises OutOfTime if it would take the time that confirming a winner needs."""

    def seconds_to_search(self) -> float:
        """Return how long the search may still go on."""

    def note_leader(self, cell: Cell) -> None:
        """Take note of the best candidate so far."""

    def time(self, cell: Cell) -> Trial:
        """Time the candidate briefly."""

    def live_pair(self, first: Cell, second: Cell) -> float | None:
        """Return log(first's speed / second's) in one live pair, or None if a side failed."""

    def screen(self, cell: Cell, data: DataSet | None) -> Screening:
        """Score the candidate on a draw of the search's samples, or without data check its parity on many rows."""

    def plan_repair(self, cell: Cell, error_share: float) -> list[RepairStep]:
        """Return ever larger sets of an int8 cell's operators to leave out, until that share of its error is left."""

    def judge(self, cell: Cell) -> Screening:
        """Score the candidate on the held-out samples."""

    def confirm(self, cell: Cell) -> Rejection | None:
        """Time the judged candidate and the baseline in fresh rounds. Return why it fails, or None if it has won."""


class Notebook:
    """Answers a search's questions from `tuning`, and asks the lab only what that does not hold yet.

    So a search that is run again takes no time until it reaches something new, which is how it resumes. An answer of
    None means that there was no time.
    """

    def __init__(self, tuning: Tuning, lab: Lab) -> None:
        self._tuning = tuning
        self._lab = lab

    def trial(self, cell: Cell) -> Trial | None:
        """Return the candidate's trial."""
        with contextlib.suppress(OutOfTime):
            if cell.id not in self._tuning.trials:
                self._tuning.trials[cell.id] = self._lab.time(cell)
        return self._tuning.trials.get(cell.id)

    def live_speed_up(self, first: Cell, second: Cell) -> float | None:
        """Return the first's speed over the second's, from as many live pairs as it takes to tell them apart."""
        ratios = self._tuning.trials[first.id].live_pairs.setdefault(second.id, [])
        with contextlib.suppress(OutOfTime):
            while len(ratios) < MAX_PAIRS and not (
                ratios and abs(sum(ratios)) > DECISIVE_LOG_RATIO * len(ratios) ** 0.5
            ):
                if (ratio := self._lab.live_pair(first, second)) is None:
                    break
                ratios.append(ratio)
        return math.exp(fmean(ratios)) if ratios else None

    def screenings(self, cell: Cell) -> list[Screening]:
        """Return the looks that were taken at the candidate's quality, from the fewest samples up."""
        taken = self._tuning.screenings.get(answers_key(cell.spec), {})
        return [taken[samples] for samples in sorted(taken)]

    def screen(self, cell: Cell) -> tuple[Screening, Outlook] | None:
        """Score the candidate on more and more samples until its outlook is clear. Return the last look."""
        tuning, latest = self._tuning, None
        draws = list(self._draws())
        taken = tuning.screenings.setdefault(answers_key(cell.spec), {})
        with contextlib.suppress(OutOfTime):
            for data in draws:
                samples = data.samples if data else 0
                if samples not in taken:
                    taken[samples] = self._lab.screen(cell, data)
                is_last_chance = len(tuning.verdicts) + 1 >= MAX_LOSSY_VERDICTS
                found = outlook(
                    taken[samples], len(draws), (tuning.final_samples or 0) / (samples or 1), is_last_chance
                )
                latest, quality = (taken[samples], found), taken[samples].quality
                if found in ("lost", "unjudged") or not quality or quality.verdict == "kept":
                    break
        return latest

    def _draws(self) -> Iterator[DataSet | None]:
        """Yield the draws for screening, but none that would cost more than the verdict itself."""
        yield next(iter(self._tuning.search_data), None)
        most = max(self._tuning.final_samples or 0, 1.5 * self._tuning.fewest_final_samples)
        yield from (data for data in self._tuning.search_data[1:] if data.samples <= most)

    def repair_steps(self, cell: Cell, error_share: float) -> list[RepairStep] | None:
        """Return the steps by which an int8 candidate may be repaired."""
        with contextlib.suppress(OutOfTime):
            if cell.id not in self._tuning.repairs:
                self._tuning.repairs[cell.id] = self._lab.plan_repair(cell, error_share)
        return self._tuning.repairs.get(cell.id)
