"""Expands a request into specs, and refuses one that is pointless or too large."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from veribench.core.errors import UsageError, suggestion
from veribench.core.precision import PRECISIONS
from veribench.core.schema import Mode, Spec, System
from veribench.utils.backend import Backend
from veribench.utils.config import ModelInfo, Workload, registry, workload_name
from veribench.utils.entries import entries_of
from veribench.utils.imports import locate_code
from veribench.utils.inputs import fixed_batch, input_sets
from veribench.utils.models import resolve
from veribench.utils.params import parse_params
from veribench.utils.request import Entry, Request
from veribench.utils.scripts import Script, inspect_script

MAX_CELLS = 100_000
POWER_MIN_TIME_S = 3  # energy counters tick about ten times a second
COPIED = ("warmup", "iterations", "parity_bound", "isolation", "python", "downloads", "power", "trust_code")
# These mean something only for some cells. Giving one that means nothing for any is an error.
OF_AN_ENTRY = ("variant", "precision", "threads", "provider", "weights", "batch_size", "shape", "inputs", "kwargs")
OF_THE_REQUEST = ("pull", "llama_server", "comfyui", "profile")
OF_A_SCRIPT = frozenset({"precision", "batch_size", "threads", "weights", "profile"})

Fields = dict[str, Any]


@dataclass(frozen=True)
class Block:
    """The cells of one model on one framework and device: the product of `axes`."""

    model: ModelInfo
    script: Script | None
    named: bool  # the user named the model, rather than getting it from a preset
    device_named: bool
    fixed: Fields
    axes: list[list[Fields]]  # each point on an axis sets some of the spec's fields

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def specs(self) -> Iterator[Spec]:
        for points in itertools.product(*self.axes):
            yield Spec(**self.fixed | {name: value for point in points for name, value in point.items()})


def expand(request: Request, system: System, backends: Mapping[str, Backend]) -> list[Block]:
    entries = entries_of(request, bool(system.gpus), backends)
    expansion = _Expansion(request, system, backends)
    make = expansion.script_blocks if request.script else expansion.model_blocks
    blocks = [block for entry in entries for block in make(entry)]
    if (total := sum(block.size for block in blocks)) > MAX_CELLS:
        raise UsageError(f"the matrix has {total:,} cells, and the limit is {MAX_CELLS:,}. Shorten an axis.")
    expansion.check_all_was_used(entries, blocks)
    return blocks


def _axis(name: str, values: Iterable[Any]) -> list[Fields]:
    return [{name: value} for value in dict.fromkeys(values)] or [{}]


def _flag(name: str) -> str:
    return f"--{name}" if name == "batch_size" else f"--{name.replace('_', '-')}"


class _Expansion:
    def __init__(self, request: Request, system: System, backends: Mapping[str, Backend]) -> None:
        self._request = request
        self._system = system
        self._backends = backends
        self._used: set[str] = set()
        self._unused_words: dict[tuple[str, ...], list[str]] = {}
        self._known_params: set[str] = set()

    def model_blocks(self, entry: Entry) -> Iterator[Block]:
        use_case = entry.use_case[0] if len(entry.use_case) == 1 else None
        for model in resolve(entry.model, use_case, self._request.downloads, entry.framework):
            model = model.model_copy(update={"label": entry.name}) if entry.name else model
            found = [block for mode in entry.mode or ["inference"] for block in self._blocks(entry, model, mode)]
            if self._named and not found:
                asked = [
                    f"{_flag(a)} {' '.join(getattr(entry, a))}"
                    for a in ("framework", "use_case", "mode")
                    if getattr(entry, a)
                ]
                frameworks = " and ".join(self._frameworks(model, "inference"))
                raise UsageError(
                    f"{model.label} is a {model.use_case} model for {frameworks}, "
                    f"so it has no cell with {' '.join(asked)}."
                )
            yield from found

    def script_blocks(self, entry: Entry) -> Iterator[Block]:
        self._used |= OF_A_SCRIPT
        for script in map(inspect_script, self._request.script):
            model = ModelInfo(
                label=entry.model or script.path.stem, source=entry.model, use_case=script.use_case, loader="script"
            )
            axes = [_axis(name, getattr(entry, name)) for name in ("precision", "threads", "weights")]
            axes.append(_axis("batch_size", sorted(entry.batch_size) or [1]))
            possible = script.frameworks or [*entry.framework, "python"]
            framework = next((name for name in entry.framework if name in possible), possible[0])
            for device in entry.device or [
                self._best_device() if framework == "pytorch" and script.frameworks else "cpu"
            ]:
                fixed = self._fixed(entry, model, framework, (entry.mode or [script.mode])[0], device, None)
                fixed |= {
                    "script": str(script.path),
                    "script_args": entry.script_args,
                    "profile": self._request.profile,
                }
                yield Block(model, script, True, bool(entry.device), fixed, axes)

    def check_all_was_used(self, entries: list[Entry], blocks: list[Block]) -> None:
        if not blocks:
            raise UsageError(
                "no built-in model matches these flags together. Name one with --model; see --list-benchmarks."
            )
        idle = [
            f"{_flag(axis)} {value}"
            for axis in ("framework", "use_case", "mode")
            for value in set(getattr(self._request, axis)) - {block.fixed[axis] for block in blocks}
        ]
        given = {name for name in OF_THE_REQUEST if getattr(self._request, name)}
        harmless: tuple[Any, ...] = ([], {}, ["eager"], ["pretrained"])
        given |= {name for entry in entries for name in OF_AN_ENTRY if getattr(entry, name) not in harmless}
        idle += [name if name in ("inputs", "kwargs") else _flag(name) for name in sorted(given - self._used)]
        sets = {f"runtime_options.{name}" for entry in entries for name in entry.runtime_options}
        if idle := idle + sorted(sets - self._used):
            raise UsageError(f"{idle[0]} applies to no cell of this matrix.")
        for words in filter(None, self._unused_words.values()):
            word, flags = words[0].partition("=")[0], sorted(f"--{name}" for name in self._known_params)
            hint = suggestion(word, flags) or (f" They take: {', '.join(flags)}." if flags else "")
            raise UsageError(f"--script-args {word} applies to no workload of this matrix.{hint}")

    @property
    def _named(self) -> bool:
        return bool(self._request.model or self._request.models)

    def _frameworks(self, model: ModelInfo, mode: Mode) -> list[str]:
        workload = registry().workloads.get(workload_name(model.use_case, mode))
        if workload is None:  # a hub model whose config could not be read
            return ["pytorch", "onnx"]
        if mode == "training" and model.use_case != "classification":
            return []
        return [name for name in workload.frameworks if name in registry().loaders[model.loader].frameworks]

    def _blocks(self, entry: Entry, model: ModelInfo, mode: Mode) -> Iterator[Block]:
        if entry.use_case and model.use_case not in entry.use_case:
            return
        workloads, request = registry().workloads, self._request
        workload = workloads.get(workload_name(model.use_case, mode), workloads["forward"])
        possible = self._frameworks(model, mode)
        # A user's own model runs where it belongs, and is exported only on request.
        for framework in (
            [f for f in possible if f in entry.framework]
            if entry.framework
            else possible[: 1 if workload.own_models else None]
        ):
            backend = self._backends[framework]
            applies = self._applicable(model, backend, workload)
            own: Fields = {name: getattr(request, name) for name in ("pull", "profile") if name in applies}
            own |= {"params": self._params(entry.script_args, workload.params_on(framework))}
            own |= {"server": getattr(request, backend.server_option)} if backend.server_option else {}
            own |= {"kwargs": entry.kwargs} if "kwargs" in applies else {}
            for device in entry.device or [self._best_device()]:
                axes = self._axes(entry, model, backend, workload, device, applies)
                fixed = self._fixed(entry, model, framework, mode, device, workload) | own
                yield Block(model, None, self._named, bool(entry.device), fixed, axes)

    def _applicable(self, model: ModelInfo, backend: Backend, workload: Workload) -> set[str]:
        applies = set(backend.axes_for(model))
        applies -= set() if workload.cpu.batch_sizes else {"batch_size"}
        applies -= set() if workload.optimisable else {"variant", "compile"}
        applies -= set() if registry().loaders[model.loader].has_weights else {"weights"}
        applies |= {"shape", "inputs"} if workload.own_models else set()
        applies |= {"kwargs"} if model.loader == "callable" else set()
        self._used |= applies
        return applies

    def _axes(
        self, entry: Entry, model: ModelInfo, backend: Backend, workload: Workload, device: str, applies: set[str]
    ) -> list[list[Fields]]:
        chosen: Fields = {name: getattr(entry, name) if name in applies else [] for name in OF_AN_ENTRY}
        if "precision" in applies and not chosen["precision"]:
            chosen["precision"] = self._usual_precisions(model, backend, workload, device)
        shapes = input_sets(entry) if "inputs" in applies else [[]]
        usual = (workload.cpu if device == "cpu" else workload.gpu).batch_sizes[
            : None if "batch_size" in applies else 1
        ]
        # Batches ascend, so that running out of memory spares the larger ones.
        batches = [
            {"inputs": inputs, "batch_size": size}
            for inputs in shapes
            for size in sorted(set(chosen["batch_size"])) or fixed_batch(model.inputs, inputs) or usual
        ]
        variants, sets = list(map(self._variant, dict.fromkeys(chosen["variant"]))), self._option_sets(entry, applies)
        # A set of compile arguments is a variant of its own, beside those that were asked for.
        compiled, plain = ([each for each in sets if ("variant" in each) == kind] for kind in (True, False))
        variants = [each for each in variants if not compiled or each["variant"] != "compile"]
        ways = (
            [variant | each for variant in variants or [{}] for each in plain or [{}]]
            if variants or plain or not compiled
            else []
        )
        return [
            *(_axis(name, chosen[name]) for name in ("precision", "threads", "provider", "weights")),
            compiled + ways,
            batches or [{}],
        ]

    def _usual_precisions(self, model: ModelInfo, backend: Backend, workload: Workload, device: str) -> list[str]:
        if model.precision:
            return [model.precision]
        defaults = workload.cpu if device == "cpu" else workload.gpu
        usual = (device != "cpu" and model.gpu_precisions) or defaults.precisions
        gpu = next((gpu for gpu in self._system.gpus if gpu.device == device), None)
        if defaults.otherwise and gpu and not set(usual) & set(gpu.precisions):
            return [defaults.otherwise]
        return [name for name in usual if name in backend.precisions and name in (model.only_precisions or PRECISIONS)]

    def _variant(self, name: str) -> Fields:
        source = self._request.variants.get(name, name)
        if source in registry().variants:
            return {"variant": source}
        if not (located := locate_code(source)):
            raise UsageError(f"cannot find the variant {source}. Give it as file.py:Class or module:Class.")
        return {"variant": name.rpartition(":")[2], "variant_source": located}

    def _option_sets(self, entry: Entry, applies: set[str]) -> list[Fields]:
        """A set is for the frameworks that understand all its keys. The others run without one."""
        points: list[Fields] = []
        for name, options in entry.runtime_options.items():
            if options.model_fields_set <= applies:
                self._used.add(f"runtime_options.{name}")
                implied = {"variant": "compile"} if options.compile is not None else {}
                points.append({"options_name": name, "runtime": options} | implied)
                points[-1] |= options.model_dump(include={"threads", "provider"}, exclude_none=True)
        return points

    def _params(self, words: list[str], known: Fields) -> Fields:
        self._known_params |= known.keys()
        self._unused_words[tuple(words)] = parse_params(self._unused_words.get(tuple(words), words), known)[1]
        return parse_params(words, known)[0]

    def _fixed(
        self, entry: Entry, model: ModelInfo, framework: str, mode: Mode, device: str, workload: Workload | None
    ) -> Fields:
        request = self._request
        fields = {name: getattr(request, name) for name in COPIED} | {
            "framework": framework,
            "use_case": model.use_case,
            "mode": mode,
            "model": model.label,
            "source": model.source,
            "device": device,
            "rates": entry.rates,
            "rounds": request.rounds or (workload and workload.rounds),
            "timeout_s": request.timeout or (workload and workload.timeout_s),
            "min_time_s": request.min_time or (POWER_MIN_TIME_S if request.power else None),
            "prepare_timeout_s": request.prepare_timeout,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _best_device(self) -> str:
        return max(self._system.gpus, key=lambda gpu: gpu.memory_gb or 0).device if self._system.gpus else "cpu"
