"""Finds the output with which a model chooses a class, and matches the data's labels to its classes."""

import importlib.util
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.queries import queries_of_pairs
from veribench.benchmarks.samples.reference_libraries import Answer
from veribench.benchmarks.task.data import TaskData
from veribench.core.analysis.quality.losses import wilson_interval
from veribench.core.analysis.quality.text_matching import normalize_class_name, parse_whole_number
from veribench.core.common.errors import PlanningError, SkipModel
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import WarningKind, kinds_of
from veribench.core.schema.scores import Scores
from veribench.utils.datasets.labels import SYNSET, LabelMatch, Labels, candidate_matches

IMAGENET_CLASSES = 1000
MANY_CLASSES = 20
# Among many classes, some have all of their one or two samples mistaken by chance.
MIN_MISTAKES_AMONG_MANY = 3
LABELS_ADVICE = "list its classes in order in a labels.txt beside it"


@dataclass(frozen=True)
class ClassPredictor:
    """Reads a model's chosen class from its outputs. `scores` says whether it chooses one, and with which output."""

    scores: Scores
    matches: list[LabelMatch] = field(default_factory=list)  # the ways in which the labels may fit the classes
    by_value: dict[str, int] | None = None  # the class of each value, if the model outputs the label itself

    def predicted_class(self, outputs: Answer) -> int:
        """Return the index of the class that the model chose for one sample.

        A single score is read as a probability until one lies outside 0 to 1, and as a logit from then on.
        """
        choice, scores = outputs[self.scores.choice], self.scores
        if self.by_value is not None:
            value = normalize_class_name(choice.astype(str).item())
            return self.by_value.get(value, len(self.by_value) + zlib.crc32(value.encode()))
        if scores.index_class_count:
            return int(choice.item())
        if not scores.binary_score_kind:
            return int(choice.argmax())
        if not 0 <= choice.item() <= 1:
            scores.binary_score_kind = "logit"
        return int(choice.item() > (0.5 if scores.binary_score_kind == "probability" else 0))


def make_class_predictor(task_data: TaskData, samples: Samples, outputs: Answer) -> ClassPredictor:
    """Decide from the first sample's outputs whether the model chooses among classes, and among how many."""
    classes, kind, labels = task_data.class_names(), task_data.score_kind, samples.labels.names
    gives_one_score = [(output.size, output.dtype.kind) for output in outputs] == [(1, "f")]
    if kind == "reranking" or (kind == "forward" and samples.data.has_queries and gives_one_score):
        return ClassPredictor(Scores(kind="reranking", queries=queries_of_pairs(samples)))
    if kind not in ("classes", "forward"):
        ranking = {"queries": samples.queries, "corpus": samples.corpus, "similarity": task_data.similarity}
        return ClassPredictor(Scores(kind=kind, classes=classes).model_copy(update=ranking))
    choice = _find_scores_output(outputs, classes, labels)
    indices = [n for n, output in enumerate(outputs) if output.size == 1 and output.dtype.kind in "biuSUO"]
    if len(indices) == 1 and labels and task_data.may_be_classifier and (choice is None or outputs[choice].size == 1):
        return _index_class_predictor(samples, classes, indices[0], outputs[indices[0]].dtype.kind in "SUO")
    count = 0 if choice is None else max(2, outputs[choice].size)
    names = classes if len(classes) == count else []
    if choice is None or not task_data.may_be_classifier or not (kind == "classes" or names or labels):
        detail = "no output of the model is a choice of one class, so it is judged against the reference alone"
        warnings = [WarningKind.LABELS_UNUSED.message(detail)] if labels else []
        return ClassPredictor(Scores(kind="forward", warnings=kinds_of(warnings)))
    scores = Scores(kind="classes", classes=names, choice=choice)
    scores.binary_score_kind = "probability" if outputs[choice].size == 1 else None
    return ClassPredictor(scores, possible_label_matches(samples.labels, classes, count) if labels else [])


def _find_scores_output(outputs: Answer, classes: list[str], labels: Sequence[str]) -> int | None:
    """Return the position of the output that holds the class scores, or None if none can.

    With two labels, a model's only number chooses between them. Otherwise it is the vector with a score for each
    class, or else the shortest that has room for the labels.
    """
    floats = {n: output for n, output in enumerate(outputs) if output.dtype.kind == "f"}
    if len(labels) == 2 and [output.size for output in floats.values()] == [1]:
        return next(iter(floats))
    sizes = {n: output.size for n, output in floats.items() if output.size > 1 and output.size in output.shape}
    return min(sizes, key=lambda n: (sizes[n] != len(classes), sizes[n] < len(labels), sizes[n]), default=None)


def _index_class_predictor(samples: Samples, classes: list[str], choice: int, is_text: bool) -> ClassPredictor:
    """Return the predictor for a model that outputs its class and no scores.

    The choice is a class index or, as in scikit-learn's models, the label itself.
    """
    labels = samples.labels
    numbers = [parse_whole_number(name.removeprefix("-")) for name in labels.names]
    if is_text or not (classes or labels.are_folders or labels.order or None in numbers):
        values = list(dict.fromkeys(map(_label_as_value, labels.names)))
        by_value = {value: n for n, value in enumerate(values)}
        match = LabelMatch({label: by_value[_label_as_value(label)] for label in labels.names}, max(2, len(values)))
        names = sorted(labels.names, key=match.classes.__getitem__) if len(values) == len(labels.names) else values
        scores = Scores(kind="classes", classes=names, choice=choice, index_class_count=match.count)
        return ClassPredictor(scores, [match], by_value)
    count = len(classes) or len(labels.order) or max(2, len(labels.names), *(n + 1 for n in numbers if n is not None))
    scores = Scores(kind="classes", classes=classes, choice=choice, index_class_count=count)
    return ClassPredictor(scores, possible_label_matches(labels, classes, count))


def _label_as_value(label: str) -> str:
    """Return a label as a model would output it. A table of floats holds the label -1 as -1.0."""
    return normalize_class_name(label.removesuffix(".0") if label.startswith("-") else label)


def possible_label_matches(labels: Labels, classes: Sequence[str], count: int) -> list[LabelMatch]:
    """Match the data's labels to `count` classes, whose names may be unknown. Raise SkipModel if they do not fit."""
    remedy = "" if len(classes) == count else f", or {LABELS_ADVICE}"
    if classes and remedy:
        remedy, classes = f"{remedy}. It has {count:,} classes, and {len(classes):,} names were found", []
    are_synsets = count == IMAGENET_CLASSES and all(map(SYNSET.fullmatch, labels.names))
    if are_synsets and not any(map(SYNSET.match, classes)):
        classes = _imagenet_synsets(labels.names)
    try:
        return candidate_matches(labels, classes or [f"LABEL_{index}" for index in range(count)])
    except PlanningError as error:
        raise SkipModel(str(error).removesuffix(".") + remedy) from error


def _imagenet_synsets(labels: Sequence[str]) -> Sequence[str]:
    """Return all of ImageNet's synsets in class order: the labels if they are complete, or else timm's list."""
    if len(labels) == IMAGENET_CLASSES:
        return labels
    if not importlib.util.find_spec("timm"):
        raise SkipModel("matching some of ImageNet's synsets to classes needs timm's list. Run `pip install timm`")
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_names())


def confirm_class_order(match: LabelMatch, confusion: Counter[tuple[int, int]]) -> None:
    """Raise SkipModel unless the reference's answers bear out a guessed order of the classes.

    `confusion` counts each pair of a label's class and the class that the reference chose.
    """
    # The last pair for a label wins, which is the most frequent one. In a tie, that is the correct one.
    by_frequency = sorted(confusion, key=lambda pair: (confusion[pair], pair[0] == pair[1]))
    commonest = dict(by_frequency)
    total = confusion.total()
    accuracy = sum(count for (label, answer), count in confusion.items() if label == answer) / total
    best_accuracy = sum(confusion[pair] for pair in commonest.items()) / total  # in the order that suits it most
    min_mistakes = MIN_MISTAKES_AMONG_MANY if len(match.classes) > MANY_CLASSES else 1
    mistaken = {
        label: answer
        for label, answer in commonest.items()
        if answer != label and confusion[label, answer] >= min_mistakes
    }
    # A weak class loses its samples to a strong one. In a wrong order, the class that gets them has lost its own too.
    is_permuted = any(answer in mistaken for answer in mistaken.values())
    if is_permuted or accuracy < best_accuracy / 2 or wilson_interval(accuracy, total)[0] <= 1 / match.count:
        raise SkipModel(
            f"the labels do not name the model's classes, and its answers do not confirm that {match.guess}: it would "
            f"be right on {accuracy:.0%} of {pluralize(total, 'sample')}. To get an accuracy, label the data "
            f"with the model's own names. If it has none, {LABELS_ADVICE}. To do without, give --columns label="
        )
