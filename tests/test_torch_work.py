"""The multiply-adds that `ran` rests on, against counts worked out on paper."""

import argparse

from veribench.core.common.errors import Skip
from veribench.core.harness import InferenceHarness
from veribench.core.schema import Ran, Spec
from veribench.core.worker.round import RoundInProgress
from veribench.core.worker.runtime import Runtime
from veribench.core.worker.torch_counter import WorkCounter

import pytest
import torch
from torch import nn


def counted(step):
    with torch.inference_mode(), WorkCounter() as counter:
        step()
    return counter


def test_work_is_split_by_type():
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


def test_a_step_without_multiply_adds_still_has_a_type():
    ran = counted(lambda: torch.ones(4, dtype=torch.float16).exp()).ran()
    assert (ran.precision_shares, ran.device) == ({"fp16": 1}, "cpu")


def test_a_device_that_did_no_work_is_a_skip():
    class StaysOnTheCpu(InferenceHarness):
        runtime = Runtime(Spec())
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
