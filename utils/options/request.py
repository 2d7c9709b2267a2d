"""What the user asked for, by flags or in a config file, before it is expanded into cells."""

import os
import re
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from veribench.core.common.arguments import LARGEST_NUMBER
from veribench.core.common.files import user_path
from veribench.core.process.credentials import without_secrets
from veribench.core.schema import BatchAxis, Downloads, Input, Isolation, Mode, Rate, RuntimeOptions, Strict
from veribench.core.schema.axes import AXES, AXIS_FLAGS, Axis, Positive
from veribench.core.schema.quality import Columns, Role
from veribench.utils.options.script_args import split_words

from pydantic import AfterValidator, BeforeValidator, Field, create_model

Count = Annotated[int, Field(ge=0, le=LARGEST_NUMBER)]
Number = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Limit = Annotated[float, Field(allow_inf_nan=False)]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split(value: Any) -> Any:
    return re.split(r"[,;\s]+", value.strip()) if isinstance(value, str) else _listed(value)


def _words(value: Any) -> Any:
    return split_words(value, "script_args") if isinstance(value, str) else list(map(str, _listed(value)))


def _minutes(value: Any) -> Any:
    """Also [days-]hours:minutes:seconds, as Slurm writes it."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", str(value))):
        return value
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes + (seconds + 59) // 60


def _named_inputs(value: Any) -> Any:
    if isinstance(value, dict):
        return [{"name": name} | (each if isinstance(each, dict) else {"shape": each}) for name, each in value.items()]
    return value


def _limits(value: Any) -> Any:
    """Also as `METRIC=LIMIT` words."""
    if isinstance(value, dict):
        return value
    pairs = [word.partition("=") for text in _listed(value) for word in _split(str(text))]
    if not all(name and limit for name, _, limit in pairs):
        raise ValueError("should be METRIC=LIMIT, such as latency_p95_ms=20")
    return {name: limit for name, _, limit in pairs}


def _columns(value: Any) -> Any:
    """Also as `ROLE=NAME` words. A role without a name has no column."""
    if not isinstance(value, dict):
        words = [each for text in _listed(value) for each in re.split(r"[,\s]+(?=\w+=)", str(text).strip())]
        if not all("=" in word for word in words):
            raise ValueError("should be ROLE=NAME, such as text=review")
        if len(value := dict(word.split("=", 1) for word in words)) < len(set(words)):
            raise ValueError("names two columns for one role")
    if unknown := [role for role in value if role not in get_args(Role)]:
        raise ValueError(f"has the role {unknown[0]}, and should have only {', '.join(get_args(Role))}")
    return {role: "" if name is None else name for role, name in value.items()}


def _without_a_login(place: str) -> str:
    return without_secrets(place) if ("@" in place or "?" in place) and not os.path.isdir(user_path(place)) else place


def _entries(value: Any) -> Any:
    return [{"model": each} if isinstance(each, str) else each for each in _listed(value)]


def _says_what_to_run(entry: "Entry") -> "Entry":
    if not entry.model and not entry.script:
        raise ValueError("an entry needs a `model` or a `script`")
    return entry


# A config may give one value in place of a list, and `1, 4` for `[1, 4]` where no value holds a comma.
Texts = Annotated[list[str], BeforeValidator(_listed, list[str] | str)]
Names = Annotated[list[str], BeforeValidator(_split, list[str] | str)]


def _values_of(axis: Axis) -> Any:
    values = GenericAlias(list, axis.value)
    accepted = values | axis.value
    if axis.parse is not str:  # numbers, which `1, 4` gives as text
        accepted |= str
    return Annotated[values, BeforeValidator(_listed if axis.holds_commas else _split, accepted)]


if TYPE_CHECKING:  # the axes that the planner reads by name

    class _AxisValues(Strict):
        framework: list[str] = []
        use_case: list[str] = []
        mode: list[Mode] = []
        variant: list[str] = []
        precision: list[str] = []
        device: list[str] = []
        batch_size: list[int] = []
        kernels_from: list[str] = []
        concurrency: list[int] = []
        rate: list[float] = []

else:
    _AxisValues = create_model(
        "_AxisValues", __base__=Strict, **{name: (_values_of(AXES[name]), []) for name in AXIS_FLAGS if name != "model"}
    )


class Choices(_AxisValues):
    """The axes, and what else can differ from model to model. An empty axis takes the workload's defaults."""

    shape: Texts = []
    script_args: Annotated[list[str], BeforeValidator(_words, list[str] | str)] = []
    inputs: Annotated[list[Input], BeforeValidator(_named_inputs, list[Input] | dict[str, Input | str])] = []
    batch_axis: BatchAxis | None = None
    architecture: str | None = None
    data: str | None = None
    calibration: str | None = None
    columns: Annotated[Columns, BeforeValidator(_columns, Columns | list[str] | str)] = {}
    kwargs: dict[str, Any] = {}
    runtime_options: dict[str, RuntimeOptions] = {}
    rates: dict[str, Rate] = {}
    budget: Annotated[dict[str, Limit], BeforeValidator(_limits, dict[str, float] | list[str] | str)] = {}


class Entry(Choices):
    """One model, with axes of its own."""

    model: str = ""
    script: str | None = None  # a benchmark of the user's, which is then given `model`
    name: str | None = None  # its label in results
    when: Literal["gpu", "cpu"] | None = None  # only where cells run on a GPU, or only where they do not

    def is_named(self, name: str) -> bool:
        """Also by the path as the config wrote it, or as the working folder sees it."""
        path = self.model or self.script or ""
        as_written = os.path.isabs(path) and path.endswith(os.sep + os.path.normpath(name))
        return as_written or name in (self.name, path) or os.path.abspath(name) == os.path.normpath(path)


class Slurm(Strict):
    """Each combination of a partition and a constraint is one kind of hardware, and gets a run of its own."""

    partition: Names = []
    constraint: Names = []
    gpus: Count = 0
    time: Annotated[Positive, BeforeValidator(_minutes, Positive | str)] = 120  # minutes for each job
    parallelism: Positive = 4  # jobs at once, for each kind of hardware
    exclusive: bool = True
    retries: Count = 1
    cpus: Positive | None = None
    mem: str | None = None
    account: str | None = None
    qos: str | None = None


class Config(Choices):
    """A Veribench config file. Keys are named as the flags of benchmark.py are."""

    preset: str | None = None
    model: Texts = []
    models: Annotated[
        list[Annotated[Entry, AfterValidator(_says_what_to_run)]], BeforeValidator(_entries, list[Entry | str])
    ] = []
    script: Texts = []
    variants: dict[str, str] = {}  # a name for --variant, and its `file.py:Class` or `module:Class`

    rounds: Positive | None = None
    warmup: Count | None = None
    iterations: Positive | None = None
    min_time: Annotated[Number, Field(le=LARGEST_NUMBER)] | None = None
    timeout: Number | None = None
    prepare_timeout: Number | None = None
    parity_bound: Number | None = None
    max_samples: Positive | None = None
    max_quality_loss: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    reference: str | None = None
    export: str | None = None
    max_latency_ms: Number | None = None
    settle: bool | Number = False  # seconds
    power: bool = False
    profile: bool = False
    skip_vram_check: bool = False
    pull: bool = False
    llama_server: str | None = None
    comfyui: Annotated[str, AfterValidator(_without_a_login)] | None = None
    server: Annotated[str, AfterValidator(without_secrets)] | None = None
    find_capacity: bool = False
    max_error_percent: Annotated[float, Field(ge=0, le=100)] | None = None
    request_timeout: Annotated[Number, Field(le=LARGEST_NUMBER)] | None = None
    no_known_answers: bool = False
    executor: Literal["local", "slurm"] = "local"
    slurm: Slurm | None = None
    isolation: Isolation = "auto"
    python: str | None = None
    downloads: Downloads = "all"
    machine_name: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    tag: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None


class Request(Config):
    trust_code: bool = False  # never from a file
    trusted_files: list[str] = []  # those that the API has made of the caller's own objects

    def resolved(self) -> dict[str, Any]:
        """As a config that asks for the same again."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"trust_code", "trusted_files"})
