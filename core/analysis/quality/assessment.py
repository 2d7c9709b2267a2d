"""Decides whether a cell kept its quality, from its scores and those of its reference."""

import itertools
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from veribench.core.analysis.quality.losses import Loss
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import Notice, notice
from veribench.core.schema import Check, CheckLevel, Spec
from veribench.core.schema.quality import DEFAULT_MAX_QUALITY_LOSS, VERDICT_RULES_VERSION, Quality
from veribench.core.schema.scores import Scores, read_rows

if TYPE_CHECKING:
    from veribench.core.analysis.quality.measures import QualityMeasures


# Only these mean anything for the reference itself, since the others compare a model with the reference.
ABSOLUTE_METRICS = ("accuracy_percent", "word_error_percent", "perplexity", "ndcg_at_10", "map_50_95", "map_50")
MEASURE_NAMES = {
    "accuracy_percent": "accuracy",
    "agreement_percent": "agreement with the reference",
    "word_error_percent": "the word error rate",
    "word_disagreement_percent": "agreement with the reference's words",
    "ndcg_at_10": "NDCG@10",
    "top_hit_agreement_percent": "agreement with the reference's top hit",
    "embedding_cosine": "the cosine to the reference's embeddings",
    "neighbours_kept_percent": "agreement with the reference's neighbours",
    "map_50_95": "mAP 50-95",
    "boxes_found_percent": "agreement with the reference's boxes",
    "row_loss": "the error of the outputs",
}
BEST_TO_WORST = ("kept", "undecided", "lost")


@dataclass
class Assessment:
    """What scoring adds to a cell's result: the verdict on its quality, with checks, metrics and warnings."""

    quality: Quality | None = None
    checks: list[Check] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)
    timed_error: float | None = None  # against the original model, on the inputs that are timed
    waives_known_answer: bool = False  # scoring is better evidence, so the rounds need not pass their known answer


def assess_without_reference(scores: Scores) -> Assessment:
    """Return the checks, metrics and warnings of scores that are compared with no reference."""
    warnings = [notice(kind, text) for text, kind in scores.warnings.items()]
    return Assessment(None, list(scores.checks), dict(scores.metrics), warnings, scores.timed_error)


def assess(spec: Spec, candidate: Scores, reference: Scores, reference_name: str, is_lossy: bool = True) -> Assessment:
    """Return the assessment of a cell's scores against its reference's. For the reference, both are one object.

    A cell that is not lossy runs the reference's weights in their original precision.
    """
    from veribench.core.analysis.quality.measures import NotComparable  # NumPy is slow to import

    assessment = assess_without_reference(candidate)
    limit = DEFAULT_MAX_QUALITY_LOSS if spec.max_quality_loss is None else spec.max_quality_loss
    quality = assessment.quality = Quality(
        verdict="reference" if candidate is reference else "undecided",
        limit=limit,
        reference=reference_name,
        rules=VERDICT_RULES_VERSION,
        data=spec.data.name if spec.data else None,
        data_digest=_digest_of_scored_data(spec, candidate),
        batch_size=candidate.batch_size,
        window_tokens=candidate.window_tokens,
    )
    try:
        if not (candidate.file and candidate.kind and reference.file and reference.kind):
            raise NotComparable(candidate.why_unscored or f"the reference has no score: {reference.why_unscored}")
        kinds = {candidate.kind, reference.kind}
        if bool(candidate.queries) != bool(reference.queries):
            raise NotComparable("only one of it and the reference is scored by its ranking of the passages")
        if len(kinds) > 1 and not ("forward" in kinds and kinds & {"classes", "embedding"}):
            raise NotComparable("the reference does another task")
        if candidate is not reference and _is_constant(reference.file):
            raise NotComparable("the reference gives the same output for every sample, which proves nothing")
        measures = _compute_measures(candidate, reference)
    except NotComparable as error:
        quality.why_undecided = str(error)
        return assessment
    quality.measure, quality.samples = measures.name, measures.loss.samples
    if "accuracy_percent" in measures.metrics and (sample_hashes := sorted(measures.is_right)):
        right, wrong = (
            "".join(sample_hash for sample_hash in sample_hashes if measures.is_right[sample_hash] == outcome)
            for outcome in (True, False)
        )
        quality.outcomes = {"right": right, "wrong": wrong}
    if candidate is not reference:
        _judge(quality, measures, candidate, reference)
        if quality.verdict == "undecided" and _has_same_outputs(quality, candidate, reference, is_lossy):
            quality.verdict, quality.same_outputs = "kept", True
            quality.samples_needed = quality.why_undecided = None
    assessment.warnings += measures.warnings
    assessment.metrics |= {
        name: value
        for name, value in measures.metrics.items()
        if math.isfinite(value) and (name in ABSOLUTE_METRICS or candidate is not reference)
    }
    assessment.waives_known_answer = measures.is_proven or candidate is not reference
    level: CheckLevel = "finite"
    if measures.is_proven:
        level = "known_answer"
    elif quality.verdict == "kept":
        level = "parity"
    detail = describe_quality(quality, assessment.metrics)
    assessment.checks.append(Check(name="quality", passed=quality.verdict != "lost", detail=detail, level=level))
    return assessment


def _digest_of_scored_data(spec: Spec, scores: Scores) -> str | None:
    """Return the digest of the data. A perplexity also depends on the order of its samples."""
    if not spec.data:
        return None
    return (scores.kind == "language" and spec.data.sequence_digest) or spec.data.digest


def _compute_measures(candidate: Scores, reference: Scores, left_out: Container[int] = ()) -> "QualityMeasures":
    """Return the measures of quality for the kind of task, without the rows whose numbers are `left_out`."""
    from veribench.core.analysis.quality.detection import measure_detection
    from veribench.core.analysis.quality.measures import MEASURES, ClassNames, NotComparable
    from veribench.core.analysis.quality.pairing import paired_rows
    from veribench.core.analysis.quality.retrieval import measure_rankings

    pairs = paired_rows(candidate, reference, left_out)
    if not (first := next(pairs, None)):
        raise NotComparable("no sample could be read")
    kind = candidate.kind if reference.kind == "forward" else reference.kind
    assert kind
    pairs = itertools.chain([first], pairs)
    classes = ClassNames(candidate.classes, reference.classes, reference.index_class_count)
    if kind == "detection":
        return measure_detection(list(pairs), classes)
    if not reference.queries:
        return MEASURES[kind](pairs, classes)
    all_pairs = list(pairs)
    measures = measure_rankings(all_pairs, candidate, reference)
    if kind == "embedding" and first.actual[0].size == first.expected[0].size:
        measures.metrics |= MEASURES[kind](all_pairs, classes).metrics
    return measures


def _is_constant(file: str) -> bool:
    """Return whether several samples all have the same outputs, or none has any."""
    outputs = (
        [output.tobytes() for output in row[1:]] for row in read_rows(file) if any(output.size for output in row[1:])
    )
    first, repeats = next(outputs, None), 0
    for other in outputs:
        if other != first:
            return False
        repeats += 1
    return repeats > 0 or first is None


def _worst_loss(measures: "QualityMeasures", limit: float) -> tuple[str, Loss]:
    """Return the name and the loss of the measure with the worst verdict: the main one, or that of other outputs."""
    losses = {measures.name: measures.loss}
    if measures.other_outputs:
        losses["row_loss"] = measures.other_outputs
    return max(losses.items(), key=lambda item: BEST_TO_WORST.index(item[1].verdict(limit)))


def _judge(quality: Quality, measures: "QualityMeasures", candidate: Scores, reference: Scores) -> None:
    """Fill in the loss and the verdict. All samples count in the loss, and only independent ones in its interval."""
    from veribench.core.analysis.quality.measures import NotComparable

    quality.measure, loss = _worst_loss(measures, quality.limit)
    why_not_kept = measures.why_not_kept or candidate.why_not_kept
    loss = replace(loss, samples=max(1, round(loss.samples * candidate.distinct_share)))
    if candidate.excluded_rows:
        try:
            independent = _compute_measures(candidate, reference, left_out=set(candidate.excluded_rows))
            loss = loss.with_evidence_of(_worst_loss(independent, quality.limit)[1])
        except NotComparable:
            why_not_kept = "the samples that were scored also calibrated it. Give other samples as --calibration"
    if loss.samples < quality.samples:
        quality.independent_samples = loss.samples
    quality.verdict, quality.flips = loss.verdict(quality.limit), measures.flips
    quality.loss, quality.interval = loss.points, loss.interval
    if why_not_kept and quality.verdict != "lost":
        quality.verdict, quality.why_undecided = "undecided", why_not_kept
    elif quality.verdict == "undecided":
        quality.samples_needed = loss.samples_needed(quality.limit)


def _has_same_outputs(quality: Quality, candidate: Scores, reference: Scores, is_lossy: bool) -> bool:
    """Return whether the cell's outputs equal the reference's within rounding, which needs no more samples to prove."""
    from veribench.core.analysis.quality.pairing import agree_within_rounding

    if candidate.why_not_kept:
        return False
    # An output that hardly varies can be within the bound, and still have lost all of its variation.
    if quality.measure == "row_loss" and (quality.loss or 0) > max(quality.limit, DEFAULT_MAX_QUALITY_LOSS):
        return False
    return agree_within_rounding(candidate, reference, is_lossy)


def format_points(value: float) -> str:
    """Return a loss with two decimals, and never as -0.00."""
    return f"{round(value, 2) + 0:.2f}"


def describe_samples(quality: Quality) -> str:
    """Return what was scored, such as "40 windows of 512 tokens from wiki.txt"."""
    length = f" of {quality.window_tokens:,} tokens" if quality.window_tokens else ""
    return f"{pluralize(quality.samples, quality.unit)}{length} {'from' if length else 'of'} {quality.data}"


def _scores(quality: Quality, metrics: Mapping[str, float]) -> tuple[str, str] | None:
    """Return the reference's score and the cell's as text, or None if the measure only compares the two.

    The reference need not be a cell of the run, so its score is worked back from the cell's score and its loss.
    """
    score, loss = metrics.get(quality.measure or ""), 0 if quality.verdict == "reference" else quality.loss
    if quality.measure not in ABSOLUTE_METRICS or score is None or loss is None:
        return None
    match quality.measure:
        case "perplexity":
            return f"{score / (1 + loss / 100):,.2f}", f"{score:,.2f}"
        case "ndcg_at_10":
            return f"{score + loss / 100:.4f}", f"{score:.4f}"
    before = score - loss if quality.measure == "word_error_percent" else score + loss
    unit = "%" if quality.measure.endswith("_percent") else ""
    return f"{format_points(before)}{unit}", f"{format_points(score)}{unit}"


def describe_reference(quality: Quality, metrics: Mapping[str, float]) -> str:
    """Return the reference's name, with its own score if the measure gives it one. `metrics` are any scored cell's."""
    scores = _scores(quality, metrics)
    measure = MEASURE_NAMES.get(quality.measure or "", quality.measure or "").removeprefix("the ")
    return f"{quality.reference}, whose {measure} is {scores[0]}" if scores else quality.reference


def describe_quality(quality: Quality, metrics: Mapping[str, float] | None = None) -> str:
    """Return a sentence that gives the evidence for a verdict on quality. The cell's `metrics` add the two scores."""
    samples = f"on {describe_samples(quality)}"
    measure, scores = MEASURE_NAMES.get(quality.measure or "", quality.measure), _scores(quality, metrics or {})
    if quality.batch_size:
        samples += f" at batch {quality.batch_size}"
    if quality.same_outputs:
        same = f"its outputs equal those of {quality.reference} within fp32's parity bound, {samples}"
        return f"{same}, and {measure} is {scores[1]}" if scores else same
    if quality.independent_samples:
        samples += f", {quality.independent_samples:,} of them independent"
    if quality.loss is None or quality.interval is None:
        scored = f"and {measure} is {scores[1]}" if scores else "scored"
        return quality.why_undecided or f"it is the reference, {scored} {samples}"
    worsened, improved, unit = "worsened by", "improved by", " points"
    if quality.measure == "perplexity":
        worsened, improved, unit = "rose", "fell", "%"
    limit = f"{quality.limit:g}{unit.removesuffix('s') if quality.limit == 1 else unit}"
    (low, high), from_to = quality.interval, f", from {scores[0]} to {scores[1]}" if scores else ""
    change, interval = f"{worsened} {format_points(quality.loss)}{unit}{from_to}", "95% confidence interval"
    if round(quality.loss, 2) < 0:
        change = f"{improved} {format_points(-quality.loss)}{unit}{from_to}"
        low, high, limit = -high, -low, f"a loss of {limit}"
    elif round(quality.loss, 2) == 0:
        change, interval = f"is unchanged{f' at {scores[1]}' if scores else ''}", f"{interval} of the loss"
    return (
        f"{measure} {change} ({interval} {format_points(low)} to {format_points(high)}) "
        f"{samples}, against {quality.reference}; the limit is {limit}"
    )
