"""Detection: the animal in the reference photo must be found, where it is."""

from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.samples.encoders import Encoder, PictureEncoder, Sample
from veribench.benchmarks.samples.reference_libraries import Answer, Library, yolo
from veribench.benchmarks.workloads.photo import photo_state, views
from veribench.benchmarks.workloads.preparation import CALIBRATION_ROWS
from veribench.benchmarks.workloads.task import Postprocess, Rerun, Task
from veribench.core.analysis.quality.measures import SMALLEST_OVERLAP, overlap
from veribench.core.harness import Validator
from veribench.utils.config import ModelInfo
from veribench.utils.models.downloads import fetch_weights, weights_path

import numpy as np

RELEASES = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
PADDING = 114  # the grey around a letterboxed image
MOST_DETECTIONS = 300  # in one image, as in Ultralytics' predict
ORIGINAL_SIZE = "original size"  # beside the inputs of an image: its width and height


def letterbox_geometry(size: Any, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the width and height of an image once it fits the square, and its left and top margins there."""
    fitted = np.maximum(1, np.round(np.asarray(size) * min(side / size[0], side / size[1]))).astype(int)
    return fitted, (side - fitted) // 2


def letterboxed(picture: Any, side: int) -> np.ndarray:
    """Return the network's input for an image. OpenCV resizes it, as in training: PIL would smooth it."""
    import cv2

    (width, height), (left, top) = letterbox_geometry(picture.size, side)
    square = np.full((side, side, 3), PADDING, np.uint8)
    square[top : top + height, left : left + width] = cv2.resize(np.asarray(picture), (width, height))
    return np.ascontiguousarray(square.transpose(2, 0, 1)) / np.float32(255)


class LetterboxEncoder(PictureEncoder):
    def __call__(self, sample: Sample) -> Arrays:
        return super().__call__(sample) | {ORIGINAL_SIZE: np.array(sample.size)}


class Detection(Task):
    """The outputs are the module's three, and then the detections made from them."""

    score_kind = "detection"
    output_names = ("boxes", "confidence", "classes")
    stand_ins = f"{CALIBRATION_ROWS} crops of the built-in photo"

    def fetch(self, model: ModelInfo) -> State:
        state = photo_state(self.spec.downloads) | {"input_origin": "guess"}
        if not model.path and self.spec.weights == "random":
            return state | {"architecture": f"{Path(model.source).stem}.yaml"}
        path = Path(model.path) if model.path else weights_path(model)
        if not model.path:
            fetch_weights(f"{RELEASES}/{path.name}", path, self.spec.downloads)
        from veribench.benchmarks.models.pickles import load_pickle

        # A detector is only right near the size that it was trained at.
        trained_at = load_pickle(path, self.spec.trust_code).get("train_args", {}).get("imgsz")
        if isinstance(trained_at, int):
            state |= {"params": {"image_size": trained_at}, "input_origin": "preprocessor"}
        state |= describe_files([path])
        return state | {"file": str(path), "settings_digest": state["weights_digest"]}

    def build(self) -> Any:
        from veribench.benchmarks.models.pickles import load_pickle
        from veribench.benchmarks.models.yolo import Detector

        import torch

        threads = torch.get_num_threads()
        from ultralytics.nn.tasks import DetectionModel

        if file := self.state.get("file"):
            checkpoint = load_pickle(Path(file), self.spec.trust_code)
            network = checkpoint.get("ema") or checkpoint["model"]
        if self.spec.weights == "random":
            network = DetectionModel(network.yaml if file else self.state["architecture"], verbose=False)
        torch.set_num_threads(threads)  # Ultralytics takes the liberty of changing it
        return Detector(network)

    def finish(self, module: Any) -> Any:
        module.network.fuse(verbose=False)
        return module

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        side, images = self.params["image_size"], views(self.state["photo"]["path"], rows)
        pixels = np.stack([letterboxed(image, side) for image in images])
        extent = np.tile(images[0].size, 2) * side / max(images[0].size)
        box = np.array(self.state["photo"]["box"]) * extent + (side - extent) / 2
        facts: State = {
            "labels": list(module.network.names.values()),
            "box": box.tolist(),
            "needs_nms": module.needs_nms,
        }
        return {"pixels": np.ascontiguousarray(pixels)}, facts

    def raw_encoder(self) -> Encoder:
        return LetterboxEncoder("pixels", partial(letterboxed, side=self.params["image_size"]))

    def open_library(self, device: str) -> Library:
        return yolo(self.state["file"], self.params["image_size"], device)

    def rows_of(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        """Each image's boxes in its own pixels, their confidences and classes, and the network's input."""
        answers = []
        for number, image in enumerate(encoded):
            found, size = outputs[3][outputs[3][:, 0] == number][:MOST_DETECTIONS], image[ORIGINAL_SIZE]
            fitted, margin = letterbox_geometry(size, self.params["image_size"])
            boxes = ((found[:, 3:] - np.tile(margin, 2)) * np.tile(size / fitted, 2)).clip(0, np.tile(size, 2))
            answers.append([boxes, found[:, 2], found[:, 1].astype(np.int64), image["pixels"]])
        return answers

    def postprocessor(self) -> Postprocess:
        from veribench.benchmarks.models.yolo import detections

        import torch

        def with_detections(outputs: list[Any]) -> list[Any]:
            boxes, confidence, classes = map(torch.as_tensor, outputs)
            return [*outputs, detections(boxes, confidence, classes, self.state["needs_nms"])]

        return with_detections

    def for_parity(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        # Rounding reorders the candidates of a head that sorts them, and flips the class of empty ones.
        return outputs[:2] if self.state["needs_nms"] else outputs[1:2]

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        photo, labels = self.state["photo"], [label.lower() for label in self.state["labels"]]
        if photo["animal"] not in labels:
            return  # a detector of other things is judged by parity alone
        found = [row for row in outputs[3] if row[0] == 0 and labels[int(row[1])] == photo["animal"]]
        best = max(found, key=lambda row: row[2], default=None)
        detail = f"{photo['animal']} at {best[2]:.2f}" if best is not None else f"no {photo['animal']} found"
        if v.expect("finds_the_animal", found, f"{photo['name']}: {detail}") and best is not None:
            share = overlap(best[3:], np.array(self.state["box"]))
            v.expect("box_overlaps", share >= SMALLEST_OVERLAP, f"IoU {share:.2f}, at least {SMALLEST_OVERLAP} needed")
