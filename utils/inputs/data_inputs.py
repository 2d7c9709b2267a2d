"""Which inputs of a user's own model the data fills, and the shapes that it gives them."""

import math

from veribench.core.common.errors import Unplannable
from veribench.core.schema import BATCH, BatchAxis, Input
from veribench.core.schema.quality import DataSet, NamedArray
from veribench.utils.inputs.batch_axis import with_batch_axes
from veribench.utils.inputs.model_input import ModelInput, Shape

TOKENS = ("input_ids", "attention_mask", "token_type_ids")
TOKEN_INPUTS = (*TOKENS, "position_ids")  # all that follow from a text
FEWEST_PIXELS = 64  # of a flattened image. A shorter row of wide integers is taken for a table's counts
NARROW_INTEGERS = ("uint8", "int8", "uint16", "int16")
ANSWERS = {"y", "Y", "target", "targets"}


def arrays_by_input(data: DataSet, names: list[str]) -> dict[str, str]:
    """For each input that the .npz fills, the name of its array. One array is one input's, whatever it is called."""
    arrays = list(data.arrays or ())
    if len(names) == len(arrays) == 1:
        return {names[0]: arrays[0]}
    if spare := [name for name in arrays if names and name not in names]:
        raise Unplannable(
            f"{data.name} holds {spare[0]}, and the model's inputs are {', '.join(names)}. "
            "Name each array for its input, and the right answers `label`."
        )
    return {name: name for name in arrays}


def known_inputs(graph: list[Input], given: list[Input], axis: BatchAxis | None) -> list[ModelInput]:
    """Return the inputs with their batch axes, as far as they are known without the data."""
    return with_batch_axes([ModelInput.of(each).but(declared=each.shape) for each in graph or given], axis)


def with_data(graph: list[Input], given: list[Input], data: DataSet | None, axis: BatchAxis | None) -> list[Input]:
    """What the user gives, and then the shapes that the data adds to that."""
    if not data or data.kind == "images":
        return given
    known = known_inputs(graph, given, axis)
    if data.kind == "text":
        free = [each for each in known if each.name in TOKEN_INPUTS and isinstance((each.shape or [0])[-1], str)]
        added = [Input(name=each.name, shape=[_batch_of(each), "LENGTH"]) for each in free]
    else:
        by_name = {each.name or "": each for each in known}
        if not known and len(data.arrays or ()) == 2 and (name := next(iter(ANSWERS & set(data.arrays or ())), None)):
            raise Unplannable(
                f"{data.name} holds {name}. If those are the right answers, name them `label`. "
                "If they are an input, name both inputs under `inputs` in a config file."
            )
        names = arrays_by_input(data, [] if not graph and len(known) < len(data.arrays or ()) else list(by_name))
        arrays = data.arrays or {}
        added = [_input(name, arrays[array], by_name.get(name), axis, bool(graph)) for name, array in names.items()]
    if any(each.name is None and each.shape for each in given):
        return given
    theirs = {each.name: each for each in given}
    ours = {each.name: each.model_copy(update=_set_in(theirs.get(each.name))) for each in added}
    return list((ours | {name: each for name, each in theirs.items() if name not in ours}).values())


def filled_by(data: DataSet | None, inputs: list[ModelInput]) -> list[ModelInput]:
    """An archive's rows are also what is timed. Nothing in those inputs is made up."""
    filled = arrays_by_input(data, [str(each.name) for each in inputs]) if data and data.arrays else {}
    return [each.but(value=None, range=None, values_from="data") if each.name in filled else each for each in inputs]


def check_scale_is_known(data: DataSet | None, inputs: list[ModelInput]) -> None:
    """Raise Unplannable if an archive holds pixels or sound as integers, for an input that takes floats.

    Such a model may expect them from 0 to 1, from -1 to 1, normalized or as they are, and nothing tells which.
    """
    if not data or not data.arrays:
        return
    arrays = arrays_by_input(data, [str(each.name) for each in inputs])
    for each in (each for each in inputs if each.name in arrays and "float" in (each.dtype or "")):
        held = data.arrays[arrays[str(each.name)]]
        is_like_a_signal = len(held.shape) > 1 or math.prod(held.shape) >= FEWEST_PIXELS
        if held.dtype in NARROW_INTEGERS or ("int" in held.dtype and is_like_a_signal):
            raise Unplannable(
                f"{data.name} holds {held.dtype} for input {each.name}, which takes {each.dtype}, and nothing tells "
                "how the model expects them to be scaled. Save the array as the float32 values that the model takes, "
                "such as pixels / 255. Or give a folder of images, with a preprocessor_config.json beside the model."
            )


def _set_in(given: Input | None) -> dict[str, object]:
    return given.model_dump(exclude_defaults=True) if given else {}


def _batch_of(each: ModelInput) -> int | str:
    size = (each.shape or [BATCH])[each.batch_axis or 0]
    return size if isinstance(size, int) else BATCH


def _input(name: str, array: NamedArray, own: ModelInput | None, chosen: BatchAxis | None, typed: bool) -> Input:
    shape: Shape = list(array.shape)
    if not own or own.shape is None:
        if chosen != "none":
            shape.insert(chosen or 0, BATCH)
    elif len(own.shape) == len(shape) + 1:
        shape.insert(own.batch_axis or 0, _batch_of(own))
    # NumPy's default is float64, and a model's is float32.
    dtype = None if typed and own and own.dtype else "float32" if "float" in array.dtype else array.dtype
    return Input.model_validate({"name": name or None, "shape": shape} | ({"dtype": dtype} if dtype else {}))
