"""Finds the output with which a model chooses a class, and the class that it chose."""

import importlib.util
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from veribench.benchmarks.samples.drawn import Samples
from veribench.benchmarks.samples.reference_libraries import Answer
from veribench.core.analysis.quality.losses import wilson
from veribench.core.analysis.quality.text_matching import plain_name, whole_number
from veribench.core.common.errors import Unavailable, Unplannable
from veribench.core.common.formatting import counted
from veribench.core.common.notices import Caution, kinds_of
from veribench.core.schema.scores import Scores
from veribench.utils.datasets.labels import SYNSET, LabelMatch, Labels, ways_to_match

# MERGED: The class that each label means, once the model has shown how many it has.


IMAGENET_CLASSES = 1000
MANY_CLASSES = 20
FEWEST_AMONG_MANY = 3  # among many classes, some have all of their one or two samples mistaken by chance
NAMING = "list its classes in order in a labels.txt beside it"


def possible_matches(labels: Labels, classes: Sequence[str], count: int) -> list[LabelMatch]:
    """Match the data's labels to `count` classes, whose names may be unknown. Raise Unavailable if they do not fit."""
    remedy = "" if len(classes) == count else f", or {NAMING}"
    if classes and remedy:
        remedy, classes = f"{remedy}. It has {count:,} classes, and {len(classes):,} names were found", []
    are_synsets = count == IMAGENET_CLASSES and all(map(SYNSET.fullmatch, labels.names))
    if are_synsets and not any(map(SYNSET.match, classes)):
        classes = _synsets(labels.names)
    try:
        return ways_to_match(labels, classes or [f"LABEL_{index}" for index in range(count)])
    except Unplannable as error:
        raise Unavailable(str(error).removesuffix(".") + remedy) from error


def confirm_the_guess(match: LabelMatch, chosen: Counter[tuple[int, int]]) -> None:
    """Raise Unavailable unless the reference's answers bear out a guessed order of the classes.

    `chosen` counts each pair of a label's class and the class that the reference chose.
    """
    commonest = {
        right: answer for (right, answer), _ in sorted(chosen.items(), key=lambda e: (e[1], e[0][0] == e[0][1]))
    }
    accuracy = sum(count for (right, answer), count in chosen.items() if right == answer) / chosen.total()
    at_best = sum(chosen[pair] for pair in commonest.items()) / chosen.total()  # in the order that suits it most
    fewest = FEWEST_AMONG_MANY if len(match.classes) > MANY_CLASSES else 1
    mistaken = {
        right: answer for right, answer in commonest.items() if answer != right and chosen[right, answer] >= fewest
    }
    # A weak class loses its samples to a strong one. In a wrong order, the class that gets them has lost its own too.
    is_permuted = any(answer in mistaken for answer in mistaken.values())
    if is_permuted or accuracy < at_best / 2 or wilson(accuracy, chosen.total())[0] <= 1 / match.count:
        raise Unavailable(
            f"the labels do not name the model's classes, and its answers do not confirm that {match.guess}: it would "
            f"be right on {accuracy:.0%} of {counted(chosen.total(), 'sample')}. To get an accuracy, label the data "
            f"with the model's own names. If it has none, {NAMING}. To do without, give --columns label="
        )


def _synsets(labels: Sequence[str]) -> Sequence[str]:
    if len(labels) == IMAGENET_CLASSES:
        return labels
    if not importlib.util.find_spec("timm"):
        raise Unavailable("matching some of ImageNet's synsets to classes needs timm's list. Run `pip install timm`")
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_names())


if TYPE_CHECKING:
    from veribench.benchmarks.workloads.task import Task


@dataclass(frozen=True)
class Chooser:
    """What the first sample's outputs show: whether the model chooses among classes, and among how many."""

    scores: Scores
    matches: list[LabelMatch] = field(default_factory=list)  # the ways in which the labels may fit the classes
    by_value: dict[str, int] | None = None  # the class of each value, if the model outputs the label itself

    def class_chosen(self, outputs: Answer) -> int:
        choice, scores = outputs[self.scores.choice], self.scores
        if self.by_value is not None:
            value = plain_name(choice.astype(str).item())
            return self.by_value.get(value, len(self.by_value) + zlib.crc32(value.encode()))
        if scores.index_among:
            return int(choice.item())
        if not scores.lone_score:
            return int(choice.argmax())
        if not 0 <= choice.item() <= 1:
            scores.lone_score = "logit"
        return int(choice.item() > (0.5 if scores.lone_score == "probability" else 0))


def chooser_for(task: "Task", samples: Samples, outputs: Answer) -> Chooser:
    classes, kind, labels = task.classes(), task.score_kind, samples.labels.names
    if kind not in ("classes", "forward"):
        return Chooser(Scores(kind=kind, classes=classes))
    choice = _scores_among(outputs, classes, labels)
    indices = [n for n, each in enumerate(outputs) if each.size == 1 and each.dtype.kind in "biuSUO"]
    if len(indices) == 1 and labels and task.may_choose_a_class and (choice is None or outputs[choice].size == 1):
        return _by_index(samples, classes, indices[0], outputs[indices[0]].dtype.kind in "SUO")
    count = 0 if choice is None else max(2, outputs[choice].size)
    named = classes if len(classes) == count else []
    if choice is None or not task.may_choose_a_class or not (kind == "classes" or named or labels):
        detail = "no output of the model is a choice of one class, so it is judged against the reference alone"
        warnings = [Caution.LABELS_UNUSED.saying(detail)] if labels else []
        return Chooser(Scores(kind="forward", warnings=kinds_of(warnings)))
    scores = Scores(kind="classes", classes=named, choice=choice)
    scores.lone_score = "probability" if outputs[choice].size == 1 else None  # until a row lies outside 0 to 1
    return Chooser(scores, possible_matches(samples.labels, classes, count) if labels else [])


def _scores_among(outputs: Answer, classes: list[str], labels: Sequence[str]) -> int | None:
    """Return the vector with a score for each class, or else the shortest that has room for the labels.

    Failing those, a model's only number chooses between two labels.
    """
    floats = {n: each for n, each in enumerate(outputs) if each.dtype.kind == "f"}
    if len(labels) == 2 and [each.size for each in floats.values()] == [1]:
        return next(iter(floats))
    sizes = {n: each.size for n, each in floats.items() if 1 < each.size in each.shape}
    return min(sizes, key=lambda n: (sizes[n] != len(classes), sizes[n] < len(labels), sizes[n]), default=None)


def _by_index(samples: Samples, classes: list[str], choice: int, is_text: bool) -> Chooser:
    """For a model that outputs its choice and no scores. scikit-learn's give the label itself, whatever it is."""
    labels = samples.labels
    numbers = [whole_number(name.removeprefix("-")) for name in labels.names]
    if is_text or not (classes or labels.are_folders or labels.order or None in numbers):
        names = list(dict.fromkeys(map(_as_a_value, labels.names)))
        by_value = {name: n for n, name in enumerate(names)}
        match = LabelMatch({label: by_value[_as_a_value(label)] for label in labels.names}, max(2, len(names)))
        shown = sorted(labels.names, key=match.classes.__getitem__) if len(names) == len(labels.names) else names
        return Chooser(Scores(kind="classes", classes=shown, choice=choice, index_among=match.count), [match], by_value)
    count = len(classes) or len(labels.order) or max(2, len(labels.names), *(n + 1 for n in numbers if n is not None))
    scores = Scores(kind="classes", classes=classes, choice=choice, index_among=count)
    return Chooser(scores, possible_matches(labels, classes, count))


def _as_a_value(label: str) -> str:
    """A table of floats holds the label -1 as -1.0."""
    return plain_name(label.removesuffix(".0") if label.startswith("-") else label)
