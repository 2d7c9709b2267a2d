"""Image classification with real models on the real runtimes."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import labelled_data
from export_helpers import assert_portable, card_of, run_the_card
from helpers import BRIEF, ROOT, check, hub_model, strict_json

pytestmark = pytest.mark.model
ONE = ["--precision", "fp32", "--batch_size", 2, "--device", "cpu", *BRIEF]


def test_two_resnets_pass_on_pytorch_and_onnx_with_the_right_metrics(bench):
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
def test_hub_classifiers_use_the_built_in_cat_photo_when_the_dog_photo_is_missing(bench, repo, frameworks):
    hub_model(repo)
    env = {"VERIBENCH_DATA": bench.cwd, "VERIBENCH_DOWNLOADS": "hub"}
    for result in bench("--model", repo, "--framework", *frameworks, *ONE, env=env).passed():
        assert "cat.png: top-1 is" in check(result, "known_answer")["detail"]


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


def test_random_weights_pass_the_finite_check_and_are_labelled(bench):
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


def test_an_unreachable_hub_is_a_skip(bench):
    env = {"HF_HOME": bench.cwd / "hf", "HF_HUB_CACHE": bench.cwd / "hf", "HF_HUB_OFFLINE": 1}
    outcome = bench("--preset", "quick", env=env)
    assert (outcome.code, {"--weights random" in result["reason"] for result in outcome.results}) == (3, {True})


@pytest.mark.parametrize(("framework", "file"), [("pytorch", "classification.py"), ("onnx", "harness.py")])
def test_a_workload_runs_as_a_standalone_script(framework, file, tmp_path):
    hub_model("timm/resnet18.a1_in1k")
    script = ROOT / "benchmarks" / framework / file
    words = ["--model", "resnet18", "--iterations", "2"]
    result = strict_json(subprocess.check_output([sys.executable, script, *words], cwd=tmp_path))
    assert (result["status"], result["framework"], result["check_level"]) == ("PASS", framework, "known_answer")


def test_a_prepared_model_runs_without_downloads(bench):
    hub_model("timm/resnet18.a1_in1k")
    words, env = ["--model", "resnet18", "--framework", "onnx", *ONE], {"VERIBENCH_CACHE": bench.cwd / "cache"}
    assert (bench(*words, "--prepare-only", env=env).code, bench.folder.exists()) == (0, False)
    (exported,) = (bench.cwd / "cache").glob("onnx/*/model.onnx")
    assert bench(*words, "--downloads", "none", env=env).passed()[0]["model_file"] == str(exported)


def by_cell(outcome):
    return {f"{result['framework']} {result['precision']}": result for result in outcome.results}


def test_a_fashion_mnist_classifier_is_scored_quantized_and_exported(bench, private_cache):
    import torch
    import transformers

    model = labelled_data.fashion_classifier("my-classifier")
    images, labels = (each[:1000] for each in labelled_data.fashion())
    labelled_data.fashion_folder("val", 1000)
    Path("val/Bag/torn.png").write_bytes(Path("val/Bag/18.png").read_bytes()[:100])
    Path("val/Thumbs.db").touch()
    np.savez("train.npz", images=labelled_data.fashion("train")[0][:100])
    words = ["--model", "my-classifier/", "--data", "val/", "--calibration", "train.npz", "--batch_size", 1, *BRIEF]
    outcome = bench(
        *words,
        "--framework",
        "onnx",
        "openvino",
        "--precision",
        "fp32",
        "int8",
        "--max-quality-loss",
        2,
        "--export",
        "ship",
    )
    # Its own processor, to the last bit: every pixel lies halfway between two int8 steps.
    processor = transformers.ViTImageProcessor.from_pretrained("my-classifier")
    results, pixels = by_cell(outcome), processor(list(images[..., None].copy()), return_tensors="np").pixel_values
    assert {result["quality"]["verdict"] for result in outcome.passed()} == {"kept"}
    with torch.no_grad():
        accuracy = 100 * (model(torch.tensor(pixels)).logits.argmax(1).numpy() == labels).mean()
    assert accuracy > 80
    assert results["onnx fp32"]["metrics"]["accuracy_percent"] == pytest.approx(accuracy)

    import onnxruntime

    int8 = results["onnx int8"]
    own = (
        100
        * (onnxruntime.InferenceSession(int8["model_file"]).run(None, {"pixels": pixels})[0].argmax(1) == labels).mean()
    )
    assert (int8["metrics"]["accuracy_percent"], int8["quality"]["loss"]) == pytest.approx(
        (own, accuracy - own), abs=0.11
    )
    assert int8["recipe"]["calibrated_on"] == "100 samples of train.npz"
    assert "1 stray (Thumbs.db)" in outcome.out
    assert "1 of the samples were not scored (Bag/torn.png)" in outcome.out
    assert Path("ship/labels.txt").read_text().splitlines() == labelled_data.CLOTHES
    assert_portable("ship", private_cache)
    assert run_the_card("ship") == "[(1, 10)]"

    # The shipped folder is a model that can be scored in its turn.
    shipped = next(Path("ship").glob("model.[ox]*"))
    (result,) = bench("--model", shipped, "--data", "val", *BRIEF).passed()
    assert f"accuracy_percent {result['metrics']['accuracy_percent']:.2f}" in card_of("ship")

    result = bench(
        "--model", "my-classifier", "--framework", "onnx", "--precision", "int8", "--batch_size", 1, *BRIEF
    ).result
    assert "calibrated on stand-ins: 16 crops of the built-in photo, not your data" in " ".join(result["warnings"])


def test_imagenet_classes_match_by_synset_and_static_int8_on_pytorch_is_scored_and_exported(bench):
    import timm

    model = timm.create_model(f"local-dir:{hub_model('timm/resnet18.a1_in1k')}", pretrained=True).eval()
    transform, right = timm.data.create_transform(**timm.data.resolve_model_data_config(model)), []
    # The espresso is by Rachel Michetti (CC0).
    cat, espresso = (np.asarray(Image.open(ROOT / name)) for name in ("data/cat.png", "tests/data/coffee.jpg"))
    for synset, index, picture in [("n02124075", 285, cat), ("n07920052", 967, espresso)]:
        Path("val", synset).mkdir(parents=True)
        for cut in range(0, 80, 10):
            Image.fromarray(picture[cut:, cut:]).save(f"val/{synset}/{cut}.png")
            right.append(int(model(transform(Image.open(f"val/{synset}/{cut}.png"))[None]).argmax()) == index)
    words = [
        "--model",
        "resnet18",
        "--data",
        "val",
        "--calibration",
        "val",
        "--framework",
        "pytorch",
        "--precision",
        "int8",
    ]
    (result,) = bench(*words, "--batch_size", 1, *BRIEF, "--rounds", 2).passed()
    assert result["metrics"]["accuracy_percent"] + result["quality"]["loss"] == pytest.approx(100 * np.mean(right))
    assert (np.mean(right) > 0.5, result["ran"]["precision"]) == (True, "int8")
    assert "16 scored samples also calibrated it" in " ".join(result["warnings"])
    assert (result["quality"]["verdict"], "also calibrated it" in result["quality"]["why_undecided"]) == (
        "undecided",
        True,
    )
    words = [word for word in words if word not in ("--calibration", "val", "--data")] + ["--data", "val"]
    bench(*words, "--batch_size", 1, "--max-quality-loss", 80, "--export", "ship", *BRIEF).passed()
    shutil.copy("val/n07920052/0.png", "ship")
    Path("ship/README.md").write_text(card_of("ship").replace('Image.new("RGB", (640, 480))', 'Image.open("0.png")'))
    names = Path("ship/labels.txt").read_text().splitlines()
    assert names[int(run_the_card("ship", "print(outputs[0].argmax())"))] == "espresso"
