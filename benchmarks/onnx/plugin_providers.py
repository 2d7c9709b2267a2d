"""Execution providers that come as a plugin library, apart from ONNX Runtime's wheel."""

import sys
from functools import cache
from typing import Any

from veribench.core.common import providers
from veribench.core.common.errors import Skip
from veribench.core.schema import Spec

import onnxruntime as ort

_registered: set[str] = set()


def library_for(provider: str, spec: Spec) -> str | None:
    """Return the path of the provider's plugin library, or None if the provider is built in or not installed."""
    if spec.runtime and spec.runtime.provider_library:
        return spec.runtime.provider_library
    return None if provider in _built_in_providers() else providers.plugin_libraries().get(provider)


@cache
def _built_in_providers() -> list[str]:
    """Return the wheel's own providers. The answer is cached, since registering a plugin adds to that list."""
    return list(ort.get_available_providers())


def device_for(provider: str, library: str, settings: dict[str, str]) -> Any:
    """Register the plugin, and return the device to run on. Raise Skip if it does not load or has no such device.

    That is the device that the `device_type` setting names. Otherwise an accelerator is preferred to a CPU, and a
    discrete one to an integrated one.
    """
    if not hasattr(ort, "register_execution_provider_library"):
        raise Skip(f"ONNX Runtime {ort.__version__} takes no plugins. Upgrade it")
    if provider not in _registered:
        try:
            ort.register_execution_provider_library(provider, library)
        except Exception as error:  # it has a class for each status
            raise Skip(f"the plugin for {provider} does not load: {str(error)[-300:]}") from error
        _registered.add(provider)
    kind, _, number = settings.get("device_type", "").upper().partition(".")
    devices = [entry for entry in ort.get_ep_devices() if entry.ep_name == provider]
    if not (matching := [entry for entry in devices if kind in ("", entry.device.type.name)]):
        raise Skip(
            f"the plugin for {provider} offers no {kind or 'device'} on this machine. {_driver_advice(provider)}"
        )
    if number.isdecimal():
        if int(number) >= len(matching):
            raise Skip(f"the plugin for {provider} offers no {kind}.{number} on this machine")
        return matching[int(number)]
    return max(
        matching, key=lambda entry: (entry.device.type.name != "CPU", entry.device.metadata.get("Discrete") == "1")
    )


def _driver_advice(provider: str) -> str:
    if provider.lower().startswith("webgpu") and sys.platform == "linux":
        return "It needs a Vulkan driver: on Debian or Ubuntu, run `sudo apt install libvulkan1 mesa-vulkan-drivers`"
    return "Check the device's driver"


def chosen_device_index(provider: str, library: str, settings: dict[str, str]) -> int:
    """Return the index, among the provider's devices, of the one that `device_for` chooses."""
    chosen = device_for(provider, library, settings).device
    devices = [entry.device for entry in ort.get_ep_devices() if entry.ep_name == provider]
    return [(entry.type, entry.device_id, entry.metadata) for entry in devices].index(
        (chosen.type, chosen.device_id, chosen.metadata)
    )


def device_name(spec: Spec) -> str | None:
    """Return the name of the hardware that the cell's plugin provider runs on, or None if it uses no plugin."""
    if not (hardware := _hardware(spec)):
        return None
    return str(hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.type.name}".strip())


def fell_back_to_cpu(spec: Spec) -> bool:
    """Return whether the cell's plugin provider runs on the CPU, although that was not asked for."""
    hardware = _hardware(spec)
    return bool(hardware) and hardware.type.name == "CPU" and "device_type" not in spec.provider_settings()


def _hardware(spec: Spec) -> Any:
    library = spec.provider and library_for(spec.provider, spec)
    return device_for(spec.provider, library, spec.provider_settings()).device if spec.provider and library else None
