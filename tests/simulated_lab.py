"""A lab for --tune's search whose candidates have known speeds and losses, on a fake clock."""

import functools
import math
from collections import Counter

from veribench.core.analysis.quality.losses import mean_loss, net_share_lost, share_lost
from veribench.core.analysis.tuning.candidates import answers_key
from veribench.core.analysis.tuning.search import find_winner
from veribench.core.common.errors import OutOfTime
from veribench.core.schema import Cell, DataSet, Quality, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.core.schema.tuning import Screening, Trial, Tuning

import numpy as np

CALIBRATION = DataSet(path="data", kind="text", rows=3000, samples=64, digest="")


def candidate(framework="pytorch", precision="fp32", batch_size=4, **fields):
    calibration = CALIBRATION if precision == "int8" else None
    spec = Spec(framework=framework, precision=precision, batch_size=batch_size, calibration=calibration, **fields)
    return Cell(id=cell_id(spec), spec=spec)


def quality_of(loss, limit=1):
    verdict = loss.verdict(limit)
    needed = loss.samples_needed(limit) if verdict == "undecided" and loss.points < limit else None
    fields = {"loss": loss.points, "interval": loss.interval, "samples": loss.samples, "samples_needed": needed}
    return Quality(verdict=verdict, limit=limit, reference="fp32", measure="accuracy_percent", data="data", **fields)


@functools.cache
def counted(loss_of, *counts):
    return quality_of(loss_of(*counts))


def agreement(rng, points, samples):
    return counted(share_lost, rng.binomial(samples, points / 100), samples)


def accuracy(rng, points, samples):
    """Besides the loss, half a percent of the answers flip each way."""
    to_wrong, to_right, _ = rng.multinomial(samples, [0.005 + points / 100, 0.005, 0.99 - points / 100])
    return counted(net_share_lost, to_wrong, to_right, samples)


def rare_failures(rng, points, samples):
    """A mean, of which half the loss comes from the few samples that fail completely."""
    losses = rng.exponential(points / 2, samples) + 100 * (rng.random(samples) < points / 200)
    return quality_of(mean_loss(losses.tolist()))


class SimulatedLab:
    """`speed` and `loss` give a spec's true figures. Each step takes a second, and is noted in `steps`."""

    def __init__(self, speed, loss=lambda spec: 0, measure=agreement, seed=0, noise=0.0, seconds=math.inf):
        self.speed, self.loss, self.measure, self.noise, self.seconds = speed, loss, measure, noise, seconds
        self.rng = np.random.default_rng(seed)
        self.steps = []
        self.scored = Counter()
        self.repair_steps = []
        self.latency_limit = math.inf
        self.fails_when_confirmed = lambda spec: False
        draws = [CALIBRATION.model_copy(update={"samples": samples}) for samples in (125, 500)]
        self.tuning = Tuning(search_data=draws, final_samples=2000, fewest_final_samples=390, may_repair=True)

    def find(self, candidates, **baseline_trial):
        baseline = candidate()
        if baseline.id not in self.tuning.trials:
            self.tuning.trials[baseline.id] = self.time(baseline).model_copy(update=baseline_trial)
        return find_winner(candidates, baseline, self.tuning, self)

    def dropped(self):
        return {each.name: each.kind for each in self.tuning.dropped}

    def _step(self, *what):
        if self.seconds < 1:
            raise OutOfTime
        self.seconds -= 1
        self.steps.append(what)

    def seconds_to_search(self):
        return self.seconds

    def note_leader(self, cell):
        pass

    def time(self, cell):
        self._step("time", cell.id)
        speed = self.speed(cell.spec) * math.exp(self.rng.normal(0, self.noise))
        use = 1000 * cell.spec.batch_size / speed / self.latency_limit
        budget = {"budget_use": use, "breach": "too slow"} if use > 1 else {}
        return Trial(speed=speed, is_lossy=cell.spec.precision != "fp32", int8_share=0.9, **budget)

    def live_pair(self, first, second):
        self._step("pair", first.id, second.id)
        return math.log(self.speed(first.spec) / self.speed(second.spec)) + self.rng.normal(0, self.noise / 3)

    def screen(self, cell, data):
        self._step("screen", cell.id, data.samples)
        self.scored[answers_key(cell.spec)] += data.samples
        return Screening(quality=self.measure(self.rng, self.loss(cell.spec), data.samples))

    def plan_repair(self, cell, error_share):
        self._step("repair", cell.id)
        return self.repair_steps

    def judge(self, cell):
        self.steps.append(("judge", cell.id))
        if cell.spec.precision == "fp32":
            return Screening()
        return Screening(quality=self.measure(self.rng, self.loss(cell.spec), self.tuning.final_samples))

    def confirm(self, cell):
        return ("failed", "it crashed") if self.fails_when_confirmed(cell.spec) else None


def falsely_kept_share(measure, searches, points=1.02):
    """Return how often a search ends in a lossy winner, among 30 candidates that each lose just past the limit."""
    cells = [candidate(), *(candidate(f"runtime{number}", "int8_dynamic") for number in range(30))]

    def speed(spec):
        return 200 + 60 * int(spec.framework.removeprefix("runtime")) if spec.precision != "fp32" else 100

    labs = (SimulatedLab(speed, lambda spec: points, measure, seed) for seed in range(searches))
    return sum(lab.find(cells).spec.precision != "fp32" for lab in labs) / searches
