"""The reference photo, which the image workloads use as their input and known answer."""

import random
from typing import Any

from veribench.benchmarks.base.state import State
from veribench.benchmarks.task.model import CALIBRATION_ROWS
from veribench.core.schema import Downloads
from veribench.utils.models.downloads import reference_photo

PHOTO_CROPS_DESCRIPTION = f"{CALIBRATION_ROWS} crops of the built-in photo"


def photo_state(downloads: Downloads) -> State:
    """Find the reference photo, and return its path and what it shows, for the task's state."""
    photo = reference_photo(downloads)
    return {
        "photo": {
            "name": photo.path.name,
            "path": str(photo.path),
            "sha256": photo.sha256,
            "imagenet_names": photo.imagenet_names,
            "animal": photo.animal,
            "box": photo.box,
        },
        "inputs_digest": photo.sha256,
    }


def photo_crops(path: str, count: int) -> list[Any]:
    """Return `count` distinct images: the photo itself, then seeded crops of it, with every other one mirrored."""
    from PIL import Image, ImageOps

    photo, rng = Image.open(path).convert("RGB"), random.Random(0)
    images = [photo]
    for row in range(1, count):
        left, top, right, bottom = (rng.uniform(0, 0.3) for _ in range(4))
        width, height = photo.size
        crop = photo.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))
        images.append(ImageOps.mirror(crop) if row % 2 else crop)
    return images
