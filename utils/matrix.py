"""Expands a request into specs, and refuses one that is misspelt, pointless or too large."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from veribench.core.errors import UsageError, suggestion, unknown
from veribench.core.precision import PRECISIONS
from veribench.core.schema import Mode, Spec, System
from veribench.utils.backend import Backend
from veribench.utils.config import ModelInfo, Workload, presets, registry, workload_name
from veribench.utils.models import resolve
from veribench.utils.params import parse_params
from veribench.utils.request import Choices, Entry, Request
from veribench.utils.scripts import Script, inspect_script

MAX_CELLS = 100_000
AXES = ("variant", "precision", "threads", "provider", "weights", "batch_size")
OPTIONS = ("warmup", "iterations", "parity_bound", "isolation", "python", "downloads", "power", "trust_code", "pull")
POWER_MIN_TIME_S = 3  # energy counters tick about ten times a second


@dataclass(frozen=True)
class Block:
    """The cells of one model on one framework and device: the product of `axes`."""

    model: ModelInfo
    script: Script | None
    named: bool  # the user named the model, rather than getting it from a preset
    device_named: bool
    fixed: dict[str, Any]
    axes: dict[str, list[Any]]

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def specs(self) -> Iterator[Spec]:
        for values in itertools.product(*self.axes.values()):
            yield Spec(**self.fixed, **dict(zip(self.axes, values, strict=True)))


def expand(request: Request, system: System, backends: Mapping[str, Backend]) -> list[Block]:
    _check_names(request, backends)
    expansion = _Expansion(request, system, backends)
    blocks = expansion.script_blocks() if request.script else expansion.model_blocks()
    if (total := sum(block.__len__() for block in blocks)) > MAX_CELLS:
        raise UsageError(f"the matrix has {total:,} cells, and the limit is {MAX_CELLS:,}. Shorten an axis.")
    expansion.check_all_was_used(blocks)
    return blocks


def _check_names(request: Request, backends: Mapping[str, Backend]) -> None:
    known: dict[str, list[str]] = {
        "framework": list(backends),
        "use_case": registry().use_cases,
        "precision": list(PRECISIONS),
        "variant": list(dict.fromkeys(name for backend in backends.values() for name in backend.variants)),
    }
    if request.script:
        del known["use_case"]
    for axis, names in known.items():
        for name in getattr(request, axis):
            if name not in names:
                raise unknown(axis.replace("_", " "), name, names)
    if request.preset and request.preset not in presets():
        raise unknown("preset", request.preset, presets())
    if request.preset and request.script:
        raise UsageError("--preset chooses built-in models, so it does not apply to --script.")


class _Expansion:
    def __init__(self, request: Request, system: System, backends: Mapping[str, Backend]) -> None:
        self._request = request
        self._system = system
        self._backends = backends
        self._used_axes: set[str] = set()
        self._unused_words = list(request.script_args)
        self._known_params: set[str] = set()

    def model_blocks(self) -> list[Block]:
        request, blocks = self._request, []
        forced_use_case = request.use_case[0] if len(request.use_case) == 1 else None
        for entry in self._entries():
            for model in resolve(entry.model, forced_use_case, request.downloads, request.framework):
                found = [block for mode in entry.mode or ["inference"] for block in self._blocks(entry, model, mode)]
                if request.model and not found:
                    raise UsageError(self._why_no_cell(model))
                blocks += found
        return blocks

    def script_blocks(self) -> list[Block]:
        request, blocks = self._request, []
        self._unused_words = []
        self._used_axes = {"precision", "batch_size", "device", "threads", "weights"}
        for script, name in itertools.product(map(inspect_script, request.script), request.model or [""]):
            model = ModelInfo(label=name or script.path.stem, source=name, use_case=script.use_case, loader="script")
            framework = request.framework[0] if request.framework else script.framework
            axes = {axis: _distinct(getattr(request, axis)) for axis in AXES if axis in self._used_axes}
            axes["batch_size"] = sorted(axes["batch_size"]) or [1]
            for device in _distinct(request.device) or [
                self._best_device() if script.framework == "pytorch" else "cpu"
            ]:
                fixed = self._fixed(model, framework, script.mode, device, None)
                fixed |= {"script": str(script.path), "script_args": request.script_args}
                chosen = {axis: values for axis, values in axes.items() if values}
                blocks.append(Block(model, script, True, bool(request.device), fixed, chosen))
        return blocks

    def check_all_was_used(self, blocks: list[Block]) -> None:
        request = self._request
        if not blocks:
            raise UsageError(
                "no built-in model matches these flags together. Name one with --model; see --list-benchmarks."
            )
        for axis in ("framework", "use_case", "mode"):
            for value in set(getattr(request, axis)) - {block.fixed[axis] for block in blocks}:
                raise UsageError(f"--{axis.replace('_', '-')} {value} applies to no cell of this matrix.")
        for axis in (*AXES, "device", "pull", "llama_server", "comfyui"):
            if (getattr(request, axis) or []) not in ([], ["eager"], ["pretrained"]) and axis not in self._used_axes:
                raise UsageError(f"--{axis.replace('llama_', 'llama-')} applies to no cell of this matrix.")
        if self._unused_words:
            word = self._unused_words[0].partition("=")[0]
            flags = sorted(f"--{name}" for name in self._known_params)
            hint = suggestion(word, flags) or (f" They take: {', '.join(flags)}." if flags else "")
            raise UsageError(f"--script-args {word} applies to no workload of this matrix.{hint}")

    def _entries(self) -> list[Entry]:
        """Flags replace an entry's axes, except that --mode and --framework pick among a preset's."""
        request = self._request
        flags = {axis: values for axis in Choices.model_fields if (values := getattr(request, axis))}
        if request.model:
            entries = presets()[request.preset]["models"] if request.preset else []
            axes = entries[0] if len(entries) == 1 else {}  # `quick` lends its axes to other models
            if request.preset and not axes:
                raise UsageError(f"--preset {request.preset} only chooses models, so it does not apply beside --model.")
            return [Entry(**axes | flags | {"model": name}) for name in _distinct(request.model)]
        name = request.preset or "default"
        listed = [Entry(**entry) for entry in presets()[name]["models"]]
        if name == "default":  # what it leaves out can be asked for by mode or by framework
            extra = [Entry(**entry) for entry in presets()["full"]["models"][len(listed) :]]
            listed += [e for e in extra if {*e.mode, *e.framework} & {*request.mode, *request.framework}]
        on_gpu = any(device != "cpu" for device in request.device or [self._best_device()])
        listed = [entry for entry in listed if entry.when in (None, "gpu" if on_gpu else "cpu")]
        if request.mode and name != "quick":
            listed = [entry for entry in listed if set(entry.mode or ["inference"]) <= set(request.mode)]
            del flags["mode"]
        return [entry.model_copy(update=flags) for entry in listed]

    def _frameworks(self, model: ModelInfo, mode: Mode) -> list[str]:
        workload = registry().workloads.get(workload_name(model.use_case, mode))
        if workload is None:  # a hub model whose config could not be read
            return self._request.framework[:1] or ["pytorch"]
        if mode == "training" and model.use_case != "classification":
            return []
        return [name for name in workload.frameworks if name in registry().loaders[model.loader].frameworks]

    def _blocks(self, entry: Entry, model: ModelInfo, mode: Mode) -> Iterator[Block]:
        if entry.use_case and model.use_case not in entry.use_case:
            return
        workloads = registry().workloads
        workload = workloads.get(workload_name(model.use_case, mode), workloads["classification"])
        for framework in self._frameworks(model, mode):
            if entry.framework and framework not in entry.framework:
                continue
            backend = self._backends[framework]
            params = self._params(entry.script_args, workload.params_on(framework))
            server = {"server": getattr(self._request, backend.server_option)} if backend.server_option else {}
            devices = _distinct(entry.device)
            for device in devices or [self._best_device()]:
                fixed = self._fixed(model, framework, mode, device, workload) | {"params": params} | server
                axes = self._axes(entry, model, backend, workload, device)
                yield Block(model, None, bool(self._request.model), bool(devices), fixed, axes)

    def _axes(
        self, entry: Entry, model: ModelInfo, backend: Backend, workload: Workload, device: str
    ) -> dict[str, list[Any]]:
        defaults = workload.cpu if device == "cpu" else workload.gpu
        applies = set(backend.axes_for(model))
        if not defaults.batch_sizes:
            applies.discard("batch_size")
        if not registry().loaders[model.loader].has_weights:
            applies.discard("weights")
        self._used_axes |= applies
        axes: dict[str, list[Any]] = {axis: _distinct(getattr(entry, axis)) if axis in applies else [] for axis in AXES}
        if "precision" in applies and not axes["precision"]:
            usual = (device != "cpu" and model.gpu_precisions) or defaults.precisions
            possible = set(backend.precisions) & set(model.only_precisions or PRECISIONS)
            axes["precision"] = [name for name in usual if name in possible]
            gpu = next((gpu for gpu in self._system.gpus if gpu.device == device), None)
            if defaults.otherwise and gpu and not set(usual) & set(gpu.precisions):
                axes["precision"] = [defaults.otherwise]
        # Ascending, so that running out of memory spares the larger batches.
        axes["batch_size"] = (
            sorted(axes["batch_size"]) or defaults.batch_sizes[: None if "batch_size" in applies else 1]
        )
        return {axis: values for axis, values in axes.items() if values}

    def _params(self, words: list[str], known: dict[str, Any]) -> dict[str, Any]:
        self._known_params |= known.keys()
        self._unused_words = parse_params(self._unused_words, known)[1]
        return parse_params(words, known)[0]

    def _fixed(
        self, model: ModelInfo, framework: str, mode: Mode, device: str, workload: Workload | None
    ) -> dict[str, Any]:
        request = self._request
        fields = {name: getattr(request, name) for name in OPTIONS} | {
            "framework": framework,
            "use_case": model.use_case,
            "mode": mode,
            "model": model.label,
            "source": model.source,
            "device": device,
            "rounds": request.rounds or (workload and workload.rounds),
            "timeout_s": request.timeout or (workload and workload.timeout_s),
            "min_time_s": request.min_time or (POWER_MIN_TIME_S if request.power else None),
            "prepare_timeout_s": request.prepare_timeout,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _best_device(self) -> str:
        return max(self._system.gpus, key=lambda gpu: gpu.memory_gb or 0).device if self._system.gpus else "cpu"

    def _why_no_cell(self, model: ModelInfo) -> str:
        request = self._request
        asked = [
            f"--{axis.replace('_', '-')} {' '.join(getattr(request, axis))}"
            for axis in ("framework", "use_case", "mode")
            if getattr(request, axis)
        ]
        frameworks = " and ".join(self._frameworks(model, "inference"))
        return f"{model.label} is a {model.use_case} model for {frameworks}, so it has no cell with {' '.join(asked)}."


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
