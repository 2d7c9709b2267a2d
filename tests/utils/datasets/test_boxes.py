"""A detector's labels, in the layouts that YOLO and COCO data sets have."""

import json
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.utils.datasets.rows import ImageBoxes
from veribench.utils.datasets.sampling import RowIndex, open_source

import pytest
from PIL import Image

from labelled_data import save_coco, save_text

DOG = [("dog", 0.25, 0.375, 0.75, 0.625, False)]
COCO_IMAGES = [("0.png", 40, 20), ("1.png", 40, 20)]


def lay_out(images, files):
    Path(images).mkdir(parents=True)
    for number in range(2):
        Image.new("L", (40, 20), number).save(f"{images}/{number}.png")
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        save_text(name, text)


def boxes_in(path, columns=None):
    source = open_source(path, columns, for_detection=True)
    index = RowIndex(source, source.answers)
    assert not index.left_out
    rows = sorted(index.draw(9)[1], key=lambda row: row.name)
    return [row.answer and ImageBoxes.from_json(row.answer).boxes for row in rows]


@pytest.mark.parametrize(
    ("images", "label", "names", "data"),
    [
        ("d/images/val", "d/labels/val/0.txt", {"d/data.yaml": "names: {0: cat, 1: dog}"}, "d/images/val"),
        (
            "d/images/val",
            "d/labels/val/0.txt",
            {"d/x.yaml": "path: ../gone\nval: images/val\nnames: [cat, dog]"},
            "d/x.yaml",
        ),
        (
            "d/valid/images",
            "d/valid/labels/0.txt",
            {"d/data.yaml": "val: ../valid/images\nnames: [cat, dog]"},
            "d/data.yaml",
        ),
        ("d/valid/images", "d/valid/labels/0.txt", {"d/data.yaml": "names: [cat, dog]"}, "d/valid"),
        (
            "d/images",
            "d/labels/0.txt",
            {"d/x.yml": "val: v.txt\nnames: [cat, dog]", "d/v.txt": "./images/0.png\nimages/1.png"},
            "d/x.yml",
        ),
        ("d/images", "d/labels/0.TXT", {"d/data.yaml": "names: [cat, dog]"}, "d/images"),
        ("d", "d/0.txt", {"d/classes.txt": "\ufeffcat\r\ndog\r\n"}, "d"),
    ],
)
def test_yolo_labels_are_found_and_an_image_without_a_file_shows_nothing(images, label, names, data):
    lay_out(images, names | {label: "1 0.5 0.5 0.5 0.25\r\n\r\n1.0\t.5  .5 5e-1 .25 "})
    assert boxes_in(data) == [DOG, []]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.5 0.25 0.9", "has 6 values, and not 5"),
        ("dog 0.5 0.5 0.5 0.25", "begins with 'dog', which is no class index"),
        ("2 0.5 0.5 0.5 0.25", "has the class 2, and only the classes 0 to 1 have names"),
        ("1 20 10 20 5", "has the value '20'.*each from 0 to 1"),
        ("1 0,5 0,5 0,5 0,25", "has the value '0,5'"),
        ("1 nan 0.5 0.5 0.25", "has the value 'nan'"),
    ],
)
def test_a_bad_yolo_line_is_named_and_can_be_left_out(line, cause):
    lay_out("d/images", {"d/labels/1.txt": f"0 .5 .5 .1 .1\n{line}", "d/classes.txt": "cat\ndog"})
    with pytest.raises(UsageError, match=rf"line 2 of .*1\.txt {cause}"):
        boxes_in("d/images")
    assert boxes_in("d/images", {"label": ""}) == [None, None]


@pytest.mark.parametrize(
    ("images", "file", "data"),
    [
        ("d/val2017", "d/annotations/instances_val2017.json", "d/annotations/instances_val2017.json"),
        ("d/val2017", "d/annotations/instances_val2017.json", "d/val2017"),
        ("d", "d/_annotations.coco.json", "d"),
        ("d/images", "d/result.json", "d/result.json"),
    ],
)
def test_coco_labels_are_found(images, file, data):
    lay_out(images, {})
    save_coco(file, COCO_IMAGES, [(1, 18, [2, 3, 10, 5], 1)], {17: "cat", 18: "dog"})
    assert boxes_in(data) == [[], [("dog", 2, 3, 12, 8, True)]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"category_id": 5}, "annotation 0 of .*c.json has the category_id 5, which none of its categories has"),
        ({"image_id": 7}, "c.json has the image_id 7, which none of its images has"),
        ({"bbox": [1, 2, 3]}, r"c.json is not in COCO's format for detection \(annotations.0.bbox"),
        ({"bbox": [1, 2, -3, 4]}, "annotations.0.bbox.2: Input should be greater than or equal to 0"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "every bbox of .*c.json lies between 0 and 1"),
        ({"bbox": [20, 10, 39, 19]}, "1 of the 1 boxes of .*c.json reach outside their images"),
    ],
)
def test_a_bad_coco_annotation_is_named(change, cause):
    lay_out("d", {})
    contents = json.loads(
        Path(save_coco("d/c.json", COCO_IMAGES, [(1, 18, [2, 3, 10, 5], 0)], {18: "dog"})).read_text()
    )
    contents["annotations"][0] |= change
    with pytest.raises(UsageError, match=cause):
        boxes_in(save_text("d/c.json", json.dumps(contents)))


def test_label_files_that_match_no_image_are_named():
    lay_out("d/images", {"d/labels/0.png.txt": "0 .5 .5 .1 .1"})
    with pytest.raises(UsageError, match=r"no label file, such as .*0\.png\.txt, has the name of an image"):
        boxes_in("d/images")
    save_text("d/labels/1.txt", "0 .5 .5 .1 .1")
    index = RowIndex(open_source("d/images", for_detection=True), "boxes")
    assert (index.left_out, len(index.draw(9)[1])) == ("1 of labels whose name matches no image (0.png.txt)", 2)


def test_a_coco_file_may_begin_with_any_key():
    lay_out("d", {})
    text = Path(save_coco("d/c.json", COCO_IMAGES, [(1, 18, [2, 3, 10, 5], 0)], {18: "dog"})).read_text()
    save_text("d/c.json", json.dumps({"version": 2} | json.loads(text), indent=1))
    assert boxes_in("d") == boxes_in("d/c.json") == [[], [("dog", 2, 3, 12, 8, False)]]


def test_missing_images_and_cut_files_are_named_and_json_lines_stay_a_table():
    text = Path(save_coco("d/c.json", COCO_IMAGES, [], {})).read_text()
    with pytest.raises(UsageError, match=r"such as 0\.png, are in none of these folders"):
        open_source("d/c.json")
    with pytest.raises(UsageError, match=r"c\.json is not valid JSON"):
        open_source(save_text("d/c.json", text[:-9]))
    assert open_source(save_text("t.json", '{"type": "a", "text": "one"}\n{"type": "b", "text": "two"}')).kind == "text"
