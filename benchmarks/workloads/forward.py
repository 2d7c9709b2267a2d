"""A plain forward pass of a user's own model. With no known answer, a derived variant must match the original."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import settings_digest
from veribench.benchmarks.base.outputs import by_sample
from veribench.benchmarks.base.state import Arrays, Infer, Reference, State
from veribench.benchmarks.models.original import original_of
from veribench.benchmarks.quality import parity
from veribench.benchmarks.samples import preprocessors, user_model_inputs
from veribench.benchmarks.samples.drawn import Samples
from veribench.benchmarks.samples.encoders import ArrayEncoder, Encoder
from veribench.benchmarks.samples.reference_libraries import Answer, Library
from veribench.benchmarks.workloads.preparation import CALIBRATION_ROWS
from veribench.benchmarks.workloads.probes import Probe, can_be_probed, probe
from veribench.benchmarks.workloads.task import FreeAxes, Rerun, Task
from veribench.benchmarks.workloads.unknown_answers import SanityCheck, are_same, is_constant
from veribench.core.common.cache import content_digest
from veribench.core.common.errors import Unavailable, Unplannable
from veribench.core.common.files import digest
from veribench.core.common.notices import Caution
from veribench.core.common.providers import CPU
from veribench.core.harness import Validator
from veribench.core.schema import BATCH, TimedInput
from veribench.core.schema.quality import DataKind, DataSet
from veribench.utils.config import ModelInfo, registry
from veribench.utils.inputs.arrays import make_array, read_onnx_value
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS, TOKENS, arrays_by_input, known_inputs, with_data
from veribench.utils.inputs.fixed_values import asking_for_data, input_warnings, is_settled_by_us
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.inputs.shapes import concrete_inputs

import numpy as np


class Forward(Task):
    by_rows = False

    def fetch(self, model: ModelInfo) -> State:
        spec, loader = self.spec, registry().loaders[model.loader]
        state: State = {"loader": model.loader, "training_operators": model.training_operators}
        own = original_of(spec, state).inputs(model)
        given = with_data(own, spec.inputs, spec.data or spec.calibration, spec.batch_axis)
        inputs, state["sizes"] = concrete_inputs(own, given, self.batch_size, loader.has_graph, spec.batch_axis)
        inputs = user_model_inputs.timed_on(spec.data or spec.calibration, inputs)
        state["inputs"] = [each.model_dump(mode="json", exclude_none=True, exclude={"declared"}) for each in inputs]
        state["fixed_inputs"] = [str(each.name) for each in inputs if loader.has_graph and _ends_in_a_fixed_size(each)]
        told = known_inputs(own, spec.inputs, spec.batch_axis)
        is_unknown = not any(each.shape for each in told) or any(each.batch_is_a_guess for each in told)
        state["batch_is_a_guess"] = (
            is_unknown and spec.batch_axis is None and not any(BATCH in (each.shape or []) for each in spec.inputs)
        )
        state["sample_outputs"] = model.sample_outputs
        state["own_precision"] = model.precision or "fp32"
        state["derived"] = (
            spec.variant != "eager"
            or spec.precision_computed != state["own_precision"]
            or (spec.framework != loader.home and loader.original is not None)
        )
        on_the_cpu = spec.device == "cpu" and spec.provider in (None, CPU)
        state["moved"] = not (state["derived"] or on_the_cpu or loader.is_sealed or loader.original is None)
        data = content_digest(Path(each.file) for each in inputs if each.file)
        state["inputs_digest"] = digest(state["inputs"], data, "moved" if state["moved"] else state["derived"])
        state |= original_of(spec, state).describe(model)
        self.state = state = state | self._settings_for_the_data(state)
        if spec.data and not spec.data.arrays and loader.is_torch and self.takes_any_length:
            state["opens_its_axes"] = True
        return state

    def _settings_for_the_data(self, state: State) -> State:
        found: State = {"classes": preprocessors.classes_beside(self.spec, state)} if self.spec.data else {}
        kinds = [each.kind for each in (self.spec.data, self.spec.calibration) if each and not each.arrays]
        if kinds and (folder := preprocessors.settings_folder(self.spec, state, kinds[0])):
            found |= {"preprocessor": str(folder), "preprocessor_digest": settings_digest(folder, preprocessors.FILES)}
        return found

    def build(self) -> Any:
        return original_of(self.spec, self.state).module()

    def on_device(self, device: Any, dtype: Any) -> Any:
        original = original_of(self.spec, self.state)
        module = original.module(device).eval() if original.names_devices else self.module()
        return module.to(device, dtype if self.converts else None)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        return self._draw(0), {}

    @property
    def stand_ins(self) -> str:
        files = dict.fromkeys(Path(each.file).name for each in self._described if each.file)
        return f"the first rows of {', '.join(files)}" if files else "noise"

    def stand_in_batches(self) -> Iterator[Arrays]:
        return map(self._draw, range(max(2, CALIBRATION_ROWS // self.batch_size)))

    @property
    def has_many_rows(self) -> bool:
        return self._can_be_stored and not self.state.get("reference_is_constant")

    def many_inputs(self) -> Iterator[Arrays]:
        """All the rows of the user's files, or else other noise than that which calibrates."""
        has_files = any(each.file for each in self._described)
        count, skipped = (parity.GIVEN_ROWS, 0) if has_files else (parity.MADE_UP_ROWS, CALIBRATION_ROWS)
        return (self._draw(number and number + skipped) for number in range(-(-count // self.batch_size)))

    def original_outputs(self) -> Infer:
        original = original_of(self.spec, self.state)
        return lambda inputs: original.reference(self, inputs).outputs

    @cached_property
    def preprocessor(self) -> tuple[DataKind, Path] | None:
        """The kind of raw sample that the model takes, and the folder that tells how it is preprocessed."""
        inputs, data = self._described, self.spec.data or self.spec.calibration
        if data and not data.arrays:
            return (data.kind, Path(self.state["preprocessor"])) if "preprocessor" in self.state else None
        kind: DataKind = "text" if TOKENS[0] in {each.name for each in inputs} else "images"
        takes_only_that = (
            all(each.name in TOKEN_INPUTS for each in inputs)
            if kind == "text"
            else len(inputs) == len(user_model_inputs.picture_inputs(inputs)) == 1
        )
        folder = preprocessors.settings_folder(self.spec, self.state, kind) if takes_only_that else None
        return (kind, folder) if folder else None

    def raw_encoder(self) -> Encoder | None:
        if not self.preprocessor:
            return None
        kind, folder = self.preprocessor
        if kind == "images":
            return preprocessors.picture_encoder(folder, self._described, self.takes_any_length)
        encoder = preprocessors.text_encoder(folder, self._described, self.state["loader"] != "transformers")
        return encoder if self.takes_any_length else encoder.at_most(self._timed[TOKENS[0]].shape[-1])

    def encoder(self, samples: Samples) -> Encoder:
        if samples.data.arrays:
            return ArrayEncoder(arrays_by_input(samples.data, [str(each.name) for each in self._described]))
        if encoder := self.raw_encoder():
            return encoder
        wanted = "tokenizer.json" if samples.data.kind == "text" else preprocessors.PICTURE_SETTINGS
        raise Unavailable(
            f"nothing tells how {samples.data.name} becomes its inputs. Put its {wanted} beside it, "
            "or give --data as an .npz with an array for each input"
        )

    def open_library(self, device: str) -> Library | None:
        encoder = self.raw_encoder()
        return original_of(self.spec, self.state).library(encoder, device) if encoder else None

    def guesses(self, data: DataSet | None) -> Iterator[str]:
        yield from super().guesses(data)
        if operators := self.state["training_operators"] or self._probe["training_operators"]:
            yield f"its {' and '.join(operators)} run as in training. Call .eval() before saving the model"
        if not data:
            return
        if (data.arrays or self.preprocessor) and (names := user_model_inputs.made_up_inputs(data, self._described)):
            remedy = f"Add an array for each to an .npz, or give a value, as in --set inputs.{names[0]}.value=1"
            yield f"{data.name} does not fill {' and '.join(names)}, which would be made up. {remedy}"
        if self.state["batch_is_a_guess"] and self._probe["mixes_rows"] and not self._is_quantized:
            yield (
                f"axis {self.batch_axis} is taken for the batch, but its rows change each other's answers. "
                "Give --batch-axis with the right axis, or none"
            )

    @property
    def may_choose_a_class(self) -> bool:
        return True

    @cached_property
    def takes_any_length(self) -> bool:
        """It takes texts of any length, or images of whatever size its preprocessor makes."""
        if not self.preprocessor or self.input_of_any_length in self.state["fixed_inputs"]:
            return False
        kind, folder = self.preprocessor
        return kind == "text" or preprocessors.follows_the_image_size(folder)

    @property
    def input_of_any_length(self) -> str:
        inputs = [each for each in self._described if each.name == TOKENS[0]]
        return str((inputs or user_model_inputs.picture_inputs(self._described) or self._described)[0].name)

    @property
    def may_mix_rows(self) -> bool:
        """A quantized file may scale its inputs as they come. A file that cannot be probed may do anything."""
        if super().may_mix_rows or self._is_quantized:
            return True
        is_probed = can_be_probed(registry().loaders[self.state["loader"]])
        return bool(self.spec.data) and (not is_probed or self._probe["mixes_rows"])

    @property
    def _is_quantized(self) -> bool:
        return self.state["own_precision"] in ("int8", "int8_dynamic", "native")

    @cached_property
    def _probe(self) -> Probe:
        return probe(self, self._draw)

    @property
    def scored_batch_size(self) -> int:
        return self.batch_size

    @property
    def batch_axis(self) -> int:
        return next((each.batch_axis for each in self._described if each.batch_axis is not None), 0)

    def batch_of(self, encoded: list[Arrays]) -> Arrays:
        any_length = self.takes_any_length and not (self.spec.data and self.spec.data.arrays)
        return user_model_inputs.batch_of(encoded, self._described, self._timed, any_length)

    def rows_of(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        rows = zip(by_sample(outputs, self.batch_size, self.batch_axis), encoded, strict=False)
        return [user_model_inputs.without_padding(row, inputs, self._probe["token_axes"]) for row, inputs in rows]

    def free_axes(self) -> list[FreeAxes]:
        """A user's model may not allow for any, so they are tried only where shipping or scoring needs them."""
        inputs = self._described
        fixed: FreeAxes = [{} for _ in inputs]
        if not self.state.get("opens_its_axes"):
            return [fixed]
        batches: FreeAxes = [{} if each.batch_axis is None else {each.batch_axis: "batch"} for each in inputs]
        sizes = dict.fromkeys(size for each in inputs for size in _lengths(each).values())
        names = {
            size: f"sequence_{n + 1}" if n else "sequence" for n, size in enumerate(filter(self._may_be_shorter, sizes))
        }
        sequences = [{axis: names[size] for axis, size in _lengths(each).items() if size in names} for each in inputs]
        if self.takes_any_length and TOKENS[0] != self.input_of_any_length:
            sequences = [{2: "height", 3: "width"} if each.name == self.input_of_any_length else {} for each in inputs]
        return [[batch | sequence for batch, sequence in zip(batches, sequences, strict=True)], batches, fixed]

    def _may_be_shorter(self, size: int) -> bool:
        """An export would also leave open the width of a layer, and only fail when it is run."""
        inputs = self.inputs()
        for each in self._described:
            for axis in (axis for axis, own in _lengths(each).items() if own == size):
                inputs[str(each.name)] = inputs[str(each.name)].take(range(size // 2), axis)
        try:
            self.original_outputs()(inputs)
        except Exception:  # whatever the model's own code raises
            return False
        return True

    def names_of_outputs(self, count: int) -> list[str]:
        """Those of the dict that the model returns, if it does."""
        from veribench.benchmarks.models.user_models import tensors_for

        import torch

        module = self.shared_module()
        with torch.no_grad():
            output = module(*tensors_for(module, self.inputs()))
        names = (
            [str(key) for key, each in output.items() if torch.is_tensor(each)] if isinstance(output, Mapping) else []
        )
        return names if len(names) == count else super().names_of_outputs(count)

    @cached_property
    def _timed(self) -> Arrays:
        return self.inputs()

    def reference(self) -> Reference:
        original, inputs = original_of(self.spec, self.state), self._draw(0)
        original.check(self, inputs)
        stored = inputs if self._can_be_stored else {}
        if self.state.get("moved"):
            outputs, why_none = _repeatable_outputs(lambda: original.reference(self, inputs).outputs)
            return Reference(stored, outputs, {"why_no_reference": why_none})
        if not self.state["derived"]:
            return Reference(stored, [], {})
        found = original.reference(self, inputs)
        constant = is_constant(found.outputs) and self._ignores_its_inputs(found)
        return Reference(stored, found.outputs, found.facts | {"reference_is_constant": constant})

    def _ignores_its_inputs(self, found: Reference) -> bool:
        other = self._draw(1)
        if are_same(list(other.values()), list(found.inputs.values())):  # a single number may be anything
            return any(output.size > 1 for output in found.outputs)
        return are_same(original_of(self.spec, self.state).reference(self, other).outputs, found.outputs)

    @property
    def needs_a_reference(self) -> bool:
        return self.state["derived"] or (self.state.get("moved", False) and not self.state.get("why_no_reference"))

    def inputs(self, batch_size: int | None = None, first_row: int = 0) -> Arrays:
        # Read back where possible, since drawing them would add to the round's peak memory.
        if self.given_inputs or ("reference" in self.state and self._can_be_stored):
            return super().inputs(batch_size, first_row)
        return self._draw(0)

    def other_noise(self) -> Arrays | None:
        return self._draw(1) if self._on_noise else None

    def asking_for_data(self) -> str:
        return asking_for_data(self._described)

    def timed_inputs(self) -> list[TimedInput]:
        return [each.as_timed() for each in self._described]

    def settings(self) -> list[Any]:
        values = [each.value for each in self._described if is_settled_by_us(each) or isinstance(each.value, list)]
        if self.state.get("work", {}).get("follows_the_noise"):
            values += [each.table_rows for each in self._described if each.table_rows and each.values_from == "noise"]
        return values

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        self._sanity_check(outputs, v)
        if self.state.get("reference_is_constant"):
            advice = f"; {self.asking_for_data()}" if self._on_noise else ""
            v.expect("parity", False, f"the reference is constant, which proves nothing{advice}", "parity")
        elif self.needs_a_reference:
            self.check_parity(outputs, v)

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """There is no known answer."""

    def warnings(self) -> list[str]:
        found: list[str] = [*input_warnings(self._described), *self._sanity_check.warnings]
        if why := self.state.get("why_no_reference"):
            found.append(Caution.NOT_COMPARED.saying(f"nothing shows that {self.spec.device} gets it right: {why}"))
        if self.spec.precision == "int8" and self.converts and self.stand_ins == "noise" and not self.spec.calibration:
            advice = "this int8 model is timed but never exported. Give --data"
            found.append(Caution.CALIBRATED_ON_NOISE.saying(advice))
        return found

    @cached_property
    def _described(self) -> list[ModelInput]:
        return list(map(ModelInput.model_validate, self.state["inputs"]))

    @property
    def _on_noise(self) -> bool:
        return any(not each.file and each.value is None for each in self._described)

    @property
    def _can_be_stored(self) -> bool:
        return not any(each.as_list or each.is_optional for each in self._described)

    @cached_property
    def _sanity_check(self) -> SanityCheck:
        try:
            samples = [] if self._on_noise else list(map(read_onnx_value, self.state.get("sample_outputs", [])))
        except Unplannable:  # they are sequences or the like
            samples = []
        return SanityCheck(self.asking_for_data() if self._on_noise else None, samples)

    def _draw(self, number: int) -> Arrays:
        return {str(each.name): make_array(each, position, number) for position, each in enumerate(self._described)}


def _repeatable_outputs(on_the_cpu: Callable[[], list[np.ndarray]]) -> tuple[list[np.ndarray], str | None]:
    """Or else none, and the reason. A model may well be made for its accelerator alone."""
    try:
        first, second = on_the_cpu(), on_the_cpu()
    except Exception as error:  # whatever the model's own code raises
        return [], f"the model does not run on the CPU ({' '.join(str(error).split())[:120]})"
    if not all(np.isfinite(each).all() for each in first if each.dtype.kind == "f"):
        return [], "its outputs on the CPU are not finite"
    return (first, None) if are_same(first, second) else ([], "its outputs differ from call to call")


def _lengths(each: ModelInput) -> dict[int, int]:
    """The axes that may run along a text or a signal. A picture keeps its size."""
    shape = list(map(int, each.shape or []))
    return {axis: size for axis, size in enumerate(shape) if axis != each.batch_axis and size > 1 and len(shape) <= 3}


def _ends_in_a_fixed_size(each: ModelInput) -> bool:
    return bool(each.declared and isinstance(each.declared[-1], int))
