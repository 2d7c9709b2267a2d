"""Checks whether a cell fits in this machine's memory and on its disk. The estimates are rough, and err low."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from veribench.core.common.formatting import format_size
from veribench.core.common.precision import NUMBER_TYPES
from veribench.core.process.environment import available_memory
from veribench.core.schema import Download, Spec, System
from veribench.core.worker.sensors import sensor_for
from veribench.utils.config import ModelInfo, Workload

CONTEXT_GB = 1.0  # CUDA's or HIP's context, with the workspaces of their libraries. It takes as much on the host.
# For each parameter, the value at which a `sample_mb` was measured, and the exponent with which memory grows.
MEMORY_SCALING = {"size": (1024, 2), "image_size": (640, 2), "seq_len": (128, 1)}
OVERRIDE_HINT = "--skip-vram-check tries anyway"


@dataclass
class MemoryBudget:
    """The free memory of each device and the free disk space, in GB. Planned downloads come off the disk space."""

    memory: dict[str, float]
    disk: float
    _reserved: set[str] = field(default_factory=set)  # the names of those downloads

    @classmethod
    def free_now(cls, system: System) -> "MemoryBudget":
        """Return what is free on this machine at this moment."""
        from huggingface_hub.constants import HF_HUB_CACHE

        memory = {"cpu": available_memory() / 1e9}
        for gpu in system.gpus:
            free = sensor_for(gpu.locator).memory_free()
            memory[gpu.device] = (gpu.memory_gb or 0) if free is None else free / 1e9
            if gpu.is_integrated:  # It shares the host's memory, so it gets no more than is free there.
                memory[gpu.device] = min(gpu.memory_gb or memory["cpu"], memory["cpu"])
        cache = Path(HF_HUB_CACHE).absolute()
        existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
        return cls(memory, shutil.disk_usage(existing).free / 1e9)

    @classmethod
    def unlimited(cls) -> "MemoryBudget":
        """Return a budget that every cell fits in."""
        return cls({}, math.inf)

    def memory_refusal(self, spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
        """Return why the cell does not fit in memory, or None if it does."""
        shortage = self._shortage(spec, model, workload)
        if not shortage:
            return None
        offloaded = spec.model_copy(update={"params": spec.params | {"cpu_offload": True}})
        if "cpu_offload" in workload.backend_params(spec.framework) and not self._shortage(offloaded, model, workload):
            return f"{shortage}; --cpu_offload needs less; {OVERRIDE_HINT}"
        return f"{shortage}; {OVERRIDE_HINT}"

    def reserve_disk(self, downloads: list[Download]) -> str | None:
        """Reserve disk space for the downloads and return None, or return why they do not fit."""
        new = [download for download in downloads if download.name not in self._reserved]
        needed = sum(download.size_gb or 0 for download in new)
        if needed > self.disk:
            return (
                f"needs {format_size(needed)} of disk for its download, "
                f"and {format_size(self.disk)} would be free; {OVERRIDE_HINT}"
            )
        self.disk -= needed
        self._reserved |= {download.name for download in new}
        return None

    def _shortage(self, spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
        for device, needed in memory_needed(spec, model, workload).items():
            place = device if device in self.memory else "cpu"  # An NPU or the like has no more than the host.
            if needed > self.memory.get(place, needed):
                kind = "RAM" if place == "cpu" else f"memory on {device}"
                return f"needs about {format_size(needed)} of {kind}, and {format_size(self.memory[place])} is free"
        return None


def memory_needed(spec: Spec, model: ModelInfo, workload: Workload) -> dict[str, float]:
    """Return the GB that the cell needs on each device. A CUDA cell needs some on the host too."""
    precision = spec.precision_info
    if spec.precision == "native" or precision.is_gguf:  # A server maps its file, and offloads to the GPU what fits.
        return {}
    weights = (model.parameters_m or 0) / 1000 * _bytes_per_value(spec)
    if workload.is_llm and precision.llm_weights and spec.weights == "pretrained":  # They are quantized as they load.
        weights = (model.parameters_m or 0) / 1000 * NUMBER_TYPES[precision.llm_weights].size_bytes
    weights *= 3 if spec.mode == "training" else 1  # gradients and momentum
    working = (spec.batch_size or 1) * _sample_mb(spec, model, workload) / 1000 * _bytes_per_value(spec) / 4
    if model.working_gb:
        working = model.working_gb * _bytes_per_value(spec) / 4 / (4 if spec.device == "cpu" else 1)
    if spec.device_kind != "cuda":
        return {spec.device: weights + working}
    if spec.params.get("cpu_offload"):  # Only the largest part is on the device at a time.
        largest = model.largest_part_m / 1000 * _bytes_per_value(spec) if model.largest_part_m else weights / 2
        return {spec.device: largest + working + CONTEXT_GB, "cpu": weights}
    loaded = {"as it runs": weights, "in fp32": (model.parameters_m or 0) * 4 / 1000, "nothing": 0}
    return {spec.device: weights + working + CONTEXT_GB, "cpu": loaded[workload.loads_on_the_host] + CONTEXT_GB}


def _bytes_per_value(spec: Spec) -> float:
    return NUMBER_TYPES[spec.precision_info.storage].size_bytes


def _sample_mb(spec: Spec, model: ModelInfo, workload: Workload) -> float:
    """Return the working memory for one row of the batch, in fp32."""
    params = workload.backend_param_defaults(spec.framework) | model.params | spec.params
    if "max_tokens" in params:
        return workload.sample_mb + (model.token_mb or 0) * (params["prompt_tokens"] + params["max_tokens"])
    model_mb = model.training_mb if spec.mode == "training" else model.sample_mb
    growth = (
        (params.get(name, usual) / usual) ** exponent
        for name, (usual, exponent) in MEMORY_SCALING.items()
        if name in workload.params
    )
    return (model_mb or workload.sample_mb) * math.prod(growth)
