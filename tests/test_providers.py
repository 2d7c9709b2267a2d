"""A real second provider: the WebGPU plugin, on a Vulkan driver that computes on the CPU."""

import importlib.util
import json
import os
from pathlib import Path

from veribench.benchmarks.onnx import model_cache as export
from veribench.benchmarks.onnx import session, tensorrt
from veribench.benchmarks.onnx.files import onnx_files
from veribench.core.common import providers
from veribench.core.common.errors import Skip
from veribench.core.schema import Spec

import numpy as np
import onnxruntime
import pytest

import onnx_graphs
from helpers import BRIEF, ROOT, check, lacking, made_up_system, plan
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
def test_a_whole_graph_and_one_with_an_operator_left_on_the_cpu(bench, lavapipe):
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
def test_it_is_exported_gated_and_diagnosed(bench, compare, lavapipe):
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
def test_a_model_that_the_cpu_cannot_vouch_for_says_so(bench, lavapipe):
    nodes = [node("RandomNormalLike", ["h"], ["n"]), node("Add", ["h", "n"], ["y"])]
    (result,) = bench("--model", onnx_graphs.product("m.onnx", *nodes), "--provider", "WebGPU", *BRIEF).passed()
    assert (
        "not compared: nothing shows that webgpu gets it right: its outputs differ from call to call"
        in result["warnings"]
    )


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
def test_a_provider_with_a_device_of_its_own(asked, device, remedy):
    words, system = ["--model", onnx_graphs.product("m.onnx"), "--provider", asked], made_up_system()
    assert remedy in plan(words, system).cells[0].skip
    system.providers.append(providers.full_name(asked.partition(":")[0]))
    (cell,) = plan(words, system).cells
    assert (cell.skip, cell.spec.device) == (None, device)


def test_tensorrts_engines_are_kept_by_content():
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
    monkeypatch.setattr(export, "_in_its_precision", lambda task: {"onnx": "m.onnx"})
    for device, files in {"cpu": 2, "mps": 1}.items():
        file = Path(export.prepare_onnx_file(type("Task", (), {"spec": Spec(device=device)}))["onnx"])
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


@pytest.mark.server
def test_a_cell_whose_products_stay_on_the_cpu_is_labelled_so(bench, lavapipe):
    model = between_convolutions("m.onnx", node("Relu", ["a"], ["b"]))
    outcome = bench("--model", model, "--provider", "WebGPU", "--precision", "int8_dynamic", *BRIEF)
    assert (outcome.result["ran"]["device"], "cpu (asked webgpu)" in outcome.out) == ("cpu", True)
