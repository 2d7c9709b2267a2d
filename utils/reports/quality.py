"""Report quality on the user's data, and how each int8 model was quantized, as tables and sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from veribench.core.analysis.metrics.definitions import QUALITY_METRICS
from veribench.core.analysis.quality.assessment import (
    describe_quality,
    describe_reference,
    describe_samples,
    format_points,
)
from veribench.core.common.formatting import plural_of
from veribench.core.schema import Result
from veribench.core.schema.quality import Quality, QuantizationRecipe
from veribench.utils.reports.document import Table
from veribench.utils.reports.labels import label_rows, name_without_batch, short_name
from veribench.utils.reports.tables import make_table
from veribench.utils.reports.text import first_few, format_number

LOSS_COLUMN = "Loss (95%)"
CHECKS_IN_WORDS = {
    "known_answer": "but it passed a known-answer check",
    "parity": "but its outputs are within the parity bound of the original model's",
    "finite": "and its outputs are only known to be finite, which does not prove them right",
}


def format_quality_metric(name: str, value: float | None) -> str:
    """Format the quality metric `name` with enough digits to show a loss of one point."""
    if value is None:
        return ""
    if name.startswith(("flips", "extra")):
        return f"{value:,.0f}"
    if "cosine" in name or name.startswith("ndcg"):
        return f"{value:.4f}"
    if name.endswith(("_percent", "perplexity")) or name.startswith("map_"):
        return f"{value:,.2f}"
    return format_number(value)


def format_loss(quality: Quality | None) -> str:
    """Return the points lost with their interval, or "" if there is no interval."""
    if not quality or quality.loss is None or not quality.interval:
        return ""
    if quality.same_outputs:
        return f"{format_points(quality.loss)} (same outputs)"
    return (
        f"{format_points(quality.loss)} ({format_points(quality.interval[0])} to {format_points(quality.interval[1])})"
    )


def _verdict_columns(quality: Quality | None) -> dict[str, str]:
    return {LOSS_COLUMN: format_loss(quality), "Quality": quality.verdict if quality else ""}


def quality_columns(results: Sequence[Result]) -> list[dict[str, str]]:
    """Return each result's quality columns: the metric that its verdict rests on, its loss and the verdict.

    A perplexity comes with the KL divergence and the share of equal top tokens.
    """
    measures = dict.fromkeys(result.quality.measure for result in results if result.quality and result.quality.measure)
    if "perplexity" in measures:
        measures |= dict.fromkeys(["kl_divergence", "agreement_percent"])
    titles = {name: title for name in measures if name in QUALITY_METRICS and (title := QUALITY_METRICS[name].title)}
    return [
        {title: format_quality_metric(name, result.metrics.get(name)) for name, title in titles.items()}
        | _verdict_columns(result.quality)
        for result in results
    ]


def _one_per_scoring(results: Iterable[Result]) -> list[Result]:
    """Return one result for each scoring pass. One pass usually serves cells that differ only in their timing."""
    by_scoring = {
        (result.spec.key_ignoring("batch_size", "threads", "rate", "batching"), _scored_batch(result)): result
        for result in results
    }
    return [
        result.model_copy(update={"spec": result.spec.model_copy(update={"rate": None, "batching": None})})
        for result in by_scoring.values()
    ]


def _scored_batch(result: Result) -> int | None:
    """Return the batch size that a result's quality applies to, or None if it applies to all."""
    return result.quality.batch_size if result.quality else None


def _scoring_name(result: Result) -> str:
    return short_name(result) if _scored_batch(result) else name_without_batch(result)


def quality_tables(results: Iterable[Result]) -> list[Table]:
    """Return a table of quality metrics for each data set and reference."""
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in _one_per_scoring(result for result in results if result.quality and result.quality.samples):
        quality = result.quality
        assert quality
        title = f"quality on {describe_samples(quality)}, against {quality.reference}"
        groups[title].append(result)
    return [_table(title, members) for title, members in groups.items()]


def reference_note(results: Sequence[Result]) -> str | None:
    """Return the sentence that names what the results' losses are against, with its own score."""
    scored = sorted(
        ((result, result.quality) for result in results if result.quality and result.quality.samples),
        key=lambda each: (each[1].verdict != "reference", each[1].measure == "row_loss"),
    )
    return f"The reference is {describe_reference(scored[0][1], scored[0][0].metrics)}." if scored else None


def quality_sentence(result: Result, name: str = "") -> str:
    """Return a sentence on what happened to a passing cell's quality. Without a `name`, it begins with "Its"."""
    quality = result.quality
    subject = f"The quality of {name}" if name else "Its quality"
    if quality and quality.verdict == "undecided":
        evidence = f"{describe_quality(quality, result.metrics)}. " if quality.interval else ""
        advice = explain_undecided(result, quality)
        return f"{subject} is undecided: {evidence}{advice[:1].upper() + advice[1:] if evidence else advice}."
    if quality and quality.samples:
        verdict = "unchanged" if quality.verdict == "reference" else quality.verdict
        return f"{subject} is {verdict}: {describe_quality(quality, result.metrics)}."
    check = CHECKS_IN_WORDS.get(result.check_level or "")
    advice = " Quantizing can change answers, so give --data before you deploy it." if result.was_quantized else ""
    return f"{subject} was not scored on data{f', {check}' if check else ''}.{advice}"


def _table(title: str, results: Sequence[Result]) -> Table:
    columns = {metric.title: name for name, metric in QUALITY_METRICS.items() if metric.title}
    rows = [
        labels
        | {"Batch": str(_scored_batch(result) or "")}
        | {title: format_quality_metric(name, result.metrics.get(name)) for title, name in columns.items()}
        | _verdict_columns(result.quality)
        for result, labels in zip(results, label_rows(results), strict=True)
    ]
    return make_table(title, rows, {*columns, "Batch", LOSS_COLUMN}, [reference_note(results)])


def describe_recipe(recipe: QuantizationRecipe) -> str:
    """Return a phrase that says how a model was quantized."""
    parts = [
        "weights per channel" if recipe.per_channel else "weights per tensor",
        "reduced range" if recipe.reduce_range else "full range",
        recipe.library and f"by {recipe.library}",
        recipe.exclude_operators and f"without {', '.join(recipe.exclude_operators)}",
        recipe.left_in_float and f"with {' and '.join(recipe.left_in_float)} in floating point",
        recipe.calibrated_on and f"calibrated by {recipe.calibration_method} on {recipe.calibrated_on}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def recipe_lines(results: Iterable[Result]) -> list[str]:
    """Return a sentence for each quantization recipe, naming the cells that used it."""
    names_by_recipe: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for result in _one_per_scoring(results):
        if result.recipe:
            names_by_recipe[describe_recipe(result.recipe)][name_without_batch(result)] = None
    return [f"{first_few(list(names), 3)}: {recipe}." for recipe, names in names_by_recipe.items()]


def undecided_lines(results: Iterable[Result]) -> Iterator[str]:
    """Yield a sentence for each scoring pass that is undecided or could not be run, with the reason."""
    for result in _one_per_scoring(results):
        quality = result.quality
        if quality and quality.verdict == "undecided":
            yield f"The quality of {_scoring_name(result)} is undecided: {explain_undecided(result, quality)}."
        elif quality and quality.why_undecided and result.spec.data:
            yield f"{name_without_batch(result)} was not scored: {quality.why_undecided}."


def explain_undecided(result: Result, quality: Quality) -> str:
    """Return why a quality verdict is undecided, or how many samples would decide it and how to get them."""
    data, needed = result.spec.data, quality.samples_needed
    if quality.why_undecided or not data:
        return quality.why_undecided or ""
    if not needed:
        return f"its loss is too close to the limit of {quality.limit:g} for any number of samples to decide"
    # The verdict counts independent samples, windows or queries, and --max-samples counts the data's rows.
    units_scored = quality.independent_samples or quality.samples
    if quality.unit == "sample" and units_scored == quality.samples:
        rows_needed = needed
    else:
        rows_needed = math.ceil(needed * data.samples / units_scored)
    units = f"{'independent ' if quality.independent_samples else ''}{plural_of(quality.unit)}"
    available = f"{data.rows:,}" if rows_needed == needed else f"about {units_scored * data.rows // data.samples:,}"
    advice = f"give --max-samples {rows_needed}" if rows_needed <= data.rows else f"{data.name} has {available}"
    return f"about {needed:,} {units} would decide it; {advice}"
