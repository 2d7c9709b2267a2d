"""The search of --tune, on candidates whose true speeds and losses are known."""

import math

from veribench.core.analysis.quality.losses import share_lost
from veribench.core.analysis.tuning.screening import outlook
from veribench.core.schema.profile import Ceilings, Work
from veribench.core.schema.tuning import RepairStep, Screening

import numpy as np
from simulated_lab import SimulatedLab, accuracy, agreement, candidate, counted, falsely_kept_share

# Each configuration's best speed, and the batch size at which it has that.
PEAKS = {
    ("pytorch", "fp32"): (100, 8),
    ("pytorch", "int8_dynamic"): (150, 8),
    ("onnx", "fp32"): (160, 1),
    ("onnx", "int8"): (420, 2),
    ("onnx", "int8_dynamic"): (380, 1),
    ("openvino", "fp32"): (170, 8),
    ("openvino", "int8"): (470, 32),
}
SPACE = [
    candidate(*kind, batch_size, threads=threads)
    for kind in PEAKS
    for batch_size in (1, 2, 4, 8, 16, 32, 64)
    for threads in (1, 2, None)
]


def speed(spec):
    peak, best_batch = PEAKS[spec.framework, spec.precision]
    return peak * 0.87 ** abs(math.log2(spec.batch_size / best_batch)) * {1: 0.4, 2: 0.7, None: 1}[spec.threads]


def test_a_noisy_search_finds_the_best_of_147_candidates_in_a_few_trials():
    labs = [SimulatedLab(speed, noise=0.05, seed=seed) for seed in range(20)]
    assert sum(speed(lab.find(SPACE).spec) == 470 for lab in labs) >= 17
    assert max(len(lab.tuning.trials) for lab in labs) < len(SPACE) / 4
    assert not any(key.startswith("pytorch") for lab in labs for key in lab.scored), "it could never have won"


def test_of_two_batch_sizes_that_tie_the_smaller_wins():
    for gain, batch_size in ((1.01, 8), (1.04, 16)):
        lab = SimulatedLab(lambda spec, gain=gain: {4: 80, 8: 100, 16: 100 * gain}[spec.batch_size])
        assert lab.find([candidate(batch_size=size) for size in (4, 8, 16)]).spec.batch_size == batch_size


def test_the_winner_is_the_fastest_within_the_budget():
    lab = SimulatedLab(speed)
    lab.latency_limit = 4
    within = [cell for cell in SPACE if 1000 * cell.spec.batch_size / speed(cell.spec) <= 4]
    assert lab.find(SPACE) == max(within, key=lambda cell: speed(cell.spec)) == candidate("onnx", "int8_dynamic", 1)
    lab = SimulatedLab(speed)
    lab.latency_limit = 0.1
    assert lab.find(SPACE) is None
    assert set(lab.dropped().values()) == {"budget"}


def test_scoring_stops_at_the_first_look_that_shows_a_clear_loss():
    lab = SimulatedLab(speed, lambda spec: 30 if spec.framework == "openvino" else 0)
    lab.tuning.may_repair = False
    assert lab.find(SPACE) == candidate("onnx", "int8", 2)
    assert [samples for key, samples in lab.scored.items() if key.startswith("openvino")] == [125]
    assert [kind for name, kind in lab.dropped().items() if name.startswith("openvino int8")] == ["quality"]


def test_several_looks_drop_a_candidate_on_the_limit_no_more_often_than_one_would():
    sizes = (500, 2000, 8000)
    flips = np.random.default_rng(0).binomial(np.diff([0, *sizes]), 0.01, (2000, len(sizes))).cumsum(axis=1)
    looks = [[Screening(quality=counted(share_lost, *look)) for look in zip(row, sizes, strict=True)] for row in flips]
    lost = sum(any(outlook(look, len(sizes), 1, False) == "lost" for look in each) for each in looks)
    at_one_look = sum(each[0].quality.verdict == "lost" for each in looks)
    assert 0 < lost <= at_one_look < sum(any(look.quality.verdict == "lost" for look in each) for each in looks) / 2


def test_the_best_of_30_candidates_just_past_the_limit_is_seldom_kept():
    assert falsely_kept_share(accuracy, 40) <= 0.05
    assert falsely_kept_share(accuracy, 10, points=0) == 1


def test_the_held_out_samples_judge_only_two_lossy_candidates():
    lab = SimulatedLab(speed)
    lab.judge = lambda cell: Screening(quality=agreement(lab.rng, 9, 2000) if cell.spec.is_int8 else None)
    assert lab.find(SPACE) == candidate("openvino", "fp32", 8)
    assert len(lab.tuning.verdicts) == 2
    assert any("by luck" in each.reason for each in lab.tuning.dropped)


def test_an_exact_candidate_that_is_undecided_does_not_take_the_baseline_with_it():
    fastest = candidate(flash_attention="off")
    lab = SimulatedLab(lambda spec: 200 if spec == fastest.spec else 100)
    lab.judge = lambda cell: Screening(quality=agreement(lab.rng, 0, 10) if cell == fastest else None)
    assert lab.find([fastest, candidate(flash_attention="on")]) == candidate(flash_attention="on")
    assert list(lab.dropped().values()) == ["quality"]


def test_int8_is_repaired_with_the_fewest_operators_that_keep_the_quality():
    def loss(spec):
        left_out = (spec.runtime and spec.runtime.exclude_operators) or []
        return 0 if "bad" in left_out else 40

    lab = SimulatedLab(speed, loss)
    sets = [(["harmless"], 0.02), (["bad", "harmless"], 0.002), (["bad", "harmless", "more"], 0.001)]
    lab.repair_steps = [RepairStep(operators=operators, error_share=share) for operators, share in sets]
    winner = lab.find([cell for cell in SPACE if cell.spec.framework == "openvino"])
    assert (winner.spec.runtime.exclude_operators, winner.spec.batch_size) == (["bad", "harmless"], 32)
    order = [step[1].rpartition("/")[2] for step in lab.steps if step[0] == "screen" and step[2] == 125]
    assert order[1:3] == ["options=percentile", "options=entropy"]


def test_what_the_ceilings_rule_out_is_never_built():
    compiled = candidate(variant="compile")
    space = [candidate(), compiled, candidate("onnx", "int8")]
    for gflops, is_tried in ((120, False), (400, True)):
        lab = SimulatedLab(lambda spec: 280 if spec.is_int8 else 100)
        lab.tuning.ceilings = Ceilings(gflops={"fp32": gflops}, gb_per_s=10)
        lab.find(space, work=Work(gflop={"fp32": 1}))
        assert (compiled.id in lab.tuning.trials, "ceiling" in lab.dropped().values()) == (is_tried, not is_tried)


def test_a_search_without_time_names_what_is_left_and_resumes_without_repeating_a_step():
    lab = SimulatedLab(speed, seconds=4)
    assert lab.find(SPACE).spec.precision == "fp32"
    assert lab.dropped()["openvino int8"] == "no_time"
    lab.seconds = math.inf
    assert speed(lab.find(SPACE).spec) == 470
    steps = [step for step in lab.steps if step[0] in ("time", "screen")]
    assert len(steps) == len(set(steps))
    assert "no_time" not in lab.dropped().values()


def test_a_leader_that_fails_its_fresh_rounds_gives_way_to_the_next():
    lab = SimulatedLab(speed)
    lab.fails_when_confirmed = lambda spec: spec.batch_size == 32
    assert lab.find(SPACE) == candidate("onnx", "int8", 2)
    assert lab.dropped()["openvino int8 b32"] == "failed"
