"""The sizes that a graph leaves open: how to ask for them, and what to guess for a name that is left in a shape."""

import re

from veribench.core.schema import BATCH, SIZE_NAME
from veribench.utils.catalog.model_input import ModelInput
from veribench.utils.options.shell import join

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
