"""Texts as rows of an exact length."""

from typing import Any

from veribench.benchmarks.tasks.state import Arrays
from veribench.core.errors import Skip

import numpy as np

INPUTS = ["input_ids", "attention_mask"]


def longest_input(tokenizer: Any, config: Any) -> int:
    return int(min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", tokenizer.model_max_length)))


def full_rows(tokenizer: Any, texts: list[str], length: int, most: int) -> Arrays:
    """The texts must be long enough. Real tokens all the way, because some runtimes skip padding and do less work."""
    if length > most:
        raise Skip(f"the model takes at most {most} tokens; give --seq_len {most} or less")
    tokens = tokenizer(texts, truncation=True, max_length=length, return_tensors="np", return_attention_mask=True)
    return {name: tokens[name].astype(np.int64) for name in INPUTS}
