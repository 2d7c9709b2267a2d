"""The base of the image generation workloads: their prompts, their metric and the check on their images."""

from veribench.benchmarks.base.built_in import BuiltInHarness
from veribench.core.analysis.metrics.definitions import figure_for
from veribench.core.harness import Validator
from veribench.core.schema import Figure
from veribench.utils.config import texts

import numpy as np

MIN_CONTRAST = 0.01


class ImageHarness(BuiltInHarness):
    """The part of an image generation benchmark that is the same on every backend."""

    use_case = "image_generation"
    min_samples = 3

    def prompts(self) -> list[str]:
        """Return a prompt for each image of the batch."""
        known = texts()["images"]["prompts"]
        return [known[row % len(known)] for row in range(self.batch_size)]

    def figures(self) -> dict[str, Figure]:
        return {"seconds_per_image": figure_for("seconds_per_image", 0.001 / self.batch_size)}

    def check_images(self, images: np.ndarray, v: Validator) -> None:
        """Check that the images are finite and not blank. Noise passes too, so one is saved for the user to look at.

        `images` has the axes batch, height, width and colour, and values from 0 to 1.
        """
        if not v.expect_finite("finite", images):
            return
        contrast = images.std(axis=(1, 2)).max(axis=1).min()
        v.expect("not_blank", contrast >= MIN_CONTRAST, f"the flattest image varies by {contrast:.3f}", "finite")
        v.record("image_height", images.shape[1])
        v.record("image_width", images.shape[2])
        if path := self.artifact("image", ".png"):
            from PIL import Image

            Image.fromarray((images[0].clip(0, 1) * 255).round().astype(np.uint8)).save(path)
