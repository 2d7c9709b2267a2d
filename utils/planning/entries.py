"""Which models a request names, each with the axes that hold for it."""

import argparse
from collections.abc import Iterable

from veribench.core.common.arguments import device_name
from veribench.core.common.errors import UsageError, unknown
from veribench.core.common.precision import PRECISIONS
from veribench.utils.config import presets, registry
from veribench.utils.options.request import Choices, Entry, Request


def entries_of(request: Request, has_gpu: bool, frameworks: Iterable[str]) -> list[Entry]:
    """Flags replace an entry's axes, except that --mode picks among a preset's."""
    if request.preset and request.preset not in presets():
        raise unknown("preset", request.preset, presets())
    flags = {axis: values for axis in Choices.model_fields if (values := getattr(request, axis)) or values == 0}
    if request.script:
        if request.preset or request.models:
            raise UsageError(
                "--preset and a config's `models` choose built-in workloads, so they do not apply to --script. "
                "An entry of `models` may have a `script` of its own."
            )
        listed = [Entry(model=name) for name in request.model or [""]]
    elif request.model or request.models:
        listed = _named(request)
    else:
        listed = _from_preset(request)
        if request.preset != "quick":
            flags.pop("mode", None)
    entries = [_checked(entry.model_copy(update=flags), request, list(frameworks)) for entry in listed]
    return [
        e for e in entries if e.when in (None, "gpu" if (set(e.device) - {"cpu"} if e.device else has_gpu) else "cpu")
    ]


def _named(request: Request) -> list[Entry]:
    """--model picks among a config's models, or adds to them. `quick` lends its axes."""
    lent = presets()[request.preset]["models"] if request.preset else [{}]
    if len(lent) > 1:
        raise UsageError(f"--preset {request.preset} only chooses models, so it does not apply beside --model.")
    return [
        entry
        for name in dict.fromkeys(request.model)
        for entry in [e for e in request.models if e.is_named(name)] or [Entry(**lent[0] | {"model": name})]
    ] or request.models


def _from_preset(request: Request) -> list[Entry]:
    name = request.preset or "default"
    listed = [Entry(**entry) for entry in presets()[name]["models"]]
    if name == "default":  # what it leaves out can be asked for by mode or by framework
        extra = [Entry(**entry) for entry in presets()["full"]["models"][len(listed) :]]
        listed += [e for e in extra if {*e.mode, *e.framework} & {*request.mode, *request.framework}]
        asked = (workload for use_case, workload in registry().workloads.items() if use_case in request.use_case)
        listed += [Entry(model=model) for workload in asked for model in workload.models]
    if request.mode and name != "quick":
        return [entry for entry in listed if set(entry.mode or ["inference"]) <= set(request.mode)]
    return listed


def _checked(entry: Entry, request: Request, frameworks: list[str]) -> Entry:
    known = {
        "framework": frameworks,
        "use_case": entry.use_case if request.script or entry.script else registry().use_cases,
        "precision": list(PRECISIONS),
        "variant": [*registry().variants, *request.variants, *(name for name in entry.variant if ":" in name)],
    }
    for axis, names in known.items():
        for name in getattr(entry, axis):
            if axis == "framework" and name not in names and name in registry().broken_backends:
                raise UsageError(f"{registry().broken_backends[name]}.")
            if axis == "use_case" and name not in names and f"workload:{name}" in registry().broken_backends:
                raise UsageError(f"{registry().broken_backends[f'workload:{name}']}.")
            if name not in names:
                raise unknown(axis.replace("_", " "), name, names)
    try:
        devices = [device_name(name, registry().devices) for name in entry.device]
        return entry.model_copy(update={"device": list(dict.fromkeys(devices))})
    except argparse.ArgumentTypeError as error:
        raise UsageError(str(error)) from error
