"""A task's pass over the user's data, on any runtime."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from veribench.benchmarks.scoring.answers import matched
from veribench.benchmarks.scoring.encoders import Encoder, Unreadable
from veribench.benchmarks.scoring.outputs import folded
from veribench.benchmarks.scoring.passes import NO_ANSWER, RowWriter, Tell, counted_off
from veribench.benchmarks.scoring.samples import Samples, samples_of
from veribench.benchmarks.tasks.state import Arrays
from veribench.core.errors import Unavailable
from veribench.core.notices import Caution, kinds_of
from veribench.core.quality import DataSet
from veribench.core.scores import Scores, write_row

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.tasks.task import Task

Infer = Callable[[Arrays], list[np.ndarray]]


def batches(encoder: Encoder, numbers: Iterable[int], size: int) -> Iterator[dict[int, Arrays]]:
    """The samples that can be read, by their numbers."""

    def encoded() -> Iterator[tuple[int, Arrays]]:
        for number in numbers:
            with contextlib.suppress(Unreadable):
                yield number, encoder(number)

    rows = encoded()
    if not (batch := dict(itertools.islice(rows, size))):
        raise Unavailable(
            f"no sample of {encoder.samples.data.name} could be read, such as {encoder.samples.rows[0].name}"
        )
    while batch:
        yield batch
        batch = dict(itertools.islice(rows, size))


def save_calibration(task: "Task", data: DataSet, file: Path) -> None:
    samples = samples_of(data)
    with file.open("wb") as opened:
        for batch in batches(task.encoder(samples, padded=True), range(data.samples), task.scored_batch_size):
            write_row(opened, list(task.batch_of(list(batch.values())).values()))


def score(task: "Task", data: DataSet, infer: Infer, padded: bool, file: Path, tell: Tell) -> Scores:
    samples = samples_of(data)
    encoder, scores, match = task.encoder(samples, padded), Scores(), dict[str, int]()
    with file.open("wb") as opened:
        writer = RowWriter(opened, samples)
        for batch in batches(encoder, counted_off(data.samples, tell), task.scored_batch_size):
            encoded = list(batch.values())
            for number, outputs in zip(batch, task.rows_of(infer(task.batch_of(encoded)), encoded), strict=False):
                if not scores.kind:
                    scores, match = _beginning(task, samples, outputs)
                if scores.lone_score and not 0 <= outputs[scores.choice].item() <= 1:
                    scores.lone_score = "logit"
                answer = np.array(match[samples.rows[number].answer or ""]) if match else NO_ANSWER
                writer.write(number, answer, _to_keep(outputs, scores))
        scores.warnings |= kinds_of(encoder.warnings())
        scores.batch_size = task.scored_batch_size
        return writer.finish(scores)


def _to_keep(outputs: list[np.ndarray], scores: Scores) -> list[np.ndarray]:
    if scores.kind not in ("classes", "forward"):
        return outputs
    return [each if (scores.kind, n) == ("classes", scores.choice) else folded(each) for n, each in enumerate(outputs)]


def _choice_among(outputs: list[np.ndarray], classes: list[str], labels: Sequence[str]) -> int | None:
    """The vector with a score for each class, or else the shortest that has room for the labels.

    Failing those, a model's only number chooses between two labels.
    """
    floats = {n: each for n, each in enumerate(outputs) if each.dtype.kind == "f"}
    if len(labels) == 2 and [each.size for each in floats.values()] == [1]:
        return next(iter(floats))
    sizes = {n: each.size for n, each in floats.items() if 1 < each.size in each.shape}
    return min(sizes, key=lambda n: (sizes[n] != len(classes), sizes[n] < len(labels), sizes[n]), default=None)


def _beginning(task: "Task", samples: Samples, outputs: list[np.ndarray]) -> tuple[Scores, dict[str, int]]:
    """The first sample's outputs show whether the model chooses among classes, and among how many."""
    classes, kind = task.classes(), task.score_kind
    if kind not in ("classes", "forward"):
        return Scores(kind=kind, classes=classes), {}
    choice = _choice_among(outputs, classes, samples.labels)
    count = 0 if choice is None else max(2, outputs[choice].size)
    classes = classes if len(classes) == count else []
    if choice is None or not task.may_choose_a_class or not (kind == "classes" or classes or samples.labels):
        detail = "no output of the model is a choice of one class, so it is judged against the reference alone"
        return Scores(
            kind="forward", warnings=kinds_of([Caution.LABELS_UNUSED.saying(detail)] if samples.labels else [])
        ), {}
    match, warnings = matched(samples, classes, count) if samples.labels else ({}, [])
    scores = Scores(kind="classes", classes=classes, choice=choice, warnings=kinds_of(warnings))
    scores.lone_score = "probability" if outputs[choice].size == 1 else None  # until a row lies outside 0 to 1
    return scores, match
