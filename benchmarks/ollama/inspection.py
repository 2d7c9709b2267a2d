"""What Ollama tells of a model that it has loaded."""

from typing import Any

from veribench.benchmarks.ollama.api import models_at
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.text import tensor_types
from veribench.core.precision import shares
from veribench.core.schema import Ran


def what_runs(client: Client, name: str, gpu: str = "gpu", shown: dict[str, Any] | None = None) -> Ran:
    """`gpu`: what to call the card, since Ollama does not say which it is."""
    shown = shown or client.json("/api/show", {"model": name})
    # `details.quantization_level` says F16 even of BF16 tensors.
    ran = tensor_types((t["name"], t["type"], t["shape"]) for t in shown.get("tensors") or [])
    ran.server = f"Ollama {client.json('/api/version').get('version')}"
    if held := models_at(client, "/api/ps").get(name.lower()):
        on_gpu = held.get("size_vram", 0)
        ran.device_shares = shares({gpu: on_gpu, "cpu": held["size"] - on_gpu})
        ran.device = next(iter(ran.device_shares or ()), None)
    return ran
