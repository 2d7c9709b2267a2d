"""Groups the user's texts or audio clips into batches, and chooses the batches that a round times.

Timing every batch in every round would take too long. So a round times a few, which are chosen to have the same
lengths and the same share of padding as all of them.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.metrics.budgets import samples_for_percentiles
from veribench.core.schema import Spec

MIN_TIMED_BATCHES = {"arrival": 8, "sorted": 16}  # Sorted batches differ more, and the longest may be far longer.
MAX_TIMED_BATCHES = 64
SIZE_TOLERANCE = 0.03  # how far the mean size of the timed batches may be from that of all the batches
TRIAL_SHARE, MIN_TRIAL_BATCHES = 0.3, 3  # a trial of --tune times fewer
MIN_PACED_BATCHES = 4
PACED_PASS_S = 20  # with a slow --rate, fewer batches are timed, so that a pass takes about this long


@dataclass(frozen=True)
class Batch:
    """The samples of one batch by their numbers, and its size in tokens or audio frames."""

    numbers: list[int]
    real_size: int
    padded_size: int


def make_batches(lengths: Mapping[int, int], spec: Spec, padded_length: Callable[[int], int] = int) -> list[Batch]:
    """Return the batches of all the samples, in the order of `spec.batching`.

    `lengths` has each sample's length by its number, in the data's order. `padded_length` gives the length that a batch
    is padded to, from its longest sample. The first samples are used again to fill the last batch, since in a stream of
    requests every batch is full.
    """
    size = spec.batch_size or 1
    numbers = list(itertools.islice(itertools.cycle(lengths), len(lengths) + -len(lengths) % size))
    if spec.batching == "sorted":
        numbers.sort(key=lengths.__getitem__)
    batches = []
    for start in range(0, len(numbers), size):
        members = numbers[start : start + size]
        own_lengths = [lengths[number] for number in members]
        batches.append(Batch(members, sum(own_lengths), size * padded_length(max(own_lengths))))
    return batches


def timed_batch_count(spec: Spec, timed_samples: int, available: int) -> int:
    """Return how many of the `available` batches a pass times, for a workload that aims at `timed_samples` samples.

    A budget on a tail percentile gets as many different batches as that percentile needs samples.
    """
    count = min(
        MAX_TIMED_BATCHES, max(MIN_TIMED_BATCHES[spec.batching or "arrival"], timed_samples // (spec.batch_size or 1))
    )
    if spec.is_trial:
        count = max(MIN_TRIAL_BATCHES, round(TRIAL_SHARE * count))
    if available <= 1.5 * count:  # So few leave no good choice, and cost little more.
        count = available
    if spec.rate:
        count = min(count, max(MIN_PACED_BATCHES, round(spec.rate * PACED_PASS_S)))
    return min(available, max(count, samples_for_percentiles(spec)))


def representative_batches(batches: Sequence[Batch], count: int, may_add: bool = True) -> list[Batch]:
    """Return `count` of the batches to stand for them all.

    With `may_add`, return as many more as it takes to match their mean size, which a few very long samples can raise.
    """
    mean_sizes = _mean_sizes(batches)
    while True:
        chosen = _stratified_batches(batches, count)
        error = max(abs(own / every - 1) for own, every in zip(_mean_sizes(chosen), mean_sizes, strict=True))
        if error <= SIZE_TOLERANCE or not may_add:
            return chosen
        count = min(len(batches), count + 1 + count // 20)


def _mean_sizes(batches: Sequence[Batch]) -> tuple[float, float]:
    """Return the mean padded size and the mean real size."""
    return fmean(batch.padded_size for batch in batches), fmean(batch.real_size for batch in batches)


def _stratified_batches(batches: Sequence[Batch], count: int) -> list[Batch]:
    """Return `count` of the batches, in their order, whose sizes are distributed as those of them all.

    The batches are ranked by size and divided into `count` strata. For each stratum, the batch is taken, from it or
    from a neighbour, that keeps the padded and the real size of the choice nearest to their share of the totals so far.
    """
    ranked = sorted(range(len(batches)), key=lambda index: (-batches[index].padded_size, -batches[index].real_size))
    sizes = [(batches[index].padded_size, batches[index].real_size) for index in ranked]
    mean_padded, mean_real = _mean_sizes(batches)
    width, chosen = len(batches) / count, set[int]()
    padded_owed = real_owed = 0.0
    for stratum in range(count):
        start, end = stratum * width, (stratum + 1) * width
        for rank in range(int(start), min(len(sizes), int(end) + 1)):  # A batch may lie partly in two strata.
            weight = (min(end, rank + 1) - max(start, rank)) / width
            padded_owed, real_owed = padded_owed + weight * sizes[rank][0], real_owed + weight * sizes[rank][1]
        nearby = set(range(max(0, round(start - width)), min(len(sizes), round(end + width))))
        errors = {
            rank: ((sizes[rank][0] - padded_owed) / mean_padded) ** 2 + ((sizes[rank][1] - real_owed) / mean_real) ** 2
            for rank in sorted(nearby - chosen or set(range(len(sizes))) - chosen)
        }
        best = min(errors, key=errors.__getitem__)
        padded_owed, real_owed = padded_owed - sizes[best][0], real_owed - sizes[best][1]
        chosen.add(best)
    return [batches[index] for index in sorted(ranked[rank] for rank in chosen)]
