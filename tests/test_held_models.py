"""Checkpoints, live objects, hub files and PyTorch's stranger archives."""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from veribench import api
from veribench.core.common.errors import UsageError

import pytest

from helpers import BRIEF, hub_model, lacking, plan

pytestmark = pytest.mark.model
CPU = ["--device", "cpu", *BRIEF]
QUICK = {"device": "cpu", "rounds": 1, "warmup": 1, "iterations": 2}
PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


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


def test_a_timm_name_a_callable_and_a_classifiers_known_answer(bench):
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


NOTEBOOK = """
import torch
from veribench import api

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = torch.nn.Linear(8, 3), torch.nn.Dropout()

    def forward(self, x, scale):
        return self.drop(self.layer(x)) * scale

net = Net()
inputs = {"scale": torch.ones(1), "x": torch.randn(4, 8)}
settings = dict(batch_axis=0, framework=["pytorch", "onnx"], device="cpu", rounds=1, warmup=1, iterations=2)
run = api.run(model=net, inputs=dict(reversed(inputs.items())), **settings)
assert net.training
run
"""


def test_a_notebooks_object_is_measured_in_workers_and_shown_as_a_table():
    shell = (
        "import sys, json, os; from IPython import InteractiveShell; shell = InteractiveShell(); "
        "shell.display_formatter.active_types = ['text/html']; run = shell.run_cell(sys.argv[1]).result; "
        "print(json.dumps([os.getpid(), run.to_dict(), shell.display_formatter.format(run)[0]['text/html']]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", shell, NOTEBOOK], env=os.environ | {"IPYTHONDIR": "."})
    pid, run, html = json.loads(printed.splitlines()[-1])
    told = [(r["model"], r["status"], r["batch_size"], r["check_level"]) for r in run["results"]]
    assert told == [("Net", "PASS", 4, "finite"), ("Net", "PASS", 4, "parity")]
    assert pid not in [result["rounds"][0]["pid"] for result in run["results"]]
    assert ">x 4x8, scale 1</td>" in html


def test_a_live_objects_rows_fill_any_batch_and_its_series_goes_on():
    import torch

    net = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3))
    first, second = (api.run(model=net, inputs=torch.randn(3, 2, 9), batch_size=[1, 8], **QUICK) for _ in range(2))
    assert [result.inputs[0].shape for result in first.results] == [[1, 2, 9], [8, 2, 9]]
    assert len({(r.id, r.workload, r.weights_digest) for run in (first, second) for r in run.results}) == 2
    net.generator = (number for number in range(3))
    with pytest.raises(UsageError, match="cannot be copied to a worker"):
        api.plan(model=net, inputs=torch.ones(1, 2, 9))


def test_archives_with_constants_lists_frozen_weights_and_training_mode(bench, monkeypatch):
    import torch

    Path("strange_nets.py").write_text(
        "import torch\n"
        "class Listed(torch.nn.Module):\n"
        "    def forward(self, xs: list[torch.Tensor]):\n        return torch.stack(xs) @ xs[0]\n"
        "class Nested(torch.nn.LSTM):\n"
        "    def forward(self, both, times):\n        return super().forward(both['x'] + both['y'])[0] * times\n"
        "class Branching(torch.nn.Linear):\n"
        "    def forward(self, x):\n        return torch.linalg.eig(x[:, :1])[0].real\n"
        "def sticky():\n    torch.set_num_threads(2)\n    return torch.nn.Linear(8, 2)\n"
        "def odd():\n    return Branching(8, 8)\n"
    )
    monkeypatch.syspath_prepend(".")
    nets = importlib.import_module("strange_nets")
    torch.jit.script(nets.Listed()).save("listed.pt")
    sequence = {"x": torch.ones(50, 2, 8), "y": torch.ones(50, 2, 8)}
    torch.export.save(torch.export.export(nets.Nested(8, 2).eval(), (sequence, 3)), "nested.pt2")
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.InstanceNorm1d(2))
    torch.jit.trace(layers[:2], torch.ones(2, 8), check_trace=False).save("training.pt")
    torch.jit.freeze(torch.jit.script(layers[:1].half().eval())).save("frozen.pt")
    shaped = [
        {"model": name, "shape": "B,8"} for name in ("listed.pt", "training.pt", "frozen.pt", "strange_nets:sticky")
    ]
    odd = {"model": "strange_nets:odd", "shape": "B,8", "framework": "onnx"}
    Path("c.json").write_text(json.dumps({"models": [*shaped, "nested.pt2", odd], "threads": 1}))
    outcome = bench("--config", "c.json", *CPU)
    assert outcome.statuses == ["PASS"] * 5 + ["FAIL"]
    listed, training, frozen, sticky, nested, odd = outcome.results
    assert [result["ran"].get("training_operators") for result in (listed, training)] == [None, ["dropout"]]
    assert (frozen["ran"]["precision"], sticky["ran"]["threads"], nested["batch_size"]) == ("fp16", 1, 2)
    assert "linalg_eig" in odd["reason"]
    assert "\\u001b" not in outcome.run_file.read_text()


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


def test_sizes_come_from_the_preprocessor_and_only_unread_weights_may_be_missing(bench):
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
