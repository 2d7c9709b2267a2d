"""Read a detector's labels from YOLO's text files, of which each image has one with a line for each box."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from veribench.core.analysis.quality.text_matching import parse_whole_number
from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text
from veribench.utils.datasets.class_lists import MAX_LABELS_BYTES, names_by_index, parse_label_file
from veribench.utils.datasets.rows import Box, DataSource, ImageBoxes, Row, UnusableRow

YAML_EXTENSIONS = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "obj.names", "classes.names")
LEVELS_UP = 2  # how far above the images the class names may lie, as data.yaml does above images/val/
ROUNDING = 0.01  # by which a coordinate may lie outside 0 to 1
LINE_FORMAT = "A line must hold a class index and the box's centre x, centre y, width and height, each from 0 to 1"


def with_yolo_boxes(images: DataSource, names: list[str] | None = None) -> DataSource | None:
    """Return a source of images with their boxes as the answers, or None if no image has a label file.

    An image without a label file shows no object. Without `names`, the class names are looked for near the labels.
    """
    labels = (_label_file(row) for row in images.read() if isinstance(row, Row))
    first = next(filter(None, labels), None)
    if not first:
        if unmatched := [file for file in _unmatched_label_files(images) if "labels" in file.parts]:
            raise UsageError(
                f"no label file, such as {unmatched[0]}, has the name of an image. The labels of cat.jpg must be in "
                "cat.txt. To score without labels, give --columns label="
            )
        return None
    names = _find_class_names(images.path, first.parent) if names is None else names

    def rows() -> Iterator[Row | UnusableRow]:
        for row in images.read():
            if isinstance(row, Row):
                file = _label_file(row)
                boxes = ImageBoxes(_read_boxes(file, names) if file else [], are_fractions=True)
                yield replace(row, answer=boxes.to_json())
            elif not row.name.lower().endswith((".txt", ".cache", ".names", *YAML_EXTENSIONS)):
                yield row
        for file in _unmatched_label_files(images):
            yield UnusableRow(file.name, "of labels whose name matches no image")

    return replace(images, read=rows, answers="boxes", class_order=names, has_class_folders=False)


def read_data_yaml(path: Path) -> tuple[Path, list[str]]:
    """Return the validation images and the class names of an Ultralytics data set. Raise UsageError if it has none.

    The images are a folder, or a text file that lists them.
    """
    settings = _read_yaml(path)
    split = settings.get("val")
    if not isinstance(split, str):
        raise UsageError(f"{path} does not name one folder of images as `val`. Give that folder as --data.")
    roots = [path.parent / os.path.expanduser(str(settings.get("path") or "")), path.parent]
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    places = [root / name for root in roots for name in (split, split.removeprefix("../"))]
    found = next((place for place in places if place.exists()), None)
    if not found:
        raise UsageError(f"{path} names {places[0]} as `val`, which does not exist. Correct its `path` or its `val`.")
    return Path(os.path.abspath(found)), _names_in(path, settings)


def open_image_list(path: Path) -> DataSource:
    """Open a text file that has the path of an image on each line."""
    names = [line.strip() for line in read_text(path, MAX_LABELS_BYTES).splitlines() if line.strip()]
    return DataSource(path, "images", lambda: (Row(name, file=os.path.normpath(path.parent / name)) for name in names))


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(read_text(path, MAX_LABELS_BYTES))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return settings if isinstance(settings, dict) else {}


def _names_in(path: Path, settings: dict[str, Any]) -> list[str]:
    names = names_by_index(settings.get("names"))
    if "names" in settings and not names:
        raise UsageError(f"the `names` of {path} must be a list, or a name for each class index from 0.")
    return names


def _find_class_names(images: Path, labels: Path) -> list[str]:
    """Return the names in the nearest file that lists the classes, or an empty list if there is none."""
    for folder in dict.fromkeys([labels, images, labels.parent, *images.parents[:LEVELS_UP]]):
        found = {
            file: parse_label_file(read_text(file, MAX_LABELS_BYTES))
            for file in map(folder.joinpath, NAME_FILES)
            if file.is_file()
        }
        for file in (folder / f"{stem}{ending}" for stem in ("data", "dataset") for ending in YAML_EXTENSIONS):
            if file.is_file() and (names := _names_in(file, _read_yaml(file))):
                found[file] = names
        if len(set(map(tuple, found.values()))) > 1:
            raise UsageError(f"{' and '.join(map(str, found))} list different classes. Remove the wrong one.")
        if found:
            return next(iter(found.values()))
    return []


def _label_places(row: Row) -> list[Path]:
    """Return where an image's label file may be: under `labels` in place of its path's last `images`, or beside it."""
    beside = Path(row.file or "").with_suffix(".txt")
    parts = beside.parts
    places = [Path(*parts[:n], "labels", *parts[n + 1 :]) for n, part in enumerate(parts) if part.lower() == "images"]
    return [place.with_suffix(ending) for place in (*places[-1:], beside) for ending in (".txt", ".TXT")]


def _label_file(row: Row) -> Path | None:
    return next((place for place in _label_places(row) if place.is_file()), None)


def _unmatched_label_files(images: DataSource) -> list[Path]:
    """Return the text files in the folders of labels that belong to no image, if some image has no label file."""
    rows = [row for row in images.read() if isinstance(row, Row)]
    if all(map(_label_file, rows)):
        return []
    places = {place for row in rows for place in _label_places(row)}
    files = {file for folder in {place.parent for place in places} for file in folder.glob("[!.]*.[tT][xX][tT]")}
    return sorted(file for file in files - places - {images.path} if file.name not in NAME_FILES)


def _read_boxes(file: Path, names: list[str]) -> list[Box]:
    """Return the distinct boxes in a label file. Raise UsageError, with the line, if one is wrong."""
    boxes = set()
    for number, line in enumerate(read_text(file, MAX_LABELS_BYTES).splitlines(), start=1):
        if line.strip():
            try:
                boxes.add(_parse_box(line.split(), names))
            except ValueError as error:
                raise UsageError(
                    f"line {number} of {file} {error}. To score without labels, give --columns label="
                ) from error
    return sorted(boxes)


def _parse_box(words: list[str], names: list[str]) -> Box:
    """Return the box on one line. Raise ValueError with the rest of a sentence that says what is wrong with it."""
    if len(words) != 5:
        raise ValueError(f"has {len(words)} values, and not 5. {LINE_FORMAT}")
    index = parse_whole_number(words[0])
    if index is None:
        raise ValueError(f"begins with {words[0]!r:.40}, which is no class index. {LINE_FORMAT}")
    if names and index >= len(names):
        raise ValueError(f"has the class {index}, and only the classes 0 to {len(names) - 1} have names")
    values = []
    for word in words[1:]:
        try:
            values.append(float(word))
        except ValueError:
            values.append(math.nan)
        if not -ROUNDING <= values[-1] <= 1 + ROUNDING:
            raise ValueError(f"has the value {word!r:.40}. {LINE_FORMAT}")
    x, y, width, height = values
    return Box(names[index] if names else str(index), x - width / 2, y - height / 2, x + width / 2, y + height / 2)
