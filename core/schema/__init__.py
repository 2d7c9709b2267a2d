"""The contract: what is asked for, what a worker reports, and what is stored.

A run holds cells, a cell is measured in rounds, and a round holds samples.
"""

import os
import re
from statistics import median
from typing import Annotated, Any, Literal, Self

from veribench.core.common.arguments import LARGEST_NUMBER
from veribench.core.common.files import working_folder
from veribench.core.common.notices import Caution, Notice
from veribench.core.common.providers import half_type_for_fp32
from veribench.core.schema import upgrade
from veribench.core.schema.axes import Axes as Axes
from veribench.core.schema.axes import Mode as Mode
from veribench.core.schema.axes import OptionalAxes, Positive, kind_of_device
from veribench.core.schema.axes import Weights as Weights
from veribench.core.schema.base_models import Model, Strict
from veribench.core.schema.duel import Duel
from veribench.core.schema.options import CellOptions
from veribench.core.schema.options import Downloads as Downloads
from veribench.core.schema.quality import CalibrationMethod, DataSet, Quality, Recipe
from veribench.core.schema.serving import Capacity, Request, Tally

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

FORMAT = 1
SERVING = "serving"  # the use case of a load of requests
BATCH = "B"  # stands for the batch size in a shape
SIZE_NAME = re.compile(r"(?!.*X\d)[A-Z][A-Z0-9_]*")  # but not BX3X224, which is a whole shape

Status = Literal["PASS", "FAIL", "SKIP"]
Direction = Literal["higher", "lower"]
CheckLevel = Literal["finite", "parity", "known_answer"]
Origin = Literal["graph", "preprocessor", "user", "guess"]
ValuesOrigin = Literal["noise", "data", "user", "length", "guess"]
BatchAxis = Annotated[int, Field(ge=0, le=LARGEST_NUMBER, strict=True)] | Literal["none"]
Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _dimensions(value: Any) -> Any:
    """`B,3,224,224`, also with brackets, spaces or an x between the numbers. A name in capitals is a size to guess."""
    parts = re.split(r"[,x×\s]+", str(value).strip("[]() ,")) if isinstance(value, str | int) else value  # noqa: RUF001
    if not isinstance(parts, list | tuple):
        return value
    dims = [BATCH if str(part).lower() in ("b", "n", "batch", "-1") else str(part) for part in parts if part != ""]
    if wrong := [dim for dim in dims if not dim.isdecimal() and not SIZE_NAME.fullmatch(dim)]:
        raise ValueError(f"'{wrong[0]}' is neither a whole number nor B")
    if any(dim.isdecimal() and float(dim) > LARGEST_NUMBER for dim in dims):
        raise ValueError(f"a size is over the limit of {LARGEST_NUMBER:,}")
    return [int(dim) if dim.isdecimal() else dim for dim in dims]


def _type_name(value: Any) -> Any:
    short = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "bf16": "bfloat16"}
    return (short | {"long": "int64", "int": "int32"}).get(
        str(value).removeprefix("torch."), str(value).removeprefix("torch.")
    )


TypeName = Literal[
    "float64", "float32", "float16", "bfloat16",
    "int64", "int32", "int16", "int8",
    "uint64", "uint32", "uint16", "uint8",
    "bool", "string",
]  # fmt: skip


class Input(Strict):
    """One input of a user's own model. Without a range, a value or a file, it is seeded noise."""

    name: str | None = None
    shape: Annotated[list[int | str], BeforeValidator(_dimensions, list[int | str] | str)] | None = None
    dtype: Annotated[TypeName, BeforeValidator(_type_name)] | None = None
    range: tuple[float, float] | None = None  # both ends included
    value: float | str | list[Any] | None = None  # a list fills the last axes
    file: str | None = None  # .npy, .npz or ONNX's .pb: the whole input, or a row for each sample
    key: str | None = None  # the array's name in an .npz
    as_list: bool | None = None  # the model takes a list of tensors, which are the rows

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(source is not None for source in (self.range, self.value, self.file)) > 1:
            raise ValueError("give only one of range, value and file")
        if self.range and not self.range[0] <= self.range[1]:
            raise ValueError("a range goes from low to high")
        return self


class TimedInput(Model):
    """An input as it was timed."""

    name: str | None = None
    shape: list[int]
    dtype: str | None = None
    shape_from: Origin
    batch_axis: int | None = None
    batch_is_a_guess: bool | None = None
    values_from: ValuesOrigin | None = None
    value: float | str | list[Any] | None = None  # of a length, a rate or the like


class RuntimeOptions(Strict):
    compile: dict[str, Any] | None = None  # arguments of torch.compile
    threads: Positive | None = None
    inter_op_threads: Positive | None = None
    optimization_level: Literal["disable", "basic", "extended", "all"] | None = None
    provider: str | None = None
    provider_options: dict[str, str | int | float | bool] | None = None
    provider_library: str | None = None  # a plugin provider's shared library
    calibration_method: CalibrationMethod | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None  # 7 bits, for processors whose int8 sums overflow
    exclude_operators: list[str] | None = None  # types or names, left in floating point


RECIPE_KEYS = ("calibration_method", "per_channel", "reduce_range", "exclude_operators")


class Rate(Strict):
    """A figure of the user's own: `per_sample` times the samples a second."""

    per_sample: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    unit: str = "x"


class Spec(CellOptions, OptionalAxes, Axes):
    """The whole request for one cell. An option is None or empty unless the user set it."""

    model_config = ConfigDict(frozen=True)

    source: str = ""  # what `model` is the label of: a name, a hub id or an absolute path
    params: dict[str, Any] = Field(default_factory=dict)
    inputs: list[Input] = Field(default_factory=list)
    batch_axis: BatchAxis | None = None
    architecture: str | None = None  # for a file of weights alone
    kwargs: dict[str, Any] = Field(default_factory=dict)
    variant_source: str | None = None  # a user's own variant
    runtime: RuntimeOptions | None = None
    rates: dict[str, Rate] = Field(default_factory=dict)
    script: str | None = None
    script_args: list[str] = Field(default_factory=list)
    data: DataSet | None = None
    calibration: DataSet | None = None
    reference: str | None = None  # the source of the model that the run's others are ranked against

    server: str | None = None  # the program, checkout or URL of a served framework
    budget: dict[str, float] | None = None  # a limit for each metric, which may end in :higher or :lower
    most_users: int | None = None  # that the search tries

    @property
    def device_kind(self) -> str:
        return kind_of_device(self.device)

    @property
    def device_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @property
    def is_a_load(self) -> bool:
        """A user's script may give its use case any name."""
        return self.use_case == SERVING and not self.script

    @property
    def contest(self) -> tuple[str, ...]:
        """Equal for the cells that are measured in turn and ranked together."""
        return (self.reference, self.mode) if self.reference else self.model_key

    @property
    def precision_computed(self) -> str:
        """The precision of the arithmetic. Some providers compute an fp32 model in a half type."""
        is_fp32 = self.precision == "fp32"
        return (is_fp32 and half_type_for_fp32(self.provider, self.provider_settings())) or self.precision

    def provider_settings(self) -> dict[str, str]:
        given = self.runtime.provider_options if self.runtime else None
        return {name: str(value) for name, value in (given or {}).items()}

    def axes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Axes.model_fields}

    def but_for(self, *axes: str) -> str:
        """Equal for the cells of a run that differ in nothing else."""
        return self.model_dump_json(exclude=set(axes))


class Headline(Model):
    name: str = "throughput"
    unit: str = "samples/s"
    higher_is_better: bool = True


class Download(Model):
    name: str
    size_gb: float | None = None


class _Named(Model):
    id: str
    ordinal: int | None = None  # 2 and up, for a cell whose id would have been an earlier one's

    @model_validator(mode="after")
    def _upgrade_ordinal(self) -> Self:
        if self.ordinal is None and (ordinal := upgrade.ordinal(self.id)):
            self.ordinal = ordinal
        return self


class _Warned(Model):
    warnings: list[str] = Field(default_factory=list)
    warning_kinds: dict[str, str] = Field(default_factory=dict)  # for each of those texts

    @model_validator(mode="after")
    def _upgrade_warnings(self) -> Self:
        for text in self.warnings:
            self.warning_kinds[text] = self.kind_of(text)
        return self

    def kind_of(self, warning: str) -> str:
        return self.warning_kinds.get(warning) or upgrade.warning_kind(warning)

    def warn(self, warning: Notice) -> None:
        self.warnings.append(str(warning))
        self.warning_kinds[str(warning)] = warning.kind

    def warning_of(self, kind: Caution) -> str | None:
        """What its warning of that kind says, if it has one."""
        return next((kind.without_label(text) for text in self.warnings if self.kind_of(text) == kind), None)


class Cell(_Warned, _Named):
    """A planned cell: its request, and what the parent needs in order to start workers for it."""

    spec: Spec
    headline: Headline = Field(default_factory=Headline)
    module: str | None = None  # the built-in workload; a user's own is `spec.script`
    script_digest: str | None = None
    files: dict[str, str] = {}  # the user's model, code and data, each with its digest when it was planned
    named_files: list[str] = []  # model files that the code mentions, and may read or write
    imports: list[str] = Field(default_factory=list)  # what a template may load ahead of the rounds
    forkable: bool = True
    gpu_locator: str | None = None
    prepares: bool = True  # False spares a child where the benchmark has no prepare()
    skip: str | None = None
    data_notes: list[str] = []  # for the plan: the columns used, the rows found, and how labels map to classes
    downloads: list[Download] = Field(default_factory=list)
    round_estimate_s: float = 3.0
    prepare_estimate_s: float = 0.0
    has_run_before: bool = False  # on this machine, so that those two are more than guesses
    reference: "Cell | None" = None  # what its quality is measured against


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


def of_shape(metric: str, shape: str) -> str:
    return f"{metric}[{shape}]"


class Recorded(Model):
    """What a benchmark said of a metric of its own."""

    unit: str | None = None
    direction: Direction | None = None  # the way that is better


class Check(Model):
    name: str
    passed: bool
    detail: str = ""
    level: CheckLevel = "known_answer"
    remark: str | None = None  # a slip that was let pass, which the table shows


class Ran(Model):
    """What executed, read back from the runtime."""

    precision: str | None = None
    device: str | None = None
    weights: str | None = None  # their type, where it is narrower than that of the arithmetic
    device_name: str | None = None  # for a device that the system's fingerprint does not list
    threads: int | None = None
    provider: str | None = None
    server: str | None = None  # its name and version
    model: str | None = None  # as the server named it in its replies, if that is not the name that was asked for
    precision_shares: dict[str, float] | None = None
    device_shares: dict[str, float] | None = None
    provider_shares: dict[str, float] | None = None
    partitions: int | None = None
    cpu_operators: dict[str, int] | None = None  # what another provider left to the CPU
    draft_tokens: int | None = None  # guessed at each step, for a model that can decode speculatively; 0 is off
    hub_kernels: dict[str, str] | None = None  # the revision of each repository whose code was loaded
    training_operators: list[str] | None = None  # such as dropout, where they ran as in training
    evidence: Literal["observed", "configured"] | None = None


class Timings(Model):
    """Samples in a run file; only their median, and for a server their tails, in the history."""

    samples_ms: list[Milliseconds] | None = None
    median_ms: Milliseconds | None = None
    tails_ms: dict[str, Milliseconds] | None = None  # by percentile, in a baseline and the history of a load
    mean_ms: Milliseconds | None = None  # in a baseline

    def median(self) -> float | None:
        return median(self.samples_ms) if self.samples_ms else self.median_ms


class Series(Timings):
    calls_per_sample: int | None = None


class Round(Timings):
    pid: int | None = None
    started_at: str | None = None
    isolation: Literal["fork", "spawn"] | None = None
    clock: str | None = None
    wall_s: float | None = None  # of the whole round, with loading and checks
    control_ms: Milliseconds | None = None  # of a fixed workload around the round, which shows the machine's own speed
    load_s: float | None = None
    compile_s: float | None = None
    first_call_ms: float | None = None
    warmup_ms: list[float] | None = None
    warmup_settled: bool | None = None
    outliers: list[int] | None = None  # positions in samples_ms
    series: dict[str, Series] | None = None
    memory: dict[str, float] | None = None
    energy: dict[str, float] | None = None
    device_state: dict[str, float] | None = None
    requests: list[Request] | None = None  # in the run file only
    tally: Tally | None = None

    def timings(self, series: str | None) -> Timings | None:
        return self if series is None else (self.series or {}).get(series)


class Operator(Model):
    name: str
    ms: float
    share: float
    calls: int


class Profile(Model):
    operators: list[Operator] = []
    times_launches: bool | None = None  # the device works on behind them, and its own times are not known
    copy_in_ms: float | None = None
    compute_ms: float | None = None
    copy_out_ms: float | None = None


class Finding(Model):
    kind: str
    id: str
    evidence: str
    next_step: str


class Observations(_Warned):
    """What is known of a cell besides its timings."""

    workload: str | None = None
    inputs: list[TimedInput] | None = None
    weights_digest: str | None = None
    headline: Headline = Field(default_factory=Headline)
    figures: dict[str, Figure] = {}
    ran: Ran = Field(default_factory=Ran)
    checks: list[Check] = []
    metrics: dict[str, Annotated[float, Field(allow_inf_nan=False)] | int] = {}
    recorded: dict[str, Recorded] = {}
    artifacts: dict[str, str] = {}  # paths relative to the output folder
    model_file: str | None = None  # the ONNX file or compiled package that ran
    profile: Profile | None = None
    recipe: Recipe | None = None


class Report(Observations):
    """A worker's account of one round."""

    use_case: str
    round: Round
    named_files_digest: str | None = None


class Preparation(Model):
    """The time that a cell took outside its rounds, which tells a later run what to expect."""

    seconds: float = 0
    building_s: float = 0  # the part that a warm cache spares
    folders: list[str] = []  # within the cache


class Result(Observations, Axes, _Named):
    status: Status
    reason: str = ""
    fault: str | None = None  # the kind of a FAIL
    check_level: CheckLevel | None = None
    quality: Quality | None = None
    changes_weights: bool | None = None  # for a variant: it makes another model, as pruning does
    capacity: Capacity | None = None
    unsupported: list[str] = []  # percentiles that rest on too few samples
    spec: Spec = Field(default_factory=Spec)
    rounds: list[Round] = []
    preparation: Preparation | None = None
    log: str | None = None
    log_tail: str | None = None
    server_quotes: list[str] = Field([], exclude=True, repr=False)  # for the terminal alone; they are never stored

    @model_validator(mode="after")
    def _upgrade_fault(self) -> Self:
        if self.status == "FAIL" and self.fault is None:
            self.fault = upgrade.fault(self.reason)
        return self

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

    def shapes_of(self, metric: str) -> dict[str, Figure]:
        """The figures that give `metric` for each of a kernel's shapes."""
        figures = self.figures.items()
        return {name: figure for name, figure in figures if figure.series and name == of_shape(metric, figure.series)}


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
    is_integrated: bool | None = None  # it shares the host's memory


class UnusedGpu(Model):
    """The system has it, and PyTorch cannot compute on it."""

    name: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}. {self.remedy}."


class System(Model):
    machine: str | None = None  # a digest of the hardware alone
    machine_name: str | None = None
    given_name: str | None = None  # by its user
    cpu: Cpu = Field(default_factory=Cpu)
    memory_gb: float | None = None
    gpus: list[Gpu] = []
    unused_gpus: list[UnusedGpu] = []
    missing_tools: list[str] = []  # of those that compiling needs
    driver: str | None = None
    gpu_toolkit: str | None = None
    os: str | None = None
    python: str | None = None
    libraries: dict[str, str] = {}
    providers: list[str] = []
    environment: dict[str, str] = {}
    warnings: list[str] = []

    @property
    def title(self) -> str:
        hardware = self.machine_name or self.machine or "an unknown machine"
        return f"{self.given_name} ({hardware})" if self.given_name else hardware


class Run(Model):
    format: int = FORMAT
    run_id: str
    started_at: str | None = None
    finished_at: str | None = None
    tag: str | None = None
    commit: str | None = None  # of the working folder
    has_local_changes: bool | None = None  # to the files that git tracks there
    is_baseline: bool | None = None  # written by --save-baseline, with only what the gate reads
    paired_with: str | None = None  # the run that holds the other side of live pairs
    system: System = Field(default_factory=System)
    config: dict[str, Any] = {}  # the resolved request
    working_folder: str | None = None  # where it was started, and so where its relative paths begin
    export_pending: bool | None = None  # `--resume` would make the export that `config` names
    findings: list[Finding] = []
    pending: list[Cell] = []  # what `--resume` would measure
    contenders: list[Cell] = []  # what `--resume` with `--settle` would take into live pairs
    duels: list[Duel] = []
    results: list[Result] = []

    def path_from_here(self, path: str) -> str:
        """Return a path of the run's config as the present working folder must spell it."""
        is_elsewhere = self.working_folder not in (None, working_folder())
        return os.path.join(self.working_folder or "", os.path.expanduser(path)) if is_elsewhere else path


class HistoryEntry(Result):
    """One line of history.jsonl."""

    format: int = FORMAT
    run_id: str
    time: str
    tag: str | None = None
    commit: str | None = None
    has_local_changes: bool | None = None
    given_name: str | None = None
    paired_with: str | None = None
    machine: str | None = None
    machine_name: str | None = None
    system: System = Field(default_factory=System)
