"""Sets each sample's outputs in a cell beside the reference's, from the files that scoring left."""

import math
from collections.abc import Container, Iterator

from veribench.core.analysis.quality.measures import Pair
from veribench.core.analysis.quality.row_errors import RowErrors
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema.scores import Scores, Split, read_rows

import numpy as np


def paired_rows(own: Scores, reference: Scores, left_out: Container[int] = ()) -> Iterator[Pair]:
    """Yield a pair for each sample that both could read, except the rows whose numbers are `left_out`."""
    rows = zip(read_rows(own.file or ""), read_rows(reference.file or ""), strict=True)
    choices = [side.choice for side in (own, reference) if side.kind == "classes"]
    has_parts = own.splits == reference.splits and not {"embedding"} & {own.kind, reference.kind}
    splits = [split for split in own.splits if has_parts and split.output not in choices]
    for number, (got, wanted) in enumerate(rows):
        if not got or not wanted or number in left_out:
            continue
        ours = _outputs(got, own, splits, choices[0] if choices else 0)
        theirs = _outputs(wanted, reference, splits, choices[-1] if choices else 0)
        norms = {n: reference.steady_norms[part] for n, (_, part) in enumerate(theirs) if part is not None}
        steady_norms = {n: norm for n, norm in norms.items() if norm is not None}
        mark = own.marks[number] if own.marks else ""
        yield Pair(wanted[0], got[0], [each for each, _ in ours], [each for each, _ in theirs], steady_norms, mark)


def _outputs(
    row: list[np.ndarray], scores: Scores, splits: list[Split], choice: int
) -> list[tuple[np.ndarray, int | None]]:
    """Return a row's outputs with the choice first, and with its parts in place of each output in `splits`.

    A part comes with its number among all the stored parts. A lone score becomes the probabilities of two classes.
    """
    owners = [split.output for split in scores.splits for _ in range(split.count)]
    wholes, parts = row[1 : len(row) - len(owners)], row[len(row) - len(owners) :]
    if scores.lone_score:
        score = float(wholes[choice].item())
        second = score if scores.lone_score == "probability" else (1 + math.tanh(score / 2)) / 2
        wholes[choice] = np.array([1 - second, second])
    found: list[tuple[np.ndarray, int | None]] = []
    for number in sorted(range(len(wholes)), key=lambda number: number != choice):
        if any(split.output == number for split in splits):
            found += [(parts[part], part) for part, owner in enumerate(owners) if owner == number]
        else:
            found.append((wholes[number], None))
    return found


def agree_within_rounding(own: Scores, reference: Scores, is_lossy: bool) -> bool:
    """Return whether every output is within fp32's parity bound of the reference's, on every sample.

    A lossy model may well give the same few indices or words by chance, so it must show that in real numbers.
    """
    bound, errors, has_numbers = PRECISIONS["fp32"].parity_bound, RowErrors(), False
    for pair in paired_rows(own, reference):
        if [each.size for each in pair.got] != [each.size for each in pair.wanted]:
            return False
        if own.kind == "language":  # these are logarithms, whose difference is the perplexity's relative error
            return bool(np.abs(pair.got[0] - pair.wanted[0]).max() <= bound)
        has_numbers |= any(each.dtype.kind == "f" and each.size for each in pair.wanted)
        if is_lossy and own.kind == "classes" and pair.wanted[0].size > 1:
            # An offset that all the classes share chooses none of them, and would hide any error.
            offset = pair.wanted[0].max()
            pair.got[0], pair.wanted[0] = pair.got[0] - offset, pair.wanted[0] - offset
        errors.add(pair.got, pair.wanted, pair.steady_norms)
    return (has_numbers or not is_lossy) and bool(errors.by_row().max() <= bound)
