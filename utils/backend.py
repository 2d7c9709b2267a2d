"""What the planner asks of a framework. Each one answers in benchmarks/<framework>/backend.py."""

from collections.abc import Iterable

from veribench.core.precision import PRECISIONS, meaning
from veribench.core.schema import Download, Spec, System
from veribench.utils.config import ModelInfo
from veribench.utils.cpu import has_native
from veribench.utils.weights import downloads_for

# What a worker itself imports, and so what an environment named by --python must have.
WORKER_PACKAGES = ("numpy", "pydantic", "psutil", "platformdirs")
PREPARING_PACKAGES = ("filelock", "huggingface-hub", "requests", "pillow", "safetensors")


class Backend:
    """Runs in the parent, so it must not import its runtime."""

    axes: frozenset[str] = frozenset({"variant", "precision", "batch_size", "device", "threads", "weights", "profile"})
    precisions: tuple[str, ...] = tuple(PRECISIONS)

    server_option: str | None = None  # the request's field that says where its server is

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        """The axes and options that mean something for this model."""
        return self.axes

    def begin_plan(self) -> None:
        """Forget whatever was looked up for an earlier plan."""

    def downloads(self, spec: Spec, model: ModelInfo) -> list[Download]:
        """Raises Skip where the weights cannot be had."""
        return downloads_for(spec, model)

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        """The spec with whatever this framework decides for itself."""
        return spec

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        """It may also raise Skip."""
        return None

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        """What a template should load. A module's `prove_fork(device)` vouches for forking."""
        return loader_imports


def missing_packages(packages: Iterable[str], spec: Spec, system: System) -> str | None:
    missing = [package for package in packages if package not in system.libraries]
    if not missing:
        return None
    pip = f"{spec.python} -m pip" if spec.python else "pip"
    return f"not installed: {', '.join(missing)}. Run `{pip} install {' '.join(missing)}`"


def hardware_refusal(spec: Spec, system: System) -> str | None:
    """Why the device is absent or cannot do the precision. A CPU can always emulate half types."""
    compute = meaning(spec.precision).compute
    if spec.device == "cpu":
        return "tf32 needs an NVIDIA GPU from Ampere on, or an AMD MI300" if compute == "tf32" else None
    gpu = next((gpu for gpu in system.gpus if gpu.device == spec.device), None)
    if gpu is None:
        return f"no device {spec.device} here (found: {', '.join([*(g.device for g in system.gpus), 'cpu'])})"
    return None if compute in (*gpu.precisions, "int8") else f"{gpu.name} has no native {compute}"


def emulation(spec: Spec, system: System) -> str | None:
    """Says so if the CPU would have to emulate the cell's type."""
    if spec.device != "cpu" or spec.precision not in PRECISIONS:
        return None
    compute = meaning(spec.precision).compute
    return None if has_native(system.cpu, compute) else f"this CPU has no native {compute}"
