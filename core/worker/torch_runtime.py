"""The adapter between a round and PyTorch. It is in the core because users' scripts rely on it too."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Skip
from veribench.core.process.environment import thread_count
from veribench.core.schema import Profile, Ran, Spec
from veribench.core.worker.arrays import leaves
from veribench.core.worker.memory import GB
from veribench.core.worker.profiling import layer_rows, operator_rows
from veribench.core.worker.runtime import (
    Clock,
    RuntimeAdapter,
    SynchronisedClock,
    find_onnx_session,
    median_ms,
)
from veribench.core.worker.torch_counter import DTYPES, WorkCounter, stored_parts, tf32_allowed
from veribench.core.worker.torch_profile import layer_times, operator_times

import torch


def prove_fork(device: str) -> None:
    """Compute on the CPU and on the device.

    This hangs or raises in a child whose template had started OpenMP or CUDA.
    """
    for target in {"cpu", device}:
        ones = torch.ones(256, 256, device=target)
        if (ones @ ones).exp2().isinf().sum().item() != ones.numel():
            raise RuntimeError(f"wrong arithmetic on {target}")


def set_tf32(allowed: bool) -> None:
    """Allow or forbid TF32 for matrix products and convolutions. Raise Skip if the setting does not take effect."""
    # The older flags also set the newer `fp32_precision` switches; setting only those breaks export.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed
    if (tf32_allowed("matmul"), tf32_allowed("conv")) != (allowed, allowed):
        raise Skip(f"PyTorch would not turn TF32 {'on' if allowed else 'off'}; unset any TF32 override variable")


def _cuda_graph_pool_bytes() -> int:
    """Return the working memory of CUDA graphs, which lies in private pools and counts as free between replays."""
    private = (segment for segment in torch.cuda.memory_snapshot() if any(segment.get("segment_pool_id", ())))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in private)


def _has_compiled() -> bool:
    """Return whether `torch.compile` has compiled anything in this process."""
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _hub_kernels() -> dict[str, str] | None:
    """Return the revision of each Hugging Face Hub repository whose kernels are loaded, or None if none is."""
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return {kernel.repo_info.repo_id: str(kernel.repo_info.revision) for kernel in loaded if kernel.repo_info} or None


class EventClock(Clock):
    """A clock that uses CUDA or HIP events on the current stream."""

    name = "events"

    def __init__(self) -> None:
        self._begin = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)

    def start(self) -> int:
        torch.cuda.synchronize()
        self._begin.record()
        return 0

    def stop(self, started: int) -> float:
        self._end.record()
        self._end.synchronize()
        return float(self._begin.elapsed_time(self._end))


class TorchRuntime(RuntimeAdapter):
    """The runtime for PyTorch. Creating it sets the thread count, the seed, the current GPU and TF32."""

    trace_suffix = ".json"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.precision = spec.precision_info
        self._device_kind = spec.device_kind
        torch.set_num_threads(thread_count(spec.threads))
        torch.manual_seed(0)
        if self._device_kind == "cuda":
            if spec.device_index >= torch.cuda.device_count():
                raise Skip(f"PyTorch {torch.__version__} sees no device {spec.device}")
            torch.cuda.set_device(spec.device_index)
            torch.backends.cudnn.benchmark = not torch.version.hip  # MIOpen would search for many minutes
            set_tf32(self.precision.compute == "tf32")
            torch.cuda.synchronize()  # starts the context here, outside the load time
        elif self._device_kind == "mps" and not torch.backends.mps.is_available():
            raise Skip(f"PyTorch {torch.__version__} sees no MPS device")

    @property
    def device(self) -> torch.device:
        return torch.device(self.spec.device)

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of weights and inputs."""
        return DTYPES[self.precision.storage]

    def clock(self, events: bool) -> Clock:
        if self._device_kind == "cuda":
            return EventClock() if events else SynchronisedClock(torch.cuda.synchronize)
        return SynchronisedClock(torch.mps.synchronize) if self._device_kind == "mps" else Clock()

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Return an autocast context if the precision asks for one, or else a context that does nothing."""
        if not self.precision.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self._device_kind, DTYPES[self.precision.compute])

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        if self.spec.mode == "training":  # autocast covers only the forward pass there
            yield
        else:
            with torch.inference_mode(), self.autocast():
                yield

    def observe(self, model: Any, step: Callable[[], object]) -> Ran:
        if hasattr(model, "get_providers"):
            return super().observe(model, step)
        # Compiled code cannot be observed, so the eager code that it was compiled from is observed instead.
        with torch.compiler.set_stance("force_eager"), WorkCounter(self._device_kind) as counter:
            output = step()
        if not counter.multiply_adds and find_onnx_session(model):  # torch only converts the inputs or outputs
            return super().observe(model, step)
        ran = counter.ran()
        if not find_onnx_session(model):
            is_fused = _has_compiled() or self.spec.variant == "aot"
            self.observed_work = counter.fused_work(output) if is_fused else counter.work()
        ran.hub_kernels = _hub_kernels()
        if self.spec.mode == "training":
            ran.training_operators = None
        if ran.evidence and _has_compiled():
            ran.evidence = "configured"
        return ran

    def profile(self, model: Any, inputs: Any, step: Callable[[], object], trace: Path | None) -> Profile:
        clock = self.clock(events=False)
        times, counts = operator_times(step, self._device_kind == "cuda", trace)
        call_ms = median_ms(clock, step)
        profile = Profile(
            operators=operator_rows(times, counts, call_ms), compute_ms=call_ms, copy_in_ms=0, copy_out_ms=0
        )
        # Compiled code has no modules left to time, and hooks see only the forward pass of a training step.
        if not _has_compiled() and self.spec.mode != "training":
            profile.layers = layer_rows(layer_times(model, step, self._device_kind), call_ms)
        if self._device_kind != "cpu":
            input_tensors, output_tensors = (
                [t for t in leaves(side) if isinstance(t, torch.Tensor)] for side in (inputs, step())
            )
            on_host = [tensor.cpu() for tensor in input_tensors]
            profile.copy_in_ms = median_ms(clock, lambda: [tensor.to(self.device) for tensor in on_host])
            profile.copy_out_ms = median_ms(clock, lambda: [tensor.cpu() for tensor in output_tensors])
        return profile

    def size(self, model: Any) -> dict[str, float]:
        parts = getattr(model, "components", None)  # a diffusers pipeline
        candidates = parts.values() if isinstance(parts, dict) else [model]
        whole = torch.nn.ModuleList(part for part in candidates if isinstance(part, torch.nn.Module))
        # Packed int8 weights are only in the state dict. Tied weights appear in it twice, and are counted once.
        modules: list[Any] = list(whole.modules())
        quantized_rnn_weights = [module.get_weight() for module in modules if hasattr(module, "_all_weight_values")]
        state = leaves([whole.state_dict(), quantized_rnn_weights])
        stored = [part for leaf in state if isinstance(leaf, torch.Tensor) for part in stored_parts(leaf)]
        tensors = {tensor.data_ptr() or id(tensor): tensor for tensor in stored}.values()
        quantized_count = sum(tensor.numel() for tensor in tensors if tensor.is_quantized)
        sizes = {
            "parameters": sum(parameter.numel() for parameter in whole.parameters()) + quantized_count,
            "weights_gb": sum(tensor.numel() * tensor.element_size() for tensor in tensors) / GB,
        }
        return {name: size for name, size in sizes.items() if size}

    def reset_peak(self) -> None:
        """Reset the peak, and return to the driver the blocks that the checks left in the allocator's cache."""
        if self._device_kind == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        elif self._device_kind == "mps":
            torch.mps.empty_cache()

    def memory(self) -> dict[str, float]:
        if self._device_kind == "cuda":
            return {"peak_allocator_memory_gb": (torch.cuda.max_memory_allocated() + _cuda_graph_pool_bytes()) / GB}
        if self._device_kind == "mps":
            return {"peak_device_memory_gb": torch.mps.driver_allocated_memory() / GB}
        return {}
