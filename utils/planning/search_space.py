"""Plans the space of --tune: an ordinary matrix, in which each axis that the user left open has its useful values."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from veribench.core.analysis.tuning.candidates import is_pruned, may_be_lossy
from veribench.core.common import providers
from veribench.core.common.errors import UsageError
from veribench.core.process.environment import thread_count
from veribench.core.schema import RECIPE_KEYS, SERVING, Cell, Spec, System
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.tuning import Tuning
from veribench.utils.config import Workload, registry
from veribench.utils.inputs.shapes import fixed_batch, input_sets
from veribench.utils.options.request import Entry, Request
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.budgets import apply_budgets
from veribench.utils.planning.cells import best_device, expand_cells
from veribench.utils.planning.memory import MemoryBudget
from veribench.utils.planning.models import PlannedModel, applicable_options, find_models, possible_frameworks
from veribench.utils.planning.refusals import emulation_message
from veribench.utils.planning.skips import decide_skips
from veribench.utils.planning.unused_options import refuse_unused_options

# The order of these lists is the order in which a search tries them, the likeliest winner first.
PRECISIONS = ("int8", "int8_dynamic", "fp16", "bf16", "fp32", "tf32")
LLM_PRECISIONS = ("bf16", "fp16", "fp32", "int4_weights", "int8_weights", "fp8", "int8_dynamic")
GGUF_PRECISIONS = ("fp32", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k")  # fp32 stands for the file as it is
VARIANTS = ("eager", "channels_last", "cuda_graph", "compile", "pruned_structured")
LARGEST_BATCH = {"cpu": 64, "gpu": 256, "generative": 16}
MICRO_BATCHES = (128, None, 2048)
# A baseline has the default value of each of these.
OPTIMIZING_AXES = ("variant", "provider", "kernels_from", "kv_cache", "flash_attention", "micro_batch", "server_args")
ONE_JOB = "--tune searches the ways to run one model on one job"


def plan_search(
    request: Request,
    entries: Sequence[Entry],
    system: System,
    backends: Mapping[str, Backend],
    dry_run: bool,
    memory_budget: MemoryBudget | None,
) -> tuple[list[Cell], Tuning]:
    """Return the candidates that can run here, and the search's starting state. Raise UsageError if there is none."""
    if len(entries) != 1 or not (request.model or request.models):
        raise UsageError(f"{ONE_JOB}. Give one --model.")
    started_s = time.process_time()  # which leaves out any wait for a download
    models = find_models(request, entries, backends, dry_run, _Widener(system, backends).widen)
    baseline_grids = expand_cells(request, [model for model in models if model.is_baseline], system, backends)[:1]
    grids = expand_cells(request, [model for model in models if not model.is_baseline], system, backends)
    refuse_unused_options(request, entries, models, grids)
    cells = decide_skips(request, grids, system, backends, dry_run, memory_budget)
    baselines = _runnable_baselines(decide_skips(request, baseline_grids, system, backends, dry_run, memory_budget))
    _check_one_job(cells)

    (entry,), split = entries, baseline_grids[0].samples.split
    why_lossless = split.shortage if split else "its quality can be judged only on your own samples. Give --data"
    wanted = {*entry.precision, baselines[0].spec.precision}  # even if the CPU must emulate them
    runnable = [
        cell
        for cell in cells
        if not cell.skip and (cell.spec.precision in wanted or not emulation_message(cell.spec, system))
    ]
    lossy = {cell.id: cell.spec for cell in runnable if why_lossless and _needs_a_verdict(cell.spec, baselines[0].spec)}
    candidates = [cell for cell in runnable if cell.id not in lossy]
    notes = _skip_notes(cells, entry)
    if lossy:
        what = "quantized, pruned or in half precision" if split else "quantized or pruned"
        left_out = ", ".join(dict.fromkeys(map(_lossy_name, lossy.values())))
        notes.append(f"No model that is {what} is tried ({left_out}), since {why_lossless}.")
    if not candidates:
        raise UsageError(f"--tune has nothing to search. {' '.join(notes)}")
    apply_budgets([*candidates, *baselines])
    has_recipe = any(runtime.model_fields_set & set(RECIPE_KEYS) for runtime in entry.runtime_options.values())
    tuning = Tuning(notes=notes, candidates=len(candidates), baselines=baselines, may_repair=not has_recipe)
    if split:
        tuning.search_data, tuning.final_data, tuning.timing_data = split.search, split.final, split.timing
        tuning.fewest_final_samples = split.fewest_final
    tuning.spent_s = round(time.process_time() - started_s, 1)
    return candidates, tuning


@dataclass(frozen=True)
class _Widener:
    """Gives a model's open axes the values that this machine and each backend offer."""

    system: System
    backends: Mapping[str, Backend]

    def widen(self, models: list[PlannedModel]) -> list[PlannedModel]:
        """Return the model once as the baseline, and once for each backend and execution provider."""
        model, *others = models
        if model.error:
            raise model.error
        entry, info = model.entry, model.info
        if others or model.script:
            raise UsageError(f"{ONE_JOB}. Give one --model, and no group or script.")
        workload = registry().workload(info.use_case, "inference")
        if "training" in entry.mode or info.use_case == SERVING or workload.has_metrics_per_shape:
            raise UsageError("--tune searches the ways to run inference. It takes no training, kernels or server load.")
        possible = possible_frameworks(info, "inference")
        entries = [
            self._with_open_axes(model, workload, {"framework": [name], **choice})
            for name in [name for name in possible if name in entry.framework] or ([] if entry.framework else possible)
            for choice in self._provider_choices(entry, name)
        ]
        batch_sizes = sorted({size for each in entries for size in each.batch_size})
        baseline = self._baseline(model, workload, possible[0]).model_copy(update={"batch_size": batch_sizes})
        searched = [replace(model, entry=each) for each in entries] or [model]  # which then says why it has no cell
        return [replace(model, entry=baseline, is_baseline=True), *searched]

    def _provider_choices(self, entry: Entry, framework: str) -> Iterator[dict[str, Any]]:
        """Yield the user's or the default provider, and then each other one that has a device here."""
        yield {}
        if entry.provider or entry.device or framework != "onnx":
            return
        kinds = {"cpu", *(kind_of_device(gpu.device) for gpu in self.system.gpus)}
        default = providers.default_provider(kind_of_device(best_device(self.system)), self.system.providers)
        for name in self.system.providers:
            if name not in (default, providers.CPU, providers.AZURE) and providers.device_kind(name) in (None, *kinds):
                yield {"provider": [name]}

    def _with_open_axes(self, model: PlannedModel, workload: Workload, fixed: dict[str, Any]) -> Entry:
        entry = model.entry.model_copy(update=fixed)
        backend = self.backends[entry.framework[0]]
        options = applicable_options(model.info, backend, workload)
        device = next(iter(entry.device), best_device(self.system))
        is_on_cpu = device == "cpu" or kind_of_device(device) not in backend.devices
        largest = LARGEST_BATCH[("cpu" if is_on_cpu else "gpu") if workload.optimisable else "generative"]
        cores = thread_count(None)
        is_gguf = "kv_cache" in options
        precisions = GGUF_PRECISIONS if is_gguf else LLM_PRECISIONS if workload.is_llm else PRECISIONS
        can_convert = model.info.precision in (None, "fp32") or is_gguf
        values: dict[str, Sequence[Any]] = {
            "precision": [name for name in precisions if can_convert and name in (*backend.precisions, "fp32")],
            "variant": [name for name in VARIANTS if name in backend.variants and _may_help(name, workload)],
            "batch_size": [1 << power for power in range(largest.bit_length())],
            # None is the default, which leaves the cell's id as it is in an ordinary run.
            "threads": [*sorted({1, cores // 4, cores // 2} - {0, cores}), None] if is_on_cpu else [],
            "kv_cache": ["f16", "q8_0", "q4_0"],
            "flash_attention": ["off", "on"],
            "micro_batch": MICRO_BATCHES if entry.budget else [],  # It changes the prefill, and not the decoding.
        }
        if workload.own_models and _fixes_its_batch(model):
            del values["batch_size"]
        return entry.model_copy(
            update={name: list(each) for name, each in values.items() if name in options and not getattr(entry, name)}
        )

    def _baseline(self, model: PlannedModel, workload: Workload, framework: str) -> Entry:
        """Return the entry of the model as it was given, on its default backend."""
        entry, devices = model.entry, self.backends[framework].devices
        has_defaults_of_its_own = model.info.precision or not workload.optimisable
        fields = {
            **{name: [] for name in OPTIMIZING_AXES},
            "runtime_options": {},
            "framework": [framework],
            "precision": [] if has_defaults_of_its_own else ["fp32"],
            "device": [name for name in entry.device if kind_of_device(name) in devices][:1],
            "threads": sorted(entry.threads)[-1:],
            "batching": entry.batching[:1],
        }
        return entry.model_copy(update=fields)


def _may_help(variant: str, workload: Workload) -> bool:
    """Return whether a variant can change this workload's speed. Only images have a channel axis to move."""
    return variant != "channels_last" or "text" not in workload.data or workload.own_models


def _fixes_its_batch(model: PlannedModel) -> bool:
    entry = model.entry
    return any(fixed_batch(model.info.inputs, inputs, entry.batch_axis) for inputs in input_sets(entry))


def _runnable_baselines(cells: list[Cell]) -> list[Cell]:
    """Return the baseline at each batch size at which it can run, in the first of its default precisions."""
    runnable = [cell for cell in cells if not cell.skip]
    if not runnable:
        raise UsageError(f"--tune cannot run the model as it was given, which is its baseline: {cells[0].skip}.")
    return [cell for cell in runnable if cell.spec.precision == runnable[0].spec.precision]


def _check_one_job(cells: Sequence[Cell]) -> None:
    """Raise UsageError if the cells do different work, so that no one of them would be the fastest."""
    by_framework: dict[str, Spec] = {}
    for spec in (cell.spec for cell in cells):
        first = by_framework.setdefault(spec.framework, spec)
        differing = [name for name in {*first.params, *spec.params} if first.params.get(name) != spec.params.get(name)]
        differing += [name for name in ("rate", "weights") if getattr(first, name) != getattr(spec, name)]
        if differing or first.inputs != spec.inputs:
            raise UsageError(f"{ONE_JOB}, so --{next(iter(differing), 'shape')} takes one value beside it.")


def _needs_a_verdict(spec: Spec, baseline: Spec) -> bool:
    """Return whether the cell may be shipped only after an interval has shown that it keeps the quality."""
    is_quantized = spec.precision_info.is_quantized or spec.kv_cache != "f16"
    return may_be_lossy(spec, baseline) and (is_quantized or is_pruned(spec) or bool(spec.data))


def _lossy_name(spec: Spec) -> str:
    if is_pruned(spec):
        return spec.variant
    return spec.precision if spec.kv_cache == "f16" else "a quantized KV cache"


def _skip_notes(cells: Sequence[Cell], entry: Entry) -> list[str]:
    """Return a sentence for each backend, and each value that the user gave, of which no cell can run."""
    notes: dict[tuple[str, object], str] = {}
    for axis in ("framework", "precision", "variant", "device", "batch_size"):
        present = {getattr(cell.spec, axis) for cell in cells if not cell.skip}
        # A plain fp32 cell is skipped only for a reason that holds for all the others.
        for cell in sorted(cells, key=lambda cell: (cell.spec.precision != "fp32", cell.spec.variant != "eager")):
            value = getattr(cell.spec, axis)
            if cell.skip and value not in present and (axis == "framework" or value in getattr(entry, axis)):
                notes.setdefault((axis, value), f"The {axis.replace('_', ' ')} {value} is left out: {cell.skip}.")
    return list(notes.values())
