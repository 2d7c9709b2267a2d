"""Stage 2 of planning looks up each entry's model, and chooses its backends and its data samples."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from veribench.core.common.errors import PlanningError, UsageError
from veribench.core.common.precision import precision_named
from veribench.core.schema import SERVING, Mode
from veribench.core.schema.axes import AXIS_FLAGS
from veribench.utils.config import ModelInfo, Workload, registry
from veribench.utils.models.file_kinds import with_architecture
from veribench.utils.models.hub_configs import UNKNOWN
from veribench.utils.models.lookup import likely_use_case, resolve, use_case_for_export
from veribench.utils.models.scripts import Script, inspect_script
from veribench.utils.options.request import Entry, Request
from veribench.utils.planning.backend import SERVER_BACKEND, Backend
from veribench.utils.planning.data_split import SearchSplitter
from veribench.utils.planning.samples import SamplePicker, Samples

SELECTING_AXES = ("framework", "use_case", "mode")  # these decide whether a model has any cells


@dataclass(frozen=True)
class Setup:
    """A setup is one mode of a model on one backend."""

    mode: Mode
    framework: str
    workload: Workload
    options: frozenset[str]  # the axes and options that apply to it
    samples: Samples = field(default_factory=Samples)


@dataclass(frozen=True)
class PlannedModel:
    """A model or script that the request asks for, with all that is known of it before its axes are expanded."""

    entry: Entry
    info: ModelInfo
    setups: list[Setup] = field(default_factory=list)  # a script has none, since it uses no backend
    script: Script | None = None
    is_reference: bool = False  # --reference names it
    is_baseline: bool = False  # --tune measures its winner against this one
    error: PlanningError | None = None  # why it cannot be measured at all


def find_models(
    request: Request,
    entries: Sequence[Entry],
    backends: Mapping[str, Backend],
    dry_run: bool,
    widen: Callable[[list[PlannedModel]], list[PlannedModel]] = list,
) -> list[PlannedModel]:
    """Return the models of the entries, in order. An entry that names a group has several.

    A model that exists and cannot be measured gets an `error`, so that it does not end the sweep. `widen` may add
    values to the models' axes, once it is known what each model is.
    """
    splitter = SearchSplitter(request.max_samples, request.max_quality_loss) if request.tune else None
    picker = SamplePicker(request.max_samples, splitter)
    by_entry = [list(_look_up(request, entry, picker, dry_run)) for entry in entries]
    models = widen([model for entry_models in by_entry for model in entry_models])
    if request.reference:
        source = _reference_source([group for group in by_entry if not group[0].script])
        models = [replace(model, is_reference=not model.script and model.info.source == source) for model in models]
    # Models that share data are scored on the same samples, so what one holds out is held out for all.
    calibration_data = {
        model.entry.data for model in models if needs_calibration(model) and not model.entry.calibration
    }
    return [
        _with_samples(_with_setups(request, model, backends), picker, model.entry.data in calibration_data)
        for model in models
    ]


def needs_calibration(model: PlannedModel) -> bool:
    """Return whether the model will be converted to a precision, such as static int8, that is calibrated on data."""
    if model.script or model.info.loader == UNKNOWN:
        return False
    calibrates = any(precision_named(name).needs_calibration for name in model.entry.precision)
    return calibrates and _can_be_quantized(model.info)


def _can_be_quantized(model: ModelInfo) -> bool:
    return model.precision in (None, "fp32") and registry().workload(model.use_case, "inference").optimisable


def _look_up(request: Request, entry: Entry, picker: SamplePicker, dry_run: bool) -> Iterator[PlannedModel]:
    """Yield the scripts or models that an entry names. There is always at least one."""
    if request.script or entry.script:
        for script in map(inspect_script, [entry.script] if entry.script else request.script):
            label = entry.name or entry.model or script.path.stem
            info = ModelInfo(label=label, source=entry.model, use_case=script.use_case, loader="script")
            yield PlannedModel(entry, info, script=script)
        return
    try:
        infos = [_server_model(entry.model)] if request.server else _resolve_entry(request, entry, picker, dry_run)
    except PlanningError as error:
        label = entry.name or os.path.basename(os.path.normpath(entry.model))
        yield PlannedModel(
            entry, ModelInfo(label=label, source=entry.model, use_case=UNKNOWN, loader=UNKNOWN), error=error
        )
        return
    for info in infos:
        yield PlannedModel(entry, info.model_copy(update={"label": entry.name}) if entry.name else info)


def _server_model(name: str) -> ModelInfo:
    label = os.path.basename(name.rstrip("/")) if os.path.isabs(name) else name
    return ModelInfo(label=label, source=name, use_case=SERVING, loader=SERVER_BACKEND)


def _resolve_entry(request: Request, entry: Entry, picker: SamplePicker, dry_run: bool) -> list[ModelInfo]:
    use_case = entry.use_case[0] if len(entry.use_case) == 1 else None
    models = resolve(entry.model, use_case, request.downloads, entry.framework, dry_run)
    implied = _implied_use_case(request, entry, models[0], picker) if len(models) == 1 else None
    if implied:
        models = resolve(entry.model, implied, request.downloads, entry.framework, dry_run)
    return [with_architecture(_with_load_if_asked(request, entry, model), entry.architecture) for model in models]


def _implied_use_case(request: Request, entry: Entry, model: ModelInfo, picker: SamplePicker) -> str | None:
    """Return the use case that --data or --export calls for, in place of the one that the model gets by default."""
    if entry.use_case:
        return None
    if model.real_use_case == "reranking":
        return "reranking" if entry.data and picker.open(entry.data, entry.columns).has_queries else None
    if model.use_case != "forward":
        return None
    if not entry.data:
        return use_case_for_export(model, request.downloads) if request.export else None
    use_case = likely_use_case(model, entry.architecture)
    workload = registry().workloads.get(use_case or "")
    return use_case if workload and picker.open(entry.data, entry.columns).kind == workload.data[0] else None


def _with_load_if_asked(request: Request, entry: Entry, model: ModelInfo) -> ModelInfo:
    """Return the model with the serving use case, if a load was asked for and a server can run the model."""
    is_asked = entry.use_case == [SERVING] or entry.concurrency or entry.rate or request.find_capacity
    servers = set(registry().loaders[model.loader].frameworks) & set(registry().workloads[SERVING].frameworks)
    return model.model_copy(update={"use_case": SERVING}) if is_asked and servers else model


def _reference_source(by_entry: list[list[PlannedModel]]) -> str:
    """Return the source of the --reference model, which is the first entry's."""
    references = by_entry[0] if by_entry else []
    if references and references[0].error:
        raise UsageError(f"the reference cannot be measured: {references[0].error}")
    if len(references) != 1 or len(by_entry) < 2:
        raise UsageError("--reference names one model, and --model the others that are ranked against it.")
    return references[0].info.source


def _with_setups(request: Request, model: PlannedModel, backends: Mapping[str, Backend]) -> PlannedModel:
    """Return the model with a setup for each mode and backend. If the user named it and there is none, say why."""
    if model.script or model.error:
        return model
    setups = []
    for mode in model.entry.mode or ["inference"]:
        workload = registry().workload(model.info.use_case, mode)
        for framework in _frameworks(request, model, mode):
            options = applicable_options(model.info, backends[framework], workload)
            if not backends[framework].uses_precisions(model.entry.precision):
                options -= {"precision"}
            setups.append(Setup(mode, framework, workload, options))
    if not setups and (request.model or request.models):
        return replace(model, error=_no_cell_error(model.entry, model.info))
    return replace(model, setups=setups)


def _with_samples(model: PlannedModel, picker: SamplePicker, hold_out: bool) -> PlannedModel:
    """Return the model with the samples of each setup, or with an error if the data does not suit it."""
    try:
        setups = [
            replace(setup, samples=picker.pick(model.entry, model.info, setup.workload, hold_out))
            for setup in model.setups
        ]
    except PlanningError as error:
        if model.is_reference:
            raise
        return replace(model, error=error)
    return replace(model, setups=setups)


def _frameworks(request: Request, model: PlannedModel, mode: Mode) -> list[str]:
    """Return the backends that the model is measured on.

    The reference runs on its default backend, unless it is also among the models and can run where they do.
    """
    requested = _requested_frameworks(model.entry, model.info, mode)
    if not model.is_reference:
        return requested
    listed = [*request.models, *(Entry(model=name) for name in request.model)]
    if requested and any(entry.is_named(model.entry.model) for entry in listed):
        return requested
    return possible_frameworks(model.info, mode)[:1]


def _requested_frameworks(entry: Entry, model: ModelInfo, mode: Mode) -> list[str]:
    if entry.use_case and model.use_case not in entry.use_case:
        return []
    possible = possible_frameworks(model, mode)
    if entry.framework:
        return [name for name in possible if name in entry.framework]
    # A user's model runs on its default backend, and is converted for another only on request.
    if registry().workload(model.use_case, mode).own_models:
        return possible[:1]
    return [name for name in possible if registry().backends[name].by_default] or possible[:1]


def possible_frameworks(model: ModelInfo, mode: Mode) -> list[str]:
    """Return the backends that can run the model in that mode, with its default one first."""
    may_train = model.use_case == UNKNOWN or registry().workload(model.use_case, "inference").can_train
    if mode == "training" and not may_train:
        return []
    can_load = registry().loaders[model.loader].frameworks
    return [name for name in registry().workload(model.use_case, mode).frameworks if name in can_load]


def _no_cell_error(entry: Entry, model: ModelInfo) -> PlanningError:
    flags = [f"{AXIS_FLAGS[axis]} {' '.join(getattr(entry, axis))}" for axis in SELECTING_AXES if getattr(entry, axis)]
    frameworks = " and ".join(possible_frameworks(model, "inference"))
    return PlanningError(
        f"{model.label} is a {model.use_case} model for {frameworks}, so it has no cell with {' '.join(flags)}."
    )


def applicable_options(model: ModelInfo, backend: Backend, workload: Workload) -> frozenset[str]:
    """Return the axes and options that apply to this model on this backend."""
    with backend.plugin_errors_as(UsageError):
        options, loader = set(backend.axes_for(model)), registry().loaders[model.loader]
    if not workload.cpu.batch_sizes:
        options.discard("batch_size")
    if not (workload.optimisable or workload.is_llm):
        options -= {"variant", "compile"}
    if workload.can_be_paced:
        options.add("rate")
    if not loader.has_weights:
        options.discard("weights")
    if workload.own_models:
        options |= {"shape", "inputs", "batch_axis"}
    if loader.takes_kwargs:
        options.add("kwargs")
    if loader.needs_architecture:
        options.add("architecture")
    return frozenset(options)
