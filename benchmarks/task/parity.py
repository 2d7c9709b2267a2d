"""The parity check of every round: the outputs for the timed batch must be close to the original model's."""

from veribench.benchmarks.base.state import OUTPUTS_FILE
from veribench.benchmarks.task.model import TaskModel
from veribench.core.analysis.quality.output_parts import large_enough_parts
from veribench.core.common.precision import PRECISIONS
from veribench.core.harness import Validator
from veribench.core.worker.checks import ROW_ALLOWANCE

import numpy as np


def parity_bound(task: TaskModel) -> float:
    """Return the largest relative error against the original model that the cell may have."""
    is_coarse = task.changes_weights or task.spec.precision == "native"
    precision = "int8" if is_coarse else task.spec.compute_precision
    return task.spec.parity_bound or PRECISIONS[precision].parity_bound


def arrays_to_compare(
    task: TaskModel, actual: list[np.ndarray], expected: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the actual and the expected arrays that a parity check of one batch compares.

    For a user's model, the parts of each output follow the whole outputs, so that a large part cannot hide an error
    in a small one. A lossy cell's parts are judged by scoring instead.
    """
    actual, expected = task.parity_outputs(actual), task.parity_outputs(expected)
    if task.has_independent_rows or task.is_lossy:
        return actual, expected
    actual_parts, expected_parts = large_enough_parts(actual, expected)
    return [*actual, *actual_parts], [*expected, *expected_parts]


def check_parity(task: TaskModel, outputs: list[np.ndarray], v: Validator) -> None:
    """Add the check that compares the timed batch's outputs with the original model's."""
    actual, expected = arrays_to_compare(task, outputs, task.read_prepared(OUTPUTS_FILE, task.batch_size))
    bound = parity_bound(task) if task.changes_weights else v.parity_bound
    # Once scoring has judged the cell, this check only guards against a round that differs from what was scored.
    is_exact = (task.spec.variant, task.spec.compute_precision) == ("eager", "fp32")
    scored_bound = 0 if is_exact else ROW_ALLOWANCE * (task.state.get("scored_error") or 0)
    v.expect_close("parity", actual, expected, max(bound, scored_bound))
    if scored_bound > bound:
        v.checks[-1].level = "finite"
    elif task.runs_unchanged and task.spec.device == "cpu":
        v.checks[-1].level = "finite"
        v.checks[-1].detail += "; against itself, which does not prove it right"
