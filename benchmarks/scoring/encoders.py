"""From a sample of the user's data to a model's inputs, which have no batch axis yet."""

from collections.abc import Callable, Sequence
from typing import Any

from veribench.benchmarks.scoring.samples import Samples
from veribench.benchmarks.tasks.state import Arrays
from veribench.core.errors import Unavailable
from veribench.core.notices import Caution, Notice

import numpy as np

SHORTEST_SOUND_S = 0.05  # less does not fill a model's first convolution
REAL_TOKENS = "real tokens"  # beside the inputs of a text: where its tokens lie among the padding


class Unreadable(Exception):
    """One sample's file is damaged. It is left out, and named."""


class Encoder:
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __call__(self, number: int) -> Arrays:
        raise NotImplementedError

    def warnings(self) -> list[Notice]:
        return []


class ArrayEncoder(Encoder):
    def __init__(self, samples: Samples, arrays: dict[str, str]) -> None:
        """`arrays`: the name of each input's array."""
        super().__init__(samples)
        self._arrays = {name: np.asarray(samples.arrays[array]) for name, array in arrays.items()}

    def __call__(self, number: int) -> Arrays:
        return {name: rows[number] for name, rows in self._arrays.items()}


class PictureEncoder(Encoder):
    def __init__(self, samples: Samples, name: str, preprocess: Callable[[Any], Any]) -> None:
        super().__init__(samples)
        self._name = name
        self._preprocess = preprocess

    def __call__(self, number: int) -> Arrays:
        from PIL import Image

        if file := self.samples.rows[number].file:
            picture = read_picture(file)
        else:
            (rows,) = self.samples.arrays.values()
            picture = Image.fromarray(np.squeeze(rows[number])).convert("RGB")
        return {self._name: np.asarray(self._preprocess(picture), np.float32)}


def read_picture(file: str) -> Any:
    """Upright, and in 8-bit RGB."""
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode == "F" or (picture.mode, opened.format) == ("I", "TIFF"):
                raise Unavailable(f"{file} has signed or 32-bit pixels, with no set white. Save it with 8 or 16 bits")
            if picture.mode.startswith("I"):  # converting would clip 16 bits rather than scale them
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise Unreadable from error


def read_sound(file: str, rate: int) -> np.ndarray:
    """In one channel."""
    try:
        import soundfile
    except ImportError as error:
        raise Unavailable("reading audio needs soundfile. Run `pip install soundfile`") from error
    try:
        with open(file, "rb") as opened:
            channels, own_rate = soundfile.read(opened, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        raise Unreadable from error
    if len(channels) < SHORTEST_SOUND_S * own_rate:
        raise Unreadable
    return resampled(channels.mean(axis=1), own_rate, rate)


def resampled(sound: np.ndarray, own_rate: int, rate: int) -> np.ndarray:
    if own_rate != rate:
        from scipy.signal import resample_poly

        sound = resample_poly(sound, rate, own_rate)
    return sound.astype(np.float32)


class TextEncoder(Encoder):
    def __init__(self, samples: Samples, folder: str, names: Sequence[str], length: int, padded: bool) -> None:
        from transformers import AutoTokenizer

        super().__init__(samples)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._names = names
        self._length = length
        self._padded = padded
        self._cut = 0

    def __call__(self, number: int) -> Arrays:
        text = self.samples.rows[number].text
        asked = {"truncation": True, "return_attention_mask": True, "return_token_type_ids": True}
        tokens = self._tokenizer(text, max_length=self._length + 1, **asked)
        self._cut += len(tokens["input_ids"]) > self._length
        if self._padded or len(tokens["input_ids"]) > self._length:
            tokens = self._tokenizer(text, max_length=self._length, padding="max_length", **asked)
        if not any(tokens["attention_mask"]):
            raise Unreadable
        found = {name: np.array(tokens[name], np.int64) for name in self._names}
        return found | {REAL_TOKENS: np.array(tokens["attention_mask"], bool)}

    def warnings(self) -> list[Notice]:
        detail = f"{self._cut:,} of {len(self.samples.rows):,} were scored on their first {self._length} tokens"
        return [Caution.CUT_TEXTS.saying(f"{detail}, the length that is timed")] if self._cut else []
