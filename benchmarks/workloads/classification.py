"""Image classification: the top class of the reference photo must be its animal."""

import json
from collections.abc import Iterator
from typing import Any

from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.models.image_models import CLASSIFIERS, Classifier, settings_of_transform
from veribench.benchmarks.samples.drawn import Samples
from veribench.benchmarks.samples.encoders import ArrayEncoder, Encoder, PictureEncoder
from veribench.benchmarks.samples.preprocessors import PICTURE_SETTINGS, classes_beside
from veribench.benchmarks.samples.reference_libraries import Library, transformers_image
from veribench.benchmarks.workloads.photo import photo_state, views
from veribench.benchmarks.workloads.preparation import CALIBRATION_ROWS
from veribench.benchmarks.workloads.task import Rerun, Task
from veribench.core.common.errors import Unavailable
from veribench.core.harness import Validator
from veribench.core.schema.quality import DataSet
from veribench.utils.config import ModelInfo

import numpy as np


class Classification(Task):
    score_kind = "classes"
    output_names = ("logits",)
    stand_ins = f"{CALIBRATION_ROWS} crops of the built-in photo"

    def fetch(self, model: ModelInfo) -> State:
        state = CLASSIFIERS[model.loader](self.spec, {}).fetch(model) | photo_state(self.spec.downloads)
        if self.spec.data and model.loader == "state_dict":
            state["classes"] = classes_beside(self.spec, state)
        return state

    def build(self) -> Any:
        return self._classifier().build()

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        pixels = self._classifier().preprocess(module, views(self.state["photo"]["path"], rows))
        labels = [label.partition(",")[0].replace("_", " ") for label in self._classifier().labels(module)]
        return {"pixels": np.stack([row.numpy() for row in pixels])}, {"labels": labels}

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        photo, labels = self.state["photo"], self.state["labels"]
        right = [label for label in labels if label.lower() in [*photo["imagenet_names"], photo["animal"]]]
        if right:  # a classifier of other things, such as food, is judged by parity alone
            top = int(outputs[0][0].argmax())
            detail = f"{photo['name']}: top-1 is {labels[top]} (class {top}), expected {' or '.join(right)}"
            v.expect("known_answer", labels[top] in right, detail)

    def guesses(self, data: DataSet | None) -> Iterator[str]:
        yield from super().guesses(data)
        is_ready = data and data.arrays and all("float" in each.dtype for each in data.arrays.values())
        if self.state["loader"] == "state_dict" and "preprocessor" not in self.state and not is_ready:
            usual = json.dumps(settings_of_transform(self.preprocessing()) or {"image_processor_type": "..."})
            yield (
                f"nothing tells how these weights' images are preprocessed. Put a {PICTURE_SETTINGS} beside them. "
                f"If they were trained as {self.spec.architecture} is on ImageNet, it should hold {usual}"
            )

    def raw_encoder(self) -> Encoder:
        return PictureEncoder("pixels", self.preprocessing())

    def open_library(self, device: str) -> Library | None:
        """torchvision's and timm's modules and transforms are used as they are. transformers reads no grey images."""
        if self.state["loader"] != "transformers" or self.inputs(1)["pixels"].shape[1] == 1:
            return None
        from transformers import AutoModelForImageClassification

        return transformers_image(AutoModelForImageClassification, self.state["folder"], device, only_logits=True)

    def encoder(self, samples: Samples) -> Encoder:
        """An archive holds either pictures as bytes, or inputs that are ready."""
        arrays, wanted = samples.arrays, self.inputs(1)["pixels"].shape[1:]
        are_pictures = [
            rows.dtype == np.uint8 and (rows.ndim == 3 or (rows.ndim == 4 and rows.shape[-1] in (1, 3, 4)))
            for rows in arrays.values()
        ]
        if are_pictures in ([], [True]):
            return self.raw_encoder()
        if [(rows.shape[1:], rows.dtype.kind) for rows in arrays.values()] != [(wanted, "f")]:
            held = ", ".join(f"{name} as {rows.dtype} rows of {rows.shape[1:]}" for name, rows in arrays.items())
            raise Unavailable(
                f"{samples.data.name} holds {held}. Give one array, of {wanted} floats or of uint8 pictures"
            )
        return ArrayEncoder({"pixels": next(iter(arrays))})

    def batch_of(self, encoded: list[Arrays]) -> Arrays:
        return {"pixels": super().batch_of(encoded)["pixels"].astype(np.float32, copy=False)}

    def preprocessing(self) -> Any:
        return self._classifier().transform(self.shared_module)

    def _classifier(self) -> Classifier:
        return CLASSIFIERS[self.state["loader"]](self.spec, self.state)
