"""All that a plug-in's declaration imports. Its workers import `veribench.benchmarks.array_harness`."""

from veribench.benchmarks.onnx.backend import OnnxBasedBackend
from veribench.core.common.errors import Skip, UsageError
from veribench.core.schema import BATCH, Input, Spec, System
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import FileKind
from veribench.utils.planning.backend import Backend

__all__ = [
    "BATCH",
    "Backend",
    "FileKind",
    "Input",
    "ModelInfo",
    "OnnxBasedBackend",
    "Skip",
    "Spec",
    "System",
    "UsageError",
]
