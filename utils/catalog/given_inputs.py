"""The inputs that the user describes, with --shape or in a config."""

import os
from collections import defaultdict
from typing import TypeVar

from veribench.core.errors import Unplannable, UsageError, suggestion
from veribench.core.schema import Input
from veribench.utils.options.request import Entry

from pydantic import ValidationError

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
