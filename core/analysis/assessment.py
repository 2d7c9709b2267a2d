"""From the scores of a cell and of its reference to the verdict on its quality."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from veribench.core.notices import Notice, notice
from veribench.core.quality import DEFAULT_LIMIT, Quality
from veribench.core.quantities import counted
from veribench.core.schema import Check, CheckLevel, Spec
from veribench.core.scores import Scores, read_rows

if TYPE_CHECKING:
    from veribench.core.analysis.measures import Measures, Pair

    import numpy as np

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
    scored_batch_size: int | None = None
    outweighs_the_known_answer: bool = False


def without_a_verdict(scores: Scores) -> Assessment:
    warnings = [notice(kind, text) for text, kind in scores.warnings.items()]
    return Assessment(None, list(scores.checks), dict(scores.metrics), warnings, scores.timed_error, scores.batch_size)


def assess(spec: Spec, own: Scores, reference: Scores, reference_name: str) -> Assessment:
    """`own` is `reference` for the reference itself."""
    from veribench.core.analysis.measures import MEASURES, Classes, NotComparable  # NumPy is slow to import

    found, limit = without_a_verdict(own), DEFAULT_LIMIT if spec.max_quality_loss is None else spec.max_quality_loss
    quality = found.quality = Quality(
        verdict="reference" if own is reference else "undecided",
        limit=limit,
        reference=reference_name,
        data=spec.data.name if spec.data else None,
        data_digest=spec.data.digest if spec.data else None,
    )
    try:
        if not (own.file and own.kind and reference.file and reference.kind):
            raise NotComparable(own.why_not or f"the reference has no score: {reference.why_not}")
        kinds = {own.kind, reference.kind}
        if len(kinds) > 1 and not ("forward" in kinds and kinds & {"classes", "embedding"}):
            raise NotComparable("the reference does another task")
        if own is not reference and _is_constant(reference.file):
            raise NotComparable("the reference gives the same output for every sample, which proves nothing")
        if (pairs := _pairs(own, reference)) is None:
            raise NotComparable("no sample could be read")
        kind = own.kind if reference.kind == "forward" else reference.kind
        measures = MEASURES[kind](pairs, Classes(own.classes, reference.classes))
    except NotComparable as why:
        quality.why_undecided = str(why)
        return found
    _judge(found, quality, measures, spec)
    return found


def _pairs(own: Scores, reference: Scores) -> "Iterator[Pair] | None":
    from veribench.core.analysis.measures import Pair

    rows = zip(read_rows(own.file or ""), read_rows(reference.file or ""), strict=True)
    choices = [side.choice for side in (own, reference) if side.kind == "classes"] or [0]
    pairs = (
        Pair(
            wanted[0],
            got[0],
            _choice_first(got[1:], choices[0], own),
            _choice_first(wanted[1:], choices[-1], reference),
        )
        for got, wanted in rows
        if got and wanted
    )
    return itertools.chain([first], pairs) if (first := next(pairs, None)) else None


def _choice_first(outputs: "list[np.ndarray]", choice: int, scores: Scores) -> "list[np.ndarray]":
    """A lone score becomes the probabilities of its two classes."""
    outputs = outputs[choice : choice + 1] + outputs[:choice] + outputs[choice + 1 :]
    if scores.lone_score:
        import numpy as np

        score = float(outputs[0].item())
        second = score if scores.lone_score == "probability" else (1 + math.tanh(score / 2)) / 2
        outputs[0] = np.array([1 - second, second])
    return outputs


def _is_constant(file: str) -> bool:
    outputs = ([each.tobytes() for each in row[1:]] for row in read_rows(file) if any(each.size for each in row[1:]))
    first, alike = next(outputs, None), 0
    for other in outputs:
        if other != first:
            return False
        alike += 1
    return alike > 0


def _judge(found: Assessment, quality: Quality, measures: "Measures", spec: Spec) -> None:
    name, loss, is_the_reference = measures.name, measures.loss, quality.verdict == "reference"
    if (rest := measures.other_outputs) and not is_the_reference:
        losses = [(name, loss), ("row_loss", rest)]
        name, loss = max(losses, key=lambda each: BEST_TO_WORST.index(each[1].verdict(quality.limit)))
    quality.measure, quality.samples = name, loss.samples
    found.warnings += measures.warnings
    found.metrics |= {
        name: value
        for name, value in measures.metrics.items()
        if math.isfinite(value) and (name in ABSOLUTE or not is_the_reference)
    }
    found.outweighs_the_known_answer = measures.is_proven or not is_the_reference
    if not is_the_reference:
        quality.verdict, quality.flips = loss.verdict(quality.limit), measures.flips
        quality.loss, quality.interval = loss.points, loss.interval
    if quality.verdict == "undecided":
        quality.samples_needed = loss.samples_needed(quality.limit)
    if measures.name == "perplexity" and spec.data:  # its intervals count windows, and users count rows
        quality.samples = spec.data.samples
        if quality.samples_needed:
            quality.samples_needed = math.ceil(quality.samples_needed * spec.data.samples / loss.samples)
    level: CheckLevel = "known_answer" if measures.is_proven else "parity" if quality.verdict == "kept" else "finite"
    found.checks.append(Check(name="quality", passed=quality.verdict != "lost", detail=told(quality), level=level))


def points(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"


def told(quality: Quality) -> str:
    on = f"on {counted(quality.samples, 'sample')} of {quality.data}"
    if quality.loss is None or quality.interval is None:
        return quality.why_undecided or f"it is the reference, scored {on}"
    low, high = map(points, quality.interval)
    return (
        f"{quality.measure} loses {points(quality.loss)} points ({low} to {high}) {on}, "
        f"against {quality.reference}; the limit is {quality.limit:g}"
    )
