"""Object detection with a transformers model such as DETR, whose image processor also turns its outputs into boxes."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.samples.encoders import Encoder, Sample
from veribench.benchmarks.samples.preprocessors import has_variable_output_size, preprocess_image
from veribench.benchmarks.samples.reference_libraries import Answer, LibraryModel
from veribench.benchmarks.task.export import DynamicAxes, TaskExport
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
from veribench.core.common.errors import SkipModel
from veribench.core.worker.arrays import arrays
from veribench.utils.config import ModelInfo
from veribench.utils.models.hub_files import loading_options

import numpy as np

PIXELS = "pixel_values"
MIN_CONFIDENCE = 0.5  # the default of transformers' postprocessing


def _find_boxes(processor: Any, outputs: list[Any], confidence: float, sizes: list[Any] | None = None) -> list[Any]:
    """Return the processor's boxes, scores and labels for each image, from the network's logits and boxes.

    `sizes` has each image's height and width. Without them, the corners are fractions of the image.
    """
    import torch

    logits, boxes = (torch.as_tensor(output).float() for output in outputs[:2])
    raw = SimpleNamespace(logits=logits, pred_boxes=boxes)
    return list(processor.post_process_object_detection(raw, threshold=confidence, target_sizes=sizes))


class TransformersDetectionData(DetectionData):
    """Scores a transformers detector on images of whatever size its image processor makes."""

    task: "TransformersDetection"
    deployed_confidence = MIN_CONFIDENCE

    def raw_encoder(self) -> Encoder:
        return SizeKeepingEncoder(PIXELS, self.task.preprocess)

    def make_batch(self, encoded: list[Arrays]) -> Arrays:
        if len({image[PIXELS].shape for image in encoded}) > 1:
            raise SkipModel("its image processor makes images of several sizes. Give --batch_size 1, or --image_size")
        return super().make_batch(encoded)

    def split_answers(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        own_rows, sizes = (
            [output[: len(encoded)] for output in outputs[:2]],
            [image[ORIGINAL_SIZE][::-1].tolist() for image in encoded],
        )
        found = _find_boxes(self.task.processor, own_rows, self.min_confidence, sizes)
        return [
            arrays([boxes["boxes"], boxes["scores"], boxes["labels"], image[PIXELS]])
            for boxes, image in zip(found, encoded, strict=True)
        ]

    def load_library_model(self, device: str) -> LibraryModel:
        import torch
        from transformers import AutoModelForObjectDetection

        folder, processor = self.task.state["folder"], self.task.processor
        model = AutoModelForObjectDetection.from_pretrained(folder, dtype=torch.float32, **loading_options(folder))
        model.to(device).eval()

        @torch.no_grad()
        def detect(image: Sample) -> Answer:
            inputs = processor(image, return_tensors="pt").to(device)
            (found,) = processor.post_process_object_detection(
                model(**inputs), threshold=self.min_confidence, target_sizes=[image.size[::-1]]
            )
            return arrays([found["boxes"], found["scores"], found["labels"], inputs[PIXELS][0]])

        return LibraryModel("transformers' image processor and model", detect)


class TransformersDetectionExport(TaskExport):
    """Exports a transformers detector with its image processor, and with lines that give boxes in the image."""

    task: "TransformersDetection"
    output_names = ("logits", "pred_boxes")

    def dynamic_axes_to_try(self) -> list[DynamicAxes]:
        any_size: list[DynamicAxes] = [[{0: "batch", 2: "height", 3: "width"}]] if self.task.has_variable_length else []
        return any_size + super().dynamic_axes_to_try()

    def write_usage(self, target: ExportTarget) -> Usage:
        self.task.processor.save_pretrained(target.folder)
        setup = [
            "from types import SimpleNamespace",
            "import torch",
            "from PIL import Image, ImageOps",
            "from transformers import AutoImageProcessor",
            'processor = AutoImageProcessor.from_pretrained(".")',
        ]
        steps = [
            *UPRIGHT_RGB_LINES,
            f'inputs = {{"{PIXELS}": processor(image, return_tensors="pt")["{PIXELS}"].numpy()}}',
            *fill_batch_lines(PIXELS, target),
            RUN_LINE,
            "logits, pred_boxes = (torch.tensor(output[:1]).float() for output in outputs)",
            "raw = SimpleNamespace(logits=logits, pred_boxes=pred_boxes)",
            f"(found,) = processor.post_process_object_detection(raw, {MIN_CONFIDENCE}, [image.size[::-1]])",
            'boxes = found["boxes"].numpy()  # left, top, right and bottom, in the image\'s own pixels',
            'confidence, classes = found["scores"].numpy(), found["labels"].numpy()',
        ]
        return Usage(
            setup,
            EXAMPLE_IMAGE_LINE.format(640, 480),
            steps,
            "image",
            answers=f'[boxes[None], confidence[None], classes[None], inputs["{PIXELS}"]]',
            fixed_batch_size=target.fixed_batch_size,
        )


class TransformersDetection(Detection):
    """A transformers detector. Its outputs are each query's logits and box, and then the detections."""

    data_class = TransformersDetectionData
    export_class = TransformersDetectionExport

    def fetch(self, model: ModelInfo) -> State:
        folder = model_folder(model, self.spec, ("*processor_config.json",))
        state = describe_folder(folder, self.spec) | photo_state(self.spec.downloads)
        state["has_variable_size"] = "image_size" not in self.spec.params and has_variable_output_size(folder)
        return state | {"params": {"image_size": None}}  # Unless the user gives one, the processor decides.

    @cached_property
    def processor(self) -> Any:
        """The model's image processor. With --image_size, it resizes every image to that square."""
        from transformers import AutoImageProcessor

        side = self.params["image_size"]
        return AutoImageProcessor.from_pretrained(
            self.state["folder"], **({"size": {"height": side, "width": side}} if side else {})
        )

    def preprocess(self, image: Any) -> Any:
        """Return the network's input for an RGB image."""
        return preprocess_image(self.processor, image, channels=3)

    @property
    def has_variable_length(self) -> bool:
        return self.state["has_variable_size"]

    def build(self) -> Any:
        from veribench.benchmarks.models.hugging_face import BoxesWrapper, load_transformers_model

        from transformers import AutoModelForObjectDetection

        return BoxesWrapper(load_transformers_model(AutoModelForObjectDetection, self.state["folder"], self.spec))

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        images = photo_crops(self.state["photo"]["path"], rows)
        pixels = np.stack([self.preprocess(image.resize(images[0].size)).numpy() for image in images])
        names = module.model.config.id2label
        labels = [names.get(index, f"LABEL_{index}") for index in range(max(names) + 1)]
        return {PIXELS: pixels}, {"labels": labels, "box": self.state["photo"]["box"]}

    def postprocessor(self) -> Postprocess:
        import torch

        processor = self.processor

        def append_detections(outputs: list[Any]) -> list[Any]:
            rows = [
                torch.column_stack(
                    [torch.full_like(found["scores"], image), found["labels"], found["scores"], found["boxes"]]
                )
                for image, found in enumerate(_find_boxes(processor, outputs, MIN_CONFIDENCE))
            ]
            return [*outputs, torch.cat(rows)]

        return append_detections

    def parity_outputs(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return outputs[:2]
