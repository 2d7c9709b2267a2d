"""Any transformers model, for a plain forward pass."""

import inspect
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_folder, folder_with_any, model_folder
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.models.hugging_face import lacks, load
from veribench.benchmarks.models.positional import PositionalCall
from veribench.benchmarks.models.user_models import TorchOriginal, tensors_for
from veribench.benchmarks.samples.encoders import Encoder, TextEncoder
from veribench.benchmarks.samples.reference_libraries import Library, transformers_image, transformers_text
from veribench.benchmarks.task.task import Task
from veribench.core.schema import BATCH, Input
from veribench.core.worker.arrays import leaves
from veribench.utils.config import ModelInfo
from veribench.utils.inputs.model_input import ModelInput

import torch
import transformers

PROCESSOR_SETTINGS = "*processor_config.json"


class FromTheHub(TorchOriginal):
    def inputs(self, model: ModelInfo) -> list[Input]:
        if not any(each.name == "pixel_values" for each in model.inputs):
            return model.inputs
        if not (sizes := _picture_sizes(folder_with_any(model, self.spec, (PROCESSOR_SETTINGS,)))):
            return model.inputs
        pictures = ModelInput(name="pixel_values", shape=[BATCH, *sizes], shape_from="preprocessor")
        return [pictures if each.name == pictures.name else each for each in model.inputs]

    def describe(self, model: ModelInfo) -> State:
        return describe_folder(model_folder(model, self.spec), self.spec)

    def check(self, task: Task, inputs: Arrays) -> None:
        """A checkpoint may leave out what inference never reads. Gradients show which those are."""
        module = task.shared_module()
        missing = set(getattr(module.model, "missing_weights", ()))
        parameters = {name: each for name, each in module.model.named_parameters() if name in missing}
        if unknown := missing - parameters.keys():
            raise lacks(unknown, self.spec)
        if not parameters:
            return
        outputs = [
            each.sum() for each in leaves(module(*tensors_for(module, inputs))) if getattr(each, "grad_fn", None)
        ]
        gradients = torch.autograd.grad(outputs, list(parameters.values()), allow_unused=True)
        if used := [name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None]:
            raise lacks(used, self.spec)

    def module(self, device: Any = "cpu") -> PositionalCall:
        model = load(self._kind(), self.state["folder"], self.spec, may_lack=".")
        constants = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        return PositionalCall(model, self.input_names, (), **constants)

    def library(self, encoder: Encoder, device: str) -> Library | None:
        folder = self.state["folder"]
        if isinstance(encoder, TextEncoder):
            return transformers_text(self._kind(), folder, device, encoder.settings["most_tokens"], only_logits=False)
        is_grey = self.state["inputs"][0]["shape"][1] == 1  # which transformers' processors do not read
        return None if is_grey else transformers_image(self._kind(), folder, device, only_logits=False)

    def _kind(self) -> Any:
        architecture = (transformers.AutoConfig.from_pretrained(self.state["folder"]).architectures or ["AutoModel"])[0]
        return getattr(transformers, architecture, transformers.AutoModel)


def _picture_sizes(folder: Path) -> tuple[int, ...] | None:
    """What its preprocessor makes of a square picture. None if it has none, or leaves the size alone."""
    from PIL import Image

    if not any(folder.glob(PROCESSOR_SETTINGS)):
        return None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        made = [processor(Image.new("RGB", (side, side)), return_tensors="np")["pixel_values"] for side in (480, 640)]
    except (OSError, ValueError, KeyError, ImportError) as error:
        print(f"Its preprocessor tells no size: {error}")
        return None
    return tuple(made[0].shape[1:]) if made[0].shape == made[1].shape else None
