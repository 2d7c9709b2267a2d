"""The cells that planning skips for lack of hardware, memory, disk, packages or tools."""

from veribench.core.common.errors import UsageError
from veribench.utils.config import registry
from veribench.utils.machine import toolchain
from veribench.utils.models import hub
from veribench.utils.planning import memory

import pytest
import torch
from torch import nn

import onnx_graphs
import planning_sizes
from helpers import RANDOM_RESNET, card, made_up_system, plan, planned_skips
from onnx_graphs import node, noise


@pytest.mark.parametrize(
    ("flags", "system", "reason"),
    [
        ("--precision tf32", made_up_system(), "tf32 needs"),
        ("--precision tf32 --device cpu", made_up_system(), "tf32 needs"),
        ("--precision fp16", made_up_system(), "no native fp16"),
        ("--precision mixed_bf16 --framework pytorch", made_up_system(), "no native bf16"),
        ("--precision bf16 --framework pytorch", made_up_system(card(precisions=["fp32"])), "no native bf16"),
        ("--precision bf16 --framework onnx", made_up_system(card()), "is for PyTorch"),
        ("--device cuda:3", made_up_system(card()), "no device cuda:3 here"),
        ("--framework onnx", made_up_system(without=["onnxruntime-gpu"]), "pip install onnxruntime"),
        ("--framework onnx --provider vitisai", made_up_system(), "has no VitisAIExecutionProvider"),
        ("--framework onnx --provider CUDAA", made_up_system(), "Did you mean CUDA?"),
        ("--framework onnx --provider cuda", made_up_system(), "no device cuda:0"),
        ("--framework onnx --provider cuda --device cpu", made_up_system(card()), "does not run on cpu"),
    ],
)
def test_unsupported_precisions_devices_and_providers_are_skipped(flags, system, reason):
    assert {reason in (cell.skip or "") for cell in plan(f"{RANDOM_RESNET} {flags}", system).cells} == {True}


def test_half_precision_on_a_cpu_runs_when_native_or_demanded():
    command = f"{RANDOM_RESNET} --framework pytorch --precision bf16 --batch_size 1"
    (native,) = plan(command, made_up_system(instruction_sets=["avx512_bf16"])).cells
    (demanded,) = plan(f"{command} --device cpu").cells
    assert (native.skip, native.warnings, demanded.skip) == (None, [], None)
    assert "no native bf16" in demanded.warnings[0]


def test_a_missing_extra_names_its_install_command():
    assert (
        "Run `pip install ultralytics`"
        in planned_skips("--model yolov8n", made_up_system(without=["ultralytics"]))["yolov8n"]
    )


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


def test_a_model_that_cannot_be_planned_is_a_skip_when_others_can_run(tmp_path):
    good, idle = (
        onnx_graphs.product("good.onnx"),
        onnx_graphs.save("idle.onnx", [node("Identity", ["w"], ["y"])], [], w=noise(2)),
    )
    (tmp_path / "cut.onnx").write_bytes((tmp_path / good).read_bytes()[:900])
    cells = plan(["--model", idle, "cut.onnx", good, "resnet18", "--framework", "onnx"]).cells
    assert [(cell.spec.model, bool(cell.skip)) for cell in cells[:3]] == [
        (idle, True),
        ("cut.onnx", True),
        (good, False),
    ]
    assert "truncated" in cells[1].skip
    for words, cause in [([idle, "cut.onnx"], "idle.onnx: it has no inputs"), ([good, "resnet81"], "unknown model")]:
        with pytest.raises(UsageError, match=cause):
            plan(["--model", *words])


def test_downloads_are_listed_or_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "cached_snapshot", lambda repo, **_: None)
    sizes = {item.name: item.size_gb for item in plan("--model resnet18 vgg11 --downloads all").downloads}
    assert (sizes["timm/resnet18.a1_in1k"], sizes["vgg11-8a719046.pth"]) == (0.047, 0.531)
    for command in ("--model vgg11 --downloads hub", "--model resnet18 --downloads none"):
        assert {"--weights random" in cell.skip for cell in plan(command).cells} == {True}


@pytest.fixture
def nothing_cached(monkeypatch):
    monkeypatch.setattr(hub, "cached_snapshot", lambda repo, **_: None)
    monkeypatch.setattr(hub, "has_token", lambda: False)


def test_the_default_matrix_fits_itself_to_the_machine(nothing_cached):
    on_a_cpu, on_a_small_gpu = planned_skips(""), planned_skips("", made_up_system(card(memory_gb=8)))
    assert [on_a_cpu[name] for name in ("resnet50", "yolo11s", "bert-base", "gemm_ops", "reduction_ops")] == [None] * 5
    assert "name it with --model" in on_a_cpu["stable_diffusion_1_5"]
    assert "needs about 44.4 GB of RAM, and 24.0 GB is free" in on_a_cpu["z_image_turbo"]
    assert on_a_small_gpu["stable_diffusion_1_5"] is None
    assert "18.6 GB of memory on cuda:0, and 8.0 GB is free" in on_a_small_gpu["flux_2_klein_4b"]
    assert "is gated: request access" in planned_skips("", made_up_system(card()))["stable_diffusion_3_5_medium"]


@pytest.mark.parametrize(
    ("command", "system"),
    [
        ("--model stable_diffusion_1_5", made_up_system()),
        ("--model flux_2_klein_4b --skip-vram-check", made_up_system(card(memory_gb=8))),
        ("--model flux_2_klein_4b --script-args --cpu_offload", made_up_system(card(memory_gb=12))),
    ],
)
def test_a_model_skipped_for_its_size_can_still_be_asked_for(nothing_cached, command, system):
    assert set(planned_skips(command, system).values()) == {None}


def test_downloads_count_together_against_the_free_disk_space(nothing_cached):
    found = planned_skips("--model flux_2_klein_4b z_image_turbo resnet50", made_up_system(card()), disk_gb=40)
    assert (found["flux_2_klein_4b"], found["resnet50"]) == (None, None)
    assert "needs 33.0 GB of disk for its download, and 24.0 GB would be free" in found["z_image_turbo"]


def test_working_memory_comes_from_meta_tensors():
    with torch.device("meta"):
        widening = nn.Sequential(nn.Linear(10**6, 3 * 10**6), nn.Tanh(), nn.Linear(3 * 10**6, 1))
    assert planning_sizes.megabytes_a_row(widening, [10**6]) == 4 + 12 + 12
    resnet = registry().models["resnet50"]
    assert planning_sizes.sizes_of("resnet50") == {"sample_mb": resnet.sample_mb, "training_mb": resnet.training_mb}


def test_loading_for_a_gpu_needs_enough_host_memory():
    system = made_up_system(card())
    system.memory_gb = 16
    assert "needs about 34.8 GB of RAM" in plan("--model flux_1_schnell --downloads all", system).cells[0].skip


def test_an_apple_gpu_has_only_the_hosts_free_memory(monkeypatch):
    gpu = card(memory_gb=48).model_copy(update={"device": "mps", "is_integrated": True})
    monkeypatch.setattr(memory, "available_memory", lambda: 10e9)
    assert memory.MemoryBudget.free_now(made_up_system(gpu)).memory["mps"] == 10
