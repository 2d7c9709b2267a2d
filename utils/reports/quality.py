"""Quality on the user's data, and how each int8 model was made, as a table and sentences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from veribench.core.analysis.metrics.definitions import OF_QUALITY
from veribench.core.analysis.quality.assessment import points
from veribench.core.common.formatting import counted
from veribench.core.schema import Result
from veribench.core.schema.quality import Quality, Recipe
from veribench.utils.reports.tables import Table, labels_of, name_without_batch, short_name, table_of
from veribench.utils.reports.text import first_few, number

LOSS = "Loss (95%)"


def figure(name: str, value: float | None) -> str:
    """With enough digits to show a point of loss."""
    if value is None:
        return ""
    if name.startswith(("flips", "extra")):
        return f"{value:,.0f}"
    return (
        f"{value:.4f}"
        if "cosine" in name
        else f"{value:,.2f}"
        if name.endswith(("_percent", "perplexity"))
        else number(value)
    )


def loss_of(quality: Quality | None) -> str:
    if not quality or quality.loss is None or not quality.interval:
        return ""
    if quality.same_outputs:
        return f"{points(quality.loss)} (same outputs)"
    return f"{points(quality.loss)} ({points(quality.interval[0])} to {points(quality.interval[1])})"


def _verdict_columns(quality: Quality | None) -> dict[str, str]:
    return {LOSS: loss_of(quality), "Quality": quality.verdict if quality else ""}


def judged_columns(results: Sequence[Result]) -> list[dict[str, str]]:
    """For each result, the figure that its verdict rests on, and that verdict."""
    measures = dict.fromkeys(result.quality.measure for result in results if result.quality and result.quality.measure)
    titles = {name: title for name in measures if name in OF_QUALITY and (title := OF_QUALITY[name].title)}
    return [
        {title: figure(name, result.metrics.get(name)) for name, title in titles.items()}
        | _verdict_columns(result.quality)
        for result in results
    ]


def _one_of_each(results: Iterable[Result]) -> list[Result]:
    """Return one result for each scoring. Most are of all batch sizes."""
    by_scoring = {(result.spec.but_for("batch_size", "threads"), _scored_batch(result)): result for result in results}
    return list(by_scoring.values())


def _scored_batch(result: Result) -> int | None:
    return result.quality.batch_size if result.quality else None


def _name_of_its_scoring(result: Result) -> str:
    return short_name(result) if _scored_batch(result) else name_without_batch(result)


def quality_tables(results: Iterable[Result]) -> list[Table]:
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in _one_of_each(result for result in results if result.quality and result.quality.samples):
        quality = result.quality
        assert quality
        groups[
            f"quality on {counted(quality.samples, quality.unit)} of {quality.data}, against {quality.reference}"
        ].append(result)
    return [_table(title, members) for title, members in groups.items()]


def _table(title: str, results: Sequence[Result]) -> Table:
    columns = {metric.title: name for name, metric in OF_QUALITY.items() if metric.title}
    rows = [
        labels_of(result)
        | {"Batch": str(_scored_batch(result) or "")}
        | {title: figure(name, result.metrics.get(name)) for title, name in columns.items()}
        | _verdict_columns(result.quality)
        for result in results
    ]
    return table_of(title, rows, {*columns, "Batch", LOSS})


def recipe_in_words(recipe: Recipe) -> str:
    parts = [
        "weights per channel" if recipe.per_channel else "weights per tensor",
        "reduced range" if recipe.reduce_range else "full range",
        recipe.exclude_operators and f"without {', '.join(recipe.exclude_operators)}",
        recipe.left_in_float and f"with {' and '.join(recipe.left_in_float)} in floating point",
        recipe.calibrated_on and f"calibrated by {recipe.calibration_method} on {recipe.calibrated_on}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def recipe_lines(results: Iterable[Result]) -> list[str]:
    made: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for result in _one_of_each(results):
        if result.recipe:
            made[recipe_in_words(result.recipe)][name_without_batch(result)] = None
    return [f"{first_few(list(names), 3)}: {recipe}." for recipe, names in made.items()]


def undecided_lines(results: Iterable[Result]) -> Iterator[str]:
    for result in _one_of_each(results):
        if (quality := result.quality) and quality.verdict == "undecided":
            yield f"The quality of {_name_of_its_scoring(result)} is undecided: {what_would_decide(result, quality)}."
        elif quality and quality.why_undecided and result.spec.data:
            yield f"{name_without_batch(result)} was not scored: {quality.why_undecided}."


def what_would_decide(result: Result, quality: Quality) -> str:
    data, needed = result.spec.data, quality.samples_needed
    if quality.why_undecided or not data:
        return quality.why_undecided or ""
    if not needed:
        return f"its loss lies too near the limit of {quality.limit:g} for any number of samples to tell"
    # The verdict counts independent samples or windows, and --max-samples counts the data's rows.
    evidence = quality.independent_samples or quality.samples
    rows = needed if (quality.unit, evidence) == ("sample", quality.samples) else -(-needed * data.samples // evidence)
    kind = f"{'independent ' if quality.independent_samples else ''}{quality.unit}s"
    held = f"{data.rows:,}" if rows == needed else f"about {evidence * data.rows // data.samples:,}"
    advice = f"give --max-samples {rows}" if rows <= data.rows else f"{data.name} has {held}"
    return f"about {needed:,} {kind} would decide it; {advice}"
