"""The batches of the user's audio clips that speech recognition times."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import BatchChoice
from veribench.benchmarks.samples.batch_choice import choose_batches
from veribench.benchmarks.samples.encoders import UnreadableSample, read_audio
from veribench.benchmarks.samples.loading import load_samples
from veribench.core.analysis.quality.text_matching import normalized_words, word_errors
from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import SkipModel
from veribench.core.harness import Validator
from veribench.core.schema import BatchCount, Spec, TimedInput
from veribench.core.schema.quality import DataSet
from veribench.core.worker.passes import DataBatches

import torch
import transformers

MAX_SHARE_OF_WORDS_CHANGED = 0.05  # between two runs of one model, since a GPU may round differently
LENGTHS_FILE = "lengths.json"


def prepare_timed_clips(spec: Spec, data: DataSet, model_folder: Path) -> dict[str, Any]:
    """Choose the batches that the cell times. Return the numbers of each one's clips, and the facts about them."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model_folder)
    key = [data.digest, data.sequence_digest, extractor.sampling_rate]
    folder = cached_folder("batches", key, lambda target: _save_lengths(data, extractor.sampling_rate, target))
    lengths = dict(json.loads((folder / LENGTHS_FILE).read_bytes()))
    window = getattr(extractor, "n_samples", 0)  # Whisper pads every clip to this.
    batches, choice = choose_batches(lengths, spec, lambda longest: max(longest, window))
    return {"timed_clips": [batch.numbers for batch in batches], "batch_choice": choice}


def _save_lengths(data: DataSet, rate: int, folder: Path) -> None:
    """Write the number and the frames of each clip that can be read, in the data's order."""
    samples, lengths = load_samples(data), []
    for number in samples.numbers_in_data_order:
        with contextlib.suppress(UnreadableSample):
            lengths.append((number, len(read_audio(samples.rows[number].file or "", rate))))
    if not lengths:
        raise SkipModel(f"no sample of {data.name} could be read, such as {samples.rows[0].name}")
    (folder / LENGTHS_FILE).write_text(json.dumps(lengths))


class TimedClips(DataBatches):
    """The batches of clips in one round, each as the model's arguments on its device.

    `run_step` gives the tokens for such arguments, and `decode` the transcripts for tokens.
    """

    def __init__(
        self,
        batches: list[dict[str, Any]],
        choice: BatchChoice,
        run_step: Callable[[dict[str, Any]], Any],
        decode: Callable[[Any], list[str]],
    ) -> None:
        self._batches, self._run_step, self._decode = batches, run_step, decode
        self.shapes = [next(iter(batch.values())).shape for batch in batches[: choice["timed"]]]
        self.has_larger_batch = len(batches) > choice["timed"]
        self.typical = choice["typical"]
        self.count = BatchCount(timed=choice["timed"], available=choice["available"], typical=self.typical)

    def feed(self, index: int) -> Any:
        return self._batches[index]

    def check_last(self, output: Any, v: Validator) -> None:
        """Check that the batch gives the same transcripts again. Scoring judges whether they are right."""
        last = self._batches[self.count.timed - 1]
        timed, again = (" ".join(self._decode(tokens)) for tokens in (output, self._run_step(last)))
        changed, words = word_errors(timed, again), len(normalized_words(again))
        detail = f"{changed} of {words} words differ when the batch is transcribed again"
        v.expect("repeatable_on_a_timed_batch", changed <= max(1, MAX_SHARE_OF_WORDS_CHANGED * words), detail, "finite")

    def describe(self) -> list[TimedInput]:
        """Return a description of each input, with the range of its shapes."""
        names = [name for name, value in self._batches[self.typical].items() if torch.is_tensor(value)]
        timed = self._batches[: self.count.timed]
        return [
            TimedInput.of_batches(name, [list(batch[name].shape) for batch in timed if name in batch], 0)
            for name in names
        ]
