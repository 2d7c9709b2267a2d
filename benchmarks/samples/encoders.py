"""Reads a raw sample of the user's data, and preprocesses it into a model's inputs, which have no batch axis yet."""

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import Arrays, TextSettings
from veribench.benchmarks.base.tokens import load_tokenizer
from veribench.benchmarks.samples.loading import Samples
from veribench.core.common.errors import SkipModel
from veribench.core.common.notices import Notice, WarningKind
from veribench.core.worker.profiling import median_by_name, profiled_calls

import numpy as np

MIN_AUDIO_S = 0.05  # a shorter clip does not fill a model's first convolution
MAX_AUDIO_FRAMES = 1 << 32  # about a day of audio
REAL_TOKENS = "real tokens"  # the key, beside a text's inputs, of the mask of its tokens among the padding


Sample = Any  # a text, a pair of texts as a tuple, a PIL image, or an archive's arrays for one row


class UnreadableSample(Exception):
    """Raised for a sample that is damaged or empty. Scoring leaves it out, and names it in a warning."""


class Encoder(ABC):
    """A model's preprocessing, from a raw sample to its inputs."""

    @abstractmethod
    def read(self, samples: Samples, number: int) -> Sample:
        """Return one raw sample of the data. Raise UnreadableSample if it is damaged."""

    @abstractmethod
    def __call__(self, sample: Sample) -> Arrays:
        """Return the model's inputs for one raw sample."""

    def encode_batch(self, samples: Sequence[Sample], padded_length: Callable[[int], int]) -> list[Arrays]:
        """Return each sample's inputs. Texts are padded to the `padded_length` of the longest."""
        return list(map(self, samples))

    def encode_afresh(self, samples: Sequence[Sample]) -> list[Arrays]:
        """Return each sample's inputs, without reusing any work that was done while it was read."""
        return self.encode_batch(samples, lambda longest: longest)

    def warnings(self) -> list[Notice]:
        """Return what the user should know about the samples that were read."""
        return []


def read_batches(samples: Samples, encoder: Encoder, numbers: Iterable[int], size: int) -> Iterator[dict[int, Sample]]:
    """Yield batches of raw samples by their numbers, leaving out damaged ones. Raise SkipModel if all are damaged."""

    def readable() -> Iterator[tuple[int, Sample]]:
        for number in numbers:
            with contextlib.suppress(UnreadableSample):
                yield number, encoder.read(samples, number)

    rows = readable()
    batch = dict(itertools.islice(rows, size))
    if not batch:
        raise SkipModel(f"no sample of {samples.data.name} could be read, such as {samples.rows[0].name}")
    while batch:
        yield batch
        batch = dict(itertools.islice(rows, size))


def time_input_pipeline(
    samples: Samples, batch_size: int, read: Callable[[int], Sample], preprocess: Callable[[list[Sample]], object]
) -> dict[str, float]:
    """Return the median milliseconds in which one batch is decoded and preprocessed, as fields of a profile.

    Texts are already in memory, so they have no time for decoding.
    """
    numbers, calls = itertools.cycle(range(len(samples.rows))), []
    for _ in profiled_calls():
        started = time.perf_counter()
        with contextlib.suppress(UnreadableSample):
            batch = [read(number) for number in list(itertools.islice(numbers, batch_size))]
            decoded = time.perf_counter()
            preprocess(batch)
            calls.append(
                {"decode_ms": 1000 * (decoded - started), "preprocess_ms": 1000 * (time.perf_counter() - decoded)}
            )
    times = median_by_name(call.items() for call in calls)
    return {name: ms for name, ms in times.items() if name != "decode_ms" or samples.data.kind != "text"}


class ArrayEncoder(Encoder):
    """Passes the rows of an .npz to the model unchanged."""

    def __init__(self, arrays: dict[str, str]) -> None:
        """`arrays` maps the name of each input to the name of the array that fills it."""
        self._arrays = arrays

    def read(self, samples: Samples, number: int) -> Sample:
        return {name: np.asarray(samples.arrays[array][number]) for name, array in self._arrays.items()}

    def __call__(self, sample: Sample) -> Arrays:
        return dict(sample)


class ImageEncoder(Encoder):
    """Reads image files, or the uint8 images of an .npz, and preprocesses each into the input of that name."""

    def __init__(self, name: str, preprocess: Callable[[Any], Any]) -> None:
        self._name = name
        self._preprocess = preprocess

    def read(self, samples: Samples, number: int) -> Sample:
        from PIL import Image

        if file := samples.rows[number].file:
            return read_image(file)
        (rows,) = samples.arrays.values()
        return Image.fromarray(np.squeeze(rows[number])).convert("RGB")

    def __call__(self, sample: Sample) -> Arrays:
        return {self._name: np.asarray(self._preprocess(sample), np.float32)}


def read_image(file: str) -> Any:
    """Return the image in a file, upright and in 8-bit RGB. Raise UnreadableSample if the file is damaged."""
    from PIL import ExifTags, Image, ImageOps

    try:
        with Image.open(file) as opened:
            image = opened.copy()
            image.info = {}  # Pillow would write the EXIF data again, and fails on many a camera's
            image.getexif()[ExifTags.Base.Orientation] = opened.getexif().get(ExifTags.Base.Orientation, 1)
            image = ImageOps.exif_transpose(image)
            if image.mode == "F" or (image.mode, opened.format) == ("I", "TIFF"):
                raise SkipModel(f"{file} has signed or 32-bit pixels, with no set white. Save it with 8 or 16 bits")
            if image.mode.startswith("I"):  # converting would clip 16 bits rather than scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (SkipModel, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds on a damaged file
        raise UnreadableSample from error


def read_audio(file: str, rate: int) -> np.ndarray:
    """Return the audio in a file, in mono at that rate. Raise UnreadableSample if it is damaged or too short."""
    try:
        import soundfile
    except ImportError as error:
        raise SkipModel("reading audio needs soundfile. Run `pip install soundfile`") from error
    try:
        with open(file, "rb") as opened, soundfile.SoundFile(opened) as audio:
            if audio.frames > MAX_AUDIO_FRAMES:  # libsndfile cannot read a FLAC stream of unknown length to its end
                raise UnreadableSample
            channels, file_rate = audio.read(dtype="float32", always_2d=True), audio.samplerate
    except (OSError, soundfile.SoundFileError) as error:
        raise UnreadableSample from error
    if len(channels) < MIN_AUDIO_S * file_rate:
        raise UnreadableSample
    return resample_audio(channels.mean(axis=1), file_rate, rate)


def resample_audio(audio: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    """Return the audio at another sample rate, as float32."""
    if from_rate != to_rate:
        from scipy.signal import resample_poly

        audio = resample_poly(audio, to_rate, from_rate)
    return audio.astype(np.float32)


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
        length = self.length(text)
        if not length:
            raise UnreadableSample
        self._truncated[number] = length == self.settings["most_tokens"]
        return text

    def length(self, sample: Sample) -> int:
        """Return the number of tokens that the model gets for a text or a pair, after any truncation."""
        return len(self._tokens(sample)["input_ids"])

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

    def encode_afresh(self, samples: Sequence[Sample]) -> list[Arrays]:
        self._tokens.cache_clear()
        return super().encode_afresh(samples)

    def _padded(self, tokens: Any, length: int) -> Arrays:
        """Return one text's inputs padded to `length`, with the mask of its real tokens."""
        count = len(tokens["input_ids"])
        span = slice(length - count, length) if self.settings["padding_side"] == "left" else slice(count)
        # A model whose tokenizer gives no token types takes zeros in their place.
        values = {"token_type_ids": 0, **tokens, "position_ids": range(count), REAL_TOKENS: tokens["attention_mask"]}
        inputs = {name: np.zeros(length, np.int64) for name in (*self._names, REAL_TOKENS)}
        inputs["input_ids"][:] = self.settings["pad_token_id"]
        for name, row in inputs.items():
            row[span] = values[name]
        return inputs

    def warnings(self) -> list[Notice]:
        count = sum(self._truncated.values())
        if not count:
            return []
        limit = f"the model's own limit of {self.settings['most_tokens']} tokens"
        return [
            WarningKind.TRUNCATED_TEXTS.message(
                f"{count:,} of {len(self._truncated):,} reach {limit}, and are truncated there"
            )
        ]
