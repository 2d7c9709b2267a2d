"""Without data, a lossy cell is compared with the original on many rows. One row would be a matter of luck."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from veribench.benchmarks.base.outputs import compress_output, row_hashes, split_by_sample
from veribench.benchmarks.base.state import Infer
from veribench.benchmarks.quality.score_files import ProgressCallback
from veribench.benchmarks.task import Task
from veribench.benchmarks.task.preparation import MAX_PARITY_SECONDS, MIN_PARITY_BATCHES
from veribench.core.analysis.quality.output_parts import (
    ROWS_TO_FIND_PARTS,
    STEADY_SHARE_OF_ONE_ON_NOISE,
    PartVariation,
    find_splits,
    split_into_parts,
)
from veribench.core.analysis.quality.row_errors import SMALLEST_VARIATION, zero_masked_values
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import Notice, WarningKind, kinds_of
from veribench.core.harness import Validator
from veribench.core.schema import Check
from veribench.core.schema.scores import OutputSplit, Scores, read_rows

import numpy as np

MAX_SHARE_PAST_THE_BOUND = 0.1  # of the rows
MIN_VALUES_IN_A_PART = 8


@dataclass(frozen=True)
class ParityResult:
    """The outcome of comparing a cell with stored outputs on many rows."""

    check: Check
    metrics: dict[str, float]
    worst_row_error: float
    warnings: list[Notice]

    def add_to(self, scores: Scores) -> None:
        """Add the check, the metrics and the warnings to the cell's scores."""
        scores.checks.append(self.check)
        scores.metrics |= self.metrics
        scores.warnings |= kinds_of(self.warnings)


def can_take_inputs(task: Task, file: str) -> bool:
    """Return whether the inputs stored in `file` have the shapes that the task's model takes."""
    return [array.shape for array in next(read_rows(file))] == [array.shape for array in task.inputs(1).values()]


def compare(task: Task, infer: Infer, file: str, name: str, bound: float, progress: ProgressCallback) -> ParityResult:
    """Compare the cell with the outputs in `file`: each output as a whole, and each part that has its own scale.

    `file` holds each batch's inputs and then its outputs, as preparation wrote them. `name` is the check's.
    """
    stored = (row for outputs in islice(read_rows(file), 1, None, 2) for row in _by_sample(task, outputs))
    splits = [] if task.has_independent_rows else find_splits(islice(stored, ROWS_TO_FIND_PARTS), MIN_VALUES_IN_A_PART)
    movement = PartVariation(splits, STEADY_SHARE_OF_ONE_ON_NOISE)
    rows = dict(_run_rows(task, infer, file, progress, splits, movement))
    actual, expected = (_stack_by_output([pair[side] for pair in rows.values()]) for side in (0, 1))
    is_uninformative = False
    if len(actual) == len(expected):
        # The parts follow the whole outputs. One that is nearly constant counts only within its whole.
        norms = movement.steady_norms()
        is_steady = [False] * (len(actual) - len(norms)) + [norm is not None for norm in norms]
        judged = [number for number in range(len(actual)) if not is_steady[number]]
        unsplit = [number for number in judged if number not in {split.output for split in splits}]
        is_uninformative = any(_error_exceeds_variation(actual[number], expected[number]) for number in unsplit)
        actual, expected = [actual[number] for number in judged], [expected[number] for number in judged]
    v = Validator(bound)
    v.expect_close(name, actual, expected)
    check, errors = v.checks[0], _row_errors(actual, expected, len(rows))
    past_bound = int((errors > bound).sum())
    check.detail = f"over {pluralize(len(rows), 'distinct row')}, {past_bound:,} past the bound: {check.detail}"
    check.passed &= past_bound <= MAX_SHARE_PAST_THE_BOUND * len(rows)
    warnings = []
    if check.passed and is_uninformative:
        detail = "an output's error is as large as its variation from row to row, so a constant would do as well"
        if task.has_independent_rows or task.second_random_batch():  # Made-up inputs may all get one answer.
            warnings.append(
                WarningKind.NOT_COMPARED.message(f"on {task.default_inputs_description}, {detail}. Give --data")
            )
        else:
            check.passed, check.detail = False, f"{check.detail}; but {detail}"
    return ParityResult(check, v.metrics | {"parity_rows": len(rows)}, float(errors.max()), warnings)


def _error_exceeds_variation(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether the expected output varies from row to row, but by no more than the error."""
    if expected.ndim != 2 or expected.dtype.kind != "f":
        return False
    a, b = zero_masked_values(actual), zero_masked_values(expected)
    error, variation, size = (np.sqrt(np.square(values).sum()) for values in (a - b, b - b.mean(axis=0), b))
    return bool(SMALLEST_VARIATION * size < variation <= error * (1 + SMALLEST_VARIATION))


def _by_sample(task: Task, outputs: list[np.ndarray]) -> list[list[np.ndarray]]:
    return split_by_sample(outputs, task.data.batch_size, task.batch_axis)


def _run_rows(
    task: Task, infer: Infer, file: str, progress: ProgressCallback, splits: list[OutputSplit], movement: PartVariation
) -> Iterator[tuple[bytes, list[list[np.ndarray]]]]:
    """Run the stored batches, and yield a hash of each row's inputs with its actual and expected outputs and parts."""
    names, batch_size, stored = list(task.inputs(1)), task.data.batch_size, read_rows(file)
    total, started = batch_size * (sum(1 for _ in read_rows(file)) // 2), time.monotonic()
    for number, (inputs, expected_batch) in enumerate(zip(stored, stored, strict=True)):
        if number >= MIN_PARITY_BATCHES and time.monotonic() - started > MAX_PARITY_SECONDS:
            return
        progress(number * batch_size, total)
        actual_batch = task.parity_outputs(infer(dict(zip(names, inputs, strict=True))))
        hashes = row_hashes(inputs, batch_size, task.batch_axis)
        rows = zip(hashes, _by_sample(task, actual_batch), _by_sample(task, expected_batch), strict=True)
        for row_hash, actual, expected in rows:
            expected_parts = split_into_parts(expected, splits)
            movement.add(expected_parts)
            pair = [*actual, *split_into_parts(actual, splits)], [*expected, *expected_parts]
            yield row_hash, [list(map(compress_output, side)) for side in pair]


def _stack_by_output(rows: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Return each output with its rows stacked. One whose size follows its input becomes one long vector."""
    if len(set(map(len, rows))) > 1:
        return [np.concatenate([output for row in rows for output in row])]
    return [
        np.stack(output) if len({row.size for row in output}) == 1 else np.concatenate(output)
        for output in zip(*rows, strict=True)
    ]


def _row_errors(actual: list[np.ndarray], expected: list[np.ndarray], count: int) -> np.ndarray:
    """Return each row's worst error, relative to its own size or a typical row's, whichever is larger."""
    errors = np.zeros(count)
    for a, b in zip(actual, expected, strict=False):
        if a.shape == b.shape and b.ndim == 2 and b.size and b.dtype.kind == "f":
            with np.errstate(all="ignore"):
                a, b = zero_masked_values(a), zero_masked_values(b)
                sizes = np.square(b).sum(axis=1)
                scales = np.maximum(sizes, max(sizes.mean(), 1e-12))
                errors = np.fmax(errors, np.sqrt(np.square(a - b).sum(axis=1) / scales))
    return errors
