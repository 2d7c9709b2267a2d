"""What the probe asks of PyTorch, for the cards in $CARDS_GB. A real build would need real kernels."""

import os
from types import SimpleNamespace

import numpy as np

_build, _sizes = os.environ["TORCH_BUILD"], list(map(int, os.environ["CARDS_GB"].split()))
__version__ = f"2.14.1+{_build}"
version = SimpleNamespace(cuda="13.0" if "cu" in _build else None, hip="7.0" if "rocm" in _build else None)
backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: False))


def _properties(index):
    major, minor = map(int, os.environ["CAPABILITY"].split("."))
    return SimpleNamespace(
        name=f"Card {_sizes[index]}",
        total_memory=_sizes[index] << 30,
        major=major,
        minor=minor,
        uuid=index,
        gcnArchName="gfx1100",
        pci_bus_id=3 + index,
        is_integrated=str(index) == os.environ.get("INTEGRATED"),
    )


cuda = SimpleNamespace(
    is_available=lambda: _build != "cpu", device_count=lambda: len(_sizes), get_device_properties=_properties
)


def ones(*shape, device):
    if error := os.environ.get(f"ERROR_ON_{device[-1]}"):
        if error == "abort":
            os.abort()
        raise RuntimeError(error)
    return np.ones(shape)
