"""The reference photo as a batch of distinct rows."""

import random
from typing import Any

from veribench.core.schema import Downloads
from veribench.utils.downloads import reference_photo


def photo_state(downloads: Downloads) -> dict[str, Any]:
    photo = reference_photo(downloads)
    return {
        "photo": vars(photo) | {"path": str(photo.path), "name": photo.path.name},
        "inputs_digest": photo.sha256,
    }


def views(path: str, rows: int) -> list[Any]:
    """The photo itself, then seeded crops of it, every other one mirrored."""
    from PIL import Image, ImageOps

    photo, dice = Image.open(path).convert("RGB"), random.Random(0)
    images = [photo]
    for row in range(1, rows):
        left, top, right, bottom = (dice.uniform(0, 0.3) for _ in range(4))
        width, height = photo.size
        crop = photo.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))
        images.append(ImageOps.mirror(crop) if row % 2 else crop)
    return images
