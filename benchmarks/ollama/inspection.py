"""Reads what Ollama reports of a model: its tensor types, device, context length and speculative decoding."""

import re
from typing import Any

from veribench.benchmarks.base.text_harness import precision_from_tensors
from veribench.benchmarks.ollama.api import listed_name, models_at
from veribench.benchmarks.serving.client import Client
from veribench.core.common.precision import shares
from veribench.core.schema import Ran

DEFAULT_DRAFT_TOKENS = 4


def describe_loaded_model(
    client: Client, name: str, gpu: str = "gpu", description: dict[str, Any] | None = None
) -> Ran:
    """Return the precision and devices of a loaded model.

    `gpu` names its GPU, since Ollama does not say which it is. `description` is the reply of /api/show, if the
    caller has it.
    """
    description = description or client.json("/api/show", {"model": name})
    # `details.quantization_level` says F16 even of BF16 tensors.
    ran = precision_from_tensors((t["name"], t["type"], t["shape"]) for t in description.get("tensors") or [])
    ran.server = f"Ollama {client.json('/api/version').get('version')}"
    if loaded := models_at(client, "/api/ps").get(listed_name(name)):
        on_gpu = loaded.get("size_vram", 0)
        ran.device_shares = shares({gpu: on_gpu, "cpu": loaded["size"] - on_gpu})
        ran.device = next(iter(ran.device_shares or ()), None)
    return ran


def context_tokens(description: dict[str, Any]) -> int | None:
    """Return the model's context length from the reply of /api/show, if it is there."""
    facts = description.get("model_info") or {}
    return facts.get(f"{facts.get('general.architecture')}.context_length")


def default_draft_tokens(description: dict[str, Any]) -> int | None:
    """Return how many tokens the model drafts by default in speculative decoding, or None if it cannot draft."""
    has_a_draft_model = bool(re.search(r"^DRAFT ", description.get("modelfile") or "", re.MULTILINE))
    has_its_own_head = any(
        re.search(r"^mtp\.|\.nextn\.", tensor["name"]) for tensor in description.get("tensors") or []
    )
    if not has_a_draft_model and not has_its_own_head:
        return None
    if stated := re.search(r"^draft_num_predict\s+(\d+)", description.get("parameters") or "", re.MULTILINE):
        return int(stated[1])
    return DEFAULT_DRAFT_TOKENS if has_a_draft_model else 0
