"""The verdict on quality, by seeded simulation, and each measure against figures worked out by hand."""

import math

from veribench.core.analysis.quality.assessment import assess
from veribench.core.analysis.quality.losses import mean_loss, net_share_lost, share_lost
from veribench.core.schema import Spec
from veribench.core.schema.scores import Scores, write_row

import numpy as np
import pytest
from scipy import signal, stats

JUST_PAST = 1.01  # points, where the limit is 1


@pytest.mark.parametrize("samples", [100, 400, 2000, 10_000])
def test_disagreement_just_past_the_limit_is_rarely_kept(samples):
    kept = [flips for flips in range(samples // 50) if share_lost(flips, samples).verdict(1) == "kept"]
    assert stats.binom.pmf(kept, samples, JUST_PAST / 100).sum() <= 0.05


@pytest.mark.parametrize("samples", [100, 400, 2000])
@pytest.mark.parametrize("to_right", [0, 0.002, 0.03])
def test_a_loss_of_accuracy_just_past_the_limit_is_rarely_kept(samples, to_right):
    to_wrong = to_right + JUST_PAST / 100
    draws = np.random.default_rng(0).multinomial(samples, [to_wrong, to_right, 1 - to_wrong - to_right], 2000)
    outcomes, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    kept = [net_share_lost(int(wrong), int(right), samples).verdict(1) == "kept" for wrong, right in outcomes]
    assert counts[kept].sum() / len(draws) <= 0.05


LOSSES_OF_ROWS = {
    "alike": lambda rng, n: rng.normal(JUST_PAST, 0.2, n),
    "skewed": lambda rng, n: rng.lognormal(math.log(JUST_PAST) - 1.5**2 / 2, 1.5, n),
    "exact but for rare wrecks": lambda rng, n: 100.0 * (rng.random(n) < JUST_PAST / 100),
}


@pytest.mark.parametrize("samples", [50, 400, 2000])
@pytest.mark.parametrize("kind", LOSSES_OF_ROWS)
def test_a_mean_loss_just_past_the_limit_is_rarely_kept(samples, kind):
    rng = np.random.default_rng(0)
    verdicts = [mean_loss(LOSSES_OF_ROWS[kind](rng, samples).tolist()).verdict(1) for _ in range(400)]
    assert verdicts.count("kept") / len(verdicts) <= 0.05


def perplexity_verdict(changes, distinct_share=1):
    """`changes`: of each window's perplexity, in percent."""
    wanted = np.full(len(changes), 3.0)
    return assessed("language", [(-1, wanted + changes / 100, wanted)], distinct_share=distinct_share).quality


@pytest.mark.parametrize(("windows", "correlation"), [(2, 0), (10, 0), (200, 0), (200, 0.8)])
def test_a_perplexity_just_past_the_limit_is_rarely_kept(windows, correlation):
    draws = signal.lfilter([1], [1, -correlation], np.random.default_rng(0).normal(0, 3, (300, windows))) + JUST_PAST
    assert np.mean([perplexity_verdict(each).verdict == "kept" for each in draws]) <= 0.05


def test_a_few_windows_prove_a_steady_perplexity_unless_they_are_duplicates():
    changes = np.random.default_rng(0).normal(0, 0.15, 9)
    assert (perplexity_verdict(changes).verdict, perplexity_verdict(changes).samples) == ("kept", 9)
    assert [perplexity_verdict(np.tile(changes * 4, 25), share).verdict for share in (1, 1 / 25)] == [
        "kept",
        "undecided",
    ]


def test_outputs_within_rounding_are_kept_however_few_the_samples():
    wanted = np.random.default_rng(0).normal(size=(3, 5))
    for kind in ("classes", "embedding", "forward"):
        for error, verdict in [(1e-5, "kept"), (1e-2, "undecided")]:
            rows = [(-1, row + error * np.sign(row), row) for row in wanted]
            assert assessed(kind, rows).quality.verdict == verdict
    assert assessed("speech", [(-1, word, word) for word in ("go", "home")]).quality.verdict == "undecided"


def test_a_small_loss_is_kept_a_large_one_lost_and_the_suggested_samples_decide_the_rest():
    assert [net_share_lost(*counts).verdict(1) for counts in [(6, 4, 2000), (80, 10, 2000)]] == ["kept", "lost"]
    loss = net_share_lost(2, 1, 200)
    assert loss.verdict(1) == "undecided"
    times = math.ceil(loss.samples_needed(1) / 200)
    assert [net_share_lost(2 * n, n, 200 * n).verdict(1) for n in (times // 2, times)] == ["undecided", "kept"]


def assessed(kind, rows, classes=([], []), **facts):
    """`rows`: each sample's right answer, this cell's output and the reference's."""
    scores = []
    for side, names in enumerate(classes, 1):
        with open(f"{side}.npys", "wb") as file:
            for row in rows:
                write_row(file, [np.array(row[0]), np.array(row[side])])
        scores.append(Scores(kind=kind, file=f"{side}.npys", classes=names, **facts))
    return assess(Spec(), *scores, "theirs")


def test_equal_accuracy_does_not_hide_flips():
    cat, dog = [math.log(3), 0.0], [0.0, math.log(3)]
    rows = [(0, cat, cat)] * 20 + [(1, dog, dog)] * 14 + [(0, dog, cat)] * 3 + [(1, dog, cat)] * 3
    found = assessed("classes", rows, [["cat", "dog"]] * 2)
    divergence = 6 / 40 * (0.75 - 0.25) * math.log(3)
    assert found.metrics == pytest.approx(
        {"accuracy_percent": 92.5, "accuracy_points_lost": 0, "agreement_percent": 85, "kl_divergence": divergence}
        | {"flips_to_wrong": 3, "flips_to_right": 3}
    )
    assert (found.quality.verdict, found.quality.flips) == ("undecided", {"cat -> dog": 6})


def test_accuracy_is_not_used_when_the_reference_is_no_better_than_chance():
    rows = [(n % 2, [n % 4 > 1, 0.5], [n % 4 < 2, 0.5]) for n in range(100)]
    found = assessed("classes", rows)
    assert (found.quality.measure, found.quality.verdict) == ("agreement_percent", "lost")
    assert [warning.kind for warning in found.warnings] == ["no better than chance"]
    agreeing = [(n % 2, [2 * (n % 4 > 1), 0.5], [n % 4 > 1, 0.5]) for n in range(1000)]
    assert assessed("classes", agreeing).quality.verdict == "undecided"


def test_embeddings_are_compared_by_angle():
    def at(degrees):
        return [math.cos(math.radians(degrees)), math.sin(math.radians(degrees))]

    found = assessed("embedding", [(-1, at(0), at(0)), (-1, at(10), at(10)), (-1, at(-30), at(30))])
    assert found.metrics == pytest.approx(
        {"embedding_cosine": 2.5 / 3, "embedding_cosine_worst": 0.5, "neighbours_kept_percent": 200 / 3}
    )


def test_a_box_is_found_again_only_with_its_class_and_only_once():
    box, moved, far = [0.0, 0, 0, 1, 1], [0.0, 0, 0, 1, 0.8], [0.0, 2, 2, 3, 3]
    found = assessed("detection", [(-1, [moved], [box, box]), (-1, [[1.0, 0, 0, 1, 1], far], [box, far])])
    assert found.metrics == {"boxes_found_percent": 50, "extra_boxes": 1}


def test_word_errors_are_weighed_by_words_and_rows_by_their_own_size():
    found = assessed("speech", [("a b c d e f", "a b c d e f", "a b c d e f"), ("go home", "no", "Go home!")])
    assert (found.metrics["word_error_percent"], found.quality.loss) == (25, 25)
    rows = [(-1, [3.0, 4 + error], [3.0, 4]) for error in (0, 0.5)] + [(-1, [4.0, 5], [4.0, 3])]
    metrics = assessed("forward", rows).metrics
    assert (metrics["row_error_median"], metrics["row_error_worst"]) == pytest.approx((0.1, 0.4))


def test_a_constant_reference_proves_nothing():
    quality = assessed("forward", [(-1, [1.0, 2], [1.0, 2])] * 1000).quality
    assert (quality.verdict, "proves nothing" in quality.why_undecided) == ("undecided", True)


@pytest.mark.parametrize("offsets", [[0.0], [290.0], [290.0, 1013.0, -40.0]])
@pytest.mark.parametrize(("error", "verdict"), [(None, "lost"), (0.5, "lost"), (0.005, "kept")])
def test_an_offset_that_all_rows_share_does_not_hide_an_error(offsets, error, verdict):
    rng = np.random.default_rng(0)
    wanted = offsets + rng.standard_normal((1000, len(offsets)))
    got = np.tile(offsets, (1000, 1)) if error is None else wanted + error * rng.standard_normal(wanted.shape)
    assert assessed("forward", [(-1, *pair) for pair in zip(got, wanted, strict=True)]).quality.verdict == verdict


def test_classes_are_paired_by_name_in_any_spelling():
    rows = [(n % 3, np.eye(3)[(n + 1) % 3], np.eye(3)[n % 3]) for n in range(600)]
    theirs = ["t-shirt", "bag", "ankle_boot"]
    found = assessed("classes", rows, [["Ankle boot", "T-Shirt", "Bag"], theirs])
    assert (found.metrics["accuracy_percent"], found.quality.verdict) == (100, "kept")
    found = assessed("classes", rows, [["boots", "t-shirt", "bag"], theirs])
    assert (found.metrics, found.quality.verdict) == ({}, "undecided")
    assert "other names" in found.quality.why_undecided
