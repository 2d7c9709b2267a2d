"""End to end on a real GPU: python -m pytest -m gpu"""

import sys

from veribench.core.precision import PRECISIONS
from veribench.utils.machine.system import fingerprint

import pytest

from helpers import BRIEF, SCRIPTS, hub_model
from tiny_models import built

pytestmark = pytest.mark.gpu
PRODUCT = ["--script", SCRIPTS / "on_gpu.py", *BRIEF]


@pytest.fixture(scope="module")
def gpu():
    gpus = fingerprint().gpus
    return gpus[0] if gpus else pytest.skip("no GPU")


@pytest.fixture
def cuda(gpu):
    return gpu if gpu.backend != "mps" else pytest.skip("needs CUDA or ROCm")


@pytest.fixture
def on_gpu(bench, gpu):
    return lambda *words, **options: bench(*words, "--device", gpu.device, **options)


def supported(gpu, names):
    return [name for name in names if PRECISIONS[name].compute in gpu.precisions]


def test_every_precision_on_pytorch(on_gpu, gpu):
    hub_model("timm/resnet18.a1_in1k")
    names = supported(gpu, PRECISIONS)
    results = on_gpu(
        "--model", "resnet18", "--framework", "pytorch", "--precision", *names, "--batch_size", 8, *BRIEF
    ).passed()
    assert [(r["ran"]["precision"], r["ran"]["device"]) for r in results] == [(name, gpu.device) for name in names]
    assert all(result["metrics"].keys() & {"peak_allocator_memory_gb", "peak_device_memory_gb"} for result in results)


def test_onnx_runtime_uses_the_gpu(on_gpu, gpu):
    if gpu.backend != "cuda" or "CUDAExecutionProvider" not in fingerprint().providers:
        pytest.skip("needs onnxruntime-gpu and an NVIDIA GPU")
    hub_model("timm/resnet18.a1_in1k")
    names = supported(gpu, ["fp32", "tf32", "fp16"])
    results = on_gpu(
        "--model", "resnet18", "--framework", "onnx", "--precision", *names, "--batch_size", 8, *BRIEF
    ).passed()
    assert [result["ran"]["precision"] for result in results] == names
    assert min(result["ran"]["device_shares"][gpu.device] for result in results) > 0.8
    assert results[0]["metrics"]["parity_relative_error"] < 1e-4  # with TF32 left on, it would be ten times that


def test_the_tf32_switch_changes_the_arithmetic(on_gpu, gpu):
    if "tf32" not in gpu.precisions:
        pytest.skip("this GPU has no TF32")
    exact, rounded = on_gpu(*PRODUCT, "--precision", "fp32", "tf32", "--batch_size", 1024).passed()
    assert exact["metrics"]["parity_relative_error"] < 3e-5 < rounded["metrics"]["parity_relative_error"]
    assert (exact["ran"]["evidence"], rounded["ran"]["evidence"]) == ("observed", "configured")


def test_events_and_the_synchronised_clock_both_wait_for_the_device(on_gpu, cuda):
    words = [*PRODUCT, "--batch_size", 8192, "--script-args"]
    (events,), (clock,) = (on_gpu(*words, f"--repeat 20 {flag}").passed() for flag in ("--events", ""))
    assert (events["rounds"][0]["clock"], clock["rounds"][0]["clock"]) == ("events", "synchronised")
    # A clock that did not wait would see only the launches, and so more than a PFLOP/s of IEEE fp32.
    impossibly_short_ms = 20 * 2 * 8192 * 4096**2 / 1e12
    assert min(result["metrics"]["latency_p50_ms"] for result in (events, clock)) > impossibly_short_ms


def test_running_out_of_device_memory(on_gpu, cuda):
    outcome = on_gpu(*PRODUCT, "--batch_size", 1, 2**28, 2**29)
    assert outcome.statuses == ["PASS", "FAIL", "SKIP"]
    assert outcome.results[1]["reason"].startswith("OOM:")


def test_forking_is_used_only_where_it_is_safe(on_gpu, gpu):
    (result,) = on_gpu(*PRODUCT, "--rounds", 3).passed()
    expected = "fork" if sys.platform == "linux" and gpu.backend == "cuda" else "spawn"
    assert [round_["isolation"] for round_ in result["rounds"]] == [expected] * 3


def test_kernels_and_transfers(on_gpu, gpu):
    outcome = on_gpu("--model", "gpu_ops", *BRIEF)
    measured = [result for result in outcome.results if result["precision"] in gpu.precisions]
    assert {result["status"] for result in measured} == {"PASS"}, outcome.out
    assert "host to device" in outcome.out


def test_training(on_gpu, gpu):
    hub_model("timm/resnet18.a1_in1k")
    names = supported(gpu, ["fp32", "fp16", "bf16"])
    results = on_gpu("--mode", "training", "--model", "resnet18", "--precision", *names, *BRIEF).passed()
    assert [result["ran"]["precision"] for result in results] == ["fp32", "amp_fp16", "amp_bf16"][: len(names)]


def test_detection(on_gpu, gpu):
    env = {"VERIBENCH_DATA": "", "VERIBENCH_DOWNLOADS": "none"}
    outcome = on_gpu("--model", built("detector") / "trained.pt", *BRIEF, env=env)
    assert "FAIL" not in outcome.statuses, outcome.out
    assert outcome.results[0]["ran"]["device"] == gpu.device


@pytest.mark.parametrize("offload", ["", "--cpu_offload"])
def test_image_generation(on_gpu, gpu, offload):
    (result,) = on_gpu(
        "--model", built("pipeline") / "tiny-sd", "--script-args", f"--steps 6 {offload}", *BRIEF
    ).passed()
    assert (result["ran"]["precision"], result["ran"]["device"]) == ("fp16", gpu.device)


def test_power_and_state(on_gpu, gpu):
    if gpu.backend != "cuda":
        pytest.skip("needs NVML")
    (result,) = on_gpu("--script", SCRIPTS / "on_gpu.py", "--batch_size", 4096, "--rounds", 1, "--power").passed()
    assert 1 < result["metrics"]["mean_power_w"] < 2000
    assert result["rounds"][0]["device_state"]["gpu_clock_mhz"] > 0


def test_variants_and_the_profile(on_gpu, cuda):
    hub_model("timm/resnet18.a1_in1k")
    words = ["--variant", "channels_last", "compile", "aot", "cuda_graph", "--precision", "fp16", "--batch_size", 4]
    for result in on_gpu("--model", "resnet18", "--framework", "pytorch", *words, "--profile", *BRIEF).passed():
        assert (result["ran"]["precision"], result["ran"]["device"]) == ("fp16", cuda.device)
        assert min(result["profile"]["copy_in_ms"], result["profile"]["operators"][0]["ms"]) > 0


def test_text_generation(on_gpu, gpu):
    hub_model(model := "HuggingFaceTB/SmolLM2-135M-Instruct")
    results = on_gpu("--model", model, "--script-args", "--max_tokens 8", *BRIEF).passed()
    assert [(result["batch_size"], result["ran"]["device"]) for result in results] == [(1, gpu.device), (8, gpu.device)]
