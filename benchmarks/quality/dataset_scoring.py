"""A task's pass over the user's data, on any runtime."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from veribench.benchmarks.base.outputs import compress_output
from veribench.benchmarks.base.state import Infer
from veribench.benchmarks.quality.box_labels import BoxLabels
from veribench.benchmarks.quality.class_prediction import ClassPredictor, confirm_class_order, make_class_predictor
from veribench.benchmarks.quality.score_files import NO_LABEL, ProgressCallback, RowWriter, range_with_progress
from veribench.benchmarks.samples.encoders import Encoder, Sample, read_batches
from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.reference_libraries import Answer
from veribench.benchmarks.task import Task
from veribench.core.analysis.quality.output_parts import (
    ROWS_TO_FIND_PARTS,
    PartVariation,
    find_splits,
    split_into_parts,
)
from veribench.core.common.notices import kinds_of
from veribench.core.schema.scores import OutputSplit, Scores
from veribench.utils.datasets.labels import LabelMatch

import numpy as np

ROWS_TO_CHOOSE_A_MATCH = 200

Predict = Callable[[list[Sample]], list[Answer]]  # from the raw samples of one batch to their answers


def make_predictor(task: Task, encoder: Encoder, infer: Infer, padded_length: Callable[[int], int]) -> Predict:
    """Return the function from raw samples to answers, through Veribench's own preprocessing."""

    def predict(batch: list[Sample]) -> list[Answer]:
        encoded = encoder.encode_batch(batch, padded_length)
        return task.data.split_answers(infer(task.data.make_batch(encoded)), encoded)

    return predict


def score_samples(
    task: Task,
    samples: Samples,
    encoder: Encoder,
    predict: Predict,
    file: Path,
    progress: ProgressCallback,
    splits: list[OutputSplit] | None,
) -> Scores:
    """Run every sample, write its label and outputs to `file`, and return the description of that file.

    `splits` say how the reference's outputs divide into parts. The reference itself gets None, and finds them.
    """

    def answers_for(numbers: Iterable[int]) -> Iterator[tuple[int, Answer]]:
        for batch in read_batches(samples, encoder, numbers, task.data.batch_size):
            yield from zip(batch, predict(list(batch.values())), strict=False)

    all_numbers = range(len(samples.rows))
    answers = answers_for(range_with_progress(len(samples.rows), progress))
    first = next(answers)
    class_predictor = make_class_predictor(task.data, samples, first[1])
    scores, match = class_predictor.scores, _best_match(class_predictor, samples, answers_for(all_numbers))
    if scores.kind == "forward" or (scores.kind == "classes" and len(first[1]) > 1):
        # The first rows are run twice, since keeping them could take gigabytes.
        leading = (outputs for _, outputs in itertools.islice(answers_for(all_numbers), ROWS_TO_FIND_PARTS))
        scores.splits = find_splits(leading) if splits is None else splits
    movement, confusion = PartVariation(scores.splits), Counter[tuple[int, int]]()
    box_labels = BoxLabels(samples, scores.classes) if samples.data.target == "boxes" else None
    calibration = task.data.load_samples(task.spec.calibration) if task.spec.calibration else None
    with file.open("wb") as opened:
        writer = RowWriter(opened, samples, calibration)
        for number, outputs in itertools.chain([first], answers):
            label = match.classes[samples.rows[number].answer or ""] if match else int(NO_LABEL)
            stored = _arrays_to_store(task, outputs, scores)
            if scores.kind == "classes":
                predicted = class_predictor.predicted_class(outputs)
                confusion[label, predicted] += 1
                if scores.index_class_count:
                    stored[scores.choice] = np.array(predicted)
            parts = split_into_parts(outputs, scores.splits)
            movement.add(parts)
            right_answer = box_labels.for_image(number, stored[0]) if box_labels else np.array(label)
            writer.write(number, right_answer, [*stored, *map(compress_output, parts)])
        if match and match.guess and splits is None:
            confirm_class_order(match, confusion)
        if box_labels and splits is None:
            box_labels.confirm_classes()
        scores.steady_norms = movement.steady_norms()
        scores.warnings |= kinds_of(encoder.warnings())
        return writer.finish(scores)


def _best_match(
    class_predictor: ClassPredictor, samples: Samples, answers: Iterator[tuple[int, Answer]]
) -> LabelMatch | None:
    """Return the match of labels to classes. Of several guesses, that is the one which the first answers fit best."""
    if len(class_predictor.matches) < 2:
        return next(iter(class_predictor.matches), None)
    leading = itertools.islice(answers, ROWS_TO_CHOOSE_A_MATCH)
    pairs = [
        (samples.rows[number].answer or "", class_predictor.predicted_class(outputs)) for number, outputs in leading
    ]
    return max(
        class_predictor.matches, key=lambda match: sum(match.classes[label] == predicted for label, predicted in pairs)
    )


def _arrays_to_store(task: Task, outputs: Answer, scores: Scores) -> list[np.ndarray]:
    """Return what is stored of one answer. Class scores are kept whole, and other plain outputs are shrunk."""
    if scores.kind not in ("classes", "forward"):
        return task.data.arrays_to_score(outputs)
    class_scores = scores.choice if scores.kind == "classes" else None
    return [output if position == class_scores else compress_output(output) for position, output in enumerate(outputs)]
