"""A model card's usage lines for the common kinds of input, and the tokenizer or image settings that they load."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from veribench.benchmarks.base.state import Arrays, TextSettings
from veribench.benchmarks.base.tokens import SENTENCE_SETTINGS
from veribench.benchmarks.samples.encoders import TextEncoder
from veribench.benchmarks.task.model import TaskModel
from veribench.core.common.errors import Failure
from veribench.utils.inputs.data_inputs import TOKENS

RUN_LINE = "outputs = run(inputs)"
EXAMPLE_IMAGE_LINE = 'image = Image.new("RGB", ({}, {}))  # yours: Image.open(...)'
UPRIGHT_RGB_LINES = [
    "image = ImageOps.exif_transpose(image)  # as the camera was held",
    'if image.mode.startswith("I"):  # 16 bits would be clipped, and not scaled',
    '    image = image.convert("I").point(lambda value: value / 256)',
    'image = image.convert("RGB")',
]


@dataclass(frozen=True)
class ExportTarget:
    """The folder that a model has just been exported to, and the shapes that the exported model takes."""

    folder: Path
    dynamic_axes: dict[str, list[int]]  # the dynamic axes of each input
    fixed_batch_size: int | None  # None if the batch axis is dynamic


@dataclass(frozen=True)
class Usage:
    """The lines of a model card that use the model. The export's check runs these very lines on other samples.

    They may call `run(inputs)`, which the runtime's lines define.
    """

    setup: list[str]
    example: str  # the line that the reader replaces with a sample
    steps: list[str]  # the lines from the example to `outputs`
    input_kind: Literal["texts", "pairs", "image", "arrays"]  # the example sets `texts`, `texts`, `image` or `inputs`
    answers: str = "outputs"  # an expression for what the model's library would answer, with a batch axis
    fixed_batch_size: int | None = None
    image_size: tuple[int, int] | None = None  # the size that the reader's image must have, if nothing resizes it
    notes: list[str] = field(default_factory=list)

    @property
    def lines(self) -> list[str]:
        """Return all the lines, in order."""
        return [*self.setup, self.example, *self.steps]


def array_usage(inputs: Arrays) -> Usage | None:
    """Return lines that call the model on arrays of ones, or None if an input holds strings or objects."""
    if any(array.dtype.kind in "OU" for array in inputs.values()):
        return None
    examples = ", ".join(f'{name!r}: np.ones({array.shape}, "{array.dtype}")' for name, array in inputs.items())
    return Usage(["import numpy as np"], f"inputs = {{{examples}}}  # yours", [RUN_LINE], "arrays")


def text_usage(encoder: TextEncoder, task: TaskModel, target: ExportTarget, takes_pairs: bool) -> Usage:
    """Save the tokenizer, and return lines that run the model on texts, or on pairs of them.

    Raise Failure if the export has a fixed length, and that would truncate texts which the model can read.
    """
    settings, inputs = encoder.settings, task.inputs()
    names, timed_length, max_tokens = list(inputs), inputs[TOKENS[0]].shape[-1], settings["most_tokens"]
    has_dynamic_length = 1 in target.dynamic_axes.get(TOKENS[0], ())
    if not has_dynamic_length and max_tokens != timed_length:
        advice = f". Time it at {max_tokens} tokens, or export another variant" if max_tokens else ""
        raise Failure(f"it would take only the {timed_length} tokens that were timed, and the model reads more{advice}")
    _save_tokenizer(encoder, target.folder)
    example = '[("Your first text.", "Your second text.")]' if takes_pairs else '["Your own text."]'
    if (target.fixed_batch_size or 1) > 1:
        example += f" * {target.fixed_batch_size}"
    arguments = "padding=True" if has_dynamic_length else 'padding="max_length"'
    if max_tokens:
        arguments += f", truncation=True, max_length={max_tokens}"
    steps = [*_prompt_lines(settings, takes_pairs), f'tokens = tokenizer(texts, {arguments}, return_tensors="np")']
    if TOKENS[2] in names and TOKENS[2] not in encoder.tokenizer("a"):
        steps.append('tokens["token_type_ids"] = 0 * tokens["input_ids"]  # this tokenizer gives none')
    return Usage(
        ["from transformers import AutoTokenizer", 'tokenizer = AutoTokenizer.from_pretrained(".")'],
        f"texts = {example}",
        [*steps, f"inputs = {{name: tokens[name] for name in {names}}}", RUN_LINE],
        "pairs" if takes_pairs else "texts",
        fixed_batch_size=target.fixed_batch_size,
    )


def _prompt_lines(settings: TextSettings, takes_pairs: bool) -> list[str]:
    """Return the line that adds the model's prompt to the texts and lowercases them, if it needs either."""
    if not (settings["prompt"] or settings["lowercase"]):
        return []
    lower = ".lower()" if settings["lowercase"] else ""
    first = f"({settings['prompt']!r} + text){lower}" if settings["prompt"] else f"text{lower}"
    item = f"({first}, other{lower}) for text, other" if takes_pairs else f"{first} for text"
    return [f"texts = [{item} in texts]  # as the model's own settings ask"]


def _save_tokenizer(encoder: TextEncoder, folder: Path) -> None:
    """Save the tokenizer without the local paths in its settings, and with any file that holds the model's prompt."""
    encoder.tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes())
    portable = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path"))}
    file.write_text(json.dumps(portable | {"padding_side": encoder.settings["padding_side"]}, indent=2))
    if encoder.settings["prompt"] or encoder.settings["lowercase"]:
        for name in SENTENCE_SETTINGS:
            if (encoder.folder / name).is_file():
                shutil.copyfile(encoder.folder / name, folder / name)


def fill_batch_lines(name: str, target: ExportTarget) -> list[str]:
    """Return the line that repeats one sample of that input to fill a fixed batch, if that is needed."""
    size = target.fixed_batch_size
    return [f"inputs[{name!r}] = inputs[{name!r}].repeat({size}, 0)"] if size and size > 1 else []


def image_processor_usage(source: Path, task: TaskModel, target: ExportTarget) -> Usage:
    """Copy the settings of the transformers image processor in `source`, and return lines that use it on an image."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(source)
    for file in list(source.glob("*processor_config.json")) or [source / "config.json"]:  # timm uses config.json
        shutil.copyfile(file, target.folder / file.name)
    name = task.variable_length_input
    shape = task.inputs()[name].shape[1:]
    channels_last = shape[0] not in (1, 3)
    channels, height, width = (shape[-1], *shape[:-1]) if channels_last else shape
    setup = [
        "from PIL import Image, ImageOps",
        "from transformers import AutoImageProcessor",
        'processor = AutoImageProcessor.from_pretrained(".")',
    ]
    call = 'processor([image], return_tensors="pt")'
    if channels == 1:
        setup.insert(0, "import numpy as np")
        options = 'input_data_format="channels_last", do_convert_rgb=False'
        call = f'processor([np.array(image.convert("L"))[..., None]], return_tensors="pt", {options})'
    transpose = ".transpose(0, 2, 3, 1).copy()" if channels_last else ""
    steps = [
        *UPRIGHT_RGB_LINES,
        f"processed = {call}",
        f'inputs = {{{name!r}: processed["pixel_values"].numpy(){transpose}}}',
        *fill_batch_lines(name, target),
        RUN_LINE,
    ]
    return Usage(
        setup,
        EXAMPLE_IMAGE_LINE.format(width, height),
        steps,
        "image",
        fixed_batch_size=target.fixed_batch_size,
        image_size=None if getattr(processor, "do_resize", True) else (width, height),
    )
