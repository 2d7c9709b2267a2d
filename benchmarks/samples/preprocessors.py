"""The tokenizer or the picture preprocessing of a model that is only a file."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import State
from veribench.benchmarks.base.tokens import text_settings
from veribench.benchmarks.samples.encoders import PictureEncoder, TextEncoder
from veribench.benchmarks.samples.user_model_inputs import picture_inputs
from veribench.core.common.errors import Skip, Unavailable, UsageError
from veribench.core.schema import Spec
from veribench.core.schema.quality import DataKind
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS, TOKENS
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.models import hub
from veribench.utils.models.class_names import classes_in, config_in
from veribench.utils.models.lookup import resolve

import numpy as np

PICTURE_SETTINGS = "preprocessor_config.json"
FORMAT_FOLDERS = ("onnx", "openvino")
FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*processor_config.json", "*config*.json")
SETTINGS: dict[DataKind, str] = {"text": "tokenizer*.json", "images": "*processor_config.json"}


def folders_of(spec: Spec, state: State) -> Iterator[Path]:
    """Where its settings may lie: beside it, above it as in a hub repository, or with the reference."""
    if "folder" in state:
        yield Path(state["folder"])
    elif (path := Path(spec.source)).is_file():
        if repo := hub.repo_of(path):
            with contextlib.suppress(Skip):
                yield hub.fetch(repo, spec.downloads, ("tokenizer*", SETTINGS["images"]), weights=False)
        yield from path.parents[: 2 if path.parent.name in FORMAT_FOLDERS else 1]
    if spec.reference and spec.reference != spec.source:
        with contextlib.suppress(Skip, UsageError):
            model = resolve(spec.reference, None, spec.downloads)[0]
            if model.path:
                yield Path(model.path) if Path(model.path).is_dir() else Path(model.path).parent
            elif model.repo:
                yield hub.fetch(model.repo, spec.downloads, weights=False)


def settings_folder(spec: Spec, state: State, kind: DataKind) -> Path | None:
    for folder in folders_of(spec, state):
        if any(folder.glob(SETTINGS[kind])) or (kind == "images" and "pretrained_cfg" in config_in(folder)):
            return folder
    return None


def classes_beside(spec: Spec, state: State) -> list[str]:
    return next(filter(None, map(classes_in, folders_of(spec, state))), [])


def text_encoder(folder: Path, inputs: Sequence[ModelInput], as_sentence_model: bool) -> TextEncoder:
    names, settings = [str(each.name) for each in inputs], text_settings(folder, as_sentence_model)
    if TOKENS[0] not in names:
        raise Unavailable(f"it has no input named {TOKENS[0]}, so give --data as an .npz of {', '.join(names)}")
    return TextEncoder(folder, settings, [name for name in names if name in TOKEN_INPUTS])


def follows_the_image_size(folder: Path) -> bool:
    """Return whether the preprocessor makes another shape of a wide image than of a square one."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder)
    channels = 1 if np.shape(getattr(processor, "image_mean", ())) == (1,) else 3
    square, wide = (processed(processor, Image.new("RGB", (width, 96)), channels).shape for width in (96, 160))
    return bool(square != wide)


def picture_encoder(folder: Path, inputs: Sequence[ModelInput], any_size: bool) -> PictureEncoder:
    """With `any_size`, the model takes whatever height and width its preprocessor makes."""
    from transformers import AutoImageProcessor

    if len(takers := picture_inputs(inputs)) != 1:
        raise Unavailable("it has no one input that takes a picture, so give --data as an .npz of its inputs")
    processor, wanted = AutoImageProcessor.from_pretrained(folder), tuple((takers[0].shape or [])[1:])

    def preprocess(picture: object) -> np.ndarray:
        pixels = np.asarray(processed(processor, picture, 1 if 1 in (wanted[0], wanted[-1]) else 3))
        for candidate in (pixels, pixels.transpose(1, 2, 0)):
            if candidate.shape == wanted or any_size:
                return candidate
        raise Unavailable(f"its preprocessor makes pictures of {pixels.shape}, and {takers[0].name} takes {wanted}")

    return PictureEncoder(str(takers[0].name), preprocess)


def processed(processor: Any, picture: Any, channels: int) -> Any:
    """By one of transformers' image processors."""
    if channels == 1:
        grey = np.asarray(picture.convert("L"))[..., None].copy()
        made = processor(grey, input_data_format="channels_last", do_convert_rgb=False, return_tensors="pt")
    else:
        made = processor(picture, return_tensors="pt")
    return made["pixel_values"][0]
