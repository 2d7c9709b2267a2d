"""Image generation on ComfyUI, against a fake server that caches and refuses as the real one does."""

import json
import shutil
from pathlib import Path

from veribench.benchmarks.comfyui import workflows
from veribench.benchmarks.comfyui.image_generation import ComfyUiWorkflow
from veribench.core.common.errors import Skip, UsageError
from veribench.core.common.notices import WarningKind

import pytest

import fake_servers
from fake_servers import FakeComfyUi, serving
from helpers import BRIEF, ending_of, is_gone, measure_served, plan

SCHNELL = ["--model", "comfyui_flux_schnell", *BRIEF]
FLUX = {"source": "comfyui_flux_schnell", "use_case": "image_generation"}


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def own_workflow():
    return workflows.flux_workflow({"unet": "mine.safetensors", "size": 64, "steps": 2, "guidance": 1}, "a café", 3)


def test_timing_comes_from_the_server_and_excludes_only_model_loading(bench):
    with serving(FakeComfyUi()) as server:
        outcome = bench(*SCHNELL, "--batch_size", 2, "--rounds", 2, "--comfyui", server.url)
    (result,) = outcome.passed()
    assert result["metrics"]["seconds_per_image"] == pytest.approx((0.2 + 2.5 + 0.3) / 2)
    assert result["rounds"][0]["first_call_ms"] == 12_000
    assert (result["ran"]["device"], result["ran"]["server"]) == ("cpu", "ComfyUI 0.3.64")
    assert "peak_host_memory_gb" not in result["metrics"]
    assert (outcome.folder / result["artifacts"]["image"]).is_file()


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("no_file", "SKIP", "does not have flux1-schnell.safetensors"),
        ("partly_valid", "SKIP", "does not have flux1-schnell.safetensors"),
        ("oom", "FAIL", "OOM: ComfyUI failed in KSampler"),
        ("blank", "FAIL", "not_blank"),
        ("rubbish", "FAIL", "is not an image"),
        ("cache_none", "FAIL", "loaded the weights again"),
    ],
)
def test_server_faults_are_named(fault, status, reason):
    with serving(FakeComfyUi(fault)) as server:
        ending = ending_of(lambda: measure_served(ComfyUiWorkflow, **FLUX, server=server.url))
    assert (ending[0], reason in ending[1]) == (status, True), ending


@pytest.mark.parametrize(("fault", "interrupts"), [("stall", 1), ("queued", 0)])
def test_a_timeout_cancels_only_our_own_job(bench, fault, interrupts):
    with serving(FakeComfyUi(fault)) as server:
        assert bench(*SCHNELL, "--comfyui", server.url, "--timeout", 4).result["reason"].startswith("timeout")
    (deleted,) = [body["delete"] for path, body in server.requests if path == "/queue" and body]
    assert [body for path, body in server.requests if path == "/interrupt"] == [{"prompt_id": deleted[0]}] * interrupts


def test_a_users_workflow_runs_on_a_server_started_from_a_checkout(bench):
    (checkout := bench.cwd / "Comfy UI").mkdir()
    shutil.copy(fake_servers.__file__, checkout / "main.py")
    workflow = own_workflow() | {
        "seed": node("PrimitiveInt", value=1),
        "width": node("PrimitiveInt", value=64),
        "height": node("ComfySwitchNode", switch=True, on_true=["width", 0], on_false=["width", 0]),
        "subject": node("PrimitiveString", value="a café"),
        "joined": node("StringConcatenate", string_a=["subject", 0], string_b=["subject", 0], delimiter=", "),
        "extracted": node("JsonExtractString", json_string=["joined", 0], key="a"),
        "unused": node("VAELoader", vae_name="other.safetensors"),
        "not chosen": node("UNETLoader", unet_name="other.safetensors"),
        "either": node("ComfySwitchNode", switch=False, on_false=["unet", 0], on_true=["not chosen", 0]),
    }
    workflow["sampler"]["inputs"] |= {"seed": ["seed", 0], "model": ["either", 0]}
    workflow["canvas"]["inputs"] |= {"width": ["width", 0], "height": ["height", 0]}
    workflow["text"]["inputs"]["text"] = ["extracted", 0]
    (bench.cwd / "mine.json").write_text(json.dumps(workflow, ensure_ascii=False), encoding="utf-16")
    (result,) = bench("--model", "mine.json", "--comfyui", checkout, "--device", "cpu", *BRIEF).passed()
    assert result["metrics"]["seconds_per_image"] == pytest.approx(3 / 3)
    started = json.loads((checkout / "started.json").read_text())
    assert {"127.0.0.1", "--cache-classic", "--disable-api-nodes", "--cpu"} <= set(started["flags"])
    assert is_gone(started["pid"])


def test_the_newest_release_starts_isolated_and_on_the_requested_gpu(tmp_path, monkeypatch):
    shutil.copy(fake_servers.__file__, "main.py")
    Path("newest").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    result = measure_served(ComfyUiWorkflow, **FLUX, server=str(tmp_path), device="cuda:1")
    started = json.loads(Path("started.json").read_text())
    assert (result.status, result.ran.device, started["card"]) == ("PASS", "cuda:1", "3")
    assert {"--offline", "--disable-assets", "--temp-directory"} <= set(started["flags"])
    assert "--disable-api-nodes" not in started["flags"]
    assert result.metrics["server_device_memory_gb"] == pytest.approx(12)


def test_a_running_server_reports_its_real_gpu_and_its_memory_only_if_known(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with serving(FakeComfyUi(on_a_gpu=True, argv=["main.py", "--cuda-device", "3"])) as server:
        url = server.url.replace("//", "//me:hunter22@")
        first, again = (measure_served(ComfyUiWorkflow, **FLUX, server=url) for _ in range(2))
        with pytest.raises(Skip, match="it ran on cuda:1"):
            measure_served(ComfyUiWorkflow, **FLUX, server=url, device="cuda:0")
        for given in (url, url.removeprefix("http://")):
            assert "hunter22" not in str(plan(["--model", "comfyui_flux_schnell", "--comfyui", given]))
        with pytest.raises(UsageError, match=r"^comfyui: should be an http or https URL\.$"):
            plan(["--model", "comfyui_flux_schnell", "--comfyui", url.replace("hunter", "hun/ter")])
    assert (first.ran.device, first.metrics["server_device_memory_gb"]) == ("cuda:1", pytest.approx(12))
    assert "server_device_memory_gb" not in again.metrics and again.warning_text(WarningKind.NO_MEMORY_FIGURE)
    assert server.logins == {"Basic bWU6aHVudGVyMjI="}


def test_a_sample_whose_real_work_was_cached_is_refused(bench):
    workflow = own_workflow() | {
        "photo": {"class_type": "EmptyImage", "inputs": {}},
        "canvas": {"class_type": "VAEEncode", "inputs": {"pixels": ["photo", 0], "vae": ["vae", 0]}},
    }
    (bench.cwd / "mine.json").write_text(json.dumps(workflow))
    with serving(FakeComfyUi()) as server:
        result = bench("--model", "mine.json", "--comfyui", server.url, *BRIEF).result
    assert "took VAEEncode from its cache" in result["reason"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"nodes": [], "links": []}', r"Export \(API\)"),
        ('{"a": 1}', "not a ComfyUI workflow"),
        ("{", "not valid JSON"),
    ],
)
def test_json_that_is_not_an_api_workflow_is_explained(tmp_path, text, cause):
    (tmp_path / "w.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        plan(["--model", tmp_path / "w.json"])


def test_no_server_is_a_skip():
    assert ["no ComfyUI server at" in cell.skip for cell in plan("--framework comfyui").cells] == [True, True]
