"""Inputs that are no data but settings, such as a length or a speed. Noise in those would change the work."""

import json
import math
import re
from collections.abc import Iterator, Mapping

from veribench.core.common.notices import Caution, Notice
from veribench.utils.inputs.batch_axis import NAMES_A_SEQUENCE
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.options.script_args import join

MOST_SETTINGS = 8  # in one input, for each sample
MOST_NAMED = 4
# Each is searched for in a name whose words are set apart by spaces.
LENGTH = re.compile(
    r"^(?!.*\b(max|min|past|scale|penalty)\b)(?P<of>.*?) ?\b((seq)?len(gth)?s?|num (frames|samples|tokens))$"
)
FACTOR = re.compile(r"\b(scales?|speed|factor|temperature)\b")
VOICE = re.compile(r"^(style|ref s)$")
SAMPLE_RATE = re.compile(r"\b(sr|sampl(e|ing) ?rate)\b")
SETTING = re.compile(r"\b(shapes?|sizes?|scales?|rate|speed|factor|count|num|steps|len|lens|lengths?)\b")


def with_values(inputs: list[ModelInput]) -> list[ModelInput]:
    """For inputs whose shapes are whole."""
    return [_with_its_values(each, [other for other in inputs if other is not each]) for each in inputs]


def is_settled_by_us(each: ModelInput) -> bool:
    return each.value is not None and each.values_from in ("length", "guess")


def input_warnings(inputs: list[ModelInput]) -> Iterator[Notice]:
    if invented := [each for each in inputs if each.values_from == "guess"]:
        told = ", ".join(f"{each.name} is {'noise' if each.value is None else f'{each.value:g}'}" for each in invented)
        advice = (
            f"set the real values, as in {_setting('value', {each.name or '': _example(each) for each in invented})}"
        )
        yield Caution.INVENTED_VALUES.saying(f"{told}, which may decide how much work is done; {advice}")
    if guessed := [each for each in inputs if each.batch_is_a_guess]:
        batched = next((each for each in guessed if each.batch_axis is not None), None)
        taken = f"axis {batched.batch_axis} of {batched.name} is" if batched else "no axis is"
        why = f"nothing tells which axis is the batch, so {taken} taken for it"
        if batched and isinstance(batched.used_as_batch, int) and batched.used_as_batch != batched.batch_axis:
            why = f"{taken} taken for the batch, though the graph uses axis {batched.used_as_batch} so"
        advice = "settle it with --batch-axis 0, another axis, or --batch-axis none"
        yield Caution.GUESSED_BATCH.saying(f"{why}; {advice}")


def _words(name: str | None) -> str:
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name or "").lower()))


def _sample_shape(each: ModelInput) -> list[int]:
    return [int(size) for axis, size in enumerate(each.shape or []) if axis != each.batch_axis]


def _is_whole_numbers(each: ModelInput) -> bool:
    return "int" in (each.dtype or "")


def _with_its_values(each: ModelInput, others: list[ModelInput]) -> ModelInput:
    if each.file:
        return each.but(values_from="data")
    if each.value is not None or each.range:
        return each.but(values_from="user") if each.values_from == "user" else each
    words, count = _words(each.name), math.prod(_sample_shape(each))
    if VOICE.search(words) and "float" in (each.dtype or ""):  # noise makes a voice drawl or gabble
        return each.but(value=0, values_from="guess")
    if not 0 < count <= MOST_SETTINGS or each.dtype == "string" or "mask" in words:
        return each
    if count == 1 and _is_whole_numbers(each) and (found := _length(each, others)):
        return each.but(value=found[0], values_from="length" if found[1] else "guess")
    if SAMPLE_RATE.search(words):
        return each.but(value=16000, values_from="guess")
    if FACTOR.search(words) or (LENGTH.search(words) and not _is_whole_numbers(each)):  # a share of the longest
        return each.but(value=1, values_from="guess")
    is_a_setting = len(each.shape or []) <= 1 or SETTING.search(words) or (count == 1 and _is_whole_numbers(each))
    return each.but(values_from="guess") if is_a_setting and not words.endswith(" ids") else each


def _length(each: ModelInput, others: list[ModelInput]) -> tuple[int, bool] | None:
    """The size of the axis that it measures, and whether that is the only one that it can mean."""
    for other in others:
        shape = other.shape or []
        if each.measures and each.measures[0] == other.name and -len(shape) <= each.measures[1] < len(shape):
            return int(shape[each.measures[1]]), True
        if named := [axis for axis in range(len(shape)) if other.name_of(axis) == each.name]:
            return int(shape[named[0]]), True
    if not (match := LENGTH.search(_words(each.name))):
        return None
    data = [other for other in others if math.prod(_sample_shape(other)) > 1 and not LENGTH.search(_words(other.name))]
    data = [other for other in data if len(other.shape or []) > 1] or data
    stem = match["of"].removesuffix("s")
    namesakes = [other for other in data if stem and _words(other.name).startswith(stem)]
    candidates, is_of_an_input = namesakes or data, bool(namesakes) or stem in ("", "seq", "sequence", "input")
    sizes = [int((other.shape or [])[axis]) for other in candidates for axis in _axes_in_time(other)]
    return (max(sizes), is_of_an_input and len(set(sizes)) == 1) if sizes else None


def _axes_in_time(each: ModelInput) -> list[int]:
    axes = [axis for axis in range(len(each.shape or [])) if axis != each.batch_axis]
    named = [axis for axis in axes if NAMES_A_SEQUENCE.search(each.name_of(axis))]
    free = [axis for axis in axes if each.declared and isinstance(each.declared[axis], str)]
    return named or free or axes


def asking_for_data(inputs: list[ModelInput]) -> str:
    names = [each.name or "" for each in inputs if not each.file and each.value is None][:MOST_NAMED]
    files = {name: f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)}.npy" for name in names}
    return f"give real data, as in {_setting('file', files)}"


def _example(each: ModelInput) -> object:
    value, shape = int(each.value) if isinstance(each.value, int | float) else 1, _sample_shape(each)
    return [value] * shape[-1] if shape and 1 < shape[-1] <= MOST_SETTINGS else value


def _setting(key: str, values: Mapping[str, object]) -> str:
    """The flag that sets `key` of each input. A dot in a name would be read as a step of the path."""

    def text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    if all(re.fullmatch(r"\w+", name) for name in values):
        return join(["--set", *(f"inputs.{name}.{key}={text(value)}" for name, value in values.items())])
    return join(["--set", f"inputs={text({name: {key: value} for name, value in values.items()})}"])
