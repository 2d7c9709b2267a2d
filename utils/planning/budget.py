"""Whether a cell fits this machine's memory, disk and patience. The estimates are rough, and err low."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from veribench.core.analysis.metrics.load import load_size
from veribench.core.common.formatting import duration, size
from veribench.core.common.precision import meaning
from veribench.core.process.environment import available_memory, thread_count
from veribench.core.schema import SERVING, Download, Spec, System
from veribench.core.worker.sensors import sensor_for
from veribench.utils.config import ModelInfo, Variant, Workload, registry

# Billions of multiply-adds a second, for a modest machine.
GMACS_PER_CORE = 25
GMACS_ON_A_GPU = {"fp32": 5_000, "half": 25_000}
LONGEST_CPU_ROUND_S = 120
CONVERTING_S = 9  # an exporter's own start, whatever the model
LOSSY_ROWS = 150  # calls to calibrate a lossy cell and to check it, with the reference's
CONTEXT_GB = 1.0  # CUDA's or HIP's, with the workspaces of their libraries. It takes as much on the host
# The value of each parameter that a `sample_mb` holds for, and the power with which memory follows it.
USUAL_SIZES = {"size": (1024, 2), "image_size": (640, 2), "seq_len": (128, 1)}
OVERRIDE = "--skip-vram-check tries anyway"


@dataclass
class MemoryBudget:
    """What is free now, in GB. Each download that is planned comes off the disk."""

    memory: dict[str, float]
    disk: float
    _claimed: set[str] = field(default_factory=set)

    @classmethod
    def here(cls, system: System) -> "MemoryBudget":
        from huggingface_hub.constants import HF_HUB_CACHE

        memory = {"cpu": available_memory() / 1e9}
        for gpu in system.gpus:
            free = sensor_for(gpu.locator).memory_free()
            memory[gpu.device] = (gpu.memory_gb or 0) if free is None else free / 1e9
            if gpu.is_integrated:  # what it may take at most, it can take only if nothing else has
                memory[gpu.device] = min(gpu.memory_gb or memory["cpu"], memory["cpu"])
        cache = Path(HF_HUB_CACHE).absolute()
        return cls(memory, shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free / 1e9)

    def memory_refusal(self, spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
        if not (shortage := self._shortage(spec, model, workload)):
            return None
        offloaded = spec.model_copy(update={"params": spec.params | {"cpu_offload": True}})
        would_help = "cpu_offload" in workload.params_on(spec.framework) and not self._shortage(
            offloaded, model, workload
        )
        return f"{shortage}; --cpu_offload needs less; {OVERRIDE}" if would_help else f"{shortage}; {OVERRIDE}"

    def _shortage(self, spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
        for device, needed in memory_needed(spec, model, workload).items():
            place = device if device in self.memory else "cpu"  # an NPU or the like has no more than the host
            if needed > self.memory.get(place, needed):
                kind = "RAM" if place == "cpu" else f"memory on {device}"
                return f"needs about {size(needed)} of {kind}, and {size(self.memory[place])} is free"
        return None

    def disk_refusal(self, downloads: list[Download]) -> str | None:
        new = [download for download in downloads if download.name not in self._claimed]
        needed = sum(download.size_gb or 0 for download in new)
        if needed > self.disk:
            return f"needs {size(needed)} of disk for its download, and {size(self.disk)} would be free; {OVERRIDE}"
        self.disk -= needed
        self._claimed |= {download.name for download in new}
        return None


def _bytes_each(spec: Spec) -> int:
    return 4 if meaning(spec.precision, spec.mode).storage == "fp32" else 2


def memory_needed(spec: Spec, model: ModelInfo, workload: Workload) -> dict[str, float]:
    if spec.precision == "native":  # a server maps its file, and offloads what fits
        return {}
    weights = (model.parameters_m or 0) / 1000 * _bytes_each(spec)
    weights *= 3 if spec.mode == "training" else 1  # gradients and momentum
    working = (spec.batch_size or 1) * _sample_mb(spec, model, workload) / 1000 * _bytes_each(spec) / 4
    if model.working_gb:
        working = model.working_gb * _bytes_each(spec) / 4 / (4 if spec.device == "cpu" else 1)
    if spec.device_kind != "cuda":
        return {spec.device: weights + working}
    if spec.params.get("cpu_offload"):  # only the largest part is on the device at a time
        largest = model.largest_part_m / 1000 * _bytes_each(spec) if model.largest_part_m else weights / 2
        return {spec.device: largest + working + CONTEXT_GB, "cpu": weights}
    loaded = {"as it runs": weights, "in fp32": (model.parameters_m or 0) * 4 / 1000, "nothing": 0}
    return {spec.device: weights + working + CONTEXT_GB, "cpu": loaded[workload.loads_on_the_host] + CONTEXT_GB}


def _sample_mb(spec: Spec, model: ModelInfo, workload: Workload) -> float:
    """Working memory for one row of the batch, in fp32."""
    params = workload.defaults_on(spec.framework) | model.params | spec.params
    if "max_tokens" in params:
        return workload.sample_mb + (model.token_mb or 0) * (params["prompt_tokens"] + params["max_tokens"])
    own = model.training_mb if spec.mode == "training" else model.sample_mb
    growth = (
        (params.get(name, usual) / usual) ** power
        for name, (usual, power) in USUAL_SIZES.items()
        if name in workload.params
    )
    return (own or workload.sample_mb) * math.prod(growth)


def round_seconds(spec: Spec, model: ModelInfo, workload: Workload) -> float:
    if spec.use_case == SERVING:  # a guess of 50 tokens a second for each user
        size = load_size(spec)
        reply_s = (workload.params | spec.params)["max_tokens"] / 50
        return 2 * reply_s + (size.steady / spec.rate if spec.rate else reply_s * size.steady / (spec.concurrency or 1))
    step = _step_seconds(spec, model, workload)
    return 0.5 + (model.parameters_m or 0) / 300 + (model.working_gb or 0) / 2 + loop_seconds(spec, step)


def loop_seconds(spec: Spec, step: float) -> float:
    """Of all the calls in a round, each of which takes `step` seconds."""
    warm_up = step * spec.warmup if spec.warmup is not None else max(step, min(2, 6 * step))
    return 2 * step + warm_up + (step * spec.iterations if spec.iterations else max(spec.min_time_s, 5 * step))


def building_seconds(spec: Spec, model: ModelInfo, workload: Workload) -> float:
    """Of what a cold cache lacks for this cell and its other batch sizes."""
    loader, millions = registry().loaders[model.loader], model.parameters_m or 0
    if not loader.prepares or not workload.optimisable:
        return 0
    row = _step_seconds(spec, model, workload) / (spec.batch_size or 1)
    seconds = 0.5 + registry().variants.get(spec.variant, Variant()).building_s
    if spec.framework != loader.home:
        seconds += CONVERTING_S + millions / 10 if loader.is_torch else 1 + millions / 100
    if spec.precision != (model.precision or "fp32"):
        seconds += 2 + millions / 5 + LOSSY_ROWS * row
    return seconds + (spec.data.samples * (row + 0.002) if spec.data else 0)


def _step_seconds(spec: Spec, model: ModelInfo, workload: Workload) -> float:
    gmacs = model.gmacs or (model.parameters_m or 0) * workload.gmacs_per_million_parameters
    if "max_tokens" in workload.params:  # a token decoded costs about as much as ten prefilled
        tokens = workload.params | spec.params
        gmacs = (model.parameters_m or 0) / 1000 * (tokens["prompt_tokens"] + 10 * tokens["max_tokens"])
    gmacs *= (spec.batch_size or 1) * (3 if spec.mode == "training" else 1)
    if spec.device == "cpu":
        return gmacs / (GMACS_PER_CORE * min(thread_count(spec.threads), 16))
    return gmacs / GMACS_ON_A_GPU["fp32" if spec.precision == "fp32" else "half"]


def patience_refusal(spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
    """For a model that came from a preset. A long loop that the user asked for does not count against it."""
    if spec.device != "cpu":
        return None
    seconds = round_seconds(
        spec.model_copy(update={"warmup": None, "iterations": None, "min_time_s": 1}), model, workload
    )
    if seconds <= LONGEST_CPU_ROUND_S and spec.use_case != "image_generation":
        return None
    return (
        f"no GPU, and a round would take about {duration(seconds)} on this CPU; name it with --model to run it anyway"
    )
