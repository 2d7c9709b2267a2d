"""The hardware and software that a run used."""

from veribench.core.schema.base_models import BaseSchema

from pydantic import Field


class Cpu(BaseSchema):
    """The machine's processor."""

    name: str = "unknown"
    architecture: str | None = None
    generation: str | None = None  # family and model, which distinguish cloud CPUs that share a generic name
    cores: int | None = None
    logical_cores: int | None = None
    instruction_sets: list[str] = []


class Gpu(BaseSchema):
    """A GPU that can be benchmarked."""

    device: str = "cuda:0"
    name: str
    backend: str | None = None  # cuda, rocm or mps
    locator: str | None = Field(None, exclude=True)  # its UUID or PCI address, for finding its sensors; never stored
    memory_gb: float | None = None
    capability: str | None = None
    precisions: list[str] = []  # those that the hardware supports
    is_integrated: bool | None = None  # it shares the host's memory


class UnusedGpu(BaseSchema):
    """A GPU that the machine has, but that PyTorch cannot use."""

    name: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}. {self.remedy}."


class System(BaseSchema):
    """The machine that a run was measured on, with its drivers and libraries."""

    machine: str | None = None  # a digest of the hardware alone
    machine_name: str | None = None  # the hardware, in words
    given_name: str | None = None  # the name that the user gave this machine
    cpu: Cpu = Field(default_factory=Cpu)
    memory_gb: float | None = None
    gpus: list[Gpu] = []
    unused_gpus: list[UnusedGpu] = []
    missing_tools: list[str] = []  # tools that compiling a model needs, and that are not installed
    driver: str | None = None
    gpu_toolkit: str | None = None
    os: str | None = None
    python: str | None = None
    libraries: dict[str, str] = {}  # the version of each package
    providers: list[str] = []  # ONNX Runtime's available execution providers
    environment: dict[str, str] = {}
    warnings: list[str] = []

    @property
    def title(self) -> str:
        """Return the machine's name for reports: the user's name for it, if any, and its hardware."""
        hardware = self.machine_name or self.machine or "an unknown machine"
        return f"{self.given_name} ({hardware})" if self.given_name else hardware
