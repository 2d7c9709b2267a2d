"""Trial calls of a user's own model, which show what its file and its inputs do not tell."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from veribench.benchmarks.base.outputs import by_sample
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.samples.reference_libraries import errors_by_sample
from veribench.benchmarks.workloads.unknown_answers import are_same
from veribench.core.common.cache import cached_folder
from veribench.core.common.precision import PRECISIONS
from veribench.utils.config import Loader, registry
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.workloads.forward import Forward


class Probe(TypedDict):
    mixes_rows: bool  # a row's answer depends on the other rows of its batch
    training_operators: list[str]  # such as dropout, where they run as in training
    token_axes: list[list[int]] | None  # of each output for one sample, those that run along the text


def can_be_probed(loader: Loader) -> bool:
    """A compiled package, or a file that only its own runtime reads, runs at just the shape that is timed."""
    return bool(loader.original) and not loader.is_sealed


def probe(task: "Forward", draw: Callable[[int], Arrays]) -> Probe:
    """`draw` gives the numbered batches of the cell's inputs. The findings are cached."""
    loader = registry().loaders[task.state["loader"]]
    if not can_be_probed(loader):
        return {"mixes_rows": False, "training_operators": [], "token_axes": None}

    def save(folder: Path) -> None:
        original, inputs = task.original_outputs(), draw(0)
        found: Probe = {
            "mixes_rows": _mixes_rows(task, original, inputs, draw(1)),
            "training_operators": _training_operators(original, inputs) if loader.is_torch else [],
            "token_axes": _token_axes(task, original, inputs),
        }
        (folder / "probe.json").write_text(json.dumps(found), "utf-8")

    folder = cached_folder("probes", [task.identity(), task.state["inputs"], task.state["inputs_digest"]], save)
    found: Probe = json.loads((folder / "probe.json").read_bytes())
    return found


def _mixes_rows(task: "Forward", original: Infer, inputs: Arrays, others: Arrays) -> bool:
    """Compare the last row's answer among copies of itself, and behind other rows."""
    size, axes = max(2, task.batch_size), {each.name: each.batch_axis for each in task.timed_inputs()}

    def behind(first: Arrays, places: list[int]) -> Arrays:
        return {
            name: rows
            if (axis := axes[name]) is None
            else np.concatenate([first[name].take(places, axis, mode="wrap"), rows.take([-1], axis)], axis)
            for name, rows in inputs.items()
        }

    with contextlib.suppress(Exception):  # a model that is timed at batch 1 need not take two rows
        alone, mixed = behind(inputs, [-1] * (size - 1)), behind(others, list(range(size - 1)))
        outputs = original(alone)
        if are_same(outputs, original(alone)):
            last_rows = (_last_row(each, size, task.batch_axis) for each in (original(mixed), outputs))
            return bool(errors_by_sample(*([row] for row in last_rows)).max() > PRECISIONS["fp32"].parity_bound)
    return False


def _last_row(outputs: list[np.ndarray], size: int, batch_axis: int) -> list[np.ndarray]:
    """An output without a batch axis, such as a list of all that was found, is left out."""
    return by_sample([each for each in outputs if size in each.shape], size, batch_axis)[-1]


def _training_operators(original: Infer, inputs: Arrays) -> list[str]:
    from veribench.core.worker.torch_counter import WorkCounter

    counter = WorkCounter()
    with contextlib.suppress(Exception), counter:  # it may run only on its GPU, and some operators cannot be watched
        original(inputs)
    return counter.ran().training_operators or []


def _token_axes(task: "Forward", original: Infer, inputs: Arrays) -> list[list[int]] | None:
    """Return None for a model that takes no text, or only one length of it."""
    shorter = {name: rows[..., :-1] if name in TOKEN_INPUTS else rows for name, rows in inputs.items()}
    if not inputs.keys() & set(TOKEN_INPUTS):
        return None
    try:
        whole, cut = (by_sample(original(each), task.batch_size, task.batch_axis)[0] for each in (inputs, shorter))
        return [
            [axis for axis in range(a.ndim) if a.shape[axis] == b.shape[axis] + 1]
            for a, b in zip(whole, cut, strict=True)
        ]
    except Exception:  # whatever the model's own code raises
        return None
