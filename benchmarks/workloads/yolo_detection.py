"""Object detection with an Ultralytics model. Every runtime shares its letterboxing and its NMS."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.samples.encoders import Encoder, Sample
from veribench.benchmarks.samples.reference_libraries import Answer, LibraryModel
from veribench.benchmarks.task.export import TaskExport
from veribench.benchmarks.task.model import Postprocess
from veribench.benchmarks.task.usage import (
    EXAMPLE_IMAGE_LINE,
    RUN_LINE,
    UPRIGHT_RGB_LINES,
    ExportTarget,
    Usage,
    fill_batch_lines,
)
from veribench.benchmarks.workloads.detection import ORIGINAL_SIZE, Detection, DetectionData, SizeKeepingEncoder
from veribench.benchmarks.workloads.photo import photo_crops, photo_state
from veribench.core.worker.arrays import arrays
from veribench.utils.config import ModelInfo
from veribench.utils.models.downloads import fetch_weights, weights_path

import numpy as np

RELEASES = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
PADDING = 114  # the grey level around a letterboxed image
MAX_DETECTIONS = 300  # in one image, as in Ultralytics' predict
MIN_CONFIDENCE = 0.25  # likewise


def letterbox_geometry(size: Any, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the width and height of an image once it fits the square, and its left and top margins there."""
    fitted = np.maximum(1, np.round(np.asarray(size) * min(side / size[0], side / size[1]))).astype(int)
    return fitted, (side - fitted) // 2


def letterbox(image: Any, side: int) -> np.ndarray:
    """Return the network's input for an image. OpenCV resizes it, as in training, because PIL would smooth it."""
    import cv2

    (width, height), (left, top) = letterbox_geometry(image.size, side)
    square = np.full((side, side, 3), PADDING, np.uint8)
    square[top : top + height, left : left + width] = cv2.resize(np.asarray(image), (width, height))
    return np.ascontiguousarray(square.transpose(2, 0, 1)) / np.float32(255)


class YoloData(DetectionData):
    """Scores an Ultralytics detector on letterboxed images, against its own `predict`."""

    deployed_confidence = MIN_CONFIDENCE

    def raw_encoder(self) -> Encoder:
        return SizeKeepingEncoder("pixels", partial(letterbox, side=self.task.params["image_size"]))

    def load_library_model(self, device: str) -> LibraryModel:
        """Load Ultralytics' `predict`. It letterboxes images to a square, as Ultralytics does for its own exports."""
        import torch

        threads, side = torch.get_num_threads(), self.task.params["image_size"]
        from ultralytics import YOLO

        with tempfile.TemporaryDirectory() as folder:  # Ultralytics picks the format by the file's extension.
            model = YOLO(shutil.copyfile(self.task.state["file"], Path(folder, "model.pt")))

        def predict(image: Sample) -> Answer:
            (result,) = model.predict(
                image, imgsz=side, rect=False, conf=self.min_confidence, device=device, verbose=False
            )
            torch.set_num_threads(threads)  # Ultralytics changes it.
            boxes, pixels = result.boxes, model.predictor.preprocess([result.orig_img])[0]
            return arrays([boxes.xyxy, boxes.conf, boxes.cls.long(), pixels])

        return LibraryModel("Ultralytics' predict", predict)

    def split_answers(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        from veribench.benchmarks.models.yolo import detections

        import torch

        boxes, confidence, classes = map(torch.tensor, outputs[:3])
        found = detections(boxes, confidence, classes, self.task.state["needs_nms"], self.min_confidence).numpy()
        answers = []
        for number, image in enumerate(encoded):
            rows, size = found[found[:, 0] == number][:MAX_DETECTIONS], image[ORIGINAL_SIZE]
            fitted, margin = letterbox_geometry(size, self.task.params["image_size"])
            corners = ((rows[:, 3:] - np.tile(margin, 2)) * np.tile(size / fitted, 2)).clip(0, np.tile(size, 2))
            answers.append([corners, rows[:, 2], rows[:, 1].astype(np.int64), image["pixels"]])
        return answers


class YoloExport(TaskExport):
    """Exports a detector with lines that letterbox an image, run NMS, and map the boxes back onto the image."""

    output_names = ("boxes", "confidence", "classes")

    def write_usage(self, target: ExportTarget) -> Usage:
        side = self.task.params["image_size"]
        size = {"height": side, "width": side}
        settings = {"size": size, "letterbox_colour": [PADDING] * 3, "rescale_factor": 1 / 255}
        (target.folder / "preprocessing.json").write_text(json.dumps(settings, indent=2))
        steps = [
            *UPRIGHT_RGB_LINES,
            f"size = np.maximum(1, np.round(np.array(image.size) * ({side} / max(image.size)))).astype(int)",
            f"(width, height), (left, top) = size, ({side} - size) // 2",
            f"square = np.full(({side}, {side}, 3), {PADDING}, np.uint8)",
            "square[top : top + height, left : left + width] = cv2.resize(np.asarray(image), (width, height))",
            'inputs = {"pixels": square.transpose(2, 0, 1)[None].copy() / np.float32(255)}',
            *fill_batch_lines("pixels", target),
            f"{RUN_LINE}  # every candidate",
            "boxes, confidence, classes = (output[0] for output in outputs)",
            *self._selection_lines(),
            "boxes = (boxes[keep] - [left, top] * 2) * np.tile(image.size / size, 2)",
            "boxes = boxes.clip(0, image.size * 2)  # left, top, right and bottom, in the image's own pixels",
            "confidence, classes = confidence[keep], classes[keep]",
        ]
        note = f"Images are letterboxed to {side} x {side}, as Ultralytics' predict does with imgsz={side}, rect=False."
        return Usage(
            ["import cv2", "import numpy as np", "from PIL import Image, ImageOps"],
            EXAMPLE_IMAGE_LINE.format(640, 480),
            steps,
            "image",
            answers='[boxes[None], confidence[None], classes[None], inputs["pixels"]]',
            fixed_batch_size=target.fixed_batch_size,
            notes=[note],
        )

    def _selection_lines(self) -> list[str]:
        """Return the lines that set `keep` to the indices of the confident candidates that survive any NMS."""
        from veribench.benchmarks.models.yolo import NMS_IOU

        lines = [f"keep = np.flatnonzero(confidence > {MIN_CONFIDENCE})"]
        if self.task.state["needs_nms"]:
            lines += [
                "xywh = np.hstack([boxes[keep, :2], boxes[keep, 2:] - boxes[keep, :2]])",
                f"best = cv2.dnn.NMSBoxesBatched(xywh, confidence[keep], classes[keep].astype(np.int32), 0, {NMS_IOU})",
                f"keep = keep[np.array(best, int)][:{MAX_DETECTIONS}]",
            ]
        return lines


class YoloDetection(Detection):
    """An Ultralytics detector. Its outputs are the candidates' boxes, confidences and classes, then the detections."""

    data_class = YoloData
    export_class = YoloExport

    def fetch(self, model: ModelInfo) -> State:
        state = photo_state(self.spec.downloads) | {"input_origin": "guess"}
        if not model.path and self.spec.weights == "random":
            return state | {"architecture": f"{Path(model.source).stem}.yaml"}
        path = Path(model.path) if model.path else weights_path(model)
        if not model.path:
            fetch_weights(f"{RELEASES}/{path.name}", path, self.spec.downloads)
        from veribench.benchmarks.models.pickles import load_pickle

        # A detector is only right near the size that it was trained at.
        trained_size = load_pickle(path, self.spec.trust_code).get("train_args", {}).get("imgsz")
        if isinstance(trained_size, int):
            state |= {"params": {"image_size": trained_size}, "input_origin": "preprocessor"}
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
        torch.set_num_threads(threads)  # Ultralytics changes it.
        return Detector(network)

    def finalize(self, module: Any) -> Any:
        module.network.fuse(verbose=False)
        return module

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        side, images = self.params["image_size"], photo_crops(self.state["photo"]["path"], rows)
        pixels = np.stack([letterbox(image, side) for image in images])
        extent = np.tile(images[0].size, 2) * side / max(images[0].size)
        box = np.array(self.state["photo"]["box"]) * extent + (side - extent) / 2
        facts: State = {
            "labels": list(module.network.names.values()),
            "box": box.tolist(),
            "needs_nms": module.needs_nms,
        }
        return {"pixels": np.ascontiguousarray(pixels)}, facts

    def postprocessor(self) -> Postprocess:
        from veribench.benchmarks.models.yolo import detections

        import torch

        def append_detections(outputs: list[Any]) -> list[Any]:
            boxes, confidence, classes = map(torch.as_tensor, outputs)
            return [*outputs, detections(boxes, confidence, classes, self.state["needs_nms"], MIN_CONFIDENCE)]

        return append_detections

    def parity_outputs(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        # Rounding reorders the candidates of a head that sorts them, and flips the class of empty ones.
        return outputs[:2] if self.state["needs_nms"] else outputs[1:2]
