"""Everything that a package needs to declare a backend or a workload.

The parent process imports a declaration, so this module imports no runtime. A backend's worker imports
`veribench.benchmarks.array_harness`.
"""

from veribench.benchmarks.onnx.backend import OnnxBasedBackend
from veribench.core.common.errors import Skip, UsageError
from veribench.core.schema import BATCH, Input, Spec, System
from veribench.utils.config import Defaults, ModelInfo, Workload
from veribench.utils.declaration import FileKind
from veribench.utils.planning.backend import Backend

__all__ = [
    "BATCH",
    "Backend",
    "Defaults",
    "FileKind",
    "Input",
    "ModelInfo",
    "OnnxBasedBackend",
    "Skip",
    "Spec",
    "System",
    "UsageError",
    "Workload",
]
