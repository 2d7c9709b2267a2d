"""The whole shape of each input of a user's own model: from its graph, from the user, or from data."""

import os
import re
from collections import defaultdict
from typing import TypeVar

from veribench.core.common.errors import Skip, Unplannable, UsageError, suggestion
from veribench.core.schema import BATCH, SIZE_NAME, BatchAxis, Input
from veribench.utils.inputs.batch_axis import cannot_be_the_batch, with_batch_axes
from veribench.utils.inputs.fixed_values import with_values
from veribench.utils.inputs.model_input import UNNAMED, ModelInput, Shape
from veribench.utils.options.request import Entry
from veribench.utils.options.script_args import join

from pydantic import ValidationError

# MERGED: The sizes that a graph leaves open: how to ask for them, and what to guess for a name that is left in a shape.


# The first that matches a name gives its size. A cache that starts empty is how a prompt is run.
GUESSES = {
    r"HEIGHT|WIDTH|^[HW]$": 224,
    r"CHANNEL|^C$": 3,
    r"SAMPLES": 16000,
    r"^PAST(?!.*(_\d|_SEQ\w*_SEQ))": 0,
    "": 128,
}


def guessed_size(name: str) -> int:
    return next(size for pattern, size in GUESSES.items() if re.search(pattern, name))


def asking_for_sizes(inputs: list[ModelInput]) -> str:
    """For inputs that still have names in their shapes. A name that several share is asked for once."""
    seen: set[int | str] = set()
    asked, forms = [], []
    for each in inputs:
        shape = each.shape or []
        if new := [axis for axis, dim in enumerate(shape) if isinstance(dim, str) and dim not in seen]:
            seen.update(shape)
            names = (each.name_of(axis) or f"axis {axis}" for axis in new)
            asked.append(f"input {each.name} has no size for {' and '.join(names)}")
            forms.append(f"{each.name}={','.join(_form(each, axis) for axis in range(len(shape)))}")
    told = ", ".join(asked[:3]) + (", and so on" if len(asked) > 3 else "")
    return f"{told}; give {join(['--shape', *forms])} with your own sizes. A name that is left in is guessed"


def _form(each: ModelInput, axis: int) -> str:
    shape = each.shape or []
    if axis == each.batch_axis and not (each.declared and isinstance(each.declared[axis], int)):
        return BATCH
    if isinstance(shape[axis], int):
        return str(shape[axis])
    name = "_".join(re.findall(r"[A-Z0-9]+", each.name_of(axis).upper()))
    if SIZE_NAME.fullmatch(name) and name not in (BATCH, "N", "BATCH"):
        return name
    if len(shape) == 4 and shape[1] in (1, 3, 4) and axis > 1:
        return "HW"[axis - 2]
    if len(shape) == 4 and shape[3] in (1, 3, 4) and axis in (1, 2):
        return "HW"[axis - 1]
    return f"SIZE{axis}"


# MERGED: The inputs that the user describes, with --shape or in a config.


SOURCES = ("range", "value", "file")

AnyInput = TypeVar("AnyInput", bound=Input)


def _parse(text: str) -> Input:
    name, _, rest = text.rpartition("=")
    shape, _, dtype = rest.partition(":")
    try:
        return Input.model_validate({"name": name or None, "shape": shape, "dtype": dtype or None})
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UsageError(f"--shape {text}: {problem}. The form is [NAME=]B,3,224,224[:TYPE].") from error


def input_sets(entry: Entry) -> list[list[Input]]:
    """Named shapes are the inputs of one cell, and a name that comes again starts another, in which any input that
    does not come again stays as it was. Unnamed shapes are the first input's, a cell for each.
    """
    by_name: defaultdict[str | None, list[Input]] = defaultdict(list)
    for each in map(_parse, entry.shape):
        by_name[each.name].append(each)
    unnamed = by_name.pop(None, [])
    shared = [each.model_copy(update={"file": _data_file(each.file)}) if each.file else each for each in entry.inputs]
    sets = [
        merged(shared, [shapes[min(number, len(shapes) - 1)] for shapes in by_name.values()])
        for number in range(max(map(len, by_name.values()), default=1))
    ]
    return [merged(named, [first]) for named in sets for first in unnamed] or sets


def _data_file(name: str) -> str:
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(name))):
        raise UsageError(f"no such data file: {name}")
    return path


def merged(known: list[AnyInput], given: list[AnyInput], strict: bool = False) -> list[AnyInput]:
    """What `given` sets, over `known`: by name, or else by position."""
    found, names = list(known), [each.name or "" for each in known]
    for position, each in enumerate(given):
        index = names.index(each.name) if each.name in names else len(found) if each.name else position
        if index < len(found):
            update = each.model_dump(exclude_defaults=True)
            cleared = dict.fromkeys(SOURCES) if update.keys() & SOURCES else {}
            found[index] = found[index].model_copy(update=cleared | update)
        elif strict:
            name = each.name or f"number {position + 1}"
            raise Unplannable(f"it has no input {name}; it has {', '.join(names) or 'none'}.{suggestion(name, names)}")
        else:
            found.append(each)
    return found


def fixed_batch(graph: list[Input], given: list[Input], batch_axis: BatchAxis | None = None) -> list[int]:
    """The batch size that the shapes have, or none if it is free."""
    try:
        return _fixed_batch(with_batch_axes(_combined(graph, given, binding=False), batch_axis))
    except Unplannable:  # each cell will say so
        return []


def concrete_inputs(
    graph: list[Input], given: list[Input], batch: int, binding: bool, batch_axis: BatchAxis | None = None
) -> tuple[list[ModelInput], dict[str, int]]:
    """Every input with a name and a whole shape, and the size of each dimension that the graph names.

    `binding`: the graph's inputs are the model's own, and no mere guess. Raises Skip where the batch or
    a dimension is wanting.
    """
    if not graph and not given:
        raise Unplannable(
            "it has no inputs, so there is no work to time."
            if binding
            else "it does not tell its inputs. Give them, as in --shape B,3,224,224, or under `inputs` in a config."
        )
    inputs = with_batch_axes(_combined(graph, given, binding), batch_axis)
    inputs = [each.but(name=each.name or (f"input_{n}" if n else "input")) for n, each in enumerate(inputs)]
    inputs = [_shaped_by_its_values(each, batch_axis, binding) for each in inputs]
    _check_the_batch(inputs, batch)
    inputs = [_at_batch(each, batch) for each in inputs]
    for each in inputs if binding else []:
        _check_against_the_graph(each)
    inputs, sizes = _with_shared_sizes(inputs)
    if any(isinstance(dim, str) for each in inputs for dim in each.shape or []):
        raise Skip(asking_for_sizes(inputs))
    return with_values(inputs), sizes


def _combined(graph: list[Input], given: list[Input], binding: bool) -> list[ModelInput]:
    own = [ModelInput.of(each).but(declared=each.shape) for each in graph]
    if any(each.shape is not None for each in given):  # the sample data beside a model is of its own shapes
        own = [each.but(file=None) for each in own]
    return merged(own, list(map(_of_the_user, given)), strict=binding)


def _of_the_user(given: Input) -> ModelInput:
    each = ModelInput.of(given)
    if each.value is not None or each.range:
        each = each.but(values_from="user")
    if each.shape is None:
        return each
    shape = [guessed_size(dim) if isinstance(dim, str) and dim != BATCH else dim for dim in each.shape]
    return each.but(shape=shape, shape_is_given=True, shape_from="user" if shape == each.shape else "guess")


def _fixed_batch(inputs: list[ModelInput]) -> list[int]:
    sizes = [(each.shape or [])[each.batch_axis] for each in inputs if each.batch_axis is not None]
    if not inputs or any(isinstance(size, str) for size in sizes) or any(each.shape is None for each in inputs):
        return []
    return [int(next(iter(sizes), 1))]


def _check_the_batch(inputs: list[ModelInput], batch: int) -> None:
    for each in inputs:
        shape = each.shape or []
        if BATCH in shape and (axis := shape.index(BATCH)) != each.batch_axis and cannot_be_the_batch(each, axis):
            raise Skip(
                f"axis {axis} of {each.name} is named {each.name_of(axis)}, so it is not the batch: give it a size. "
                f"If it is the batch all the same, add --batch-axis {axis}"
            )
    if (only := _fixed_batch(inputs)) in ([], [batch]):
        return
    batched = [(each, each.batch_axis) for each in inputs if each.batch_axis is not None]
    if not batched:
        raise Skip(f"it has no batch axis, so it runs only at batch 1, not {batch}. If it has one, give --batch-axis")
    first, axis = batched[0]
    guess = ". That axis 0 is the batch is a guess, which --batch-axis settles" if first.batch_is_a_guess else ""
    if first.declared and len(first.declared) > axis and isinstance(first.declared[axis], int):
        raise Skip(f"the graph is fixed at batch {only[0]}; export it with a dynamic batch to run it at {batch}{guess}")
    if not all(each.file for each, _ in batched):  # rows of data can fill any batch
        form = ",".join(BATCH if index == axis else str(dim) for index, dim in enumerate(first.shape or []))
        raise Skip(f"the shape is fixed at batch {only[0]}; write B for the batch, as in {form}{guess}")


def _shaped_by_its_values(each: ModelInput, chosen: BatchAxis | None, binding: bool) -> ModelInput:
    if each.shape is not None and not each.file and not isinstance(each.value, list):
        return each
    if not each.file and each.value is None:
        raise Unplannable(f"input {each.name} needs a shape, or a file of data.")
    from veribench.utils.inputs.arrays import given_values, type_of  # NumPy is slow to import

    values = given_values(each)
    each, found = each.but(dtype=each.dtype or type_of(values, each)), list(values.shape)
    if each.as_list and values.dtype == object:  # tensors that need not be alike
        return each.but(shape=found, declared=None, batch_axis=None, batch_is_a_guess=False, shape_from="user")
    if each.shape_is_given:
        return each
    if each.shape is None:
        axis = 0 if chosen is None else chosen
        if each.file and axis != "none" and axis < len(found) and found[axis]:
            shape: Shape = [*found[:axis], BATCH, *found[axis + 1 :]]
            return each.but(shape=shape, batch_axis=axis, batch_is_a_guess=chosen is None, shape_from="user")
        return each.but(shape=found, shape_from="user")
    if each.file:
        shape = _shape_of_rows(each.shape, each.batch_axis, found)
    else:  # a list fills the last axes
        shape = [*each.shape[: max(0, len(each.shape) - len(found))], *found]
        if each.batch_axis is not None:
            shape[each.batch_axis] = each.shape[each.batch_axis]
    if not values.size:
        return each.but(shape=found, batch_axis=None, shape_from="user")
    return each if shape == each.shape and binding else each.but(shape=shape, shape_from="user")


def _shape_of_rows(own: Shape, axis: int | None, found: list[int]) -> Shape:
    """Data holds one sample, a row for each sample, or the whole input."""
    if axis is None:
        if len(found) == len(own) + 1:
            return [*found[1:]]
        return [1, *found[1:]] if own[:1] == [1] and found else [*found]
    sample = found if len(found) == len(own) - 1 else [*found[:axis], *found[axis + 1 :]]
    return [*sample[:axis], own[axis], *sample[axis:]]


def _at_batch(each: ModelInput, batch: int) -> ModelInput:
    dims = enumerate(each.shape or [])
    return each.but(shape=[batch if dim == BATCH or axis == each.batch_axis else dim for axis, dim in dims])


def _check_against_the_graph(each: ModelInput) -> None:
    own, shape = each.declared, each.shape or []
    if own is None:
        return
    if len(own) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(own, shape, strict=True)):
        told = ",".join("?" if UNNAMED.fullmatch(str(dim)) else str(dim) for dim in own)
        raise Unplannable(f"input {each.name} has the shape {told or '()'}, not {','.join(map(str, shape)) or '()'}.")


def _with_shared_sizes(inputs: list[ModelInput]) -> tuple[list[ModelInput], dict[str, int]]:
    """A size that is given for one input holds for the others that have a dimension of that name."""
    known: dict[str, tuple[int, ModelInput]] = {}
    disputed = set()
    for each in inputs:
        for axis, size in enumerate(each.shape or []):
            name = each.name_of(axis)
            if name and isinstance(size, int) and known.setdefault(name, (size, each))[0] != size:
                disputed.add(name)  # some exporters give unlike axes one name, such as "?"
    by_name = {each.name: each for each in inputs}

    def completed(each: ModelInput) -> ModelInput:
        if each.shape_like in by_name and not each.shape_is_given and not each.file:
            return each.but(**by_name[each.shape_like].model_dump(include={"shape", "shape_from", "batch_axis"}))
        if not (sources := [known[dim][1] for dim in each.shape or [] if isinstance(dim, str) and dim in known]):
            return each
        shape = [known[dim][0] if isinstance(dim, str) and dim in known else dim for dim in each.shape or []]
        return each.but(shape=shape, shape_from="guess" if "guess" in [s.shape_from for s in sources] else "user")

    return list(map(completed, inputs)), {name: size for name, (size, _) in known.items() if name not in disputed}
