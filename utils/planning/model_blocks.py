"""The blocks of a model that a back end measures."""

import os
from collections.abc import Iterator, Mapping, Sequence

from veribench.core.common.errors import Unplannable, UsageError
from veribench.core.common.precision import PRECISIONS
from veribench.core.process.environment import asks_for_hub_kernels
from veribench.core.schema import RECIPE_KEYS, SERVING, Input, Mode, System
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.quality import DataSet
from veribench.utils.config import ModelInfo, Workload, registry
from veribench.utils.inputs.data_inputs import with_data
from veribench.utils.inputs.shapes import fixed_batch, input_sets
from veribench.utils.models.file_kinds import with_architecture
from veribench.utils.models.lookup import resolve
from veribench.utils.models.user_code import locate_code
from veribench.utils.options.request import Entry, Request
from veribench.utils.options.script_args import parse_params
from veribench.utils.planning import serving
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.blocks import PLAIN_AXES, Block, Fields, best_device, points, shared_fields
from veribench.utils.planning.data import DataPlanner, Samples
from veribench.utils.planning.unused import CHOOSING_MODELS, OptionsInUse, flag_of


class ModelBlocks:
    def __init__(
        self,
        request: Request,
        system: System,
        backends: Mapping[str, Backend],
        in_use: OptionsInUse,
        entries: Sequence[Entry],
        dry_run: bool,
    ) -> None:
        self.request = request
        self.system = system
        self.backends = backends
        self.in_use = in_use
        self._data = DataPlanner(request)
        self._entries = entries
        self._found = {id(entry): self._look_up(entry, dry_run) for entry in entries}
        models = (model for found in self._found.values() if isinstance(found, list) for model in found)
        self._input_names = {each.name for model in models for each in model.inputs}
        self._reference = self._the_reference() if request.reference else None

    def _the_reference(self) -> ModelInfo:
        found = self._found[id(self._entries[0])] if self._entries else []
        if isinstance(found, Unplannable):
            raise UsageError(f"the reference cannot be measured: {found}")
        if len(found) != 1 or len(self._entries) < 2:
            raise UsageError("--reference names one model, and --model the others that are ranked against it.")
        return found[0]

    def of(self, entry: Entry) -> Iterator[Block]:
        if isinstance(models := self._found[id(entry)], Unplannable):
            label = entry.name or os.path.basename(os.path.normpath(entry.model))
            unknown = ModelInfo(label=label, source=entry.model, use_case="unknown", loader="unknown")
            yield self._refused(entry, unknown, models)
            return
        for model in models:
            model = model.model_copy(update={"label": entry.name}) if entry.name else model
            try:
                found = [
                    block
                    for mode in entry.mode or ["inference"]
                    for framework in self._frameworks(entry, model, mode)
                    for block in self._blocks(entry, model, mode, framework)
                ]
            except Unplannable as error:
                if self._is_the_reference(model):
                    raise
                found = [self._refused(entry, model, error)]
            if self._named and not found:
                yield self._refused(entry, model, _no_cell(entry, model))
            yield from found

    def _is_the_reference(self, model: ModelInfo) -> bool:
        return bool(self._reference and self._reference.source == model.source)

    def _frameworks(self, entry: Entry, model: ModelInfo, mode: Mode) -> list[str]:
        """The reference is timed where it belongs, unless it is among the models and can run where they do."""
        chosen = _chosen_frameworks(entry, model, mode)
        is_listed = any(
            e.is_named(entry.model) for e in [*self.request.models, *(Entry(model=n) for n in self.request.model)]
        )
        if self._is_the_reference(model) and not (chosen and is_listed):
            return _possible_frameworks(model, mode)[:1]
        return chosen

    def _samples(self, entry: Entry, model: ModelInfo, workload: Workload) -> Samples:
        if not workload.data or not (entry.data or entry.calibration):
            return Samples()
        # Models that share data are scored on the same samples.
        calibrates = any(
            "int8" in other.precision and not other.calibration and _can_be_quantized(each)
            for other in self._entries
            if other.data == entry.data and isinstance(found := self._found[id(other)], list)
            for each in found
        )
        self.in_use.add(["data", "columns"])
        if "int8" in entry.precision and _can_be_quantized(model):
            self.in_use.add(["calibration"])
        return self._data.samples(entry, model, workload, calibrates)

    def _look_up(self, entry: Entry, dry_run: bool) -> list[ModelInfo] | Unplannable:
        if self.request.server:
            return [serving.on_the_server(entry.model)]
        use_case = entry.use_case[0] if len(entry.use_case) == 1 else None
        try:
            models = resolve(entry.model, use_case, self.request.downloads, entry.framework, dry_run)
            if len(models) == 1 and (real := self._data.use_case_for(entry, models[0])):
                models = resolve(entry.model, real, self.request.downloads, entry.framework, dry_run)
            models = [serving.under_load(model, entry, self.request) for model in models]
            return [with_architecture(model, entry.architecture) for model in models]
        except Unplannable as error:
            return error

    def _refused(self, entry: Entry, model: ModelInfo, error: Unplannable) -> Block:
        self.in_use.add(["shape", "inputs", "batch_axis", "architecture", "kwargs", "data", "calibration", "columns"])
        fixed = shared_fields(self.request, entry, model) | {"mode": next(iter(entry.mode), "inference")}
        fixed |= {"framework": next(iter(entry.framework), "unknown"), "precision": "native"}
        return Block(model, None, True, False, fixed, [], error)

    def _input_sets(self, entry: Entry, model: ModelInfo) -> list[list[Input]]:
        """Without the inputs that are plainly another model's."""
        own = {each.name for each in model.inputs}
        theirs = self._input_names - own if own else set()
        return [[each for each in inputs if each.name not in theirs] for inputs in input_sets(entry)]

    @property
    def _named(self) -> bool:
        return bool(self.request.model or self.request.models)

    def _blocks(self, entry: Entry, model: ModelInfo, mode: Mode, framework: str) -> Iterator[Block]:
        backend, workload = self.backends[framework], registry().workload(model.use_case, mode)
        applies, params = _applicable(model, backend, workload), workload.params_on(framework)
        self.in_use.add(applies)
        if set(entry.batch_size) == set(workload.cpu.batch_sizes[:1]):
            self.in_use.add(["batch_size"])  # the one batch of a back end that takes no other
        self.in_use.add_params(entry.script_args, params)
        fixed = shared_fields(self.request, entry, model, workload) | {"framework": framework, "mode": mode}
        fixed["params"] = parse_params(entry.script_args, params)[0]
        fixed |= self.request.spec_options(applies)
        if backend.server_option:
            fixed["server"] = getattr(self.request, backend.server_option)
        fixed |= {name: getattr(entry, name) for name in ("kwargs", "batch_axis") if name in applies}
        if "architecture" in applies:
            fixed["architecture"] = model.architecture
        samples = self._samples(entry, model, workload)
        fixed |= {"data": samples.data, "calibration": samples.calibration}
        if model.use_case == SERVING:
            serving.check_load_settings(self.request)
        if samples.data and workload.is_scored:
            fixed["max_quality_loss"] = self.request.max_quality_loss
        if self._reference:
            fixed["reference"] = self._reference.source
        inputs = self._input_sets(entry, model) if "inputs" in applies else [[]]
        best, kinds = best_device(self.system), registry().backends[framework].devices
        for device in entry.device or [best if kind_of_device(best) in kinds else kinds[0]]:
            chosen = {name: getattr(entry, name) for name in PLAIN_AXES if name in applies}
            if "kernels_from" in applies and not entry.kernels_from and asks_for_hub_kernels():
                chosen["kernels_from"] = ["hub"]
            if "precision" in applies and not entry.precision:
                chosen["precision"] = self._usual_precisions(model, backend, workload, device)
            axes = [points(name, values) for name, values in chosen.items()]
            batches = _batches(entry, model, inputs, workload, device, applies, samples.data or samples.calibration)
            axes += [self._ways_to_run(entry, applies), batches]
            if model.use_case == SERVING:
                if entry.device and "device" not in applies:
                    raise UsageError(f"--device does not apply to a load on {backend.title}, which chooses its own.")
                axes.append(serving.loads(entry, self.request))
            at_device = fixed | {"device": device}
            yield Block(
                model, None, self._named, bool(entry.device), at_device, axes, None, samples.warnings, samples.notes
            )

    def _usual_precisions(self, model: ModelInfo, backend: Backend, workload: Workload, device: str) -> list[str]:
        if model.precision:
            return [model.precision]
        defaults = workload.cpu if device == "cpu" else workload.gpu
        usual = (device != "cpu" and model.gpu_precisions) or defaults.precisions
        gpu = next((gpu for gpu in self.system.gpus if gpu.device == device), None)
        if defaults.otherwise and gpu and not set(usual) & set(gpu.precisions):
            return [defaults.otherwise]
        return [name for name in usual if name in backend.precisions and name in (model.only_precisions or PRECISIONS)]

    def _ways_to_run(self, entry: Entry, applies: set[str]) -> list[Fields]:
        """Each variant with each set of runtime options. A set of compile arguments is a variant of its own."""
        variants = list(map(self._variant, dict.fromkeys(entry.variant))) if "variant" in applies else []
        sets = self._option_sets(entry, applies)
        compiled = [each for each in sets if "variant" in each]
        plain = [each for each in sets if "variant" not in each]
        if compiled:
            variants = [each for each in variants if each["variant"] != "compile"]
            if not variants and not plain:
                return compiled
        return compiled + [variant | each for variant in variants or [{}] for each in plain or [{}]]

    def _variant(self, name: str) -> Fields:
        source = self.request.variants.get(name, name)
        if source in registry().variants:
            return {"variant": source}
        if not (located := locate_code(source)):
            raise UsageError(f"cannot find the variant {source}. Give it as file.py:Class or module:Class.")
        return {"variant": name.rpartition(":")[2], "variant_source": located}

    def _option_sets(self, entry: Entry, applies: set[str]) -> list[Fields]:
        """A set is for the frameworks that understand all its keys. The others run without one."""
        found = []
        for name, options in entry.runtime_options.items():
            if options.model_fields_set <= applies:
                is_a_recipe = options.model_fields_set and options.model_fields_set <= set(RECIPE_KEYS)
                if not is_a_recipe or {"int8", "int8_dynamic"} & set(entry.precision):
                    self.in_use.add([f"runtime_options.{name}"])
                point = {"options_name": name, "runtime": options}
                if options.compile is not None:
                    point["variant"] = "compile"
                found.append(point | options.model_dump(include=set(PLAIN_AXES), exclude_none=True))
        return found


def _can_be_quantized(model: ModelInfo) -> bool:
    return model.precision in (None, "fp32") and registry().workload(model.use_case, "inference").optimisable


def _possible_frameworks(model: ModelInfo, mode: Mode) -> list[str]:
    if mode == "training" and model.use_case not in ("classification", "unknown"):
        return []
    can_load = registry().loaders[model.loader].frameworks
    return [name for name in registry().workload(model.use_case, mode).frameworks if name in can_load]


def _chosen_frameworks(entry: Entry, model: ModelInfo, mode: Mode) -> list[str]:
    if entry.use_case and model.use_case not in entry.use_case:
        return []
    possible = _possible_frameworks(model, mode)
    if entry.framework:
        return [name for name in possible if name in entry.framework]
    # A user's own model runs where it belongs, and is exported only on request.
    if registry().workload(model.use_case, mode).own_models:
        return possible[:1]
    return [name for name in possible if registry().backends[name].by_default] or possible[:1]


def _no_cell(entry: Entry, model: ModelInfo) -> Unplannable:
    asked = [f"{flag_of(axis)} {' '.join(values)}" for axis in CHOOSING_MODELS if (values := getattr(entry, axis))]
    frameworks = " and ".join(_possible_frameworks(model, "inference"))
    return Unplannable(
        f"{model.label} is a {model.use_case} model for {frameworks}, so it has no cell with {' '.join(asked)}."
    )


def _applicable(model: ModelInfo, backend: Backend, workload: Workload) -> set[str]:
    """The axes and options that mean something for this model on this back end."""
    with backend.blamed(UsageError):
        applies, loader = set(backend.axes_for(model)), registry().loaders[model.loader]
    if not workload.cpu.batch_sizes:
        applies.discard("batch_size")
    if not workload.optimisable:
        applies -= {"variant", "compile"}
    if not loader.has_weights:
        applies.discard("weights")
    if workload.own_models:
        applies |= {"shape", "inputs", "batch_axis"}
    if loader.takes_kwargs:
        applies.add("kwargs")
    if loader.needs_architecture:
        applies.add("architecture")
    return applies


def _batches(
    entry: Entry,
    model: ModelInfo,
    sets: list[list[Input]],
    workload: Workload,
    device: str,
    applies: set[str],
    data: DataSet | None,
) -> list[Fields]:
    """Each set of inputs at each batch size. Batches ascend, so that running out of memory spares the larger ones."""
    usual = (workload.cpu if device == "cpu" else workload.gpu).batch_sizes
    asked = sorted(set(entry.batch_size))
    if "batch_size" not in applies:
        asked, usual = [], usual[:1]

    def fixed(inputs: list[Input]) -> list[int]:
        given = with_data(model.inputs, inputs, data, entry.batch_axis) if workload.own_models else inputs
        return fixed_batch(model.inputs, given, entry.batch_axis)

    return [{"inputs": inputs, "batch_size": size} for inputs in sets for size in asked or fixed(inputs) or usual] or [
        {}
    ]
