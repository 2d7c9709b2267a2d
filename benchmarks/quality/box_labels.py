"""Gives each image's labelled boxes in its own pixels and in the detector's own classes."""

from veribench.benchmarks.quality.class_prediction import possible_label_matches
from veribench.benchmarks.samples.encoders import read_image
from veribench.benchmarks.samples.loading import Samples
from veribench.core.analysis.quality.detection import MIN_IOU, box_iou
from veribench.core.common.errors import SkipModel
from veribench.utils.datasets.rows import ImageBoxes

import numpy as np

MAX_ASPECT_CHANGE = 0.02  # between an image and the size that its labels state


class BoxLabels:
    """The labelled boxes of the samples. It notes how the detections bear out a guessed match of their classes."""

    def __init__(self, samples: Samples, classes: list[str]) -> None:
        self._samples = samples
        match = possible_label_matches(samples.labels, classes, len(classes))[0] if samples.labels.names else None
        self._classes = match.classes if match else {}
        self._guess = match and (match.guess if samples.labels.order else "the labels are their indices")
        self._has_same_class: list[bool] = []  # for each labelled box that a detection overlaps

    def for_image(self, number: int, detections: np.ndarray) -> np.ndarray:
        """Return one image's boxes as rows of class, left, top, right, bottom and whether the box is a crowd.

        `detections` are the model's confident ones in that image. Raise SkipModel if the image has another shape than
        its labels state.
        """
        row = self._samples.rows[number]
        labelled, size = ImageBoxes.from_json(row.answer or ""), np.array(read_image(row.file or "").size)
        scale = size if labelled.are_fractions else size / (labelled.image_size or size)
        if labelled.image_size and abs(scale[0] / scale[1] - 1) > MAX_ASPECT_CHANGE:
            stated = " x ".join(f"{side:g}" for side in labelled.image_size)
            raise SkipModel(
                f"{row.file} is {size[0]} x {size[1]} when upright, and its labels in {self._samples.data.name} are "
                f"for an image of {stated}"
            )
        boxes = np.array([[self._classes[box.label], *box[1:]] for box in labelled.boxes], np.float64).reshape(-1, 6)
        boxes[:, 1:5] *= np.tile(scale, 2)
        for box in boxes if self._guess else ():
            if overlapping := [found[0] for found in detections if box_iou(found[1:], box[1:]) >= MIN_IOU]:
                self._has_same_class.append(box[0] in overlapping)
        return boxes

    def confirm_classes(self) -> None:
        """Raise SkipModel if the match of labels to classes is a guess, and most detections do not bear it out."""
        same, overlapped = sum(self._has_same_class), len(self._has_same_class)
        if self._guess and 2 * same <= overlapped:
            raise SkipModel(
                f"the labels of {self._samples.data.name} do not name the model's classes, and its answers do not "
                f"confirm that {self._guess}: of the {overlapped:,} labelled boxes that it finds, it gives {same:,} "
                "that class. List the model's names for your classes in a classes.txt beside the labels. "
                "To do without labels, give --columns label="
            )
