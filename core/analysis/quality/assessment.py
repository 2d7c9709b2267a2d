"""From the scores of a cell and of its reference to the verdict on its quality."""

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from veribench.core.analysis.quality.losses import Loss
from veribench.core.common.formatting import counted
from veribench.core.common.notices import Notice, notice
from veribench.core.schema import Check, CheckLevel, Spec
from veribench.core.schema.quality import DEFAULT_LIMIT, VERDICT_RULES, Quality
from veribench.core.schema.scores import Scores, read_rows

if TYPE_CHECKING:
    from veribench.core.analysis.quality.measures import Measures


# Of the reference against itself, only these say anything.
ABSOLUTE = ("accuracy_percent", "word_error_percent", "perplexity")
BEST_TO_WORST = ("kept", "undecided", "lost")


@dataclass
class Assessment:
    """What scoring adds to the result of a cell, at any batch size."""

    quality: Quality | None = None
    checks: list[Check] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)
    timed_error: float | None = None
    outweighs_the_known_answer: bool = False


def without_a_verdict(scores: Scores) -> Assessment:
    warnings = [notice(kind, text) for text, kind in scores.warnings.items()]
    return Assessment(None, list(scores.checks), dict(scores.metrics), warnings, scores.timed_error)


def assess(spec: Spec, own: Scores, reference: Scores, reference_name: str, is_lossy: bool = True) -> Assessment:
    """Judge a cell's scores against its reference's. `own` is `reference` for the reference itself.

    A cell that is not lossy runs the reference's own weights in their own precision.
    """
    from veribench.core.analysis.quality.measures import NotComparable  # NumPy is slow to import

    found, limit = without_a_verdict(own), DEFAULT_LIMIT if spec.max_quality_loss is None else spec.max_quality_loss
    quality = found.quality = Quality(
        verdict="reference" if own is reference else "undecided",
        limit=limit,
        reference=reference_name,
        rules=VERDICT_RULES,
        data=spec.data.name if spec.data else None,
        data_digest=spec.data.digest if spec.data else None,
        batch_size=own.batch_size,
    )
    try:
        if not (own.file and own.kind and reference.file and reference.kind):
            raise NotComparable(own.why_not or f"the reference has no score: {reference.why_not}")
        kinds = {own.kind, reference.kind}
        if len(kinds) > 1 and not ("forward" in kinds and kinds & {"classes", "embedding"}):
            raise NotComparable("the reference does another task")
        if own is not reference and _is_constant(reference.file):
            raise NotComparable("the reference gives the same output for every sample, which proves nothing")
        measures = _measures(own, reference)
    except NotComparable as why:
        quality.why_undecided = str(why)
        return found
    quality.measure, quality.samples = measures.name, measures.loss.samples
    if "accuracy_percent" in measures.metrics and (marks := sorted(measures.is_right)):
        right, wrong = ("".join(mark for mark in marks if measures.is_right[mark] == way) for way in (True, False))
        quality.outcomes = {"right": right, "wrong": wrong}
    if own is not reference:
        _judge(quality, measures, own, reference)
        if quality.verdict == "undecided" and _has_the_same_outputs(quality, own, reference, is_lossy):
            quality.verdict, quality.same_outputs = "kept", True
            quality.samples_needed = quality.why_undecided = None
    found.warnings += measures.warnings
    found.metrics |= {
        name: value
        for name, value in measures.metrics.items()
        if math.isfinite(value) and (name in ABSOLUTE or own is not reference)
    }
    found.outweighs_the_known_answer = measures.is_proven or own is not reference
    level: CheckLevel = "known_answer" if measures.is_proven else "parity" if quality.verdict == "kept" else "finite"
    found.checks.append(Check(name="quality", passed=quality.verdict != "lost", detail=told(quality), level=level))
    return found


def _measures(own: Scores, reference: Scores, left_out: Container[int] = ()) -> "Measures":
    from veribench.core.analysis.quality.measures import MEASURES, Classes, NotComparable
    from veribench.core.analysis.quality.pairing import paired_rows

    pairs = paired_rows(own, reference, left_out)
    if not (first := next(pairs, None)):
        raise NotComparable("no sample could be read")
    kind = own.kind if reference.kind == "forward" else reference.kind
    assert kind
    return MEASURES[kind](
        itertools.chain([first], pairs), Classes(own.classes, reference.classes, reference.index_among)
    )


def _is_constant(file: str) -> bool:
    """Return whether several samples all have the same outputs, or none has any."""
    outputs = ([each.tobytes() for each in row[1:]] for row in read_rows(file) if any(each.size for each in row[1:]))
    first, alike = next(outputs, None), 0
    for other in outputs:
        if other != first:
            return False
        alike += 1
    return alike > 0 or first is None


def _worst_loss(measures: "Measures", limit: float) -> tuple[str, Loss]:
    losses = [
        (measures.name, measures.loss),
        *([("row_loss", measures.other_outputs)] if measures.other_outputs else []),
    ]
    return max(losses, key=lambda each: BEST_TO_WORST.index(each[1].verdict(limit)))


def _judge(quality: Quality, measures: "Measures", own: Scores, reference: Scores) -> None:
    """Fill in the loss and the verdict. All samples count in the loss, and only independent ones in its interval."""
    from veribench.core.analysis.quality.measures import NotComparable

    (quality.measure, loss), why_not_kept = _worst_loss(measures, quality.limit), measures.why_not_kept
    loss = replace(loss, samples=max(1, round(loss.samples * own.distinct_share)))
    if own.no_evidence:
        try:
            loss = loss.no_surer_than(_worst_loss(_measures(own, reference, set(own.no_evidence)), quality.limit)[1])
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


def _has_the_same_outputs(quality: Quality, own: Scores, reference: Scores, is_lossy: bool) -> bool:
    from veribench.core.analysis.quality.pairing import agree_within_rounding

    # An output that hardly varies can be within the bound, and still have lost all of its variation.
    if quality.measure == "row_loss" and (quality.loss or 0) > max(quality.limit, DEFAULT_LIMIT):
        return False
    return agree_within_rounding(own, reference, is_lossy)


def points(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"


def told(quality: Quality) -> str:
    """Return the verdict's evidence, in words."""
    on = f"on {counted(quality.samples, quality.unit)} of {quality.data}"
    if quality.batch_size:
        on += f" at batch {quality.batch_size}"
    if quality.same_outputs:
        return f"its outputs equal those of {quality.reference} within fp32's parity bound, {on}"
    if quality.independent_samples:
        on += f", {quality.independent_samples:,} of them independent"
    if quality.loss is None or quality.interval is None:
        return quality.why_undecided or f"it is the reference, scored {on}"
    low, high = map(points, quality.interval)
    return (
        f"{quality.measure} loses {points(quality.loss)} points ({low} to {high}) {on}, "
        f"against {quality.reference}; the limit is {quality.limit:g}"
    )
