"""Searches the candidates for the fastest one that keeps the model's quality, and has that one confirmed.

Each configuration gets one short trial. Those that could win are climbed to their best settings, and a candidate is
scored only when it is about to take the lead. The trials choose the winner, but none of its figures comes from them.
"""

import math
from collections.abc import Sequence

from veribench.core.analysis.quality.assessment import describe_quality
from veribench.core.analysis.ranking.gaps import MIN_WIN_PERCENT
from veribench.core.analysis.tuning.candidates import (
    SETTINGS,
    Configuration,
    answers_key,
    candidate_name,
    configurations,
    is_pruned,
    is_repairable,
    settings_of,
    tier,
    with_recipe,
)
from veribench.core.analysis.tuning.lab import MAX_LOSSY_VERDICTS, Lab, Notebook
from veribench.core.analysis.tuning.screening import describe_screening
from veribench.core.analysis.tuning.speed_limits import speed_limit
from veribench.core.common.notices import Fault
from veribench.core.schema import Cell, Quality
from veribench.core.schema.tuning import DropKind, Dropped, Trial, Tuning

CLOSE = 1.25  # Trials whose speeds differ by less than this factor do not say which is faster.
SETTINGS_GAIN = 2  # what better settings are taken to gain at most, unless they have gained more in this search
CPU_VARIANT_GAIN = 3  # the same for a variant such as compiling, over eager mode
CEILING_MARGIN = 1.5  # Winograd's convolutions and weights in the cache can pass a ceiling.
CACHE_HANDICAP = {"f16": 1, "q8_0": 1.03, "q4_0": 1.06}  # A coarser KV cache must gain more than noise.
CHALLENGERS = 3  # of one configuration
OTHER_CALIBRATIONS = ("percentile", "entropy")
MIN_INT8_SHARE = 0.5  # Below it, the cell would no longer be labelled int8.


def find_winner(candidates: Sequence[Cell], baseline: Cell, tuning: Tuning, lab: Lab) -> Cell | None:
    """Return the confirmed winner, or None if no candidate can be. Raise OutOfTime if confirming cannot be finished.

    `baseline` is the unoptimized cell whose trial `tuning` already holds.
    """
    while leader := Search(candidates, baseline, tuning, lab).run():
        trial, screening = tuning.trials[leader.id], lab.judge(leader)
        quality = screening.quality
        if quality and trial.is_lossy:
            tuning.verdicts[answers_key(leader.spec)] = quality
        if quality and quality.verdict in ("lost", "undecided"):
            if trial.is_lossy:  # The verdict holds for every candidate with the same answers.
                continue
            trial.rejection = "quality", _describe_verdict(quality)
        elif screening.failure:
            trial.rejection = "failed", screening.failure
        else:
            trial.rejection = ("budget", screening.breach) if screening.breach else lab.confirm(leader)
        if not trial.rejection:
            return leader
    return None


def _describe_verdict(quality: Quality) -> str:
    return f"on the held-out samples, its quality was {quality.verdict}: {describe_quality(quality)}"


class Search:
    """One pass over the candidates. It leaves why each did not win in `tuning.dropped`."""

    def __init__(self, candidates: Sequence[Cell], baseline: Cell, tuning: Tuning, lab: Lab) -> None:
        self._configurations = configurations(candidates)
        self._baseline = baseline
        self._tuning = tuning
        self._lab = lab
        self._notebook = Notebook(tuning, lab)
        self._leader: Cell | None = None
        self._settings_gain: float = SETTINGS_GAIN
        self._dropped: dict[str, Dropped] = {}
        self._lost: set[str] = set()  # the answers that have clearly lost, at any batch size
        self._to_repair: dict[str, Cell] = {}

    def run(self) -> Cell | None:
        """Return the best candidate that may still be confirmed."""
        waiting = sorted(
            self._configurations,
            key=lambda each: (tier(each.spec, self._baseline.spec), each.spec.precision_info.is_quantized),
        )
        try:
            while waiting:
                surveyed = self._survey(waiting)
                for configuration in sorted(surveyed, key=lambda each: self._merit(self._best(each)), reverse=True):
                    self._explore(configuration)
                while self._to_repair:
                    self._repair(self._to_repair.pop(next(iter(self._to_repair))))
        finally:
            self._tuning.dropped = list(self._dropped.values())
        return self._leader

    # Speed.

    def _survey(self, waiting: list[Configuration]) -> list[Configuration]:
        """Take configurations of one tier from `waiting`, and return those whose first trial ran.

        It stops halfway through the time that is left, so that some of them can be followed up.
        """
        surveyed: list[Configuration] = []
        current, halfway_s = tier(waiting[0].spec, self._baseline.spec), self._lab.seconds_to_search() / 2
        while waiting and tier(waiting[0].spec, self._baseline.spec) == current:
            if surveyed and 0 < self._lab.seconds_to_search() < halfway_s:
                break
            configuration = waiting.pop(0)
            if not self._is_ruled_out(configuration) and self._start(configuration):
                surveyed.append(configuration)
        return surveyed

    def _start(self, configuration: Configuration) -> bool:
        """Give a configuration its first trial, and return whether that ran."""
        cell = configuration.start(self._baseline.spec.batch_size)
        trial = self._notebook.trial(cell)
        if trial and trial.fault == Fault.OUT_OF_MEMORY:
            trial = self._notebook.trial(configuration.start(1))
        if not trial or trial.failure:
            self._drop_whole(configuration, *(("failed", trial.failure or "") if trial else ("no_time", "")))
        return bool(trial and not trial.failure)

    def _is_ruled_out(self, configuration: Configuration) -> bool:
        """Return whether what is already known shows that the configuration cannot win, and drop it if so."""
        spec, leading = configuration.spec, self._leading_speed()
        if (limit := self._speed_limit(configuration)) < leading:
            reason = f"the device's ceilings allow it at most {limit / leading:.0%} of the leader's speed"
            self._drop_whole(configuration, "ceiling", reason)
            return True
        eager = self._sibling(configuration, variant="eager")
        if eager and eager is not configuration and self._timed(eager) and not spec.variant_source:
            best = self._best(eager)
            if failure := self._trial(best).failure:
                self._drop_whole(configuration, "failed", failure)
                return True
            gain = CPU_VARIANT_GAIN * (self._settings_gain if len(self._timed(eager)) == 1 < len(eager.cells) else 1)
            if spec.device == "cpu" and not self._could_reach(best, gain):
                reason = f"{candidate_name(best.spec)} had only {self._speed(best) / leading:.0%} of the leader's speed"
                self._drop_whole(configuration, "slower", reason)
                return True
        return is_pruned(spec) and self._pruning_loses(configuration)

    def _sibling(self, configuration: Configuration, **fields: object) -> Configuration | None:
        """Return the configuration that differs from this one only in these fields."""
        key = configuration.spec.model_copy(update=fields).key_ignoring(*SETTINGS)
        return next((each for each in self._configurations if each.spec.key_ignoring(*SETTINGS) == key), None)

    def _pruning_loses(self, configuration: Configuration) -> bool:
        """Return whether the pruning alone loses the quality, which is tried once where that is cheapest."""
        baseline = self._baseline.spec
        plain = self._sibling(configuration, framework=baseline.framework, precision="fp32", calibration=None)
        if not plain or plain is configuration:
            return False
        cell = plain.start(baseline.batch_size)
        looked = self._notebook.screen(cell)
        if looked and looked[1] in ("lost", "unjudged"):
            self._drop_whole(configuration, "quality", f"pruning alone failed: {describe_screening(*looked)}")
            return True
        return False

    def _speed_limit(self, configuration: Configuration) -> float:
        """Return the most that the ceilings allow the configuration, with a margin that no trial has exceeded."""

        def limit(cell: Cell) -> float:
            baseline = self._baseline
            return speed_limit(cell.spec, baseline.spec, self._trial(baseline), self._tuning.ceilings) or math.inf

        timed = [self._baseline, *(cell for each in self._configurations for cell in self._timed(each))]
        margin = max(CEILING_MARGIN, *(CLOSE * self._speed(cell) / limit(cell) for cell in timed))
        return margin * max(map(limit, configuration.cells))

    def _explore(self, configuration: Configuration) -> None:
        """Climb to the configuration's best settings, as far as it could win, and let those challenge the leader."""
        first = self._best(configuration)
        if self._leader and self._could_reach(first, self._settings_gain):
            self._notebook.trial(configuration.nearest(settings_of(self._leader.spec)))
        if self._could_reach(self._best(configuration), SETTINGS_GAIN):
            self._climb(configuration, "batch_size", 2 if len(configuration.ladders["batch_size"]) > 4 else 1)
            gain = self._speed(self._best(configuration)) / self._speed(first)
            self._settings_gain = max(self._settings_gain, CLOSE * gain)
        has_server_settings = len(configuration.ladders["flash_attention"]) > 1  # which can gain far more than threads
        if self._could_reach(self._best(configuration), SETTINGS_GAIN if has_server_settings else CLOSE):
            for setting in SETTINGS:
                self._climb(configuration, setting, 1)
        ranked = sorted(self._timed(configuration), key=self._merit, reverse=True)
        for cell in ranked:
            trial = self._trial(cell)
            if trial.rejection:
                self._drop(cell, trial.rejection[0], f"it was not confirmed: {trial.rejection[1]}")
            elif trial.breach and (cell is ranked[0] or self._speed(cell) > self._speed(ranked[0])):
                self._drop(cell, "budget", trial.breach)
        challenges = 0
        for cell in (cell for cell in ranked if not (self._trial(cell).breach or self._trial(cell).failure)):
            if challenges == CHALLENGERS or (cell is not ranked[0] and not self._could_reach(cell, CLOSE)):
                break
            if not self._is_disqualified(cell):
                challenges += 1
                self._challenge(cell)

    def _climb(self, configuration: Configuration, setting: str, stride: int) -> None:
        """Move the best candidate down a setting's ladder for as long as that helps, or else up."""
        start = current = self._best(configuration)
        for steps in (-stride, stride):
            while (cell := configuration.step(current, setting, steps)) and self._is_better(cell, current):
                current = cell
            if current is not start:
                return

    def _is_better(self, cell: Cell, other: Cell) -> bool:
        if not self._notebook.trial(cell):
            self._drop(cell, "no_time", "")
            return False
        return self._merit(cell) > self._merit(other)

    def _challenge(self, cell: Cell) -> None:
        """Make the candidate the leader if it is faster and promises to keep the quality."""
        if self._leader:
            speed_up = self._speed(cell) / self._leading_speed()
            if 1 / CLOSE < speed_up < CLOSE:
                speed_up = self._notebook.live_speed_up(cell, self._leader) or speed_up
            # A tie stays with the leader, unless a smaller batch of the same model would cut its latency.
            is_same_model = answers_key(cell.spec) == answers_key(self._leader.spec)
            wins_a_tie = is_same_model and (cell.spec.batch_size or 0) < (self._leader.spec.batch_size or 0)
            if speed_up < 1 + MIN_WIN_PERCENT / 100 * (-1 if wins_a_tie else 1):
                self._drop_as_slower(cell, self._leader, speed_up)
                return
        if self._trial(cell).is_lossy and not self._passes_screening(cell):
            return
        if self._leader:
            self._drop_as_slower(self._leader, cell, 1 / speed_up)
        self._leader = cell
        self._lab.note_leader(cell)

    # Quality.

    def _is_disqualified(self, cell: Cell) -> bool:
        """Return whether an earlier look, verdict or confirmation rules the candidate out, and drop it if so."""
        verdict, verdicts = self._tuning.verdicts.get(answers_key(cell.spec)), self._tuning.verdicts
        trial = self._tuning.trials.get(cell.id, Trial(is_lossy=True))
        if answers_key(cell.spec, at_any_batch=True) in self._lost:
            return True
        if verdict and verdict.verdict in ("lost", "undecided"):
            self._drop_for_quality(cell, _describe_verdict(verdict))
            self._note_for_repair(cell)
        elif trial.rejection:
            self._drop(cell, trial.rejection[0], f"it was not confirmed: {trial.rejection[1]}")
        elif trial.is_lossy and not verdict and len(verdicts) >= MAX_LOSSY_VERDICTS:
            reason = f"the held-out samples have judged {len(verdicts)} others, and one more might pass by luck"
            self._drop_for_quality(cell, reason)
        elif trial.is_lossy and self._notebook.screenings(cell):
            return not self._passes_screening(cell)
        else:
            return False
        return True

    def _passes_screening(self, cell: Cell) -> bool:
        """Return whether the search's samples promise that the candidate keeps the quality, and drop it if not."""
        if answers_key(cell.spec) in self._tuning.verdicts:
            return True
        if not (looked := self._notebook.screen(cell)):
            self._drop(cell, "no_time", "its quality was not scored")
            return False
        if looked[1] == "promising":
            return True
        self._drop_for_quality(cell, describe_screening(*looked))
        if looked[1] != "unjudged":
            self._note_for_repair(cell)
        if looked[1] != "doubtful":
            self._lost.add(answers_key(cell.spec, at_any_batch=True))
        return False

    def _note_for_repair(self, cell: Cell) -> None:
        spec = cell.spec
        is_ours = any(cell.id == each.id for configuration in self._configurations for each in configuration.cells)
        if self._tuning.may_repair and is_repairable(spec) and is_ours:
            self._to_repair.setdefault(answers_key(spec), cell)

    def _repair(self, cell: Cell) -> None:
        """Try other calibrations of an int8 candidate, and then leave out more and more of the layers that harm it."""
        if self._speed(cell) <= self._leading_speed() or len(self._tuning.verdicts) >= MAX_LOSSY_VERDICTS:
            return
        calibrated = [cell, *(with_recipe(cell, name, calibration_method=name) for name in OTHER_CALIBRATIONS)]
        if any(map(self._ends_repair, calibrated[1:])):
            return
        best = min(calibrated, key=lambda each: self._first_loss(each) * (1 if each is cell else CLOSE))
        quality = self._tuning.verdicts.get(answers_key(best.spec)) or self._notebook.screenings(best)[-1].quality
        assert quality
        # A loss grows no faster than the outputs' squared error, and half the limit leaves room for its interval.
        wanted = min(0.6, quality.limit / 2 / max(quality.loss or 0, 1e-9))
        steps = self._notebook.repair_steps(best, wanted)
        if steps is None:
            name = f"a repair of {candidate_name(cell.spec)}"
            self._dropped[name] = Dropped(name=name, kind="no_time", reason="")
            return
        for step in [step for step in steps if step.error_share <= 2 * wanted] or steps[-1:]:
            name = f"{len(step.operators)}-in-float"
            if self._ends_repair(with_recipe(best, name, exclude_operators=step.operators)):
                return

    def _ends_repair(self, cell: Cell) -> bool:
        """Try a changed recipe, and return whether it keeps the quality, or shows that no later one could win."""
        if self._is_disqualified(cell) or not self._passes_screening(cell):
            return False
        trial = self._notebook.trial(cell)
        if not trial:
            self._drop(cell, "no_time", "")
        elif trial.failure or trial.breach:
            self._drop(cell, "failed" if trial.failure else "budget", trial.failure or trial.breach or "")
        elif (trial.int8_share or 0) < MIN_INT8_SHARE:
            self._drop(cell, "quality", f"only {trial.int8_share or 0:.0%} of its multiply-adds would stay in int8")
        else:
            self._challenge(cell)
        return True

    def _first_loss(self, cell: Cell) -> float:
        """Return the candidate's loss on the smallest draw, which all were scored on, or infinity if it has none."""
        qualities = (screening.quality for screening in self._notebook.screenings(cell))
        return next((max(0, quality.loss) for quality in qualities if quality and quality.loss is not None), math.inf)

    # What is known so far.

    def _trial(self, cell: Cell) -> Trial:
        return self._tuning.trials[cell.id]

    def _timed(self, configuration: Configuration) -> list[Cell]:
        return [cell for cell in configuration.cells if cell.id in self._tuning.trials]

    def _best(self, configuration: Configuration) -> Cell:
        return max(self._timed(configuration), key=self._merit)

    def _merit(self, cell: Cell) -> tuple[bool, float, float]:
        """Return a sort key by which the fastest within the budget is the largest, and then the nearest to it."""
        trial = self._trial(cell)
        speed = self._speed(cell) / CACHE_HANDICAP[cell.spec.kv_cache]
        return not (trial.failure or trial.rejection), -max(1, trial.budget_use), speed

    def _speed(self, cell: Cell) -> float:
        return self._trial(cell).speed or 0

    def _leading_speed(self) -> float:
        return self._speed(self._leader) if self._leader else 0

    def _could_reach(self, cell: Cell, gain: float) -> bool:
        return gain * self._speed(cell) > self._leading_speed()

    def _drop(self, cell: Cell, kind: DropKind, reason: str, key: str | None = None) -> None:
        figure = self._tuning.trials.get(cell.id, Trial()).figure
        dropped = Dropped(name=candidate_name(cell.spec), kind=kind, reason=reason, figure=figure)
        self._dropped.setdefault(key or cell.id, dropped)

    def _drop_for_quality(self, cell: Cell, reason: str) -> None:
        self._drop(cell, "quality", reason, answers_key(cell.spec))

    def _drop_as_slower(self, cell: Cell, rival: Cell, ratio: float) -> None:
        self._drop(cell, "slower", f"it had {ratio:.0%} of the speed of {candidate_name(rival.spec)}")

    def _drop_whole(self, configuration: Configuration, kind: DropKind, reason: str) -> None:
        name = candidate_name(configuration.spec, with_settings=False)
        self._dropped[name] = Dropped(name=name, kind=kind, reason=reason)
