"""Names of ONNX Runtime's execution providers, and their devices. Users' own scripts rely on them too."""

from collections.abc import Sequence

SUFFIX = "ExecutionProvider"
CPU = "CPUExecutionProvider"
# The default provider for a device is the first here that the installed wheel has.
BY_DEVICE = {
    "cpu": [CPU, "XnnpackExecutionProvider"],
    "cuda": [
        "CUDAExecutionProvider",
        "MIGraphXExecutionProvider",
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
)


def full_name(provider: str) -> str:
    """`cuda`, `CUDA` and `CUDAExecutionProvider` are one provider. Unknown names pass as typed."""
    short = provider[: -len(SUFFIX)] if provider.lower().endswith(SUFFIX.lower()) else provider
    spellings = {name.lower(): name for name in KNOWN} | {"directml": "Dml"}
    return spellings.get(short.lower(), short) + SUFFIX


def device_kind(provider: str) -> str | None:
    """None for a provider with a device of its own, such as an NPU."""
    return next((kind for kind, providers in BY_DEVICE.items() if provider in providers), None)


def device_of(provider: str, index: int = 0) -> str:
    """A device of the provider's own goes by the provider's name."""
    kind = device_kind(provider)
    return f"cuda:{index}" if kind == "cuda" else kind or provider.removesuffix(SUFFIX).lower()


def default_provider(kind: str, available: Sequence[str]) -> str:
    return next((provider for provider in BY_DEVICE[kind] if provider in available), BY_DEVICE[kind][0])
