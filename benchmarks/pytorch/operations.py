"""The operations that the kernels workload times, their sizes, and how each one's right answer is computed in fp64."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from veribench.core.common.errors import Skip
from veribench.core.harness import Shape

import torch
from torch import Tensor
from torch.nn import functional

CHECKED_ROWS = 64
ROW_LENGTH = 4096
# The rows of a large tensor, which is far larger than any cache: 1 GB and 256 MB in fp32.
LARGE_TENSOR_ROWS = {"gpu": 2**28 // ROW_LENGTH, "cpu": 2**26 // ROW_LENGTH}
# M, N, K. The last has the few rows of an LLM that is decoding.
GEMMS = {
    "gpu": [(1024, 1024, 1024), (4096, 4096, 4096), (8192, 8192, 8192), (16, 4096, 4096)],
    "cpu": [(256, 256, 256), (512, 512, 512), (1024, 1024, 1024), (16, 1024, 1024)],
}
DECODING_MATRICES = 16  # used in turn, as an LLM's layers are. A single one would stay in a large GPU's cache
# Input channels, output channels, image side and kernel side, as in ResNet-50.
CONVOLUTIONS = [(64, 64, 56, 3), (256, 256, 14, 3), (256, 1024, 14, 1)]
CONVOLUTION_BATCH = {"gpu": 64, "cpu": 4}


@dataclass(frozen=True)
class Operation:
    """One call to time, with its operands bound, and a way to get its right answer."""

    call: Callable[[], Tensor]
    exact: Callable[[], Tensor]  # returns the rows of the right answer that are checked, in fp64


def sample_rows(tensor: Tensor, count: int = CHECKED_ROWS) -> Tensor:
    """Return evenly spaced rows of the tensor, in fp64 on the CPU. Checking all the rows would take minutes."""
    if tensor.dim() == 0:
        return tensor.cpu().double()
    count = min(len(tensor), 2 if tensor.dim() == 4 else count)
    rows = torch.linspace(0, len(tensor) - 1, count, dtype=torch.float64).round().long()
    return tensor[rows.to(tensor.device)].cpu().double()


def peer_device(device: torch.device, index: int) -> str:
    """Return the name of the GPU with this index. Raise Skip unless `device` can copy to it directly."""
    if index == device.index or index >= torch.cuda.device_count():
        raise Skip(f"--peer {index} names no second GPU here")
    if not torch.cuda.can_device_access_peer(device, index):
        raise Skip(f"{device} has no peer access to cuda:{index}, so a copy would go through the host")
    return f"cuda:{index}"


class Operations:
    """Makes the shapes to time. Each public method is one group of operations, and is named as in the registry."""

    def __init__(self, device: torch.device, dtype: torch.dtype, peer: int | None = None) -> None:
        """`peer` is the index of a second GPU, for timing a transfer to it."""
        self._peer = peer
        self._device = device
        self._size_class = "cpu" if device.type == "cpu" else "gpu"
        # Random, since zeros draw less power and so run at higher clocks.
        self._random = partial(torch.randn, device=device, dtype=dtype)
        self._empty = partial(torch.empty, device=device, dtype=dtype)

    def gemm_ops(self) -> Iterator[Shape]:
        """Yield matrix multiplications: square ones, and one as thin as in an LLM's decoding."""
        for m, n, k in GEMMS[self._size_class]:
            a, b = self._random(m, k), self._random(k, n)
            call = partial(torch.mm, a, b, out=self._empty(m, n))
            if self._size_class == "gpu" and m < n:
                matrices = itertools.cycle([b, *(b.clone() for _ in range(DECODING_MATRICES - 1))])
                call = partial(lambda a, cycle, out: torch.mm(a, next(cycle), out=out), a, matrices, self._empty(m, n))
            exact = partial(lambda a, b: sample_rows(a) @ b.cpu().double(), a, b)
            yield Shape(f"{m}x{n}x{k}", Operation(call, exact), flops=2 * m * n * k)

    def conv_ops(self) -> Iterator[Shape]:
        """Yield 2D convolutions of ResNet-50's sizes."""
        batch = CONVOLUTION_BATCH[self._size_class]
        for in_channels, out_channels, side, kernel in CONVOLUTIONS:
            images, filters = (
                self._random(batch, in_channels, side, side),
                self._random(out_channels, in_channels, kernel, kernel),
            )
            convolve = partial(functional.conv2d, padding=kernel // 2)
            exact = partial(lambda f, x, w: f(sample_rows(x), w.cpu().double()), convolve, images, filters)
            flops = 2 * batch * side * side * filters.numel()
            name = f"{batch}x{in_channels}x{side}x{side} to {out_channels}, {kernel}x{kernel}"
            yield Shape(name, Operation(partial(convolve, images, filters), exact), flops=flops)

    def memory_ops(self) -> Iterator[Shape]:
        """Yield a copy and a fill. On a GPU, also yield transfers to and from the host, and to any peer."""
        source, target = self._large_tensor(), self._empty(LARGE_TENSOR_ROWS[self._size_class], ROW_LENGTH)
        copied = partial(sample_rows, source)
        yield Shape("copy", Operation(partial(target.copy_, source), copied), bytes=2 * source.nbytes)
        filled = Operation(partial(target.fill_, 1.5), lambda: torch.full_like(copied(), 1.5))
        yield Shape("fill", filled, bytes=target.nbytes)
        if self._device.type == "cpu":
            return
        # A transfer's bytes cross the link once, and count once, as vendors quote them.
        host = source.cpu().pin_memory() if self._device.type == "cuda" else source.cpu()
        host_target = torch.empty_like(host, pin_memory=self._device.type == "cuda")
        routes = {"host to device": (host, target), "device to host": (source, host_target)}
        if self._peer is not None:
            routes["peer"] = source, torch.empty_like(source, device=peer_device(self._device, self._peer))
        for name, (origin, destination) in routes.items():
            call = partial(destination.copy_, origin, non_blocking=True)
            yield Shape(name, Operation(call, copied), bytes=source.nbytes)

    def elementwise_ops(self) -> Iterator[Shape]:
        """Yield addition, multiplication, sigmoid and tanh of large tensors."""
        # Results go to a third tensor, so the inputs stay as they are however often this is called.
        a, b, out = (
            self._large_tensor(),
            self._large_tensor(),
            self._empty(LARGE_TENSOR_ROWS[self._size_class], ROW_LENGTH),
        )
        for name, operands in {"add": [a, b], "mul": [a, b], "sigmoid": [a], "tanh": [a]}.items():
            yield self._rowwise_shape(name, getattr(torch, name), operands, out)

    def reduction_ops(self) -> Iterator[Shape]:
        """Yield the sum and the maximum of each row, and the mean of a whole tensor."""
        values = self._large_tensor().abs_()  # sums of both signs cancel, which leaves only rounding to check
        for name, function in {"row sum": partial(torch.sum, dim=1), "row max": partial(torch.amax, dim=1)}.items():
            yield self._rowwise_shape(name, function, [values], self._empty(len(values)))

        def mean() -> Tensor:
            total = sum(part.cpu().double().sum().item() for part in values.split(256))
            return torch.tensor(total / values.numel(), dtype=torch.float64)

        yield Shape("mean", Operation(values.mean, mean), bytes=values.nbytes)

    def _large_tensor(self) -> Tensor:
        return self._random(LARGE_TENSOR_ROWS[self._size_class], ROW_LENGTH)

    @staticmethod
    def _rowwise_shape(name: str, function: Callable[..., Tensor], operands: list[Tensor], out: Tensor) -> Shape:
        """Return the shape for a function that computes each row of `out` from the same row of its operands."""
        operation = Operation(partial(function, *operands, out=out), lambda: function(*map(sample_rows, operands)))
        return Shape(name, operation, bytes=sum(tensor.nbytes for tensor in [*operands, out]))
