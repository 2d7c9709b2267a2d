"""Stage 1 of planning lists the models that a request asks for, each as an `Entry` with its own axes."""

import argparse
from collections.abc import Iterable, Mapping

from veribench.core.common.arguments import device_name
from veribench.core.common.errors import UsageError, unknown_name_error
from veribench.core.common.precision import GGUF_TYPES, PRECISIONS
from veribench.utils.config import presets, registry
from veribench.utils.options.request import Choices, Entry, Request
from veribench.utils.planning.backend import SERVER_BACKEND, Backend

MAX_MODELS_LISTED = 10


def with_server_model(request: Request, backends: Mapping[str, Backend]) -> Request:
    """Return the request with the server's only model, if it has --server and names no model."""
    if not request.server:
        if SERVER_BACKEND in request.framework:
            raise UsageError(f"--framework {SERVER_BACKEND} needs --server URL.")
        return request
    for name in ("script", "preset", "reference", "export"):
        if getattr(request, name):
            raise UsageError(f"--{name} does not apply beside --server.")
    if request.model or request.models:
        return request
    names = backends[SERVER_BACKEND].list_server_models(request.server)
    if not names:
        raise UsageError(f"the server at {request.server} lists no model. Name one with --model.")
    if len(names) > 1:
        listed = ", ".join(names[:MAX_MODELS_LISTED]) + (", ..." if len(names) > MAX_MODELS_LISTED else "")
        raise UsageError(f"the server at {request.server} has {listed}. Name one with --model.")
    return request.model_copy(update={"model": names})


def model_entries(request: Request, has_gpu: bool, frameworks: Iterable[str]) -> list[Entry]:
    """Return an entry for each model or script that the request asks for. The --reference model comes first.

    A flag replaces that axis in every entry, except that --mode selects among a preset's entries.
    """
    if request.preset and request.preset not in presets():
        raise unknown_name_error("preset", request.preset, presets())
    given = {axis: getattr(request, axis) for axis in Choices.model_fields}
    flags = {axis: values for axis, values in given.items() if values or values == 0}
    if request.script:
        if request.preset or request.models:
            raise UsageError(
                "--preset and a config's `models` choose built-in workloads, so they do not apply to --script. "
                "An entry of `models` may have a `script` of its own."
            )
        entries = [Entry(model=name) for name in request.model or [""]]
    elif request.model or request.models:
        entries = _named_entries(request)
    else:
        entries = _preset_entries(request)
        if request.preset != "quick":
            flags.pop("mode", None)
    entries = [_validate(entry.model_copy(update=flags), request, list(frameworks)) for entry in entries]
    return _with_reference_first([entry for entry in entries if _meets_its_condition(entry, has_gpu)], request)


def _named_entries(request: Request) -> list[Entry]:
    """Return the entries that --model names, or else all of a config's.

    A name that the config does not have gets a new entry, with the axes of a one-model preset such as `quick`.
    """
    preset_entries = presets()[request.preset]["models"] if request.preset else [{}]
    if len(preset_entries) > 1:
        raise UsageError(f"--preset {request.preset} only chooses models, so it does not apply beside --model.")
    entries = []
    for name in dict.fromkeys(request.model):
        in_config = [entry for entry in request.models if entry.is_named(name)]
        entries += in_config or [Entry(**preset_entries[0] | {"model": name})]
    return entries or request.models


def _preset_entries(request: Request) -> list[Entry]:
    name = request.preset or "default"
    entries = [Entry(**entry) for entry in presets()[name]["models"]]
    if name == "default":  # --mode and --framework can ask for the entries that only `full` has
        extra = [Entry(**entry) for entry in presets()["full"]["models"][len(entries) :]]
        entries += [entry for entry in extra if {*entry.mode, *entry.framework} & {*request.mode, *request.framework}]
        named_workloads = [workload for name, workload in registry().workloads.items() if name in request.use_case]
        entries += [Entry(model=model) for workload in named_workloads for model in workload.models]
    if request.mode and name != "quick":
        return [entry for entry in entries if set(entry.mode or ["inference"]) <= set(request.mode)]
    return entries


def _validate(entry: Entry, request: Request, frameworks: list[str]) -> Entry:
    """Return the entry with its names normalized. Raise UsageError if an axis has an unknown value."""
    # llama.cpp writes its types in capitals.
    precisions = [name.lower() if name.lower() in GGUF_TYPES else name for name in entry.precision]
    entry = entry.model_copy(update={"precision": precisions})
    known = {
        "framework": frameworks,
        "use_case": entry.use_case if request.script or entry.script else registry().use_cases,
        "precision": list(PRECISIONS),
        "variant": [*registry().variants, *request.variants, *(name for name in entry.variant if ":" in name)],
    }
    for axis, names in known.items():
        for name in getattr(entry, axis):
            if name in names:
                continue
            plugin = {"framework": name, "use_case": f"workload:{name}"}.get(axis)
            if plugin in registry().broken_backends:
                raise UsageError(f"{registry().broken_backends[plugin]}.")
            raise unknown_name_error(axis.replace("_", " "), name, names)
    try:
        devices = [device_name(name, registry().devices) for name in entry.device]
        return entry.model_copy(update={"device": list(dict.fromkeys(devices))})
    except argparse.ArgumentTypeError as error:
        raise UsageError(str(error)) from error


def _meets_its_condition(entry: Entry, has_gpu: bool) -> bool:
    """Return whether the entry's `when: gpu` or `when: cpu` holds, if it has one."""
    runs_on_gpu = bool(set(entry.device) - {"cpu"}) if entry.device else has_gpu
    return entry.when in (None, "gpu" if runs_on_gpu else "cpu")


def _with_reference_first(entries: list[Entry], request: Request) -> list[Entry]:
    """Return the entries with the --reference model first.

    A reference that is not among them is timed unoptimized, with the first entry's inputs, data and devices.
    """
    if not request.reference:
        return entries
    if request.script or not (request.model or request.models):
        raise UsageError("--reference needs --model, which names the models to rank against it. It takes no --script.")
    references = [entry for entry in entries if entry.is_named(request.reference)]
    if references or not entries:
        return references + [entry for entry in entries if not entry.is_named(request.reference)]
    axes = entries[0].model_dump(
        include={"batch_size", "threads", "device", "use_case", "script_args", "data", "columns"}
    )
    inputs = {name: getattr(entries[0], name) for name in ("shape", "inputs", "batch_axis", "architecture")}
    return [Entry(model=request.reference, **axes, **inputs), *entries]
