"""mAP against pycocotools run by hand, and its interval by seeded simulation."""

from veribench.core.analysis.quality.detection import CocoEvaluation, measure_detection
from veribench.core.analysis.quality.measures import ClassNames, SamplePair

import numpy as np
import pytest

from labelled_data import coco_map, save_coco

CLASSES = ClassNames(list("abc"), list("abc"))


def scene(rng):
    """Return one image's labelled boxes, a few of them crowds, and detections that find most of them."""
    corners = rng.uniform(0, 300, (rng.integers(5), 2))
    boxes = np.column_stack(
        [rng.integers(3, size=len(corners)), corners, corners + rng.uniform(40, 120, corners.shape)]
    )
    found = np.concatenate(
        [boxes[rng.random(len(boxes)) < 0.9], np.add(boxes[:2], [0, 25, 0, 25, 0]), [[0, 1, 1, 50, 50]]]
    )
    found[:, 1:] += rng.normal(0, 3, (len(found), 4))
    return np.column_stack([boxes, rng.random(len(boxes)) < 0.1]), np.column_stack([found, rng.random(len(found))])


def jittered(detections, rng, pixels):
    return detections + rng.normal(0, pixels, detections.shape) * [0, 1, 1, 1, 1, 0]


def measure(scenes, detections):
    pairs = [
        SamplePair(labelled, labelled, [actual, actual], [expected, expected], {})
        for (labelled, expected), actual in zip(scenes, detections, strict=True)
    ]
    return measure_detection(pairs, CLASSES)


def by_hand(labelled, detections):
    def rows(side):
        return [
            (n, int(c), [x, y, r - x, b - y], last)
            for n, each in enumerate(side)
            for c, x, y, r, b, last in each.tolist()
        ]

    save_coco("labels.json", [("x.jpg", 500, 500)] * len(labelled), rows(labelled), dict(enumerate("abc")))
    keys = ("image_id", "category_id", "bbox", "score")
    return coco_map("labels.json", [dict(zip(keys, row, strict=True)) for row in rows(detections)])


def test_map_and_its_loss_equal_pycocotools():
    rng = np.random.default_rng(0)
    scenes = [scene(rng) for _ in range(60)]
    labelled, expected = zip(*scenes, strict=True)
    actual = [jittered(each, rng, 4) for each in expected]
    measures, before, after = measure(scenes, actual), by_hand(labelled, expected), by_hand(labelled, actual)
    assert (measures.metrics["map_50_95"], measures.metrics["map_50"]) == pytest.approx(after, abs=1e-9)
    assert (measures.name, measures.loss.points) == ("map_50_95", pytest.approx(before[0] - after[0]))
    assert measures.loss.verdict(1) == "lost"


def test_a_resample_has_the_map_that_pycocotools_gives_to_copies_of_its_images():
    rng = np.random.default_rng(1)
    labelled, detections = zip(*(scene(rng) for _ in range(12)), strict=True)
    counts = rng.multinomial(12, [1 / 12] * 12, 5)
    wanted = [
        by_hand(*([side[n] for n in np.repeat(range(12), row)] for side in (labelled, detections)))[0] for row in counts
    ]
    assert CocoEvaluation(labelled, detections).resampled(counts) == pytest.approx(wanted, abs=1e-9)


def test_the_interval_covers_the_loss_on_all_the_images():
    rng = np.random.default_rng(2)
    scenes = [scene(rng) for _ in range(1600)]
    actual = [jittered(expected, rng, 3) for _, expected in scenes]
    labelled, expected = zip(*scenes, strict=True)
    true_loss = CocoEvaluation(labelled, expected).map_50_95 - CocoEvaluation(labelled, actual).map_50_95
    intervals = [measure(scenes[n : n + 80], actual[n : n + 80]).loss.interval for n in range(0, 1600, 80)]
    assert sum(low <= true_loss <= high for low, high in intervals) >= 18
    assert max(high - low for low, high in intervals) < 12


def test_labels_that_the_reference_misses_never_give_kept():
    rng = np.random.default_rng(3)
    scenes = [(scene(rng)[0], scene(rng)[1]) for _ in range(30)]
    assert "Check the labels" in measure(scenes, [expected for _, expected in scenes]).why_not_kept
