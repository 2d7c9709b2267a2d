"""What Ollama tells of a model that it has loaded."""

import re
from typing import Any

from veribench.benchmarks.base.text_harness import tensor_types
from veribench.benchmarks.ollama.api import listed_name, models_at
from veribench.benchmarks.serving.client import Client
from veribench.core.common.precision import shares
from veribench.core.schema import Ran

DEFAULT_DRAFT_TOKENS = 4


def what_runs(client: Client, name: str, gpu: str = "gpu", shown: dict[str, Any] | None = None) -> Ran:
    """`gpu`: what to call the card, since Ollama does not say which it is."""
    shown = shown or client.json("/api/show", {"model": name})
    # `details.quantization_level` says F16 even of BF16 tensors.
    ran = tensor_types((t["name"], t["type"], t["shape"]) for t in shown.get("tensors") or [])
    ran.server = f"Ollama {client.json('/api/version').get('version')}"
    if held := models_at(client, "/api/ps").get(listed_name(name)):
        on_gpu = held.get("size_vram", 0)
        ran.device_shares = shares({gpu: on_gpu, "cpu": held["size"] - on_gpu})
        ran.device = next(iter(ran.device_shares or ()), None)
    return ran


def context_tokens(shown: dict[str, Any]) -> int | None:
    facts = shown.get("model_info") or {}
    return facts.get(f"{facts.get('general.architecture')}.context_length")


def own_draft_tokens(shown: dict[str, Any]) -> int | None:
    """How many tokens the model guesses ahead unless it is told otherwise. None if it cannot."""
    has_a_draft_model = bool(re.search(r"^DRAFT ", shown.get("modelfile") or "", re.MULTILINE))
    has_its_own_head = any(re.search(r"^mtp\.|\.nextn\.", tensor["name"]) for tensor in shown.get("tensors") or [])
    if not has_a_draft_model and not has_its_own_head:
        return None
    if stated := re.search(r"^draft_num_predict\s+(\d+)", shown.get("parameters") or "", re.MULTILINE):
        return int(stated[1])
    return DEFAULT_DRAFT_TOKENS if has_a_draft_model else 0
