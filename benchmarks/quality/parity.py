"""Without data, a lossy cell is compared with the original on many rows. One row would be a matter of luck."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from veribench.benchmarks.base.outputs import by_sample, folded
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.quality.passes import Tell
from veribench.core.analysis.quality.output_parts import (
    ROWS_TO_FIND_PARTS,
    STEADY_SHARE_OF_ONE_ON_NOISE,
    Movement,
    find_splits,
    parts_of,
)
from veribench.core.analysis.quality.row_errors import SMALLEST_VARIATION, unmasked
from veribench.core.common.formatting import counted
from veribench.core.common.notices import Caution, Notice, kinds_of
from veribench.core.harness import Validator
from veribench.core.schema import Check
from veribench.core.schema.scores import Scores, Split, read_rows, write_row

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.workloads.task import Task

MADE_UP_ROWS = 64
GIVEN_ROWS = 1024
MOST_BYTES = 400_000_000
MOST_SECONDS = 5  # for the original, and again for the cell
FEWEST_BATCHES = 2  # however long they take
SHARE_PAST_THE_BOUND = 0.1
FEWEST_VALUES_OF_A_PART = 8


def save_many_rows(task: "Task", file: Path) -> None:
    """For each batch: its inputs, and then the original's outputs."""
    original, seen, spent = task.original_outputs(), set[bytes](), 0.0
    with file.open("wb") as opened:
        for number, inputs in enumerate(task.many_inputs()):
            if (rows := set(_fingerprints(task, inputs))) <= seen:
                return
            seen |= rows
            started = time.monotonic()
            write_row(opened, list(inputs.values()))
            write_row(opened, task.for_parity(original(inputs)))
            spent += time.monotonic() - started
            if number + 1 >= FEWEST_BATCHES and (spent > MOST_SECONDS or opened.tell() > MOST_BYTES):
                return


def _fingerprints(task: "Task", inputs: Arrays) -> list[bytes]:
    rows = _by_sample(task, list(inputs.values()))
    return [hashlib.sha256(b"".join(each.tobytes() for each in row)).digest() for row in rows]


@dataclass(frozen=True)
class Parity:
    check: Check
    metrics: dict[str, float]
    worst_row: float
    warnings: list[Notice]

    def add_to(self, scores: Scores) -> None:
        scores.checks.append(self.check)
        scores.metrics |= self.metrics
        scores.warnings |= kinds_of(self.warnings)


def takes_these(task: "Task", file: str) -> bool:
    return [each.shape for each in next(read_rows(file))] == [each.shape for each in task.inputs(1).values()]


def compare(task: "Task", infer: Infer, file: str, name: str, bound: float, tell: Tell) -> Parity:
    """Compare the cell with the outputs in `file`: each output as a whole, and each part that has its own scale."""
    stored = (row for outputs in islice(read_rows(file), 1, None, 2) for row in _by_sample(task, outputs))
    splits = [] if task.by_rows else find_splits(islice(stored, ROWS_TO_FIND_PARTS), FEWEST_VALUES_OF_A_PART)
    movement = Movement(splits, STEADY_SHARE_OF_ONE_ON_NOISE)
    rows = dict(_rows(task, infer, file, tell, splits, movement))
    got, wanted = (_by_output([pair[side] for pair in rows.values()]) for side in (0, 1))
    # The parts follow the whole outputs. One that is nearly constant counts only within its whole.
    steady = [False] * (len(got) - len(norms := movement.steady_norms())) + [norm is not None for norm in norms]
    judged = [number for number, is_steady in enumerate(steady[: len(got)]) if not is_steady]
    varying = [number for number in judged if number not in {split.output for split in splits}]
    is_drowned = any(_drowns_the_variation(got[n], wanted[n]) for n in varying if len(got) == len(wanted))
    if len(got) == len(wanted):
        got, wanted = ([side[number] for number in judged] for side in (got, wanted))
    v = Validator(bound)
    v.expect_close(name, got, wanted)
    check, errors = v.checks[0], _row_errors(got, wanted, len(rows))
    past = int((errors > bound).sum())
    check.detail = f"over {counted(len(rows), 'distinct row')}, {past:,} past the bound: {check.detail}"
    check.passed &= past <= SHARE_PAST_THE_BOUND * len(rows)
    warnings = []
    if check.passed and is_drowned:
        detail = "an output's error is as large as its variation from row to row, so a constant would do as well"
        if task.by_rows or task.other_noise():  # a sound model may answer all stand-ins alike
            warnings.append(Caution.NOT_COMPARED.saying(f"on {task.stand_ins}, {detail}. Give --data"))
        else:
            check.passed, check.detail = False, f"{check.detail}; but {detail}"
    return Parity(check, v.metrics | {"parity_rows": len(rows)}, float(errors.max()), warnings)


def _drowns_the_variation(got: np.ndarray, wanted: np.ndarray) -> bool:
    if wanted.ndim != 2 or wanted.dtype.kind != "f":
        return False
    a, b = unmasked(got), unmasked(wanted)
    error, variation, size = (np.sqrt(np.square(each).sum()) for each in (a - b, b - b.mean(axis=0), b))
    return bool(SMALLEST_VARIATION * size < variation <= error * (1 + SMALLEST_VARIATION))


def _by_sample(task: "Task", outputs: list[np.ndarray]) -> list[list[np.ndarray]]:
    return by_sample(outputs, task.scored_batch_size, task.batch_axis)


def _rows(
    task: "Task", infer: Infer, file: str, tell: Tell, splits: list[Split], movement: Movement
) -> Iterator[tuple[bytes, list[list[np.ndarray]]]]:
    names, size, stored = list(task.inputs(1)), task.scored_batch_size, read_rows(file)
    total, started = size * (sum(1 for _ in read_rows(file)) // 2), time.monotonic()
    for number, (given, wanted) in enumerate(zip(stored, stored, strict=True)):
        if number >= FEWEST_BATCHES and time.monotonic() - started > MOST_SECONDS:
            return
        tell(number * size, total)
        inputs = dict(zip(names, given, strict=True))
        both = (_by_sample(task, outputs) for outputs in (task.for_parity(infer(inputs)), wanted))
        for fingerprint, ours, theirs in zip(_fingerprints(task, inputs), *both, strict=True):
            movement.add(their_parts := parts_of(theirs, splits))
            pair = [*ours, *parts_of(ours, splits)], [*theirs, *their_parts]
            yield fingerprint, [list(map(folded, row)) for row in pair]


def _by_output(rows: list[list[np.ndarray]]) -> list[np.ndarray]:
    """An output whose size follows its input is one long row."""
    if len(set(map(len, rows))) > 1:
        return [np.concatenate([each for row in rows for each in row])]
    outputs = zip(*rows, strict=True)
    return [np.stack(each) if len({row.size for row in each}) == 1 else np.concatenate(each) for each in outputs]


def _row_errors(got: list[np.ndarray], wanted: list[np.ndarray], count: int) -> np.ndarray:
    """Each row's, against its own size or a typical row's, whichever is larger."""
    errors = np.zeros(count)
    for a, b in zip(got, wanted, strict=False):
        if a.shape == b.shape and b.ndim == 2 and b.size and b.dtype.kind == "f":
            with np.errstate(all="ignore"):
                a, b = unmasked(a), unmasked(b)
                sizes = np.square(b).sum(axis=1)
                errors = np.fmax(
                    errors, np.sqrt(np.square(a - b).sum(axis=1) / np.maximum(sizes, max(sizes.mean(), 1e-12)))
                )
    return errors
