"""Counts the work of a transformers language model: its prefill, and the weights and cache that a decode step reads."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from veribench.core.schema.profile import Work
from veribench.core.worker.arrays import leaves
from veribench.core.worker.torch_counter import WorkCounter, stored_parts

import torch


def count_generation(
    model: Any, generate_two_tokens: Callable[[], object], device_kind: str, batch_size: int, reply_tokens: int
) -> list[Work]:
    """Return the work of the prefill, and of a decode step in the middle of the reply, if they can be counted."""
    counter, called = WorkCounter(device_kind), dict[torch.nn.Module, None]()
    steps: list[tuple[Work | None, int, list[torch.nn.Module]]] = []  # the work so far, the cache, and what ran

    def note(module: torch.nn.Module, _: Any, output: Any) -> None:
        called[module] = None
        if module is model:
            steps.append((copy.deepcopy(counter.work()), _cache_bytes(output.get("past_key_values")), list(called)))
            called.clear()

    with torch.compiler.set_stance("force_eager"), torch.nn.modules.module.register_module_forward_hook(note), counter:
        generate_two_tokens()
    if len(steps) < 2:
        return []
    (prefill, cache_before, _), (both, cache_after, modules) = steps[:2]
    if not (prefill and both):
        return []
    work = [Work(phase="prefill", gflop=prefill.gflop, operators=prefill.operators)]
    weight_bytes = _weight_bytes(modules, model.config.get_text_config(), batch_size)
    if weight_bytes and cache_after:
        cache_bytes = cache_before + (cache_after - cache_before) * reply_tokens / 2
        step = {name: gflop - prefill.gflop.get(name, 0) for name, gflop in both.gflop.items()}
        operators = (both.operators or 0) - (prefill.operators or 0)
        work.append(Work(phase="decode", gflop=step, gb=(weight_bytes + cache_bytes) / 1e9, operators=operators))
    return work


def _cache_bytes(cache: Any) -> int:
    """Return the size of the tensors in a key-value cache, which for an encoder-decoder model has two parts."""

    def tensors(part: Any) -> Iterator[torch.Tensor]:
        for layer in getattr(part, "layers", ()):
            yield from (leaf for leaf in leaves(vars(layer)) if isinstance(leaf, torch.Tensor))

    parts = [cache, *(getattr(cache, f"{name}_attention_cache", None) for name in ("self", "cross"))]
    return sum(tensor.nbytes for part in parts for tensor in tensors(part))


def _weight_bytes(modules: list[torch.nn.Module], config: Any, batch_size: int) -> float | None:
    """Return the bytes of the weights that these modules multiply, or None if a mixture's active experts are unknown.

    An embedding is only looked up. Experts that share one module have a first axis with a row for each.
    """
    active, total = getattr(config, "num_experts_per_tok", None), 0.0
    for module in (module for module in modules if not isinstance(module, torch.nn.Embedding)):
        for weight in module.parameters(recurse=False):
            size = sum(part.nbytes for part in stored_parts(weight))
            if "experts" not in type(module).__name__.lower():
                total += size
            elif active and batch_size == 1:
                total += size * active / len(weight)
            else:
                return None
    return total
