"""Scores and exports match the model as its own library runs it, from raw sample to answer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from export_helpers import card_of, run_the_card
from helpers import BRIEF, check, hub_model
from labelled_data import save_table

pytestmark = pytest.mark.model
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "query", "red", "green", "blue"]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS, count)) for count in (1, 3, 5, 9, 14, 20, 30, 45, 60, 90)]


def word_tokenizer(folder, **settings):
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(["[END]", "[UNK]", *WORDS])}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="[UNK]", **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def tiny_encoder(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = word_tokenizer(folder, pad_token="[END]", model_max_length=64)
    config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=64, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def by_the_card(folder, texts):
    """The card's first output, with the reader's own texts in place of the example."""
    card = Path(folder, "README.md")
    lines = card.read_text().splitlines()
    example = next(number for number, line in enumerate(lines) if line.startswith("    texts = "))
    card.write_text("\n".join([*lines[:example], f"    texts = {texts!r}", *lines[example + 1 :]]))
    return np.array(json.loads(run_the_card(folder, "print(outputs[0].tolist())")))


def test_a_rerankers_export_tells_the_query_from_the_passage(bench):
    from sentence_transformers import CrossEncoder

    pairs = [("Who wrote Hamlet?", passage) for passage in ("Shakespeare wrote Hamlet.", "Spiders have legs. " * 60)]
    wanted = CrossEncoder(str(hub_model(RERANKER)), device="cpu").predict(pairs)
    rows = [(question, passage, passage.startswith("Shakespeare")) for question, passage in pairs]
    save_table("val.csv", rows, ("question", "sentence", "label"))
    words = ["--model", RERANKER, "--framework", "onnx", "--batch_size", 1, "--seq_len", 16, "--data", "val.csv"]
    (result,) = bench(*words, "--export", "ship", *BRIEF).passed()
    assert result["metrics"]["accuracy_percent"] == 100
    assert "against CrossEncoder.predict" in card_of("ship")
    assert (by_the_card("ship", pairs).ravel(), wanted[0] > 5) == (pytest.approx(wanted, abs=1e-3), True)


def test_an_embedders_length_prompt_case_and_width_settings_are_scored_and_exported(bench):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer(tiny_encoder("bert"), max_seq_length=48), modules.Pooling(32, include_prompt=False)]
    prompt = {"prompts": {"query": "query red "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, truncate_dim=16, device="cpu", **prompt).save("mine", create_model_card=False)
    settings = Path("mine/sentence_bert_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": True}))
    texts = [text.title() for text in TEXTS]
    Path("lines.txt").write_text("\n".join(texts))
    words = ["--model", "mine", "--data", "lines.txt", "--seq_len", 8, "--batch_size", 2, *BRIEF]
    outcome = bench(*words, "--framework", "pytorch", "onnx", "--export", "ship")
    reference, converted = outcome.passed()
    assert "against SentenceTransformer.encode" in check(reference, "same_as_its_library")["detail"]
    assert (converted["quality"]["verdict"], converted["metrics"]["embedding_cosine_worst"] > 0.9999) == ("kept", True)
    assert "2 of 10 reach the model's own limit of 48 tokens" in outcome.out
    assert by_the_card("ship", texts) == pytest.approx(SentenceTransformer("mine").encode(texts), abs=1e-4)

    # A setting that only the library knows must stop the verdict and the export.
    unknown = {"processing_kwargs": {"text": {"max_length": 12}}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | unknown))
    assert "same_as_its_library" in bench(*words, "--framework", "pytorch").result["reason"]
    outcome = bench("--model", "mine", *words[4:], "--framework", "pytorch", "--export", "other")
    assert (outcome.code, Path("other").exists()) == (1, False)
    assert "the copy is wrong on a " in outcome.out
    bench("--model", "mine", "--framework", "pytorch", *BRIEF).passed()
    assert "without its pooling" in bench("--report", "last", "--export", "other").out


def test_a_guessed_pooling_is_not_scored_but_every_tokens_output_is(bench):
    Path("lines.txt").write_text("\n".join(TEXTS))
    words = ["--model", tiny_encoder("bert"), "--data", "lines.txt", "--framework", "onnx", "--batch_size", 3, *BRIEF]
    assert "or give --use-case forward" in bench(*words).result["reason"]
    (result,) = bench(*words, "--use-case", "forward", "--shape", "input_ids=B,8", "--export", "ship").passed()
    assert (result["quality"]["verdict"], result["metrics"]["row_error_worst"] < 1e-4) == ("kept", True)
    assert by_the_card("ship", TEXTS[-1:]).shape == (1, 64, 32)


def test_a_decoder_without_a_pad_token_is_scored_at_any_length_also_with_fixed_shapes(bench):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = word_tokenizer("gpt", eos_token="[END]", padding_side="left")
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2ForSequenceClassification(
        transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)
    ).eval()
    model.save_pretrained("gpt")
    with torch.no_grad():
        logits = np.stack([model(torch.tensor([tokenizer(text)["input_ids"][:64]])).logits[0] for text in TEXTS])
    Path("val.csv").write_text(
        "text,label\n" + "".join(f"{a},{b}\n" for a, b in zip(TEXTS, logits.argmax(1), strict=True))
    )
    Path("fixed.py").write_text(
        "import torch\nclass Traced:\n    def prepare(self, model):\n        return model\n"  # scored with fixed shapes
    )
    words = ["--model", "gpt", "--data", "val.csv", "--seq_len", 8, "--framework", "pytorch", *BRIEF]
    results = bench(*words, "--variant", "eager", "fixed.py:Traced", "--batch_size", 1, 3, "--export", "ship").passed()
    assert [each["metrics"]["accuracy_percent"] for each in results] == [100] * 4
    assert [each["quality"]["verdict"] for each in results] == ["reference"] * 2 + ["kept"] * 2
    shutil.copytree("gpt", "ship/gpt")
    assert by_the_card("ship", TEXTS) == pytest.approx(logits, abs=1e-4)
