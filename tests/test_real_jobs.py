"""Embeddings, speech recognition and encoder-decoders, each of which shuffled weights must fail."""

import shutil
from pathlib import Path

from veribench.core.analysis.quality.text_matching import word_errors
from veribench.core.common.errors import UsageError
from veribench.core.schema import Spec

import pytest

from helpers import BRIEF, check, hub_model, plan

CPU = ["--device", "cpu", *BRIEF]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
model = pytest.mark.model


def shuffled(folder, name="shuffled"):
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(folder, name)
    torch.manual_seed(0)
    weights = load_file(file := f"{name}/model.safetensors")
    save_file({key: t.flatten()[torch.randperm(t.numel())].reshape(t.shape) for key, t in weights.items()}, file)
    return name


@model
def test_embeddings_on_three_runtimes(bench):
    hub_model(MINILM)
    words = ["--use-case", "embedding", "--seq_len", 24, "--batch_size", 5, *CPU]
    results = bench("--model", MINILM, "--framework", "pytorch", "onnx", "openvino", *words).passed()
    assert [(r["check_level"], r["inputs"][0]["shape"]) for r in results] == [("known_answer", [5, 24])] * 3
    assert not any("guessed pooling" in result["warning_kinds"].values() for result in results)
    broken = bench("--model", shuffled(hub_model(MINILM)), "--framework", "pytorch", *words).result
    assert not check(broken, "known_answer")["passed"]


@model
@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_pooling_is_that_of_sentence_transformers(mode):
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


@model
@pytest.mark.parametrize("repo", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech_is_transcribed(bench, repo):
    broken = Path(shuffled(hub_model(repo)))
    if "whisper" in repo:  # or it would babble for hundreds of tokens
        settings = broken / "generation_config.json"
        settings.write_text(settings.read_text().replace('"max_length": 448', '"max_length": 30'))
    good, bad = bench("--model", repo, broken, "--use-case", "speech_recognition", *CPU).results
    assert (good["status"], good["headline"]["name"]) == ("PASS", "audio_seconds_per_sec")
    assert "rather selfish" in check(good, "known_answer")["detail"].lower()
    assert good["metrics"]["audio_seconds_per_sec"] == pytest.approx(5300 / good["metrics"]["latency_mean_ms"])
    assert not check(bad, "known_answer")["passed"]


@model
def test_an_encoder_decoder_generates(bench):
    words = ["--use-case", "text_generation", "--prompt_tokens", 24, "--max_tokens", 8, *CPU]
    good, bad = bench("--model", "google-t5/t5-small", shuffled(hub_model("google-t5/t5-small")), *words).results
    assert (good["status"], good["metrics"]["prompt_tokens"], good["metrics"]["generated_tokens"]) == ("PASS", 24, 8)
    assert not check(bad, "follows_its_source")["passed"]


@model
@pytest.mark.parametrize(
    ("repo", "job"),
    [(MINILM, "embedding"), ("openai/whisper-tiny", "speech_recognition"), ("google-t5/t5-small", "text_generation")],
)
def test_a_bare_id_is_one_forward_pass_and_names_the_real_job(repo, job):
    hub_model(repo)
    (cell,) = plan(["--model", repo]).cells
    assert (cell.spec.use_case, f"--use-case {job}" in cell.warnings[0]) == ("forward", True)
    assert plan(["--model", repo, "--use-case", "forward"]).cells[0].warnings == []
    with pytest.raises(UsageError, match="needs a model of images"):
        plan(["--model", repo, "--use-case", "classification"])


@pytest.mark.parametrize(
    ("heard", "errors"),
    [("Ill-disposed, isn\u2019t HE?", 0), ("ill disposed he", 1), ("so ill exposed isn't he", 2), ("", 4)],
)
def test_word_errors(heard, errors):
    assert word_errors(heard, "ill disposed isn't he") == errors


@pytest.mark.parametrize(
    ("heard", "said", "errors"),
    [("दिल काला", "दाल केले", 2), ("दिल काला।", "दिल काला", 0), ("我很好。", "我 不 好", 1), ("istanbul", "İstanbul", 0)],
)
def test_word_errors_in_other_scripts(heard, said, errors):
    assert word_errors(heard, said) == errors
