"""The tokenizer or image settings that go beside a model, and the card's lines from a raw sample to the answer."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from veribench.benchmarks.base.tokens import SENTENCE_SETTINGS
from veribench.benchmarks.export.usage_code import Way
from veribench.benchmarks.models.image_models import RESAMPLING, settings_of_transform
from veribench.benchmarks.samples.encoders import TextEncoder
from veribench.benchmarks.samples.preprocessors import PICTURE_SETTINGS, classes_beside
from veribench.benchmarks.workloads.classification import Classification
from veribench.benchmarks.workloads.detection import MOST_DETECTIONS, PADDING, Detection
from veribench.benchmarks.workloads.forward import Forward
from veribench.benchmarks.workloads.task import Task
from veribench.core.common.errors import Failure
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.models.class_names import LABELS

RUN = "outputs = run(inputs)"
PICTURE = 'picture = Image.new("RGB", ({}, {}))  # yours: Image.open(...)'
UPRIGHT_RGB = [
    "picture = ImageOps.exif_transpose(picture)  # as the camera was held",
    'if picture.mode.startswith("I"):  # 16 bits would be clipped, and not scaled',
    '    picture = picture.convert("I").point(lambda value: value / 256)',
    'picture = picture.convert("RGB")',
]


@dataclass(frozen=True)
class Usage:
    """The part of a card that uses the model. The check runs these very lines, with other samples as the example."""

    setup: list[str]
    example: str  # the line that the reader replaces
    steps: list[str]  # from the example to `outputs`
    takes: Literal["texts", "pairs", "picture", "arrays"]  # the first two are both in the variable `texts`
    answers: str = "outputs"  # an expression for what the model's library would answer, with a batch axis
    rows: int | None = None  # that a batch must have, if it is fixed
    picture_size: tuple[int, int] | None = None  # that the reader must bring, if nothing resizes an image
    notes: list[str] = field(default_factory=list)

    @property
    def lines(self) -> list[str]:
        return [*self.setup, self.example, *self.steps]


def write_preprocessing(task: Task, way: Way, folder: Path, output_sizes: set[int]) -> Usage | None:
    """Write the labels and the preprocessing. Return None for a model whose inputs no line can make."""
    spec, state, timed = task.spec, task.state, task.inputs()
    is_own = not task.by_rows or state["loader"] == "state_dict"
    classes = state.get("classes") or (classes_beside(spec, state) if is_own else []) or task.classes()
    if classes and (len(classes) in output_sizes or not is_own):
        (folder / LABELS).write_text("".join(" ".join(name.split()) + "\n" for name in classes), encoding="utf-8")
    encoder, name = task.raw_encoder(), task.input_of_any_length
    rows = None if task.batch_axis in way.open_axes.get(name, ()) else task.batch_size
    if isinstance(task, Detection):
        return _for_a_detector(task, folder, rows)
    if isinstance(encoder, TextEncoder) and set(timed) <= set(TOKENS):
        return _for_texts(encoder, task, way, folder, rows)
    if isinstance(task, Classification):
        if source := state.get("preprocessor") or (state["loader"] == "transformers" and state["folder"]):
            return _for_a_processor(Path(source), name, timed[name].shape[1:], folder, rows)
        return _for_transforms(task.preprocessing(), folder, rows)
    if isinstance(task, Forward) and task.preprocessor and task.preprocessor[0] == "images" and len(timed) == 1:
        return _for_a_processor(task.preprocessor[1], name, timed[name].shape[1:], folder, rows)
    if any(each.dtype.kind in "OU" for each in timed.values()):
        return None
    examples = ", ".join(f'{name!r}: np.ones({each.shape}, "{each.dtype}")' for name, each in timed.items())
    return Usage(["import numpy as np"], f"inputs = {{{examples}}}  # yours", [RUN], "arrays")


def _for_texts(encoder: TextEncoder, task: Task, way: Way, folder: Path, rows: int | None) -> Usage:
    settings, names, length = encoder.settings, list(task.inputs()), task.inputs()[TOKENS[0]].shape[-1]
    most, is_open = settings["most_tokens"], 1 in way.open_axes.get(TOKENS[0], ())
    if not is_open and most != length:
        advice = f". Time it at {most} tokens, or export another variant" if most else ""
        raise Failure(f"it would take only the {length} tokens that were timed, and the model reads more{advice}")
    _save_tokenizer(encoder, folder)
    takes_pairs = bool(settings["cross_encoder_activation"] or (task.spec.data and task.spec.data.has_pairs))
    example = '[("Your first text.", "Your second text.")]' if takes_pairs else '["Your own text."]'
    steps = []
    if settings["prompt"] or settings["lowercase"]:
        lower = ".lower()" if settings["lowercase"] else ""
        first = f"({settings['prompt']!r} + text){lower}" if settings["prompt"] else f"text{lower}"
        each = f"({first}, other{lower}) for text, other" if takes_pairs else f"{first} for text"
        steps.append(f"texts = [{each} in texts]  # as the model's own settings ask")
    arguments = [
        "padding=True" if is_open else 'padding="max_length"',
        *([f"truncation=True, max_length={most}"] if most else []),
        'return_tensors="np"',
    ]
    steps.append(f"tokens = tokenizer(texts, {', '.join(arguments)})")
    if TOKENS[2] in names and TOKENS[2] not in encoder.tokenizer("a"):
        steps.append('tokens["token_type_ids"] = 0 * tokens["input_ids"]  # this tokenizer gives none')
    steps += [f"inputs = {{name: tokens[name] for name in {names}}}", RUN]
    return Usage(
        ["from transformers import AutoTokenizer", 'tokenizer = AutoTokenizer.from_pretrained(".")'],
        f"texts = {example}{f' * {rows}' if rows else ''}",
        steps,
        "pairs" if takes_pairs else "texts",
        rows=rows,
    )


def _save_tokenizer(encoder: TextEncoder, folder: Path) -> None:
    encoder.tokenizer.save_pretrained(folder)
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    kept = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path"))}  # local paths
    file.write_text(json.dumps(kept | {"padding_side": encoder.settings["padding_side"]}, indent=2))
    if encoder.settings["prompt"] or encoder.settings["lowercase"]:
        for name in (name for name in SENTENCE_SETTINGS if (encoder.folder / name).is_file()):
            shutil.copyfile(encoder.folder / name, folder / name)


def _repeated(name: str, rows: int | None) -> list[str]:
    return [f"inputs[{name!r}] = inputs[{name!r}].repeat({rows}, 0)"] if rows and rows > 1 else []


def _for_a_processor(source: Path, name: str, shape: tuple[int, ...], folder: Path, rows: int | None) -> Usage:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(source)
    for file in list(source.glob("*processor_config.json")) or [source / "config.json"]:  # timm keeps it in the last
        shutil.copyfile(file, folder / file.name)
    channels_last = shape[0] not in (1, 3)
    channels, height, width = (shape[-1], *shape[:-1]) if channels_last else shape
    if channels == 1:
        grey = 'input_data_format="channels_last", do_convert_rgb=False'
        call = f'processor([np.array(picture.convert("L"))[..., None]], return_tensors="pt", {grey})'
    else:
        call = 'processor([picture], return_tensors="pt")'
    order = ".transpose(0, 2, 3, 1).copy()" if channels_last else ""
    return Usage(
        [
            *(["import numpy as np"] if channels == 1 else []),
            "from PIL import Image, ImageOps",
            "from transformers import AutoImageProcessor",
            'processor = AutoImageProcessor.from_pretrained(".")',
        ],
        PICTURE.format(width, height),
        [
            *UPRIGHT_RGB,
            f"made = {call}",
            f'inputs = {{{name!r}: made["pixel_values"].numpy(){order}}}',
            *_repeated(name, rows),
            RUN,
        ],
        "picture",
        rows=rows,
        picture_size=None if getattr(processor, "do_resize", True) else (width, height),
    )


def _for_transforms(transform: Any, folder: Path, rows: int | None) -> Usage:
    """`transform` is torchvision's preset, or timm's list of steps."""
    if settings := settings_of_transform(transform):
        (folder / PICTURE_SETTINGS).write_text(json.dumps(settings, indent=2))
        size, crop = settings["size"].get("shortest_edge") or list(settings["size"].values()), settings["crop_size"]
        method = next(name for name, number in RESAMPLING.items() if number == settings["resample"]).upper()
        grey = "T.Grayscale(), " if len(settings["image_mean"]) == 1 else ""
        setup = [
            "from torchvision import transforms as T",
            f"steps = [{grey}T.Resize({size}, T.InterpolationMode.{method}), T.CenterCrop({list(crop.values())})]",
            f"normalize = T.Normalize({settings['image_mean']}, {settings['image_std']})",
            "transform = T.Compose([*steps, T.ToTensor(), normalize])",
        ]
    else:  # only timm has the steps for this crop
        setup = ["import timm", f"transform = timm.data.create_transform(**{transform.data_config})"]
    steps = [*UPRIGHT_RGB, 'inputs = {"pixels": transform(picture)[None].numpy()}', *_repeated("pixels", rows), RUN]
    return Usage(["from PIL import Image, ImageOps", *setup], PICTURE.format(640, 480), steps, "picture", rows=rows)


def _for_a_detector(task: Detection, folder: Path, rows: int | None) -> Usage:
    from veribench.benchmarks.models.yolo import CONFIDENCE, NMS_OVERLAP

    side = task.params["image_size"]
    settings = {"size": {"height": side, "width": side}, "letterbox_colour": [PADDING] * 3, "rescale_factor": 1 / 255}
    (folder / "preprocessing.json").write_text(json.dumps(settings, indent=2))
    suppression = [
        "sized = np.hstack([boxes[found, :2], boxes[found, 2:] - boxes[found, :2]])",
        f"best = cv2.dnn.NMSBoxesBatched(sized, confidence[found], classes[found].astype(np.int32), 0, {NMS_OVERLAP})",
        f"found = found[np.array(best, int)][:{MOST_DETECTIONS}]",
    ]
    steps = [
        *UPRIGHT_RGB,
        f"size = np.maximum(1, np.round(np.array(picture.size) * ({side} / max(picture.size)))).astype(int)",
        f"(width, height), (left, top) = size, ({side} - size) // 2",
        f"square = np.full(({side}, {side}, 3), {PADDING}, np.uint8)",
        "square[top : top + height, left : left + width] = cv2.resize(np.asarray(picture), (width, height))",
        'inputs = {"pixels": square.transpose(2, 0, 1)[None].copy() / np.float32(255)}',
        *_repeated("pixels", rows),
        f"{RUN}  # every candidate",
        "boxes, confidence, classes = (each[0] for each in outputs)",
        f"found = np.flatnonzero(confidence > {CONFIDENCE})",
        *(suppression if task.state["needs_nms"] else []),
        "boxes = (boxes[found] - [left, top] * 2) * np.tile(picture.size / size, 2)",
        "boxes = boxes.clip(0, picture.size * 2)  # left, top, right and bottom, in the picture's own pixels",
        "confidence, classes = confidence[found], classes[found]",
    ]
    return Usage(
        ["import cv2", "import numpy as np", "from PIL import Image, ImageOps"],
        PICTURE.format(640, 480),
        steps,
        "picture",
        '[boxes[None], confidence[None], classes[None], inputs["pixels"]]',
        rows,
        notes=[
            f"Images are letterboxed to {side} x {side}, as Ultralytics' predict does with imgsz={side}, rect=False."
        ],
    )
