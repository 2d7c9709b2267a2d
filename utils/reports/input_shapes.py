"""The inputs that a cell was timed on, in a few words."""

from collections import defaultdict
from collections.abc import Sequence

from veribench.core.schema import Result, TimedInput
from veribench.utils.reports.text import first_few

MOST_KINDS = 4
GUESS_NOTE = "(guess) beside an input: nothing told its size, its value or its batch axis, so Veribench chose it."


def inputs_in_short(result: Result) -> str:
    """Inputs that are alike are told once, and a lone one needs no name."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for each in result.inputs or []:
        names[_described(each)].append(each.name or "")
    told = [f"{_named(alike) if len(names) > 1 else ''}{text}".strip() for text, alike in names.items()]
    return first_few(told, MOST_KINDS)


def inputs_in_full(result: Result) -> str:
    return "; ".join(f"{each.name or ''} {_shape(each)}{_value(each)}".strip() for each in result.inputs or [])


def origins(result: Result) -> str:
    return "; ".join(each.shape_from for each in result.inputs or [])


def has_a_guess(results: Sequence[Result]) -> bool:
    return any(_is_a_guess(each) for result in results for each in result.inputs or [])


def _is_a_guess(each: TimedInput) -> bool:
    return "guess" in (each.shape_from, each.values_from) or bool(each.batch_is_a_guess)


def _named(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[0] and len(names) > 1 else names[0]


def _shape(each: TimedInput) -> str:
    return "x".join(map(str, each.shape)) or "scalar"


def _value(each: TimedInput) -> str:
    if each.value is None:
        return ""
    return f"={each.value:g}" if isinstance(each.value, float) else f"={each.value}".replace(", ", ",")


def _described(each: TimedInput) -> str:
    is_a_setting = each.value is not None and len(each.shape) <= 1
    text = _value(each) if is_a_setting else f" {_shape(each)}"
    return f"{text} (guess)" if _is_a_guess(each) else text
