"""End to end on a real GPU, with no network: python -m pytest -m gpu

With VERIBENCH_TESTS_GPU=cpu the CPU takes its place, which rehearses the tests themselves.
"""

import importlib.util
import json
import os
import re
import sys

import pytest

pytestmark = pytest.mark.gpu
BRIEF = ["--rounds", 1, "--warmup", 1, "--iterations", 2, "--downloads", "none"]
PRODUCT = ["--script", os.path.join(os.path.dirname(__file__), "scripts", "on_gpu.py")]
RESNET = ["--model", "resnet18", "--weights", "random"]
LACKING = re.compile(r"not installed: [^.]+|No module named \S+")


def needs(*modules):
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.fixture(scope="module")
def system():
    needs("numpy", "pydantic", "psutil", "platformdirs", "filelock", "rich", "msgspec", "huggingface_hub", "requests")
    from veribench.utils.machine.system import fingerprint

    return fingerprint()


@pytest.fixture(scope="module")
def gpu(system):
    from veribench.core.schema import Gpu

    if os.environ.get("VERIBENCH_TESTS_GPU") == "cpu":
        return Gpu(device="cpu", name="CPU", precisions=["fp32"])
    assert not system.unused_gpus
    return system.gpus[0] if system.gpus else pytest.skip("no GPU")


@pytest.fixture
def cuda(gpu):
    return gpu if gpu.backend in ("cuda", "rocm") else pytest.skip("needs CUDA or ROCm")


@pytest.fixture
def on_gpu(gpu, bench):
    def run(*words):
        outcome = bench(*BRIEF, *words, "--device", gpu.device, env={"HF_HUB_OFFLINE": 1, "VERIBENCH_DATA": ""})
        if lacking := LACKING.search(" ".join((outcome.out + outcome.err).split())):
            pytest.skip(lacking[0])
        return outcome

    return run


def tiny(kind, *modules):
    needs(*modules)
    from tiny_models import built

    return built(kind)


def supported(gpu, names):
    from veribench.core.common.precision import PRECISIONS

    return [name for name in names if PRECISIONS[name].compute in gpu.precisions]


def test_the_doctor_finds_that_the_gpu_computes(gpu, bench):
    checks = json.loads(bench("--doctor", "--json").out)["checks"]
    assert {"runtime": "PyTorch", "device": gpu.device, "state": "computes"} in checks


def test_every_precision_on_pytorch(on_gpu, gpu):
    names = supported(gpu, ["fp32", "tf32", "fp16", "bf16", "mixed", "mixed_bf16"])
    results = on_gpu(*RESNET, "--framework", "pytorch", "--precision", *names, "--batch_size", 8).passed()
    assert [(r["ran"]["precision"], r["ran"]["device"]) for r in results] == [(name, gpu.device) for name in names]
    for result in results if gpu.backend else ():
        assert result["metrics"].keys() & {"peak_allocator_memory_gb", "peak_device_memory_gb"}


def test_onnx_runtime_uses_the_gpu(on_gpu, gpu, system):
    if gpu.backend != "cuda" or "CUDAExecutionProvider" not in system.providers:
        pytest.skip("needs onnxruntime-gpu and an NVIDIA GPU")
    names = supported(gpu, ["fp32", "tf32", "fp16"])
    results = on_gpu(*RESNET, "--framework", "onnx", "--precision", *names, "--batch_size", 8).passed()
    assert [result["ran"]["precision"] for result in results] == names
    assert min(result["ran"]["device_shares"][gpu.device] for result in results) > 0.8
    assert results[0]["metrics"]["parity_relative_error"] < 1e-4  # with TF32 left on, it would be ten times that


def test_your_own_model_is_checked_against_the_cpu(on_gpu, gpu):
    words = ["--model", "torch.nn:Linear", "--set", "kwargs={in_features: 64, out_features: 8}", "--shape", "B,64"]
    (result,) = on_gpu(*words, "--framework", "pytorch").passed()
    assert (result["ran"]["device"], result["check_level"]) == (gpu.device, "parity" if gpu.backend else "finite")


def test_the_tf32_switch_changes_the_arithmetic(on_gpu, gpu):
    if "tf32" not in gpu.precisions:
        pytest.skip("this GPU has no TF32")
    exact, rounded = on_gpu(*PRODUCT, "--precision", "fp32", "tf32", "--batch_size", 1024).passed()
    assert exact["metrics"]["parity_relative_error"] < 3e-5 < rounded["metrics"]["parity_relative_error"]
    assert (exact["ran"]["evidence"], rounded["ran"]["evidence"]) == ("observed", "configured")


def test_cuda_events_and_the_synchronised_clock_both_wait_for_the_device(on_gpu, cuda):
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
    expected = "fork" if sys.platform == "linux" and gpu.backend != "rocm" else "spawn"
    assert [round_["isolation"] for round_ in result["rounds"]] == [expected] * 3


def test_kernels_and_transfers(on_gpu, gpu):
    outcome = on_gpu("--model", "gpu_ops", "--precision", *supported(gpu, ["fp32", "fp16"]))
    assert len(outcome.passed()) >= 5
    assert ("host to device" in outcome.out) == bool(gpu.backend)


def test_training(on_gpu, gpu):
    names = supported(gpu, ["fp32", "fp16", "bf16"])
    results = on_gpu("--mode", "training", *RESNET, "--precision", *names).passed()
    assert [result["ran"]["precision"] for result in results] == ["fp32", "amp_fp16", "amp_bf16"][: len(names)]


def test_detection(on_gpu, gpu):
    results = on_gpu("--model", "yolo11s", "--weights", "random", "--framework", "pytorch", "--batch_size", 1).passed()
    assert {result["ran"]["device"] for result in results} == {gpu.device}


@pytest.mark.parametrize("offload", ["", "--cpu_offload"])
def test_image_generation(on_gpu, gpu, offload):
    if offload and not gpu.backend:
        pytest.skip("needs a GPU")
    pipeline = tiny("pipeline", "diffusers", "transformers") / "tiny-sd"
    (result,) = on_gpu("--model", pipeline, "--script-args", f"--steps 6 {offload}").passed()
    assert (result["ran"]["precision"], result["ran"]["device"]) == ("fp16" if gpu.backend else "fp32", gpu.device)


def test_power_and_state(on_gpu, gpu):
    needs("pynvml")
    if gpu.backend != "cuda":
        pytest.skip("needs NVML")
    words = ["--batch_size", 8192, "--script-args", "--repeat 20", "--iterations", 30, "--power"]
    (result,) = on_gpu(*PRODUCT, *words).passed()
    assert 1 < result["metrics"]["mean_power_w"] < 2000
    assert result["rounds"][0]["device_state"]["gpu_clock_mhz"] > 0


@pytest.mark.parametrize("variant", ["channels_last", "compile", "aot"])
def test_variants_and_profiling(on_gpu, gpu, variant):
    precision = supported(gpu, ["fp16", "fp32"])[0]
    words = ["--variant", variant, "--precision", precision, "--batch_size", 4, "--framework", "pytorch", "--profile"]
    result = on_gpu(*RESNET, *words).result
    if result["status"] == "SKIP" and re.search("needs (Triton|the)|finds no", result["reason"]):
        pytest.skip(result["reason"])
    assert result["status"] == "PASS", result["reason"]
    assert (result["ran"]["precision"], result["ran"]["device"]) == (precision, gpu.device)
    assert result["profile"]["compute_ms"] > 0


def test_sentiment_at_batch_1_also_as_a_cuda_graph(on_gpu, gpu):
    model, variants = tiny("language", "transformers") / "sentiment", ["eager"]
    variants += ["cuda_graph"] if gpu.backend in ("cuda", "rocm") else []
    words = ["--variant", *variants, "--framework", "pytorch", "--precision", "fp32", "--batch_size", 1]
    assert [result["check_level"] for result in on_gpu("--model", model, *words).passed()] == ["known_answer"] * len(
        variants
    )


def test_the_ceilings_and_the_layers_of_a_large_product(on_gpu, gpu):
    model = os.path.join(os.path.dirname(__file__), "scripts", "explained_models.py:stack")
    words = ["--set", "kwargs.width=2048", "kwargs.hidden=2048", "--shape", "1024,2048", "--precision", "fp32"]
    (result,) = on_gpu("--model", model, *words, "--profile").passed()
    assert (result["bound"], "blocks.7" in {layer["name"] for layer in result["profile"]["layers"]}) == (
        "compute",
        True,
    )


def test_compiled_and_quantized_decoding(on_gpu, gpu):
    needs("torchao")
    names = ["int8_weights", "int4_weights", "int8_dynamic", "fp8"]
    words = ["--weights", "random", "--variant", "eager", "compile", "--batch_size", 1, "--max_tokens", 8]
    results = on_gpu("--model", tiny("language", "transformers") / "llama", "--precision", *names, *words).results
    for result in results:
        if result["status"] == "SKIP":
            assert re.search("fp8|bf16|NVIDIA or AMD", result["reason"]), result["reason"]
        else:
            assert (result["status"], result["ran"]["device"]) == ("PASS", gpu.device), result["reason"]
            assert result["ran"]["converted_weights"] > 0


def test_text_generation(on_gpu, gpu):
    words = ["--weights", "random", "--batch_size", 1, 8, "--script-args", "--max_tokens 8"]
    results = on_gpu("--model", tiny("language", "transformers") / "llama", *words).passed()
    assert [(result["batch_size"], result["ran"]["device"]) for result in results] == [(1, gpu.device), (8, gpu.device)]
