"""Image classification: the top class for the reference photo must be the animal that it shows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.models.image_models import CLASSIFIERS, RESAMPLING, Classifier, transform_as_processor_config
from veribench.benchmarks.samples.encoders import ArrayEncoder, Encoder, ImageEncoder
from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.preprocessors import IMAGE_PROCESSOR_FILE, find_class_names
from veribench.benchmarks.samples.reference_libraries import Answer, LibraryModel, load_transformers_image_model
from veribench.benchmarks.task import Rerun, Task
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.export import TaskExport
from veribench.benchmarks.task.usage import (
    EXAMPLE_IMAGE_LINE,
    RUN_LINE,
    UPRIGHT_RGB_LINES,
    ExportTarget,
    Usage,
    fill_batch_lines,
    image_processor_usage,
)
from veribench.benchmarks.workloads.photo import PHOTO_CROPS_DESCRIPTION, photo_crops, photo_state
from veribench.core.common.errors import SkipModel
from veribench.core.harness import Validator
from veribench.core.schema.quality import DataSet
from veribench.utils.config import ModelInfo

import numpy as np


class ClassificationData(TaskData):
    """Scores a classifier by its accuracy on images."""

    task: "Classification"
    score_kind = "classes"

    def raw_encoder(self) -> Encoder:
        return ImageEncoder("pixels", self.task.image_transform())

    def encoder(self, samples: Samples) -> Encoder:
        """Return the encoder for image files, or for an .npz of either uint8 images or preprocessed floats."""
        arrays, input_shape = samples.arrays, self.task.inputs(1)["pixels"].shape[1:]
        if len(arrays) <= 1 and all(map(_holds_images, arrays.values())):
            return self.raw_encoder()
        if [(rows.shape[1:], rows.dtype.kind) for rows in arrays.values()] != [(input_shape, "f")]:
            contents = ", ".join(f"{name} as {rows.dtype} rows of {rows.shape[1:]}" for name, rows in arrays.items())
            raise SkipModel(
                f"{samples.data.name} holds {contents}. Give one array, of {input_shape} floats or of uint8 images"
            )
        return ArrayEncoder({"pixels": next(iter(arrays))})

    def split_answers(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        """Return each sample's logits, without any auxiliary outputs."""
        return super().split_answers(outputs[:1], encoded)

    def load_library_model(self, device: str) -> LibraryModel | None:
        """Load a transformers model with its image processor, unless it takes greyscale, which that cannot read.

        The modules and transforms of torchvision and timm are used unchanged, so they need no second copy.
        """
        state = self.task.state
        if state["loader"] != "transformers" or self.task.inputs(1)["pixels"].shape[1] == 1:
            return None
        from transformers import AutoModelForImageClassification

        return load_transformers_image_model(AutoModelForImageClassification, state["folder"], device, only_logits=True)


def _holds_images(rows: np.ndarray) -> bool:
    return rows.dtype == np.uint8 and (rows.ndim == 3 or (rows.ndim == 4 and rows.shape[-1] in (1, 3, 4)))


class ClassificationExport(TaskExport):
    """Exports a classifier with its image processor, or with lines that rebuild its transforms."""

    task: "Classification"
    output_names = ("logits",)

    def write_usage(self, target: ExportTarget) -> Usage:
        state = self.task.state
        if source := state.get("preprocessor") or (state["loader"] == "transformers" and state["folder"]):
            return image_processor_usage(Path(source), self.task, target)
        setup = ["from PIL import Image, ImageOps", *self._write_transform(target.folder)]
        steps = [
            *UPRIGHT_RGB_LINES,
            'inputs = {"pixels": transform(image)[None].numpy()}',
            *fill_batch_lines("pixels", target),
            RUN_LINE,
        ]
        return Usage(
            setup, EXAMPLE_IMAGE_LINE.format(640, 480), steps, "image", fixed_batch_size=target.fixed_batch_size
        )

    def _write_transform(self, folder: Path) -> list[str]:
        """Save the settings of torchvision's preset or timm's steps, and return the lines that define `transform`."""
        transform = self.task.image_transform()
        settings = transform_as_processor_config(transform)
        if not settings:  # Only timm has the steps for this kind of crop.
            return ["import timm", f"transform = timm.data.create_transform(**{transform.data_config})"]
        (folder / IMAGE_PROCESSOR_FILE).write_text(json.dumps(settings, indent=2))
        size, crop = settings["size"].get("shortest_edge") or list(settings["size"].values()), settings["crop_size"]
        method = next(name for name, number in RESAMPLING.items() if number == settings["resample"]).upper()
        grey = "T.Grayscale(), " if len(settings["image_mean"]) == 1 else ""
        return [
            "from torchvision import transforms as T",
            f"steps = [{grey}T.Resize({size}, T.InterpolationMode.{method}), T.CenterCrop({list(crop.values())})]",
            f"normalize = T.Normalize({settings['image_mean']}, {settings['image_std']})",
            "transform = T.Compose([*steps, T.ToTensor(), normalize])",
        ]


class Classification(Task):
    """An image classifier from torchvision, timm or transformers, or the user's weights for one."""

    default_inputs_description = PHOTO_CROPS_DESCRIPTION
    data_class = ClassificationData
    export_class = ClassificationExport

    def fetch(self, model: ModelInfo) -> State:
        state = CLASSIFIERS[model.loader](self.spec, {}).fetch(model) | photo_state(self.spec.downloads)
        if self.spec.data and model.loader == "state_dict":
            state["classes"] = find_class_names(self.spec, state)
        return state

    def build(self) -> Any:
        return self._classifier().build()

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        transform = self._classifier().transform(lambda: module)
        pixels = [transform(image).numpy() for image in photo_crops(self.state["photo"]["path"], rows)]
        labels = [label.partition(",")[0].replace("_", " ") for label in self._classifier().labels(module)]
        return {"pixels": np.stack(pixels)}, {"labels": labels}

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        photo, labels = self.state["photo"], self.state["labels"]
        expected = [label for label in labels if label.lower() in [*photo["imagenet_names"], photo["animal"]]]
        if expected:  # A classifier of other things, such as food, is judged by parity alone.
            top = int(outputs[0][0].argmax())
            detail = f"{photo['name']}: top-1 is {labels[top]} (class {top}), expected {' or '.join(expected)}"
            v.expect("known_answer", labels[top] in expected, detail)

    def unverified_assumptions(self, data: DataSet | None) -> Iterator[str]:
        yield from super().unverified_assumptions(data)
        is_preprocessed = data and data.arrays and all("float" in array.dtype for array in data.arrays.values())
        if self.state["loader"] == "state_dict" and "preprocessor" not in self.state and not is_preprocessed:
            default = json.dumps(
                transform_as_processor_config(self.image_transform()) or {"image_processor_type": "..."}
            )
            yield (
                f"the image preprocessing for these weights is unknown. Put a {IMAGE_PROCESSOR_FILE} beside them. "
                f"If they were trained as {self.spec.architecture} is on ImageNet, it should hold {default}"
            )

    def image_transform(self) -> Any:
        """Return the model's preprocessing, from an RGB image to a tensor."""
        return self._classifier().transform(self.shared_module)

    def _classifier(self) -> Classifier:
        return CLASSIFIERS[self.state["loader"]](self.spec, self.state)
