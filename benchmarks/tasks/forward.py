"""A plain forward pass of a user's own model. With no known answer, a derived variant must match the original."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.scoring import own_inputs, parity, preprocessors
from veribench.benchmarks.scoring.encoders import Encoder
from veribench.benchmarks.scoring.outputs import by_sample
from veribench.benchmarks.scoring.samples import Samples
from veribench.benchmarks.tasks.original import original_of
from veribench.benchmarks.tasks.preparation import CALIBRATION_ROWS
from veribench.benchmarks.tasks.references import Reference
from veribench.benchmarks.tasks.sources import settings_digest
from veribench.benchmarks.tasks.state import Arrays, State
from veribench.benchmarks.tasks.task import FreeAxes, Rerun, Task
from veribench.benchmarks.tasks.unknown_answers import SanityCheck, are_same, is_constant
from veribench.core.cache import content_digest
from veribench.core.errors import Unplannable
from veribench.core.files import digest
from veribench.core.harness import Validator
from veribench.core.notices import Caution
from veribench.core.providers import CPU
from veribench.core.schema import TimedInput
from veribench.utils.catalog.data_inputs import TOKENS, with_data
from veribench.utils.catalog.input_values import asking_for_data, input_warnings, is_settled_by_us
from veribench.utils.catalog.model_input import ModelInput
from veribench.utils.catalog.sample_data import make_array, read_onnx_value
from veribench.utils.catalog.shapes import concrete_inputs
from veribench.utils.config import ModelInfo, registry

import numpy as np


class Forward(Task):
    by_rows = False

    def fetch(self, model: ModelInfo) -> State:
        spec, loader = self.spec, registry().loaders[model.loader]
        state: State = {"loader": model.loader, "training_operators": model.training_operators}
        own = original_of(spec, state).inputs(model)
        given = with_data(own, spec.inputs, spec.data or spec.calibration, spec.batch_axis)
        inputs, state["sizes"] = concrete_inputs(own, given, self.batch_size, loader.has_graph, spec.batch_axis)
        inputs = own_inputs.timed_on(spec.data or spec.calibration, inputs)
        state["inputs"] = [each.model_dump(mode="json", exclude_none=True, exclude={"declared"}) for each in inputs]
        state["sample_outputs"] = model.sample_outputs
        state["own_precision"] = model.precision or "fp32"
        state["derived"] = (
            spec.variant != "eager"
            or spec.precision != state["own_precision"]
            or (spec.framework != loader.home and loader.original is not None)
        )
        on_the_cpu = spec.device == "cpu" and spec.provider in (None, CPU)
        state["moved"] = not (state["derived"] or on_the_cpu or loader.is_sealed or loader.original is None)
        data = content_digest(Path(each.file) for each in inputs if each.file)
        state["inputs_digest"] = digest(state["inputs"], data, "moved" if state["moved"] else state["derived"])
        state |= original_of(spec, state).describe(model)
        return state | self._settings_for_the_data(state)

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

    def original_outputs(self) -> Callable[[Arrays], list[np.ndarray]]:
        original = original_of(self.spec, self.state)
        return lambda inputs: original.reference(self, inputs).outputs

    def encoder(self, samples: Samples, padded: bool) -> Encoder:
        return preprocessors.encoder_for(samples, self.spec, self.state, self._described, padded)

    @property
    def may_choose_a_class(self) -> bool:
        return True

    @property
    def takes_any_length(self) -> bool:
        """Not a torch model, whose export has one length: its outputs must be of the same shape on every runtime."""
        only_tokens = all(each.name in TOKENS for each in self._described)
        return only_tokens and self.batch_size == 1 and not registry().loaders[self.state["loader"]].is_torch

    @property
    def scored_batch_size(self) -> int:
        return self.batch_size

    @property
    def batch_axis(self) -> int:
        return next((each.batch_axis for each in self._described if each.batch_axis is not None), 0)

    def batch_of(self, encoded: list[Arrays]) -> Arrays:
        return own_inputs.batch_of(encoded, self._described, self._timed)

    def rows_of(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[list[np.ndarray]]:
        return list(map(own_inputs.without_padding, by_sample(outputs, self.batch_size, self.batch_axis), encoded))

    def free_axes(self) -> list[FreeAxes]:
        """A user's model may not allow for any, so they are tried only when it is shipped."""
        inputs = self._described
        if not self.state.get("opens_its_axes"):
            return [[{} for _ in inputs]]
        batches: FreeAxes = [{} if each.batch_axis is None else {each.batch_axis: "batch"} for each in inputs]
        sizes = dict.fromkeys(size for each in inputs for size in _lengths(each).values())
        names = {
            size: f"sequence_{n + 1}" if n else "sequence" for n, size in enumerate(filter(self._may_be_shorter, sizes))
        }
        sequences = [{axis: names[size] for axis, size in _lengths(each).items() if size in names} for each in inputs]
        return [[batch | sequence for batch, sequence in zip(batches, sequences, strict=True)], batches]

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
        from veribench.benchmarks.tasks.own_models import tensors_for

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
        if "reference" in self.state and self._can_be_stored:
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
        found += own_inputs.unscaled(self.spec.data or self.spec.calibration, self._described)
        if why := self.state.get("why_no_reference"):
            found.append(Caution.NOT_COMPARED.saying(f"nothing shows that {self.spec.device} gets it right: {why}"))
        if self.spec.precision == "int8" and self.converts and self.stand_ins == "noise" and not self.spec.calibration:
            advice = "give --data or --calibration before shipping this int8 model"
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
