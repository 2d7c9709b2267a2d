"""Object detection on a tiny YOLO model and on DETR, and the checks on its boxes."""

import json
import shutil
from pathlib import Path

from veribench.core.harness import Validator
from veribench.core.schema import Spec

import numpy as np
import pytest

from export_helpers import card_of, run_the_card
from helpers import CPU, ROOT, check, hub_model
from labelled_data import coco_map, save_coco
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
    from veribench.benchmarks.workloads.yolo_detection import YoloDetection

    state = {"photo": {"animal": "dog", "name": "dog.jpg"}, "labels": ["cat", "dog"], "box": [0, 0, 100, 100]}
    v = Validator()
    YoloDetection(Spec(), {}, state).check([None] * 3 + [np.array([[0, 1, 0.9, 50, 0, 150, 100]])], v, None)
    assert [(each.passed, each.detail[:8]) for each in v.checks] == [(True, "dog.jpg:"), (False, "IoU 0.33")]


@pytest.mark.model
def test_nms_keeps_images_and_classes_apart():
    from veribench.benchmarks.models.yolo import detections

    import torch

    boxes = torch.tensor([0.0, 0, 10, 10]).expand(2, 4, 4)
    found = detections(
        boxes,
        torch.tensor([[0.9, 0.8, 0.7, 0.1]] * 2),
        torch.tensor([[0, 0, 1, 2]] * 2),
        needs_nms=True,
        min_confidence=0.25,
    )
    assert sorted(found[:, :2].tolist()) == [[0, 0], [0, 1], [1, 0], [1, 1]]


def cat_photos(folder):
    """Save three crops of the cat photo. Return each one's name and size, and its box in COCO's form."""
    from PIL import Image

    Path(folder).mkdir(parents=True)
    photo, images, boxes = Image.open(ROOT / "data" / "cat.png").convert("RGB"), [], []
    for number, (left, width) in enumerate([(0, 451), (10, 420), (40, 411)]):
        photo.crop((left, 0, left + width, 300)).save(f"{folder}/{number}.png")
        images.append((f"{number}.png", width, 300))
        boxes.append([0, 20 * number, width - 30 - 25 * number, 300 - 20 * number])  # Some fit better than others.
    return images, boxes


def as_results(image, boxes, scores, classes):
    rows = zip(boxes.tolist(), scores.tolist(), classes.tolist(), strict=True)
    return [
        {"image_id": image, "category_id": int(label), "bbox": [x, y, right - x, bottom - y], "score": score}
        for (x, y, right, bottom), score, label in rows
    ]


@pytest.mark.model
def test_yolo_labels_give_the_map_of_pycocotools_and_a_wrong_order_of_classes_is_noticed(bench):
    from PIL import Image
    from ultralytics import YOLO

    weights, (images, boxes) = built("detector") / "trained.pt", cat_photos("val/images")
    Path("val/labels").mkdir()

    def measure(index, framework):
        for number, ((_, width, height), (x, y, w, h)) in enumerate(zip(images, boxes, strict=True)):
            line = f"{index} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}"
            Path(f"val/labels/{number}.txt").write_text(line)
        return bench("--model", weights, "--data", "val", "--framework", framework, *CPU, env=WITH_THE_CAT)

    save_coco("truth.json", images, [(n, 0, box, 0) for n, box in enumerate(boxes)], {0: "cat", 1: "bicycle"})
    found = [
        YOLO(weights).predict(Image.open(f"val/images/{n}.png"), rect=False, conf=0.001)[0].boxes for n in range(3)
    ]
    wanted = coco_map("truth.json", [row for n, b in enumerate(found) for row in as_results(n, b.xyxy, b.conf, b.cls)])
    (result,) = measure(0, "onnx").passed()
    assert (result["metrics"]["map_50_95"], result["metrics"]["map_50"]) == pytest.approx(wanted, abs=1e-6)
    assert (0 < wanted[0] < 100, result["quality"]["measure"], result["quality"]["verdict"]) == (
        True,
        "map_50_95",
        "kept",
    )
    assert "do not confirm that the labels are their indices" in measure(1, "pytorch").result["reason"]


@pytest.mark.model
def test_detr_gives_the_map_of_pycocotools_on_images_of_several_sizes_and_is_exported(bench):
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    shutil.copytree(hub_model("facebook/detr-resnet-50"), "detr")
    processor = AutoImageProcessor.from_pretrained("detr", size={"shortest_edge": 160, "longest_edge": 320})
    processor.save_pretrained("detr")  # At its own 800 pixels, an image takes seconds.
    model, (images, boxes), results = AutoModelForObjectDetection.from_pretrained("detr"), cat_photos("val"), []
    for number, (name, width, height) in enumerate(images):
        with torch.no_grad():
            outputs = model(**processor(Image.open(f"val/{name}"), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [(height, width)])
        results += as_results(number, found["boxes"], found["scores"], found["labels"])
    save_coco("truth.json", images, [(n, 17, box, 0) for n, box in enumerate(boxes)], {17: "cat"})
    save_coco("val/labels.json", images, [(n, 2, box, 0) for n, box in enumerate(boxes)], {1: "unused", 2: "Cat"})
    words = ["--data", "val/labels.json", "--framework", "onnx", "--export", "ship", *CPU]
    (result,) = bench("--model", "detr", *words, env=WITH_THE_CAT).passed()
    wanted = coco_map("truth.json", results)
    assert (result["metrics"]["map_50_95"], result["metrics"]["map_50"]) == pytest.approx(wanted, abs=1e-6)
    assert (0 < wanted[0] < 100, check(result, "box_overlaps")["passed"]) == (True, True)
    card = card_of("ship").replace('Image.new("RGB", (640, 480))', 'Image.open("../val/2.png")')
    Path("ship/README.md").write_text(card)
    exported = np.array(json.loads(run_the_card("ship", "print(boxes.tolist())")))
    assert exported == pytest.approx(found["boxes"][found["scores"] > 0.5].numpy(), abs=0.05)
    assert Path("ship/labels.txt").read_text().splitlines()[17] == "cat"
