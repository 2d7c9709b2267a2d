"""Sentence embeddings with MiniLM, against what sentence-transformers computes."""

from pathlib import Path

from veribench.core.schema import Spec

import numpy as np
import pytest

import labelled_data
from export_helpers import assert_portable, run_the_card, shapes_of
from helpers import BRIEF, CPU, MINILM, check, hub_model, shuffled_copy


@pytest.mark.model
def test_embeddings_pass_on_three_runtimes_and_shuffled_weights_fail(bench):
    hub_model(MINILM)
    words = ["--use-case", "embedding", "--seq_len", 24, "--batch_size", 5, *CPU]
    results = bench("--model", MINILM, "--framework", "pytorch", "onnx", "openvino", *words).passed()
    assert [(r["check_level"], r["inputs"][0]["shape"]) for r in results] == [("known_answer", [5, 24])] * 3
    assert not any("guessed pooling" in result["warning_kinds"].values() for result in results)
    broken = bench("--model", shuffled_copy(hub_model(MINILM)), "--framework", "pytorch", *words).result
    assert not check(broken, "known_answer")["passed"]


@pytest.mark.model
@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_pooling_matches_sentence_transformers(mode):
    from veribench.benchmarks.workloads.embedding import Embedding
    from veribench.utils.models.lookup import resolve

    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as models

    steps = [models.Transformer(str(hub_model(MINILM))), models.Pooling(384, mode), models.Dense(384, 8)]
    theirs = SentenceTransformer(modules=[*steps, *([models.Normalize()] if mode == "max" else [])], device="cpu")
    theirs.save("mine", create_model_card=False)
    task = Embedding(Spec(), {"seq_len": 16}, {})
    task.state = task.fetch(resolve("mine", "embedding", "none")[0])
    sentences = ["Short.", "A longer one, so that the first is padded."]
    tokens = theirs.tokenizer(sentences, padding=True, return_tensors="pt")
    ours = task.module()(tokens["input_ids"], tokens["attention_mask"])
    assert torch.allclose(ours, theirs.encode(sentences, convert_to_tensor=True), atol=1e-5)


@pytest.mark.model
def test_minilm_keeps_its_cosine_in_dynamic_int8_and_exports_with_a_dynamic_length(bench, private_cache):
    import onnx
    from sentence_transformers import SentenceTransformer

    texts = [text for text, _ in labelled_data.reviews()[::20]]
    Path("lines.txt").write_text("\n".join(texts))
    words = ["--model", MINILM, "--data", "lines.txt", "--precision", "int8_dynamic", "--batch_size", 1, *BRIEF]
    for result in bench(*words, "--framework", "pytorch", "onnx", "--max-quality-loss", 5).passed():
        assert (result["use_case"], result["quality"]["verdict"]) == ("embedding", "kept")
        assert result["metrics"]["embedding_cosine"] >= 0.98
    (result,) = bench(*words, "--framework", "onnx", "--max-quality-loss", 5, "--export", "ship").passed()
    graph = onnx.load("ship/model.onnx").graph
    tokens = [1, "sequence"]  # dynamic int8 keeps the batch size at which it was scored
    assert shapes_of([*graph.input, *graph.output]) == {
        "input_ids": tokens,
        "attention_mask": tokens,
        "embedding": ["batch", 384],
    }
    assert_portable("ship", private_cache, hub_model(MINILM))

    np.save("wanted.npy", SentenceTransformer(str(hub_model(MINILM))).encode(texts))
    then = f"""
import numpy as np
tokenizer = AutoTokenizer.from_pretrained(".")
rows = [tokenizer([text], truncation=True, return_tensors="np") for text in {texts!r}]
got = np.concatenate([run({{name: row[name] for name in inputs}})[0] for row in rows])
print((got * np.load("../wanted.npy")).sum(1).mean())
"""
    assert result["metrics"]["embedding_cosine"] == pytest.approx(float(run_the_card("ship", then)), abs=5e-4)


@pytest.mark.model
def test_a_hub_file_is_scored_through_its_repositorys_tokenizer(bench):
    Path("lines.txt").write_text("\n".join(text for text, _ in labelled_data.reviews()[::100]))
    files = [f"Xenova/all-MiniLM-L6-v2/onnx/{name}.onnx" for name in ("model", "model_quantized")]
    results = bench("--model", files[1], "--reference", files[0], "--data", "lines.txt", *BRIEF).results
    assert [result["model"] for result in results] == files
    assert 0.01 < results[1]["metrics"]["row_error_median"] < results[1]["metrics"]["row_error_worst"] < 1
