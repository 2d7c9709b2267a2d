"""Measures a detector: the share of the reference's boxes that it finds and, with labels, its mean average precision.

A detection is a row of class, left, top, right, bottom and confidence. A labelled box has a flag for a crowd in place
of the confidence. A sample's first output holds its confident detections, and with labels its second holds them all.
"""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from veribench.core.analysis.quality.losses import loss_with_standard_error, mean_loss
from veribench.core.analysis.quality.measures import ClassNames, NotComparable, QualityMeasures, SamplePair
from veribench.core.analysis.quality.text_matching import normalize_class_name
from veribench.core.common.notices import WarningKind

import numpy as np

MIN_IOU = 0.5
MAX_DETECTIONS = 100  # of each class in an image, as in COCO's evaluation
RESAMPLES = 200  # of the images, for the standard error
MIN_USEFUL_MAP_50 = 5  # in percent. Below it, the labels probably do not belong to these images or this model


def box_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two boxes, each given as x1, y1, x2, y2."""
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)) - width * height
    return float(width * height / max(1e-12, union))


def measure_detection(pairs: Sequence[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure the boxes found and, if the images have labelled boxes, mAP, on which the verdict then rests."""
    is_labelled = pairs[0].answer.ndim == 2 and any((pair.answer[:, 5] == 0).any() for pair in pairs)
    if not is_labelled:
        return _measure_boxes_found(pairs, classes)
    before = CocoEvaluation([pair.answer for pair in pairs], [pair.expected[1] for pair in pairs])
    is_same = (
        all(np.array_equal(pair.actual[1], pair.expected[1]) for pair in pairs)
        and classes.candidate == classes.reference
    )
    after = (
        before
        if is_same
        else CocoEvaluation([pair.candidate_answer for pair in pairs], [pair.actual[1] for pair in pairs])
    )
    counts = np.random.default_rng(0).multinomial(len(pairs), [1 / len(pairs)] * len(pairs), RESAMPLES)
    error = 0.0 if is_same else float(np.nanstd(before.resampled(counts) - after.resampled(counts), ddof=1))
    loss = loss_with_standard_error(before.map_50_95 - after.map_50_95, error, len(pairs), unseen=before.map_50_95)
    measures = QualityMeasures("map_50_95", loss, {"map_50_95": after.map_50_95, "map_50": after.map_50})
    measures.is_proven = after.map_50 >= MIN_USEFUL_MAP_50
    with contextlib.suppress(NotComparable):
        measures.metrics |= _measure_boxes_found(pairs, classes).metrics
    if before.map_50 < MIN_USEFUL_MAP_50:
        detail = f"the reference has a map_50 of only {before.map_50:.1f}%. Check the labels and their classes"
        measures.why_not_kept = detail
        measures.warnings.append(WarningKind.NO_BETTER_THAN_CHANCE.message(detail))
    return measures


def _measure_boxes_found(pairs: Sequence[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure the share of the reference's confident boxes that the cell finds too."""
    if list(map(normalize_class_name, classes.candidate)) != list(map(normalize_class_name, classes.reference)):
        raise NotComparable("it finds other classes than the reference")
    missed, boxes, extra = [], [], 0
    for pair in pairs:
        unmatched = list(pair.actual[0])
        for expected in pair.expected[0]:
            overlaps = [box_iou(box[1:], expected[1:]) if box[0] == expected[0] else 0 for box in unmatched]
            if max(overlaps, default=0) >= MIN_IOU:
                del unmatched[int(np.argmax(overlaps))]
        boxes.append(len(pair.expected[0]))
        missed.append(100 * (boxes[-1] - len(pair.actual[0]) + len(unmatched)) / max(1, boxes[-1]))
        extra += len(unmatched)
    if not any(boxes):
        raise NotComparable("the reference finds nothing in these images")
    loss = mean_loss(missed, boxes)
    return QualityMeasures(
        "boxes_found_percent", loss, {"boxes_found_percent": 100 - loss.points, "extra_boxes": extra}
    )


@dataclass(frozen=True)
class _ClassMatches:
    """How the detections of one class match its labelled boxes, from the most confident detection to the least."""

    images: np.ndarray  # the image of each detection
    is_hit: np.ndarray  # for each IoU threshold and detection
    is_counted: np.ndarray  # likewise. One that matches a crowd is neither a hit nor a miss
    labelled_counts: np.ndarray  # the number of labelled boxes in each image


class CocoEvaluation:
    """pycocotools' evaluation of each image's `detections` against its `labelled` boxes. Its figures are in percent."""

    def __init__(self, labelled: Sequence[np.ndarray], detections: Sequence[np.ndarray]) -> None:
        from pycocotools.cocoeval import COCOeval

        classes = sorted({int(row[0]) for boxes in labelled for row in boxes})
        with contextlib.redirect_stdout(io.StringIO()):  # It prints each of its steps.
            evaluation = COCOeval(
                _as_coco(labelled, classes, "iscrowd"), _as_coco(detections, classes, "score"), "bbox"
            )
            settings = evaluation.params
            settings.areaRng, settings.areaRngLbl, settings.maxDets = settings.areaRng[:1], ["all"], [MAX_DETECTIONS]
            evaluation.evaluate()
            evaluation.accumulate()
        precision = evaluation.eval["precision"]  # by IoU threshold, recall and class; -1 for a class without boxes
        self.map_50_95, self.map_50 = (100 * float(part[part >= 0].mean()) for part in (precision, precision[0]))
        self._recalls = settings.recThrs
        by_class = defaultdict(list)
        for outcome in filter(None, evaluation.evalImgs):
            by_class[outcome["category_id"]].append(outcome)
        self._classes = [_class_matches(outcomes, len(labelled)) for outcomes in by_class.values()]

    def resampled(self, counts: np.ndarray) -> np.ndarray:
        """Return `map_50_95` for each resample of the images. A row of `counts` says how often it holds each image.

        pycocotools would match all the boxes again for each one, which takes seconds.
        """
        totals, class_counts = np.zeros(len(counts)), np.zeros(len(counts))
        for matches in self._classes:
            labelled, weights = counts @ matches.labelled_counts, counts[:, matches.images]
            by_threshold = [
                self._average_precision(weights[:, is_counted], is_hit[is_counted], np.maximum(labelled, 1))
                for is_hit, is_counted in zip(matches.is_hit, matches.is_counted, strict=True)
            ]
            totals, class_counts = totals + np.mean(by_threshold, axis=0), class_counts + (labelled > 0)
        return np.asarray(100 * totals / np.where(class_counts, class_counts, np.nan))

    def _average_precision(self, weights: np.ndarray, is_hit: np.ndarray, labelled: np.ndarray) -> np.ndarray:
        """Return one class's average precision at one IoU threshold, for each row of the detections' weights."""
        (hits,) = is_hit.nonzero()
        if not hits.size:
            return np.zeros(len(weights))
        found, made = weights[:, hits].cumsum(axis=1), weights[:, : hits[-1] + 1].cumsum(axis=1)[:, hits]
        best_from_here = np.maximum.accumulate((found / np.maximum(made, 1))[:, ::-1], axis=1)[:, ::-1]
        recalls_reached = np.searchsorted(self._recalls, found / labelled[:, None], side="right")
        return np.asarray((best_from_here * np.diff(recalls_reached, prepend=0)).sum(axis=1) / len(self._recalls))


def _as_coco(rows_by_image: Sequence[np.ndarray], classes: list[int], last_column: str) -> Any:
    """Return boxes as a pycocotools data set. `last_column` is COCO's name for the last value of a row."""
    from pycocotools.coco import COCO

    rows = ((image, *row) for image, boxes in enumerate(rows_by_image) for row in boxes.tolist())
    annotations = [
        {"id": number, "image_id": image, "category_id": int(label), "iscrowd": 0, last_column: last}
        | {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        for number, (image, label, left, top, right, bottom, last) in enumerate(rows, start=1)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(rows_by_image))],
        "categories": [{"id": label} for label in classes],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _class_matches(outcomes: list[dict[str, Any]], image_count: int) -> _ClassMatches:
    """Gather pycocotools' outcomes for one class in each image that has boxes or detections of it."""
    order = np.argsort(-np.concatenate([outcome["dtScores"] for outcome in outcomes]), kind="stable")
    images = np.repeat(
        [outcome["image_id"] for outcome in outcomes], [len(outcome["dtScores"]) for outcome in outcomes]
    )
    matched, ignored = (
        np.hstack([outcome[name] for outcome in outcomes])[:, order] for name in ("dtMatches", "dtIgnore")
    )
    labelled_counts = np.zeros(image_count, np.int64)
    for outcome in outcomes:
        labelled_counts[outcome["image_id"]] = np.count_nonzero(outcome["gtIgnore"] == 0)
    return _ClassMatches(images[order], matched > 0, ignored == 0, labelled_counts)
