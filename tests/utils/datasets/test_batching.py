"""How the user's texts or clips are batched, which batches are timed, and which cells time them."""

from pathlib import Path

from veribench.benchmarks.samples.batch_choice import choose_batches
from veribench.core.common.errors import UsageError
from veribench.core.schema import Spec
from veribench.utils.datasets.batching import make_batches, representative_batches, timed_batch_count

import numpy as np
import pytest

from helpers import MINILM, plan
from labelled_data import drawn, save_table


@pytest.mark.parametrize(
    ("batching", "numbers", "padded"),
    [("arrival", [[7, 3], [5, 1], [9, 7]], [80, 60, 40]), ("sorted", [[1, 7], [7, 9], [5, 3]], [20, 40, 80])],
)
def test_batches_follow_the_data_or_the_lengths_and_the_first_samples_fill_the_last(batching, numbers, padded):
    batches = make_batches({7: 10, 3: 40, 5: 30, 1: 5, 9: 20}, Spec(batch_size=2, batching=batching))
    assert ([batch.numbers for batch in batches], [batch.padded_size for batch in batches]) == (numbers, padded)
    assert sum(batch.real_size for batch in batches) == 115


@pytest.mark.parametrize("batching", ["arrival", "sorted"])
@pytest.mark.parametrize("size", [1, 8, 16, 32, 64])
def test_the_timed_batches_have_the_mean_size_and_the_padding_of_them_all(size, batching):
    spec = Spec(batch_size=size, batching=batching)
    for seed in range(20):
        lengths = np.random.default_rng(seed).lognormal(np.log(31), 0.9, 2000).clip(3, 512).astype(int)
        batches = make_batches(dict(enumerate(lengths.tolist())), spec)
        chosen = representative_batches(batches, timed_batch_count(spec, 256, len(batches)))
        assert len({tuple(batch.numbers) for batch in chosen}) == len(chosen) <= 64
        for field in ("padded_size", "real_size"):
            timed, every = (np.mean([getattr(batch, field) for batch in side]) for side in (chosen, batches))
            assert timed == pytest.approx(every, rel=0.05)


@pytest.mark.parametrize("batching", ["arrival", "sorted"])
@pytest.mark.parametrize("size", [1, 16, 32])
def test_rare_long_samples_count_in_the_speed_and_the_largest_batch_is_run(size, batching):
    spec = Spec(use_case="embedding", batch_size=size, batching=batching)
    for seed in range(10):
        random = np.random.default_rng(seed)
        lengths = dict(enumerate(np.where(random.random(2000) < 0.01, 512, random.integers(8, 25, 2000)).tolist()))
        batches, choice = choose_batches(lengths, spec, int)
        every = np.mean([batch.padded_size for batch in make_batches(lengths, spec)])
        assert np.mean([batch.padded_size for batch in batches[: choice["timed"]]]) == pytest.approx(every, rel=0.03)
    batches, choice = choose_batches(lengths, spec.model_copy(update={"rate": 0.1}), int)
    assert (choice["timed"], max(batch.padded_size for batch in batches)) == (4, 512 * size)


def test_few_samples_are_all_timed_and_a_budget_or_a_slow_rate_changes_the_count():
    def count(available, **fields):
        return timed_batch_count(Spec(**fields), 256, available)

    assert [count(90), count(2000), count(125, batch_size=16), count(2, batch_size=512)] == [90, 64, 16, 2]
    assert count(125, batch_size=16, budget={"latency_p95_ms": 9}) == 59
    assert [count(2000, rate=rate) for rate in (0.1, 1, 30)] == [4, 20, 64]


def test_the_order_of_the_data_is_kept_beside_a_draw_that_ignores_it():
    texts = [[f"text {number}"] for number in range(50)]
    (first, rows), (second, _) = (drawn(save_table("t.csv", each, ["text"]), 20) for each in (texts, texts[::-1]))
    assert (first.digest == second.digest, first.sequence_digest == second.sequence_digest) == (True, False)
    numbers = [int(row.text.split()[1]) for row in sorted(rows, key=lambda row: row.order)]
    assert numbers == sorted(numbers) != [int(row.text.split()[1]) for row in rows]


def test_batching_is_an_axis_of_the_cells_that_time_the_data():
    Path("t.txt").write_text("one text\nanother text\n")

    def endings(flags):
        cells = plan(f"--model {MINILM} --use-case embedding --framework onnx --batch_size 8 {flags}").cells
        return [(cell.id.partition("/cpu/")[2], cell.spec.batching) for cell in cells]

    assert endings("--data t.txt") == [("b8", "arrival")]
    assert endings("--data t.txt --batching arrival sorted") == [("b8", "arrival"), ("b8/batching=sorted", "sorted")]
    assert endings("--data t.txt --seq_len 32") == [("b8/seq_len=32", None)]
    for flags in ("--batching sorted", "--data t.txt --seq_len 32 --batching sorted"):
        with pytest.raises(UsageError, match=r"--batching applies to no cell.*needs texts or audio as --data"):
            endings(flags)
    with pytest.raises(UsageError, match=r"padding_percent applies to no cell.*texts or clips of --data"):
        endings("--budget padding_percent=20")
