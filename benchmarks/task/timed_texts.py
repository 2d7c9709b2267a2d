"""The batches of the user's texts that a task times: prepared once for the cell, and then fed in each round."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.outputs import has_nan_or_inf
from veribench.benchmarks.base.state import FACTS_FILE, Arrays, State, read_facts
from veribench.benchmarks.samples.batch_choice import choose_batches
from veribench.benchmarks.samples.encoders import TextEncoder, read_batches
from veribench.benchmarks.task.task import Task
from veribench.core.common.cache import cached_folder
from veribench.core.schema import BatchCount, TimedInput
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import ROWS, read_rows, write_row
from veribench.core.worker.checks import Validator
from veribench.core.worker.passes import DataBatches
from veribench.utils.datasets.batching import SIZE_TOLERANCE
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

EXPECTED_FILE = "expected.npys"  # the original model's outputs for the last batch


def prepare_timed_texts(task: Task, data: DataSet, key: list[Any]) -> State:
    """Tokenize and store the batches that the cell times, and return their entries for the task's state.

    `key` identifies the model and its inputs.
    """
    spec = task.spec
    settings = [SIZE_TOLERANCE, spec.batch_size, spec.batching, spec.rate, spec.budget, spec.is_trial]
    key = [*key, task.state.get("preprocessor_digest"), data.sequence_digest, settings, _is_compared(task)]
    folder = cached_folder("batches", key, lambda target: _save(task, data, target))
    return read_facts(folder) | {"timed_texts": str(folder)}


def _is_compared(task: Task) -> bool:
    """Return whether the last timed output must match the original model's. Scoring judges a lossy cell instead."""
    is_the_original = task.runs_unchanged and task.spec.device == "cpu"
    return task.reference.is_needed and not task.is_lossy and not is_the_original


def _save(task: Task, data: DataSet, folder: Path) -> None:
    """Write each chosen batch's tokens, the facts about the batches and, if they are needed, the expected outputs."""
    samples = task.data.load_samples(data)
    encoder = task.data.encoder(samples)
    assert isinstance(encoder, TextEncoder)
    (texts,) = read_batches(samples, encoder, samples.numbers_in_data_order, len(samples.rows))

    def padded_length(longest: int) -> int:
        return longest if task.has_variable_length else task.inputs()[TOKENS[0]].shape[-1]

    lengths = {number: encoder.length(text) for number, text in texts.items()}
    batches, choice = choose_batches(lengths, task.spec, padded_length)
    with (folder / ROWS).open("wb") as opened:
        for index, batch in enumerate(batches):
            rows = encoder.encode_batch([texts[number] for number in batch.numbers], padded_length)
            write_row(opened, [np.stack([row[name] for row in rows]) for name in rows[0]])
            if index == choice["timed"] - 1:
                encoded = rows
    if _is_compared(task):
        with (folder / EXPECTED_FILE).open("wb") as opened:
            write_row(
                opened, _without_padding(task, task.reference.load_original()(task.data.make_batch(encoded)), encoded)
            )
    facts: State = {"batch_choice": choice, "token_names": list(encoded[0])}
    (folder / FACTS_FILE).write_text(json.dumps(facts))


def _without_padding(task: Task, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[np.ndarray]:
    """Return each output as one vector without the positions of padding, which runtimes may fill as they like."""
    by_output = zip(*task.data.split_answers(outputs, encoded), strict=True)
    return [np.concatenate([answer.ravel() for answer in answers]) for answers in by_output]


def _read_encoded(task: Task) -> Iterator[list[Arrays]]:
    """Yield the encoded texts of each chosen batch."""
    for arrays in read_rows(Path(task.state["timed_texts"]) / ROWS):
        yield [dict(zip(task.state["token_names"], row, strict=True)) for row in zip(*arrays, strict=True)]


def typical_inputs(task: Task) -> Arrays:
    """Return a batch such as those that are timed: one of the user's of median size, or else the built-in one."""
    if "timed_texts" not in task.state:
        return task.inputs()
    return task.data.make_batch(next(islice(_read_encoded(task), task.state["batch_choice"]["typical"], None)))


class TimedTexts(DataBatches):
    """The prepared batches of texts in one round. `feed` and `to_arrays` convert to and from the runtime's types."""

    def __init__(self, task: Task, feed: Callable[[Arrays], Any], to_arrays: Callable[[Any], list[np.ndarray]]) -> None:
        self._task, self._feed, self._to_arrays = task, feed, to_arrays
        self._folder, choice = Path(task.state["timed_texts"]), task.state["batch_choice"]
        encoded = list(_read_encoded(task))
        self._batches, self._last_encoded = list(map(task.data.make_batch, encoded)), encoded[choice["timed"] - 1]
        self.shapes = [batch[TOKENS[0]].shape for batch in self._batches[: choice["timed"]]]
        self.has_larger_batch = len(encoded) > choice["timed"]
        self.typical = choice["typical"]
        self.count = BatchCount(timed=choice["timed"], available=choice["available"], typical=self.typical)
        flag = "--seq_len" if "seq_len" in task.params else "--shape"
        self.fixed_shapes_advice = f"If it takes only one length, give {flag} to time it at that length"

    def feed(self, index: int) -> Any:
        return self._feed(self._batches[index])

    def check_last(self, output: Any, v: Validator) -> None:
        outputs = _without_padding(self._task, self._to_arrays(output), self._last_encoded)
        is_finite = not any(map(has_nan_or_inf, outputs))
        v.expect(
            "finite_on_a_timed_batch", is_finite, f"{'no' if is_finite else 'some'} NaN or infinite values", "finite"
        )
        if _is_compared(self._task):
            v.expect_close("parity_on_a_timed_batch", outputs, next(read_rows(self._folder / EXPECTED_FILE)))

    def describe(self, built_in: list[TimedInput]) -> list[TimedInput]:
        """Return the description of the built-in inputs, with the range of shapes of each that the texts fill."""
        described = []
        for item in built_in:
            if item.name and item.name in self._task.state["token_names"]:
                shapes = [list(batch[item.name].shape) for batch in self._batches[: self.count.timed]]
                item = TimedInput.of_batches(item.name, shapes, item.batch_axis, item.dtype)
            described.append(item)
        return described
