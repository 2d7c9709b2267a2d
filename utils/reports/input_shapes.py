"""Describe the inputs that a cell was timed on."""

from collections import defaultdict
from collections.abc import Sequence

from veribench.core.common.formatting import pluralize
from veribench.core.schema import Result, TimedInput
from veribench.utils.reports.text import first_few

MAX_SUMMARIES = 4
GUESS_NOTE = "(guess) beside an input: its size, its value or its batch axis was unknown, so Veribench chose it."


def summarize_inputs(result: Result) -> str:
    """Return the inputs in a few words, for a table cell.

    Inputs with the same description are listed once, and names are left out if all are alike.
    """
    names: defaultdict[str, list[str]] = defaultdict(list)
    for timed_input in result.inputs or []:
        names[_describe(timed_input)].append(timed_input.name or "")
    summaries = [f"{_group_name(alike) if len(names) > 1 else ''}{text}".strip() for text, alike in names.items()]
    return first_few(summaries, MAX_SUMMARIES)


def list_inputs(result: Result) -> str:
    """Return the name, the shape and any fixed value of every input."""
    return "; ".join(
        f"{item.name or ''} {_shape_text(item)}{_value_text(item)}".strip() for item in result.inputs or []
    )


def describe_batches(result: Result) -> str | None:
    """Return which batches of the user's texts or clips were timed, in words, or None if none were."""
    batches, data = result.batches, result.spec.data
    if not batches or not data:
        return None
    which = f"{batches.timed:,} of the " if batches.timed < batches.available else "the "
    order = "sorted by length" if result.spec.batching == "sorted" else "in their order"
    return f"{which}{pluralize(batches.available, 'batch')} that the samples of {data.name} make {order}"


def shape_origins(result: Result) -> str:
    """Return where each input's shape came from, in the order of the inputs."""
    return "; ".join(timed_input.shape_from for timed_input in result.inputs or [])


def has_guessed_input(results: Sequence[Result]) -> bool:
    """Return whether the shape, the values or the batch axis of any input was guessed."""
    return any(_is_a_guess(timed_input) for result in results for timed_input in result.inputs or [])


def _is_a_guess(timed_input: TimedInput) -> bool:
    return "guess" in (timed_input.shape_from, timed_input.values_from) or bool(timed_input.batch_is_a_guess)


def _group_name(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[0] and len(names) > 1 else names[0]


def _shape_text(timed_input: TimedInput) -> str:
    shapes = filter(None, [timed_input.smallest_shape, timed_input.shape])
    return " to ".join("x".join(map(str, shape)) for shape in shapes) or "scalar"


def _value_text(timed_input: TimedInput) -> str:
    if timed_input.value is None:
        return ""
    return (
        f"={timed_input.value:g}"
        if isinstance(timed_input.value, float)
        else f"={timed_input.value}".replace(", ", ",")
    )


def _describe(timed_input: TimedInput) -> str:
    """Return an input's value if it is a setting, and otherwise its shape. A guess is marked as one."""
    is_a_setting = timed_input.value is not None and len(timed_input.shape) <= 1
    text = _value_text(timed_input) if is_a_setting else f" {_shape_text(timed_input)}"
    return f"{text} (guess)" if _is_a_guess(timed_input) else text
