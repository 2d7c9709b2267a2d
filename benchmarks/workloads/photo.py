"""The reference photo as a batch of distinct rows."""

import random
from typing import Any

from veribench.benchmarks.base.state import State
from veribench.core.schema import Downloads
from veribench.utils.models.downloads import reference_photo


def photo_state(downloads: Downloads) -> State:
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


def views(path: str, rows: int) -> list[Any]:
    """The photo itself, then seeded crops of it, every other one mirrored."""
    from PIL import Image, ImageOps

    photo, rng = Image.open(path).convert("RGB"), random.Random(0)
    images = [photo]
    for row in range(1, rows):
        left, top, right, bottom = (rng.uniform(0, 0.3) for _ in range(4))
        width, height = photo.size
        crop = photo.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))
        images.append(ImageOps.mirror(crop) if row % 2 else crop)
    return images
