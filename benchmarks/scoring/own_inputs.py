"""The user's data as the inputs of a model that Veribench knows nothing else about."""

from collections.abc import Iterator, Sequence

from veribench.benchmarks.scoring.encoders import REAL_TOKENS
from veribench.benchmarks.scoring.samples import samples_of
from veribench.benchmarks.tasks.state import Arrays
from veribench.core.cache import cached_folder
from veribench.core.errors import Unavailable
from veribench.core.notices import Caution, Notice
from veribench.core.quality import DataSet
from veribench.utils.catalog.data_inputs import arrays_by_input, filled_by
from veribench.utils.catalog.model_input import ModelInput

import numpy as np

NARROW_INTEGERS = ("uint8", "int8", "uint16", "int16")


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


def unscaled(data: DataSet | None, inputs: list[ModelInput]) -> Iterator[Notice]:
    """Narrow integers are pixels or sound, which a model that takes floats mostly wants scaled."""
    if not data or not data.arrays:
        return
    arrays = arrays_by_input(data, [str(each.name) for each in inputs])
    for each in (each for each in inputs if each.name in arrays and "float" in (each.dtype or "")):
        if (held := data.arrays[arrays[str(each.name)]].dtype) in NARROW_INTEGERS:
            detail = f"{data.name} holds {held}, which {each.name} gets unscaled. Save the floats that it expects"
            yield Caution.GUESSED_PREPROCESSING.saying(detail)


def batch_of(encoded: Sequence[Arrays], inputs: Sequence[ModelInput], timed: Arrays) -> Arrays:
    """Too few samples are repeated. An input that the data lacks is as it is timed."""
    batch = dict(timed)
    for each in (each for each in inputs if each.name in encoded[0]):
        name, axis = str(each.name), each.batch_axis
        like, is_text = timed[name], REAL_TOKENS in encoded[0]
        if axis is None:
            rows = encoded[0][name][None] if like.ndim > encoded[0][name].ndim else encoded[0][name]
        else:
            rows = np.stack([encoded[row % len(encoded)][name] for row in range(like.shape[axis])], axis)
        if rows.size != like.size and not is_text:
            raise Unavailable(f"the data gives {name} the shape {rows.shape}, and it is timed with {like.shape}")
        batch[name] = np.array(
            rows if is_text else rows.reshape(like.shape), str if like.dtype.kind == "U" else like.dtype
        )
        if like.dtype.kind in "biu" and (changed := rows.ravel()[batch[name].ravel() != rows.ravel()]).size:
            raise Unavailable(f"the data gives {name} the value {changed[0]}, which its type {like.dtype} cannot hold")
    return batch


def without_padding(outputs: list[np.ndarray], encoded: Arrays) -> list[np.ndarray]:
    """Of one sample. What a model makes of padding means nothing."""
    real = encoded.get(REAL_TOKENS)
    return [each[real] if real is not None and each.ndim > 1 and len(each) == len(real) else each for each in outputs]
