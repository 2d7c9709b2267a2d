"""Works out the full shape of each input of a user's model, from its graph, from the user, or from data.

`input_sets` reads what the user described with --shape or in a config. `concrete_inputs` combines that with the graph,
and asks for any size that is still missing.
"""

import os
import re
from collections import defaultdict
from typing import TypeVar

from veribench.core.common.errors import PlanningError, Skip, UsageError, did_you_mean
from veribench.core.schema import BATCH, SIZE_NAME, BatchAxis, Input
from veribench.utils.inputs.batch_axis import is_non_batch_axis, with_batch_axes
from veribench.utils.inputs.fixed_values import with_fixed_values
from veribench.utils.inputs.model_input import UNNAMED_AXIS, ModelInput, Shape
from veribench.utils.options.request import Entry
from veribench.utils.options.script_args import join_words

from pydantic import ValidationError

# The first pattern that matches a name gives its size. A key-value cache is empty when a prompt is run.
SIZE_GUESSES = {
    r"HEIGHT|WIDTH|^[HW]$": 224,
    r"CHANNEL|^C$": 3,
    r"SAMPLES": 16000,
    r"^PAST(?!.*(_\d|_SEQ\w*_SEQ))": 0,
    "": 128,
}


VALUE_SOURCES = ("range", "value", "file")

AnyInput = TypeVar("AnyInput", bound=Input)


def input_sets(entry: Entry) -> list[list[Input]]:
    """Return the sets of inputs that an entry describes. Each set gets cells of its own.

    Named shapes make up one set. A name that comes again starts another set, in which the inputs that do not come again
    stay as they were. Unnamed shapes are the first input's, and each makes a set.
    """
    by_name: defaultdict[str | None, list[Input]] = defaultdict(list)
    for input_ in map(_parse_shape, entry.shape):
        by_name[input_.name].append(input_)
    unnamed = by_name.pop(None, [])
    shared = [
        input_.model_copy(update={"file": _data_file(input_.file)}) if input_.file else input_
        for input_ in entry.inputs
    ]
    sets = [
        _merge(shared, [shapes[min(number, len(shapes) - 1)] for shapes in by_name.values()])
        for number in range(max(map(len, by_name.values()), default=1))
    ]
    return [_merge(named, [first]) for named in sets for first in unnamed] or sets


def _parse_shape(text: str) -> Input:
    """Return the input that one word of --shape describes."""
    name, _, rest = text.rpartition("=")
    shape, _, dtype = rest.partition(":")
    try:
        return Input.model_validate({"name": name or None, "shape": shape, "dtype": dtype or None})
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UsageError(f"--shape {text}: {problem}. The form is [NAME=]B,3,224,224[:TYPE].") from error


def _data_file(name: str) -> str:
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise UsageError(f"no such data file: {name}")
    return path


def _merge(known: list[AnyInput], given: list[AnyInput], strict: bool = False) -> list[AnyInput]:
    """Return the `known` inputs, updated with the fields that `given` sets.

    They are matched by name, or else by position. One without a match is added, or raises PlanningError if `strict`.
    """
    inputs, names = list(known), [input_.name or "" for input_ in known]
    for position, input_ in enumerate(given):
        if input_.name in names:
            index = names.index(input_.name)
        elif input_.name:
            index = len(inputs)
        else:
            index = position
        if index < len(inputs):
            update = input_.model_dump(exclude_defaults=True)
            cleared = dict.fromkeys(VALUE_SOURCES) if update.keys() & VALUE_SOURCES else {}
            inputs[index] = inputs[index].model_copy(update=cleared | update)
        elif strict:
            name = input_.name or f"number {position + 1}"
            raise PlanningError(
                f"it has no input {name}; it has {', '.join(names) or 'none'}.{did_you_mean(name, names)}"
            )
        else:
            inputs.append(input_)
    return inputs


def fixed_batch(graph: list[Input], given: list[Input], batch_axis: BatchAxis | None = None) -> list[int]:
    """Return the batch size that the shapes are fixed at, as a list of one, or an empty list if it is dynamic."""
    try:
        return _fixed_batch(with_batch_axes(_combine(graph, given, has_graph=False), batch_axis))
    except PlanningError:  # Each cell reports that error when it is checked.
        return []


def concrete_inputs(
    graph: list[Input], given: list[Input], batch: int, has_graph: bool, batch_axis: BatchAxis | None = None
) -> tuple[list[ModelInput], dict[str, int]]:
    """Return every input with a name and a full shape, and the size of each axis that the graph names.

    `has_graph` says that `graph` was read from the model's file and is no guess, so `given` must agree with it. Raise
    Skip if the shapes do not allow this batch size, or if a size is missing.
    """
    if not graph and not given:
        raise PlanningError(
            "it has no inputs, so there is no work to time."
            if has_graph
            else "it does not tell its inputs. Give them, as in --shape B,3,224,224, or under `inputs` in a config."
        )
    inputs = with_batch_axes(_combine(graph, given, has_graph), batch_axis)
    inputs = [
        input_.with_changes(name=input_.name or (f"input_{n}" if n else "input")) for n, input_ in enumerate(inputs)
    ]
    inputs = [_with_shape_of_values(input_, batch_axis, has_graph) for input_ in inputs]
    _check_batch_size(inputs, batch)
    inputs = [_at_batch(input_, batch) for input_ in inputs]
    if has_graph:
        for input_ in inputs:
            _check_against_the_graph(input_)
    inputs, sizes = _with_shared_sizes(inputs)
    if any(isinstance(dim, str) for input_ in inputs for dim in input_.shape or []):
        raise Skip(_missing_sizes_message(inputs))
    return with_fixed_values(inputs), sizes


def _combine(graph: list[Input], given: list[Input], has_graph: bool) -> list[ModelInput]:
    """Return the graph's inputs, updated with what the user gave."""
    declared = [ModelInput.from_input(input_).with_changes(declared=input_.shape) for input_ in graph]
    if any(input_.shape is not None for input_ in given):  # The sample data beside a model has other shapes.
        declared = [input_.with_changes(file=None) for input_ in declared]
    return _merge(declared, list(map(_from_user, given)), strict=has_graph)


def _from_user(given: Input) -> ModelInput:
    """Return an input that the user gave, marked as such, with a guess for each name in its shape."""
    input_ = ModelInput.from_input(given)
    if input_.value is not None or input_.range:
        input_ = input_.with_changes(values_from="user")
    if input_.shape is None:
        return input_
    shape = [_guessed_size(dim) if isinstance(dim, str) and dim != BATCH else dim for dim in input_.shape]
    return input_.with_changes(
        shape=shape, shape_is_given=True, shape_from="user" if shape == input_.shape else "guess"
    )


def _fixed_batch(inputs: list[ModelInput]) -> list[int]:
    sizes = [(input_.shape or [])[input_.batch_axis] for input_ in inputs if input_.batch_axis is not None]
    if not inputs or any(isinstance(size, str) for size in sizes) or any(input_.shape is None for input_ in inputs):
        return []
    return [int(next(iter(sizes), 1))]


def _check_batch_size(inputs: list[ModelInput], batch: int) -> None:
    """Raise Skip if the inputs cannot be run at this batch size."""
    for input_ in inputs:
        shape = input_.shape or []
        if BATCH not in shape:
            continue
        axis = shape.index(BATCH)
        if axis != input_.batch_axis and is_non_batch_axis(input_, axis):
            raise Skip(
                f"axis {axis} of {input_.name} is named {input_.axis_name(axis)}, so it is not the batch: "
                f"give it a size. If it is the batch all the same, add --batch-axis {axis}"
            )
    fixed = _fixed_batch(inputs)
    if fixed in ([], [batch]):
        return
    batched = [(input_, input_.batch_axis) for input_ in inputs if input_.batch_axis is not None]
    if not batched:
        raise Skip(f"it has no batch axis, so it runs only at batch 1, not {batch}. If it has one, give --batch-axis")
    first, axis = batched[0]
    guess = ". That axis 0 is the batch is a guess, which --batch-axis settles" if first.batch_is_a_guess else ""
    if first.declared and len(first.declared) > axis and isinstance(first.declared[axis], int):
        raise Skip(
            f"the graph is fixed at batch {fixed[0]}; export it with a dynamic batch to run it at {batch}{guess}"
        )
    if not all(input_.file for input_, _ in batched):  # Rows of data can fill any batch.
        form = ",".join(BATCH if index == axis else str(dim) for index, dim in enumerate(first.shape or []))
        raise Skip(f"the shape is fixed at batch {fixed[0]}; write B for the batch, as in {form}{guess}")


def _with_shape_of_values(input_: ModelInput, chosen: BatchAxis | None, has_graph: bool) -> ModelInput:
    """Return the input with the shape and type of its file or its list of values, if it has one."""
    if input_.shape is not None and not input_.file and not isinstance(input_.value, list):
        return input_
    if not input_.file and input_.value is None:
        raise PlanningError(f"input {input_.name} needs a shape, or a file of data.")
    from veribench.utils.inputs.arrays import given_values, input_type_of  # NumPy is slow to import

    values = given_values(input_)
    input_, data_shape = input_.with_changes(dtype=input_.dtype or input_type_of(values)), list(values.shape)
    if input_.as_list and values.dtype == object:  # The tensors of a list may differ in shape.
        return input_.with_changes(
            shape=data_shape, declared=None, batch_axis=None, batch_is_a_guess=False, shape_from="user"
        )
    if input_.shape_is_given:
        return input_
    if input_.shape is None:
        axis = 0 if chosen is None else chosen
        if input_.file and axis != "none" and axis < len(data_shape) and data_shape[axis]:
            shape: Shape = [*data_shape[:axis], BATCH, *data_shape[axis + 1 :]]
            return input_.with_changes(shape=shape, batch_axis=axis, batch_is_a_guess=chosen is None, shape_from="user")
        return input_.with_changes(shape=data_shape, shape_from="user")
    if input_.file:
        shape = _shape_of_rows(input_.shape, input_.batch_axis, data_shape)
    else:  # A list of values fills the last axes.
        shape = [*input_.shape[: max(0, len(input_.shape) - len(data_shape))], *data_shape]
        if input_.batch_axis is not None:
            shape[input_.batch_axis] = input_.shape[input_.batch_axis]
    if not values.size:
        return input_.with_changes(shape=data_shape, batch_axis=None, shape_from="user")
    return input_ if shape == input_.shape and has_graph else input_.with_changes(shape=shape, shape_from="user")


def _shape_of_rows(shape: Shape, axis: int | None, data_shape: list[int]) -> Shape:
    """Return the input's shape, given that of its data, which holds one sample, a row for each sample, or the whole
    input.
    """
    if axis is None:
        if len(data_shape) == len(shape) + 1:
            return [*data_shape[1:]]
        return [1, *data_shape[1:]] if shape[:1] == [1] and data_shape else [*data_shape]
    sample = data_shape if len(data_shape) == len(shape) - 1 else [*data_shape[:axis], *data_shape[axis + 1 :]]
    return [*sample[:axis], shape[axis], *sample[axis:]]


def _at_batch(input_: ModelInput, batch: int) -> ModelInput:
    dims = enumerate(input_.shape or [])
    return input_.with_changes(
        shape=[batch if dim == BATCH or axis == input_.batch_axis else dim for axis, dim in dims]
    )


def _check_against_the_graph(input_: ModelInput) -> None:
    """Raise PlanningError if the input's shape contradicts the one that the graph declares."""
    declared, shape = input_.declared, input_.shape or []
    if declared is None:
        return
    if len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True)):
        expected = ",".join("?" if UNNAMED_AXIS.fullmatch(str(dim)) else str(dim) for dim in declared)
        raise PlanningError(
            f"input {input_.name} has the shape {expected or '()'}, not {','.join(map(str, shape)) or '()'}."
        )


def _with_shared_sizes(inputs: list[ModelInput]) -> tuple[list[ModelInput], dict[str, int]]:
    """Return the inputs with each named axis sized as in any other input that has it, and those sizes by name."""
    known: dict[str, tuple[int, ModelInput]] = {}
    ambiguous = set()
    for input_ in inputs:
        for axis, size in enumerate(input_.shape or []):
            name = input_.axis_name(axis)
            if name and isinstance(size, int) and known.setdefault(name, (size, input_))[0] != size:
                ambiguous.add(name)  # Some exporters give different axes one name, such as "?".
    by_name = {input_.name: input_ for input_ in inputs}

    def completed(input_: ModelInput) -> ModelInput:
        if input_.shape_like in by_name and not input_.shape_is_given and not input_.file:
            return input_.with_changes(
                **by_name[input_.shape_like].model_dump(include={"shape", "shape_from", "batch_axis"})
            )
        sources = [known[dim][1] for dim in input_.shape or [] if isinstance(dim, str) and dim in known]
        if not sources:
            return input_
        shape = [known[dim][0] if isinstance(dim, str) and dim in known else dim for dim in input_.shape or []]
        return input_.with_changes(
            shape=shape, shape_from="guess" if "guess" in [source.shape_from for source in sources] else "user"
        )

    return list(map(completed, inputs)), {name: size for name, (size, _) in known.items() if name not in ambiguous}


def _guessed_size(name: str) -> int:
    """Return a likely size for a name, such as HEIGHT, that the user left in a shape."""
    return next(size for pattern, size in SIZE_GUESSES.items() if re.search(pattern, name))


def _missing_sizes_message(inputs: list[ModelInput]) -> str:
    """Return a message that asks for the missing sizes, with the --shape flag that would give them.

    A name that several inputs share is asked for once.
    """
    seen: set[int | str] = set()
    asked, forms = [], []
    for input_ in inputs:
        shape = input_.shape or []
        if new := [axis for axis, dim in enumerate(shape) if isinstance(dim, str) and dim not in seen]:
            seen.update(shape)
            names = (input_.axis_name(axis) or f"axis {axis}" for axis in new)
            asked.append(f"input {input_.name} has no size for {' and '.join(names)}")
            forms.append(f"{input_.name}={','.join(_axis_in_flag(input_, axis) for axis in range(len(shape)))}")
    missing = ", ".join(asked[:3]) + (", and so on" if len(asked) > 3 else "")
    return f"{missing}; give {join_words(['--shape', *forms])} with your own sizes. A name that is left in is guessed"


def _axis_in_flag(input_: ModelInput, axis: int) -> str:
    """Return what to write for one axis in a suggested --shape flag."""
    shape = input_.shape or []
    if axis == input_.batch_axis and not (input_.declared and isinstance(input_.declared[axis], int)):
        return BATCH
    if isinstance(shape[axis], int):
        return str(shape[axis])
    name = "_".join(re.findall(r"[A-Z0-9]+", input_.axis_name(axis).upper()))
    if SIZE_NAME.fullmatch(name) and name not in (BATCH, "N", "BATCH"):
        return name
    if len(shape) == 4 and shape[1] in (1, 3, 4) and axis > 1:
        return "HW"[axis - 2]
    if len(shape) == 4 and shape[3] in (1, 3, 4) and axis in (1, 2):
        return "HW"[axis - 1]
    return f"SIZE{axis}"
