"""The adapter between a task and a runtime. Any workload that has a task runs on any runtime through it.

The task knows the model, its inputs and the right answer. A runtime's subclass knows how to load, call, observe and
convert a model. Everything between the two is here: finding the task, checking outputs, scoring, profiling, exporting
and running alone.
"""

import argparse
import contextlib
import pkgutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from veribench.benchmarks.base import int8_recipes
from veribench.benchmarks.base.built_in import REGISTRY, BuiltInHarness, model_info
from veribench.benchmarks.base.int8_repair import QuantizedGraph, plan_repair
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.export.usage_code import ExportWriter
from veribench.benchmarks.quality.score_files import ProgressCallback
from veribench.benchmarks.quality.task_scoring import score_task
from veribench.benchmarks.samples.batch_choice import figure_over_passes, work_of_batches
from veribench.benchmarks.samples.encoders import time_input_pipeline
from veribench.benchmarks.task import Task
from veribench.benchmarks.task.model import Postprocess
from veribench.benchmarks.task.preparation import prepare_task
from veribench.benchmarks.task.timed_texts import TimedTexts
from veribench.core.common.errors import Failure, Skip, UsageError, unknown_name_error
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator
from veribench.core.schema import Figure, Profile, Spec, TimedInput
from veribench.core.schema.quality import QuantizationRecipe
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import Scores
from veribench.core.schema.tuning import RepairStep
from veribench.core.worker.arrays import arrays
from veribench.core.worker.passes import DataBatches
from veribench.core.worker.profiling import GraphCall, profile_of_nodes
from veribench.core.worker.runtime import median_ms
from veribench.utils.config import ModelInfo, torchvision_models
from veribench.utils.declaration import TASK_LOADER
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.models.lookup import resolve
from veribench.utils.planning.refusals import precision_refusal

import numpy as np


class TaskHarness(BuiltInHarness):
    """Runs the task of the cell's workload. A runtime sets `framework`, and writes `load`, `feed` and `run_step`."""

    def __init__(self, spec: Spec, args: argparse.Namespace, prepared: dict[str, Any] | None = None) -> None:
        super().__init__(spec, args, prepared)
        self.use_case = spec.use_case
        self._timed_texts: TimedTexts | None = None
        # Made before the round starts, so that what it imports counts towards neither the load time nor the memory.
        self._postprocess = self._make_postprocessor() if self.prepared else None

    # What a runtime must write, besides `run_step`, which also calls `self._postprocess` if the task has one.

    def load(self) -> Any:
        """Return the model, ready to be called on the cell's device."""
        raise NotImplementedError(f"{type(self).__name__} must define load()")

    def feed(self, model: Any, rows: Arrays) -> Any:
        """Return the named arrays on the device, in the form that `run_step` takes. This is not timed."""
        raise NotImplementedError(f"{type(self).__name__} must define feed(model, rows)")

    # What a runtime may override.

    def prepare_for_runtime(self) -> None:
        """Convert the model for this runtime, once for the cell, and note the result in `self.task.state`."""

    def to_arrays(self, output: Any) -> list[np.ndarray]:
        """Return what `run_step` returned as NumPy arrays on the host."""
        return arrays(output)

    def load_with_dynamic_shapes(self) -> Any:
        """Return the model in a form that takes samples of any length or size, or None if there is no such form."""
        return None

    def feeder(self, model: Any) -> Callable[[Arrays], Any]:
        """Return a function that feeds one batch after another. What it returns need only last until its next call."""
        return partial(self.feed, model)

    def inference_function(self, model: Any) -> Infer:
        """Return a function from input arrays to output arrays. Scoring and exports call it once for each batch."""
        feed = self.feeder(model)
        return lambda rows: self.to_arrays(self.run_step(model, feed(rows)))

    def with_batch_size(self, batch_size: int) -> Self:
        """Return a harness of the same cell at another batch size."""
        return type(self)(self.spec.model_copy(update={"batch_size": batch_size}), self.args, self.prepared)

    def with_inputs(self, rows: Arrays) -> Self:
        """Return a harness of the same cell that builds its model for these inputs."""
        other = self.with_batch_size(self.batch_size)
        other.task.input_override = rows
        return other

    def export_writers(self) -> list[ExportWriter]:
        """Return functions that write the model into a folder, best first. The first whose checks pass is used."""
        return []

    def quantized_graph(self) -> contextlib.AbstractContextManager[QuantizedGraph]:
        """Return a context that holds the cell's int8 graph in a form whose quantizers can be switched off."""
        raise Skip(f"{REGISTRY.backends[self.framework].title} cannot look for the layers that int8 harms")

    # What a runtime may use.

    @cached_property
    def task(self) -> Task:
        """The task that the registry names for the cell's workload."""
        workload = REGISTRY.workloads.get(self.use_case)
        if not workload or not workload.task:
            raise Failure(f"this environment has no task for {self.use_case}: install the package that declares it")
        name = workload.task
        if workload.task_by_loader:
            name = workload.task_by_loader.get(self.prepared.get("loader") or model_info(self.spec).loader, name)
        task: Task = pkgutil.resolve_name(name)(self.spec, self.params, self.prepared)
        return task

    def profile_graph(
        self,
        model: Any,
        inputs: Any,
        calls: Sequence[GraphCall],
        name_layers: Callable[[list[str]], Mapping[str, list[str]]] | None,
    ) -> Profile:
        """Time the whole call, and return the profile that `profile_of_nodes` makes of that and of these arguments."""
        profile = profile_of_nodes(calls, median_ms(self.clock, lambda: self.run_step(model, inputs)), name_layers)
        if self.spec.device == "cpu":  # On another device, only the runtime can time its copies.
            profile.copy_in_ms = profile.copy_out_ms = 0
        return profile

    # The steps of a cell.

    def prepare(self) -> dict[str, Any]:
        state = prepare_task(self.task, model_info(self.spec))
        if state["loader"] == TASK_LOADER and not (state.get("architecture") or state.get("weights_digest")):
            raise Failure(
                f"{type(self.task).__name__}.fetch must return `architecture` or `weights_digest`, "
                "or the cache cannot tell its models apart"
            )
        self.prepare_for_runtime()
        return dict(self.task.state)

    def _make_postprocessor(self) -> Postprocess | None:
        postprocess = self.task.postprocessor()
        if postprocess and self.framework != "pytorch" and "torch" in sys.modules:
            # Work such as NMS is too small to share out, and torch's thread pool would fight the runtime's.
            sys.modules["torch"].set_num_threads(1)
        return postprocess

    def load_model(self) -> Any:
        self._model = self.load()
        return self._model

    def prepare_inputs(self) -> Any:
        return self.feed(self._model, self.task.inputs())

    def data_batches(self, model: Any) -> DataBatches | None:
        if "timed_texts" in self.task.state:
            self._timed_texts = TimedTexts(self.task, self.feeder(model), self.to_arrays)
            self.metrics["padding_percent"] = self.task.state["batch_choice"]["padding_percent"]
        return self._timed_texts

    def time_input_pipeline(self) -> dict[str, float]:
        if not self.spec.data or self.spec.data.kind == "arrays":
            return {}
        samples = self.task.data.load_samples(self.spec.data)
        encoder = self.task.data.encoder(samples)
        return time_input_pipeline(
            samples,
            self.batch_size,
            partial(encoder.read, samples),
            lambda batch: self.task.data.make_batch(encoder.encode_afresh(batch)),
        )

    def figures(self) -> dict[str, Figure]:
        if not self._timed_texts:
            return super().figures()
        amounts = {
            "throughput": self.batch_size,
            "input_tokens_per_sec": self.task.state["batch_choice"]["mean_real_size"],
        }
        return {name: figure_over_passes(name, amount) for name, amount in amounts.items()}

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        def rerun(first_row: int) -> list[np.ndarray]:
            return self.to_arrays(self.run_step(model, self.feed(model, self.task.inputs(first_row=first_row))))

        self.task.validate(self.to_arrays(output), v, rerun)
        self.warnings += self.task.warnings()
        state = self.task.state
        if "left_out" in state:
            self.warnings.append(WarningKind.UNUSED_WEIGHTS.message(state["left_out"]))
        if "recipe" in state:
            self.int8_recipe = QuantizationRecipe.model_validate(state["recipe"])
        if "calibration" in state and self.spec.source not in REGISTRY.models | torchvision_models():
            detail = (
                f"{self.task.default_inputs_description}, not your data, so it is timed but never exported. Give --data"
            )
            self.warnings.append(WarningKind.CALIBRATED_ON_BUILT_IN_SAMPLES.message(detail))
        sizes = {
            "parameters": state.get("parameters"),
            "disk_gb": state.get("disk_gb"),
            "weights_gb": state.get("weights_gb"),
        }
        for name, size in sizes.items():
            if size is not None:
                v.record(name, size)

    def workload(self, inputs: Any) -> Any:
        one_row = [rows for name, rows in self.task.inputs(1).items() if not self._adds_no_work(name)]
        shapes: list[Any] = [rows.shape[1:] if self.task.has_independent_rows else rows.shape for rows in one_row]
        if self._timed_texts:
            shapes += work_of_batches(self.spec, self.task.state["batch_choice"])
        recipe = []
        if self.spec.is_int8 and self.task.needs_conversion:
            recipe = int8_recipes.workload_digest_entries(self.spec, self.int8_recipe)
        return [self.task.version, self.params, shapes, *self.task.work_affecting_values(), *recipe]

    def _adds_no_work(self, name: str) -> bool:
        """Return whether the input is token types that we added. Without them, transformers looks up zeros itself."""
        is_given_by_user = any(given.name == name for given in self.spec.inputs)
        return name == TOKENS[2] and self.task.state["loader"] == "transformers" and not is_given_by_user

    def timed_inputs(self, inputs: Any) -> list[TimedInput]:
        built_in = self.task.timed_inputs()
        return self._timed_texts.describe(built_in) if self._timed_texts else built_in

    def score_quality(self, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None) -> Scores:
        return score_task(self, progress, files, reference)

    def plan_int8_repair(self, error_share: float, seconds: float) -> list[RepairStep]:
        """Return ever larger sets of operators to leave in floating point. `plan_repair` has the arguments."""
        deadline = time.monotonic() + seconds
        with self.quantized_graph() as graph:
            return plan_repair(graph, self.task.calibration(), error_share, deadline)

    def export_model(self, folder: Path) -> ExportReport:
        from veribench.benchmarks.export.task_export import export_task

        writers = self.export_writers()
        return export_task(self, writers, folder) if writers else super().export_model(folder)

    # Running alone, with no planner.

    @classmethod
    def complete_spec(cls, spec: Spec, script_args: list[str]) -> Spec:
        """Fill in the spec. The workload is the subclass's `use_case`, else --use-case, else the model's own."""
        if cls.use_case not in REGISTRY.workloads:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument("--use-case", default="")
            chosen, script_args = parser.parse_known_args(script_args)
            spec = spec.model_copy(update={"use_case": chosen.use_case})
        return super().complete_spec(spec, script_args)

    @classmethod
    def _model_to_run_alone(cls, spec: Spec) -> ModelInfo:
        backend, use_case = REGISTRY.backends[cls.framework], spec.use_case or None
        runnable = [name for name in backend.workloads if REGISTRY.workloads[name].task]
        if use_case and use_case not in runnable:
            raise unknown_name_error("use case", use_case, runnable)
        name = spec.source or (use_case and REGISTRY.workloads[use_case].default_model)
        if not name:
            raise UsageError("give --model, or --use-case for that workload's default model.")
        model, *others = resolve(name, use_case, spec.downloads, [cls.framework])
        if use_case and (others or model.use_case != use_case):
            raise UsageError(f"{name} is not one {use_case} model for {cls.framework}.")
        if model.use_case not in runnable or cls.framework not in REGISTRY.loaders[model.loader].frameworks:
            raise UsageError(f"this script cannot run {name}, a {model.use_case} model, on {backend.title}.")
        if spec.precision != "fp32" and (refusal := precision_refusal(backend, spec, model)):
            raise UsageError(f"{refusal}.")
        return model
