"""Language models on PyTorch: torchao's precisions, compiled decoding, token events and the reference's logits."""

import argparse
import types

from veribench.benchmarks.quality import perplexity
from veribench.core.harness import Validator
from veribench.core.schema import Spec
from veribench.utils.config import registry
from veribench.utils.planning.memory import memory_needed

import pytest
import torch

from helpers import CPU, card, check, made_up_system, plan
from tiny_models import built

QWEN = "--model Qwen/Qwen3-8B --downloads all --batch_size 1"


def skips(precisions, *gpus, **system):
    return [cell.skip for cell in plan(f"{QWEN} --precision {precisions}", made_up_system(*gpus, **system)).cells]


def test_hardware_that_lacks_a_precision_is_a_skip():
    def gpu(capability, **fields):
        return card(**fields).model_copy(update={"capability": capability})

    assert skips("int8_weights int4_weights int8_dynamic fp8", gpu("9.0")) == [None] * 4
    assert skips("int4_weights fp8", gpu("8.6")) == [None, "Test GPU has no native fp8"]
    assert skips("fp8", gpu("gfx942:sramecc+", backend="rocm")) == [None]
    assert all("bf16" in skip for skip in skips("int8_weights int8_dynamic", gpu("7.5", precisions=["fp32", "fp16"])))
    assert "fp8 needs an NVIDIA GPU" in skips("fp8")[0]
    assert "pip install torchao" in skips("int8_weights", without=["torchao"])[0]
    assert "q4_0 is for llama.cpp" in skips("q4_0")[0]
    (cell,) = plan(
        "--model resnet18 --weights random --framework pytorch --batch_size 1 --precision int4_weights"
    ).cells
    assert "is for text generation" in cell.skip


def test_the_memory_estimate_follows_the_precision():
    def gigabytes(precision):
        spec = Spec(framework="pytorch", use_case="text_generation", precision=precision, device="cuda:0")
        return memory_needed(spec, registry().models["Qwen/Qwen3-8B"], registry().workloads["text_generation"])[
            "cuda:0"
        ]

    savings = [gigabytes("bf16") - gigabytes(name) for name in ("int8_weights", "int8_dynamic", "fp8", "int4_weights")]
    assert savings == pytest.approx([8.19, 8.19, 8.19, 1.5 * 8.19])
    too_large, fits = skips("bf16 int4_weights", card(memory_gb=12))
    assert ("needs about" in too_large, fits) == (True, None)


@pytest.mark.model
def test_each_precision_is_labelled_with_what_computed(bench):
    words = ["--model", built("language") / "llama", "--weights", "random", "--max_tokens", 2, "--prompt_tokens", 4]
    int4, dynamic = bench(*words, "--precision", "int4_weights", "int8_dynamic", *CPU).passed()
    assert (int4["ran"]["precision_shares"], dynamic["ran"]["precision"]) == ({"bf16": 1}, "int8_dynamic")
    for result in (int4, dynamic):
        assert result["ran"]["converted_weights"] == pytest.approx(
            7 * 64 * 64 / result["metrics"]["parameters"], abs=1e-4
        )


@pytest.mark.model
def test_a_model_that_torchao_leaves_alone_is_a_skip():
    from veribench.benchmarks.pytorch import llm_quantization
    from veribench.core.common.errors import Skip

    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=1))
    llm_quantization.quantize_in_place(model, llm_quantization.TorchAoSetting("Int8WeightOnlyConfig", {}))
    with pytest.raises(Skip, match="converted none"):
        llm_quantization.converted_share(model)


@pytest.mark.model
def test_decoding_is_compiled_once_and_gives_eagers_tokens(bench):
    words = ["--model", built("language") / "llama", "--weights", "random", "--variant", "compile", "--max_tokens", 6]
    (result,) = bench(*words, "--batch_size", 2, *CPU).passed()
    assert check(result, "no_recompiling")["detail"] == "0 graphs were compiled while it ran, 1 in all"
    assert check(result, "tokens_match_eager")["detail"].startswith("12 of 12 tokens")
    result = bench(*words, *CPU, env={"TORCHDYNAMO_DISABLE": 1}).result
    assert (result["status"], "did not compile" in result["reason"]) == ("SKIP", True)


@pytest.mark.model
def test_other_tokens_or_a_new_graph_fail_a_compiled_cell():
    from veribench.benchmarks.pytorch.text_generation import TextGeneration

    words = f"--model {built('language') / 'llama'} --weights random --variant compile --max_tokens 6"
    (cell,) = plan(f"{words} --set runtime_options.quick.compile.backend=eager").cells
    harness = TextGeneration(cell.spec, argparse.Namespace())
    harness.prepared = harness.prepare()
    model, inputs = harness.load_model(), harness.prepare_inputs()

    def failed_checks(output, final):
        harness.check(model, inputs, output, v := Validator(0), final)
        return [each.name for each in v.checks if not each.passed]

    harness.transform(model, inputs)
    with harness.runtime.context():
        output = harness.sample(model, inputs)[1]
        assert failed_checks(output, False) == failed_checks(output, True) == []
        output.output[0, -1] = 3 if output.output[0, -1] != 3 else 4
        assert failed_checks(output, True) == ["tokens_match_eager"]
        harness.run_step(model, inputs.repeat(3, 1))
        assert failed_checks(harness.run_step(model, inputs), True) == ["no_recompiling"]


@pytest.mark.model
def test_on_a_gpu_the_host_does_not_wait_between_tokens(monkeypatch):
    from veribench.benchmarks.pytorch.text_generation import TextGeneration

    calls, device_times = [], iter([100, 130, 135, 141])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            calls.append("record")
            self.time = next(device_times)

        def synchronize(self):
            calls.append("wait")

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("wait"))
    timer = TextGeneration(Spec(device="cuda:0"), types.SimpleNamespace()).token_timer()
    for _ in range(3):
        timer.tick()
    assert calls == ["wait", *["record"] * 4]
    generation = timer.generation(8)
    assert (generation.ttft_ms, generation.decode_ms, generation.gaps_ms) == (30, 11, [5, 6])


@pytest.mark.model
def test_the_references_logits_are_bounded_and_the_perplexity_is_not(tmp_path, monkeypatch):
    from veribench.benchmarks.pytorch import llm_scoring

    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=500, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    reference, other = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    windows = torch.randint(500, (5, 64))
    monkeypatch.setattr(perplexity, "MAX_LOGITS_BYTES", 70_000)
    monkeypatch.setattr(llm_scoring, "POSITIONS_AT_ONCE", 20)
    with torch.no_grad():
        llm_scoring.WindowScorer(reference, windows, lambda *_: None).save_logits(file := tmp_path / "logits")
        losses, metrics = llm_scoring.WindowScorer(other, windows, lambda *_: None).score(file)
        before, after = (model(windows[:2]).logits[:, 32:-1].log_softmax(-1) for model in (reference, other))
    assert (len(losses), 60_000 < file.stat().st_size < 70_000) == (5, True)
    assert metrics["kl_divergence"] == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item(), rel=1e-3)


def test_only_one_references_logits_are_on_disk_at_a_time(tmp_path):
    saved, reference = [], {"logits_folder": tmp_path / "logits", "spec": {}}
    for window in (128, 128, 256):
        file = perplexity.reference_logits(reference, window, lambda file: saved.append(file.write_text("x")))
    assert (len(saved), list(file.parent.iterdir())) == (2, [file])
