"""Interprets the properties that PyTorch reports for a CUDA or ROCm GPU."""

from typing import Any

import torch


def has_bf16(properties: Any) -> bool:
    """Return whether the GPU supports bf16: any under ROCm, and NVIDIA's from Ampere on."""
    return bool(torch.version.hip or properties.major >= 8)


def has_tf32(properties: Any) -> bool:
    """Return whether the GPU supports TF32: NVIDIA's from Ampere on, and AMD's MI300."""
    return properties.gcnArchName.startswith("gfx94") if torch.version.hip else bool(properties.major >= 8)


def locator(properties: Any) -> str:
    """Return the UUID or PCI address that finds the GPU in NVML or amdsmi, whose numbering is not PyTorch's."""
    if not torch.version.hip:
        return f"GPU-{properties.uuid}"
    domain, bus, device = (getattr(properties, f"pci_{part}_id", 0) for part in ("domain", "bus", "device"))
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"
