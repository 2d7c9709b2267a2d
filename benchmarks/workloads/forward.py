"""A plain forward pass of the user's model. It has no known answer, so what is derived from it must match it."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import settings_digest
from veribench.benchmarks.base.outputs import are_identical, split_by_sample
from veribench.benchmarks.base.state import Arrays, Infer, Reference, State
from veribench.benchmarks.models.original import original_model
from veribench.benchmarks.samples import preprocessors, user_model_inputs
from veribench.benchmarks.samples.encoders import ArrayEncoder, Encoder
from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.reference_libraries import Answer, LibraryModel
from veribench.benchmarks.task import Rerun, Task
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.export import DynamicAxes, TaskExport
from veribench.benchmarks.task.model import CALIBRATION_ROWS
from veribench.benchmarks.task.parity import check_parity
from veribench.benchmarks.task.reference import GENERATED_ROWS, TaskReference
from veribench.benchmarks.task.usage import ExportTarget, Usage, image_processor_usage
from veribench.benchmarks.workloads.forward_checks import SanityCheck, is_constant
from veribench.benchmarks.workloads.forward_probes import Probe, can_be_probed, probe_model
from veribench.core.common.cache import content_digest
from veribench.core.common.errors import PlanningError, SkipModel
from veribench.core.common.files import digest
from veribench.core.common.notices import WarningKind
from veribench.core.common.precision import precision_named
from veribench.core.common.providers import CPU
from veribench.core.harness import Validator
from veribench.core.schema import BATCH, Input, TimedInput
from veribench.core.schema.quality import DataKind, DataSet
from veribench.utils.config import ModelInfo, registry
from veribench.utils.inputs.arrays import make_array, read_onnx_value
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS, TOKENS, arrays_by_input, known_inputs, with_data_shapes
from veribench.utils.inputs.fixed_values import has_guessed_value, input_warnings, real_data_advice
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.inputs.shapes import concrete_inputs

import numpy as np

MAX_FILE_ROWS = 1024  # a lossy cell is compared with the original on up to this many rows of the user's input files


class ForwardReference(TaskReference):
    """Runs the user's model as it was given, on whole batches, since its rows need not be independent."""

    task: "Forward"

    @property
    def is_needed(self) -> bool:
        state = self.task.state
        return state["derived"] or (state.get("moved", False) and not state.get("why_no_reference"))

    def compute(self) -> Reference:
        task = self.task
        original, inputs = original_model(task.spec, task.state), task.generate_batch(0)
        original.check(task, inputs)
        stored_inputs = inputs if task.can_store_inputs else {}
        if task.state.get("moved"):
            outputs, why_none = _repeatable_outputs(lambda: original.reference(task, inputs).outputs)
            return Reference(stored_inputs, outputs, {"why_no_reference": why_none})
        if not task.state["derived"]:
            return Reference(stored_inputs, [], {})
        reference = original.reference(task, inputs)
        is_useless = is_constant(reference.outputs) and self._ignores_its_inputs(reference)
        return Reference(stored_inputs, reference.outputs, reference.facts | {"reference_is_constant": is_useless})

    def _ignores_its_inputs(self, reference: Reference) -> bool:
        """Return whether a second batch gives the same constant outputs as the first."""
        other = self.task.generate_batch(1)
        if are_identical(list(other.values()), list(reference.inputs.values())):
            # There is no other batch to try, and a single number always looks constant.
            return any(output.size > 1 for output in reference.outputs)
        return are_identical(self.load_original()(other), reference.outputs)

    def load_original(self) -> Infer:
        original = original_model(self.task.spec, self.task.state)
        return lambda inputs: original.reference(self.task, inputs).outputs

    @property
    def has_parity_batches(self) -> bool:
        return self.task.can_store_inputs and not self.task.state.get("reference_is_constant")

    def parity_batches(self, batch_size: int) -> Iterator[Arrays]:
        """Yield the rows of the user's input files, or else the timed batch and noise that calibration does not use."""
        has_files = any(item.file for item in self.task.model_inputs)
        row_count, skipped = (MAX_FILE_ROWS, 0) if has_files else (GENERATED_ROWS, CALIBRATION_ROWS)
        yield self.task.generate_batch(0)
        for number in range(1, math.ceil(row_count / batch_size)):
            yield self.task.generate_batch(number + skipped)

    def calibration_batches(self) -> Iterator[Arrays]:
        return map(self.task.generate_batch, range(max(2, CALIBRATION_ROWS // self.task.batch_size)))


def _repeatable_outputs(run_on_cpu: Callable[[], list[np.ndarray]]) -> tuple[list[np.ndarray], str | None]:
    """Return the model's outputs on the CPU and None, or no outputs and the reason why they are no reference.

    That is not a failure, since a model may well be made for its accelerator alone.
    """
    try:
        first, second = run_on_cpu(), run_on_cpu()
    except Exception as error:  # The model's own code may raise anything.
        return [], f"the model does not run on the CPU ({' '.join(str(error).split())[:120]})"
    if not all(np.isfinite(output).all() for output in first if output.dtype.kind == "f"):
        return [], "its outputs on the CPU are not finite"
    return (first, None) if are_identical(first, second) else ([], "its outputs differ from call to call")


class ForwardData(TaskData):
    """Scores the user's model on an .npz, or on texts or images if its preprocessing files are found."""

    task: "Forward"

    def raw_encoder(self) -> Encoder | None:
        task = self.task
        if not task.preprocessor:
            return None
        kind, folder = task.preprocessor
        if kind == "images":
            return preprocessors.image_encoder(folder, task.model_inputs, task.has_variable_length)
        encoder = preprocessors.text_encoder(folder, task.model_inputs, task.state["loader"] != "transformers")
        return encoder if task.has_variable_length else encoder.truncated_to(self._timed_batch[TOKENS[0]].shape[-1])

    def encoder(self, samples: Samples) -> Encoder:
        if samples.data.arrays:
            return ArrayEncoder(arrays_by_input(samples.data, [str(item.name) for item in self.task.model_inputs]))
        if encoder := self.raw_encoder():
            return encoder
        missing = "tokenizer.json" if samples.data.kind == "text" else preprocessors.IMAGE_PROCESSOR_FILE
        raise SkipModel(
            f"the model has no preprocessing for {samples.data.name}. Put its {missing} beside it, "
            "or give --data as an .npz with an array for each input"
        )

    def load_library_model(self, device: str) -> LibraryModel | None:
        encoder = self.raw_encoder()
        return original_model(self.task.spec, self.task.state).library(encoder, device) if encoder else None

    def make_batch(self, encoded: list[Arrays]) -> Arrays:
        task = self.task
        variable_length = task.has_variable_length and not (task.spec.data and task.spec.data.arrays)
        return user_model_inputs.make_batch(encoded, task.model_inputs, self._timed_batch, variable_length)

    def split_answers(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        task = self.task
        rows = zip(split_by_sample(outputs, task.batch_size, task.batch_axis), encoded, strict=False)
        return [user_model_inputs.without_padding(row, inputs, task.probe["token_axes"]) for row, inputs in rows]

    @property
    def may_be_classifier(self) -> bool:
        return True

    @property
    def may_mix_rows(self) -> bool:
        """Also allow for a quantized file, which may scale each batch, and for a file that cannot be probed."""
        task = self.task
        if super().may_mix_rows or task.is_already_quantized:
            return True
        is_probed = can_be_probed(registry().loaders[task.state["loader"]])
        return bool(task.spec.data) and (not is_probed or task.probe["mixes_rows"])

    @property
    def batch_size(self) -> int:
        """Return the cell's batch size, since the user's model may take no other."""
        return self.task.batch_size

    @cached_property
    def _timed_batch(self) -> Arrays:
        return self.task.inputs()


class ForwardExport(TaskExport):
    """Exports the user's model, with as many dynamic axes as it turns out to allow."""

    task: "Forward"

    def write_usage(self, target: ExportTarget) -> Usage | None:
        """Use the image processor of a model that has one, and otherwise the generic lines."""
        preprocessor = self.task.preprocessor
        if preprocessor and preprocessor[0] == "images" and len(self.task.model_inputs) == 1:
            return image_processor_usage(preprocessor[1], self.task, target)
        return super().write_usage(target)

    def dynamic_axes_to_try(self) -> list[DynamicAxes]:
        """Try dynamic axes only where an export or scoring needs them, since the user's model may allow none."""
        inputs = self.task.model_inputs
        fixed: DynamicAxes = [{} for _ in inputs]
        if not self.task.state.get("opens_its_axes"):
            return [fixed]
        batches: DynamicAxes = [{} if item.batch_axis is None else {item.batch_axis: "batch"} for item in inputs]
        return [[batch | sizes for batch, sizes in zip(batches, self._size_axes(), strict=True)], batches, fixed]

    def _size_axes(self) -> DynamicAxes:
        """Return the axes that follow a sample's size: an image's height and width, or else each sequence length."""
        task, inputs = self.task, self.task.model_inputs
        if task.has_variable_length and task.variable_length_input != TOKENS[0]:
            return [{2: "height", 3: "width"} if item.name == task.variable_length_input else {} for item in inputs]
        lengths = dict.fromkeys(size for item in inputs for size in _sequence_axes(item).values())
        names = {
            size: f"sequence_{number}" if number > 1 else "sequence"
            for number, size in enumerate(filter(self._can_be_shorter, lengths), start=1)
        }
        return [{axis: names[size] for axis, size in _sequence_axes(item).items() if size in names} for item in inputs]

    def _can_be_shorter(self, length: int) -> bool:
        """Return whether the model still runs when every axis of this length is halved.

        An exporter would also make the width of a layer dynamic, and the export would only fail when it is run.
        """
        inputs = self.task.inputs()
        for item in self.task.model_inputs:
            for axis, size in _sequence_axes(item).items():
                if size == length:
                    inputs[str(item.name)] = inputs[str(item.name)].take(range(length // 2), axis)
        try:
            self.task.reference.load_original()(inputs)
        except Exception:  # The model's own code may raise anything.
            return False
        return True

    def names_of_outputs(self, count: int) -> list[str]:
        """Use the keys of the dict that the model returns, if it returns one."""
        from veribench.benchmarks.models.user_models import input_tensors

        import torch

        module = self.task.shared_module()
        with torch.no_grad():
            output = module(*input_tensors(module, self.task.inputs()))
        entries = output.items() if isinstance(output, Mapping) else ()
        names = [str(key) for key, value in entries if torch.is_tensor(value)]
        return names if len(names) == count else super().names_of_outputs(count)


def _sequence_axes(item: ModelInput) -> dict[int, int]:
    """Return the size of each axis that may run along a text or a signal. An image has none."""
    shape = list(map(int, item.shape or []))
    return {axis: size for axis, size in enumerate(shape) if axis != item.batch_axis and size > 1 and len(shape) <= 3}


class Forward(Task):
    """Any model of the user's, on the inputs that its file, the flags or the data describe."""

    has_independent_rows = False
    data_class = ForwardData
    export_class = ForwardExport
    reference_class = ForwardReference

    # The model.

    def fetch(self, model: ModelInfo) -> State:
        spec, loader = self.spec, registry().loaders[model.loader]
        state: State = {"loader": model.loader, "training_operators": model.training_operators}
        declared = original_model(spec, state).inputs(model)
        given = with_data_shapes(declared, spec.inputs, spec.data or spec.calibration, spec.batch_axis)
        inputs, state["sizes"] = concrete_inputs(declared, given, self.batch_size, loader.has_graph, spec.batch_axis)
        inputs = user_model_inputs.attach_data_files(spec.data or spec.calibration, inputs)
        state["inputs"] = [item.model_dump(mode="json", exclude_none=True, exclude={"declared"}) for item in inputs]
        state["fixed_inputs"] = [str(item.name) for item in inputs if loader.has_graph and _has_fixed_last_axis(item)]
        state["batch_is_a_guess"] = self._is_batch_axis_guessed(declared)
        state["sample_outputs"] = model.sample_outputs
        state["own_precision"] = model.precision or "fp32"
        state["derived"] = (
            spec.variant != "eager"
            or spec.compute_precision != state["own_precision"]
            or (spec.framework != loader.native_backend and loader.original is not None)
        )
        is_on_cpu = spec.device == "cpu" and spec.provider in (None, CPU)
        state["moved"] = not (state["derived"] or is_on_cpu or loader.is_sealed or loader.original is None)
        files_digest = content_digest(Path(item.file) for item in inputs if item.file)
        state["inputs_digest"] = digest(state["inputs"], files_digest, "moved" if state["moved"] else state["derived"])
        state |= original_model(spec, state).describe(model)
        self.state = state = state | self._find_data_settings(state)
        if spec.data and not spec.data.arrays and loader.is_torch and self.has_variable_length:
            state["opens_its_axes"] = True
        return state

    def _is_batch_axis_guessed(self, declared: list[Input]) -> bool:
        """Return whether neither the model nor the user says which axis is the batch."""
        spec = self.spec
        if spec.batch_axis is not None or any(BATCH in (item.shape or []) for item in spec.inputs):
            return False
        known = known_inputs(declared, spec.inputs, spec.batch_axis)
        return not any(item.shape for item in known) or any(item.batch_is_a_guess for item in known)

    def _find_data_settings(self, state: State) -> State:
        """Return the class names and the folder of preprocessing files that the user's data needs, if they exist."""
        settings: State = {"classes": preprocessors.find_class_names(self.spec, state)} if self.spec.data else {}
        kinds = [data.kind for data in (self.spec.data, self.spec.calibration) if data and not data.arrays]
        folder = preprocessors.find_preprocessor_folder(self.spec, state, kinds[0]) if kinds else None
        if folder:
            settings["preprocessor"] = str(folder)
            settings["preprocessor_digest"] = settings_digest(folder, preprocessors.PREPROCESSOR_FILES)
        return settings

    def build(self) -> Any:
        return original_model(self.spec, self.state).module()

    def module_on_device(self, device: Any, dtype: Any) -> Any:
        original = original_model(self.spec, self.state)
        module = original.module(device).eval() if original.must_load_on_device else self.module()
        return module.to(device, dtype if self.needs_conversion else None)

    @property
    def is_already_quantized(self) -> bool:
        """Return whether the model was quantized before it was given to Veribench."""
        own_precision = self.state["own_precision"]
        return own_precision == "native" or precision_named(own_precision).is_quantized

    @cached_property
    def probe(self) -> Probe:
        """Return what trial calls of the model have shown."""
        return probe_model(self, self.generate_batch)

    # Its inputs.

    @cached_property
    def model_inputs(self) -> list[ModelInput]:
        """Return each input's description, with its whole shape and the source of its values."""
        return list(map(ModelInput.model_validate, self.state["inputs"]))

    def generate_batch(self, number: int) -> Arrays:
        """Return that batch of the inputs, from the user's files and values or seeded noise. Batch 0 is timed."""
        return {str(item.name): make_array(item, position, number) for position, item in enumerate(self.model_inputs)}

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        return self.generate_batch(0), {}

    def inputs(self, batch_size: int | None = None, first_row: int = 0) -> Arrays:
        # They are read back where possible, since generating them would add to the round's peak memory.
        if self.input_override or ("reference" in self.state and self.can_store_inputs):
            return super().inputs(batch_size, first_row)
        return self.generate_batch(0)

    def timed_inputs(self) -> list[TimedInput]:
        return [item.to_timed_input() for item in self.model_inputs]

    def work_affecting_values(self) -> list[Any]:
        inputs = self.model_inputs
        values = [item.value for item in inputs if has_guessed_value(item) or isinstance(item.value, list)]
        if self.state.get("work", {}).get("follows_the_noise"):
            values += [item.table_rows for item in inputs if item.table_rows and item.values_from == "noise"]
        return values

    def second_random_batch(self) -> Arrays | None:
        return self.generate_batch(1) if self._has_random_inputs else None

    def real_data_advice(self) -> str:
        return real_data_advice(self.model_inputs)

    @property
    def default_inputs_description(self) -> str:
        files = dict.fromkeys(Path(item.file).name for item in self.model_inputs if item.file)
        return f"the first rows of {', '.join(files)}" if files else "noise"

    @property
    def batch_axis(self) -> int:
        return next((item.batch_axis for item in self.model_inputs if item.batch_axis is not None), 0)

    @cached_property
    def preprocessor(self) -> tuple[DataKind, Path] | None:
        """Return the kind of raw sample that the model takes and the folder of its preprocessing files, if known."""
        inputs, data = self.model_inputs, self.spec.data or self.spec.calibration
        if data and not data.arrays:
            return (data.kind, Path(self.state["preprocessor"])) if "preprocessor" in self.state else None
        kind: DataKind
        if any(item.name == TOKENS[0] for item in inputs):
            kind, has_no_other_input = "text", all(item.name in TOKEN_INPUTS for item in inputs)
        else:
            kind, has_no_other_input = "images", len(inputs) == len(user_model_inputs.image_inputs(inputs)) == 1
        folder = preprocessors.find_preprocessor_folder(self.spec, self.state, kind) if has_no_other_input else None
        return (kind, folder) if folder else None

    @cached_property
    def has_variable_length(self) -> bool:
        """Return whether it takes texts of any length, or images of whatever size its preprocessor makes."""
        if not self.preprocessor or self.variable_length_input in self.state["fixed_inputs"]:
            return False
        kind, folder = self.preprocessor
        return kind == "text" or preprocessors.has_variable_output_size(folder)

    @property
    def variable_length_input(self) -> str:
        tokens = [item for item in self.model_inputs if item.name == TOKENS[0]]
        return str((tokens or user_model_inputs.image_inputs(self.model_inputs) or self.model_inputs)[0].name)

    @property
    def can_store_inputs(self) -> bool:
        """Return whether every input is a plain array, which can be kept in the cache."""
        return not any(item.as_list or item.is_optional for item in self.model_inputs)

    @property
    def _has_random_inputs(self) -> bool:
        return any(not item.file and item.value is None for item in self.model_inputs)

    # Its checks.

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """Do nothing, since there is no known answer."""

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """Check that the outputs are sane, and that they match the original's if the cell differs from it."""
        self._sanity_check(outputs, v)
        if self.state.get("reference_is_constant"):
            advice = f"; {self.real_data_advice()}" if self._has_random_inputs else ""
            v.expect("parity", False, f"the reference is constant, which proves nothing{advice}", "parity")
        elif self.reference.is_needed:
            check_parity(self, outputs, v)

    @cached_property
    def _sanity_check(self) -> SanityCheck:
        if self._has_random_inputs:
            return SanityCheck(self.real_data_advice(), [])
        try:
            return SanityCheck(None, list(map(read_onnx_value, self.state.get("sample_outputs", []))))
        except PlanningError:  # The sample outputs are not plain tensors.
            return SanityCheck(None, [])

    def warnings(self) -> list[str]:
        warnings: list[str] = [*input_warnings(self.model_inputs), *self._sanity_check.warnings]
        if why := self.state.get("why_no_reference"):
            warnings.append(
                WarningKind.NOT_COMPARED.message(f"nothing shows that {self.spec.device} gets it right: {why}")
            )
        calibrates = self.spec.precision_info.needs_calibration and self.needs_conversion
        if calibrates and self.default_inputs_description == "noise" and not self.spec.calibration:
            advice = f"this {self.spec.precision} model is timed but never exported. Give --data"
            warnings.append(WarningKind.CALIBRATED_ON_NOISE.message(advice))
        return warnings

    def unverified_assumptions(self, data: DataSet | None) -> Iterator[str]:
        yield from super().unverified_assumptions(data)
        if operators := self.state["training_operators"] or self.probe["training_operators"]:
            yield f"its {' and '.join(operators)} run as in training. Call .eval() before saving the model"
        if not data:
            return
        unfilled = (
            user_model_inputs.unfilled_inputs(data, self.model_inputs) if data.arrays or self.preprocessor else []
        )
        if unfilled:
            remedy = f"Add an array for each to an .npz, or give a value, as in --set inputs.{unfilled[0]}.value=1"
            yield f"{data.name} does not fill {' and '.join(unfilled)}, which would be made up. {remedy}"
        if self.state["batch_is_a_guess"] and self.probe["mixes_rows"] and not self.is_already_quantized:
            yield (
                f"axis {self.batch_axis} is taken for the batch, but its rows change each other's answers. "
                "Give --batch-axis with the right axis, or none"
            )


def _has_fixed_last_axis(item: ModelInput) -> bool:
    return bool(item.declared and isinstance(item.declared[-1], int))
