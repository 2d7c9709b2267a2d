"""Made-up runs and pairs with known truth. `python tests/simulate.py` prints the gate's error rates."""

import json
import math
import random
from pathlib import Path
from statistics import median

from veribench.core.analysis.gate.history_steps import change_points
from veribench.core.analysis.gate.live_pairs import judge_pairs
from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.analysis.ranking.gaps import (
    ALPHA_BEFORE_PAIRS,
    analyse_duel,
    gap_from_rounds,
    pairs_for_next_analysis,
)
from veribench.core.analysis.sequential import SequentialTest
from veribench.core.schema import HistoryEntry, Result, Round, Run, System
from veribench.core.schema.run import Duel

NOISE = json.loads((Path(__file__).parent / "data" / "noise.json").read_text())
CELLS = 20


def result(name, medians, controls=None, **fields):
    """Without `controls`, the machine is steady."""
    controls = controls or [5] * len(medians)
    rounds = [Round(samples_ms=[median], control_ms=control) for median, control in zip(medians, controls, strict=True)]
    return Result(**{"id": name, "status": "PASS", "batch_size": 1, "workload": "w", "rounds": rounds} | fields)


def run(*results, run_id="run", **fields):
    return Run(**{"run_id": run_id, "system": System(machine="m"), "results": list(results)} | fields)


def entries(stored, day):
    time = f"2026-01-01T{day:06}"
    shared = {"run_id": f"day{day}", "time": time, "machine": stored.system.machine, "system": stored.system}
    return [HistoryEntry(**dict(each), **shared) for each in stored.results]


def recorded(rng, cell):
    return rng.choices(NOISE["solo"], k=3)


def recorded_in_a_row(rng, cell):
    start = rng.randrange(len(NOISE["solo"]) - 2)
    return NOISE["solo"][start : start + 3]


def gaussian(*sigmas):
    """The last sigma holds for all the remaining cells."""
    return lambda rng, cell: [30 * math.exp(rng.gauss(0, sigmas[min(cell, len(sigmas) - 1)])) for _ in range(3)]


def comparisons(noise, trials, slowdown=1.0, run_sigma=0.0, earlier=0, cells=CELLS, control_sigma=0.01, share_seen=1):
    """The last cell is the one that slows down. The control sees that share of a run's drift, or is missing for 0."""
    rng, control_rng = random.Random(0), random.Random(1)

    def controls(mood):
        return [
            5 * mood**share_seen * math.exp(control_rng.gauss(0, control_sigma)) if share_seen else None
            for _ in range(3)
        ]

    def draw(factor=1.0):
        mood = math.exp(rng.gauss(0, run_sigma))
        factors = [mood] * (cells - 1) + [mood * factor]
        return run(*(result(f"c{i}", [ms * f for ms in noise(rng, i)], controls(mood)) for i, f in enumerate(factors)))

    for _ in range(trials):
        history = [entry for day in range(earlier) for entry in entries(draw(), day)]
        yield compare_runs(draw(), draw(slowdown), GateSettings(), history)


def alarms(noise, trials, **options):
    return sum(each.exit_code(strict=False) == 1 for each in comparisons(noise, trials, **options)) / trials


def called(verdict, noise, trials, slowdown, **options):
    return sum(each.cells[-1].verdict == verdict for each in comparisons(noise, trials, slowdown, **options)) / trials


def live_pairs(verdict, trials, slowdown, spread=1.0):
    """Recorded pairs, drawn at random and stopped early as the real thing is. `spread` scales their noise."""
    rng, schedule, side, hits = random.Random(0), SequentialTest(), result("c", [30]), 0
    for _ in range(trials):
        pairs = []
        for look in schedule.analysis_points:
            while len(pairs) < look:
                a, b = rng.sample(rng.choice(NOISE["paired"]), 2)
                pairs.append([({"": x}, {"": x * (y / x) ** spread * slowdown}) for x, y in zip(a, b, strict=True)])
            if (found := judge_pairs(side, side, pairs, GateSettings(), schedule).verdict) != "inconclusive":
                break
        hits += found == verdict
    return hits / trials


def settled(outcome, trials, slowdown):
    """Recorded rounds, and then recorded pairs for as long as --settle would take them. The second cell is slowed."""
    rng, hits = random.Random(0), 0
    for _ in range(trials):
        speeds = ([-math.log(ms * factor) for ms in recorded(rng, 0)] for factor in (1, slowdown))
        duel = Duel(first="a", second="b", metric="m", outcome=gap_from_rounds(*speeds, ALPHA_BEFORE_PAIRS).outcome)
        while duel.outcome == "too_close" and (wanted := pairs_for_next_analysis(duel)) <= 11:
            while len(duel.log_ratios) < wanted:
                a, b = rng.sample(rng.choice(NOISE["paired"]), 2)
                duel.log_ratios.append(median(math.log(slowdown * y / x) for x, y in zip(a, b, strict=True)))
            duel = analyse_duel(duel)
        hits += duel.outcome in outcome
    return hits / trials


def steps_found(noise, trials, slowdown):
    """In 40 runs, with the change at run 25: the share with just that step, or with any if there is none."""
    rng, hits = random.Random(0), 0
    for _ in range(trials):
        logs = [sum(map(math.log, noise(rng, 0))) / 3 + math.log(slowdown) * (day >= 25) for day in range(40)]
        found = change_points(logs, 5)
        hits += bool(found) if slowdown == 1 else len(found) == 1 and abs(found[0] - 25) <= 2
    return hits / trials


MIXED = gaussian(0.15, 0.15, 0.01)
# Name: the rate as a function of the number of trials, and its lowest and highest acceptable values.
TARGETS = {
    "recorded noise, no change: exit 1": (lambda n: alarms(recorded, n), 0, 0.05),
    "recorded noise, one cell twice as slow: caught": (lambda n: called("slower", recorded, n, 2), 0.9, 1),
    "1% noise, one cell 10% slower: caught": (lambda n: called("slower", gaussian(0.01), n, 1.1), 0.95, 1),
    "18 quiet cells and 2 noisy, no change: exit 1": (lambda n: alarms(MIXED, n), 0, 0.05),
    "18 quiet cells and 2 noisy, 10% in a quiet one: caught": (lambda n: called("slower", MIXED, n, 1.1), 0.9, 1),
    "10% slower called same, recorded noise": (lambda n: called("same", recorded, n, 1.1), 0, 0.05),
    "10% slower called same, 3% noise": (lambda n: called("same", gaussian(0.03), n, 1.1), 0, 0.05),
    "10% slower called same, 30% noise": (lambda n: called("same", gaussian(0.3), n, 1.1), 0, 0.05),
    "10% slower called same, the one noisy cell": (
        lambda n: called("same", gaussian(*[0.01] * (CELLS - 1), 0.15), n, 1.1),
        0,
        0.05,
    ),
    "whole runs shift by 5%, 10 earlier runs: exit 1": (
        lambda n: alarms(gaussian(0.01), n // 2, run_sigma=0.05, earlier=10),
        0,
        0.05,
    ),
    **{
        f"whole runs shift by 5%, {name}: exit 1": (
            lambda n, options=options: alarms(gaussian(0.01), n, run_sigma=0.05, **options),
            0,
            0.05,
        )
        for name, options in {
            "no history": {},
            "no history, one cell": {"cells": 1},
            "no history, one cell, a control with 5% noise": {"cells": 1, "control_sigma": 0.05},
            "no history, one cell, a control that sees half of it": {"cells": 1, "share_seen": 0.5},
            "no history and no control": {"share_seen": 0},
            "one cell, 2 earlier runs and no control": {"cells": 1, "share_seen": 0, "earlier": 2},
            "one cell, 4 earlier runs and no control": {"cells": 1, "share_seen": 0, "earlier": 4},
        }.items()
    },
    "1% noise, a run of one cell, 10% slower: caught": (
        lambda n: called("slower", gaussian(0.01), n, 1.1, cells=1),
        0.9,
        1,
    ),
    "1% noise, 10 earlier runs, 10% slower: caught": (
        lambda n: called("slower", gaussian(0.01), n // 4, 1.1, earlier=10),
        0.95,
        1,
    ),
    "recorded pairs, no change: slower": (lambda n: live_pairs("slower", n, 1), 0, 0.05),
    "recorded pairs at 5 times the noise, no change: slower": (lambda n: live_pairs("slower", n, 1, 5), 0, 0.05),
    "recorded pairs, 10% slower: caught": (lambda n: live_pairs("slower", n, 1.1), 0.9, 1),
    "settling equal cells: a winner": (lambda n: settled(("faster", "slower"), n, 1), 0, 0.05),
    "settling, 10% more work: it loses": (lambda n: settled(("faster",), n, 1.1), 0.9, 1),
    "history of recorded noise, no change: a step": (lambda n: steps_found(recorded, n, 1), 0, 0.05),
    "history of 2% noise, 10% slower: found": (lambda n: steps_found(gaussian(0.02), n, 1.1), 0.95, 1),
    "history of recorded noise, 50% slower: found": (lambda n: steps_found(recorded, n, 1.5), 0.9, 1),
}

if __name__ == "__main__":
    for name, (rate, _, _) in TARGETS.items():
        print(f"{rate(2000):7.1%}  {name}", flush=True)
    print(f"{alarms(recorded_in_a_row, 2000):7.1%}  recorded noise, a cell's rounds in a row, no change: exit 1")
