"""Counts the work of a GGUF language model from its tensors and its metadata, for llama.cpp and for Ollama."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

from veribench.core.schema import Ran
from veribench.core.schema.profile import Work

# The bits that one weight takes in each of GGML's types, with its share of the block's scales.
BITS = {
    "f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q6_k": 6.5625, "q5_1": 6, "q5_0": 5.5, "q5_k": 5.5, "q4_1": 5,
    "q4_0": 4.5, "q4_k": 4.5, "iq4_nl": 4.5, "iq4_xs": 4.25, "mxfp4": 4.25, "q3_k": 3.4375, "iq3_s": 3.4375,
    "iq3_xxs": 3.0625, "q2_k": 2.625, "iq2_s": 2.5625, "iq2_xs": 2.3125, "iq2_xxs": 2.0625,
    "iq1_m": 1.75, "iq1_s": 1.5625,
}  # fmt: skip
# A model with any of these in its metadata keeps less than a key and a value for every token in every layer.
SMALLER_CACHE = re.compile(r"sliding_window|kv_lora_rank|ssm\.|shared_kv|wkv|shortconv")
# Attention that cannot be counted exactly is taken at its largest, but only while that is this share of the work.
NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True)
class GgufSizes:
    """What one token takes of a model. Of a mixture, only the active experts count."""

    block_weights: float  # multiplied for every token
    output_weights: float  # multiplied only for a token that is generated
    weight_bytes: float
    attention_width: float  # multiply-adds for each earlier token, over all the layers
    cache_values: tuple[float, float]  # keys and values for each token, over all the layers
    has_full_attention: bool
    is_mixture: bool

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, str, Sequence[int]]], metadata: Mapping[str, Any]) -> Self | None:
        """Return the sizes from each tensor's name, type and shape, or None if the model cannot be counted."""
        prefix = f"{metadata.get('general.architecture')}."
        facts = {name.removeprefix(prefix): value for name, value in metadata.items() if name.startswith(prefix)}
        matrices = {name: (kind.lower(), prod(shape)) for name, kind, shape in tensors if len(shape) > 1}
        output = matrices.get("output.weight") or matrices.get("token_embd.weight")
        # A layer that only drafts tokens does not run otherwise.
        unused = tuple(name.partition("nextn.")[0] for name in matrices if ".nextn." in name)
        blocks = {
            name: matrix for name, matrix in matrices.items() if name.startswith("blk.") and not name.startswith(unused)
        }
        heads, layers, width = (facts.get(name) for name in ("attention.head_count", "block_count", "embedding_length"))
        is_mixture = any("_exps" in name for name in blocks)
        has_expert_counts = facts.get("expert_used_count") and facts.get("expert_count")
        if not (output and blocks and layers and width and isinstance(heads, int) and heads):
            return None
        if any(kind not in BITS for kind, _ in [output, *blocks.values()]) or (is_mixture and not has_expert_counts):
            return None
        active = facts["expert_used_count"] / facts["expert_count"] if is_mixture else 1
        used = [(kind, size * (active if "_exps" in name else 1)) for name, (kind, size) in blocks.items()]
        key, value = (facts.get(f"attention.{name}_length") or width / heads for name in ("key", "value"))
        cache_heads = facts.get("attention.head_count_kv", heads)
        is_uniform = isinstance(cache_heads, int)
        cached = layers * (cache_heads if is_uniform else heads)
        return cls(
            block_weights=sum(size for _, size in used),
            output_weights=output[1],
            weight_bytes=sum(size * BITS[kind] / 8 for kind, size in [output, *used]),
            attention_width=layers * heads * (key + value),
            cache_values=(cached * key, cached * value),
            has_full_attention=is_uniform and not any(map(SMALLER_CACHE.search, facts)),
            is_mixture=is_mixture,
        )

    def work(self, ran: Ran, batch_size: int, prompt_tokens: int, reply_tokens: int) -> list[Work]:
        """Return the work of the prefill, and of a decode step in the middle of the reply.

        Whatever cannot be counted is left out, such as the experts that the rows of a batch choose between them.
        """
        work, context, number_type = [], prompt_tokens + reply_tokens / 2, _compute_type(ran)
        attention_type = "fp32" if ran.device == "cpu" else "fp16"

        def gflop(products: float, attention: float) -> dict[str, float]:
            by_type = dict.fromkeys([number_type, attention_type], 0.0)
            by_type[number_type] += 2 * batch_size * products / 1e9
            by_type[attention_type] += 2 * batch_size * attention / 1e9
            return by_type

        products = prompt_tokens * self.block_weights + self.output_weights
        attention = self.attention_width * prompt_tokens**2  # The masked half counts too, as it does in PyTorch.
        if self.has_full_attention or attention <= NEGLIGIBLE_SHARE * products:
            work.append(Work(phase="prefill", gflop=gflop(products, attention)))
        key_type, _, value_type = (ran.kv_cache or "f16").partition("/")
        bits = [BITS.get(kind, 16) for kind in (key_type, value_type or key_type)]
        cache_bytes = batch_size * context * sum(map(prod, zip(self.cache_values, bits, strict=True))) / 8
        is_cache_known = (
            self.has_full_attention and ran.kv_cache
        ) or cache_bytes <= NEGLIGIBLE_SHARE * self.weight_bytes
        if is_cache_known and not (self.is_mixture and batch_size > 1):
            step = gflop(self.block_weights + self.output_weights, self.attention_width * context)
            work.append(Work(phase="decode", gflop=step, gb=(self.weight_bytes + cache_bytes) / 1e9))
        return work


def _compute_type(ran: Ran) -> str:
    """Return the type in which GGML multiplies these weights.

    It rounds the activations to int8 for quantized weights, except on Metal. An x86 CPU widens fp16 to fp32.
    """
    if ran.precision not in ("fp32", "fp16", "bf16"):
        return "fp16" if ran.device == "mps" else "int8"
    return ran.precision
