"""Each kind of task's measures of quality, from its rows beside the reference's."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from veribench.core.analysis.quality.losses import Loss, mean_loss, net_share_lost, share_lost, wilson
from veribench.core.analysis.quality.row_errors import RowErrors
from veribench.core.analysis.quality.text_matching import plain_name, word_errors, words
from veribench.core.common.notices import Caution, Notice
from veribench.core.schema.scores import ScoreKind

import numpy as np

FEWEST_TO_TELL_CHANCE = 20
MOST_FLIPS_NAMED = 10
NEIGHBOURS = 10
MOST_NEIGHBOURHOOD = 4000  # samples, since the work grows with their square
SMALLEST_OVERLAP = 0.5
OTHER_CLASSES = "its classes have other names than the reference's, and some have other numbers"
# A window that was not scored may lose this many times the usual change of a window, and at most this many percent.
UNSEEN_CHANGES, UNSEEN_PERPLEXITY = 10, 10
MOST_CORRELATION = 0.9


@dataclass(frozen=True)
class Pair:
    """One sample's outputs, and its right answer."""

    answer: np.ndarray
    own_answer: np.ndarray  # a class, as this cell numbers them
    got: list[np.ndarray]  # an output with parts of different scales stands here as those parts
    wanted: list[np.ndarray]
    steady_norms: dict[int, float]  # by position: the yardstick of each part that is nearly constant
    mark: str = ""  # of a sample that has a label


@dataclass(frozen=True)
class Classes:
    own: list[str]
    reference: list[str]
    count: int | None = None  # if the reference outputs the index of its choice, and no scores

    def order(self) -> list[int] | None:
        """For each class of the reference, its number in this cell. None if their names do not tell."""
        own, theirs = ([plain_name(name) for name in side] for side in (self.own, self.reference))
        for names, wanted in ((self.own, self.reference), (own, theirs)):
            if names and sorted(names) == sorted(set(wanted)):
                return list(map(names.index, wanted))
        in_place = sum(a == b for a, b in zip(own, theirs, strict=False))
        if 2 * in_place < len(set(own) & set(theirs)):
            raise NotComparable(OTHER_CLASSES)
        return None


@dataclass
class Measures:
    name: str  # of the metric that is judged
    loss: Loss
    metrics: dict[str, float]
    flips: dict[str, int] | None = None
    other_outputs: Loss | None = None  # of a classifier that gives more than its choice
    is_proven: bool = False  # right answers show that it works
    why_not_kept: str | None = None  # the samples themselves are in doubt, however many there are
    warnings: list[Notice] = field(default_factory=list)
    is_right: dict[str, bool] = field(default_factory=dict)  # for each sample's mark


class NotComparable(Exception):
    """No number of samples would tell the loss."""


def _of_classes(pairs: Iterable[Pair], classes: Classes) -> Measures:
    order = classes.order()
    outcomes: Counter[tuple[bool, bool]] = Counter()  # whether the reference is right, and whether this cell is
    flips: Counter[tuple[int, int]] = Counter()
    divergence, labelled, others, is_right = 0.0, True, RowErrors(), dict[str, bool]()
    for pair in pairs:
        own, theirs = pair.got[0].ravel(), pair.wanted[0].ravel()
        if (has_scores := own.size > 1 and theirs.size > 1) and own.size != theirs.size:
            raise NotComparable(f"it has {own.size} classes, and the reference has {theirs.size}")
        if not order and classes.own and classes.reference and pair.own_answer != pair.answer:
            raise NotComparable(OTHER_CLASSES)
        if has_scores:
            got, wanted = _log_probabilities(own[order] if order else own), _log_probabilities(theirs)
            before, after = int(wanted.argmax()), int(got.argmax())
            divergence += float((np.exp(wanted) * (wanted - got)).sum())
        else:
            before, after = (int(each.argmax() if each.size > 1 else each.item()) for each in (theirs, own))
            after = order.index(after) if order and after in order else after
        answer = int(pair.answer)
        labelled &= answer >= 0
        outcomes[before == answer, after == answer] += 1
        if pair.mark:
            is_right[pair.mark] = after == answer
        if before != after:
            flips[before, after] += 1
        others.add(*_other_outputs(pair))

    samples, names = outcomes.total(), dict(enumerate(classes.reference))
    metrics = {"agreement_percent": 100 - 100 * flips.total() / samples}
    metrics |= {"kl_divergence": max(0, divergence / samples)} if has_scores else {}
    named = {
        " -> ".join(names.get(each, "another") if names else str(each) for each in flip): count
        for flip, count in flips.most_common(MOST_FLIPS_NAMED)
    }
    found = Measures("agreement_percent", share_lost(flips.total(), samples), metrics, named or None, is_right=is_right)
    if others.has_outputs:
        found.other_outputs, of_the_others = others.measure()
        found.metrics |= of_the_others
    return _with_accuracy(found, outcomes, 1 / (classes.count or theirs.size)) if labelled else found


def _other_outputs(pair: Pair) -> tuple[list[np.ndarray], list[np.ndarray], dict[int, float]]:
    """Return those that both models have. One that is no float repeats the choice, as scikit-learn's `label` does."""
    both = enumerate(zip(pair.got, pair.wanted, strict=False))
    alike = [n for n, (a, b) in both if n and a.size == b.size and (b.dtype.kind == "f" or b.size > 1)]
    steady_norms = {place: pair.steady_norms[n] for place, n in enumerate(alike) if n in pair.steady_norms}
    return [pair.got[n] for n in alike], [pair.wanted[n] for n in alike], steady_norms


def _with_accuracy(found: Measures, outcomes: Counter[tuple[bool, bool]], chance: float) -> Measures:
    samples, to_wrong, to_right = outcomes.total(), outcomes[True, False], outcomes[False, True]
    before, after = ((outcomes[True, True] + flipped) / samples for flipped in (to_wrong, to_right))
    loss = net_share_lost(to_wrong, to_right, samples)
    accuracy = {"accuracy_percent": 100 * after, "accuracy_points_lost": loss.points}
    found.metrics = accuracy | {"flips_to_wrong": to_wrong, "flips_to_right": to_right} | found.metrics
    found.is_proven = wilson(after, samples)[0] > chance
    if samples >= FEWEST_TO_TELL_CHANCE and wilson(before, samples)[0] <= chance:
        detail = (
            f"the reference is right on {before:.1%} of the samples, and guessing on {chance:.1%}. "
            "Check the labels and the preprocessing"
        )
        found.why_not_kept = detail
        found.warnings.append(Caution.NO_BETTER_THAN_CHANCE.saying(detail))
    else:
        found.name, found.loss = "accuracy_percent", loss
    return found


def _log_probabilities(scores: np.ndarray) -> np.ndarray:
    scores = np.nan_to_num(scores.astype(np.float64), neginf=-1e30, posinf=1e30)
    if scores.min() >= 0 and abs(scores.sum() - 1) < 0.02:  # the model ends in a softmax
        scores = np.log(np.maximum(scores, 1e-12))
    shifted = scores - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _of_embeddings(pairs: Iterable[Pair], classes: Classes) -> Measures:
    vectors = [(pair.got[0].ravel(), pair.wanted[0].ravel()) for pair in pairs]
    if len({got.size for got, _ in vectors}) > 1 or len({wanted.size for _, wanted in vectors}) > 1:
        raise NotComparable("it gives a vector for each token, not one for the sentence")
    got, wanted = (_unit_rows(np.stack(side)) for side in zip(*vectors, strict=True))
    kept = _neighbours_kept(got[:MOST_NEIGHBOURHOOD], wanted[:MOST_NEIGHBOURHOOD])
    metrics = {"neighbours_kept_percent": float(np.mean(kept))} if kept else {}
    if got.shape != wanted.shape:  # another model's space, in which only neighbours can be compared
        if not kept:
            raise NotComparable("its vectors have another size than the reference's")
        return Measures("neighbours_kept_percent", mean_loss([100 - share for share in kept]), metrics)
    cosines = np.minimum(1, (got * wanted).sum(axis=1))
    metrics = {"embedding_cosine": float(cosines.mean()), "embedding_cosine_worst": float(cosines.min())} | metrics
    return Measures("embedding_cosine", mean_loss((100 * (1 - cosines)).tolist()), metrics)


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))


def _neighbours_kept(got: np.ndarray, wanted: np.ndarray) -> list[float]:
    """For each sample, the percentage of its nearest that the reference has as near. A tie counts as kept."""
    if not (count := min(NEIGHBOURS, (len(got) - 1) // 2)):
        return []
    kept = []
    for row in range(len(got)):
        near, truly_near = (np.delete(side @ side[row], row) for side in (got, wanted))
        nearest = np.argpartition(near, -count)[-count:]
        kept.append(100 * float((truly_near[nearest] >= np.partition(truly_near, -count)[-count] - 1e-6).mean()))
    return kept


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Intersection over union of two boxes."""
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return float(shared / max(1e-12, sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared))


def _of_detections(pairs: Iterable[Pair], classes: Classes) -> Measures:
    """A row of an output begins with a class and a box."""
    if list(map(plain_name, classes.own)) != list(map(plain_name, classes.reference)):
        raise NotComparable("it finds other classes than the reference")
    missed, boxes, extra = [], [], 0
    for pair in pairs:
        left = list(pair.got[0])
        for wanted in pair.wanted[0]:
            overlaps = [overlap(box[1:], wanted[1:]) if box[0] == wanted[0] else 0 for box in left]
            if max(overlaps, default=0) >= SMALLEST_OVERLAP:
                del left[int(np.argmax(overlaps))]
        boxes.append(len(pair.wanted[0]))
        missed.append(100 * (boxes[-1] - len(pair.got[0]) + len(left)) / max(1, boxes[-1]))
        extra += len(left)
    if not any(boxes):
        raise NotComparable("the reference finds nothing in these pictures")
    loss = mean_loss(missed, boxes)
    return Measures("boxes_found_percent", loss, {"boxes_found_percent": 100 - loss.points, "extra_boxes": extra})


def _of_speech(pairs: Iterable[Pair], classes: Classes) -> Measures:
    errors, added, spoken, name = 0, [], [], "word_error_percent"
    for pair in pairs:
        heard, by_the_reference, said = str(pair.got[0]), str(pair.wanted[0]), str(pair.answer)
        if pair.answer.dtype.kind != "U":
            said, name = by_the_reference, "word_disagreement_percent"
        errors += (own := word_errors(heard, said))
        spoken.append(len(words(said)) or 1e-9)  # words that are heard in silence count too
        added.append(100 * (own - word_errors(by_the_reference, said)) / spoken[-1])
    if sum(spoken) < 1:
        raise NotComparable("there is no word in the transcripts")
    percent = 100 * errors / round(sum(spoken))
    is_proven = name == "word_error_percent" and percent < 80
    return Measures(name, mean_loss(added, spoken), {name: percent}, is_proven=is_proven)


def _of_language(pairs: Iterable[Pair], classes: Classes) -> Measures:
    """The one row holds each window's mean negative log-likelihood.

    The tokens of a window share their context, so the window is the unit of the interval.
    """
    ((got, wanted),) = ((pair.got[0], pair.wanted[0]) for pair in pairs)
    if abs(len(got) - len(wanted)) > max(1, len(wanted) // 100):
        raise NotComparable("it splits the text into other tokens than the reference, so their perplexities differ")
    windows = min(len(got), len(wanted))
    changes = 100 * np.nan_to_num(got[:windows] - wanted[:windows], nan=20).clip(-20, 20)
    usual_change = float(np.sqrt(np.square(changes).mean()))
    logs = mean_loss(changes.tolist(), unseen=min(UNSEEN_PERPLEXITY, UNSEEN_CHANGES * usual_change))
    independent_share = _independent_share(changes)

    def percent(hundredths: float) -> float:
        return 100 * math.expm1(min(hundredths / 100, 50))

    def interval_at(count: float) -> tuple[float, float]:
        low, high = logs.interval_at(count * independent_share)
        return percent(low), percent(high)

    loss = Loss(percent(logs.points), windows, interval_at)
    return Measures("perplexity", loss, {"perplexity": float(np.exp(got.mean()))})


def _independent_share(series: np.ndarray) -> float:
    """Return how much evidence each value adds, from 0 to 1. Neighbouring windows of one document are correlated."""
    apart = series - series.mean()
    correlation = float((apart[1:] * apart[:-1]).sum() / max(np.square(apart).sum(), 1e-30))
    correlation = min(max(0, correlation), MOST_CORRELATION)
    return (1 - correlation) / (1 + correlation)


def _of_a_forward_pass(pairs: Iterable[Pair], classes: Classes) -> Measures:
    errors = RowErrors()
    for pair in pairs:
        if len(pair.got) != len(pair.wanted):
            raise NotComparable(f"it has {len(pair.got)} outputs, and the reference has {len(pair.wanted)}")
        errors.add(pair.got, pair.wanted, pair.steady_norms)
    return Measures("row_loss", *errors.measure())


MEASURES: dict[ScoreKind, Callable[[Iterable[Pair], Classes], Measures]] = {
    "classes": _of_classes,
    "embedding": _of_embeddings,
    "detection": _of_detections,
    "speech": _of_speech,
    "language": _of_language,
    "forward": _of_a_forward_pass,
}
