"""Throughput on texts of mixed lengths, as a ratio to a bare loop that takes turns with Veribench in one process.

    python tests/speed/own_inputs.py

One bare loop runs the batches that Veribench times, and another runs every batch of the file. Both use only
sentence-transformers and its tokenizer. The texts are one to eight of the VADER paper's review sentences.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.schema.scores import ROWS, read_rows
from veribench.core.worker.round import RoundInProgress

import torch
from sentence_transformers import SentenceTransformer

from helpers import MINILM, plan
from labelled_data import reviews, save_table

TEXTS = 2000
TURNS = 16


def mixed_texts():
    rng, sentences = random.Random(0), [sentence for sentence, _ in reviews()]
    return [" ".join(rng.choices(sentences, k=rng.choice([1, 1, 1, 2, 2, 3, 8]))) for _ in range(TEXTS)]


def every_batch(model, texts, size, batching):
    def tokens(batch):
        return dict(model.tokenizer(batch, padding=True, truncation=True, max_length=256, return_tensors="pt"))

    if batching == "sorted":
        texts = sorted(texts, key=lambda text: tokens([text])["input_ids"].shape[1])
    return [tokens(texts[start : start + size]) for start in range(0, len(texts), size)]


@torch.inference_mode()
def bare_seconds(model, batches):
    started = time.perf_counter()
    for batch in batches:
        model(dict(batch))
    return time.perf_counter() - started


def compare(model, texts, cell):
    spec = cell.spec
    prepared = TorchHarness(spec, argparse.Namespace()).prepare()
    # The file may end with the largest batch, which runs once for its memory and is not timed.
    rows = list(read_rows(Path(prepared["timed_texts"]) / ROWS))[: prepared["batch_choice"]["timed"]]
    same = [{"input_ids": torch.tensor(row[0]), "attention_mask": torch.tensor(row[1])} for row in rows]
    every = every_batch(model, texts, spec.batch_size, spec.batching)
    round_ = RoundInProgress(TorchHarness(spec, argparse.Namespace(), prepared))
    round_.load()
    round_.warm_up()
    bare_seconds(model, same)
    same_s = every_s = 0
    for turn in range(TURNS):
        round_.time_slice(turn, TURNS)
        same_s += bare_seconds(model, same[turn * len(same) // TURNS : (turn + 1) * len(same) // TURNS])
        every_s += bare_seconds(model, every[turn::TURNS])
    metrics = assemble_result(cell, [round_.finish()]).metrics
    speed = metrics["throughput"]
    return (
        f"{speed:.1f} texts/s with {metrics['padding_percent']:.0f}% padding; "
        f"{speed * same_s / (len(same) * spec.batch_size):.3f} of a bare loop over the same batches, "
        f"{speed * every_s / len(texts):.3f} of one over the whole file"
    )


if __name__ == "__main__":
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    texts, model = mixed_texts(), SentenceTransformer(MINILM, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        data = save_table(Path(folder, "texts.csv"), [[text] for text in texts], ["text"])
        flags = f"--model {MINILM} --data {data} --framework pytorch --batch_size 1 16 --batching arrival sorted"
        for cell in plan(flags).cells:
            outcome = compare(model, texts, cell)
            print(f"batch {cell.spec.batch_size}, {cell.spec.batching}: {outcome} (target 0.9 to 1.1)", flush=True)
