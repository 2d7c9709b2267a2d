"""The user's data as the inputs of a model that Veribench knows nothing else about."""

from collections.abc import Sequence

from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.samples.drawn import samples_of
from veribench.benchmarks.samples.encoders import REAL_TOKENS
from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import Unavailable
from veribench.core.schema.quality import DataSet
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS, arrays_by_input, filled_by
from veribench.utils.inputs.model_input import ModelInput

import numpy as np


def timed_on(data: DataSet | None, inputs: list[ModelInput]) -> list[ModelInput]:
    """Each input that an archive fills gets a file of its rows."""
    if not data or not data.arrays:
        return inputs
    samples, arrays = samples_of(data), arrays_by_input(data, [str(each.name) for each in inputs])

    def with_its_file(each: ModelInput) -> ModelInput:
        array, axis = arrays[str(each.name)], each.batch_axis
        file = samples.file_of(array)
        if axis:
            rows = np.moveaxis(samples.arrays[array], 0, axis)
            file = cached_folder("data", [data.digest, array, axis], lambda to: np.save(to / "0.npy", rows)) / "0.npy"
        return each.but(file=str(file), key=None)

    return [with_its_file(each) if each.name in arrays else each for each in filled_by(data, inputs)]


def made_up_inputs(data: DataSet, inputs: list[ModelInput]) -> list[str]:
    """Return the names of the inputs that neither the data nor the user fills."""
    if data.arrays:
        filled = set(arrays_by_input(data, [str(each.name) for each in inputs]))
    else:
        filled = set(TOKEN_INPUTS) if data.kind == "text" else {str(each.name) for each in picture_inputs(inputs)}
    unfilled = (each for each in inputs if each.name not in filled and 0 not in (each.shape or []))
    return [str(each.name) for each in unfilled if each.values_from in ("noise", "guess")]


def picture_inputs(inputs: Sequence[ModelInput]) -> list[ModelInput]:
    """Return the inputs that have the four axes of a batch of images."""
    return [each for each in inputs if len(each.shape or []) == 4]


def batch_of(encoded: Sequence[Arrays], inputs: Sequence[ModelInput], timed: Arrays, any_length: bool) -> Arrays:
    """Too few samples are repeated. An input that the data lacks has the value that the user gave it."""
    batch = dict(timed)
    for each in (each for each in inputs if each.name in encoded[0]):
        name, axis = str(each.name), each.batch_axis
        like = timed[name]
        if len({row[name].shape for row in encoded}) > 1:
            raise Unavailable(
                "its preprocessor makes images of several sizes, which fill no batch. Give --batch_size 1"
            )
        if axis is None:
            rows = encoded[0][name][None] if like.ndim > encoded[0][name].ndim else encoded[0][name]
        else:
            rows = np.stack([encoded[row % len(encoded)][name] for row in range(like.shape[axis])], axis)
        if rows.size != like.size and not any_length:
            raise Unavailable(f"the data gives {name} the shape {rows.shape}, and it is timed with {like.shape}")
        batch[name] = np.array(
            rows if any_length else rows.reshape(like.shape), str if like.dtype.kind == "U" else like.dtype
        )
        if like.dtype.kind in "biu" and (changed := rows.ravel()[batch[name].ravel() != rows.ravel()]).size:
            raise Unavailable(f"the data gives {name} the value {changed[0]}, which its type {like.dtype} cannot hold")
    return batch


def without_padding(outputs: list[np.ndarray], encoded: Arrays, token_axes: list[list[int]] | None) -> list[np.ndarray]:
    """Return one sample's outputs without the places of its padding, where they mean nothing.

    `token_axes` are each output's axes along the text. If they are unknown, a first axis of that length is taken.
    """
    if (real := encoded.get(REAL_TOKENS)) is None:
        return outputs
    if token_axes is None:
        token_axes = [[0] if each.ndim > 1 and len(each) == len(real) else [] for each in outputs]
    found = list(outputs)
    for number, axes in enumerate(token_axes):
        for axis in axes:
            found[number] = found[number].compress(real, axis)
    return found
