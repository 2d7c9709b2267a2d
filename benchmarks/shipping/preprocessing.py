"""The tokenizer or picture settings that go beside a model, and the lines that use them."""

import json
import shutil
from pathlib import Path
from typing import Any

from veribench.benchmarks.scoring.preprocessors import LABELS, PICTURE_SETTINGS, classes_beside, settings_folder
from veribench.benchmarks.shipping.way import Way
from veribench.benchmarks.tasks.classification import Classification
from veribench.benchmarks.tasks.detection import PADDING, Detection
from veribench.benchmarks.tasks.task import Task
from veribench.utils.catalog.data_inputs import TOKENS

RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}  # PIL's numbers
PICTURE = 'picture = Image.new("RGB", ({}, {}))  # yours: Image.open(...).convert("RGB")'


def write_preprocessing(task: Task, way: Way, folder: Path, output_sizes: set[int]) -> list[str]:
    """Returns the lines that make `inputs` of an example."""
    spec, state, timed = task.spec, task.state, task.inputs()
    is_own = not task.by_rows or state["loader"] == "state_dict"
    classes = (classes_beside(spec, state) if is_own else []) or task.classes()
    if classes and (len(classes) in output_sizes or not is_own):
        (folder / LABELS).write_text("".join(" ".join(name.split()) + "\n" for name in classes), encoding="utf-8")
    is_fixed = task.batch_size > 1 and not way.open_axes.get("pixels")
    to_the_batch = [f'inputs["pixels"] = inputs["pixels"].repeat({task.batch_size}, 0)'] if is_fixed else []
    if isinstance(task, Detection):
        return _for_a_detector(task.params["image_size"], folder) + to_the_batch
    if isinstance(task, Classification) and state["loader"] != "transformers" and "preprocessor" not in state:
        lines = _from_transforms(task.preprocessing(), folder)
        return lines and lines + to_the_batch
    if set(timed) <= set(TOKENS) and (source := settings_folder(spec, state, "text")):
        return _tokenizer(source, task, way, folder)
    name, pixels = next(iter(timed.items()))
    if len(timed) == 1 and pixels.ndim == 4 and (source := settings_folder(spec, state, "images")):
        for file in source.glob("*processor_config.json"):
            shutil.copyfile(file, folder / file.name)
        if (folder / PICTURE_SETTINGS).is_file() and pixels.shape[1] in (1, 3):
            return _processor(name, pixels.shape[1:], 1 if 0 in way.open_axes.get(name, ()) else len(pixels))
    if any(rows.dtype.kind in "OU" for rows in timed.values()):
        return []
    examples = ", ".join(f'{name!r}: np.ones({rows.shape}, "{rows.dtype}")' for name, rows in timed.items())
    return ["import numpy as np", f"inputs = {{{examples}}}  # yours"]


def _tokenizer(source: Path, task: Task, way: Way, folder: Path) -> list[str]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    file.write_text(json.dumps({k: v for k, v in settings.items() if not k.endswith(("_file", "_path"))}, indent=2))
    (batch, length), open_axes = next(iter(task.inputs().values())).shape, way.open_axes.get(TOKENS[0], ())
    padding = "True" if 1 in open_axes else '"max_length"'
    return [
        "from transformers import AutoTokenizer",
        f'texts = ["Your own text."]{"" if 0 in open_axes else f" * {batch}"}',
        'tokens = AutoTokenizer.from_pretrained(".")(',
        f'    texts, padding={padding}, truncation=True, max_length={length}, return_tensors="np"'
        + (", return_token_type_ids=True" if TOKENS[2] in task.inputs() else ""),
        ")",
        f"inputs = {{name: tokens[name] for name in {list(task.inputs())}}}",
    ]


def _processor(name: str, shape: tuple[int, ...], batch: int) -> list[str]:
    channels, height, width = shape
    pictures = "[picture]" if channels == 3 else '[np.asarray(picture.convert("L"))[..., None]]'
    return [
        *(["import numpy as np"] if channels == 1 else []),
        "from PIL import Image",
        "from transformers import AutoImageProcessor",
        PICTURE.format(width, height),  # which suits a processor that does not resize
        'processor = AutoImageProcessor.from_pretrained(".")',
        f'made = processor({pictures}{"" if batch == 1 else f" * {batch}"}, return_tensors="pt"'
        + (', input_data_format="channels_last", do_convert_rgb=False)' if channels == 1 else ")"),
        f'inputs = {{{name!r}: made["pixel_values"].numpy()}}',
    ]


def _from_transforms(transform: Any, folder: Path) -> list[str]:
    """torchvision's preset, or timm's list of steps."""
    if steps := {type(step).__name__: step for step in getattr(transform, "transforms", ())}:
        if not {"Resize", "CenterCrop"} <= steps.keys():
            (folder / "preprocessing.txt").write_text(f"{transform}\n")
            return []
        size, crop, method = steps["Resize"].size, list(steps["CenterCrop"].size), steps["Resize"].interpolation
        mean, std = (
            [round(each, 6) for each in values.tolist()] for values in (steps["Normalize"].mean, steps["Normalize"].std)
        )
    else:
        size, crop, method = transform.resize_size[0], transform.crop_size * 2, transform.interpolation
        mean, std = list(transform.mean), list(transform.std)
    settings = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": size} if isinstance(size, int) else {"height": size[0], "width": size[1]},
        "resample": RESAMPLING[method.value],
        "crop_size": {"height": crop[0], "width": crop[1]},
        "rescale_factor": 1 / 255,
        "image_mean": mean,
        "image_std": std,
    }
    (folder / PICTURE_SETTINGS).write_text(json.dumps(settings, indent=2))
    grey = "T.Grayscale(), " if len(mean) == 1 else ""
    return [
        "from PIL import Image",
        "from torchvision import transforms as T",
        PICTURE.format(640, 480),
        f"steps = [{grey}T.Resize({size}, T.InterpolationMode.{method.name}), T.CenterCrop({crop}), T.ToTensor()]",
        f'inputs = {{"pixels": T.Compose([*steps, T.Normalize({mean}, {std})])(picture)[None].numpy()}}',
    ]


def _for_a_detector(side: int, folder: Path) -> list[str]:
    settings = {"size": {"height": side, "width": side}, "letterbox_colour": PADDING, "rescale_factor": 1 / 255}
    (folder / "preprocessing.json").write_text(json.dumps(settings, indent=2))
    return [
        "import numpy as np",
        "from PIL import Image, ImageOps",
        PICTURE.format(640, 480),
        f"square = np.asarray(ImageOps.pad(picture, ({side}, {side}), color={PADDING}), np.float32) / 255",
        'inputs = {"pixels": square.transpose(2, 0, 1)[None].copy()}  # the outputs are candidates, before NMS',
    ]
