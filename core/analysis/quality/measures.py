"""Computes the measures of quality for each kind of task, from a model's outputs beside the reference's.

Those of detectors are in `detection`, and those of rankings in `retrieval`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from veribench.core.analysis.quality.losses import Loss, mean_loss, net_share_lost, share_lost, wilson_interval
from veribench.core.analysis.quality.row_errors import RowErrors
from veribench.core.analysis.quality.text_matching import normalize_class_name, normalized_words, word_errors
from veribench.core.common.notices import Notice, WarningKind
from veribench.core.schema.scores import ScoreKind

import numpy as np

MIN_SAMPLES_TO_TEST_CHANCE = 20
MAX_FLIPS_NAMED = 10
NEIGHBOURS = 10
MAX_NEIGHBOUR_SAMPLES = 4000  # the work grows with the square of their number
CLASSES_DIFFER = "its classes have other names than the reference's, and some have other numbers"
# A window that was not scored may lose this many times the usual change of a window, and at most this many percent.
UNSEEN_CHANGES, UNSEEN_PERPLEXITY = 10, 10
MAX_CORRELATION = 0.9


@dataclass(frozen=True)
class SamplePair:
    """One sample's outputs from the cell (`actual`) and from the reference (`expected`), with its right answer."""

    answer: np.ndarray
    candidate_answer: np.ndarray  # a class, as this cell numbers them
    actual: list[np.ndarray]  # an output with parts of different scales is replaced by those parts
    expected: list[np.ndarray]
    steady_norms: dict[int, float]  # by position: the norm that each nearly constant part's error is judged against
    sample_hash: str = ""  # the short digest that identifies a labelled sample
    number: int = 0  # of its row in the file of scores


@dataclass(frozen=True)
class ClassNames:
    """The class names of the cell and of its reference, which may be in different orders."""

    candidate: list[str]
    reference: list[str]
    count: int | None = None  # if the reference outputs the index of its choice, and no scores

    def order(self) -> list[int] | None:
        """Return the cell's index of each of the reference's classes, or None if their names do not match one to one.

        Raise NotComparable if most of the names that they share are at different indices, and no order can be found.
        """
        candidate, reference = (
            [normalize_class_name(name) for name in side] for side in (self.candidate, self.reference)
        )
        for names, reference_names in ((self.candidate, self.reference), (candidate, reference)):
            if names and sorted(names) == sorted(set(reference_names)):
                return list(map(names.index, reference_names))
        in_place = sum(a == b for a, b in zip(candidate, reference, strict=False))
        if 2 * in_place < len(set(candidate) & set(reference)):
            raise NotComparable(CLASSES_DIFFER)
        return None


@dataclass
class QualityMeasures:
    """The measures of a cell's quality, with the loss that its verdict rests on."""

    name: str  # of the metric that is judged
    loss: Loss
    metrics: dict[str, float]
    flips: dict[str, int] | None = None
    other_outputs: Loss | None = None  # of a classifier that gives more than its choice
    is_proven: bool = False  # right answers show that it works
    why_not_kept: str | None = None  # the samples themselves are in doubt, however many there are
    warnings: list[Notice] = field(default_factory=list)
    is_right: dict[str, bool] = field(default_factory=dict)  # by sample hash


class NotComparable(Exception):
    """The cell cannot be compared with its reference, however many samples are scored."""


def _measure_classification(pairs: Iterable[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure agreement with the reference's choices, and accuracy too if every sample has a label."""
    order = classes.order()
    outcomes: Counter[tuple[bool, bool]] = Counter()  # whether the reference is right, and whether this cell is
    flips: Counter[tuple[int, int]] = Counter()
    divergence, labelled, other_errors, is_right = 0.0, True, RowErrors(), dict[str, bool]()
    for pair in pairs:
        candidate, reference = pair.actual[0].ravel(), pair.expected[0].ravel()
        has_scores = candidate.size > 1 and reference.size > 1
        if has_scores and candidate.size != reference.size:
            raise NotComparable(f"it has {candidate.size} classes, and the reference has {reference.size}")
        if not order and classes.candidate and classes.reference and pair.candidate_answer != pair.answer:
            raise NotComparable(CLASSES_DIFFER)
        if has_scores:
            actual = _log_probabilities(candidate[order] if order else candidate)
            expected = _log_probabilities(reference)
            before, after = int(expected.argmax()), int(actual.argmax())
            divergence += float((np.exp(expected) * (expected - actual)).sum())
        else:
            before, after = (
                int(output.argmax() if output.size > 1 else output.item()) for output in (reference, candidate)
            )
            after = order.index(after) if order and after in order else after
        answer = int(pair.answer)
        labelled &= answer >= 0
        outcomes[before == answer, after == answer] += 1
        if pair.sample_hash:
            is_right[pair.sample_hash] = after == answer
        if before != after:
            flips[before, after] += 1
        other_errors.add(*_other_outputs(pair))

    samples, names = outcomes.total(), dict(enumerate(classes.reference))
    metrics = {"agreement_percent": 100 - 100 * flips.total() / samples}
    if has_scores:
        metrics["kl_divergence"] = max(0, divergence / samples)
    named_flips = {
        " -> ".join(names.get(index, "another") if names else str(index) for index in flip): count
        for flip, count in flips.most_common(MAX_FLIPS_NAMED)
    }
    measures = QualityMeasures(
        "agreement_percent", share_lost(flips.total(), samples), metrics, named_flips or None, is_right=is_right
    )
    if other_errors.has_outputs:
        measures.other_outputs, other_metrics = other_errors.measure()
        measures.metrics |= other_metrics
    return _with_accuracy(measures, outcomes, 1 / (classes.count or reference.size)) if labelled else measures


def _other_outputs(pair: SamplePair) -> tuple[list[np.ndarray], list[np.ndarray], dict[int, float]]:
    """Return the outputs besides the choice that both models have, with their steady norms.

    A single value that is not a float is left out, since it repeats the choice, as scikit-learn's `label` does.
    """
    both = enumerate(zip(pair.actual, pair.expected, strict=False))
    shared = [
        index
        for index, (actual, expected) in both
        if index and actual.size == expected.size and (expected.dtype.kind == "f" or expected.size > 1)
    ]
    steady_norms = {place: pair.steady_norms[index] for place, index in enumerate(shared) if index in pair.steady_norms}
    return [pair.actual[index] for index in shared], [pair.expected[index] for index in shared], steady_norms


def _with_accuracy(measures: QualityMeasures, outcomes: Counter[tuple[bool, bool]], chance: float) -> QualityMeasures:
    """Add accuracy to the measures. The verdict then rests on it, unless the reference is no better than chance."""
    samples, to_wrong, to_right = outcomes.total(), outcomes[True, False], outcomes[False, True]
    before, after = ((outcomes[True, True] + flipped) / samples for flipped in (to_wrong, to_right))
    loss = net_share_lost(to_wrong, to_right, samples)
    accuracy = {"accuracy_percent": 100 * after, "accuracy_points_lost": loss.points}
    measures.metrics = accuracy | {"flips_to_wrong": to_wrong, "flips_to_right": to_right} | measures.metrics
    measures.is_proven = wilson_interval(after, samples)[0] > chance
    if samples >= MIN_SAMPLES_TO_TEST_CHANCE and wilson_interval(before, samples)[0] <= chance:
        detail = (
            f"the reference is right on {before:.1%} of the samples, and guessing on {chance:.1%}. "
            "Check the labels and the preprocessing"
        )
        measures.why_not_kept = detail
        measures.warnings.append(WarningKind.NO_BETTER_THAN_CHANCE.message(detail))
    else:
        measures.name, measures.loss = "accuracy_percent", loss
    return measures


def _log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of the classes, from either logits or probabilities."""
    scores = np.nan_to_num(scores.astype(np.float64), neginf=-1e30, posinf=1e30)
    if scores.min() >= 0 and abs(scores.sum() - 1) < 0.02:  # the model ends in a softmax
        scores = np.log(np.maximum(scores, 1e-12))
    shifted = scores - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _measure_embeddings(pairs: Iterable[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure the cosine with the reference's vectors, or the nearest neighbours kept if their sizes differ."""
    vectors = [(pair.actual[0].ravel(), pair.expected[0].ravel()) for pair in pairs]
    if len({actual.size for actual, _ in vectors}) > 1 or len({expected.size for _, expected in vectors}) > 1:
        raise NotComparable("it gives a vector for each token, not one for the sentence")
    actual, expected = (unit_rows(np.stack(side)) for side in zip(*vectors, strict=True))
    kept = _neighbours_kept(actual[:MAX_NEIGHBOUR_SAMPLES], expected[:MAX_NEIGHBOUR_SAMPLES])
    metrics = {"neighbours_kept_percent": float(np.mean(kept))} if kept else {}
    if actual.shape != expected.shape:  # another model's space, in which only neighbours can be compared
        if not kept:
            raise NotComparable("its vectors have another size than the reference's")
        return QualityMeasures("neighbours_kept_percent", mean_loss([100 - share for share in kept]), metrics)
    cosines = np.minimum(1, (actual * expected).sum(axis=1))
    metrics = {"embedding_cosine": float(cosines.mean()), "embedding_cosine_worst": float(cosines.min())} | metrics
    return QualityMeasures("embedding_cosine", mean_loss((100 * (1 - cosines)).tolist()), metrics)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Return each row scaled to a length of 1."""
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))


def _neighbours_kept(actual: np.ndarray, expected: np.ndarray) -> list[float]:
    """Return, for each sample, the percentage of its nearest neighbours that the reference shares. Ties count."""
    if not (count := min(NEIGHBOURS, (len(actual) - 1) // 2)):
        return []
    kept = []
    for row in range(len(actual)):
        similarities, reference_similarities = (np.delete(side @ side[row], row) for side in (actual, expected))
        nearest = np.argpartition(similarities, -count)[-count:]
        cutoff = np.partition(reference_similarities, -count)[-count] - 1e-6
        kept.append(100 * float((reference_similarities[nearest] >= cutoff).mean()))
    return kept


def _measure_speech(pairs: Iterable[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure the word error rate against the true transcripts, or against the reference's if the data has none."""
    errors, added_errors, word_counts, name = 0, [], [], "word_error_percent"
    for pair in pairs:
        transcript, reference_transcript, truth = str(pair.actual[0]), str(pair.expected[0]), str(pair.answer)
        if pair.answer.dtype.kind != "U":
            truth, name = reference_transcript, "word_disagreement_percent"
        sample_errors = word_errors(transcript, truth)
        errors += sample_errors
        word_counts.append(len(normalized_words(truth)) or 1e-9)  # words that are heard in silence count too
        added_errors.append(100 * (sample_errors - word_errors(reference_transcript, truth)) / word_counts[-1])
    if sum(word_counts) < 1:
        raise NotComparable("there is no word in the transcripts")
    percent = 100 * errors / round(sum(word_counts))
    is_proven = name == "word_error_percent" and percent < 80
    return QualityMeasures(name, mean_loss(added_errors, word_counts), {name: percent}, is_proven=is_proven)


def _measure_perplexity(pairs: Iterable[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure the rise in perplexity. The one row holds each window's mean negative log-likelihood.

    The tokens of a window share their context, so the window is the unit of the confidence interval.
    """
    ((actual, expected),) = ((pair.actual[0], pair.expected[0]) for pair in pairs)
    if abs(len(actual) - len(expected)) > max(1, len(expected) // 100):
        raise NotComparable("it splits the text into other tokens than the reference, so their perplexities differ")
    windows = min(len(actual), len(expected))
    changes = 100 * np.nan_to_num(actual[:windows] - expected[:windows], nan=20).clip(-20, 20)
    usual_change = float(np.sqrt(np.square(changes).mean()))
    logs = mean_loss(changes.tolist(), unseen=min(UNSEEN_PERPLEXITY, UNSEEN_CHANGES * usual_change))
    independent_share = _independent_share(changes)

    def percent(hundredths: float) -> float:
        return 100 * math.expm1(min(hundredths / 100, 50))

    def interval_at(count: float) -> tuple[float, float]:
        low, high = logs.interval_at(count * independent_share)
        return percent(low), percent(high)

    loss = Loss(percent(logs.points), windows, interval_at)
    return QualityMeasures("perplexity", loss, {"perplexity": float(np.exp(actual.mean()))})


def _independent_share(series: np.ndarray) -> float:
    """Return how much evidence each value adds, from 0 to 1. Neighbouring windows of one document are correlated."""
    deviations = series - series.mean()
    correlation = float((deviations[1:] * deviations[:-1]).sum() / max(np.square(deviations).sum(), 1e-30))
    correlation = min(max(0, correlation), MAX_CORRELATION)
    return (1 - correlation) / (1 + correlation)


def _measure_forward_pass(pairs: Iterable[SamplePair], classes: ClassNames) -> QualityMeasures:
    """Measure the relative error of each row's outputs, for a model whose task is unknown."""
    errors = RowErrors()
    for pair in pairs:
        if len(pair.actual) != len(pair.expected):
            raise NotComparable(f"it has {len(pair.actual)} outputs, and the reference has {len(pair.expected)}")
        errors.add(pair.actual, pair.expected, pair.steady_norms)
    return QualityMeasures("row_loss", *errors.measure())


MEASURES: dict[ScoreKind, Callable[[Iterable[SamplePair], ClassNames], QualityMeasures]] = {
    "classes": _measure_classification,
    "embedding": _measure_embeddings,
    "speech": _measure_speech,
    "language": _measure_perplexity,
    "forward": _measure_forward_pass,
}
