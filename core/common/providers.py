"""The names, devices and packages of ONNX Runtime's execution providers.

They are in the core because a user's script that holds a session is labelled with them too.
"""

import importlib
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence

SUFFIX = "ExecutionProvider"
CPU = "CPUExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"
MIGRAPHX = "MIGraphXExecutionProvider"
AZURE = "AzureExecutionProvider"  # It only calls a remote service.
# The default provider for a device is the first here that the installed wheel has.
PROVIDERS_BY_DEVICE = {
    "cpu": [CPU, "XnnpackExecutionProvider"],
    "cuda": [
        "CUDAExecutionProvider",
        MIGRAPHX,
        "ROCMExecutionProvider",
        "TensorrtExecutionProvider",
    ],
    "mps": ["CoreMLExecutionProvider"],
}
KNOWN_PROVIDERS = (
    "CPU",
    "CUDA",
    "Tensorrt",
    "MIGraphX",
    "OpenVINO",
    "CoreML",
    "Dml",
    "QNN",
    "Xnnpack",
    "VitisAI",
    "ROCM",
    "WebGpu",
)
# These packages all install the same folder, so they conflict. Other packages with such names are add-ons.
WHEEL_PATTERN = r"onnxruntime(-(?!ep-|extensions|genai).*)?"
PLUGIN_MODULES = r"onnxruntime_(ep_\w+|qnn)"
PACKAGE_BY_PROVIDER = {
    "CUDA": "onnxruntime-gpu",
    "Tensorrt": "onnxruntime-gpu",
    "MIGraphX": "onnxruntime-migraphx",
    "OpenVINO": "onnxruntime-openvino",
    "Dml": "onnxruntime-directml",
    "QNN": "onnxruntime-qnn",
    "WebGpu": "onnxruntime-ep-webgpu",
}


def is_onnxruntime_build(package: str, version: str = "1") -> bool:
    """Return whether the package is a build of ONNX Runtime itself, rather than an add-on or a plugin.

    QNN's package is a build in version 1, and a plugin from version 2.
    """
    return bool(re.fullmatch(WHEEL_PATTERN, package)) and (package != "onnxruntime-qnn" or version.startswith("1"))


def install_advice(provider: str, libraries: Mapping[str, str]) -> str | None:
    """Return advice on installing a provider, or None if its package is unknown or is already in `libraries`."""
    short = provider.removesuffix(SUFFIX)
    if short == "VitisAI":
        return "Install AMD's Ryzen AI Software, and give its environment as --python"
    if (package := PACKAGE_BY_PROVIDER.get(short)) is None or package in libraries:
        return None
    conflicting = [
        name
        for name, version in libraries.items()
        if is_onnxruntime_build(name, version) and is_onnxruntime_build(package, "2")
    ]
    uninstall = f"`pip uninstall -y {' '.join(conflicting)}`, then " if conflicting else ""
    return f"Run {uninstall}`pip install {package}`"


def plugin_libraries() -> dict[str, str]:
    """Return the path of the shared library for each provider of the installed plugin packages."""
    libraries: dict[str, str] = {}
    for name in sorted(
        {package.name for package in pkgutil.iter_modules() if re.fullmatch(PLUGIN_MODULES, package.name)}
    ):
        try:
            module = importlib.import_module(name)
            names = module.get_ep_names() if hasattr(module, "get_ep_names") else [module.get_ep_name()]
            libraries |= dict.fromkeys(names, module.get_library_path())
        except Exception as error:  # a package that is broken must not hide the others
            print(f"cannot list the providers of {name}: {error!r}", file=sys.stderr)
    return libraries


def full_provider_name(provider: str, installed: Sequence[str] = ()) -> str:
    """Return a provider's full name, such as `CUDAExecutionProvider` for `cuda`. An unknown name keeps its spelling."""
    short = provider[: -len(SUFFIX)] if provider.lower().endswith(SUFFIX.lower()) else provider
    names = [*KNOWN_PROVIDERS, *(name.removesuffix(SUFFIX) for name in installed)]
    spellings = {name.lower(): name for name in names} | {"directml": "Dml"}
    return spellings.get(short.lower(), short) + SUFFIX


def device_kind(provider: str) -> str | None:
    """Return the kind of device that a provider runs on, or None if it has its own, such as an NPU."""
    return next((kind for kind, providers in PROVIDERS_BY_DEVICE.items() if provider in providers), None)


def device_of(provider: str, index: int = 0) -> str:
    """Return the name of a provider's device. A device such as an NPU is named after the provider."""
    kind = device_kind(provider)
    return f"cuda:{index}" if kind == "cuda" else kind or provider.removesuffix(SUFFIX).lower()


def half_type_for_fp32(provider: str | None, options: Mapping[str, str]) -> str | None:
    """Return "fp16" or "bf16" if the provider's maker documents that it computes fp32 models so, or else None."""
    if provider == "VitisAIExecutionProvider":
        return "bf16"
    if provider != "QNNExecutionProvider":
        return None
    backend = options.get("backend_type") or re.split(r"[/\\]", options.get("backend_path", "htp"))[-1]
    return "fp16" if "htp" in backend.lower() and options.get("enable_htp_fp16_precision", "1") != "0" else None


def default_provider(kind: str, available: Sequence[str]) -> str:
    """Return the first available provider for a kind of device, or the preferred one if none is available."""
    return next(
        (provider for provider in PROVIDERS_BY_DEVICE[kind] if provider in available), PROVIDERS_BY_DEVICE[kind][0]
    )
