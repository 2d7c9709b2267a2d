"""ComfyUI, against a fake that caches and refuses as the real server does."""

import json
import shutil

from veribench.benchmarks.comfyui import graphs
from veribench.core.errors import UsageError

import pytest

import fakes
from fakes import FakeComfyUi, serving
from helpers import BRIEF, is_gone, plan

SCHNELL = ["--model", "comfyui_flux_schnell", *BRIEF]


def own_workflow():
    return graphs.flux({"unet": "mine.safetensors", "size": 64, "steps": 2, "guidance": 1}, "a café", 3)


def test_time_is_the_servers_and_covers_all_but_loading(bench):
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
def test_faults_are_named(bench, fault, status, reason):
    with serving(FakeComfyUi(fault)) as server:
        result = bench(*SCHNELL, "--comfyui", server.url).result
    assert (result["status"], reason in result["reason"]) == (status, True), result["reason"]


@pytest.mark.parametrize(("fault", "interrupts"), [("stall", 1), ("queued", 0)])
def test_a_timeout_takes_only_our_own_job_off_the_server(bench, fault, interrupts):
    with serving(FakeComfyUi(fault)) as server:
        assert bench(*SCHNELL, "--comfyui", server.url, "--timeout", 4).result["reason"].startswith("timeout")
    (deleted,) = [body["delete"] for path, body in server.requests if path == "/queue" and body]
    assert [body for path, body in server.requests if path == "/interrupt"] == [{"prompt_id": deleted[0]}] * interrupts


def test_an_own_workflow_runs_on_a_server_started_from_a_checkout(bench):
    (checkout := bench.cwd / "Comfy UI").mkdir()
    shutil.copy(fakes.__file__, checkout / "main.py")
    workflow = own_workflow() | {"dice": {"class_type": "PrimitiveInt", "inputs": {"value": 1}}}
    workflow["sampler"]["inputs"]["seed"] = ["dice", 0]
    (bench.cwd / "mine.json").write_text(json.dumps(workflow, ensure_ascii=False), encoding="utf-16")
    (result,) = bench("--model", "mine.json", "--comfyui", checkout, "--device", "cpu", *BRIEF).passed()
    assert result["metrics"]["seconds_per_image"] == pytest.approx(3 / 3)
    started = json.loads((checkout / "started.json").read_text())
    assert {"127.0.0.1", "--cache-classic", "--disable-api-nodes", "--cpu"} <= set(started["flags"])
    assert is_gone(started["pid"])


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
def test_other_json_is_explained(tmp_path, text, cause):
    (tmp_path / "w.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        plan(["--model", tmp_path / "w.json"])


def test_no_server_is_a_skip():
    assert ["no ComfyUI server at" in cell.skip for cell in plan("--framework comfyui").cells] == [True, True]
