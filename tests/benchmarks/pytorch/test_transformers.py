"""Models that run through transformers: kernels from the Hub, token timing and encoder-decoders."""

import types

from veribench.core.scheduler import launcher
from veribench.core.schema import Cell, Spec
from veribench.core.worker import torch_runtime

import pytest
import torch
from torch import nn

from helpers import CPU, check, hub_model, plan, shuffled_copy


def test_hub_kernels_are_off_unless_asked_for(monkeypatch):
    def switch(words):
        (cell,) = plan(f"--model bert-base --framework pytorch --precision fp32 --batch_size 1 {words}").cells
        return cell.skip or launcher._environment(launcher._key(cell))["USE_HUB_KERNELS"]

    assert (switch(""), switch("--kernels-from hub")) == ("NO", "YES")
    assert "--downloads none rules out" in switch("--kernels-from hub --downloads none --weights random")
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert (switch(""), switch("--kernels-from local")) == ("YES", "NO")


@pytest.fixture
def language_model(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()


@pytest.mark.model
def test_transformers_obeys_the_hub_kernels_switch_on_cuda(language_model, tmp_path, monkeypatch):
    from transformers.integrations import hub_kernels

    if not hasattr(hub_kernels, "_kernels_kernelize"):
        pytest.skip("this transformers fetches no kernels unasked")
    asked = []
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *_, device, **__: asked.append(device))
    language_model.save_pretrained(tmp_path)
    for source in ("local", "hub"):
        key = launcher._key(Cell(id="", spec=Spec(kernels_from=source)))
        monkeypatch.setenv("USE_HUB_KERNELS", launcher._environment(key)["USE_HUB_KERNELS"])
        type(language_model).from_pretrained(tmp_path)
        assert asked == (["cuda"] if source == "hub" else [])


def test_the_revisions_of_hub_kernels_are_recorded(monkeypatch):
    kernels = pytest.importorskip("kernels")
    info = types.SimpleNamespace(repo_id="kernels-community/rotary", revision="0a1b")
    monkeypatch.setattr(kernels, "get_loaded_kernels", lambda: [types.SimpleNamespace(repo_info=info)])
    ran = torch_runtime.TorchRuntime(Spec()).observe(nn.Tanh(), lambda: torch.ones(2).tanh())
    assert ran.hub_kernels == {"kernels-community/rotary": "0a1b"}


@pytest.mark.model
def test_each_token_is_timed_at_its_own_step_where_streaming_is_late(language_model, monkeypatch):
    from veribench.benchmarks.pytorch.text_generation import TextGeneration

    from transformers.generation import utils

    if not hasattr(utils, "DeferredStopCheck"):
        pytest.skip("this transformers streams on time")
    monkeypatch.setattr(utils.DeferredStopCheck, "is_supported", staticmethod(lambda *_, **__: True))
    monkeypatch.setattr(torch, "Event", lambda **_: types.SimpleNamespace(record=list, synchronize=list))
    events = []
    language_model.register_forward_hook(lambda *_: events.append("step"))
    timer = types.SimpleNamespace(tick=lambda: events.append("tick"), generation=lambda *_: None)
    TextGeneration._generate(
        types.SimpleNamespace(token_timer=lambda: timer), language_model, torch.ones(1, 3).long(), 4
    )
    assert events == ["step", "tick"] * 4


@pytest.mark.model
def test_an_encoder_decoder_generates_and_shuffled_weights_fail(bench):
    words = ["--use-case", "text_generation", "--prompt_tokens", 24, "--max_tokens", 8, *CPU]
    good, bad = bench("--model", "google-t5/t5-small", shuffled_copy(hub_model("google-t5/t5-small")), *words).results
    assert (good["status"], good["metrics"]["prompt_tokens"], good["metrics"]["generated_tokens"]) == ("PASS", 24, 8)
    assert not check(bad, "follows_its_source")["passed"]
