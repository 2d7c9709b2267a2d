"""Image classifiers from torchvision, timm and transformers, each with its own preprocessing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files, describe_folder, model_folder
from veribench.benchmarks.base.state import State
from veribench.benchmarks.samples.preprocessors import IMAGE_PROCESSOR_FILE, preprocess_image
from veribench.core.common.cache import content_digest
from veribench.core.common.errors import Skip
from veribench.core.common.files import digest
from veribench.core.schema import Spec
from veribench.utils.config import ModelInfo
from veribench.utils.models import hub_files
from veribench.utils.models.downloads import fetch_weights, torch_checkpoint

RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}  # PIL's numbers


def transform_as_processor_config(transform: Any) -> dict[str, Any] | None:
    """Return torchvision's preset or timm's list of steps as a preprocessor_config.json, if it has that form."""
    steps = {type(step).__name__: step for step in getattr(transform, "transforms", ())}
    if steps:
        if not {"Resize", "CenterCrop"} <= steps.keys():
            return None
        size, crop, method = steps["Resize"].size, list(steps["CenterCrop"].size), steps["Resize"].interpolation
        mean, std = (
            [round(value, 6) for value in values.tolist()]
            for values in (steps["Normalize"].mean, steps["Normalize"].std)
        )
    else:
        size, crop, method = transform.resize_size[0], transform.crop_size * 2, transform.interpolation
        mean, std = list(transform.mean), list(transform.std)
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": size} if isinstance(size, int) else {"height": size[0], "width": size[1]},
        "resample": RESAMPLING[method.value],
        "crop_size": {"height": crop[0], "width": crop[1]},
        "rescale_factor": 1 / 255,
        "image_mean": mean,
        "image_std": std,
    }


class Classifier(ABC):
    """An image classifier as one library holds it."""

    def __init__(self, spec: Spec, state: State) -> None:
        self.spec = spec
        self.state = state

    @abstractmethod
    def fetch(self, model: ModelInfo) -> State:
        """Download the weights if need be, and return where they are and their digests."""

    @abstractmethod
    def build(self) -> Any:
        """Return the torch module, from pixels to logits."""

    @abstractmethod
    def transform(self, module: Callable[[], Any]) -> Callable[[Any], Any]:
        """Return the preprocessing from an RGB image to a tensor. `module` gives the model, where that is needed."""

    @abstractmethod
    def labels(self, module: Any) -> list[str]:
        """Return the class names in order, or an empty list if they are unknown."""


def _imagenet_labels() -> list[str]:
    from torchvision.models import ResNet18_Weights

    return list(ResNet18_Weights.DEFAULT.meta["categories"])


class TorchvisionClassifier(Classifier):
    """A torchvision architecture, with its default weights or, where the registry names a repository, timm's."""

    def fetch(self, model: ModelInfo) -> State:
        self.state["architecture"] = model.source
        if self.spec.weights == "random":
            return self.state
        if model.repo:
            return self.state | describe_folder(model_folder(model, self.spec), self.spec)
        url = self._default_weights().url
        file = torch_checkpoint(url.rpartition("/")[2])
        fetch_weights(url, file, self.spec.downloads)
        return self.state | describe_files([file])

    def build(self) -> Any:
        import torch
        from safetensors.torch import load_file
        from torchvision.models import get_model

        name = self.state["architecture"]
        if "folder" not in self.state:
            return get_model(name, weights=self._default_weights() if self.spec.weights == "pretrained" else None)
        with torch.device("meta"):  # skips initialising weights that are about to be replaced
            module = get_model(name)
        module.load_state_dict(load_file(Path(self.state["folder"]) / "model.safetensors"), assign=True)
        return module

    def transform(self, module: Callable[[], Any]) -> Any:
        from torchvision.transforms import InterpolationMode

        overrides = {}
        if "folder" in self.state:
            config = hub_files.read_model_config(Path(self.state["folder"]))["pretrained_cfg"]
            side = config["input_size"][-1]
            overrides = {"crop_size": side, "resize_size": int(side / config["crop_pct"])}
            overrides |= {"mean": config["mean"], "std": config["std"]}
            overrides["interpolation"] = InterpolationMode(config["interpolation"])
        return self._default_weights().transforms(**overrides)

    def labels(self, module: Any) -> list[str]:
        return _imagenet_labels()

    def _default_weights(self) -> Any:
        from torchvision.models import get_model_weights

        return get_model_weights(self.state["architecture"]).DEFAULT


class TimmClassifier(Classifier):
    """A timm model, from the hub or a local folder."""

    def fetch(self, model: ModelInfo) -> State:
        if self.spec.weights == "pretrained" or model.path:
            return describe_folder(model_folder(model, self.spec), self.spec)
        import timm

        name = model.source.partition("/")[2]
        if not timm.is_model(name):
            raise Skip(f"timm {timm.__version__} has no architecture named {name}")
        return {"architecture": name}

    def build(self) -> Any:
        import timm

        name = self.state.get("architecture") or f"local-dir:{self.state['folder']}"
        return timm.create_model(name, pretrained=self.spec.weights == "pretrained")

    def transform(self, module: Callable[[], Any]) -> Any:
        from timm.data import create_transform, resolve_model_data_config
        from torchvision.transforms import Grayscale

        config = resolve_model_data_config(module())
        steps = create_transform(**config)
        steps.data_config = config  # A model card's lines may need it to rebuild the steps.
        if config["input_size"][0] == 1:
            steps.transforms.insert(0, Grayscale())
        return steps

    def labels(self, module: Any) -> list[str]:
        names = module.pretrained_cfg.get("label_names")
        if names:
            return list(names)
        return _imagenet_labels() if module.num_classes == 1000 else []


class TransformersClassifier(Classifier):
    """A transformers image classifier, with its image processor."""

    def fetch(self, model: ModelInfo) -> State:
        return describe_folder(model_folder(model, self.spec, ("*processor_config.json",)), self.spec)

    def build(self) -> Any:
        from veribench.benchmarks.models.hugging_face import LogitsWrapper, load_transformers_model

        from transformers import AutoModelForImageClassification

        return LogitsWrapper(
            load_transformers_model(AutoModelForImageClassification, self.state["folder"], self.spec), ["pixel_values"]
        )

    def transform(self, module: Callable[[], Any]) -> Any:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(self.state["folder"])
        channels = hub_files.read_model_config(Path(self.state["folder"])).get("num_channels", 3)
        return lambda image: preprocess_image(processor, image, channels)

    def labels(self, module: Any) -> list[str]:
        return [label for _, label in sorted(module.model.config.id2label.items())]


class CheckpointClassifier(Classifier):
    """A user's weights in a library's architecture, with the preprocessing beside them, or the architecture's."""

    def fetch(self, model: ModelInfo) -> State:
        from veribench.benchmarks.models.checkpoints import describe_checkpoint

        state, folder = describe_checkpoint(self.spec), Path(self.spec.source).parent
        if (folder / IMAGE_PROCESSOR_FILE).is_file():
            settings = [state["settings_digest"], content_digest([folder / IMAGE_PROCESSOR_FILE])]
            state |= {"preprocessor": str(folder), "settings_digest": digest(settings)}
        return state

    def build(self) -> Any:
        from veribench.benchmarks.models.checkpoints import load_checkpoint

        module, architecture = load_checkpoint(self.spec)
        module.architecture = architecture
        return module

    def transform(self, module: Callable[[], Any]) -> Any:
        if "preprocessor" not in self.state:
            return module().architecture.transform(module())
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(self.state["preprocessor"])
        return lambda image: preprocess_image(processor, image, self.spec.kwargs.get("in_chans", 3))

    def labels(self, module: Any) -> list[str]:
        *_, head = module.parameters()
        return _imagenet_labels() if len(head) == 1000 else []


CLASSIFIERS: dict[str, type[Classifier]] = {
    "torchvision": TorchvisionClassifier,
    "timm": TimmClassifier,
    "transformers": TransformersClassifier,
    "state_dict": CheckpointClassifier,
}
