"""A task's pass over the user's data, on any runtime."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from veribench.benchmarks.base.outputs import folded
from veribench.benchmarks.base.state import Infer
from veribench.benchmarks.quality.class_choices import Chooser, chooser_for, confirm_the_guess
from veribench.benchmarks.quality.passes import NO_ANSWER, RowWriter, Tell, counted_off
from veribench.benchmarks.samples.drawn import Samples, samples_of
from veribench.benchmarks.samples.encoders import Encoder, Sample, TextEncoder, Unreadable
from veribench.benchmarks.samples.reference_libraries import Answer
from veribench.core.analysis.quality.output_parts import ROWS_TO_FIND_PARTS, Movement, find_splits, parts_of
from veribench.core.common.errors import Unavailable
from veribench.core.common.notices import kinds_of
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import Scores, Split, write_row
from veribench.utils.datasets.labels import LabelMatch

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.workloads.task import Task

ROWS_TO_CHOOSE_A_GUESS = 200

Answers = Callable[[list[Sample]], list[Answer]]  # for the raw samples of one batch


def batches(samples: Samples, encoder: Encoder, numbers: Iterable[int], size: int) -> Iterator[dict[int, Sample]]:
    """Yield the raw samples that can be read, by their numbers."""

    def readable() -> Iterator[tuple[int, Sample]]:
        for number in numbers:
            with contextlib.suppress(Unreadable):
                yield number, encoder.read(samples, number)

    rows = readable()
    if not (batch := dict(itertools.islice(rows, size))):
        raise Unavailable(f"no sample of {samples.data.name} could be read, such as {samples.rows[0].name}")
    while batch:
        yield batch
        batch = dict(itertools.islice(rows, size))


def answering(task: "Task", encoder: Encoder, infer: Infer, padded_length: Callable[[int], int]) -> Answers:
    """Return the function from raw samples to answers, through Veribench's own preprocessing."""

    def answers(batch: list[Sample]) -> list[Answer]:
        encoded = encoder.for_one_batch(batch, padded_length)
        return task.rows_of(infer(task.batch_of(encoded)), encoded)

    return answers


def save_calibration(task: "Task", data: DataSet, file: Path) -> None:
    """Save the batches that calibrate static int8. Texts get the length that is timed, which every runtime takes."""
    samples = samples_of(data)
    encoder = task.encoder(samples)
    if isinstance(encoder, TextEncoder):
        encoder = encoder.at_most(length := task.inputs(1)[task.input_of_any_length].shape[-1])
    with file.open("wb") as opened:
        for batch in batches(samples, encoder, range(data.samples), task.scored_batch_size):
            encoded = encoder.for_one_batch(list(batch.values()), lambda _: length)
            write_row(opened, list(task.batch_of(encoded).values()))


def score(
    task: "Task",
    samples: Samples,
    encoder: Encoder,
    answers: Answers,
    file: Path,
    tell: Tell,
    splits: list[Split] | None,
) -> Scores:
    """Write each sample's outputs to `file`. `splits` are the reference's; the reference gets None, and finds them."""

    def answered(numbers: Iterable[int]) -> Iterator[tuple[int, Answer]]:
        for batch in batches(samples, encoder, numbers, task.scored_batch_size):
            yield from zip(batch, answers(list(batch.values())), strict=False)

    rows = answered(counted_off(samples.data.samples, tell))
    first = next(rows)
    chooser = chooser_for(task, samples, first[1])
    scores, labels = chooser.scores, _likeliest(chooser, samples, answered(range(len(samples.rows))))
    if scores.kind == "forward" or (scores.kind == "classes" and len(first[1]) > 1):
        # The first rows are run twice, since keeping them could take gigabytes.
        start = (outputs for _, outputs in itertools.islice(answered(range(len(samples.rows))), ROWS_TO_FIND_PARTS))
        scores.splits = find_splits(start) if splits is None else splits
    movement, chosen = Movement(scores.splits), Counter[tuple[int, int]]()
    with file.open("wb") as opened:
        writer = RowWriter(opened, samples, task.spec.calibration)
        for number, outputs in itertools.chain([first], rows):
            right = labels.classes[samples.rows[number].answer or ""] if labels else int(NO_ANSWER)
            kept = _to_keep(outputs, scores)
            if scores.kind == "classes":
                chosen[right, answer := chooser.class_chosen(outputs)] += 1
                kept[scores.choice] = np.array(answer) if scores.index_among else kept[scores.choice]
            movement.add(parts := parts_of(outputs, scores.splits))
            writer.write(number, np.array(right), [*kept, *map(folded, parts)])
        if labels and labels.guess and splits is None:
            confirm_the_guess(labels, chosen)
        scores.steady_norms = movement.steady_norms()
        scores.warnings |= kinds_of(encoder.warnings())
        return writer.finish(scores)


def _likeliest(chooser: Chooser, samples: Samples, rows: Iterator[tuple[int, Answer]]) -> LabelMatch | None:
    """Return the match of labels and classes. Of several guesses, that is the one which the first answers fit best."""
    if len(chooser.matches) < 2:
        return next(iter(chooser.matches), None)
    start = itertools.islice(rows, ROWS_TO_CHOOSE_A_GUESS)
    given = [(samples.rows[number].answer or "", chooser.class_chosen(outputs)) for number, outputs in start]
    return max(chooser.matches, key=lambda match: sum(match.classes[label] == answer for label, answer in given))


def _to_keep(outputs: Answer, scores: Scores) -> list[np.ndarray]:
    if scores.kind == "detection":
        boxes, confidence, classes, _ = outputs
        return [np.column_stack([classes, boxes, confidence])]
    if scores.kind not in ("classes", "forward"):
        return outputs
    return [each if (scores.kind, n) == ("classes", scores.choice) else folded(each) for n, each in enumerate(outputs)]
