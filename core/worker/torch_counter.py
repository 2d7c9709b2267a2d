"""Counts the multiply-adds that PyTorch really executes, by type and by device."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from veribench.core.common.precision import shares
from veribench.core.schema import Ran
from veribench.core.worker.arrays import leaves
from veribench.core.worker.gpu_properties import has_tf32
from veribench.core.worker.gpu_properties import locator as locator

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def tf32_allowed(operation: str) -> bool:
    """Whether `conv` or `matmul` may round fp32 operands to TF32."""
    backends = torch.backends
    switch = getattr(backends.cudnn, "conv", None) if operation == "conv" else backends.cuda.matmul
    try:
        return bool(switch.fp32_precision == "tf32")  # type: ignore[union-attr]
    except AttributeError:  # before torch 2.9
        return bool(backends.cudnn.allow_tf32 if operation == "conv" else backends.cuda.matmul.allow_tf32)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> float:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _projected_attention(tokens: torch.Tensor, *_: Any) -> float:
    return tokens.numel() * (4 * tokens.size(-1) + 2 * (0 if tokens.is_nested else tokens.size(-2)))


def _recurrent(steps: torch.Tensor, input_weight: torch.Tensor, hidden_weight: torch.Tensor, *_: Any) -> float:
    return math.prod(steps.shape[:-1]) * (input_weight.numel() + hidden_weight.numel())


# Fused operators that torch's FLOP counter passes over, with their multiply-adds.
FUSED: dict[str, Callable[..., float]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, *args: 2.5 * _attention(*args),
    "_scaled_dot_product_attention_math_for_mps": _attention,
    "_native_multi_head_attention": _projected_attention,
    "_transformer_encoder_layer_fwd": lambda *args: (
        _projected_attention(*args) + 2 * args[0].numel() * args[14].shape[0]
    ),
    "mkldnn_rnn_layer": _recurrent,
    "_int_mm": lambda left, right: left.numel() * right.shape[1],
    "mv": lambda matrix, vector: matrix.numel(),
}


def _quantized(packed: Any, output: torch.Tensor) -> float:
    """Each output of a quantized layer takes one multiply-add per weight of its filter."""
    return output.numel() * packed.unpack()[0][0].numel()


def _is_training(func: Any, args: Any, kwargs: Any) -> bool:
    """An instance norm is a batch norm in training too, but one that keeps no statistics."""
    if not re.search("dropout|batch_norm|lstm|gru|rnn|attention", func.__name__):
        return False
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    has_an_effect = given.get("p") or given.get("dropout") or given.get("running_mean") is not None
    return bool(given.get("dropout_p") or ((given.get("train") or given.get("training")) and has_an_effect))


class WorkCounter(TorchDispatchMode):
    """Where a step does no multiply-adds at all, the elements that it touches stand in for them."""

    supports_higher_order_operators = True

    def __init__(self, wanted_device_kind: str = "cpu") -> None:
        super().__init__()
        self._wanted = wanted_device_kind
        self.multiply_adds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._elements: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._operators: defaultdict[str, float] = defaultdict(float)
        self._training_operators: dict[str, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or func.namespace == "prim":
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
        tensors = [leaf for leaf in leaves([args, output]) if isinstance(leaf, torch.Tensor)]
        if not tensors:
            return
        first, name = tensors[0], func.overloadpacket.__name__
        # A copy between devices counts for the one under test.
        device = next((t.device for t in tensors if t.device.type == self._wanted), first.device)
        where = str(device) if device.type == "cuda" else device.type
        kind = TYPE_NAMES.get(first.dtype, str(first.dtype).removeprefix("torch."))
        self._operators[where] += 1
        if first.is_floating_point():
            self._elements[kind, where] += first.numel()
        if func.overloadpacket in flop_registry:
            work = flop_registry[func.overloadpacket](*args, **kwargs, out_val=output) / 2
        elif name in FUSED:
            work = FUSED[name](*args)
        elif name in ("quantized_lstm", "quantized_gru"):
            state = tensors[1]  # layers and directions, batch, width
            gates, width = 4 if name.endswith("lstm") else 3, state.shape[-1]
            work, kind = math.prod(first.shape[:-1]) * len(state) * gates * width * (first.shape[-1] + width), "int8"
        elif func.namespace == "quantized" and name.startswith(("linear", "conv")) and "pack" not in name:
            packed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            work, kind = _quantized(packed, output), "fp16" if "fp16" in name else "int8"
        else:
            return
        if kind == "fp32" and _rounds_to_tf32(device, name):
            kind = "tf32"
        self.multiply_adds[kind, where] += work

    def ran(self) -> Ran:
        by_type: defaultdict[str, float] = defaultdict(float)
        by_device: defaultdict[str, float] = defaultdict(float)
        for (kind, where), amount in (self.multiply_adds or self._elements).items():
            by_type[kind] += amount
            by_device[where] += amount
        if not self._operators:
            return Ran()
        return Ran(
            device=next(iter(shares(by_device) or shares(self._operators) or {})),
            threads=torch.get_num_threads(),
            precision_shares=shares(by_type),
            device_shares=shares(self._operators),
            training_operators=list(self._training_operators) or None,
            # cuBLAS and cuDNN may decline the permission to use TF32, and do not tell.
            evidence="configured" if "tf32" in by_type else "observed",
        )


def _rounds_to_tf32(device: torch.device, operator: str) -> bool:
    if device.type != "cuda" or not tf32_allowed("conv" if "conv" in operator else "matmul"):
        return False
    return has_tf32(torch.cuda.get_device_properties(device))
