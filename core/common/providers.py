"""Names of ONNX Runtime's execution providers, and their devices. Users' own scripts rely on them too."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence

SUFFIX = "ExecutionProvider"
CPU = "CPUExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"
MIGRAPHX = "MIGraphXExecutionProvider"
# The default provider for a device is the first here that the installed wheel has.
BY_DEVICE = {
    "cpu": [CPU, "XnnpackExecutionProvider"],
    "cuda": [
        "CUDAExecutionProvider",
        MIGRAPHX,
        "ROCMExecutionProvider",
        "TensorrtExecutionProvider",
    ],
    "mps": ["CoreMLExecutionProvider"],
}
KNOWN = (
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
# Every one of these installs the same folder. The other packages with such names are add-ons.
WHEELS = r"onnxruntime(-(?!ep-|extensions|genai).*)?"
PLUGIN_MODULES = r"onnxruntime_(ep_\w+|qnn)"
INSTALLS = {
    "CUDA": "onnxruntime-gpu",
    "Tensorrt": "onnxruntime-gpu",
    "MIGraphX": "onnxruntime-migraphx",
    "OpenVINO": "onnxruntime-openvino",
    "Dml": "onnxruntime-directml",
    "QNN": "onnxruntime-qnn",
    "WebGpu": "onnxruntime-ep-webgpu",
}


def is_a_wheel(package: str, version: str = "1") -> bool:
    """QNN's package became a plugin with its version 2."""
    return bool(re.fullmatch(WHEELS, package)) and (package != "onnxruntime-qnn" or version.startswith("1"))


def how_to_get(provider: str, libraries: Mapping[str, str]) -> str | None:
    short = provider.removesuffix(SUFFIX)
    if short == "VitisAI":
        return "Install AMD's Ryzen AI Software, and give its environment as --python"
    if (package := INSTALLS.get(short)) is None or package in libraries:
        return None
    rivals = [name for name, version in libraries.items() if is_a_wheel(name, version) and is_a_wheel(package, "2")]
    first = f"`pip uninstall -y {' '.join(rivals)}`, then " if rivals else ""
    return f"Run {first}`pip install {package}`"


def plugins() -> dict[str, str]:
    """The providers of the installed plugin packages, each with its library."""
    found: dict[str, str] = {}
    for name in sorted({each.name for each in pkgutil.iter_modules() if re.fullmatch(PLUGIN_MODULES, each.name)}):
        try:
            module = importlib.import_module(name)
            names = module.get_ep_names() if hasattr(module, "get_ep_names") else [module.get_ep_name()]
            found |= dict.fromkeys(names, module.get_library_path())
        except Exception as error:  # a package that is broken must not hide the others
            print(f"{name} tells no provider: {error!r}", file=sys.stderr)
    return found


def full_name(provider: str, installed: Sequence[str] = ()) -> str:
    """`cuda`, `CUDA` and `CUDAExecutionProvider` are one provider. Unknown names pass as typed."""
    short = provider[: -len(SUFFIX)] if provider.lower().endswith(SUFFIX.lower()) else provider
    names = [*KNOWN, *(each.removesuffix(SUFFIX) for each in installed)]
    spellings = {name.lower(): name for name in names} | {"directml": "Dml"}
    return spellings.get(short.lower(), short) + SUFFIX


def device_kind(provider: str) -> str | None:
    """None for a provider with a device of its own, such as an NPU."""
    return next((kind for kind, providers in BY_DEVICE.items() if provider in providers), None)


def device_of(provider: str, index: int = 0) -> str:
    """A device of the provider's own goes by the provider's name."""
    kind = device_kind(provider)
    return f"cuda:{index}" if kind == "cuda" else kind or provider.removesuffix(SUFFIX).lower()


def half_type_for_fp32(provider: str | None, options: Mapping[str, str]) -> str | None:
    """Return the half type in which a provider computes an fp32 model, by its maker's account. Most have none."""
    if provider == "VitisAIExecutionProvider":
        return "bf16"
    if provider != "QNNExecutionProvider":
        return None
    backend = options.get("backend_type") or re.split(r"[/\\]", options.get("backend_path", "htp"))[-1]
    return "fp16" if "htp" in backend.lower() and options.get("enable_htp_fp16_precision", "1") != "0" else None


def default_provider(kind: str, available: Sequence[str]) -> str:
    return next((provider for provider in BY_DEVICE[kind] if provider in available), BY_DEVICE[kind][0])
