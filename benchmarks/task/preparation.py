"""The work that a task needs once for each cell. It runs in a process of its own, and is cached by content.

Preparing may use torch. The state that it leaves is all that a round needs, so a round on another runtime imports none.
"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.outputs import row_hashes
from veribench.benchmarks.base.state import State, read_facts
from veribench.benchmarks.samples.encoders import TextEncoder, read_batches
from veribench.benchmarks.task.reference import CHUNK_ROWS
from veribench.benchmarks.task.task import Task
from veribench.benchmarks.task.timed_texts import prepare_timed_texts
from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import MachineError
from veribench.core.common.files import digest
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import ROWS, write_row
from veribench.utils.config import ModelInfo
from veribench.utils.models.class_names import model_class_names

# The limits on comparing a lossy cell with the original on many rows.
MAX_PARITY_BYTES = 400_000_000
MAX_PARITY_SECONDS = 5  # for the original, and again for the cell
MIN_PARITY_BATCHES = 2  # however long they take


def prepare_task(task: Task, model: ModelInfo) -> State:
    """Fetch the model, store its inputs, reference outputs and calibration data, and return the filled `task.state`."""
    spec = task.spec
    task.state = {"loader": model.loader}
    task.state |= task.fetch(model)
    task.params = task.params | task.state.get("params", {}) | spec.params
    if spec.weights == "random":
        file = cached_folder("random", task.identity(), partial(_save_random_weights, task)) / "weights.pt"
        task.state["random"] = str(file)
        task.state |= describe_files([file])
    key: list[Any] = [task.identity(), task.state.get("inputs_digest")]
    _prepare_reference(task, key)
    if spec.variant != "eager":
        from veribench.benchmarks.base.variants import make_variant

        task.state["changes_weights"] = bool(getattr(make_variant(spec), "changes_weights", False))
    task.state["was_quantized"] = spec.precision_info.is_quantized and task.needs_conversion
    task.state["is_lossy"] = task.is_lossy and spec.mode == "inference"
    task.state["mixes_rows"] = task.data.may_mix_rows and task.batch_size > 1
    if spec.batching and spec.data:
        task.state |= prepare_timed_texts(task, spec.data, key)
    key.append(task.data.batch_size)
    if model.classes and (spec.data or not task.has_independent_rows):
        task.state["classes"] = model_class_names(model)
    if not spec.data and (task.is_lossy or spec.reference) and task.reference.has_parity_batches:
        folder = cached_folder("many_rows", key, lambda target: _save_parity_batches(task, target / ROWS))
        task.state["many_rows"] = str(folder / ROWS)
    if spec.precision_info.needs_calibration and task.needs_conversion:
        _prepare_calibration(task, key)
    return task.state


def _prepare_reference(task: Task, key: list[Any]) -> None:
    """Store the timed inputs and the original's outputs. A cell that needs neither survives an unusable cache."""
    reference = task.reference
    try:
        folder = cached_folder("references", [*key, reference.row_count], lambda to: reference.compute().save(to))
    except MachineError:
        if reference.is_needed:
            raise
    else:
        task.state["reference"] = str(folder)
        task.state |= read_facts(folder)


def _save_parity_batches(task: Task, file: Path) -> None:
    """Write each batch's inputs and then the original's outputs, until the rows repeat or a limit is reached."""
    original, batch_size = task.reference.load_original(), task.data.batch_size
    seen: set[bytes] = set()
    spent_s = 0.0
    with file.open("wb") as opened:
        for count, inputs in enumerate(task.reference.parity_batches(batch_size), start=1):
            hashes = set(row_hashes(list(inputs.values()), batch_size, task.batch_axis))
            if hashes <= seen:
                return
            seen |= hashes
            started = time.monotonic()
            write_row(opened, list(inputs.values()))
            write_row(opened, task.parity_outputs(original(inputs)))
            spent_s += time.monotonic() - started
            if count >= MIN_PARITY_BATCHES and (spent_s > MAX_PARITY_SECONDS or opened.tell() > MAX_PARITY_BYTES):
                return


def _prepare_calibration(task: Task, key: list[Any]) -> None:
    """Store the batches that calibrate static int8: from the user's data, or else from the built-in inputs."""
    if data := task.spec.calibration:
        task.require_no_assumptions(task.spec.data or data)
        key = [*key, data.digest, task.state.get("preprocessor_digest")]
        folder = cached_folder("calibration", key, lambda target: _save_user_calibration(task, data, target / ROWS))
        task.state["calibration_rows"] = str(folder / ROWS)
        task.state["inputs_digest"] = digest(key)  # This is in the cache key of every conversion.
    elif task.has_independent_rows:
        task.state["calibration"] = str(cached_folder("calibration", key, task.reference.save_calibration))


def _save_user_calibration(task: Task, data: DataSet, file: Path) -> None:
    """Write the user's data as batches of inputs. Texts get the length that is timed, which every runtime takes."""
    samples = task.data.load_samples(data)
    encoder = task.data.encoder(samples)
    if isinstance(encoder, TextEncoder):
        length = task.inputs(1)[task.variable_length_input].shape[-1]
        encoder = encoder.truncated_to(length)
    with file.open("wb") as opened:
        for batch in read_batches(samples, encoder, range(len(samples.rows)), task.data.batch_size):
            encoded = encoder.encode_batch(list(batch.values()), lambda _: length)
            write_row(opened, list(task.data.make_batch(encoded).values()))


def _save_random_weights(task: Task, folder: Path) -> None:
    """Save seeded random weights, so that every process and runtime gets the same model."""
    import torch

    torch.manual_seed(0)
    module = task.checked_build().eval()
    inputs, _ = task.checked_inputs(module, CHUNK_ROWS)
    with torch.no_grad():
        _rescale_random_weights(module, [torch.from_numpy(rows) for rows in inputs.values()])
    torch.save(module.state_dict(), folder / "weights.pt")


def _rescale_random_weights(module: Any, inputs: Sequence[Any]) -> None:
    """Adjust a freshly initialised network so that its outputs are well above zero.

    As torchvision initialises them, vit_b_16 outputs exactly 0 and mobilenet_v2 about 4e-9. Parity with such a
    reference proves nothing.
    """
    from torch.nn.modules.batchnorm import _BatchNorm

    for name, parameter in module.named_parameters():
        if parameter.abs().max() < 1e-4 and "bias" not in name:  # heads, and the scales of residual branches
            if parameter.squeeze().dim() > 1:
                parameter.normal_(std=0.02)
            else:
                parameter.fill_(0.1)
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    hooks = [layer.register_forward_pre_hook(_scale_to_unit) for layer in norms]
    module(*inputs)
    for hook in hooks:
        hook.remove()


def _scale_to_unit(norm: Any, inputs: tuple[Any, ...]) -> None:
    """Set a batch norm's variance so that its output has unit scale.

    Its mean is left alone. Subtracting that too makes a deep random network chaotic, and it would then magnify
    rounding until neither fp16 nor bf16 could pass parity.
    """
    if norm.running_var is not None:
        norm.running_var.fill_(inputs[0].square().mean().item())
