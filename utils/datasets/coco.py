"""Read a detector's labels from a COCO JSON file."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text
from veribench.core.common.formatting import abbreviated_list
from veribench.utils.datasets.csv_and_json import read_start
from veribench.utils.datasets.rows import Box, DataSource, ImageBoxes, Row
from veribench.utils.declaration import describe_error

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

MAX_FILE_BYTES = 1_000_000_000
USUAL_START = re.compile(r'\s*\{.*?"(info|licenses?|images|annotations|categories)"\s*:', re.DOTALL)
MAX_SHARE_OUTSIDE = 0.1  # of the boxes. If more reach well outside their images, they are in another form than COCO's
OUTSIDE_MARGIN = 1.05

Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)


class _Image(_Part):
    id: str
    file_name: str
    width: Size = 0  # 0 if the file does not say
    height: Size = 0


class _Annotation(_Part):
    image_id: str
    category_id: str
    bbox: tuple[FiniteFloat, FiniteFloat, Size, Size]  # left, top, width and height, in pixels
    iscrowd: bool = False


class _Category(_Part):
    id: str
    name: str


class _CocoFile(_Part):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def open_coco(path: Path) -> DataSource | None:
    """Open a COCO JSON file, or return None if it is JSON of another kind. Raise UsageError if its labels are bad.

    The images are looked for in the usual places around the file.
    """
    if not USUAL_START.match(read_start(path)):
        return None
    try:
        contents = json.loads(read_text(path, MAX_FILE_BYTES))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # It has an object on each line.
            return None
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if len(contents.keys() & _CocoFile.model_fields.keys()) < 2:
        return None
    try:
        coco = _CocoFile.model_validate(contents)
    except ValidationError as error:
        raise UsageError(f"{path} is not in COCO's format for detection ({describe_error(error)}).") from error
    boxes, folder = _boxes_by_image(path, coco), _find_image_folder(path, coco)

    def rows() -> Iterator[Row]:
        for image in coco.images:
            size = (image.width, image.height) if image.width and image.height else None
            labelled = ImageBoxes(sorted(boxes[image.id]), are_fractions=False, image_size=size)
            yield Row(image.file_name, labelled.to_json(), file=str(_image_file(folder, image)))

    names = [category.name for category in coco.categories]
    return DataSource(path, "images", rows, "boxes" if coco.annotations else None, class_order=names)


def _boxes_by_image(path: Path, coco: _CocoFile) -> defaultdict[str, list[Box]]:
    """Return the boxes of each image by its id. Raise UsageError if they do not fit the images and the categories."""
    for kind, entries in (("images", coco.images), ("categories", coco.categories)):
        for repeated in (key for key, count in Counter(entry.id for entry in entries).items() if count > 1):
            raise UsageError(f"{path} has several {kind} with the id {repeated}.")
    images, names = {image.id: image for image in coco.images}, {entry.id: entry.name for entry in coco.categories}
    boxes, outside = defaultdict[str, list[Box]](list), 0
    for number, annotation in enumerate(coco.annotations):
        for field, known, kind in (("image_id", images, "images"), ("category_id", names, "categories")):
            if (key := getattr(annotation, field)) not in known:
                raise UsageError(f"annotation {number} of {path} has the {field} {key}, which none of its {kind} has.")
        (left, top, width, height), image = annotation.bbox, images[annotation.image_id]
        box = Box(names[annotation.category_id], left, top, left + width, top + height, annotation.iscrowd)
        boxes[image.id].append(box)
        outside += 0 < OUTSIDE_MARGIN * image.width < box.right or 0 < OUTSIDE_MARGIN * image.height < box.bottom
    advice = "A COCO bbox is the left, top, width and height in pixels."
    if coco.annotations and max(max(annotation.bbox) for annotation in coco.annotations) <= 1:
        raise UsageError(f"every bbox of {path} lies between 0 and 1. {advice}")
    if outside > MAX_SHARE_OUTSIDE * len(coco.annotations):
        raise UsageError(
            f"{outside:,} of the {len(coco.annotations):,} boxes of {path} reach outside their images. {advice}"
        )
    return boxes


def _image_file(folder: Path, image: _Image) -> Path:
    return folder / image.file_name.replace("\\", "/")


def _find_image_folder(path: Path, coco: _CocoFile) -> Path:
    """Return the first of the usual folders that holds some of the images. Raise UsageError if none does."""
    split = path.stem.rpartition("_")[2]  # as in instances_val2017.json
    names = (split, path.stem, f"images/{split}", "", "images", "data")
    folders = list(dict.fromkeys(root / name for root in (path.parent, path.parent.parent) for name in names))
    for folder in folders:
        if not coco.images or any(_image_file(folder, image).is_file() for image in coco.images[:100]):
            return folder
    places = abbreviated_list([str(folder) for folder in folders if folder.is_dir()])
    raise UsageError(
        f"the images of {path}, such as {coco.images[0].file_name}, are in none of these folders: {places}. "
        "Put the file in the folder of its images."
    )
