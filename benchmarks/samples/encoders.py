"""Reads a raw sample of the user's data, and makes it into a model's inputs, which have no batch axis yet."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import Arrays, TextSettings
from veribench.benchmarks.base.tokens import load_tokenizer
from veribench.benchmarks.samples.drawn import Samples
from veribench.core.common.errors import Unavailable
from veribench.core.common.notices import Caution, Notice

import numpy as np

SHORTEST_SOUND_S = 0.05  # less does not fill a model's first convolution
MOST_FRAMES = 1 << 32  # a day of sound
REAL_TOKENS = "real tokens"  # beside the inputs of a text: where its tokens lie among the padding


Sample = Any  # a text, a pair of texts as a tuple, a PIL image, or an archive's arrays for one row


class Unreadable(Exception):
    """One sample's file is damaged. It is left out, and named."""


class Encoder(ABC):
    """A model's preprocessing."""

    @abstractmethod
    def read(self, samples: Samples, number: int) -> Sample:
        """Return one raw sample of the data. Raise Unreadable if it is damaged."""

    @abstractmethod
    def __call__(self, sample: Sample) -> Arrays:
        """Return the model's inputs for one raw sample."""

    def encode_batch(self, samples: Sequence[Sample], padded_length: Callable[[int], int]) -> list[Arrays]:
        """Return each sample's inputs. Texts are padded to the `padded_length` of the longest."""
        return list(map(self, samples))

    def warnings(self) -> list[Notice]:
        """Return what the user should know about the samples that were read."""
        return []


def read_batches(samples: Samples, encoder: Encoder, numbers: Iterable[int], size: int) -> Iterator[dict[int, Sample]]:
    """Yield batches of raw samples by their numbers, leaving out damaged ones. Raise Unavailable if all are damaged."""

    def readable() -> Iterator[tuple[int, Sample]]:
        for number in numbers:
            with contextlib.suppress(Unreadable):
                yield number, encoder.read(samples, number)

    rows = readable()
    batch = dict(itertools.islice(rows, size))
    if not batch:
        raise Unavailable(f"no sample of {samples.data.name} could be read, such as {samples.rows[0].name}")
    while batch:
        yield batch
        batch = dict(itertools.islice(rows, size))


class ArrayEncoder(Encoder):
    def __init__(self, arrays: dict[str, str]) -> None:
        """`arrays`: the name of each input's array."""
        self._arrays = arrays

    def read(self, samples: Samples, number: int) -> Sample:
        return {name: np.asarray(samples.arrays[array][number]) for name, array in self._arrays.items()}

    def __call__(self, sample: Sample) -> Arrays:
        return dict(sample)


class PictureEncoder(Encoder):
    def __init__(self, name: str, preprocess: Callable[[Any], Any]) -> None:
        self._name = name
        self._preprocess = preprocess

    def read(self, samples: Samples, number: int) -> Sample:
        from PIL import Image

        if file := samples.rows[number].file:
            return read_picture(file)
        (rows,) = samples.arrays.values()
        return Image.fromarray(np.squeeze(rows[number])).convert("RGB")

    def __call__(self, sample: Sample) -> Arrays:
        return {self._name: np.asarray(self._preprocess(sample), np.float32)}


def read_picture(file: str) -> Any:
    """Upright, and in 8-bit RGB."""
    from PIL import ExifTags, Image, ImageOps

    try:
        with Image.open(file) as opened:
            picture = opened.copy()
            picture.info = {}  # Pillow would write the EXIF data again, and fails on many a camera's
            picture.getexif()[ExifTags.Base.Orientation] = opened.getexif().get(ExifTags.Base.Orientation, 1)
            picture = ImageOps.exif_transpose(picture)
            if picture.mode == "F" or (picture.mode, opened.format) == ("I", "TIFF"):
                raise Unavailable(f"{file} has signed or 32-bit pixels, with no set white. Save it with 8 or 16 bits")
            if picture.mode.startswith("I"):  # converting would clip 16 bits rather than scale them
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (Unavailable, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds on a damaged file
        raise Unreadable from error


def read_sound(file: str, rate: int) -> np.ndarray:
    """In one channel."""
    try:
        import soundfile
    except ImportError as error:
        raise Unavailable("reading audio needs soundfile. Run `pip install soundfile`") from error
    try:
        with open(file, "rb") as opened, soundfile.SoundFile(opened) as sound:
            if sound.frames > MOST_FRAMES:  # libsndfile cannot read a FLAC stream of unknown length to its end
                raise Unreadable
            channels, own_rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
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
    """Tokenizes texts and pairs of texts, up to the length that the model reads."""

    def __init__(self, folder: Path | str, settings: TextSettings, names: Sequence[str]) -> None:
        self.folder = Path(folder)
        self.settings = settings
        self.tokenizer = load_tokenizer(folder, settings)
        self._names = names
        self._tokens = lru_cache(maxsize=1024)(self._tokenize)  # reading and encoding a sample both need them
        self._truncated: dict[int, bool] = {}  # by the sample's number

    def truncated_to(self, tokens: int) -> "TextEncoder":
        """Return the same encoder, with texts truncated at `tokens`."""
        return TextEncoder(self.folder, self.settings | {"most_tokens": tokens}, self._names)

    def read(self, samples: Samples, number: int) -> Sample:
        row = samples.rows[number]
        text = (row.text, row.text_pair) if row.text_pair else row.text
        if not (length := len(self._tokens(text)["input_ids"])):
            raise Unreadable
        self._truncated[number] = length == self.settings["most_tokens"]
        return text

    def _tokenize(self, sample: Sample) -> Any:
        first, *second = sample if isinstance(sample, tuple) else (sample,)
        texts = [self.settings["prompt"] + first, *second]
        return self.tokenizer(
            *(text.lower() if self.settings["lowercase"] else text for text in texts),
            truncation=bool(self.settings["most_tokens"]),
            return_attention_mask=True,
        )

    def __call__(self, sample: Sample) -> Arrays:
        return self.encode_batch([sample], lambda longest: longest)[0]

    def encode_batch(self, samples: Sequence[Sample], padded_length: Callable[[int], int]) -> list[Arrays]:
        rows = list(map(self._tokens, samples))
        length = padded_length(max(len(row["input_ids"]) for row in rows))
        return [self._padded(row, min(length, self.settings["most_tokens"] or length)) for row in rows]

    def _padded(self, tokens: Any, length: int) -> Arrays:
        count = len(tokens["input_ids"])
        place = slice(length - count, length) if self.settings["padding_side"] == "left" else slice(count)
        # A model whose tokenizer gives no token types takes zeros in their place.
        values = {"token_type_ids": 0, **tokens, "position_ids": range(count), REAL_TOKENS: tokens["attention_mask"]}
        found = {name: np.zeros(length, np.int64) for name in (*self._names, REAL_TOKENS)}
        found["input_ids"][:] = self.settings["pad_token_id"]
        for name, row in found.items():
            row[place] = values[name]
        return found

    def warnings(self) -> list[Notice]:
        if not (count := sum(self._truncated.values())):
            return []
        limit = f"the model's own limit of {self.settings['most_tokens']} tokens"
        return [
            Caution.CUT_TEXTS.saying(f"{count:,} of {len(self._truncated):,} reach {limit}, and are truncated there")
        ]
