"""Built-in and user-defined variants of a model, and how they are checked against the original."""

import types
from pathlib import Path

from veribench.benchmarks.base import variants

import numpy as np
import pytest
import torch
from torch import nn

from helpers import BRIEF, CPU, check, hub_model
from onnx_graphs import noise


@pytest.mark.model
def test_channels_last_handles_stock_layers_keyword_inputs_and_in_place_changes(bench):
    import torch

    class Keywords(torch.nn.Module):
        def forward(self, x, *, y):
            return x @ y.T

    torch.save(torch.nn.TransformerEncoderLayer(8, 2, 16), bench.cwd / "layer.pt")
    torch.save(torch.nn.Sequential(torch.nn.SiLU(inplace=True), torch.nn.Linear(8, 2)), bench.cwd / "in_place.pt")
    program = torch.export.export(Keywords(), (torch.ones(1, 8),), {"y": torch.ones(1, 8)})
    torch.export.save(program, bench.cwd / "keywords.pt2")
    names = ["layer.pt", "in_place.pt", "keywords.pt2"]
    assert len(bench("--model", *names, "--shape", "B,8", "--variant", "channels_last", *CPU).passed()) == 3


@pytest.mark.model
def test_pruning_is_judged_by_the_known_answer_and_on_many_rows(bench):
    hub_model("timm/resnet18.a1_in1k")
    outcome = bench("--model", "resnet18", "--variant", "pruned", "pruned_structured", "--batch_size", 1, *CPU)
    assert outcome.statuses == ["PASS", "FAIL"] * 2
    for sparse, narrow in (outcome.results[:2], outcome.results[2:]):
        assert sparse["metrics"]["parity_relative_error"] > 0.001
        assert sparse["metrics"]["parity_rows"] > 1
        assert narrow["metrics"]["parameters"] < 0.6 * sparse["metrics"]["parameters"]
        assert not check(narrow, "known_answer")["passed"]
    assert "pruning changed no shapes" in outcome.out


def test_a_cuda_graph_does_not_overwrite_the_timed_inputs(monkeypatch):
    def capture(self, model, pool):
        self._output = model(*self._buffers)
        self.graph = types.SimpleNamespace(replay=lambda: self._output.copy_(model(*self._buffers)), pool=object)

    monkeypatch.setattr(variants._CapturedGraph, "_capture", capture)
    model, glowing, damning = variants.CudaGraph().prepare(nn.Tanh()), torch.tensor([9.0]), torch.tensor([-9.0])
    assert [round(model(rows).item()) for rows in (glowing, glowing, damning, glowing)] == [1, 1, -1, 1]
    assert glowing.item() == 9
    assert model(torch.tensor([9.0, -9.0])).round().tolist() == [1, -1]  # Another shape gets a graph of its own.


@pytest.mark.model
def test_a_model_that_is_its_own_reference_is_only_checked_as_finite(bench):
    words = ["--model", "resnet18", "--weights", "random", "--framework", "pytorch", "--batch_size", 1]
    results = bench(*words, "--variant", "eager", "channels_last", *CPU).passed()
    assert [each["check_level"] for each in results] == ["finite", "parity"]


@pytest.mark.model
def test_a_variant_that_changes_the_answer_fails_and_edited_code_is_not_cached(bench):
    source = (
        "import torch\n"
        "class Net(torch.nn.Linear):\n    def forward(self, x): return super().forward(x) * {}\n"
        "def build(width): return Net(width, 2)\n"
        "class Wrong:\n    def prepare(self, model): return lambda x: -model(x)\n"
    )
    words = ["--model", "mine:build", "--set", "kwargs.width=4", "--shape", "B,4", "--variant", "channels_last"]
    for factor in (1, 100):
        (bench.cwd / "mine.py").write_text(source.format(factor))
        good, bad = bench(*words, "mine.py:Wrong", *CPU).results
        assert (good["status"], bad["variant"]) == ("PASS", "Wrong")
        assert bad["reason"].startswith("check failed: parity (relative error 2,")


VARIANTS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, nested=False):
        super().__init__()
        self.head = torch.nn.Linear(4, 2)
        if nested:
            self.model = torch.nn.Sequential(torch.nn.Identity())

    def forward(self, x, bias):
        return self.head(x) + bias

class Nested(Net):
    def __init__(self):
        super().__init__(nested=True)

HEADS = {"head"}

class ByName:
    def prepare(self, model):
        for layer in (layer for name, layer in model.named_modules() if name in HEADS):
            layer.weight.data *= 2
        return model

class Refuses:
    def prepare(self, model):
        if hasattr(model, "head"):
            raise RuntimeError("no kernel for this head")
        return model

class Direct:
    def prepare(self, model):
        assert isinstance(model, Net)
        model.head.weight.data *= 2
        return model

class Replaces:
    def prepare(self, model):
        model.head.weight.data *= 2
        return torch.jit.trace(model, example_kwarg_inputs=dict(zip(["bias", "x"], self.inputs)))

class Through:
    def prepare(self, model):
        model.model.head.weight.data *= 2
        return model
"""


@pytest.mark.model
def test_a_variant_gets_the_users_module_and_never_our_wrapper(bench):
    Path("mine.py").write_text(VARIANTS)
    names = [f"mine.py:{name}" for name in ("Direct", "Replaces", "ByName", "Refuses", "Through")]
    words = ["--shape", "bias=B,2", "x=B,4", "--variant", *names, "--parity-bound", 10]
    everything = bench("--model", "mine.py:Net", "mine.py:Nested", *words, *CPU).results
    reasons = [each["reason"] for each in everything if each["status"] != "PASS"]
    causes = ["no kernel for this head", "no attribute 'model'", "no kernel for this head", "no attribute 'head'"]
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 4
    errors = [each["metrics"]["parity_relative_error"] for each in everything if each["status"] == "PASS"]
    assert (errors, errors[0] > 0.01) == ([pytest.approx(errors[0])] * 6, True)  # each doubled the weights, once


@pytest.mark.model
def test_a_variant_gets_the_unwrapped_hub_classifier(bench):
    Path("mine.py").write_text(
        "class Mine:\n    def prepare(self, model):\n        model.classifier.bias\n        return model"
    )
    hub_model(repo := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    words = ["--framework", "pytorch", "--variant", "mine.py:Mine", "--batch_size", 2]
    assert bench("--model", repo, *words, *CPU).passed()[0]["check_level"] == "known_answer"


WEIGHT_VARIANTS = """
import torch

DRAWN_ON_IMPORT = torch.randn(8)

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.bias.data += DRAWN_ON_IMPORT[:4]

class Same:
    def prepare(self, model):
        return model

class Changed:
    changes_weights = True

    def prepare(self, model):
        model.weight.data[:, 0] = 0
        return model
"""


@pytest.mark.model
def test_a_users_variant_is_judged_on_every_row_against_the_same_weights(bench):
    rows = noise(200, 8)
    rows[:, 0] = 30 * (np.arange(200) % 2)  # a feature that the first row lacks
    np.save("rows.npy", rows)
    Path("mine.py").write_text(WEIGHT_VARIANTS)
    words = ["--set", "inputs.x.file=rows.npy", "--variant", "mine.py:Same", "mine.py:Changed", *BRIEF]
    same, changed = bench("--model", "mine.py:Net", *words).results
    assert (same["status"], same["changes_weights"], changed["status"]) == ("PASS", False, "FAIL")
    assert check(changed, "parity")["detail"].startswith("over 200 distinct rows, 100 past the bound")
