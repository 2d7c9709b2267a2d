"""The tokenizer or the picture preprocessing of a model that is only a file."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.scoring.encoders import ArrayEncoder, Encoder, PictureEncoder, TextEncoder
from veribench.benchmarks.scoring.samples import Samples
from veribench.benchmarks.tasks.state import State
from veribench.core.errors import Skip, Unavailable, UsageError
from veribench.core.files import read_text
from veribench.core.quality import DataKind
from veribench.core.schema import Spec
from veribench.utils.catalog import hub
from veribench.utils.catalog.data_inputs import TOKENS, arrays_by_input
from veribench.utils.catalog.hub_configs import class_names
from veribench.utils.catalog.lookup import resolve
from veribench.utils.catalog.model_input import ModelInput

import numpy as np

LABELS = "labels.txt"
PICTURE_SETTINGS = "preprocessor_config.json"
LONGEST_LABELS_BYTES = 10_000_000
FORMAT_FOLDERS = ("onnx", "openvino")
FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*processor_config.json", "config.json")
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
        if any(folder.glob(SETTINGS[kind])) or (kind == "images" and "pretrained_cfg" in _config_in(folder)):
            return folder
    return None


def classes_beside(spec: Spec, state: State) -> list[str]:
    for folder in folders_of(spec, state):
        if (folder / LABELS).is_file():
            return [line.strip() for line in read_text(folder / LABELS, LONGEST_LABELS_BYTES).strip().splitlines()]
        if names := class_names(_config_in(folder)):
            return names
    return []


def _config_in(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def encoder_for(samples: Samples, spec: Spec, state: State, inputs: Sequence[ModelInput], padded: bool) -> Encoder:
    names, kind = [str(each.name) for each in inputs], samples.data.kind
    if kind == "arrays":
        return ArrayEncoder(samples, arrays_by_input(samples.data, names))
    if not (folder := state.get("preprocessor")):
        wanted = "tokenizer.json" if kind == "text" else PICTURE_SETTINGS
        raise Unavailable(
            f"nothing tells how {samples.data.name} becomes its inputs. Put its {wanted} beside it, "
            "or give --data as an .npz with an array for each input"
        )
    if kind == "text":
        if not (ids := next((each for each in inputs if each.name == TOKENS[0]), None)):
            raise Unavailable(f"it has no input named {TOKENS[0]}, so give --data as an .npz of {', '.join(names)}")
        length = int((ids.shape or [0])[-1])
        return TextEncoder(samples, folder, [name for name in names if name in TOKENS], length, padded)
    return _pictures(samples, folder, inputs)


def _pictures(samples: Samples, folder: str, inputs: Sequence[ModelInput]) -> Encoder:
    from transformers import AutoImageProcessor

    if len(takers := [each for each in inputs if len(each.shape or []) == 4]) != 1:
        raise Unavailable("it has no one input that takes a picture, so give --data as an .npz of its inputs")
    processor, wanted = AutoImageProcessor.from_pretrained(folder), tuple((takers[0].shape or [])[1:])

    def preprocess(picture: object) -> np.ndarray:
        pixels = np.asarray(processed(processor, picture, 1 if 1 in (wanted[0], wanted[-1]) else 3))
        for candidate in (pixels, pixels.transpose(1, 2, 0)):
            if candidate.shape == wanted:
                return candidate
        raise Unavailable(f"its preprocessor makes pictures of {pixels.shape}, and {takers[0].name} takes {wanted}")

    return PictureEncoder(samples, str(takers[0].name), preprocess)


def processed(processor: Any, picture: Any, channels: int) -> Any:
    """By one of transformers' image processors."""
    if channels == 1:
        grey = np.asarray(picture.convert("L"))[..., None].copy()
        made = processor(grey, input_data_format="channels_last", do_convert_rgb=False, return_tensors="pt")
    else:
        made = processor(picture, return_tensors="pt")
    return made["pixel_values"][0]
