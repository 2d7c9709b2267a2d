"""PyTorch's part in a round. It lives in the core because users' own scripts rely on it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Skip
from veribench.core.common.precision import meaning
from veribench.core.process.environment import thread_count
from veribench.core.schema import Profile, Ran, Spec
from veribench.core.worker.arrays import leaves
from veribench.core.worker.memory import GB
from veribench.core.worker.runtime import Clock, Runtime, SynchronisedClock, costliest, median_ms, session_in
from veribench.core.worker.torch_counter import DTYPES, WorkCounter, tf32_allowed

import torch


def prove_fork(device: str) -> None:
    """Hangs or raises in a child whose template had already started OpenMP or CUDA."""
    for where in {"cpu", device}:
        ones = torch.ones(256, 256, device=where)
        if (ones @ ones).exp2().isinf().sum().item() != ones.numel():
            raise RuntimeError(f"wrong arithmetic on {where}")


def set_tf32(allowed: bool) -> None:
    # The older flags also set the newer `fp32_precision` switches; setting only those breaks export.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed
    if (tf32_allowed("matmul"), tf32_allowed("conv")) != (allowed, allowed):
        raise Skip(f"PyTorch would not turn TF32 {'on' if allowed else 'off'}; unset any TF32 override variable")


def _held_by_graphs() -> int:
    """A CUDA graph keeps its working memory in a pool of its own, which counts as free between replays."""
    private = (each for each in torch.cuda.memory_snapshot() if any(each.get("segment_pool_id", ())))
    return sum(each["total_size"] - each["allocated_size"] for each in private)


def _hub_kernels() -> dict[str, str] | None:
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return {each.repo_info.repo_id: str(each.repo_info.revision) for each in loaded if each.repo_info} or None


class EventClock(Clock):
    """CUDA or HIP events on the current stream."""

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


class TorchRuntime(Runtime):
    trace_suffix = ".json"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.precision = meaning(spec.precision, spec.mode)
        self._kind = spec.device_kind
        torch.set_num_threads(thread_count(spec.threads))
        torch.manual_seed(0)
        if self._kind == "cuda":
            if spec.device_index >= torch.cuda.device_count():
                raise Skip(f"PyTorch {torch.__version__} sees no device {spec.device}")
            torch.cuda.set_device(spec.device_index)
            torch.backends.cudnn.benchmark = not torch.version.hip  # MIOpen would search for many minutes
            set_tf32(self.precision.compute == "tf32")
            torch.cuda.synchronize()  # starts the context here, outside the load time
        elif self._kind == "mps" and not torch.backends.mps.is_available():
            raise Skip(f"PyTorch {torch.__version__} sees no MPS device")

    @property
    def device(self) -> torch.device:
        return torch.device(self.spec.device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision.storage]

    def clock(self, events: bool) -> Clock:
        if self._kind == "cuda":
            return EventClock() if events else SynchronisedClock(torch.cuda.synchronize)
        return SynchronisedClock(torch.mps.synchronize) if self._kind == "mps" else Clock()

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if not self.precision.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self._kind, DTYPES[self.precision.compute])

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
        # Compiled code cannot be watched, so the eager code that it was made from stands in for it.
        with torch.compiler.set_stance("force_eager"), WorkCounter(self._kind) as counter:
            step()
        if not counter.multiply_adds and session_in(model):  # torch only handles what goes in or comes out
            return super().observe(model, step)
        ran = counter.ran()
        ran.hub_kernels = _hub_kernels()
        if self.spec.mode == "training":
            ran.training_operators = None
        if ran.evidence and torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            ran.evidence = "configured"
        return ran

    def profile(self, inputs: Any, step: Callable[[], object], trace: Path | None) -> Profile:
        on_cuda, clock, kinds = self._kind == "cuda", self.clock(events=False), torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if on_cuda else [kinds.CPU]) as profiler:
            output = step()
        if trace:
            profiler.export_chrome_trace(str(trace))
        # On a GPU the kernels count; the operators that launch them would count their time again.
        events = [e for e in profiler.key_averages() if not on_cuda or e.device_type != torch.autograd.DeviceType.CPU]
        calls = (
            (e.key, (e.self_device_time_total if on_cuda else e.self_cpu_time_total) / 1000, e.count) for e in events
        )
        found = Profile(operators=costliest(calls), compute_ms=median_ms(clock, step), copy_in_ms=0, copy_out_ms=0)
        if self._kind != "cpu":
            fed, results = ([t for t in leaves(side) if isinstance(t, torch.Tensor)] for side in (inputs, output))
            on_host = [tensor.cpu() for tensor in fed]
            found.copy_in_ms = median_ms(clock, lambda: [tensor.to(self.device) for tensor in on_host])
            found.copy_out_ms = median_ms(clock, lambda: [tensor.cpu() for tensor in results])
        return found

    def size(self, model: Any) -> dict[str, float]:
        parts = getattr(model, "components", None)  # a diffusers pipeline
        candidates = parts.values() if isinstance(parts, dict) else [model]
        whole = torch.nn.ModuleList(part for part in candidates if isinstance(part, torch.nn.Module))
        # The state, since packed int8 weights are no parameters. Tied weights appear in it twice.
        packed = [
            m.get_weight() for m in list[Any](whole.modules()) if hasattr(m, "_all_weight_values")
        ]  # quantized RNNs
        tensors = {
            t.data_ptr() or id(t): t for t in leaves([whole.state_dict(), packed]) if isinstance(t, torch.Tensor)
        }.values()
        sizes = {
            "parameters": sum(p.numel() for p in whole.parameters())
            + sum(t.numel() for t in tensors if t.is_quantized),
            "weights_gb": sum(tensor.numel() * tensor.element_size() for tensor in tensors) / GB,
        }
        return {name: size for name, size in sizes.items() if size}

    def reset_peak(self) -> None:
        """Also gives the blocks that the checks left cached back to the driver."""
        if self._kind == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        elif self._kind == "mps":
            torch.mps.empty_cache()

    def memory(self) -> dict[str, float]:
        if self._kind == "cuda":
            return {"peak_allocator_memory_gb": (torch.cuda.max_memory_allocated() + _held_by_graphs()) / GB}
        if self._kind == "mps":
            return {"peak_device_memory_gb": torch.mps.driver_allocated_memory() / GB}
        return {}
