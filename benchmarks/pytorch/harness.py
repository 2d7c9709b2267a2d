"""A task on PyTorch."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from veribench.benchmarks.base import variants
from veribench.benchmarks.base.int8_recipes import recipe_for
from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.export.usage_code import Write
from veribench.benchmarks.pytorch.quantize import quantized, usual_recipe
from veribench.benchmarks.pytorch.user_variants import is_ambiguous, is_refusal, to_the_whole, ways_to_apply
from veribench.benchmarks.task_harness import TaskHarness
from veribench.core.common.notices import Caution
from veribench.core.harness import Validator
from veribench.core.schema import Ran

import torch

TAKE_ANY_LENGTH = ("eager", "channels_last", "pruned", "pruned_structured")


class TorchHarness(TaskHarness):
    framework = "pytorch"
    device_events = True

    @cached_property
    def _variant(self) -> Any:
        return variants.variant_of(self.spec)

    @property
    def _quantizes(self) -> bool:
        return self.spec.is_int8 and self.task.converts

    def load(self) -> Any:
        model = self.task.on_device(self.device, self.dtype)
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
        if self.spec.variant == "eager" and not self._quantizes:
            return None
        self._example = inputs
        if self.spec.variant_source:
            model = self._with_own_variant(model, inputs)
        else:
            model = self._transformed(model, inputs, self._apply_variant)
        self._model, self.model_file = model, getattr(model, "file", None)
        return model

    def _apply_variant(self, model: Any) -> Any:
        return variants.apply(self._variant, model, self._example, [self.task.identity(), self.spec.precision])

    def _with_own_variant(self, model: Any, inputs: Any) -> Any:
        first, *others = ways_to_apply(self._variant, model)
        is_a_guess = first is to_the_whole and is_ambiguous(model)
        try:
            model = self._transformed(model, inputs, partial(first, self._apply_variant))
        except Exception as error:
            for way in [] if is_refusal(self._variant, error) else others:
                with contextlib.suppress(Exception):  # on a fresh model, since the first try may have changed it
                    model = self._transformed(self.load(), inputs, partial(way, self._apply_variant))
                    if way is to_the_whole:
                        self._warn_of_the_wrapper(f"it fails on the module itself ({type(error).__name__}: {error})")
                    return model
            raise
        if is_a_guess:
            self._warn_of_the_wrapper("its code reaches for `.model`")
        return model

    def _warn_of_the_wrapper(self, why: str) -> None:
        detail = f"the variant got a wrapper that holds your module, since {why}"
        self.warnings.append(Caution.WRAPPED_MODULE.saying(detail))

    def _transformed(self, model: Any, inputs: Any, apply_variant: Callable[[Any], Any]) -> Any:
        steps = [apply_variant]
        if self._quantizes:  # after any pruning, and before any compiling
            steps.insert(1 if self.task.changes_weights else 0, self._quantized)
        for step in steps:
            model = step(model)
        with self.runtime.context():
            self.run_step(model, inputs)  # compilers do their work at the first call
        return model

    def _quantized(self, model: Any) -> Any:
        task, usual = self.task, usual_recipe()
        self.int8_recipe = recipe = recipe_for(task, usual.reduce_range, usual.calibration_method or "")
        recipe.per_channel &= usual.per_channel
        batches = (self.feed(model, rows) for rows in task.calibration()) if self.spec.precision == "int8" else ()
        # The user's own variant may make another model each time that its code changes.
        is_known = self.spec.calibration and not self.spec.variant_source
        key = [task.identity(), task.state["inputs_digest"], self.spec.variant] if is_known else None
        return quantized(model, self.spec.precision, batches, recipe, key)

    def load_for_any_length(self) -> Any:
        return self.load_model() if self.spec.variant in TAKE_ANY_LENGTH else None

    def ways_to_ship(self) -> list[Write]:
        from veribench.benchmarks.pytorch.export import ways_to_ship

        return ways_to_ship(self.task, lambda: self._model, self.prepare_inputs)

    def run_step(self, model: Any, inputs: Any) -> Any:
        return model(*inputs)

    def observe(self, model: Any, inputs: Any) -> Ran:
        if not isinstance(model, variants.Opaque):
            return super().observe(model, inputs)
        return super().observe(model.eager, inputs).model_copy(update={"evidence": "configured"})

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        if not self.task.by_rows and not all(map(torch.equal, inputs, fresh := self.prepare_inputs())):
            detail = "the model alters its input in place, so it is checked on a fresh one"
            self.warnings.append(Caution.CHANGED_INPUTS.saying(detail))
            output = self.run_step(model, fresh)
        super().validate_result(model, inputs, output, v)
        if self.model_file:
            v.record("disk_gb", self.model_file.stat().st_size / 1e9)
        elif self.task.changes_weights or self._quantizes:
            v.metrics.pop("disk_gb", None)  # the file on disk is the original's
        if self.task.changes_weights:
            v.metrics.pop("parameters", None)  # counted from the model itself instead
