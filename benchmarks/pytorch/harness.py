"""Runs any workload that has a task on PyTorch. To run one alone, give --model or --use-case."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from veribench.benchmarks.base import variants
from veribench.benchmarks.base.int8_recipes import recipe_for
from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.converted_models import conversion_for
from veribench.benchmarks.export.usage_code import ExportWriter
from veribench.benchmarks.pytorch.conversions import CONVERSIONS, Quantization, default_recipe, is_better_with_torchao
from veribench.benchmarks.task_harness import TaskHarness
from veribench.core.common.errors import Failure
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.schema.profile import Work

import torch

VARIANTS_WITH_DYNAMIC_SHAPES = ("eager", "channels_last", "pruned", "pruned_structured")


class TorchHarness(TaskHarness):
    """Calls a task's torch module, after applying the cell's variant and any quantization."""

    framework = "pytorch"
    device_events = True

    @cached_property
    def _variant(self) -> Any:
        return variants.make_variant(self.spec, self.task.times_dynamic_shapes)

    @cached_property
    def _conversion(self) -> Callable[[Any, Quantization], Any] | None:
        """The function that quantizes the model, or None if the cell needs none."""
        return conversion_for(self.task, CONVERSIONS, self.spec.precision_info.is_quantized)

    def load(self) -> Any:
        model = self.task.module_on_device(self.device, self.dtype)
        if self.spec.threads:  # the model's own code may have set another count
            torch.set_num_threads(self.spec.threads)
        return model

    def feed(self, model: Any, rows: Arrays) -> Any:
        dtype = None if self.spec.precision == "native" else self.dtype
        # Copied even on a CPU, since NumPy does not align its arrays as torch does.
        tensors = [
            t.to(self.device, dtype if t.is_floating_point() else None, copy=True)
            for t in map(torch.from_numpy, rows.values())
        ]
        return list(map(getattr(self._variant, "prepare_input", lambda tensor: tensor), tensors))

    def transform(self, model: Any, inputs: Any) -> Any:
        if self.spec.variant == "eager" and not self._conversion:
            return None
        # Quantizing comes after a variant that prunes, and before one that compiles.
        if self._conversion and not self.task.changes_weights:
            model = self._quantized(model, self._conversion)
        apply = variants.apply_to_users_module if self.spec.variant_source else variants.apply
        model = apply(self._variant, model, inputs, [self.task.identity(), self.spec.precision])
        if self._conversion and self.task.changes_weights:
            model = self._quantized(model, self._conversion)
        with self.runtime.context():
            self.run_step(model, inputs)  # compilers do their work at the first call
        self._model, self.model_file = model, getattr(model, "file", None)
        return model

    def _quantized(self, model: Any, convert: Callable[[Any, Quantization], Any]) -> Any:
        task, defaults = self.task, default_recipe()
        recipe = recipe_for(task, defaults.reduce_range, defaults.calibration_method or "")
        recipe.per_channel &= defaults.per_channel
        if is_better_with_torchao(self.spec, model):
            recipe.library, recipe.reduce_range = "torchao", False
        self.int8_recipe = recipe if self.spec.is_int8 else None
        samples = task.calibration() if self.spec.precision_info.needs_calibration else ()
        batches = (self.feed(model, rows) for rows in samples)
        # A user's variant may make another model whenever its code changes, so its calibration is never cached.
        is_cacheable = self.spec.calibration and not self.spec.variant_source
        key = [task.identity(), task.state["inputs_digest"], self.spec.variant] if is_cacheable else None
        if not callable(converted := convert(model, Quantization(recipe, batches, key))):
            raise Failure(f"the conversion to {self.spec.precision} must return the model to run")
        return converted

    def load_with_dynamic_shapes(self) -> Any:
        is_dynamic = self.spec.variant in VARIANTS_WITH_DYNAMIC_SHAPES or self.task.times_dynamic_shapes
        return self.load_model() if is_dynamic else None

    def export_writers(self) -> list[ExportWriter]:
        from veribench.benchmarks.pytorch.export import export_writers

        return export_writers(self.task, lambda: self._model, self.prepare_inputs)

    def run_step(self, model: Any, inputs: Any) -> Any:
        outputs = model(*inputs)
        if not self._postprocess:
            return outputs
        return self._postprocess([outputs] if isinstance(outputs, torch.Tensor) else list(outputs))

    def observe(self, model: Any, inputs: Any) -> Ran:
        if not isinstance(model, variants.OpaqueModule):
            return super().observe(model, inputs)
        return super().observe(model.eager, inputs).model_copy(update={"evidence": "configured"})

    def count_work(self, model: Any, inputs: Any) -> list[Work]:
        # An AOTInductor package of the user's shows some of its operators, and hides the rest.
        return [] if self.task.state["loader"] == "aoti" else super().count_work(model, inputs)

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        if not self.task.has_independent_rows:
            fresh_inputs = self.prepare_inputs()
            if not all(map(torch.equal, inputs, fresh_inputs)):
                detail = "the model alters its input in place, so it is checked on a fresh one"
                self.warnings.append(WarningKind.CHANGED_INPUTS.message(detail))
                output = self.run_step(model, fresh_inputs)
        super().validate_result(model, inputs, output, v)
        if self.model_file:
            v.record("disk_gb", self.model_file.stat().st_size / 1e9)
        elif self.task.changes_weights or self._conversion:
            v.metrics.pop("disk_gb", None)  # the file on disk is the original's
        if self.task.changes_weights:
            v.metrics.pop("parameters", None)  # the round then counts them in the changed model


if __name__ == "__main__":
    run_main(TorchHarness, build_base_parser(__doc__))
