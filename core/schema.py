"""The contract: what is asked for, what a worker reports, and what is stored.

A run holds cells, a cell is measured in rounds, and a round holds samples.
"""

from statistics import median
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

FORMAT = 1

Status = Literal["PASS", "FAIL", "SKIP"]
Mode = Literal["inference", "training"]
Weights = Literal["pretrained", "random"]
Downloads = Literal["all", "hub", "none"]
Isolation = Literal["auto", "fork", "spawn"]
CheckLevel = Literal["finite", "parity", "known_answer"]
Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Model(BaseModel):
    """Fields that a later version adds are ignored, so a format only changes when one breaks."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Axes(Model):
    """Where a cell lies in the matrix."""

    framework: str = "python"
    use_case: str = "custom"
    mode: Mode = "inference"
    model: str = ""
    variant: str = "eager"
    precision: str = "fp32"
    device: str = "cpu"
    batch_size: int | None = None


class Spec(Axes):
    """The whole request for one cell. An option is None or empty unless the user set it."""

    model_config = ConfigDict(frozen=True)

    source: str = ""  # what `model` is the label of: a name, a hub id or an absolute path
    weights: Weights = "pretrained"
    threads: int | None = None
    provider: str | None = None
    params: dict[str, Any] = {}
    script: str | None = None
    script_args: list[str] = []
    parity_bound: float | None = None

    rounds: int = 3
    warmup: int | None = None
    iterations: int | None = None
    min_time_s: float = 1.0
    timeout_s: float = 600.0
    prepare_timeout_s: float = 7200.0
    power: bool = False
    isolation: Isolation = "auto"
    python: str | None = None
    downloads: Downloads = "all"
    trust_code: bool = False
    server: str | None = None  # the program, checkout or URL of a served framework
    pull: bool = False

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    def axes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Axes.model_fields}


class Headline(Model):
    name: str = "throughput"
    unit: str = "samples/s"
    higher_is_better: bool = True


class Download(Model):
    name: str
    size_gb: float | None = None


class Cell(Model):
    """A planned cell: its request, and what the parent needs in order to start workers for it."""

    id: str
    spec: Spec
    headline: Headline = Field(default_factory=Headline)
    module: str | None = None  # the built-in workload; a user's own is `spec.script`
    imports: list[str] = []  # what a template may load ahead of the rounds
    forkable: bool = True
    gpu_locator: str | None = None
    prepares: bool = True  # False spares a child where the benchmark has no prepare()
    skip: str | None = None
    warnings: list[str] = []
    downloads: list[Download] = []
    round_estimate_s: float = 3.0


class Figure(Model):
    """How a metric follows from timings: `amount` per second, or `amount` times milliseconds."""

    kind: Literal["rate", "time"]
    amount: float = 1.0
    unit: str
    series: str | None = None  # None: the round's own samples
    percentile: int | None = None  # of the samples; None: their mean
    gated: bool = False

    def value(self, milliseconds: float) -> float:
        return self.amount * (1000 / milliseconds if self.kind == "rate" else milliseconds)


class Check(Model):
    name: str
    passed: bool
    detail: str = ""
    level: CheckLevel = "known_answer"


class Ran(Model):
    """What executed, read back from the runtime."""

    precision: str | None = None
    device: str | None = None
    threads: int | None = None
    provider: str | None = None
    server: str | None = None  # its name and version
    precision_shares: dict[str, float] | None = None
    device_shares: dict[str, float] | None = None
    evidence: Literal["observed", "configured"] | None = None


class Timings(Model):
    """Samples in a run file; only their median in the history."""

    samples_ms: list[Milliseconds] | None = None
    median_ms: Milliseconds | None = None

    def median(self) -> float | None:
        return median(self.samples_ms) if self.samples_ms else self.median_ms


class Series(Timings):
    calls_per_sample: int | None = None


class Round(Timings):
    pid: int | None = None
    started_at: str | None = None
    isolation: Literal["fork", "spawn"] | None = None
    clock: str | None = None
    load_s: float | None = None
    first_call_ms: float | None = None
    warmup_ms: list[float] | None = None
    warmup_settled: bool | None = None
    outliers: list[int] | None = None  # positions in samples_ms
    series: dict[str, Series] | None = None
    memory: dict[str, float] | None = None
    energy: dict[str, float] | None = None
    device_state: dict[str, float] | None = None

    def timings(self, series: str | None) -> Timings | None:
        return self if series is None else (self.series or {}).get(series)


class Observations(Model):
    """What is known of a cell besides its timings."""

    workload: str | None = None
    weights_digest: str | None = None
    headline: Headline = Field(default_factory=Headline)
    figures: dict[str, Figure] = {}
    ran: Ran = Field(default_factory=Ran)
    checks: list[Check] = []
    metrics: dict[str, Annotated[float, Field(allow_inf_nan=False)] | int] = {}
    warnings: list[str] = []
    artifacts: dict[str, str] = {}  # paths relative to the output folder


class Report(Observations):
    """A worker's account of one round."""

    use_case: str
    round: Round


class _Named(Model):
    id: str


class Result(Observations, Axes, _Named):
    status: Status
    reason: str = ""
    check_level: CheckLevel | None = None
    unsupported: list[str] = []  # percentiles that rest on too few samples
    spec: Spec = Field(default_factory=Spec)
    rounds: list[Round] = []
    log: str | None = None
    log_tail: str | None = None

    @model_serializer(mode="wrap")
    def _keep_fixed_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Every result has the same top-level fields, so these three are null, not absent."""
        fields: dict[str, Any] = dump(self)
        for name in ("batch_size", "workload", "weights_digest"):
            fields.setdefault(name, None)
        return fields

    @property
    def headline_value(self) -> float | None:
        return self.metrics.get(self.headline.name)


class Cpu(Model):
    name: str = "unknown"
    architecture: str | None = None
    generation: str | None = None  # family and model, which tell apart the clouds' generic names
    cores: int | None = None
    logical_cores: int | None = None
    instruction_sets: list[str] = []


class Gpu(Model):
    device: str = "cuda:0"
    name: str
    backend: str | None = None  # cuda, rocm or mps
    locator: str | None = Field(None, exclude=True)  # its UUID or PCI address, for finding its sensors
    memory_gb: float | None = None
    capability: str | None = None
    precisions: list[str] = []


class System(Model):
    machine: str | None = None  # a digest of the hardware alone
    machine_name: str | None = None
    cpu: Cpu = Field(default_factory=Cpu)
    memory_gb: float | None = None
    gpus: list[Gpu] = []
    driver: str | None = None
    gpu_toolkit: str | None = None
    os: str | None = None
    python: str | None = None
    libraries: dict[str, str] = {}
    providers: list[str] = []
    environment: dict[str, str] = {}
    warnings: list[str] = []


class Run(Model):
    format: int = FORMAT
    run_id: str
    started_at: str | None = None
    finished_at: str | None = None
    tag: str | None = None
    paired_with: str | None = None  # the run that holds the other side of live pairs
    system: System = Field(default_factory=System)
    pending: list[Cell] = []  # what `--resume` would measure
    results: list[Result] = []


class HistoryEntry(Result):
    """One line of history.jsonl."""

    format: int = FORMAT
    run_id: str
    time: str
    tag: str | None = None
    paired_with: str | None = None
    machine: str | None = None
    machine_name: str | None = None
    system: System = Field(default_factory=System)
