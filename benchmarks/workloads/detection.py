"""Object detection: the model must find the animal in the reference photo, in the right place.

This is what every kind of detector shares. `yolo_detection` and `transformers_detection` hold the tasks.
"""

from typing import ClassVar

from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.samples.encoders import ImageEncoder, Sample
from veribench.benchmarks.samples.reference_libraries import Answer
from veribench.benchmarks.task import Rerun, Task
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.workloads.photo import PHOTO_CROPS_DESCRIPTION
from veribench.core.analysis.quality.detection import MIN_IOU, box_iou
from veribench.core.harness import Validator

import numpy as np

ORIGINAL_SIZE = "original size"  # the key of an image's width and height, beside its encoded inputs
MIN_CONFIDENCE_FOR_MAP = 0.001  # mAP follows precision down to the faintest boxes, as published figures do


class SizeKeepingEncoder(ImageEncoder):
    """Encodes an image and keeps its size, so that the boxes can be mapped back onto it."""

    def __call__(self, sample: Sample) -> Arrays:
        return super().__call__(sample) | {ORIGINAL_SIZE: np.array(sample.size)}


class DetectionData(TaskData):
    """Scores a detector by its mAP on labelled boxes, or else by how many of the reference's boxes it finds.

    An answer is the boxes in the image's own pixels, their confidences and classes, and the network's input.
    """

    score_kind = "detection"
    deployed_confidence: ClassVar[float]  # the timed step and the export keep the boxes above this

    @property
    def is_labelled(self) -> bool:
        """Return whether the user's images have labelled boxes."""
        return bool(self.task.spec.data and self.task.spec.data.target)

    @property
    def min_confidence(self) -> float:
        """Return the confidence above which a box is part of an answer."""
        return MIN_CONFIDENCE_FOR_MAP if self.is_labelled else self.deployed_confidence

    def as_deployed(self, answer: Answer) -> Answer:
        *found, pixels = answer
        return [*(values[answer[1] > self.deployed_confidence] for values in found), pixels]

    def arrays_to_score(self, answer: Answer) -> list[np.ndarray]:
        answers = [self.as_deployed(answer), answer] if self.is_labelled else [answer]
        return [np.column_stack([classes, boxes, confidence]) for boxes, confidence, classes, _ in answers]


class Detection(Task):
    """A detector, whose last output after postprocessing has a row for each box: image, class, confidence and corners.

    Its state has the model's `labels`, and the `box` of the photo's animal in the units of those corners.
    """

    default_inputs_description = PHOTO_CROPS_DESCRIPTION

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        photo, labels = self.state["photo"], [label.lower() for label in self.state["labels"]]
        if photo["animal"] not in labels:
            return  # A detector of other things is judged by parity alone.
        matches = [row for row in outputs[-1] if row[0] == 0 and labels[int(row[1])] == photo["animal"]]
        best = max(matches, key=lambda row: row[2], default=None)
        detail = f"{photo['animal']} at {best[2]:.2f}" if best is not None else f"no {photo['animal']} found"
        if v.expect("finds_the_animal", matches, f"{photo['name']}: {detail}") and best is not None:
            iou = box_iou(best[3:], np.array(self.state["box"]))
            v.expect("box_overlaps", iou >= MIN_IOU, f"IoU {iou:.2f}, at least {MIN_IOU} needed")
