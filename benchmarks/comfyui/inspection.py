"""What ComfyUI's /system_stats tells of its device."""

import re
from typing import Any

from veribench.benchmarks.serving.cards import our_name_for

CONTEXT_GB = 1.5  # CUDA's own, and a desktop's


def device_of(stats: dict[str, Any]) -> str:
    """A server that was given --cuda-device calls that card 0."""
    kind, index = (stats["devices"][0][key] for key in ("type", "index"))
    command = " ".join(stats["system"].get("argv") or [])
    chosen = re.search(r"--cuda-device[= ](\w+)", command) or re.search(r"--default-device[= ](\w+)", command)
    if kind == "cuda" and chosen:
        return our_name_for(chosen[1])
    return kind if index is None else f"{kind}:{index}"


def gpu_memory_gb(stats: dict[str, Any]) -> tuple[float, float]:
    """What torch's allocator holds, and what is in use on the whole card. Its `vram_free` counts torch's spare part."""
    device = stats["devices"][0]
    if device["type"] != "cuda":
        return 0, 0
    in_use = device.get("vram_total", 0) - device.get("vram_free", 0) + device.get("torch_vram_free", 0)
    return device.get("torch_vram_total", 0) / 1e9, in_use / 1e9
