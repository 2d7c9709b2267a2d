"""Ranking passages with a cross-encoder and with an embedding model, against their library and scikit-learn."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import labelled_data
from export_helpers import card_of, run_the_card
from helpers import CPU, MINILM, check, hub_model, shuffled_copy

pytestmark = pytest.mark.model

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES, PASSAGES = 6, 5


@pytest.fixture
def table():
    """Each query is one word of its first passage. The other grades are random, so that NDCG is far from 1."""
    rng, sentences = random.Random(0), [text for text, _ in labelled_data.reviews() if 8 < len(text.split()) < 25]
    rows = []
    for _ in range(QUERIES):
        passages = rng.sample(sentences, PASSAGES)
        query = max(passages[0].split(), key=len)
        rows += [(query, passage, 3 if passage == passages[0] else rng.randrange(3)) for passage in passages]
    labelled_data.save_table("q.csv", rng.sample(rows, len(rows)), ["query", "passage", "relevance"])
    return rows


def ndcg_by_hand(table, scores):
    from sklearn.metrics import ndcg_score

    return ndcg_score(*(np.reshape(each, (QUERIES, PASSAGES)) for each in ([row[2] for row in table], scores)), k=10)


def test_a_cross_encoder_ranks_alike_on_three_runtimes_and_is_timed_on_its_pairs(bench, table):
    from sentence_transformers import CrossEncoder

    library, pairs = CrossEncoder(str(hub_model(RERANKER)), device="cpu"), [row[:2] for row in table]
    tokens = [len(ids) for ids in library.tokenizer(pairs)["input_ids"]]
    words = ["--model", RERANKER, "--data", "q.csv", "--batch_size", 6, "--batching", "sorted", *CPU]
    results = bench(*words, "--framework", "pytorch", "onnx", "openvino", "--export", "ship").passed()
    longest = sorted(tokens)[5::6]
    for result in results:
        metrics, timed = result["metrics"], result["inputs"][0]
        assert (result["use_case"], check(result, "known_answer")["detail"][-6:]) == ("reranking", "6 of 6")
        assert metrics["ndcg_at_10"] == pytest.approx(ndcg_by_hand(table, library.predict(pairs)), abs=1e-9)
        assert (timed["smallest_shape"], timed["shape"]) == ([6, longest[0]], [6, longest[-1]])
        assert metrics["padding_percent"] == pytest.approx(100 - 100 * sum(tokens) / (6 * sum(longest)))
        seconds = sum(result["rounds"][0]["samples_ms"]) / 1000
        assert (metrics["throughput"], metrics["input_tokens_per_sec"]) == pytest.approx(
            (30 / seconds, sum(tokens) / seconds)
        )
    assert [result["quality"]["verdict"] for result in results] == ["reference", "kept", "kept"]
    assert all(check(result, "parity_on_a_timed_batch")["passed"] for result in results[1:])
    assert len({result["workload"] for result in results}) == 1
    assert "sorted by length" in card_of("ship")
    score = float(run_the_card("ship", "print(outputs[0].item())"))
    assert score == pytest.approx(library.predict([("Your first text.", "Your second text.")])[0], abs=1e-3)


def test_shuffled_weights_miss_the_known_answer(bench):
    words = ["--use-case", "reranking", "--framework", "pytorch", "--seq_len", 32, "--batch_size", 9, *CPU]
    result = bench("--model", shuffled_copy(hub_model(RERANKER)), *words).result
    assert (result["status"], check(result, "known_answer")["passed"]) == ("FAIL", False)
    assert (result["inputs"][0]["shape"], "batches" in result) == ([9, 32], False)


def test_an_embedding_model_is_scored_on_the_same_table_with_its_prompts(bench, table):
    from sentence_transformers import SentenceTransformer

    shutil.copytree(hub_model(MINILM), "mine")
    prompts = {"query": "Find the review that mentions: ", "document": "A customer wrote: "}
    Path("mine/config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    library, (queries, passages, _) = SentenceTransformer("mine", device="cpu"), zip(*table, strict=True)
    scores = library.similarity_pairwise(library.encode_query(queries), library.encode_document(passages))
    words = ["--framework", "pytorch", "--precision", "fp32", "int8_dynamic", "--batch_size", 1, *CPU]
    exact, quantized = bench("--model", "mine", "--data", "q.csv", *words).passed()
    assert exact["metrics"]["ndcg_at_10"] == pytest.approx(ndcg_by_hand(table, scores), abs=1e-9)
    assert (quantized["quality"]["measure"], quantized["quality"]["samples"]) == ("ndcg_at_10", QUERIES)
    assert {"top_hit_agreement_percent", "embedding_cosine"} <= quantized["metrics"].keys()
    assert exact["batches"]["timed"] == len({*queries, *passages})
