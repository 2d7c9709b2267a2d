"""What every image generator shares: prompts, the figure, and the check on what comes out."""

from veribench.benchmarks.base.built_in import BuiltIn
from veribench.core.analysis.metrics.definitions import figure_for
from veribench.core.harness import Validator
from veribench.core.schema import Figure
from veribench.utils.config import texts

import numpy as np

SMALLEST_CONTRAST = 0.01


class ImageHarness(BuiltIn):
    use_case = "image_generation"
    min_samples = 3

    def prompts(self) -> list[str]:
        known = texts()["images"]["prompts"]
        return [known[row % len(known)] for row in range(self.batch_size)]

    def figures(self) -> dict[str, Figure]:
        return {"seconds_per_image": figure_for("seconds_per_image", 0.001 / self.batch_size)}

    def check_images(self, images: np.ndarray, v: Validator) -> None:
        """`images` is batch, height, width, colour, from 0 to 1. Noise passes too, so one is saved to look at."""
        if not v.expect_finite("finite", images):
            return
        contrast = images.std(axis=(1, 2)).max(axis=1).min()
        v.expect("not_blank", contrast >= SMALLEST_CONTRAST, f"the flattest image varies by {contrast:.3f}", "finite")
        v.record("image_height", images.shape[1])
        v.record("image_width", images.shape[2])
        if path := self.artifact("image", ".png"):
            from PIL import Image

            Image.fromarray((images[0].clip(0, 1) * 255).round().astype(np.uint8)).save(path)
