"""What is requested for one cell (`Spec`), and what planning adds to it (`Cell`)."""

import re
from typing import Annotated, Any, Literal, Self

from veribench.core.common.arguments import LARGEST_NUMBER
from veribench.core.common.providers import half_type_for_fp32
from veribench.core.schema.axes import Axes, OptionalAxes, PositiveInt, kind_of_device
from veribench.core.schema.base_models import BaseSchema, CellRecord, StrictSchema, WithWarnings
from veribench.core.schema.options import CellOptions
from veribench.core.schema.quality import CalibrationMethod, DataSet
from veribench.core.schema.report import Headline

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

SERVING = "serving"  # the use case of a load test
BATCH = "B"  # stands for the batch size in a shape
SIZE_NAME = re.compile(r"(?!.*X\d)[A-Z][A-Z0-9_]*")  # a named dimension; BX3X224 is a whole shape, so it is none

BatchAxis = Annotated[int, Field(ge=0, le=LARGEST_NUMBER, strict=True)] | Literal["none"]
TypeName = Literal[
    "float64", "float32", "float16", "bfloat16",
    "int64", "int32", "int16", "int8",
    "uint64", "uint32", "uint16", "uint8",
    "bool", "string",
]  # fmt: skip


def _parse_shape(value: Any) -> Any:
    """Return the dimensions of a shape such as `B,3,224,224`, which may also use brackets, spaces or `x`.

    A name in capitals is a dimension whose size is to be guessed.
    """
    parts = re.split(r"[,x×\s]+", str(value).strip("[]() ,")) if isinstance(value, str | int) else value  # noqa: RUF001
    if not isinstance(parts, list | tuple):
        return value
    dims = [BATCH if str(part).lower() in ("b", "n", "batch", "-1") else str(part) for part in parts if part != ""]
    if invalid := [dim for dim in dims if not dim.isdecimal() and not SIZE_NAME.fullmatch(dim)]:
        raise ValueError(f"'{invalid[0]}' is neither a whole number nor B")
    if any(dim.isdecimal() and float(dim) > LARGEST_NUMBER for dim in dims):
        raise ValueError(f"a size is over the limit of {LARGEST_NUMBER:,}")
    return [int(dim) if dim.isdecimal() else dim for dim in dims]


def _parse_dtype(value: Any) -> str:
    """Return the full name of a dtype that may be written as `long` or `torch.float`."""
    aliases = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "bf16": "bfloat16"}
    aliases |= {"long": "int64", "int": "int32"}
    name = str(value).removeprefix("torch.")
    return aliases.get(name, name)


class Input(StrictSchema):
    """One input of a user's own model. Without a range, a value or a file, it is seeded noise."""

    name: str | None = None
    shape: Annotated[list[int | str], BeforeValidator(_parse_shape, list[int | str] | str)] | None = None
    dtype: Annotated[TypeName, BeforeValidator(_parse_dtype)] | None = None
    range: tuple[float, float] | None = None  # both ends are included
    value: float | str | list[Any] | None = None  # a list fills the last axes
    file: str | None = None  # .npy, .npz or ONNX's .pb: the whole input, or a row for each sample
    key: str | None = None  # the array's name in an .npz
    as_list: bool | None = None  # the model takes a list of tensors, one for each row of the batch

    @model_validator(mode="after")
    def _check_value_source(self) -> Self:
        if sum(source is not None for source in (self.range, self.value, self.file)) > 1:
            raise ValueError("give only one of range, value and file")
        if self.range and not self.range[0] <= self.range[1]:
            raise ValueError("a range goes from low to high")
        return self


class RuntimeOptions(StrictSchema):
    """Settings for the runtime that runs the model. Each backend reads those that it understands."""

    compile: dict[str, Any] | None = None  # arguments of torch.compile
    threads: PositiveInt | None = None
    inter_op_threads: PositiveInt | None = None
    optimization_level: Literal["disable", "basic", "extended", "all"] | None = None
    provider: str | None = None
    provider_options: dict[str, str | int | float | bool] | None = None
    provider_library: str | None = None  # a plugin provider's shared library
    calibration_method: CalibrationMethod | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None  # quantize to 7 bits, for processors whose int8 sums overflow
    exclude_operators: list[str] | None = None  # operator types or names to leave in floating point


# These fields of RuntimeOptions decide how a model is quantized.
RECIPE_KEYS = ("calibration_method", "per_channel", "reduce_range", "exclude_operators")


class Rate(StrictSchema):
    """A custom metric, whose value is `per_sample` times the samples per second."""

    per_sample: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    unit: str = "x"


class Spec(CellOptions, OptionalAxes, Axes):
    """The whole request for one cell. An option is None or empty unless the user set it."""

    model_config = ConfigDict(frozen=True)

    # These say what is measured.
    source: str = ""  # where the model comes from: a name, a hub id or an absolute path; `model` is its label
    params: dict[str, Any] = Field(default_factory=dict)  # the workload's parameters, such as `prompt_tokens`
    inputs: list[Input] = Field(default_factory=list)
    batch_axis: BatchAxis | None = None
    architecture: str | None = None  # the model to build, for a file that holds only weights
    kwargs: dict[str, Any] = Field(default_factory=dict)  # arguments of the callable that builds the model
    variant_source: str | None = None  # where the class of a custom variant is
    runtime: RuntimeOptions | None = None
    rates: dict[str, Rate] = Field(default_factory=dict)
    script: str | None = None  # the user's benchmark script, in place of a built-in workload
    script_args: list[str] = Field(default_factory=list)
    data: DataSet | None = None
    calibration: DataSet | None = None
    reference: str | None = None  # the source of the model that the run's other models are ranked against

    # These, and the fields of CellOptions, say how it is measured.
    server: str | None = None  # the program, checkout or URL of a framework that runs as a server
    budget: dict[str, float] | None = None  # a limit for each metric, whose name may end in :higher or :lower
    most_users: int | None = None  # the highest concurrency that the capacity search tries
    is_trial: bool | None = None  # a short round of a --tune search, which is never stored as a result

    @property
    def device_kind(self) -> str:
        """Return the device without its index, such as `cuda` for `cuda:1`."""
        return kind_of_device(self.device)

    @property
    def device_index(self) -> int:
        """Return the index of the device, or 0 if it has none."""
        return int(self.device.partition(":")[2] or 0)

    @property
    def is_load_test(self) -> bool:
        """Return whether the cell is a load test of a server. A user's script is none, whatever its use case."""
        return self.use_case == SERVING and not self.script

    @property
    def is_paced(self) -> bool:
        """Return whether the timed calls are evenly spaced at `rate`, and not made in a tight loop."""
        return self.rate is not None and not self.is_load_test

    @property
    def ranking_group(self) -> tuple[str, ...]:
        """Return a key that is equal for the cells that are measured in turn and ranked together."""
        return (self.reference, self.mode) if self.reference else self.model_key

    @property
    def compute_precision(self) -> str:
        """Return the precision of the arithmetic. Some providers compute an fp32 model in fp16 or bf16."""
        is_fp32 = self.precision == "fp32"
        return (is_fp32 and half_type_for_fp32(self.provider, self.provider_settings())) or self.precision

    def provider_settings(self) -> dict[str, str]:
        """Return the execution provider's options, with every value as a string."""
        options = self.runtime.provider_options if self.runtime else None
        return {name: str(value) for name, value in (options or {}).items()}

    def axes(self) -> dict[str, Any]:
        """Return the value of each main axis, by name."""
        return {name: getattr(self, name) for name in Axes.model_fields}

    def key_ignoring(self, *fields: str) -> str:
        """Return a key that is equal for the cells of a run that differ only in the given fields."""
        return self.model_dump_json(exclude=set(fields))


class Download(BaseSchema):
    """Something that must be downloaded before a cell can run."""

    name: str
    size_gb: float | None = None


class Cell(WithWarnings, CellRecord):
    """A planned cell: its request, and what the parent needs in order to start workers for it."""

    spec: Spec
    headline: Headline = Field(default_factory=Headline)
    module: str | None = None  # what its workers run, unless `spec.script`. A resumed run derives it again
    script_digest: str | None = None
    files: dict[str, str] = {}  # the user's model, code and data files, each with its digest at planning time
    named_files: list[str] = []  # model files that the user's code mentions, and may read or write
    imports: list[str] = Field(default_factory=list)  # modules that a fork template may import ahead of the rounds
    forkable: bool = True  # its workers may fork from a template
    gpu_locator: str | None = None  # the GPU's UUID or PCI address, for finding its sensors
    prepares: bool = True  # False saves starting a process, for a benchmark that has no prepare()
    skip: str | None = None  # why the cell cannot run
    data_notes: list[str] = []  # shown in the plan: the columns used, the rows found, and how labels map to classes
    downloads: list[Download] = Field(default_factory=list)
    round_estimate_s: float = 3.0
    prepare_estimate_s: float = 0.0
    has_estimate: bool = False  # the two estimates rest on enough to be shown
    has_run_before: bool = False  # on this machine, so the two estimates come from measurements
    is_lossy: bool | None = None  # only in older run files. Preparing a cell now finds this out
    reference: "Cell | None" = None  # the cell that its quality is measured against
