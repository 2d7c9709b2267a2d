"""PyTorch's multiply-adds and precision labels against counts by hand, and its GPU code with a patched torch.cuda."""

import argparse
import types

from veribench.benchmarks.pytorch import operations
from veribench.core.common.errors import Skip
from veribench.core.common.precision import label_that_ran
from veribench.core.harness import InferenceHarness
from veribench.core.schema import Ran, Spec
from veribench.core.worker import torch_runtime
from veribench.core.worker.round import RoundInProgress
from veribench.core.worker.runtime import RuntimeAdapter
from veribench.core.worker.torch_counter import WorkCounter

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode


def counted(step):
    with torch.inference_mode(), WorkCounter() as counter:
        step()
    return counter


def test_work_is_split_by_dtype():
    convolution, linear = nn.Conv2d(3, 8, 3), nn.Linear(8, 9).bfloat16()
    counter = counted(lambda: linear(convolution(torch.ones(1, 3, 3, 3)).flatten(1).bfloat16()))
    assert counter.multiply_adds == {("fp32", "cpu"): 8 * 27, ("bf16", "cpu"): 8 * 9}
    assert counter.ran().precision_shares == {"fp32": 0.75, "bf16": 0.25}


def test_fused_attention_is_counted():
    heads, tokens = torch.ones(2, 4, 10, 8), torch.ones(2, 10, 32)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    attention = 2 * (2 * 4 * 10 * 10 * 8)
    assert counted(lambda: nn.functional.scaled_dot_product_attention(heads, heads, heads)).multiply_adds == {
        ("fp32", "cpu"): attention
    }
    assert counted(lambda: layer(tokens)).multiply_adds == {
        ("fp32", "cpu"): attention + 20 * (4 * 32 * 32 + 2 * 32 * 64)
    }


def test_a_step_without_multiply_adds_still_has_a_precision():
    ran = counted(lambda: torch.ones(4, dtype=torch.float16).exp()).ran()
    assert (ran.precision_shares, ran.device) == ({"fp16": 1}, "cpu")


def test_a_device_that_did_no_work_is_a_skip():
    class StaysOnTheCpu(InferenceHarness):
        runtime = RuntimeAdapter(Spec())
        load_model = prepare_inputs = run_step = validate_result = lambda *_: None

        def observe(self, model, inputs) -> Ran:
            return counted(lambda: torch.ones(2, 2) @ torch.ones(2, 2)).ran()

    with pytest.raises(Skip, match="cuda:0 did none of the work"):
        RoundInProgress(StaysOnTheCpu(Spec(device="cuda:0"), argparse.Namespace())).load()


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_lstm_counts_as_int8():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(8, 16)), {nn.LSTM})
    assert counted(lambda: model(torch.ones(5, 2, 8))).multiply_adds == {("int8", "cpu"): 10 * 4 * 16 * (8 + 16)}


@pytest.mark.filterwarnings("ignore")
def test_nested_tensors_do_not_upset_the_count():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 1).eval()
    padding = torch.arange(10) >= torch.tensor([[10], [6]])
    assert counted(lambda: encoder(torch.ones(2, 10, 32), src_key_padding_mask=padding)).ran().precision_shares == {
        "fp32": 1
    }


@pytest.mark.parametrize(
    ("dtype", "major", "tf32", "label"),
    [
        (torch.float16, 8, False, "fp16"),
        (torch.float32, 8, False, "fp32"),
        (torch.float32, 8, True, "tf32"),
        (torch.float32, 7, True, "fp32"),
    ],
)
def test_work_on_fake_cuda_tensors_is_counted_by_precision_and_device(monkeypatch, dtype, major, tf32, label):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=major))
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(32, 5)).eval()
    torch_runtime.set_tf32(tf32)
    try:
        with FakeTensorMode(), torch.no_grad():
            weights = {name: torch.empty(w.shape, dtype=dtype, device="cuda:1") for name, w in model.named_parameters()}
            pixels = torch.empty(2, 3, 4, 4, dtype=dtype, device="cuda:1")
            with WorkCounter("cuda") as counter:
                torch.func.functional_call(model, weights, pixels)
    finally:
        torch_runtime.set_tf32(False)
    assert counter.multiply_adds == {(label, "cuda:1"): 2 * (32 * 27 + 32 * 5)}
    assert counter.ran().device_shares == {"cuda:1": 1}


@pytest.mark.parametrize(
    ("requested", "mode", "by_type", "label", "warns"),
    [
        ("fp16", "inference", {"fp16": 0.5, "fp32": 0.5}, "fp16", False),
        ("fp16", "inference", {"fp16": 0.4, "fp32": 0.6}, "fp32", True),
        ("fp32", "inference", {"tf32": 1}, "tf32", True),
        ("mixed", "inference", {"fp16": 1}, "mixed", False),
        ("bf16", "training", {"bf16": 1}, "amp_bf16", False),
    ],
)
def test_the_precision_label_follows_the_share_of_the_work(requested, mode, by_type, label, warns):
    ran, warning = label_that_ran(requested, mode, by_type)
    assert (ran, bool(warning)) == (label, warns)


@pytest.fixture
def cuda(monkeypatch):
    """The calls that were made."""
    calls = []
    for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: calls.append(name))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    return calls


def test_peak_memory_leaves_out_cached_blocks_and_counts_a_cuda_graphs_pool(cuda, monkeypatch):
    segments = [
        {"segment_pool_id": (0, 0), "total_size": 9 * 10**9, "allocated_size": 10**9},
        {"segment_pool_id": (1, 0), "total_size": 3 * 10**9, "allocated_size": 10**9},
    ]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2 * 10**9)
    runtime = torch_runtime.TorchRuntime(Spec(device="cuda:0"))
    runtime.reset_peak()
    assert cuda[-2:] == ["empty_cache", "reset_peak_memory_stats"]
    assert runtime.memory() == {"peak_allocator_memory_gb": 4}


@pytest.mark.parametrize(("hip", "searches"), [(None, True), ("7.0", False)])
def test_cudnn_benchmark_mode_is_off_on_rocm(cuda, monkeypatch, hip, searches):
    monkeypatch.setattr(torch.version, "hip", hip)
    torch_runtime.TorchRuntime(Spec(device="cuda:0"))
    assert torch.backends.cudnn.benchmark == searches


def test_a_peer_gpu_is_chosen_by_the_user_and_must_be_reachable(cuda, monkeypatch):
    for has_access, peer, reason in [
        (True, 0, "no second GPU"),
        (True, 2, "no second GPU"),
        (False, 1, "no peer access"),
    ]:
        monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_, answer=has_access: answer)
        with pytest.raises(Skip, match=reason):
            operations.peer_device(torch.device("cuda:0"), peer)
