"""The part of a task that runs the original model, to get the outputs that a cell must match."""

from collections.abc import Iterator
from pathlib import Path

from veribench.benchmarks.base.state import Arrays, Infer, Reference
from veribench.benchmarks.task.model import CALIBRATION_ROWS, TaskModel
from veribench.core.worker.arrays import arrays

import numpy as np

MAX_DISTINCT_ROWS = 64  # a larger batch repeats its rows, which bounds the cost of the reference
CHUNK_ROWS = 8  # the original model is run on this many rows at a time
GENERATED_ROWS = 64  # without data, a lossy cell is compared with the original on this many rows
MAX_GENERATED_BYTES = 100_000_000
CALIBRATION_FILE = "rows.npz"
CALIBRATION_BATCH_SIZE = 4


class TaskReference:
    """The original fp32 model, and the built-in inputs that it is run on.

    It serves every task whose rows are independent, by `build` and `make_inputs`, so few workloads need a subclass.
    """

    def __init__(self, task: TaskModel) -> None:
        self.task = task

    @property
    def is_needed(self) -> bool:
        """Return whether the cell is compared with the original. If not, it can run without the cache."""
        return True

    @property
    def row_count(self) -> int:
        """Return the number of distinct rows that are prepared for the timed batch and the answer check."""
        return max(self.task.min_rows, min(self.task.batch_size, MAX_DISTINCT_ROWS))

    def compute(self) -> Reference:
        """Make the timed inputs, and return them with the original model's outputs."""
        import torch

        module = self.task.shared_module()
        inputs, facts = self.task.checked_inputs(module, self.row_count)
        chunks = zip(*(torch.from_numpy(rows).split(CHUNK_ROWS) for rows in inputs.values()), strict=True)
        with torch.no_grad():
            outputs = [arrays(module(*chunk)) for chunk in chunks]
        facts["parameters"] = sum(parameter.numel() for parameter in module.parameters())
        return Reference(inputs, list(map(np.concatenate, zip(*outputs, strict=True))), facts)

    def load_original(self) -> Infer:
        """Return a function that runs the original model on a batch of inputs."""
        import torch

        module = self.task.shared_module()
        return torch.no_grad()(lambda inputs: arrays(module(*map(torch.from_numpy, inputs.values()))))

    @property
    def has_parity_batches(self) -> bool:
        """Return whether `parity_batches` can be used to judge a lossy cell that has no data."""
        return self.task.spec.mode == "inference"

    def parity_batches(self, batch_size: int) -> Iterator[Arrays]:
        """Yield batches with many distinct rows: the first timed row, and then rows that calibration does not use."""
        row_bytes = sum(rows.nbytes for rows in self.task.inputs(1).values())
        count = max(2, min(GENERATED_ROWS, MAX_GENERATED_BYTES // row_bytes))
        inputs, _ = self.task.checked_inputs(self.task.shared_module(), CALIBRATION_ROWS + count)
        order = [0, *range(CALIBRATION_ROWS + 1, CALIBRATION_ROWS + count)]
        for start in range(0, count, batch_size):
            indices = np.take(order, range(start, start + batch_size), mode="wrap")
            yield {name: rows[indices] for name, rows in inputs.items()}

    def save_calibration(self, folder: Path) -> None:
        """Save the built-in calibration rows. Row 0 is left out, since the known answer is checked on it."""
        inputs, _ = self.task.checked_inputs(self.task.shared_module(), CALIBRATION_ROWS + 1)
        later_rows = {name: rows[1:] for name, rows in inputs.items()}
        np.savez(folder / CALIBRATION_FILE, **later_rows)  # type: ignore[arg-type]

    def calibration_batches(self) -> Iterator[Arrays]:
        """Yield the batches that calibrate static int8 when the user gives no data."""
        with np.load(Path(self.task.state["calibration"]) / CALIBRATION_FILE) as stored:
            inputs = dict(stored)
        for start in range(0, CALIBRATION_ROWS, CALIBRATION_BATCH_SIZE):
            yield {name: rows[start : start + CALIBRATION_BATCH_SIZE] for name, rows in inputs.items()}
