"""Loads any transformers model for a plain forward pass."""

import inspect
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_folder, model_folder, model_folder_with_optional
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.models.hugging_face import load_transformers_model, missing_weights_error
from veribench.benchmarks.models.positional import PositionalCall
from veribench.benchmarks.models.user_models import TorchModel, input_tensors
from veribench.benchmarks.samples.encoders import Encoder, TextEncoder
from veribench.benchmarks.samples.reference_libraries import (
    LibraryModel,
    load_transformers_image_model,
    load_transformers_text_model,
)
from veribench.benchmarks.task import Task
from veribench.core.schema import BATCH, Input
from veribench.core.worker.arrays import leaves
from veribench.utils.config import ModelInfo
from veribench.utils.inputs.model_input import ModelInput

import torch
import transformers

PROCESSOR_SETTINGS = "*processor_config.json"


class HubModel(TorchModel):
    """A transformers model from the hub or a local folder, loaded with the class that its config names."""

    def inputs(self, model: ModelInfo) -> list[Input]:
        """Return the model's inputs, with an image input at the size that its image processor makes."""
        if not any(item.name == "pixel_values" for item in model.inputs):
            return model.inputs
        shape = _image_shape(model_folder_with_optional(model, self.spec, (PROCESSOR_SETTINGS,)))
        if not shape:
            return model.inputs
        pixels = ModelInput(name="pixel_values", shape=[BATCH, *shape], shape_from="preprocessor")
        return [pixels if item.name == pixels.name else item for item in model.inputs]

    def describe(self, model: ModelInfo) -> State:
        return describe_folder(model_folder(model, self.spec), self.spec)

    def check(self, task: Task, inputs: Arrays) -> None:
        """Raise Failure if the checkpoint lacks weights that the outputs depend on.

        It may leave out weights that inference never reads. Gradients show which those are.
        """
        module = task.shared_module()
        missing = set(getattr(module.model, "missing_weights", ()))
        parameters = {name: tensor for name, tensor in module.model.named_parameters() if name in missing}
        if unknown := missing - parameters.keys():
            raise missing_weights_error(unknown, self.spec)
        if not parameters:
            return
        outputs = [
            tensor.sum()
            for tensor in leaves(module(*input_tensors(module, inputs)))
            if getattr(tensor, "grad_fn", None)
        ]
        gradients = torch.autograd.grad(outputs, list(parameters.values()), allow_unused=True)
        if used := [name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None]:
            raise missing_weights_error(used, self.spec)

    def module(self, device: Any = "cpu") -> PositionalCall:
        model = load_transformers_model(self._model_class(), self.state["folder"], self.spec, allowed_missing=".")
        constants = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        return PositionalCall(model, self.input_names, (), **constants)

    def library(self, encoder: Encoder, device: str) -> LibraryModel | None:
        folder = self.state["folder"]
        if isinstance(encoder, TextEncoder):
            return load_transformers_text_model(
                self._model_class(), folder, device, encoder.settings["most_tokens"], only_logits=False
            )
        is_grey = self.state["inputs"][0]["shape"][1] == 1  # The image processors cannot read greyscale.
        return (
            None if is_grey else load_transformers_image_model(self._model_class(), folder, device, only_logits=False)
        )

    def _model_class(self) -> Any:
        architecture = (transformers.AutoConfig.from_pretrained(self.state["folder"]).architectures or ["AutoModel"])[0]
        return getattr(transformers, architecture, transformers.AutoModel)


def _image_shape(folder: Path) -> tuple[int, ...] | None:
    """Return the shape that the image processor makes of a square image.

    Return None if there is no processor, or if the shape follows the size of the image.
    """
    from PIL import Image

    if not any(folder.glob(PROCESSOR_SETTINGS)):
        return None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        outputs = [
            processor(Image.new("RGB", (side, side)), return_tensors="np")["pixel_values"] for side in (480, 640)
        ]
    except (OSError, ValueError, KeyError, ImportError) as error:
        print(f"Its image processor gives no input size: {error}")
        return None
    return tuple(outputs[0].shape[1:]) if outputs[0].shape == outputs[1].shape else None
