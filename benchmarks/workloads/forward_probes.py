"""Trial calls of the user's model, which show what its file and its inputs do not."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from veribench.benchmarks.base.outputs import are_identical, split_by_sample
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.samples.reference_libraries import errors_by_sample
from veribench.benchmarks.task import Task
from veribench.core.common.cache import cached_folder
from veribench.core.common.precision import PRECISIONS
from veribench.utils.config import Loader, registry
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS

import numpy as np


class Probe(TypedDict):
    """What the trial calls showed."""

    mixes_rows: bool  # a row's answer depends on the other rows of its batch
    training_operators: list[str]  # the operators that run as in training, such as dropout
    token_axes: list[list[int]] | None  # for each output of one sample, the axes that run along the text


def can_be_probed(loader: Loader) -> bool:
    """Return whether this loader's models can be tried at other shapes than the timed one.

    A compiled package cannot, nor can a file that only its own runtime reads.
    """
    return bool(loader.original) and not loader.is_sealed


def probe_model(task: Task, generate_batch: Callable[[int], Arrays]) -> Probe:
    """Try the original model on the batches that `generate_batch` gives by number. The findings are cached."""
    loader = registry().loaders[task.state["loader"]]
    if not can_be_probed(loader):
        return {"mixes_rows": False, "training_operators": [], "token_axes": None}

    def save(folder: Path) -> None:
        original, inputs = task.reference.load_original(), generate_batch(0)
        probe: Probe = {
            "mixes_rows": _mixes_rows(task, original, inputs, generate_batch(1)),
            "training_operators": _training_operators(original, inputs) if loader.is_torch else [],
            "token_axes": _token_axes(task, original, inputs),
        }
        (folder / "probe.json").write_text(json.dumps(probe), "utf-8")

    folder = cached_folder("probes", [task.identity(), task.state["inputs"], task.state["inputs_digest"]], save)
    probe: Probe = json.loads((folder / "probe.json").read_bytes())
    return probe


def _mixes_rows(task: Task, original: Infer, inputs: Arrays, others: Arrays) -> bool:
    """Return whether the last row's answer differs between a batch of its own copies and a batch of other rows."""
    size, axes = max(2, task.batch_size), {item.name: item.batch_axis for item in task.timed_inputs()}

    def last_row_after(source: Arrays, indices: list[int]) -> Arrays:
        batch = dict(inputs)
        for name, rows in inputs.items():
            axis = axes[name]
            if axis is not None:
                leading = source[name].take(indices, axis, mode="wrap")
                batch[name] = np.concatenate([leading, rows.take([-1], axis)], axis)
        return batch

    with contextlib.suppress(Exception):  # A model that is timed at batch 1 need not take two rows.
        copies, mixed = last_row_after(inputs, [-1] * (size - 1)), last_row_after(others, list(range(size - 1)))
        outputs = original(copies)
        if are_identical(outputs, original(copies)):
            actual, expected = (_last_row(batch, size, task.batch_axis) for batch in (original(mixed), outputs))
            return bool(errors_by_sample([actual], [expected]).max() > PRECISIONS["fp32"].parity_bound)
    return False


def _last_row(outputs: list[np.ndarray], size: int, batch_axis: int) -> list[np.ndarray]:
    """Return the last sample's outputs. One without a batch axis, such as a list of all detections, is left out."""
    return split_by_sample([output for output in outputs if size in output.shape], size, batch_axis)[-1]


def _training_operators(original: Infer, inputs: Arrays) -> list[str]:
    """Return the names of the operators that a torch model runs in training mode."""
    from veribench.core.worker.torch_counter import WorkCounter

    counter = WorkCounter()
    with contextlib.suppress(Exception), counter:  # It may run only on its GPU, and some operators cannot be traced.
        original(inputs)
    return counter.ran().training_operators or []


def _token_axes(task: Task, original: Infer, inputs: Arrays) -> list[list[int]] | None:
    """Return each output's axes that shrink with the text, or None if the model takes no text or only one length."""
    if not inputs.keys() & set(TOKEN_INPUTS):
        return None
    shorter = {name: rows[..., :-1] if name in TOKEN_INPUTS else rows for name, rows in inputs.items()}
    try:
        full, short = (
            split_by_sample(original(batch), task.batch_size, task.batch_axis)[0] for batch in (inputs, shorter)
        )
        return [
            [axis for axis in range(a.ndim) if a.shape[axis] == b.shape[axis] + 1]
            for a, b in zip(full, short, strict=True)
        ]
    except Exception:  # The model's own code may raise anything.
        return None
