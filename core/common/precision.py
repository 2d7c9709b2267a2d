"""Declares every precision that --precision takes, and the number types that they are made of.

Shared code asks these tables what a precision needs. docs/development.md says how to add one.
"""

from collections.abc import Mapping
from typing import NamedTuple

from veribench.core.common.errors import UsageError
from veribench.core.common.notices import WarningKind


class NumberType(NamedTuple):
    """A type that weights are stored in or that arithmetic is done in, and the hardware that it needs."""

    torch_dtype: str | None  # its name in torch, if a module can be cast to it
    size_bytes: int
    cpu_instructions: frozenset[str] = frozenset()  # a CPU that has none of these must emulate the type
    is_gpu_feature: bool = False  # a GPU has it only if it is among that GPU's `precisions`
    cpu_refusal: str | None = None  # why no CPU can compute in it


NUMBER_TYPES = {
    "fp64": NumberType("float64", 8),
    "fp32": NumberType("float32", 4, is_gpu_feature=True),
    "tf32": NumberType(
        None, 4, is_gpu_feature=True, cpu_refusal="tf32 needs an NVIDIA GPU from Ampere on, or an AMD MI300"
    ),
    "fp16": NumberType("float16", 2, frozenset({"avx512_fp16", "amx_fp16", "asimdhp"}), is_gpu_feature=True),
    "bf16": NumberType("bfloat16", 2, frozenset({"avx512_bf16", "amx_bf16", "bf16"}), is_gpu_feature=True),
    "int8": NumberType(None, 1),
}


class Precision(NamedTuple):
    """One value of --precision. `storage` and `compute` are keys of NUMBER_TYPES."""

    storage: str  # the type that the model and its inputs are loaded in, before any quantizing
    compute: str  # the type that should do the multiply-adds
    parity_bound: float  # the largest relative error that its outputs may have, against the original model's
    # A cast cannot make it, so each runtime needs a function that converts the model. The result is another model,
    # which is exported only after its quality has been scored on the user's data.
    is_quantized: bool = False
    needs_calibration: bool = False  # the conversion learns the ranges of activations from sample inputs
    scales_per_batch: bool = False  # scales are found at run time, so the rows of a batch change each other's answers

    @property
    def autocast(self) -> bool:
        """Return whether fp32 weights compute in half precision, as they do under `torch.autocast`."""
        return self.storage == "fp32" and self.compute in ("fp16", "bf16")


PRECISIONS = {
    "fp32": Precision("fp32", "fp32", 0.001),
    "tf32": Precision("fp32", "tf32", 0.02),
    "fp16": Precision("fp16", "fp16", 0.02),
    "bf16": Precision("bf16", "bf16", 0.1),
    "mixed": Precision("fp32", "fp16", 0.02),
    "mixed_bf16": Precision("fp32", "bf16", 0.1),
    "int8": Precision("fp32", "int8", 0.25, is_quantized=True, needs_calibration=True),
    "int8_dynamic": Precision("fp32", "int8", 0.25, is_quantized=True, scales_per_batch=True),
}


def precision_named(name: str, mode: str = "inference") -> Precision:
    """Return the precision of that name. In training, half precision means fp32 weights under autocast.

    A name that is not declared, such as `native` or a GGUF file's `q4_0`, belongs to a model that runs as it was given.
    It needs no conversion and no special hardware, so it gets the entry of fp32.
    """
    precision = PRECISIONS.get(name, PRECISIONS["fp32"])
    for number_type in {precision.storage, precision.compute} - NUMBER_TYPES.keys():
        raise UsageError(f"the precision {name} uses {number_type}. Add that to NUMBER_TYPES in {__name__}.")
    is_half = NUMBER_TYPES[precision.storage].size_bytes < 4
    return precision._replace(storage="fp32") if mode == "training" and is_half else precision


def torch_dtype_code(number_type: str) -> str:
    """Return the Python expression for a number type's torch dtype, for the code in an export."""
    return f"torch.{NUMBER_TYPES[number_type].torch_dtype}"


def shares(counts: Mapping[str, float]) -> dict[str, float] | None:
    """Return the counts as fractions of their sum, largest first, or None if they are all zero."""
    total = sum(counts.values())
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return {name: float(f"{count / total:.6g}") for name, count in ranked if count} or None


def label_that_ran(requested: str, mode: str, by_type: dict[str, float]) -> tuple[str, str | None]:
    """Return the precision to report for a cell, and a warning if that is not the one requested.

    `by_type` is each number type's share of the multiply-adds. The requested label stands if its type did half of them.
    """
    most = max(by_type, key=lambda name: by_type[name])
    if requested not in PRECISIONS:
        return most, None
    wanted = precision_named(requested, mode)
    share = by_type.get(wanted.compute, 0.0)
    if share < 0.5:
        return most, WarningKind.PRECISION_MISMATCH.message(
            f"asked for {requested}, but {wanted.compute} did {share * 100:.2g}% of the "
            f"multiply-adds; this is a figure for {most}"
        )
    return (f"amp_{wanted.compute}" if mode == "training" and wanted.autocast else requested), None
