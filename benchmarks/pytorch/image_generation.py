"""Text-to-image generation with diffusers. The timing covers text encoding, every denoising step and the VAE."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.image_harness import ImageHarness
from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.export.pipelines import export_pipeline
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.schema.replies import ExportReport
from veribench.core.worker.arrays import to_numpy
from veribench.core.worker.torch_counter import WorkCounter
from veribench.utils.models import hub_files
from veribench.utils.models.hub_files import loading_options

import torch
from diffusers import DiffusionPipeline

# Each argument of a pipeline, and the workload's parameter that sets it.
PIPELINE_ARGUMENTS = {"height": "size", "width": "size", "num_inference_steps": "steps", "guidance_scale": "guidance"}


class ImageGeneration(ImageHarness):
    """Times one call of a diffusers pipeline, with a fixed seed."""

    framework = "pytorch"
    default_model = "stable_diffusion_1_5"

    def prepare(self) -> dict[str, Any]:
        model = model_info(self.spec)
        return {**describe_folder(model_folder(model, self.spec), self.spec), "params": model.params}

    def load_model(self) -> Any:
        folder = Path(self.prepared["folder"])
        parts = _random_parts(folder, self.dtype) if self.spec.weights == "random" else {}
        if "safety_checker" in hub_files.read_model_config(
            folder
        ):  # it swaps images for black ones, and is no part of the model
            parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=self.dtype, **loading_options(folder), **parts)
        pipeline.set_progress_bar_config(disable=True)
        self._defaults = inspect.signature(pipeline.__call__).parameters
        if self.params["cpu_offload"]:
            pipeline.enable_model_cpu_offload(device=self.device)
            return pipeline
        return pipeline.to(self.device)

    def prepare_inputs(self) -> dict[str, Any]:
        """Return the pipeline's arguments. What neither the user nor the registry sets keeps the pipeline's default."""
        defaults = {key: self._defaults[key].default for key in PIPELINE_ARGUMENTS if key in self._defaults}
        given = {key: self.params[name] for key, name in PIPELINE_ARGUMENTS.items() if name in self.params}
        return defaults | given | {"prompt": self.prompts(), "output_type": "pt"}

    def run_step(self, model: Any, inputs: dict[str, Any]) -> Any:
        # Offloading moves the weights during the call, which must not make inference tensors of them.
        with torch.inference_mode(not self.params["cpu_offload"]):
            return model(**inputs, generator=torch.Generator().manual_seed(0)).images

    def observe(self, model: Any, inputs: dict[str, Any]) -> Ran:
        """Count the work of two steps and of three, and extrapolate to all the steps, since counting is slow."""
        steps = inputs["num_inference_steps"]
        if steps <= 5:
            return super().observe(model, inputs)
        two, three = WorkCounter(self.spec.device_kind), WorkCounter(self.spec.device_kind)
        for count, counter in ((2, two), (3, three)):
            with counter:
                self.run_step(model, inputs | {"num_inference_steps": count})
        for key, work in three.multiply_adds.items():
            three.multiply_adds[key] += (steps - 3) * (work - two.multiply_adds[key])
        three.moved_bytes += (steps - 3) * (three.moved_bytes - two.moved_bytes)
        whole, shorter = three.work(), two.work()
        if whole and shorter and whole.operators and shorter.operators:
            whole.operators += (steps - 3) * (whole.operators - shorter.operators)
            self._observed = inputs, whole
        return three.ran()

    def export_model(self, folder: Path) -> ExportReport:
        settings = "".join(
            f", {argument}={self.params[name]}" for argument, name in PIPELINE_ARGUMENTS.items() if name in self.params
        )
        usage = [f'image = model(prompt="Your own text"{settings}).images[0]']
        return export_pipeline(self.spec, "diffusers", "DiffusionPipeline", usage, folder)

    def validate_result(self, model: Any, inputs: dict[str, Any], output: Any, v: Validator) -> None:
        self.check_images(to_numpy(output.permute(0, 2, 3, 1)), v)
        v.record("steps", inputs["num_inference_steps"])
        if "disk_gb" in self.prepared:
            v.record("disk_gb", self.prepared["disk_gb"])

    def workload(self, inputs: dict[str, Any]) -> Any:
        return [inputs, self.metrics.get("image_height"), self.metrics.get("image_width")]


def _random_parts(folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    """Return each model of the pipeline, built from its config with random weights."""
    parts = {}
    for name, (library, class_name) in hub_files.pipeline_parts(hub_files.read_model_config(folder)).items():
        if library not in ("diffusers", "transformers"):
            continue
        part_class = getattr(importlib.import_module(library), class_name)
        if not issubclass(part_class, torch.nn.Module):
            continue
        if library == "diffusers":
            part = part_class.from_config(part_class.load_config(folder / name))
        else:
            part = part_class(part_class.config_class.from_pretrained(folder / name))
        parts[name] = part.to(dtype).eval()
    return parts


if __name__ == "__main__":
    run_main(ImageGeneration, build_base_parser(__doc__))
