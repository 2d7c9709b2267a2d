"""Loading models from checkpoints, pickles and Hugging Face repositories."""

import argparse
import json
import os
import re
from pathlib import Path

from veribench.core.common.errors import Skip, UsageError

import pytest

from helpers import CPU, MINILM, hub_model, lacking, plan

PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.mark.model
def test_weights_are_found_however_a_checkpoint_holds_them(bench):
    import torch
    from safetensors.torch import save_file
    from torchvision import models

    net = models.resnet18(num_classes=7)
    weights = net.state_dict()

    def prefixed(prefix):
        return {prefix + name: tensor for name, tensor in weights.items()}

    torch.save(weights, "old.pth", _use_new_zipfile_serialization=False)
    lightning = prefixed("model._orig_mod.") | {"loss.weight": torch.ones(7)}
    torch.save({"epoch": 3, "state_dict": lightning, "args": argparse.Namespace(lr=1)}, "lightning.ckpt")
    save_file(prefixed("module."), "parallel.safetensors")
    torch.save(models.resnet34().state_dict(), "other.pt")
    names = ["old.pth", "lightning.ckpt", "parallel.safetensors", "other.pt"]
    *fitting, other = bench("--model", *names, "--architecture", "resnet18", *CPU).results
    for result in fitting:
        assert (result["status"], result["metrics"]["parameters"]) == ("PASS", sum(p.numel() for p in net.parameters()))
        assert [(each["shape"], each["shape_from"]) for each in result["inputs"]] == [
            ([1, 3, 224, 224], "preprocessor")
        ]
    assert "have no place in it (layer1.2.conv1.weight" in other["reason"]


@pytest.mark.model
def test_an_architecture_may_be_a_timm_name_a_callable_or_a_known_classifier(bench):
    import timm
    import torch

    torch.save(timm.create_model("test_vit", num_classes=3).state_dict(), "vit.pt")
    torch.save({"model": torch.nn.Linear(4, 9).state_dict()}, "mine.pt")
    Path("nets.py").write_text("import torch\ndef build(num_classes=2): return torch.nn.Linear(4, num_classes)\n")
    real = hub_model("timm/resnet18.a1_in1k") / "model.safetensors"
    entries = [
        {"model": "vit.pt", "architecture": "test_vit"},
        {"model": "mine.pt", "architecture": "nets:build", "shape": "B,4"},
        {"model": str(real), "architecture": "resnet18", "use_case": "classification", "batch_size": 1},
    ]
    Path("c.json").write_text(json.dumps({"models": entries, "framework": "pytorch"}))
    vit, mine, resnet = bench("--config", "c.json", *CPU).passed()
    assert (vit["inputs"][0]["shape"], mine["metrics"]["parameters"]) == ([1, 3, 160, 160], 45)
    assert resnet["check_level"] == "known_answer"
    with pytest.raises(UsageError, match="Did you mean resnet18"):
        plan("--model vit.pt --architecture resent18")


def test_a_pickle_that_would_run_code_needs_trust(tmp_path):
    from veribench.benchmarks.models.pickles import load_pickle

    import torch

    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"model": torch.nn.Linear(2, 3)}, tmp_path / "plain.pt")
    torch.save({"model": MakesAFolder()}, tmp_path / "active.pt")
    assert load_pickle(tmp_path / "plain.pt", trust_code=False)["model"].out_features == 3
    with pytest.raises(Skip, match=r"os\.makedirs.*--trust-code"):
        load_pickle(tmp_path / "active.pt", trust_code=False)
    assert not (tmp_path / "ran").exists()
    load_pickle(tmp_path / "active.pt", trust_code=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.model
def test_a_hub_model_runs_as_a_forward_pass(bench):
    hub_model(repo := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    (result,) = bench("--model", repo, "--use-case", "forward", "--precision", "int8_dynamic", *CPU).passed()
    assert (result["use_case"], result["ran"]["precision"]) == ("forward", "int8_dynamic")


@pytest.mark.model
@pytest.mark.parametrize(
    ("repo", "job"),
    [(MINILM, "embedding"), ("openai/whisper-tiny", "speech_recognition"), ("google-t5/t5-small", "text_generation")],
)
def test_a_hub_id_alone_runs_a_forward_pass_and_suggests_its_use_case(repo, job):
    hub_model(repo)
    (cell,) = plan(["--model", repo]).cells
    assert (cell.spec.use_case, f"--use-case {job}" in cell.warnings[0]) == ("forward", True)
    assert plan(["--model", repo, "--use-case", "forward"]).cells[0].warnings == []
    with pytest.raises(UsageError, match="needs a model of images"):
        plan(["--model", repo, "--use-case", "classification"])


@pytest.mark.model
def test_files_in_a_hub_repository_run_with_the_flags_that_the_hints_give(bench):
    minilm = "Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    (listing,) = plan("--model Xenova/all-MiniLM-L6-v2").cells
    if "could not be downloaded" in listing.skip:
        lacking(listing.skip)
    assert minilm in listing.skip
    hints = [re.search(r"--shape (\S+)", result["reason"])[1] for result in bench("--model", minilm, PIPER).results]
    text, voice = bench("--model", minilm, PIPER, "--shape", *hints, *CPU).passed()
    assert [each["shape"] for each in text["inputs"]] == [[1, 128]] * 3
    assert [each.get("value") for each in voice["inputs"]] == [None, 128, 1]
    # Real English of as many phonemes is about 80,000 samples long.
    assert 50_000 < int(re.search(r"an output is 1x1x1x(\d+)", " ".join(voice["warnings"]))[1]) < 130_000


@pytest.mark.model
def test_input_sizes_come_from_the_preprocessor_and_only_unused_weights_may_be_missing(bench):
    import transformers
    from safetensors.torch import load_file, save_file

    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=64, patch_size=8, **small)).save_pretrained("eye")
    transformers.BitImageProcessor(size={"shortest_edge": 40}, do_center_crop=False).save_pretrained("eye")
    both = transformers.ViTConfig(image_size=16, patch_size=8, **small), transformers.BertConfig(vocab_size=32, **small)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*both)
    for folder, dropped in {"reader": "pooler", "broken": "cls_token"}.items():
        transformers.VisionEncoderDecoderModel(config).save_pretrained(folder)
        weights = load_file(file := f"{folder}/model.safetensors")
        save_file({name: tensor.clone() for name, tensor in weights.items() if dropped not in name}, file)
    eye, reader, broken = bench("--model", "eye", "reader", "broken", *CPU).results
    assert [(each["shape"], each["shape_from"]) for each in eye["inputs"]] == [([1, 3, 40, 40], "preprocessor")]
    assert (reader["status"], [each["name"] for each in reader["inputs"]]) == (
        "PASS",
        ["pixel_values", "decoder_input_ids"],
    )
    assert "no weights for encoder.embeddings.cls_token" in broken["reason"]
