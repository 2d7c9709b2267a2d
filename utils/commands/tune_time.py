"""Keeps the time of a search, and estimates how much of it must be left to confirm a winner."""

import time
from collections.abc import Callable

from veribench.core.analysis.tuning.candidates import answers_key, may_be_lossy
from veribench.core.schema import Cell, Spec
from veribench.core.schema.quality import DataSet
from veribench.core.schema.tuning import Trial, Tuning
from veribench.utils.config import registry
from veribench.utils.planning.durations import scaled_round_s

MARGIN = 1.2  # on every estimate, since the machine's speed varies
# The seconds in which a worker that scores is ready. One for texts, images or audio imports their preprocessing.
ARRAY_WORKER_S, WORKER_S = 0.5, 3
MOST_RESERVED = 0.4  # of a budget. Past that share, the last step may begin as the time ends
EXPORT_STEPS = 3  # an export takes as long as starting so many workers, and as so many trials of the baseline
# At most these shares of the time go on scoring the winner, unless a verdict needs more.
LOSSY_SCORING_SHARE, EXACT_SCORING_SHARE = 0.4, 0.1
LLM_PASSES = 3  # a language model is scored for its perplexity, and then both models for their divergence
TRIAL_MIN_TIME_S = 0.3


def trial_spec(spec: Spec, data: DataSet | None) -> Spec:
    """Return the spec of a candidate's trial on a draw of the search's samples."""
    short = {"is_trial": True, "rounds": 1, "min_time_s": min(spec.min_time_s, TRIAL_MIN_TIME_S), "profile": False}
    return spec.model_copy(update=short | {"data": data})


class TimeBudget:
    """The time that a search has, including what it used before it was resumed."""

    def __init__(
        self, tuning: Tuning, seconds: float, exports: bool, now: Callable[[], float] = time.monotonic
    ) -> None:
        self.seconds = seconds
        self.baseline: Cell | None = None  # once it has had its trial
        self._tuning = tuning
        self._exports = exports
        self._now = now
        self.start()

    def start(self) -> None:
        """Count from now, without the time since `record` was last called."""
        self.end = self._now() + self.seconds - self._tuning.spent_s

    def record(self) -> None:
        """Store the time that has been used."""
        self._tuning.spent_s = round(self.seconds - self.left_s, 1)

    @property
    def left_s(self) -> float:
        """The seconds until the budget ends."""
        return self.end - self._now()

    def choose_final_samples(self) -> int:
        """Return on how many held-out samples a lossy winner is judged. None of them has been scored yet."""
        assert self.baseline
        rate = self._scoring_rate(self.baseline) * (1 + (LLM_PASSES if _is_llm(self.baseline.spec) else 0.5))
        sizes = [data.samples for data in self._tuning.final_data if data.samples >= self._tuning.fewest_final_samples]
        return max([size for size in sizes if size * rate <= LOSSY_SCORING_SHARE * self.seconds] or sizes[:1])

    def final_data(self, cell: Cell) -> DataSet | None:
        """Return the held-out samples for a candidate. One with the reference's outputs needs only a few."""
        draws = self._tuning.final_data
        if self._is_lossy(cell) and draws:
            return next(data for data in draws if data.samples == self._tuning.final_samples)
        affordable = EXACT_SCORING_SHARE * self.seconds / (self._reference_rate() + self._scoring_rate(cell))
        return max([data for data in draws if data.samples <= affordable] or draws[:1], key=_samples, default=None)

    def confirming_s(self, cell: Cell) -> float:
        """Return the time to keep for judging the candidate, timing it against the baseline, and exporting it."""
        assert self.baseline
        data, judging_s, rounds_s = self.final_data(cell), self._worker_s(), 0.0
        for side in {each.id: each for each in (self.baseline, cell)}.values():
            spec = cell.spec.model_copy(update={"data": data, "budget": side.spec.budget if side is cell else None})
            judging_s += self.scoring_s(side, data) if data else 0
            rounds_s += spec.rounds * self.round_s(side, spec)
        steps = [MARGIN * seconds for seconds in (judging_s, rounds_s, self.exporting_s()) if seconds]
        return min(sum(steps), max(sum(steps[:-1]), MOST_RESERVED * self.seconds))

    def exporting_s(self) -> float:
        """Return how long the export would take, if one was asked for."""
        if not (self._exports and self.baseline):
            return 0
        return EXPORT_STEPS * (self._worker_s() + (self._like(self.baseline).round_s or 0))

    def _worker_s(self) -> float:
        data = next(iter(self._tuning.search_data), None)
        return WORKER_S if data and data.kind != "arrays" else ARRAY_WORKER_S

    def screening_s(self, cell: Cell) -> float:
        """Return how long the first look at a lossy candidate's quality would take, if it has had none."""
        if not self._is_lossy(cell) or self._tuning.screenings.get(answers_key(cell.spec)):
            return 0
        return MARGIN * self.scoring_s(cell, next(iter(self._tuning.search_data), None))

    def scoring_s(self, cell: Cell, data: DataSet | None) -> float:
        """Return how long scoring the candidate on that draw would take."""
        return self._worker_s() + (data.samples * self._scoring_rate(cell) if data else 0)

    def round_s(self, cell: Cell, spec: Spec) -> float:
        """Return how long a round of the candidate would take with this spec, from the most similar trial."""
        trial = self._like(cell)
        timed = trial_spec(cell.spec, self._tuning.timing_data)
        timed = timed.model_copy(update={"batch_size": trial.batch_size})
        return scaled_round_s(timed, (trial.call_ms or 0) / 1000, trial.round_s or 0, spec)

    def _like(self, cell: Cell) -> Trial:
        """Return the candidate's trial, or else the nearest of its runtime and precision, or else the baseline's."""
        assert self.baseline
        trials, spec = self._tuning.trials, cell.spec
        if (own := trials.get(cell.id)) and own.round_s:
            return own
        alike = [each for each in trials.values() if each.round_s and each.kind == (spec.framework, spec.precision)]
        return min(
            alike or [trials[self.baseline.id]], key=lambda each: abs((each.batch_size or 1) - (spec.batch_size or 1))
        )

    def _is_lossy(self, cell: Cell) -> bool:
        assert self.baseline
        trial, spec = self._tuning.trials.get(cell.id), cell.spec
        return trial.is_lossy if trial else may_be_lossy(spec, self.baseline.spec)

    def _reference_rate(self) -> float:
        assert self.baseline
        return self._scoring_rate(self.baseline)

    def _scoring_rate(self, cell: Cell) -> float:
        """Return the seconds that scoring takes for each sample: as measured, or else from the baseline."""
        assert self.baseline
        looks = self._tuning.screenings.get(answers_key(cell.spec), {})
        if measured := [looks[size].seconds_per_sample for size in sorted(looks) if looks[size].seconds_per_sample]:
            return measured[-1] or 0
        if cell.id != self.baseline.id:
            return self._reference_rate() * (LLM_PASSES if _is_llm(cell.spec) else 1)
        # Its scores were cached, so this guesses from its speed.
        return self._worker_s() / 2000 + 3 / (self._tuning.trials[cell.id].speed or 1)


def _is_llm(spec: Spec) -> bool:
    return registry().workload(spec.use_case, spec.mode).is_llm


def _samples(data: DataSet) -> int:
    return data.samples
