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
    size_bytes: float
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
    "int4": NumberType(None, 0.5),
    "fp8": NumberType(
        None, 1, cpu_refusal="fp8 needs an NVIDIA GPU of compute capability 8.9 or more, or an AMD MI300"
    ),
}


class Precision(NamedTuple):
    """One value of --precision. `storage`, `compute` and `llm_weights` are keys of NUMBER_TYPES."""

    storage: str  # the type that the model and its inputs are loaded in, before any quantizing
    compute: str  # the type that should do the multiply-adds
    parity_bound: float  # the largest relative error that its outputs may have, against the original model's
    # A cast cannot make it, so each runtime needs a function that converts the model. The result is another model,
    # which is exported only after its quality has been scored on the user's data.
    is_quantized: bool = False
    needs_calibration: bool = False  # the conversion learns the ranges of activations from sample inputs
    scales_per_batch: bool = False  # scales are found at run time, so the rows of a batch change each other's answers
    llm_weights: str | None = None  # the type that torchao gives a language model's weights, if it makes this precision
    is_gguf: bool = False  # llama-quantize makes it from a GGUF file
    only_for_llms: bool = False

    @property
    def autocast(self) -> bool:
        """Return whether fp32 weights compute in half precision, as they do under `torch.autocast`."""
        return self.storage == "fp32" and self.compute in ("fp16", "bf16")


# llama-quantize's types, without those that need an importance matrix.
GGUF_TYPES = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"),
)
PRECISIONS = {
    "fp32": Precision("fp32", "fp32", 0.001),
    "tf32": Precision("fp32", "tf32", 0.02),
    "fp16": Precision("fp16", "fp16", 0.02),
    "bf16": Precision("bf16", "bf16", 0.1),
    "mixed": Precision("fp32", "fp16", 0.02),
    "mixed_bf16": Precision("fp32", "bf16", 0.1),
    "int8": Precision("fp32", "int8", 0.25, is_quantized=True, needs_calibration=True),
    "int8_dynamic": Precision("fp32", "int8", 0.25, is_quantized=True, scales_per_batch=True, llm_weights="int8"),
    "int8_weights": Precision("fp32", "fp32", 0.25, is_quantized=True, llm_weights="int8", only_for_llms=True),
    "int4_weights": Precision("bf16", "bf16", 0.25, is_quantized=True, llm_weights="int4", only_for_llms=True),
    "fp8": Precision("bf16", "fp8", 0.25, is_quantized=True, llm_weights="fp8", only_for_llms=True),
    **dict.fromkeys(GGUF_TYPES, Precision("fp32", "fp32", 0.25, is_quantized=True, is_gguf=True, only_for_llms=True)),
}


def precision_named(name: str, mode: str = "inference") -> Precision:
    """Return the precision of that name. In training, half precision means fp32 weights under autocast.

    A name that is not declared, such as `native` or a file's `fp64`, belongs to a model that runs as it was given.
    It needs no conversion and no special hardware, so it gets the entry of fp32.
    """
    precision = PRECISIONS.get(name, PRECISIONS["fp32"])
    for number_type in {precision.storage, precision.compute} - NUMBER_TYPES.keys():
        raise UsageError(f"the precision {name} uses {number_type}. Add that to NUMBER_TYPES in {__name__}.")
    is_half = NUMBER_TYPES[precision.storage].size_bytes < 4
    return precision._replace(storage="fp32") if mode == "training" and is_half else precision


def for_llm_on_gpu(precision: Precision) -> Precision:
    """Return the precision as a language model has it on a GPU, where whatever is not quantized is in bf16."""
    if not precision.llm_weights:
        return precision
    return precision._replace(storage="bf16", compute="bf16" if precision.compute == "fp32" else precision.compute)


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
    if wanted.only_for_llms and wanted.compute == wanted.storage:
        detail = f"asked for {requested}, which the multiply-adds cannot confirm; they ran in {most}"
        return most, WarningKind.PRECISION_MISMATCH.message(detail)
    share = by_type.get(wanted.compute, 0.0)
    if share < 0.5:
        return most, WarningKind.PRECISION_MISMATCH.message(
            f"asked for {requested}, but {wanted.compute} did {share * 100:.2g}% of the "
            f"multiply-adds; this is a figure for {most}"
        )
    return (f"amp_{wanted.compute}" if mode == "training" and wanted.autocast else requested), None
