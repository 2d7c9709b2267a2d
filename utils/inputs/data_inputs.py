"""Works out which inputs of a user's model are filled from --data, and the shapes that the data gives them."""

import math

from veribench.core.common.errors import PlanningError
from veribench.core.schema import BATCH, BatchAxis, Input
from veribench.core.schema.quality import DataSet, NamedArray
from veribench.utils.inputs.batch_axis import with_batch_axes
from veribench.utils.inputs.model_input import ModelInput, Shape

TOKENS = ("input_ids", "attention_mask", "token_type_ids")
TOKEN_INPUTS = (*TOKENS, "position_ids")  # every input that can be derived from a text
MIN_IMAGE_PIXELS = 64  # A shorter row of wide integers is taken for counts in a table, not a flattened image.
NARROW_INTEGERS = ("uint8", "int8", "uint16", "int16")
ANSWER_NAMES = {"y", "Y", "target", "targets"}


def arrays_by_input(data: DataSet, names: list[str]) -> dict[str, str]:
    """Return the name of the .npz array that fills each input.

    A single array fills a single input, whatever they are called.
    """
    arrays = list(data.arrays or ())
    if len(names) == len(arrays) == 1:
        return {names[0]: arrays[0]}
    if unmatched := [name for name in arrays if names and name not in names]:
        raise PlanningError(
            f"{data.name} holds {unmatched[0]}, and the model's inputs are {', '.join(names)}. "
            "Name each array for its input, and the right answers `label`."
        )
    return {name: name for name in arrays}


def known_inputs(graph: list[Input], given: list[Input], axis: BatchAxis | None) -> list[ModelInput]:
    """Return the inputs with their batch axes, as far as they are known without the data."""
    return with_batch_axes(
        [ModelInput.from_input(input_).with_changes(declared=input_.shape) for input_ in graph or given], axis
    )


def with_data_shapes(
    graph: list[Input], given: list[Input], data: DataSet | None, axis: BatchAxis | None
) -> list[Input]:
    """Return the inputs that the user described, with the shapes that the data adds. The user's settings win."""
    if not data or data.kind == "images":
        return given
    known = known_inputs(graph, given, axis)
    if data.kind == "text":
        free = [
            input_ for input_ in known if input_.name in TOKEN_INPUTS and isinstance((input_.shape or [0])[-1], str)
        ]
        length = next((input_.shape[-1] for input_ in given if input_.name in TOKEN_INPUTS and input_.shape), "LENGTH")
        added = [Input(name=input_.name, shape=[_batch_of(input_), length]) for input_ in free]
    else:
        by_name = {input_.name or "": input_ for input_ in known}
        arrays = data.arrays or {}
        name = next(iter(ANSWER_NAMES & set(arrays)), None)
        if not known and len(arrays) == 2 and name:
            raise PlanningError(
                f"{data.name} holds {name}. If those are the right answers, name them `label`. "
                "If they are an input, name both inputs under `inputs` in a config file."
            )
        names = arrays_by_input(data, [] if not graph and len(known) < len(arrays) else list(by_name))
        added = [
            _input_for_array(name, arrays[array], by_name.get(name), axis, bool(graph)) for name, array in names.items()
        ]
    if any(input_.name is None and input_.shape for input_ in given):
        return given
    from_user = {input_.name: input_ for input_ in given}
    from_data = {input_.name: input_.model_copy(update=_fields_set(from_user.get(input_.name))) for input_ in added}
    return list((from_data | {name: input_ for name, input_ in from_user.items() if name not in from_data}).values())


def mark_filled_from_data(data: DataSet | None, inputs: list[ModelInput]) -> list[ModelInput]:
    """Return the inputs, with those that an .npz fills marked as data. Its rows are also what is timed."""
    filled = arrays_by_input(data, [str(input_.name) for input_ in inputs]) if data and data.arrays else {}
    return [
        input_.with_changes(value=None, range=None, values_from="data") if input_.name in filled else input_
        for input_ in inputs
    ]


def check_scale_is_known(data: DataSet | None, inputs: list[ModelInput]) -> None:
    """Raise PlanningError if an .npz holds pixels or audio as integers, for an input that takes floats.

    Such a model may expect them from 0 to 1, from -1 to 1, normalized or as they are, and nothing tells which.
    """
    if not data or not data.arrays:
        return
    arrays = arrays_by_input(data, [str(input_.name) for input_ in inputs])
    for input_ in (input_ for input_ in inputs if input_.name in arrays and "float" in (input_.dtype or "")):
        array = data.arrays[arrays[str(input_.name)]]
        is_like_a_signal = len(array.shape) > 1 or math.prod(array.shape) >= MIN_IMAGE_PIXELS
        if array.dtype in NARROW_INTEGERS or ("int" in array.dtype and is_like_a_signal):
            raise PlanningError(
                f"{data.name} holds {array.dtype} for input {input_.name}, which takes {input_.dtype}, "
                "and nothing tells how the model expects them to be scaled. "
                "Save the array as the float32 values that the model takes, "
                "such as pixels / 255. Or give a folder of images, with a preprocessor_config.json beside the model."
            )


def _fields_set(given: Input | None) -> dict[str, object]:
    """Return the fields of an input that the user set."""
    return given.model_dump(exclude_defaults=True) if given else {}


def _batch_of(input_: ModelInput) -> int | str:
    """Return the input's batch size if it is fixed, or else B."""
    size = (input_.shape or [BATCH])[input_.batch_axis or 0]
    return size if isinstance(size, int) else BATCH


def _input_for_array(
    name: str, array: NamedArray, known: ModelInput | None, chosen: BatchAxis | None, has_graph: bool
) -> Input:
    """Return the input that an .npz array fills, with a batch axis added to the shape of one row."""
    shape: Shape = list(array.shape)
    if not known or known.shape is None:
        if chosen != "none":
            shape.insert(chosen or 0, BATCH)
    elif len(known.shape) == len(shape) + 1:
        shape.insert(known.batch_axis or 0, _batch_of(known))
    # NumPy's default is float64, and a model's is float32.
    dtype = "float32" if "float" in array.dtype else array.dtype
    graph_has_dtype = has_graph and known and known.dtype
    return Input.model_validate({"name": name or None, "shape": shape} | ({} if graph_has_dtype else {"dtype": dtype}))
