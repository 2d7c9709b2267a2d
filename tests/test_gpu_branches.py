"""Code for GPUs and for other systems, reached here with fake tensors and patched properties."""

import contextlib
import multiprocessing
import os
import types

from veribench.benchmarks.base import variants
from veribench.benchmarks.pytorch import operations
from veribench.core.common.errors import Skip
from veribench.core.process import channel
from veribench.core.scheduler import launcher, reaper
from veribench.core.schema import Cell, Spec
from veribench.core.worker import torch_runtime
from veribench.core.worker.torch_counter import WorkCounter
from veribench.utils.config import registry
from veribench.utils.machine import toolchain
from veribench.utils.planning import memory

import psutil
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import planning_sizes
from helpers import card, made_up_system, plan


@pytest.mark.parametrize(
    ("dtype", "major", "tf32", "label"),
    [
        (torch.float16, 8, False, "fp16"),
        (torch.float32, 8, False, "fp32"),
        (torch.float32, 8, True, "tf32"),
        (torch.float32, 7, True, "fp32"),
    ],
)
def test_the_work_counter_on_fake_cuda_tensors(monkeypatch, dtype, major, tf32, label):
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


def test_a_cuda_graph_leaves_the_timed_inputs_alone(monkeypatch):
    def capture(self):
        self._output = torch.empty(1)
        self._graph = types.SimpleNamespace(replay=lambda: self._output.copy_(self._model(*self._buffers)))

    monkeypatch.setattr(variants.CudaGraph, "_capture", capture)
    model, glowing, damning = variants.CudaGraph().prepare(nn.Tanh()), torch.tensor([9.0]), torch.tensor([-9.0])
    assert [round(model(rows).item()) for rows in (glowing, glowing, damning, glowing)] == [1, 1, -1, 1]
    assert glowing.item() == 9


@pytest.fixture
def cuda(monkeypatch):
    """The calls that were made."""
    calls = []
    for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: calls.append(name))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    return calls


def test_memory_leaves_out_cached_blocks_and_counts_a_graphs_pool(cuda, monkeypatch):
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
def test_miopen_is_not_sent_searching(cuda, monkeypatch, hip, searches):
    monkeypatch.setattr(torch.version, "hip", hip)
    torch_runtime.TorchRuntime(Spec(device="cuda:0"))
    assert torch.backends.cudnn.benchmark == searches


def test_a_peer_is_chosen_by_the_user_and_must_be_reachable(cuda, monkeypatch):
    for has_access, peer, reason in [
        (True, 0, "no second GPU"),
        (True, 2, "no second GPU"),
        (False, 1, "no peer access"),
    ]:
        monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_, answer=has_access: answer)
        with pytest.raises(Skip, match=reason):
            operations.peer_of(torch.device("cuda:0"), peer)


def test_the_decoding_product_does_not_fit_a_cache(monkeypatch):
    seen = []
    monkeypatch.setattr(torch, "mm", lambda a, b, out: seen.append(b))
    *_, decoding = operations.Operations(torch.device("meta"), torch.float16).gemm_ops()
    for _ in range(40):
        decoding.inputs.call()
    assert sum({id(matrix): matrix.nbytes for matrix in seen}.values()) > 500e6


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
def test_transformers_obeys_that_switch_on_cuda(language_model, tmp_path, monkeypatch):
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


@pytest.mark.parametrize(
    ("variant", "triton", "missing", "reason"),
    [
        ("compile", True, [], None),
        ("compile", False, [], "needs Triton. Run `pip install triton`"),
        ("compile", True, [toolchain.COMPILER], "finds no C++ compiler"),
        ("compile", True, [toolchain.CUDA_TOOLKIT], None),
        ("aot", True, [toolchain.CUDA_TOOLKIT], "set CUDA_HOME"),
    ],
)
def test_compiling_without_its_tools_is_a_skip(variant, triton, missing, reason):
    system = made_up_system(card())
    system.missing_tools, system.libraries = missing, system.libraries | ({"triton": "3"} if triton else {})
    (cell,) = plan(
        f"--model resnet18 --framework pytorch --precision fp16 --batch_size 1 --variant {variant}", system
    ).cells
    assert reason in cell.skip if reason else not cell.skip


def test_a_missing_compiler_is_found_on_this_machine(bench):
    words = ["--model", "resnet18", "--weights", "random", "--variant", "compile", "--device", "cpu", "--batch_size", 1]
    result = bench(*words, "--framework", "pytorch", "--precision", "fp32", env={"CXX": "no-such-compiler"}).result
    assert (result["status"], result["reason"][:30]) == ("SKIP", "compile finds no C++ compiler.")


def test_working_memory_comes_from_meta_tensors():
    with torch.device("meta"):
        widening = nn.Sequential(nn.Linear(10**6, 3 * 10**6), nn.Tanh(), nn.Linear(3 * 10**6, 1))
    assert planning_sizes.megabytes_a_row(widening, [10**6]) == 4 + 12 + 12
    resnet = registry().models["resnet50"]
    assert planning_sizes.sizes_of("resnet50") == {"sample_mb": resnet.sample_mb, "training_mb": resnet.training_mb}


def test_loading_needs_room_on_the_host():
    system = made_up_system(card())
    system.memory_gb = 16
    assert "needs about 34.8 GB of RAM" in plan("--model flux_1_schnell --downloads all", system).cells[0].skip


def test_apples_gpu_has_no_more_than_the_host_has_free(monkeypatch):
    gpu = card(memory_gb=48).model_copy(update={"device": "mps", "is_integrated": True})
    monkeypatch.setattr(memory, "available_memory", lambda: 10e9)
    assert memory.MemoryBudget.free_now(made_up_system(gpu)).memory["mps"] == 10


def test_a_dead_workers_pipe_on_windows():
    class Broken:
        def poll(self, seconds):
            raise BrokenPipeError

    ours, theirs = multiprocessing.Pipe()
    with contextlib.closing(ours), contextlib.closing(theirs):
        assert (channel.poll(ours), channel.poll(Broken())) == (False, True)


def test_a_protected_process_on_macos(monkeypatch):
    def environ(process):
        if process.pid != os.getpid():
            raise SystemError("<built-in function proc_environ> returned a result with an exception set")
        return {reaper.MARK: "abc"}

    monkeypatch.setattr(psutil.Process, "environ", environ)
    assert reaper._marked("abc") == [os.getpid()]
