"""Fits the user's data to the inputs of a model that Veribench knows nothing else about."""

from collections.abc import Sequence

from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.samples.encoders import REAL_TOKENS
from veribench.benchmarks.samples.loading import load_samples
from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import SkipModel
from veribench.core.schema.quality import DataSet
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS, arrays_by_input, mark_filled_from_data
from veribench.utils.inputs.model_input import ModelInput

import numpy as np


def attach_data_files(data: DataSet | None, inputs: list[ModelInput]) -> list[ModelInput]:
    """Return the inputs, with a file of rows attached to each that an .npz fills, so that the data is what is timed."""
    if not data or not data.arrays:
        return inputs
    samples, arrays = load_samples(data), arrays_by_input(data, [str(item.name) for item in inputs])

    def with_file(item: ModelInput) -> ModelInput:
        array, axis = arrays[str(item.name)], item.batch_axis
        file = samples.file_of(array)
        if axis:
            rows = np.moveaxis(samples.arrays[array], 0, axis)
            file = cached_folder("data", [data.digest, array, axis], lambda to: np.save(to / "0.npy", rows)) / "0.npy"
        return item.with_changes(file=str(file), key=None)

    return [with_file(item) if item.name in arrays else item for item in mark_filled_from_data(data, inputs)]


def unfilled_inputs(data: DataSet, inputs: list[ModelInput]) -> list[str]:
    """Return the names of the inputs that neither the data nor the user fills."""
    if data.arrays:
        filled = set(arrays_by_input(data, [str(item.name) for item in inputs]))
    else:
        filled = set(TOKEN_INPUTS) if data.kind == "text" else {str(item.name) for item in image_inputs(inputs)}
    unfilled = (item for item in inputs if item.name not in filled and 0 not in (item.shape or []))
    return [str(item.name) for item in unfilled if item.values_from in ("noise", "guess")]


def image_inputs(inputs: Sequence[ModelInput]) -> list[ModelInput]:
    """Return the inputs that have the four axes of a batch of images."""
    return [item for item in inputs if len(item.shape or []) == 4]


def make_batch(encoded: Sequence[Arrays], inputs: Sequence[ModelInput], timed: Arrays, variable_length: bool) -> Arrays:
    """Stack encoded samples into a batch with the shapes and dtypes of the `timed` one, repeating them if need be.

    An input that the data lacks keeps its timed value. With `variable_length`, the samples keep their own size. Raise
    SkipModel if the data does not fit.
    """
    batch = dict(timed)
    for item in inputs:
        if item.name not in encoded[0]:
            continue
        name, axis = str(item.name), item.batch_axis
        example = timed[name]
        if len({row[name].shape for row in encoded}) > 1:
            raise SkipModel("its preprocessor makes images of several sizes, which fill no batch. Give --batch_size 1")
        if axis is None:
            rows = encoded[0][name][None] if example.ndim > encoded[0][name].ndim else encoded[0][name]
        else:
            rows = np.stack([encoded[row % len(encoded)][name] for row in range(example.shape[axis])], axis)
        if rows.size != example.size and not variable_length:
            raise SkipModel(f"the data gives {name} the shape {rows.shape}, and it is timed with {example.shape}")
        batch[name] = np.array(
            rows if variable_length else rows.reshape(example.shape),
            str if example.dtype.kind == "U" else example.dtype,
        )
        if example.dtype.kind in "biu":
            _require_exact_cast(name, rows, batch[name])
    return batch


def _require_exact_cast(name: str, given: np.ndarray, cast: np.ndarray) -> None:
    """Raise SkipModel if casting the data to an integer or boolean input has changed a value."""
    changed = given.ravel()[cast.ravel() != given.ravel()]
    if changed.size:
        raise SkipModel(f"the data gives {name} the value {changed[0]}, which its type {cast.dtype} cannot hold")


def without_padding(outputs: list[np.ndarray], encoded: Arrays, token_axes: list[list[int]] | None) -> list[np.ndarray]:
    """Return one sample's outputs without the positions of its padding, where they mean nothing.

    `token_axes` are each output's axes along the text. If they are unknown, a first axis of that length is taken.
    """
    mask = encoded.get(REAL_TOKENS)
    if mask is None:
        return outputs
    if token_axes is None:
        token_axes = [[0] if output.ndim > 1 and len(output) == len(mask) else [] for output in outputs]
    trimmed = list(outputs)
    for number, axes in enumerate(token_axes):
        for axis in axes:
            trimmed[number] = trimmed[number].compress(mask, axis)
    return trimmed
