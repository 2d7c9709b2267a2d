"""Measures a device's own ceilings with PyTorch: the rate of a large matrix product, and the bandwidth of memory."""

import contextlib
import time
import warnings
from collections.abc import Callable
from functools import partial

from veribench.core.common.errors import Skip
from veribench.core.schema.profile import Ceilings
from veribench.core.worker.monitor import is_cpu_busy, other_cpu_seconds
from veribench.core.worker.sensors import sensor_for
from veribench.core.worker.torch_runtime import set_tf32

import psutil
import torch

TRIES_S = 0.08  # Each kernel is called for this long, and its fastest call counts.
MIN_TRIES = 3
LONG_CALL_S = 0.003  # A matrix grows until its product takes this long, so that starting the call hardly counts.
SIZES = (256, 512, 1024, 2048, 4096, 8192)
BYTES_PER_THREAD = 32 << 20  # More threads come with more cache, and the buffer must be far larger than that.
MIN_BYTES, MAX_BYTES = 256 << 20, 2 << 30

Kernel = Callable[[], object]


def measure_ceilings(device_name: str, threads: int, cpu_types: list[str], gpu_locator: str | None) -> Ceilings:
    """Return the device's ceilings. `cpu_types` are the half precisions that the CPU has instructions for.

    The device `gpu` stands for the machine's only one. Raise Skip if there is not exactly one.
    """
    device = _find_device(device_name)
    torch.set_num_threads(threads)
    timer = partial(_best_seconds, device)
    started, other_cpu_before = time.perf_counter(), other_cpu_seconds()
    gflops: dict[str, float] = {}
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number_type, make_kernel in _products(device, cpu_types):
            # A library lacks some of the types on any one device.
            with contextlib.suppress(RuntimeError, AttributeError, Skip):
                gflops[number_type] = max(gflops.get(number_type, 0), _product_gflops(make_kernel, timer))
        gb_per_s = _bandwidth(device, threads, timer)
    seconds = time.perf_counter() - started
    if device.type == "cpu":
        was_busy = is_cpu_busy((other_cpu_seconds() - other_cpu_before) / seconds)
    else:
        was_busy = sensor_for(gpu_locator).busy_processes(seconds) > 1
    rounded = {number_type: float(f"{rate:.4g}") for number_type, rate in gflops.items()}
    return Ceilings(gflops=rounded, gb_per_s=float(f"{gb_per_s:.4g}"), was_busy=was_busy or None)


def _find_device(name: str) -> torch.device:
    if name != "gpu":
        return torch.device(name)
    if torch.backends.mps.is_available():
        return torch.device("mps")
    if torch.cuda.device_count() != 1:
        raise Skip("the server does not say which GPU it uses")
    return torch.device("cuda:0")


def _best_seconds(device: torch.device, kernel: Kernel, tries_s: float = TRIES_S) -> float:
    """Return the shortest time of several calls. The first, which prepares the kernel, is never the shortest."""
    times: list[float] = []
    while len(times) < MIN_TRIES or sum(times) < tries_s:
        started = time.perf_counter()
        kernel()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def _product_gflops(make_kernel: Callable[[int], Kernel], timer: Callable[..., float]) -> float:
    """Return the rate of a product of square matrices, at the first size that keeps the device busy."""
    for size in SIZES:
        kernel = make_kernel(size)
        if timer(kernel, 0) > LONG_CALL_S:
            break
    return 2 * size**3 / timer(kernel) / 1e9


def _products(device: torch.device, cpu_types: list[str]) -> list[tuple[str, Callable[[int], Kernel]]]:
    """Return each number type with a function that makes its kernel for a size. Some types have several libraries."""

    def matrix(size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        # Constant values would draw less power than real ones, and so let a GPU run at a higher clock.
        return torch.linspace(-4, 4, size * size, device=device).mul_(1e4).sin_().mul_(8).to(dtype).view(size, size)

    def plain(size: int, dtype: torch.dtype = torch.float32, tf32: bool = False) -> Kernel:
        if device.type == "cuda":
            set_tf32(tf32)
        values = matrix(size, dtype)
        return partial(torch.mm, values, values, out=torch.empty_like(values))

    def onednn(size: int) -> Kernel:  # On some processors it is twice as fast as the BLAS behind `mm`.
        values = matrix(size)
        weights = torch.ops.mkldnn._reorder_linear_weight(values, size)
        return partial(torch.ops.mkldnn._linear_pointwise, values, weights, None, "none", [], "")

    def integers(size: int) -> Kernel:
        values = matrix(size, torch.int8)
        return partial(torch._int_mm, values, values.t())

    def packed_integers(size: int) -> Kernel:  # Without VNNI, `_int_mm` has no fast kernel.
        values = matrix(size)
        weights = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(values, 1, 0, torch.qint8), None)
        return partial(torch.ops.quantized.linear, torch.quantize_per_tensor(values, 1, 8, torch.quint8), weights, 1, 0)

    def fp8(size: int) -> Kernel:
        values, scale = matrix(size, torch.float8_e4m3fn), torch.ones((), device=device)
        return partial(torch._scaled_mm, values, values.t(), scale, scale, out_dtype=torch.bfloat16)

    halves = {"fp16": partial(plain, dtype=torch.float16), "bf16": partial(plain, dtype=torch.bfloat16)}
    if device.type == "cpu":
        native = [(name, halves[name]) for name in cpu_types]
        return [("fp32", plain), ("fp32", onednn), ("int8", integers), ("int8", packed_integers), *native]
    on_cuda: list[tuple[str, Callable[[int], Kernel]]] = [
        ("tf32", partial(plain, tf32=True)),
        ("int8", integers),
        ("fp8", fp8),
    ]
    return [("fp32", plain), *halves.items(), *(on_cuda if device.type == "cuda" else [])]


def _bandwidth(device: torch.device, threads: int, timer: Callable[..., float]) -> float:
    """Return the best GB a second of reading a large buffer, of copying it, and of changing it in place."""
    if device.type == "cuda":
        size = min(MAX_BYTES // 2, torch.cuda.mem_get_info(device)[0] // 2)
    else:
        size = min(max(MIN_BYTES, threads * BYTES_PER_THREAD), MAX_BYTES, psutil.virtual_memory().available // 4)
    buffer = torch.ones(2, size // 8, device=device)
    first, second = buffer
    passes: list[tuple[int, Kernel]] = [
        (1, partial(torch.dot, first, second)),
        (1, partial(first.copy_, second)),
        (2, buffer.neg_),
    ]
    return max(count * buffer.nbytes / timer(kernel) / 1e9 for count, kernel in passes)
