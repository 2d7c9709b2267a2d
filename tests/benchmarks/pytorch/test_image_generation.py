"""Image generation on a tiny diffusers pipeline, and the checks on its images."""

import argparse
import shutil

from veribench.benchmarks.base.image_harness import ImageHarness
from veribench.core.harness import Validator
from veribench.core.schema import Spec

import numpy as np
import pytest

from helpers import CPU
from tiny_models import built


@pytest.mark.model
def test_image_generation_saves_an_image_and_fails_on_a_blank_one(bench):
    from PIL import Image
    from safetensors.numpy import load_file, save_file

    blank = shutil.copytree(built("pipeline") / "tiny-sd", bench.cwd / "blank")
    pipeline = shutil.copytree(blank, bench.cwd / "partly-fp16")
    for plain in [*pipeline.glob("unet/*.safetensors"), *pipeline.glob("text_encoder/*.safetensors")]:
        plain.rename(plain.with_suffix(".fp16.safetensors"))
    weights = load_file(file := blank / "vae" / "diffusion_pytorch_model.safetensors")
    save_file(weights | {"decoder.conv_out.weight": 0 * weights["decoder.conv_out.weight"]}, file)
    words = ["--batch_size", 2, "--script-args", "--steps 6 --size 32 --guidance 0"]
    outcome = bench("--model", pipeline, blank, *words, *CPU)
    good, bad = outcome.results
    assert (good["status"], good["check_level"], good["ran"]["precision"]) == ("PASS", "finite", "fp32")
    assert good["metrics"]["seconds_per_image"] == pytest.approx(good["metrics"]["latency_mean_ms"] / 2000)
    assert (good["metrics"]["steps"], good["headline"]["higher_is_better"]) == (6, False)
    assert Image.open(outcome.folder / good["artifacts"]["image"]).size == (32, 32)
    assert bad["reason"].startswith("check failed: not_blank")


@pytest.mark.parametrize(("spoilt", "failed"), [(np.nan, "finite"), ([0.1, 0.5, 0.9], "not_blank")])
def test_one_bad_image_fails_the_batch(spoilt, failed):
    images, v = np.random.default_rng(0).random((3, 8, 8, 3)), Validator()
    images[2] = spoilt
    ImageHarness(Spec(), argparse.Namespace()).check_images(images, v)
    assert [each.name for each in v.checks if not each.passed] == [failed]
