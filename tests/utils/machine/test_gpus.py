"""Finding GPUs and planning for them with the real command, against stand-in drivers."""

import json
import shutil
import subprocess
import sys
from importlib import metadata

from veribench.utils.machine import gpus, torch_gpus

import pytest

from helpers import ROOT, lacking, linux_only

pytestmark = [linux_only, pytest.mark.server]
STAND_INS = ROOT / "tests" / "stand_ins"
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"
REINSTALL = "uv pip install --reinstall --torch-backend={} torch torchvision"


@pytest.fixture(scope="module")
def nvidia_driver(tmp_path_factory):
    if not shutil.which("gcc"):
        lacking("needs gcc")
    folder = tmp_path_factory.mktemp("driver")
    for source, library in {"nvml.c": "libnvidia-ml.so.1", "cuda.c": "libcuda.so.1"}.items():
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / library, STAND_INS / source], check=True)
    return folder


@pytest.fixture
def machine(tmp_path, nvidia_driver):
    """The environment of a machine with cards of those sizes. `torch=None` leaves the real PyTorch in place."""

    def environment(sizes, torch="cu130", **more):
        found = {"CARDS_GB": sizes, "DRIVER_CUDA": 13000, "CAPABILITY": "8.9", "VERIBENCH_CACHE": tmp_path / "cache"}
        if "rocm" not in (torch or ""):
            found["LD_LIBRARY_PATH"] = nvidia_driver
        if torch:
            (tmp_path / "site" / "timm-1.0.dist-info").mkdir(parents=True, exist_ok=True)  # as a cut-off install leaves
            (info := tmp_path / "site" / "torch-2.14.1.dist-info").mkdir(parents=True, exist_ok=True)
            (info / "METADATA").write_text(f"Name: torch\nVersion: 2.14.1+{torch}\n")
            for module in ("torch.py", "sitecustomize.py"):
                shutil.copy(STAND_INS / module, info.parent)
            found |= {"TORCH_BUILD": torch, "PYTHONPATH": info.parent}
        return found | more

    return environment


def planned(bench, env, *words):
    outcome = bench("--dry-run", "--json", "--downloads", "all", *words, env=env)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def cells_of(plan, model, framework="pytorch"):
    return [cell for cell in plan["cells"] if (cell["spec"]["model"], cell["spec"]["framework"]) == (model, framework)]


def running(plan):
    return {(cell["spec"]["framework"], cell["spec"]["device"]) for cell in plan["cells"] if not cell.get("reason")}


def test_a_24_gb_gpu_is_found_and_runs_the_default_matrix(bench, machine):
    plan = planned(bench, machine("24"))
    (gpu,) = plan["system"]["gpus"]
    assert (gpu["name"], gpu["memory_gb"], plan["system"]["driver"]) == (
        "Card 24", 25.77, "NVIDIA 580.00",
    )  # fmt: skip
    assert {device for _, device in running(plan)} == {"cuda:0"}
    assert [cell["reason"] for cell in cells_of(plan, "resnet50") + cells_of(plan, "Qwen/Qwen3-8B")] == [""] * 11


@pytest.mark.parametrize(
    ("size", "model", "offload", "fits"),
    [
        ("16", "flux_2_klein_4b", [], False),  # 16 GB of weights, in 17.2
        ("24", "flux_2_klein_4b", [], True),
        ("16", "flux_1_schnell", ["--script-args=--cpu_offload"], False),  # its transformer alone has 24
    ],
)
def test_a_model_too_large_for_the_gpu_is_not_downloaded(bench, machine, size, model, offload, fits):
    plan = planned(bench, machine(size), "--model", model, *offload)
    assert ("of memory on cuda:0" not in (plan["cells"][0].get("reason") or "")) == fits
    assert fits or not plan["downloads"]


def test_a_16_gb_gpu_skips_only_the_largest_models(bench, machine):
    plan = planned(bench, machine("16"))
    too_large = {cell["spec"]["model"] for cell in plan["cells"] if "of memory on" in (cell.get("reason") or "")}
    assert too_large == {
        *("Qwen/Qwen3-8B", "meta-llama/Llama-3.1-8B"),
        *("stable_diffusion_3_5_medium", "flux_2_klein_4b", "z_image_turbo"),
    }
    assert not any("FLUX" in download["name"] for download in plan["downloads"])


@pytest.mark.parametrize(
    ("more", "chosen"),
    [
        ({}, "cuda:1"),
        ({"INTEGRATED": 1}, "cuda:0"),
        ({"ERROR_ON_1": NO_KERNELS}, "cuda:0"),
        ({"ERROR_ON_1": "abort"}, "cuda:0"),
        ({"HIP_VISIBLE_DEVICES": -1}, "cuda:1"),
    ],
    ids=["larger", "discrete", "working", "not aborting", "not hidden"],
)
def test_the_better_of_two_gpus_is_chosen(bench, machine, more, chosen):
    plan = planned(bench, machine("16 24", **more))
    assert {device for _, device in running(plan)} == {chosen}
    assert [gpu["name"] for gpu in plan["system"].get("unused_gpus", [])] == ["Card 24"] * ("ERROR_ON_1" in more)


def test_a_gpu_whose_memory_is_full_is_still_listed(bench, machine):
    plan = planned(bench, machine("24", ERROR_ON_0="CUDA error: out of memory"), "--model", "resnet18")
    assert (len(plan["system"]["gpus"]), plan["system"].get("unused_gpus", [])) == (1, [])


def test_an_nvidia_gpu_is_reported_as_unused_under_a_rocm_build(bench, machine, nvidia_driver):
    plan = planned(bench, machine("24", torch="rocm7.0", INTEGRATED=0, LD_LIBRARY_PATH=nvidia_driver))
    assert ["built without CUDA" in each["cause"] for each in plan["system"]["unused_gpus"]] == [True]


def test_a_rocm_gpu_runs_pytorch_and_names_the_onnx_package_to_install(bench, machine):
    plan = planned(bench, machine("24", torch="rocm7.0"))
    (gpu,) = plan["system"]["gpus"]
    assert (gpu["backend"], gpu["precisions"]) == ("rocm", ["fp32", "fp16", "bf16"])
    assert running(plan) == {("pytorch", "cuda:0")}
    assert "`pip install onnxruntime-migraphx`" in cells_of(plan, "resnet50", "onnx")[0]["reason"]


@pytest.mark.parametrize(
    ("more", "cause", "backend"),
    [
        ({"torch": "cpu"}, "was built without CUDA", "auto"),
        ({"ERROR_ON_0": NO_KERNELS, "CAPABILITY": "6.1"}, "has no kernels for compute capability 6.1", "cu126"),
    ],
)
def test_a_gpu_that_pytorch_cannot_use_is_reported_with_a_remedy(bench, machine, more, cause, backend):
    env = machine("24", **more)
    plan = planned(bench, env)
    (unused,) = plan["system"]["unused_gpus"]
    assert cause in unused["cause"] and REINSTALL.format(backend) in unused["remedy"].replace(" --system", "")
    assert {device for _, device in running(plan)} == {"cpu"}
    assert cause in planned(bench, env, "--model", "resnet18", "--device", "cuda")["cells"][0]["reason"]
    assert not planned(bench, env | {"CUDA_VISIBLE_DEVICES": ""}, "--model", "resnet18")["system"].get("unused_gpus")


def test_an_old_driver_is_reported_on_the_first_and_last_line(bench, machine):
    if not any(each.name.startswith("nvidia-cuda-runtime") for each in metadata.distributions()):
        pytest.skip("needs a build of PyTorch for CUDA")
    outcome = bench.toy("", env=machine("24", torch=None, DRIVER_CUDA=11080, COLUMNS=500))
    first, last = (outcome.err + outcome.out).splitlines()[0], outcome.out.splitlines()[-1]
    assert (
        first
        == last
        == "GPU NOT USED Card 24: its driver runs only CUDA 11.8. Update NVIDIA's driver, to version 580 or later."
    )
    assert outcome.statuses == ["PASS"]
    for ending in (".md", ".html"):
        assert "its driver runs only CUDA 11.8" in outcome.run_file.with_suffix(ending).read_text(encoding="utf-8")


def test_a_driver_for_an_earlier_cuda_suggests_a_matching_pytorch_build(bench, machine):
    if not metadata.version("torch").endswith("cu130") and "cu13" not in str(metadata.requires("torch")):
        pytest.skip("needs a build of PyTorch for CUDA 13")
    (unused,) = planned(bench, machine("24", torch=None, DRIVER_CUDA=12040))["system"]["unused_gpus"]
    assert "its driver is too old: it runs CUDA 12.4" in unused["cause"] and "--torch-backend=cu126" in unused["remedy"]


@pytest.mark.parametrize(
    ("version", "told"), [(110000, ["AMD gfx1100"]), (90010, ["AMD gfx90a"]), (100306, []), (0, [])]
)
def test_an_amd_gpu_is_reported_as_unused_under_a_build_without_rocm(tmp_path, monkeypatch, version, told):
    (node := tmp_path / "nodes" / "1").mkdir(parents=True)
    (node / "properties").write_text(f"simd_count 192\ngfx_target_version {version}\n")
    monkeypatch.setattr(gpus, "KFD", node.parent)
    monkeypatch.setattr(gpus, "_nvidia_gpus", list)
    if sys.modules.get("torch") and (sys.modules["torch"].version.hip or sys.modules["torch"].cuda.is_available()):
        pytest.skip("this machine has a GPU of its own")
    unused = torch_gpus.gpu_facts().get("unused_gpus", [])
    assert [each["name"] for each in unused] == told
    assert all("built without ROCm" in each["cause"] and "--torch-backend=auto" in each["remedy"] for each in unused)
