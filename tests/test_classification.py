"""Real classifiers on the real runtimes."""

import shutil
import subprocess
import sys

from veribench.core.common.errors import Skip
from veribench.core.schema import Spec

import pytest

from helpers import BRIEF, ROOT, check, hub_model, strict_json

pytestmark = pytest.mark.model
ONE = ["--precision", "fp32", "--batch_size", 2, "--device", "cpu", *BRIEF]


def test_the_main_job(bench):
    for name in ("resnet18", "resnet50"):
        hub_model(f"timm/{name}.a1_in1k")
    words = "--framework pytorch onnx --model resnet18 resnet50 --precision fp32 --batch_size 1 4 --device cpu"
    outcome = bench(*words.split(), *BRIEF)
    results = outcome.passed()
    assert (len(results), len(outcome.history), outcome.out.count("PASS ")) == (8, 8, 8)
    assert {".json", ".csv", ".md"} <= {path.suffix for path in bench.folder.glob("run_*")}
    for result in results:
        ran, metrics = result["ran"], result["metrics"]
        assert (ran["precision_shares"], ran["device_shares"]) == ({"fp32": 1}, {"cpu": 1})
        assert (ran["precision"], ran["threads"], ran["evidence"]) == ("fp32", 1, "observed")
        assert result["check_level"] == "known_answer"
        assert metrics["parity_relative_error"] < 1e-4
        assert metrics["parameters"] == {"resnet18": 11_689_512, "resnet50": 25_557_032}[result["model"]]
        assert metrics["weights_gb"] == pytest.approx(metrics["parameters"] * 4e-9, rel=0.01)
        assert metrics["disk_gb"] == pytest.approx(metrics["weights_gb"], rel=0.01)
    assert len({result["weights_digest"] for result in results}) == 2
    assert len({result["workload"] for result in results}) == 2


@pytest.mark.parametrize(
    ("repo", "frameworks"),
    [("timm/resnet18.a1_in1k", ["pytorch"]), ("google/vit-base-patch16-224", ["pytorch", "onnx"])],
)
def test_hub_classifiers_know_the_cat_when_there_is_no_dog(bench, repo, frameworks):
    hub_model(repo)
    env = {"VERIBENCH_DATA": bench.cwd, "VERIBENCH_DOWNLOADS": "hub"}
    for result in bench("--model", repo, "--framework", *frameworks, *ONE, env=env).passed():
        assert "chelsea.png: top-1 is" in check(result, "known_answer")["detail"]


def test_shuffled_weights_fail_the_known_answer(bench):
    import torch
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(hub_model("timm/resnet18.a1_in1k"), bench.cwd / "shuffled")
    weights = load_file(folder / "model.safetensors")
    weights["fc.weight"] = weights["fc.weight"][torch.randperm(1000, generator=torch.manual_seed(0))]
    save_file(weights, folder / "shuffled")
    (folder / "shuffled").replace(folder / "model.safetensors")
    result = bench("--model", folder, "--framework", "pytorch", *ONE).result
    assert {each["name"]: each["passed"] for each in result["checks"]} == {
        "finite": True,
        "parity": True,
        "known_answer": False,
    }


def test_a_parity_bound_can_be_tightened_until_it_fails(bench):
    hub_model("timm/resnet18.a1_in1k")
    result = bench("--model", "resnet18", "--framework", "onnx", "--parity-bound", 1e-12, *ONE).result
    assert result["reason"].startswith("check failed: parity")


def test_random_weights_give_a_signal_and_are_labelled(bench):
    outcome = bench("--model", "vit_b_16", "mobilenet_v2", "--weights", "random", "--framework", "pytorch", *ONE)
    assert [result["check_level"] for result in outcome.passed()] == ["finite"] * 2  # each is its own reference
    assert "mobilenet_v2 (weights=random)" in outcome.out
    assert "mobilenet_v2 (weights=random)" in outcome.run_file.with_suffix(".md").read_text()


def test_onnx_fp16_is_labelled_by_what_the_provider_computes_in(bench):
    hub_model("timm/resnet18.a1_in1k")
    (result,) = bench("--model", "resnet18", "--framework", "onnx", *ONE[2:], "--precision", "fp16").passed()
    native = result["ran"]["precision_shares"].get("fp16", 0) >= 0.5
    assert result["ran"]["precision"] == ("fp16" if native else "fp32")
    assert native or "this is a figure for fp32" in " ".join(result["warnings"])


def test_a_listed_provider_that_cannot_load_is_no_silent_cpu_run():
    from veribench.benchmarks.onnx.session import open_session

    from onnxruntime.datasets import get_example

    with pytest.raises(Skip, match="CUDAExecutionProvider"):
        open_session(get_example("sigmoid.onnx"), Spec(device="cuda:99", provider="CUDAExecutionProvider"))


def test_an_unreachable_hub_is_a_skip(bench):
    env = {"HF_HOME": bench.cwd / "hf", "HF_HUB_CACHE": bench.cwd / "hf", "HF_HUB_OFFLINE": 1}
    outcome = bench("--preset", "quick", env=env)
    assert (outcome.code, {"--weights random" in result["reason"] for result in outcome.results}) == (3, {True})


@pytest.mark.parametrize(("framework", "file"), [("pytorch", "classification.py"), ("onnx", "harness.py")])
def test_a_workload_runs_alone(framework, file, tmp_path):
    hub_model("timm/resnet18.a1_in1k")
    script = ROOT / "benchmarks" / framework / file
    words = ["--model", "resnet18", "--iterations", "2"]
    result = strict_json(subprocess.check_output([sys.executable, script, *words], cwd=tmp_path))
    assert (result["status"], result["framework"], result["check_level"]) == ("PASS", framework, "known_answer")


def test_what_was_prepared_runs_without_downloads(bench):
    hub_model("timm/resnet18.a1_in1k")
    words, env = ["--model", "resnet18", "--framework", "onnx", *ONE], {"VERIBENCH_CACHE": bench.cwd / "cache"}
    assert (bench(*words, "--prepare-only", env=env).code, bench.folder.exists()) == (0, False)
    (exported,) = (bench.cwd / "cache").glob("onnx/*/model.onnx")
    assert bench(*words, "--downloads", "none", env=env).passed()[0]["model_file"] == str(exported)
