"""PyTorch's part in a round. It lives in the core because users' own scripts rely on it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from veribench.core.environment import thread_count
from veribench.core.errors import Skip
from veribench.core.measure.clock import Clock, SynchronisedClock
from veribench.core.measure.memory import GB
from veribench.core.measure.runtime import Runtime
from veribench.core.measure.torch_work import DTYPES, WorkCounter, tf32_allowed
from veribench.core.precision import meaning
from veribench.core.schema import Ran, Spec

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
            torch.backends.cudnn.benchmark = True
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
        with WorkCounter(self._kind) as counter:
            step()
        return counter.ran()

    def size(self, model: Any) -> dict[str, float]:
        parts = getattr(model, "components", None)  # a diffusers pipeline
        candidates = parts.values() if isinstance(parts, dict) else [model]
        whole = torch.nn.ModuleList(part for part in candidates if isinstance(part, torch.nn.Module))
        tensors = list(itertools.chain(whole.parameters(), whole.buffers()))
        if not tensors:
            return {}
        return {
            "parameters": sum(parameter.numel() for parameter in whole.parameters()),
            "weights_gb": sum(tensor.numel() * tensor.element_size() for tensor in tensors) / GB,
        }

    def reset_peak(self) -> None:
        if self._kind == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def memory(self) -> dict[str, float]:
        if self._kind == "cuda":
            return {"peak_allocator_memory_gb": torch.cuda.max_memory_allocated() / GB}
        if self._kind == "mps":
            return {"peak_device_memory_gb": torch.mps.driver_allocated_memory() / GB}
        return {}
