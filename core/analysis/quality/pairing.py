"""Pairs each sample's outputs in a cell with the reference's, from the files that scoring wrote."""

import math
from collections.abc import Container, Iterator

from veribench.core.analysis.quality.measures import SamplePair
from veribench.core.analysis.quality.row_errors import RowErrors
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema.scores import OutputSplit, Scores, read_rows

import numpy as np


def paired_rows(candidate: Scores, reference: Scores, left_out: Container[int] = ()) -> Iterator[SamplePair]:
    """Yield a pair for each sample that both could read, except the rows whose numbers are `left_out`."""
    rows = zip(read_rows(candidate.file or ""), read_rows(reference.file or ""), strict=True)
    choices = [side.choice for side in (candidate, reference) if side.kind == "classes"]
    has_parts = candidate.splits == reference.splits and not {"embedding"} & {candidate.kind, reference.kind}
    splits = [split for split in candidate.splits if has_parts and split.output not in choices]
    for number, (row, reference_row) in enumerate(rows):
        if not row or not reference_row or number in left_out:
            continue
        actual = _arrange_outputs(row, candidate, splits, choices[0] if choices else 0)
        expected = _arrange_outputs(reference_row, reference, splits, choices[-1] if choices else 0)
        norms = {index: reference.steady_norms[part] for index, (_, part) in enumerate(expected) if part is not None}
        steady_norms = {index: norm for index, norm in norms.items() if norm is not None}
        sample_hash = candidate.sample_hashes[number] if candidate.sample_hashes else ""
        yield SamplePair(
            reference_row[0],
            row[0],
            [output for output, _ in actual],
            [output for output, _ in expected],
            steady_norms,
            sample_hash,
            number,
        )


def _arrange_outputs(
    row: list[np.ndarray], scores: Scores, splits: list[OutputSplit], choice: int
) -> list[tuple[np.ndarray, int | None]]:
    """Return a row's outputs with the choice first, and with its parts in place of each output in `splits`.

    A part comes with its number among all the stored parts. A lone score becomes the probabilities of two classes.
    """
    owners = [split.output for split in scores.splits for _ in range(split.count)]
    wholes, parts = row[1 : len(row) - len(owners)], row[len(row) - len(owners) :]
    if scores.binary_score_kind:
        score = float(wholes[choice].item())
        second = score if scores.binary_score_kind == "probability" else (1 + math.tanh(score / 2)) / 2
        wholes[choice] = np.array([1 - second, second])
    outputs: list[tuple[np.ndarray, int | None]] = []
    for number in sorted(range(len(wholes)), key=lambda number: number != choice):
        if any(split.output == number for split in splits):
            outputs += [(parts[part], part) for part, owner in enumerate(owners) if owner == number]
        else:
            outputs.append((wholes[number], None))
    return outputs


def agree_within_rounding(candidate: Scores, reference: Scores, is_lossy: bool) -> bool:
    """Return whether every output is within fp32's parity bound of the reference's, on every sample.

    A lossy model may well give the same few indices or words by chance, so it must show that in real numbers.
    """
    bound, errors, has_numbers = PRECISIONS["fp32"].parity_bound, RowErrors(), False
    for pair in paired_rows(candidate, reference):
        if candidate.kind == "detection":  # Rounding reorders the faint boxes, and decides which of them survive NMS.
            del pair.actual[1:], pair.expected[1:]
        if [output.size for output in pair.actual] != [output.size for output in pair.expected]:
            return False
        if candidate.kind == "language":  # these are logarithms, whose difference is the perplexity's relative error
            return bool(np.abs(pair.actual[0] - pair.expected[0]).max() <= bound)
        has_numbers |= any(output.dtype.kind == "f" and output.size for output in pair.expected)
        if is_lossy and candidate.kind == "classes" and pair.expected[0].size > 1:
            # An offset that all the classes share chooses none of them, and would hide any error.
            offset = pair.expected[0].max()
            pair.actual[0], pair.expected[0] = pair.actual[0] - offset, pair.expected[0] - offset
        errors.add(pair.actual, pair.expected, pair.steady_norms)
    return (has_numbers or not is_lossy) and bool(errors.by_row().max() <= bound)
