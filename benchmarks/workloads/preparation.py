"""The work that a task needs once, done in a child of its own and cached by content."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.state import Arrays, Reference, read_facts
from veribench.benchmarks.quality import on_data, parity
from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import MachineTrouble
from veribench.core.common.files import digest
from veribench.core.schema.scores import ROWS
from veribench.core.worker.arrays import arrays
from veribench.utils.config import ModelInfo
from veribench.utils.models.class_names import classes_of

import numpy as np
import torch
from torch import nn

# MERGED: Makes a freshly initialised network give a real signal.
# MERGED: As torchvision initialises them, vit_b_16 outputs exactly 0 and mobilenet_v2 about 4e-9, and parity
# MERGED: with such a reference proves nothing.


@torch.no_grad()
def give_signal(module: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if parameter.abs().max() < 1e-4 and "bias" not in name:  # heads, and the scales of residual branches
            if parameter.squeeze().dim() > 1:
                parameter.normal_(std=0.02)
            else:
                parameter.fill_(0.1)
    norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    hooks = [layer.register_forward_pre_hook(_scale_to_unit) for layer in norms]
    module(*inputs)
    for hook in hooks:
        hook.remove()


def _scale_to_unit(norm: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    # Scale only. Subtracting the mean too makes a deep random network chaotic, so that it would
    # magnify rounding until no half type could pass parity.
    if isinstance(norm.running_var, torch.Tensor):
        norm.running_var.fill_(inputs[0].square().mean().item())


if TYPE_CHECKING:
    from veribench.benchmarks.workloads.task import Task

# Larger batches repeat their rows, which bounds the cost of the reference.
DISTINCT_ROWS = 64
REFERENCE_CHUNK = 8
CALIBRATION_ROWS = 16
MOST_MADE_UP_BYTES = 100_000_000

_last_built: dict[str, Any] = {}


def prepare(task: "Task", model: ModelInfo) -> None:
    """Fills `task.state`."""
    task.state = {"loader": model.loader}
    task.state |= task.fetch(model)
    task.params = task.params | task.state.get("params", {}) | task.spec.params
    if task.spec.weights == "random":
        file = cached_folder("random", task.identity(), partial(_save_random_weights, task)) / "weights.pt"
        task.state["random"] = str(file)
        task.state |= describe_files([file])
    key: list[Any] = [task.identity(), task.state.get("inputs_digest")]
    try:
        folder = cached_folder("references", [*key, _rows(task)], lambda target: task.reference().save(target))
    except MachineTrouble:
        if task.needs_a_reference:
            raise
    else:
        task.state["reference"] = str(folder)
        task.state |= read_facts(folder)
    if task.spec.variant != "eager":
        from veribench.benchmarks.base.variants import variant_of

        task.state["changes_weights"] = bool(getattr(variant_of(task.spec), "changes_weights", False))
    task.state["is_lossy"] = task.is_lossy and task.spec.mode == "inference"
    task.state["mixes_rows"] = task.may_mix_rows and task.batch_size > 1
    key.append(task.scored_batch_size)
    if model.classes and (task.spec.data or not task.by_rows):
        task.state["classes"] = classes_of(model)
    if not task.spec.data and (task.is_lossy or task.spec.reference) and task.has_many_rows:
        folder = cached_folder("many_rows", key, lambda target: parity.save_many_rows(task, target / ROWS))
        task.state["many_rows"] = str(folder / ROWS)
    if task.spec.precision == "int8" and task.converts:
        _prepare_calibration(task, key)


def _prepare_calibration(task: "Task", key: list[Any]) -> None:
    if data := task.spec.calibration:
        task.refuse_guesses(task.spec.data or data)
        key = [*key, data.digest, task.state.get("preprocessor_digest")]
        folder = cached_folder("calibration", key, lambda target: on_data.save_calibration(task, data, target / ROWS))
        task.state["calibration_rows"] = str(folder / ROWS)
        task.state["inputs_digest"] = digest(key)  # which is in the key of every conversion
    elif task.by_rows:
        task.state["calibration"] = str(cached_folder("calibration", key, partial(_save_calibration, task)))


def shared_module(task: "Task") -> Any:
    key = json.dumps(task.identity())
    if key not in _last_built:
        _last_built.clear()
        _last_built[key] = task.module()
    return _last_built[key]


def reference_by_rows(task: "Task") -> Reference:
    import torch

    module = task.shared_module()
    inputs, facts = task.make_inputs(module, _rows(task))
    chunks = zip(*(torch.from_numpy(rows).split(REFERENCE_CHUNK) for rows in inputs.values()), strict=True)
    with torch.no_grad():
        outputs = [arrays(module(*chunk)) for chunk in chunks]
    facts["parameters"] = sum(parameter.numel() for parameter in module.parameters())
    return Reference(inputs, list(map(np.concatenate, zip(*outputs, strict=True))), facts)


def calibration_by_rows(task: "Task") -> Iterator[Arrays]:
    with np.load(Path(task.state["calibration"]) / "rows.npz") as stored:
        rows = dict(stored)
    for start in range(0, CALIBRATION_ROWS, 4):
        yield {name: array[start : start + 4] for name, array in rows.items()}


def many_by_rows(task: "Task") -> Iterator[Arrays]:
    """The first row, and then others than those that calibrate."""
    row_bytes = sum(rows.nbytes for rows in task.inputs(1).values())
    count = max(2, min(parity.MADE_UP_ROWS, MOST_MADE_UP_BYTES // row_bytes))
    inputs, _ = task.make_inputs(task.shared_module(), CALIBRATION_ROWS + count)
    order, size = [0, *range(CALIBRATION_ROWS + 1, CALIBRATION_ROWS + count)], task.scored_batch_size
    for start in range(0, count, size):
        chosen = np.take(order, range(start, start + size), mode="wrap")
        yield {name: rows[chosen] for name, rows in inputs.items()}


def original_by_rows(task: "Task") -> Callable[[Arrays], list[np.ndarray]]:
    import torch

    module = task.shared_module()
    return torch.no_grad()(lambda inputs: arrays(module(*map(torch.from_numpy, inputs.values()))))


def _rows(task: "Task") -> int:
    return max(task.fewest_rows, min(task.batch_size, DISTINCT_ROWS))


def _save_calibration(task: "Task", folder: Path) -> None:
    # Not row 0, the one that the known answer is checked on.
    inputs, _ = task.make_inputs(task.shared_module(), CALIBRATION_ROWS + 1)
    np.savez(folder / "rows.npz", **{name: rows[1:] for name, rows in inputs.items()})  # type: ignore[arg-type]


def _save_random_weights(task: "Task", folder: Path) -> None:

    import torch

    torch.manual_seed(0)
    module = task.build().eval()
    inputs, _ = task.make_inputs(module, REFERENCE_CHUNK)
    give_signal(module, [torch.from_numpy(rows) for rows in inputs.values()])
    torch.save(module.state_dict(), folder / "weights.pt")
