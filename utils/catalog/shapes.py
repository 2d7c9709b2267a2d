"""The inputs of a user's own model: from its graph, from --shape, or from a config."""

import os

from veribench.core.errors import Skip, UsageError, suggestion
from veribench.core.schema import BATCH, Input
from veribench.utils.options.request import Entry

from pydantic import ValidationError


def _parse(text: str) -> Input:
    name, _, rest = text.rpartition("=")
    shape, _, dtype = rest.partition(":")
    try:
        return Input.model_validate({"name": name or None, "shape": shape, "dtype": dtype or None})
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UsageError(f"--shape {text}: {problem}. The form is [NAME=]B,3,224,224[:TYPE].") from error


def input_sets(entry: Entry) -> list[list[Input]]:
    """Named shapes are the inputs of one cell. Unnamed ones are the first input's, a cell for each."""
    shapes = list(map(_parse, dict.fromkeys(entry.shape)))
    together = _merged(entry.inputs, [each for each in shapes if each.name], strict=False)
    together = [each.model_copy(update={"file": _data_file(each.file)}) if each.file else each for each in together]
    return [_merged(together, [each], strict=False) for each in shapes if not each.name] or [together]


def _data_file(name: str) -> str:
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(name))):
        raise UsageError(f"no such data file: {name}")
    return path


def _merged(known: list[Input], given: list[Input], strict: bool) -> list[Input]:
    """`given` over `known`: by name, or else by position."""
    merged, names = list(known), [each.name or "" for each in known]
    for position, each in enumerate(given):
        index = names.index(each.name) if each.name in names else len(merged) if each.name else position
        if index < len(merged):
            update, sources = each.model_dump(exclude_none=True), ("range", "value", "file")
            cleared = dict.fromkeys(sources) if update.keys() & sources else {}
            merged[index] = merged[index].model_copy(update=cleared | update)
        elif strict:
            name = each.name or f"number {position + 1}"
            raise UsageError(f"the model has no input {name}; it has {', '.join(names)}.{suggestion(name, names)}")
        else:
            merged.append(each)
    return merged


def fixed_batch(graph: list[Input], given: list[Input]) -> list[int]:
    """The one batch size that the shapes allow, or none if it is free."""
    merged = _merged(graph, given, strict=False)
    if any(BATCH in (each.shape or [])[1:] for each in merged):  # sequence first, as in an RNN
        return []
    for inputs in (graph, merged):
        dims = [each.shape[0] for each in inputs if each.shape]
        if (
            dims
            and all(isinstance(dim, int) for dim in dims)
            and not any(BATCH in (each.shape or ()) for each in inputs)
        ):
            return [int(dims[0])]
    return []


def concrete_inputs(
    graph: list[Input], given: list[Input], batch: int, binding: bool
) -> tuple[list[Input], dict[str, int]]:
    """Every input with a name and a whole shape, and the size of each dimension that the graph names.

    `binding`: the graph's inputs are the model's own, and no mere guess. Raises Skip where the batch or
    a dimension is wanting.
    """
    if not graph and not given:
        raise UsageError(
            "the model does not tell its inputs. Give them, as in --shape B,3,224,224, or under `inputs` in a config."
        )
    if (only := fixed_batch(graph, given)) and only != [batch]:
        if fixed_batch(graph, []):
            raise Skip(f"the graph is fixed at batch {only[0]}; export it with a dynamic batch to run it at {batch}")
        raise Skip(f"the shape is fixed at batch {only[0]}; write B for the batch, as in B,3,224,224")
    inputs = _merged(graph, given, strict=binding)
    inputs = [
        each if each.shape is not None and not _only_data(each, given) else _shaped_by_data(each) for each in inputs
    ]
    sizes = {BATCH: batch}
    if graph and graph[0].shape and isinstance(graph[0].shape[0], str):
        sizes[graph[0].shape[0]] = batch
    for own, used in zip(graph, inputs, strict=False):
        _bind(own, used, sizes, binding)
    resolved = []
    for position, each in enumerate(inputs):
        name = each.name or (f"input_{position}" if position else "input")
        shape = [
            sizes.get(dim, batch if axis == 0 else dim) if isinstance(dim, str) else dim
            for axis, dim in enumerate(each.shape or [])
        ]
        if wanting := [str(dim) for dim in shape if isinstance(dim, str)]:
            example = ",".join([BATCH, *(str(dim).upper() if isinstance(dim, str) else str(dim) for dim in shape[1:])])
            raise Skip(f"input {name} has no size for {' and '.join(wanting)}; give --shape {name}={example}")
        resolved.append(each.model_copy(update={"name": name, "shape": shape}))
    return resolved, {name: size for name, size in sizes.items() if name != BATCH and not name.startswith("axis")}


def _only_data(each: Input, given: list[Input]) -> bool:
    return any(own.file == each.file and own.shape is None for own in given if own.file)


def _shaped_by_data(each: Input) -> Input:
    if not each.file:
        raise UsageError(f"input {each.name or 1} needs a shape, or a file of data.")
    from veribench.utils.catalog.sample_data import load_rows

    rows = load_rows(each)
    one_sample = each.shape is not None and rows.ndim == len(each.shape) - 1
    dtype = each.dtype or ("float32" if rows.dtype.kind == "f" else rows.dtype.name)
    return each.model_copy(update={"shape": [BATCH, *rows.shape[0 if one_sample else 1 :]], "dtype": dtype})


def _bind(own: Input, used: Input, sizes: dict[str, int], binding: bool) -> None:
    """Learn the graph's named dimensions from a given shape, which must not contradict its fixed ones."""
    if not binding or own.shape is None:
        return
    given = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in used.shape or []]
    pairs = list(zip(own.shape, given, strict=False))
    if len(given) != len(own.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise UsageError(
            f"input {own.name} has the shape {','.join(map(str, own.shape))}, not {','.join(map(str, given))}."
        )
    sizes |= {a: b for a, b in pairs if isinstance(a, str) and isinstance(b, int)}
