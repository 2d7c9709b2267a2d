"""ONNX Runtime's execution providers, including the real WebGPU plugin on a Vulkan driver that runs on the CPU."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

from veribench.benchmarks.onnx import inspection, model_cache, session, tensorrt, vitis
from veribench.benchmarks.onnx.files import onnx_files
from veribench.benchmarks.onnx.harness import OnnxHarness
from veribench.benchmarks.onnx.session import provider_chain
from veribench.core.common import providers
from veribench.core.common.errors import Skip
from veribench.core.schema import RuntimeOptions, Spec

import numpy as np
import onnxruntime
import pytest

import onnx_graphs
from helpers import BRIEF, ROOT, check, lacking, made_up_system, measure_here, plan
from onnx_graphs import node, noise, tensor

WEBGPU = "WebGpuExecutionProvider"


@pytest.fixture
def lavapipe(monkeypatch):
    driver = next(ROOT.glob(".venv/servers/mesa-lavapipe/share/vulkan/icd.d/lvp_icd*"), None)
    if not driver or not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        lacking("needs mesa-lavapipe and onnxruntime-ep-webgpu, which .ci/run installs")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


def between_convolutions(name, *nodes, **constants):
    """The nodes lead from `a` to `b`."""
    first, last = (node("Conv", [x, "w"], [y], pads=[1] * 4) for x, y in ("xa", "by"))
    return onnx_graphs.save(
        name, [first, *nodes, last], [tensor("x", ["batch", 8, 8, 8])], w=noise(8, 8, 3, 3), **constants
    )


@pytest.mark.server
def test_webgpu_reports_full_and_partial_offload(bench, lavapipe):
    between_convolutions("whole.onnx", node("Relu", ["a"], ["b"]))
    steps = [("Relu", "a", "r"), ("Det", "r", "d"), ("Tanh", "d", "t"), ("Unsqueeze", "tx", "u"), ("Mul", "ru", "b")]
    nodes = [node(kind, ["axes" if name == "x" else name for name in ins], [out]) for kind, ins, out in steps]
    between_convolutions("split.onnx", *nodes, axes=np.array([2, 3]))
    outcome = bench("--model", "whole.onnx", "split.onnx", "--provider", "WebGPU", "--profile", *BRIEF)
    whole, split = outcome.passed()
    assert (whole["device"], whole["ran"]["provider_shares"], whole["ran"]["partitions"]) == ("webgpu", {WEBGPU: 1}, 1)
    assert (split["ran"]["cpu_operators"], split["ran"]["partitions"]) == ({"Det": 1}, 2)
    # Its own seven nodes, and the four that turn the layout before and after each convolution.
    assert split["ran"]["device_shares"] == pytest.approx({"webgpu": 10 / 11, "cpu": 1 / 11}, abs=1e-4)
    assert [each["id"] for each in outcome.run["findings"] if each["kind"] == "partial offload"] == [split["id"]]
    assert {"Conv", "Det"} <= {each["name"] for each in split["profile"]["operators"]}
    assert "shows the time to launch it" in outcome.out
    assert json.loads((outcome.folder / split["artifacts"]["trace"]).read_bytes())
    for result in (whole, split):
        assert check(result, "parity")["passed"]
        assert f"CPU only: {WEBGPU} found no device but the CPU" in result["warnings"]


@pytest.mark.server
def test_webgpu_works_with_export_compare_and_doctor(bench, compare, lavapipe):
    words = ["--model", onnx_graphs.product("m.onnx"), "--provider", "webgpu", *BRIEF]
    bench(*words, "--export", "ship").passed()
    assert "plugin.get_library_path()" in Path("ship/README.md").read_text(encoding="utf-8")
    bench(*words).passed()
    assert "webgpu" in compare("previous", "last").out
    checks = json.loads(bench("--doctor", "--json").out)["checks"]
    assert [each["state"] for each in checks if each.get("device") == "webgpu"] == ["computes"]


@pytest.mark.server
def test_a_plugin_without_a_device_is_a_skip(bench, lavapipe, monkeypatch):
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")
    if any(name.startswith("renderD") for name in (os.listdir("/dev/dri") if os.path.isdir("/dev/dri") else ())):
        pytest.skip("this machine has a GPU")
    result = bench("--model", onnx_graphs.product("m.onnx"), "--provider", "WebGPU", *BRIEF).result
    assert (result["status"], "offers no device on this machine" in result["reason"]) == ("SKIP", True)
    assert "apt install libvulkan1" in result["reason"]


@pytest.mark.server
def test_a_model_with_random_outputs_warns_that_it_was_not_compared_with_the_cpu(bench, lavapipe):
    nodes = [node("RandomNormalLike", ["h"], ["n"]), node("Add", ["h", "n"], ["y"])]
    (result,) = bench("--model", onnx_graphs.product("m.onnx", *nodes), "--provider", "WebGPU", *BRIEF).passed()
    assert (
        "not compared: nothing shows that webgpu gets it right: its outputs differ from call to call"
        in result["warnings"]
    )


@pytest.mark.server
def test_a_cell_whose_multiply_adds_stay_on_the_cpu_is_labelled_cpu(bench, lavapipe):
    model = between_convolutions("m.onnx", node("Relu", ["a"], ["b"]))
    outcome = bench("--model", model, "--provider", "WebGPU", "--precision", "int8_dynamic", *BRIEF)
    assert (outcome.result["ran"]["device"], "cpu (asked webgpu)" in outcome.out) == ("cpu", True)


@pytest.mark.parametrize(
    ("asked", "device", "remedy"),
    [
        (
            "OpenVINO:device_type=CPU",
            "openvino",
            "`pip uninstall -y onnxruntime-gpu`, then `pip install onnxruntime-openvino`",
        ),
        ("VitisAI", "vitisai", "Ryzen AI Software"),
        ("QNN", "qnn", "Run `pip install onnxruntime-qnn`"),
        ("DirectML", "dml", "`pip install onnxruntime-directml`"),
    ],
)
def test_a_provider_names_its_device_or_how_to_install_it(asked, device, remedy):
    words, system = ["--model", onnx_graphs.product("m.onnx"), "--provider", asked], made_up_system()
    assert remedy in plan(words, system).cells[0].skip
    system.providers.append(providers.full_provider_name(asked.partition(":")[0]))
    (cell,) = plan(words, system).cells
    assert (cell.skip, cell.spec.device) == (None, device)


@pytest.mark.model
def test_a_provider_that_cannot_load_is_skipped_instead_of_falling_back_to_the_cpu():
    from veribench.benchmarks.onnx.session import open_session

    from onnxruntime.datasets import get_example

    with pytest.raises(Skip, match="CUDAExecutionProvider"):
        open_session(get_example("sigmoid.onnx"), Spec(device="cuda:99", provider="CUDAExecutionProvider"))


def test_the_users_provider_options_are_added_to_the_defaults():
    (planned,) = plan(
        "--model resnet18 --framework onnx --batch_size 1 --provider cuda:cudnn_conv_algo_search=HEURISTIC"
    ).cells
    assert provider_chain(planned.spec, "unused") == [
        ("CUDAExecutionProvider", {"device_id": "0", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})
    ]


def test_partitions_and_operators_left_on_the_cpu_are_counted():
    order = [("Npu_1_0", "Npu"), ("MemcpyToHost", "Npu"), ("Resize", "CPU"), ("Resize", "CPU"), ("Npu_1_1", "Npu")]
    nodes = [
        {"operator": op, "provider": f"{name}ExecutionProvider", "ms": 1, "type": "int8", "work": 0, "elements": 1}
        for op, name in order
    ]
    found = inspection.summarize_nodes(nodes, Spec(provider="NpuExecutionProvider"))
    assert (found["partitions"], found["cpu_operators"], found["opaque"]) == (2, {"Resize": 2}, True)


def test_both_of_vitis_names_for_the_cpu_count_as_the_cpu(tmp_path):
    rows = [
        {"name": name, "nodeNum": count} for name, count in {"all": 10, "CPU": 1, "VITIS_EP_CPU": 3, "NPU": 6}.items()
    ]
    (tmp_path / vitis.REPORT_FILE).write_text(json.dumps({"deviceStat": rows}))
    assert vitis.nodes_by_device({"cache_dir": str(tmp_path), "cache_key": ""}) == {"vitisai": 6, "cpu": 4}


def test_tensorrt_engines_are_cached_by_model_content():
    def folder(name, weights, **settings):
        onnx_graphs.save(name, [node("MatMul", ["x", "w"], ["y"])], [tensor("x", [1, 4])], w=weights)
        return tensorrt.cache_options(name, settings)["trt_engine_cache_path"]

    first = folder("a/m.onnx", noise(4, 4))
    assert folder("b/m.onnx", noise(4, 4)) == first
    assert len({first, folder("a/m.onnx", noise(4, 4) * 2), folder("b/m.onnx", noise(4, 4), trt_fp16_enable=1)}) == 3


def test_tensorrt_names_the_version_that_this_wheel_needs():
    if tensorrt.PROVIDER not in onnxruntime.get_available_providers() or importlib.util.find_spec("tensorrt_libs"):
        pytest.skip("needs onnxruntime-gpu, and no TensorRT")
    with pytest.raises(Skip, match=r'needs TensorRT (\d+)\. Run `pip install "tensorrt(-cu\d+)?==\1\.\*"`'):
        tensorrt.preload()


def test_coreml_gets_its_weights_in_one_file(monkeypatch):
    onnx_graphs.product("m.onnx", options={"save_as_external_data": True, "location": "w.data"})
    monkeypatch.setattr(model_cache, "_in_cell_precision", lambda task: {"onnx": "m.onnx"})
    for device, files in {"cpu": 2, "mps": 1}.items():
        file = Path(model_cache.prepare_onnx_file(type("Task", (), {"spec": Spec(device=device)}))["onnx"])
        assert len(onnx_files(file)) == files
    got = onnxruntime.InferenceSession(file.read_bytes()).run(None, {"x": noise(2, 32)})[0]
    assert got == pytest.approx(noise(2, 32) @ noise(32, 32), abs=1e-5)


def test_openvinos_provider_gets_the_cells_threads_and_no_emulated_half():
    system, words = made_up_system(), ["--model", onnx_graphs.product("m.onnx"), "--threads", 3, "--provider"]
    system.providers.append(providers.OPENVINO)
    options = [
        session.provider_chain(cell.spec, "m.onnx")[0][1]
        for cell in plan(
            [*words, "OpenVINO:device_type=GPU", "OpenVINO:device_type=AUTO:GPU,CPU,num_of_threads=5"], system
        ).cells
    ]
    assert options == [
        {"device_type": "GPU", "precision": "FP32", "num_of_threads": "3"},
        {"device_type": "AUTO:GPU,CPU", "num_of_threads": "5"},
    ]
    assert "would compute in fp32" in plan([*words, "OpenVINO", "--precision", "fp16"], system).cells[0].skip


@pytest.mark.parametrize(
    ("provider", "options", "computed", "bound"),
    [
        ("VitisAI", {}, "bf16", 0.1),
        ("QNN", {"backend_path": "QnnHtp.dll"}, "fp16", 0.02),
        ("QNN", {"backend_type": "cpu"}, "fp32", 0.001),
        ("CUDA", {}, "fp32", 0.001),
    ],
)
def test_a_provider_that_computes_fp32_in_half_precision_gets_that_parity_bound(provider, options, computed, bound):
    spec = Spec(provider=f"{provider}ExecutionProvider", runtime=RuntimeOptions(provider_options=options))
    harness = OnnxHarness(spec.model_copy(update={"use_case": "forward"}), argparse.Namespace())
    assert (spec.compute_precision, harness.parity_bound(), harness.task.is_lossy) == (computed, bound, bound > 0.001)


@pytest.mark.model
def test_a_provider_that_computes_fp32_in_half_precision_is_labelled_as_configured(monkeypatch):
    """The CPU stands in for the NPU."""
    monkeypatch.setattr("veribench.core.schema.spec.half_type_for_fp32", lambda *_: "bf16")
    source = str(Path(onnx_graphs.product("m.onnx")).absolute())
    result = measure_here(OnnxHarness, framework="onnx", use_case="forward", source=source, batch_size=1)
    assert (result.status, result.ran.precision, result.ran.evidence) == ("PASS", "bf16", "configured")
    assert "bound 0.1" in next(each.detail for each in result.checks if each.name == "parity")
