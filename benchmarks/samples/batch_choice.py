"""What every harness that times the user's texts or clips shares: its choice of batches, and the figures of a pass."""

from collections.abc import Callable, Mapping, Sequence

from veribench.benchmarks.base.state import BatchChoice
from veribench.core.analysis.metrics.definitions import EACH_PASS, figure_for
from veribench.core.schema import Figure, Spec
from veribench.utils.config import registry
from veribench.utils.datasets.batching import Batch, make_batches, representative_batches, timed_batch_count


def choose_batches(
    lengths: Mapping[int, int], spec: Spec, padded_length: Callable[[int], int]
) -> tuple[list[Batch], BatchChoice]:
    """Return the batches that the cell runs, and the facts about them. `make_batches` has the arguments.

    The timed batches come first. The largest of all follows if none of them is as large, since it sets the peak memory.
    """
    batches = make_batches(lengths, spec, padded_length)
    count = timed_batch_count(spec, registry().workloads[spec.use_case].timed_samples, len(batches))
    timed = representative_batches(batches, count, may_add=not spec.rate)  # A paced cell reports no throughput.
    largest = max([*timed, *batches], key=lambda batch: batch.padded_size)
    return timed if largest in timed else [*timed, largest], _describe_choice(timed, len(batches))


def _describe_choice(batches: Sequence[Batch], available: int) -> BatchChoice:
    real, padded = sum(batch.real_size for batch in batches), sum(batch.padded_size for batch in batches)
    by_size = sorted(range(len(batches)), key=lambda index: batches[index].padded_size)
    return {
        "timed": len(batches),
        "available": available,
        "typical": by_size[len(batches) // 2],
        "mean_real_size": real / len(batches),
        "padding_percent": 100 * (1 - real / padded),
    }


def figure_over_passes(name: str, amount_per_batch: float) -> Figure:
    """Return the figure of a rate that is the total amount in a pass over the batches, divided by its total time."""
    return figure_for(name, amount_per_batch).model_copy(update={"series": EACH_PASS})


def work_of_batches(spec: Spec, choice: BatchChoice) -> list[object]:
    """Return what identifies the timed batches in the workload digest.

    It rests on the raw samples and not on their tokens, so that the gate notices a tokenizer that makes more work.
    """
    return [spec.data and spec.data.sequence_digest, spec.batching, choice["timed"]]
