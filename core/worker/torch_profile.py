"""Times a PyTorch call by operator, with torch's profiler, and by layer, with hooks on its modules."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from veribench.core.schema.profile import TOP_LEVEL, UNATTRIBUTED
from veribench.core.worker.profiling import median_by_name, profiled_calls, with_remainder

import torch
from torch.nn.modules import module as torch_modules


def operator_times(
    step: Callable[[], object], on_cuda: bool, trace: Path | None
) -> tuple[dict[str, float], dict[str, int]]:
    """Return each operator's median milliseconds in a call, and how often a call runs it. Save one call's trace."""
    activity, calls = torch.profiler.ProfilerActivity, []
    for _ in profiled_calls():
        with torch.profiler.profile(
            activities=[activity.CPU, activity.CUDA] if on_cuda else [activity.CPU]
        ) as profiler:
            call_ms = _timed(step, on_cuda)
        # On a GPU the kernels count; the operators that launch them would count their time again.
        events = [e for e in profiler.key_averages() if not on_cuda or e.device_type != torch.autograd.DeviceType.CPU]
        times = [(e.key, (e.self_device_time_total if on_cuda else e.self_cpu_time_total) / 1000) for e in events]
        calls.append(with_remainder(times, call_ms))
    if trace:
        profiler.export_chrome_trace(str(trace))
    return median_by_name(calls), {event.key: event.count for event in events}


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    """Return the modules that a model is or directly holds, such as the parts of a pipeline, by name."""
    if isinstance(model, torch.nn.Module):
        return {"": model}
    parts = dict(enumerate(model)) if isinstance(model, list | tuple) else getattr(model, "components", model)
    parts = parts if isinstance(parts, dict) else getattr(model, "__dict__", {})
    return {str(name): part for name, part in parts.items() if isinstance(part, torch.nn.Module)}


def _layer_names(model: Any) -> dict[int, str]:
    """Return the name of each module by its id. A module inside our wrapper is named as in the user's own model."""
    wrapped = getattr(type(model), "WRAPPED_ATTRIBUTE", None)
    names = {}
    for prefix, part in modules_of(model).items():
        for name, layer in part.named_modules(prefix=prefix):
            first, _, rest = name.partition(".")
            own_name = rest if first == wrapped else ""
            names[id(layer)] = (own_name if wrapped else name) or TOP_LEVEL
    return names


def layer_times(model: Any, step: Callable[[], object], device_kind: str) -> dict[str, float]:
    """Return each layer's own median milliseconds in a call, in the order in which the layers finish."""
    names = _layer_names(model)
    running: list[str] = []
    marks: list[tuple[str | None, Any]] = []  # each moment, with the layer that ran until then
    finished: dict[str, None] = {}

    def mark() -> None:
        marks.append((running[-1] if running else None, _now(device_kind)))

    def enter(layer: Any, *_: Any) -> None:
        if id(layer) in names:
            mark()
            running.append(names[id(layer)])

    def leave(layer: Any, *_: Any) -> None:
        if id(layer) in names:
            mark()
            finished[running.pop()] = None

    calls = []
    # Hooks on the modules themselves would turn off the fused path of torch's transformer layers.
    with torch_modules.register_module_forward_pre_hook(enter), torch_modules.register_module_forward_hook(leave):
        for _ in profiled_calls():
            marks.clear()
            call_ms = _timed(step, device_kind == "cuda")
            spans = itertools.pairwise(marks)
            calls.append(
                with_remainder([(name, _elapsed_ms(start, end)) for (_, start), (name, end) in spans if name], call_ms)
            )
    times = median_by_name(calls)
    return {name: times[name] for name in (*finished, UNATTRIBUTED)}


def _timed(step: Callable[[], object], on_cuda: bool) -> float:
    started = time.perf_counter()
    step()
    if on_cuda:
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started)


def _now(device_kind: str) -> Any:
    """Return the present moment: an event on a CUDA device, and otherwise the host's clock."""
    if device_kind == "cuda":
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
    if device_kind == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


def _elapsed_ms(start: Any, end: Any) -> float:
    return 1000 * (end - start) if isinstance(start, float) else float(start.elapsed_time(end))
