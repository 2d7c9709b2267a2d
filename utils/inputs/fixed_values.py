"""Gives fixed values to inputs that are settings, such as a length or a speed.

Noise in such an input would change how much work the model does.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping

from veribench.core.common.notices import Notice, WarningKind
from veribench.utils.inputs.batch_axis import SEQUENCE_NAME
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.options.script_args import join_words

MAX_SETTING_VALUES = 8  # An input with more values for each sample is data, not a setting.
MAX_INPUTS_NAMED = 4
# These patterns are searched for in an input's name, once `_words` has split it.
LENGTH = re.compile(
    r"^(?!.*\b(max|min|past|scale|penalty)\b)(?P<of>.*?) ?\b((seq)?len(gth)?s?|num (frames|samples|tokens))$"
)
FACTOR = re.compile(r"\b(scales?|speed|factor|temperature)\b")
VOICE = re.compile(r"^(style|ref s)$")
SAMPLE_RATE = re.compile(r"\b(sr|sampl(e|ing) ?rate)\b")
SETTING = re.compile(r"\b(shapes?|sizes?|scales?|rate|speed|factor|count|num|steps|len|lens|lengths?)\b")


def with_fixed_values(inputs: list[ModelInput]) -> list[ModelInput]:
    """Return the inputs with a value for each that looks like a setting. Their shapes must be fully known."""
    return [_with_value(input_, [other for other in inputs if other is not input_]) for input_ in inputs]


def has_guessed_value(input_: ModelInput) -> bool:
    """Return whether Veribench, and not the user, chose a fixed value for the input."""
    return input_.value is not None and input_.values_from in ("length", "guess")


def input_warnings(inputs: list[ModelInput]) -> Iterator[Notice]:
    """Yield a warning if any input's values were guessed, and another if the batch axis was."""
    if invented := [input_ for input_ in inputs if input_.values_from == "guess"]:
        values = ", ".join(f"{input_.name} is {_value_text(input_)}" for input_ in invented)
        examples = {input_.name or "": _example_value(input_) for input_ in invented}
        advice = f"set the real values, as in {_set_flag('value', examples)}"
        yield WarningKind.GUESSED_INPUT_VALUES.message(f"{values}, which may decide how much work is done; {advice}")
    if guessed := [input_ for input_ in inputs if input_.batch_is_a_guess]:
        batched = next((input_ for input_ in guessed if input_.batch_axis is not None), None)
        taken = f"axis {batched.batch_axis} of {batched.name} is" if batched else "no axis is"
        why = f"nothing tells which axis is the batch, so {taken} taken for it"
        if batched and isinstance(batched.used_as_batch, int) and batched.used_as_batch != batched.batch_axis:
            why = f"{taken} taken for the batch, though the graph uses axis {batched.used_as_batch} so"
        advice = "settle it with --batch-axis 0, another axis, or --batch-axis none"
        yield WarningKind.GUESSED_BATCH.message(f"{why}; {advice}")


def _value_text(input_: ModelInput) -> str:
    return "noise" if input_.value is None else f"{input_.value:g}"


def _words(name: str | None) -> str:
    """Return a name as lower-case words with spaces between them, as "seq len" for `seqLen`."""
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name or "").lower()))


def _sample_shape(input_: ModelInput) -> list[int]:
    """Return the input's shape without its batch axis."""
    return [int(size) for axis, size in enumerate(input_.shape or []) if axis != input_.batch_axis]


def _is_integer(input_: ModelInput) -> bool:
    return "int" in (input_.dtype or "")


def _with_value(input_: ModelInput, others: list[ModelInput]) -> ModelInput:
    """Return the input with the source of its values set, and with a value if its name suggests one."""
    if input_.file:
        return input_.with_changes(values_from="data")
    if input_.value is not None or input_.range:
        return input_.with_changes(values_from="user") if input_.values_from == "user" else input_
    words, count = _words(input_.name), math.prod(_sample_shape(input_))
    if VOICE.search(words) and "float" in (input_.dtype or ""):  # A random voice vector changes how long the speech is.
        return input_.with_changes(value=0, values_from="guess")
    if not 0 < count <= MAX_SETTING_VALUES or input_.dtype == "string" or "mask" in words:
        return input_
    measured = _measured_length(input_, others) if count == 1 and _is_integer(input_) else None
    if measured:
        length, is_certain = measured
        return input_.with_changes(value=length, values_from="length" if is_certain else "guess")
    if SAMPLE_RATE.search(words):
        return input_.with_changes(value=16000, values_from="guess")
    if FACTOR.search(words) or (LENGTH.search(words) and not _is_integer(input_)):  # a relative length
        return input_.with_changes(value=1, values_from="guess")
    is_a_setting = len(input_.shape or []) <= 1 or SETTING.search(words) or (count == 1 and _is_integer(input_))
    return input_.with_changes(values_from="guess") if is_a_setting and not words.endswith(" ids") else input_


def _measured_length(input_: ModelInput, others: list[ModelInput]) -> tuple[int, bool] | None:
    """Return the size of the axis whose length this input gives, and whether that is certain.

    Return None if the input does not seem to be a length.
    """
    for other in others:
        shape = other.shape or []
        if input_.measures and input_.measures[0] == other.name and -len(shape) <= input_.measures[1] < len(shape):
            return int(shape[input_.measures[1]]), True
        if named := [axis for axis in range(len(shape)) if other.axis_name(axis) == input_.name]:
            return int(shape[named[0]]), True
    if not (match := LENGTH.search(_words(input_.name))):
        return None
    data = [other for other in others if math.prod(_sample_shape(other)) > 1 and not LENGTH.search(_words(other.name))]
    data = [other for other in data if len(other.shape or []) > 1] or data
    stem = match["of"].removesuffix("s")
    with_same_stem = [other for other in data if stem and _words(other.name).startswith(stem)]
    candidates, names_an_input = (
        with_same_stem or data,
        bool(with_same_stem) or stem in ("", "seq", "sequence", "input"),
    )
    sizes = [int((other.shape or [])[axis]) for other in candidates for axis in _sequence_axes(other)]
    return (max(sizes), names_an_input and len(set(sizes)) == 1) if sizes else None


def _sequence_axes(input_: ModelInput) -> list[int]:
    """Return the axes that are most likely a sequence: named so, or else dynamic, or else all but the batch."""
    axes = [axis for axis in range(len(input_.shape or [])) if axis != input_.batch_axis]
    named = [axis for axis in axes if SEQUENCE_NAME.search(input_.axis_name(axis))]
    free = [axis for axis in axes if input_.declared and isinstance(input_.declared[axis], str)]
    return named or free or axes


def real_data_advice(inputs: list[ModelInput]) -> str:
    """Return advice that shows the flag with which to give these inputs files of real data."""
    names = [input_.name or "" for input_ in inputs if not input_.file and input_.value is None][:MAX_INPUTS_NAMED]
    files = {name: f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)}.npy" for name in names}
    return f"give real data, as in {_set_flag('file', files)}"


def _example_value(input_: ModelInput) -> object:
    """Return a value of the right form for the input, to show in advice."""
    value = int(input_.value) if isinstance(input_.value, int | float) else 1
    shape = _sample_shape(input_)
    return [value] * shape[-1] if shape and 1 < shape[-1] <= MAX_SETTING_VALUES else value


def _set_flag(key: str, values: Mapping[str, object]) -> str:
    """Return the --set flag that sets `key` of each input.

    It is written as JSON if a name is not a plain word, since a dot would be read as a step of the path.
    """

    def text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    if all(re.fullmatch(r"\w+", name) for name in values):
        return join_words(["--set", *(f"inputs.{name}.{key}={text(value)}" for name, value in values.items())])
    return join_words(["--set", f"inputs={text({name: {key: value} for name, value in values.items()})}"])
