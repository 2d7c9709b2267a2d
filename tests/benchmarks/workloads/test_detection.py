"""Object detection on a tiny YOLO model, and the checks on its boxes."""

import json

from veribench.core.harness import Validator
from veribench.core.schema import Spec

import numpy as np
import pytest

from export_helpers import card_of, run_the_card
from helpers import CPU, ROOT, check
from tiny_models import built

WITH_THE_CAT = {"VERIBENCH_DATA": "", "VERIBENCH_DOWNLOADS": "none"}


@pytest.mark.model
def test_a_trained_detector_finds_the_cat_and_an_untrained_one_fails(bench):
    folder = built("detector")
    results = bench("--model", folder / "trained.pt", "--batch_size", 1, 3, *CPU, env=WITH_THE_CAT).passed()
    assert [(r["framework"], check(r, "box_overlaps")["passed"]) for r in results] == [("pytorch", True)] * 2 + [
        ("onnx", True)
    ] * 2
    assert {result["ran"]["threads"] for result in results} == {1}
    assert results[0]["workload"] == results[2]["workload"]
    blind = bench("--model", folder / "untrained.pt", "--framework", "pytorch", *CPU, env=WITH_THE_CAT).result
    assert blind["reason"] == "check failed: finds_the_animal (cat.png: no cat found)"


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
def test_nms_keeps_images_and_classes_apart():
    from veribench.benchmarks.models.yolo import detections

    import torch

    boxes = torch.tensor([0.0, 0, 10, 10]).expand(2, 4, 4)
    found = detections(
        boxes, torch.tensor([[0.9, 0.8, 0.7, 0.1]] * 2), torch.tensor([[0, 0, 1, 2]] * 2), needs_nms=True
    )
    assert sorted(found[:, :2].tolist()) == [[0, 0], [0, 1], [1, 0], [1, 1]]
