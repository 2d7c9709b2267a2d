"""What follows from the properties that PyTorch gives of a CUDA or ROCm card."""

from typing import Any

import torch


def has_bf16(properties: Any) -> bool:
    return bool(torch.version.hip or properties.major >= 8)


def has_tf32(properties: Any) -> bool:
    """Ampere and later, and AMD's MI300."""
    return properties.gcnArchName.startswith("gfx94") if torch.version.hip else bool(properties.major >= 8)


def locator(properties: Any) -> str:
    """What finds a card in NVML or amdsmi, which number the cards differently from torch."""
    if not torch.version.hip:
        return f"GPU-{properties.uuid}"
    domain, bus, device = (getattr(properties, f"pci_{part}_id", 0) for part in ("domain", "bus", "device"))
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"
