"""Counts the multiply-adds that PyTorch really executes, by type and by device, and the bytes that it moves."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from veribench.core.common.precision import NUMBER_TYPES, shares
from veribench.core.schema import Ran
from veribench.core.schema.profile import Work
from veribench.core.worker.arrays import leaves
from veribench.core.worker.gpu_properties import has_tf32

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

DTYPES = {name: getattr(torch, type_.torch_dtype) for name, type_ in NUMBER_TYPES.items() if type_.torch_dtype}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
TYPE_NAMES |= dict.fromkeys([torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2], "fp8")


def tf32_allowed(operation: str) -> bool:
    """Return whether PyTorch may round the fp32 operands of "conv" or "matmul" to TF32."""
    backends = torch.backends
    switch = getattr(backends.cudnn, "conv", None) if operation == "conv" else backends.cuda.matmul
    try:
        return bool(switch.fp32_precision == "tf32")  # type: ignore[union-attr]
    except AttributeError:  # before torch 2.9
        return bool(backends.cudnn.allow_tf32 if operation == "conv" else backends.cuda.matmul.allow_tf32)


def _attention_work(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> float:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _projected_attention_work(tokens: torch.Tensor, *_: Any) -> float:
    return tokens.numel() * (4 * tokens.size(-1) + 2 * (0 if tokens.is_nested else tokens.size(-2)))


def _recurrent_work(steps: torch.Tensor, input_weight: torch.Tensor, hidden_weight: torch.Tensor, *_: Any) -> float:
    return math.prod(steps.shape[:-1]) * (input_weight.numel() + hidden_weight.numel())


def _convolution_backward_work(
    gradient: torch.Tensor, inputs: torch.Tensor, filters: torch.Tensor, *rest: Any
) -> float:
    """Return the multiply-adds of the wanted gradients. That of the inputs and that of the filters each take a pass."""
    is_transposed, _, _, wanted = rest[-4:]
    return (inputs if is_transposed else gradient).numel() * math.prod(filters.shape[1:]) * sum(wanted[:2])


# Operators that torch's FLOP counter misses or gets wrong, each with a function that gives its multiply-adds.
OWN_COUNTS: dict[str, Callable[..., float]] = {
    "convolution_backward": _convolution_backward_work,  # torch's count ignores the groups
    "_scaled_dot_product_flash_attention_for_cpu": _attention_work,
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, *args: 2.5 * _attention_work(*args),
    "_scaled_dot_product_attention_math_for_mps": _attention_work,
    "_native_multi_head_attention": _projected_attention_work,
    "_transformer_encoder_layer_fwd": lambda *args: (
        _projected_attention_work(*args) + 2 * args[0].numel() * args[14].shape[0]
    ),
    "mkldnn_rnn_layer": _recurrent_work,
    "_int_mm": lambda left, right: left.numel() * right.shape[1],
    **dict.fromkeys(
        ["_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"],
        lambda inputs, weights, group_size, scales: inputs.numel() * scales.shape[1],
    ),
    "_weight_int8pack_mm": lambda inputs, weights, scales: inputs.numel() * len(weights),
    # Each row goes through one of the experts.
    **dict.fromkeys(["_grouped_mm", "grouped_mm_fallback"], lambda rows, experts, *_: rows.numel() * experts.shape[-1]),
    "mv": lambda matrix, vector: matrix.numel(),
    **dict.fromkeys(["addmv", "addmv_"], lambda bias, matrix, vector: matrix.numel()),
    **dict.fromkeys(["addmm_", "baddbmm_"], lambda bias, left, right: left.numel() * right.shape[-1]),
    "dot": lambda left, right: left.numel(),
}
# Any of these that is not counted above multiplies, so a call that runs it has more work than we can tell.
UNCOUNTED_OPERATORS = re.compile(
    r"fft|cdist|rnn|lstm|gru|mm_?$|matmul|trilinear|^(mkldnn_)?linear|conv(?!ert)|sparse|attention"
    r"|linalg(?!_vector_norm|_cross)"
)
KNOWN_NAMESPACES = ("aten", "prims", "quantized", "quantized_decomposed", "torchvision", "profiler", "torchao")
LOOKUPS = ("embedding", "index", "index_select", "gather")  # They read only as much of a table as they return.
PARTIAL_WRITES = ("index_copy_", "index_put_", "scatter_", "index_add_")  # They touch only a part of the first tensor.


def stored_parts(tensor: Any) -> list[torch.Tensor]:
    """Return the plain tensors that hold a tensor's data. One of torchao's has the shape and type of the original."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in stored_parts(getattr(tensor, name))]


def _size_bytes(tensor: torch.Tensor) -> int:
    """Return the bytes that reading a tensor touches. A broadcast axis is stored only once."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.numel() * tensor.element_size()
    return (
        math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        * tensor.element_size()
    )


def _moved_bytes(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """Return the bytes that one operator reads and writes."""
    if "empty" in name or name == "_unsafe_view":
        return 0
    if name in LOOKUPS:
        return 2 * sum(map(_size_bytes, outputs))
    if name.startswith("_embedding_bag") and "backward" not in name:
        table, rows = inputs[:2]
        return rows.numel() * _size_bytes(table) // len(table) + _size_bytes(outputs[0])
    if name in PARTIAL_WRITES or name == "copy_":
        return 2 * sum(map(_size_bytes, inputs[1:]))
    return sum(map(_size_bytes, [*inputs, *outputs]))


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _quantized_recurrent_weights(name: str, steps: torch.Tensor, state: torch.Tensor, output: torch.Tensor) -> int:
    """Return the number of weights in all the layers and directions of a quantized LSTM or GRU."""
    width, all_directions = state.shape[-1], output.shape[-1]
    layers = len(state) * width // all_directions
    inputs = steps.shape[-1] + (layers - 1) * all_directions + layers * width
    return (4 if name.endswith("lstm") else 3) * all_directions * inputs


def _is_training(func: Any, args: Any, kwargs: Any) -> bool:
    """Return whether this call applies dropout or batch normalization in training mode.

    An instance norm is also a batch norm in training mode, but it keeps no running statistics and does not count.
    """
    if not re.search("dropout|batch_norm|lstm|gru|rnn|attention", func.__name__):
        return False
    arguments = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    has_an_effect = arguments.get("p") or arguments.get("dropout") or arguments.get("running_mean") is not None
    return bool(arguments.get("dropout_p") or ((arguments.get("train") or arguments.get("training")) and has_an_effect))


class WorkCounter(TorchDispatchMode):
    """A context that counts the multiply-adds of the PyTorch operators run in it, by type and device.

    If a step does no multiply-adds at all, the floating-point elements that it touches are counted instead.
    """

    supports_higher_order_operators = True

    def __init__(self, device_kind: str = "cpu") -> None:
        super().__init__()
        self._requested_kind = device_kind
        self.multiply_adds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._elements: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._operators: defaultdict[str, float] = defaultdict(float)
        self._training_operators: dict[str, None] = {}
        self.moved_bytes = 0.0
        self._product_bytes = 0.0  # the part of those that operators with multiply-adds moved
        self._first_read_bytes = 0  # the largest input of the first operator, which is the model's own input
        self._is_countable = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or func.namespace == "prim":
            self._is_countable &= isinstance(func, torch._ops.OpOverload)  # Control flow hides what it runs.
            return func(*args, **kwargs)
        if _is_training(func, args, kwargs):
            self._training_operators["batch norm" if "batch_norm" in func.__name__ else "dropout"] = None
        if func.overloadpacket not in flop_registry:
            with self:  # in inference mode, operators such as `linear` arrive undecomposed
                output = func.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        output = func(*args, **kwargs)
        if not func.is_view:
            self._count(func, args, kwargs, output)
        return output

    def _count(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Add the work of one operator call to the totals."""
        inputs, outputs = _tensors(args), _tensors(output)
        if not (tensors := inputs + outputs):
            return
        first, name = tensors[0], func.overloadpacket.__name__
        # A copy between devices counts for the one under test.
        device = next((t.device for t in tensors if t.device.type == self._requested_kind), first.device)
        device_name = str(device) if device.type == "cuda" else device.type
        kind = TYPE_NAMES.get(first.dtype, str(first.dtype).removeprefix("torch."))
        if not self._operators:
            self._first_read_bytes = max(map(_size_bytes, inputs), default=0)
        self._operators[device_name] += 1
        self.moved_bytes += (moved := _moved_bytes(name, inputs, outputs))
        if first.is_floating_point():
            self._elements[kind, device_name] += first.numel()
        packed_bytes = 0  # of quantized weights, which are not among the operator's tensors
        if name in OWN_COUNTS:
            work = OWN_COUNTS[name](*args)
        elif func.overloadpacket in flop_registry:
            work = flop_registry[func.overloadpacket](*args, **kwargs, out_val=output) / 2
        elif name in ("quantized_lstm", "quantized_gru"):
            state = next(tensor for tensor in inputs[1:] if tensor.dim() == 3)
            weight_count = _quantized_recurrent_weights(name, first, state, outputs[0])
            work, kind = math.prod(first.shape[:-1]) * weight_count, "int8"
            packed_bytes = weight_count
        elif func.namespace == "quantized" and name.startswith(("linear", "conv")) and "pack" not in name:
            packed: Any = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            filters = packed.unpack()[0]
            work = (first if "transpose" in name else output).numel() * filters[0].numel()
            kind = "fp16" if "fp16" in name else "int8"
            packed_bytes = _size_bytes(filters)
        else:
            self._is_countable &= func.namespace in KNOWN_NAMESPACES and not UNCOUNTED_OPERATORS.search(name)
            return
        self.moved_bytes += packed_bytes
        self._product_bytes += moved + packed_bytes
        if name == "_int_mm":  # Its inputs may be unsigned.
            kind = "int8"
        if kind == "fp32" and _rounds_to_tf32(device, name):
            kind = "tf32"
        self.multiply_adds[kind, device_name] += work

    def work(self) -> Work | None:
        """Return the FLOPs and the bytes of all the operators so far, or None if some could not be counted."""
        if not (self._is_countable and self._operators):
            return None
        gflop: defaultdict[str, float] = defaultdict(float)
        for (kind, _), multiply_adds in self.multiply_adds.items():
            gflop[kind] += 2 * multiply_adds / 1e9
        return Work(gflop=gflop, gb=self.moved_bytes / 1e9, operators=round(sum(self._operators.values())))

    def fused_work(self, output: Any) -> Work | None:
        """Return the work of the same call once it is compiled, when elementwise operators are fused into others."""
        ends = self._first_read_bytes + sum(map(_size_bytes, _tensors(output)))
        work = self.work()
        return work and Work(gflop=work.gflop, gb=max(self._product_bytes, ends) / 1e9, operators=work.operators)

    def ran(self) -> Ran:
        """Return what the counts show: the main device, and the share of the work by precision and by device."""
        by_type: defaultdict[str, float] = defaultdict(float)
        by_device: defaultdict[str, float] = defaultdict(float)
        for (kind, device_name), amount in (self.multiply_adds or self._elements).items():
            by_type[kind] += amount
            by_device[device_name] += amount
        if not self._operators:
            return Ran()
        return Ran(
            device=next(iter(shares(by_device) or shares(self._operators) or {})),
            threads=torch.get_num_threads(),
            precision_shares=shares(by_type),
            device_shares=shares(self._operators),
            training_operators=list(self._training_operators) or None,
            # cuBLAS and cuDNN may decline the permission to use TF32, and do not report it.
            evidence="configured" if "tf32" in by_type else "observed",
        )


def _rounds_to_tf32(device: torch.device, operator: str) -> bool:
    if device.type != "cuda" or not tf32_allowed("conv" if "conv" in operator else "matmul"):
        return False
    return has_tf32(torch.cuda.get_device_properties(device))
