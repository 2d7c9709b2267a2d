"""Providers that come as a library beside ONNX Runtime's wheel."""

import sys
from functools import cache
from typing import Any

from veribench.core.common import providers
from veribench.core.common.errors import Skip
from veribench.core.schema import Spec

import onnxruntime as ort

_registered: set[str] = set()


def library_for(provider: str, spec: Spec) -> str | None:
    """None for a provider that is built in, or absent."""
    if spec.runtime and spec.runtime.provider_library:
        return spec.runtime.provider_library
    return None if provider in _built_in() else providers.plugins().get(provider)


@cache
def _built_in() -> list[str]:
    """Asked once, before any plugin is registered."""
    return list(ort.get_available_providers())


def device_for(provider: str, library: str, settings: dict[str, str]) -> Any:
    """The one that `device_type` names, or else an accelerator before a CPU, and a discrete one first."""
    if not hasattr(ort, "register_execution_provider_library"):
        raise Skip(f"ONNX Runtime {ort.__version__} takes no plugins. Upgrade it")
    if provider not in _registered:
        try:
            ort.register_execution_provider_library(provider, library)
        except Exception as error:  # it has a class for each status
            raise Skip(f"the plugin for {provider} does not load: {str(error)[-300:]}") from error
        _registered.add(provider)
    kind, _, number = settings.get("device_type", "").upper().partition(".")
    devices = [each for each in ort.get_ep_devices() if each.ep_name == provider]
    if not (fitting := [each for each in devices if kind in ("", each.device.type.name)]):
        raise Skip(f"the plugin for {provider} offers no {kind or 'device'} on this machine. {_remedy(provider)}")
    if number.isdecimal():
        if int(number) >= len(fitting):
            raise Skip(f"the plugin for {provider} offers no {kind}.{number} on this machine")
        return fitting[int(number)]
    return max(fitting, key=lambda each: (each.device.type.name != "CPU", each.device.metadata.get("Discrete") == "1"))


def _remedy(provider: str) -> str:
    if provider.lower().startswith("webgpu") and sys.platform == "linux":
        return "It needs a Vulkan driver: on Debian or Ubuntu, run `sudo apt install libvulkan1 mesa-vulkan-drivers`"
    return "Check the device's driver"


def position_of_its_device(provider: str, library: str, settings: dict[str, str]) -> int:
    chosen = device_for(provider, library, settings).device
    own = [each.device for each in ort.get_ep_devices() if each.ep_name == provider]
    return [(each.type, each.device_id, each.metadata) for each in own].index(
        (chosen.type, chosen.device_id, chosen.metadata)
    )


def device_name(spec: Spec) -> str | None:
    if not (hardware := _hardware(spec)):
        return None
    return str(hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.type.name}".strip())


def is_in_software(spec: Spec) -> bool:
    """The plugin runs on the CPU, which was not asked for."""
    hardware = _hardware(spec)
    return bool(hardware) and hardware.type.name == "CPU" and "device_type" not in spec.provider_settings()


def _hardware(spec: Spec) -> Any:
    library = spec.provider and library_for(spec.provider, spec)
    return device_for(spec.provider, library, spec.provider_settings()).device if spec.provider and library else None
