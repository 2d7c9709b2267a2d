"""Detection, text classification and image generation, each on a real model, right and wrong."""

import argparse
import json
import os
import shutil

from veribench.benchmarks.base.image_harness import ImageHarness
from veribench.benchmarks.workloads.text_classification import polarity
from veribench.core.common.errors import Skip
from veribench.core.harness import Validator
from veribench.core.schema import Spec

import numpy as np
import pytest

from export_helpers import card_of, run_the_card
from helpers import BRIEF, ROOT, check, hub_model
from tiny_models import built

CPU = ["--device", "cpu", *BRIEF]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WITH_THE_CAT = {"VERIBENCH_DATA": "", "VERIBENCH_DOWNLOADS": "none"}


@pytest.mark.model
def test_detection_finds_the_animal_and_can_fail(bench):
    folder = built("detector")
    results = bench("--model", folder / "trained.pt", "--batch_size", 1, 3, *CPU, env=WITH_THE_CAT).passed()
    assert [(r["framework"], check(r, "box_overlaps")["passed"]) for r in results] == [("pytorch", True)] * 2 + [
        ("onnx", True)
    ] * 2
    assert {result["ran"]["threads"] for result in results} == {1}
    assert results[0]["workload"] == results[2]["workload"]
    blind = bench("--model", folder / "untrained.pt", "--framework", "pytorch", *CPU, env=WITH_THE_CAT).result
    assert blind["reason"] == "check failed: finds_the_animal (chelsea.png: no cat found)"


@pytest.mark.model
def test_a_detectors_boxes_are_found_again_on_another_runtime(bench):
    from PIL import Image

    (bench.cwd / "pictures").mkdir()
    for cut in range(6):
        Image.open(ROOT / "data" / "cat.png").crop((cut, cut, 451, 300)).save(f"pictures/{cut}.png")
    words = [
        "--model",
        built("detector") / "trained.pt",
        "--data",
        "pictures",
        "--framework",
        "onnx",
        "--export",
        "ship",
    ]
    (result,) = bench(*words, *CPU, env=WITH_THE_CAT).passed()
    assert (result["metrics"]["boxes_found_percent"], result["metrics"]["extra_boxes"]) == (100, 0)
    from ultralytics import YOLO

    wanted = YOLO(built("detector") / "trained.pt").predict(Image.open("pictures/0.png"), rect=False)[0].boxes.xyxy
    card = card_of("ship").replace('Image.new("RGB", (640, 480))', 'Image.open("../pictures/0.png")')
    (bench.cwd / "ship" / "README.md").write_text(card)
    found = json.loads(run_the_card("ship", "print(boxes.tolist())"))
    assert (len(wanted) > 0, np.array(found)) == (True, pytest.approx(wanted.numpy(), abs=0.01))


def test_the_right_animal_in_the_wrong_place_fails():
    from veribench.benchmarks.workloads.detection import Detection

    state = {"photo": {"animal": "dog", "name": "dog.jpg"}, "labels": ["cat", "dog"], "box": [0, 0, 100, 100]}
    v = Validator()
    Detection(Spec(), {}, state).check([None] * 3 + [np.array([[0, 1, 0.9, 50, 0, 150, 100]])], v, None)
    assert [(each.passed, each.detail[:8]) for each in v.checks] == [(True, "dog.jpg:"), (False, "IoU 0.33")]


@pytest.mark.model
def test_nms_keeps_pictures_and_classes_apart():
    from veribench.benchmarks.models.yolo import detections

    import torch

    boxes = torch.tensor([0.0, 0, 10, 10]).expand(2, 4, 4)
    found = detections(
        boxes, torch.tensor([[0.9, 0.8, 0.7, 0.1]] * 2), torch.tensor([[0, 0, 1, 2]] * 2), needs_nms=True
    )
    assert sorted(found[:, :2].tolist()) == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_a_pickle_that_would_run_code_needs_trust(tmp_path):
    from veribench.benchmarks.models.pickles import load_pickle

    import torch

    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"model": torch.nn.Linear(2, 3)}, tmp_path / "plain.pt")
    torch.save({"model": MakesAFolder()}, tmp_path / "active.pt")
    assert load_pickle(tmp_path / "plain.pt", trust_code=False)["model"].out_features == 3
    with pytest.raises(Skip, match=r"os\.makedirs.*--trust-code"):
        load_pickle(tmp_path / "active.pt", trust_code=False)
    assert not (tmp_path / "ran").exists()
    load_pickle(tmp_path / "active.pt", trust_code=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.model
def test_sentiment_is_checked_both_ways_even_at_batch_1(bench):
    hub_model(SENTIMENT)
    for result in bench("--model", SENTIMENT, "--batch_size", 1, 3, *CPU).passed():
        assert check(result, "glowing_review")["detail"] == "rated POSITIVE"
        assert check(result, "damning_review")["detail"] == "rated NEGATIVE"


@pytest.mark.model
def test_swapped_sentiment_labels_fail(bench):
    folder = shutil.copytree(hub_model(SENTIMENT), bench.cwd / "swapped")
    config = json.loads((folder / "config.json").read_text()) | {"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}
    (folder / "config.json").write_text(json.dumps(config))
    result = bench("--model", folder, "--framework", "pytorch", "--batch_size", 1, *CPU).result
    assert "glowing_review (rated NEGATIVE); damning_review (rated POSITIVE)" in result["reason"]


@pytest.mark.parametrize(
    ("labels", "moods"),
    [
        (["1 star", "2 stars", "3 stars", "4 stars", "5 stars"], ["damning", "damning", None, "glowing", "glowing"]),
        (["Very Negative", "neutral", "POS"], ["damning", None, "glowing"]),
        (["LABEL_0", "LABEL_1"], [None, None]),
        (["entailment", "negation"], [None, None]),
    ],
)
def test_sentiment_labels(labels, moods):
    assert [polarity(label, labels) for label in labels] == moods


@pytest.mark.model
def test_image_generation_saves_an_image_and_fails_on_a_blank_one(bench):
    from PIL import Image
    from safetensors.numpy import load_file, save_file

    blank = shutil.copytree(built("pipeline") / "tiny-sd", bench.cwd / "blank")
    pipeline = shutil.copytree(blank, bench.cwd / "partly-fp16")
    for plain in [*pipeline.glob("unet/*.safetensors"), *pipeline.glob("text_encoder/*.safetensors")]:
        plain.rename(plain.with_suffix(".fp16.safetensors"))
    weights = load_file(file := blank / "vae" / "diffusion_pytorch_model.safetensors")
    save_file(weights | {"decoder.conv_out.weight": 0 * weights["decoder.conv_out.weight"]}, file)
    words = ["--batch_size", 2, "--script-args", "--steps 6 --size 32 --guidance 0"]
    outcome = bench("--model", pipeline, blank, *words, *CPU)
    good, bad = outcome.results
    assert (good["status"], good["check_level"], good["ran"]["precision"]) == ("PASS", "finite", "fp32")
    assert good["metrics"]["seconds_per_image"] == pytest.approx(good["metrics"]["latency_mean_ms"] / 2000)
    assert (good["metrics"]["steps"], good["headline"]["higher_is_better"]) == (6, False)
    assert Image.open(outcome.folder / good["artifacts"]["image"]).size == (32, 32)
    assert bad["reason"].startswith("check failed: not_blank")


@pytest.mark.parametrize(("spoilt", "failed"), [(np.nan, "finite"), ([0.1, 0.5, 0.9], "not_blank")])
def test_one_bad_image_fails_the_batch(spoilt, failed):
    images, v = np.random.default_rng(0).random((3, 8, 8, 3)), Validator()
    images[2] = spoilt
    ImageHarness(Spec(), argparse.Namespace()).check_images(images, v)
    assert [each.name for each in v.checks if not each.passed] == [failed]
