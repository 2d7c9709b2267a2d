"""Finds the tokenizer, image processor and class names of a model that is given as a bare file."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import State
from veribench.benchmarks.base.tokens import text_settings
from veribench.benchmarks.samples.encoders import ImageEncoder, TextEncoder
from veribench.benchmarks.samples.user_model_inputs import image_inputs
from veribench.core.common.errors import Skip, SkipModel, UsageError
from veribench.core.schema import Spec
from veribench.core.schema.quality import DataKind
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS, TOKENS
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.models import hub
from veribench.utils.models.class_names import read_class_names, read_optional_config
from veribench.utils.models.lookup import resolve

import numpy as np

IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
FORMAT_FOLDERS = ("onnx", "openvino")
PREPROCESSOR_FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*processor_config.json", "*config*.json")
SETTINGS_PATTERNS: dict[DataKind, str] = {"text": "tokenizer*.json", "images": "*processor_config.json"}


def _candidate_folders(spec: Spec, state: State) -> Iterator[Path]:
    """Yield the folders that may hold the model's settings: its own, its hub repository's, and its reference's.

    For a file in a subfolder such as onnx/, the folder above is tried too.
    """
    if "folder" in state:
        yield Path(state["folder"])
    elif (path := Path(spec.source)).is_file():
        if repo := hub.repo_of(path):
            with contextlib.suppress(Skip):
                yield hub.fetch(repo, spec.downloads, ("tokenizer*", SETTINGS_PATTERNS["images"]), weights=False)
        yield from path.parents[: 2 if path.parent.name in FORMAT_FOLDERS else 1]
    if spec.reference and spec.reference != spec.source:
        with contextlib.suppress(Skip, UsageError):
            model = resolve(spec.reference, None, spec.downloads)[0]
            if model.path:
                yield Path(model.path) if Path(model.path).is_dir() else Path(model.path).parent
            elif model.repo:
                yield hub.fetch(model.repo, spec.downloads, weights=False)


def find_preprocessor_folder(spec: Spec, state: State, kind: DataKind) -> Path | None:
    """Return the first folder that holds the model's preprocessing for that kind of data, or None if none does."""
    for folder in _candidate_folders(spec, state):
        if any(folder.glob(SETTINGS_PATTERNS[kind])) or (
            kind == "images" and "pretrained_cfg" in read_optional_config(folder)
        ):
            return folder
    return None


def find_class_names(spec: Spec, state: State) -> list[str]:
    """Return the class names in the first of the model's folders that has any, or an empty list."""
    return next(filter(None, map(read_class_names, _candidate_folders(spec, state))), [])


def text_encoder(folder: Path, inputs: Sequence[ModelInput], as_sentence_model: bool) -> TextEncoder:
    """Return the encoder for the tokenizer in `folder`. Raise SkipModel if the model takes no tokens."""
    names, settings = [str(item.name) for item in inputs], text_settings(folder, as_sentence_model)
    if TOKENS[0] not in names:
        raise SkipModel(f"it has no input named {TOKENS[0]}, so give --data as an .npz of {', '.join(names)}")
    return TextEncoder(folder, settings, [name for name in names if name in TOKEN_INPUTS])


def has_variable_output_size(folder: Path) -> bool:
    """Return whether the preprocessor makes another shape of a wide image than of a square one."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder)
    channels = 1 if np.shape(getattr(processor, "image_mean", ())) == (1,) else 3
    square, wide = (preprocess_image(processor, Image.new("RGB", (width, 96)), channels).shape for width in (96, 160))
    return bool(square != wide)


def image_encoder(folder: Path, inputs: Sequence[ModelInput], any_size: bool) -> ImageEncoder:
    """Return the encoder for the image processor in `folder`. Raise SkipModel unless one input takes images.

    With `any_size`, the model takes whatever height and width its preprocessor makes.
    """
    from transformers import AutoImageProcessor

    targets = image_inputs(inputs)
    if len(targets) != 1:
        raise SkipModel("it does not have exactly one image input, so give --data as an .npz of its inputs")
    processor, shape = AutoImageProcessor.from_pretrained(folder), tuple((targets[0].shape or [])[1:])

    def preprocess(image: object) -> np.ndarray:
        pixels = np.asarray(preprocess_image(processor, image, 1 if 1 in (shape[0], shape[-1]) else 3))
        for candidate in (pixels, pixels.transpose(1, 2, 0)):
            if candidate.shape == shape or any_size:
                return candidate
        raise SkipModel(f"its preprocessor makes images of {pixels.shape}, and {targets[0].name} takes {shape}")

    return ImageEncoder(str(targets[0].name), preprocess)


def preprocess_image(processor: Any, image: Any, channels: int) -> Any:
    """Return the pixel tensor that one of transformers' image processors makes of an RGB image."""
    if channels == 1:
        grey = np.asarray(image.convert("L"))[..., None].copy()
        batch = processor(grey, input_data_format="channels_last", do_convert_rgb=False, return_tensors="pt")
    else:
        batch = processor(image, return_tensors="pt")
    return batch["pixel_values"][0]
