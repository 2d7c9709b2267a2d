"""What the user asked for, by flags or in a config file, before it is expanded into cells.

The fields for the axes and for the options of a cell are generated from core/schema/axes.py and core/schema/options.py.
Every other setting is one field here, and a `Flag` in its annotation puts it on the command line.
"""

import os
import re
from collections.abc import Collection
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from veribench.core.common.arguments import non_negative_int, positive_int, positive_number
from veribench.core.common.files import user_path
from veribench.core.process.credentials import without_secrets
from veribench.core.schema import BatchAxis, Input, Mode, Rate, RuntimeOptions, StrictSchema
from veribench.core.schema.axes import AXES, AXIS_FLAGS, Axis, PositiveInt
from veribench.core.schema.options import OPTIONS, CellOptions, Count, Downloads, Flag, PositiveNumber
from veribench.core.schema.quality import Columns, Role
from veribench.core.schema.tuning import DEFAULT_TUNE_SECONDS
from veribench.utils.options.script_args import split_words

from pydantic import AfterValidator, BeforeValidator, Field, create_model

Limit = Annotated[float, Field(allow_inf_nan=False)]
Label = Annotated[str, Field(coerce_numbers_to_str=True)]
LIST_ARGUMENT = {"nargs": "+", "action": "extend"}  # for argparse


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_list(value: Any) -> Any:
    """Split text such as `1, 4` into a list. Any other single value becomes a list of one."""
    return re.split(r"[,;\s]+", value.strip()) if isinstance(value, str) else _as_list(value)


def _as_words(value: Any) -> Any:
    return split_words(value, "script_args") if isinstance(value, str) else list(map(str, _as_list(value)))


def _as_minutes(value: Any) -> Any:
    """Convert Slurm's [days-]hours:minutes:seconds to minutes, rounding up. Any other value passes through."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", str(value))):
        return value
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes + (seconds + 59) // 60


def _inputs_as_list(value: Any) -> Any:
    """Convert a mapping from input names to shapes or settings into a list of inputs."""
    if not isinstance(value, dict):
        return value
    return [{"name": name} | (given if isinstance(given, dict) else {"shape": given}) for name, given in value.items()]


def _parse_batch_axis(text: str) -> int | str:
    return "none" if text.lower() == "none" else non_negative_int(text)


def _parse_budget(value: Any) -> Any:
    """Convert `METRIC=LIMIT` words to a mapping. A mapping passes through."""
    if isinstance(value, dict):
        return value
    pairs = [word.partition("=") for text in _as_list(value) for word in _split_list(str(text))]
    if not all(name and limit for name, _, limit in pairs):
        raise ValueError("should be METRIC=LIMIT, such as latency_p95_ms=20")
    return {name: limit for name, _, limit in pairs}


def _parse_columns(value: Any) -> Any:
    """Return a mapping from roles to column names, given a mapping or `ROLE=NAME` words.

    An empty name means that no column has that role.
    """
    if not isinstance(value, dict):
        words = [word for text in _as_list(value) for word in re.split(r"[,\s]+(?=\w+=)", str(text).strip())]
        if not all("=" in word for word in words):
            raise ValueError("should be ROLE=NAME, such as text=review")
        value = dict(word.split("=", 1) for word in words)
        if len(value) < len(set(words)):
            raise ValueError("names two columns for one role")
    if unknown := [role for role in value if role not in get_args(Role)]:
        raise ValueError(f"has the role {unknown[0]}, and should have only {', '.join(get_args(Role))}")
    return {role: "" if name is None else name for role, name in value.items()}


def _without_login(location: str) -> str:
    """Remove the credentials from a URL. A folder is left as it is, even if its name contains @ or ?."""
    may_have_secrets = "@" in location or "?" in location
    return without_secrets(location) if may_have_secrets and not os.path.isdir(user_path(location)) else location


def _as_entries(value: Any) -> Any:
    return [{"model": entry} if isinstance(entry, str) else entry for entry in _as_list(value)]


def _require_model_or_script(entry: "Entry") -> "Entry":
    if not entry.model and not entry.script:
        raise ValueError("an entry needs a `model` or a `script`")
    return entry


# A config may give one value in place of a list, and `1, 4` for `[1, 4]` where no value holds a comma.
Texts = Annotated[list[str], BeforeValidator(_as_list, list[str] | str)]
Names = Annotated[list[str], BeforeValidator(_split_list, list[str] | str)]


def _axis_type(axis: Axis) -> Any:
    """Return the type of an axis in a config: a list of values, which may also be written as one value."""
    values = GenericAlias(list, axis.config_type)
    accepted = values | axis.config_type
    if axis.parse is not str:  # Several numbers, as in `1, 4`, arrive as text.
        accepted |= str
    return Annotated[values, BeforeValidator(_as_list if axis.may_contain_commas else _split_list, accepted)]


def _option_field(name: str) -> tuple[Any, Any]:
    """Return the type and the default, in a config, of the option that sets the spec's field `name`.

    A number or text that is not given is None, so that planning can tell it from one that equals the spec's default.
    """
    option = OPTIONS[name]
    if option.is_switch:
        return Annotated[bool, option], False
    default = CellOptions.model_fields[name].default
    if get_origin(option.config_type) is Literal and default is not None:
        return Annotated[option.config_type, option], default
    return Annotated[option.config_type | None, option], None


if TYPE_CHECKING:  # The type checker cannot see generated fields, so this lists those that code reads by name.

    class _AxisValues(StrictSchema):
        framework: list[str] = []
        use_case: list[str] = []
        mode: list[Mode] = []
        variant: list[str] = []
        precision: list[str] = []
        device: list[str] = []
        batch_size: list[int] = []
        threads: list[int] = []
        provider: list[str] = []
        kernels_from: list[str] = []
        concurrency: list[int] = []
        rate: list[float] = []
        batching: list[str] = []

else:
    _AxisValues = create_model(
        "_AxisValues",
        __base__=StrictSchema,
        **{name: (_axis_type(AXES[name]), []) for name in AXIS_FLAGS if name != "model"},
    )


class Choices(_AxisValues):
    """The axes and the other settings that can differ from model to model.

    An axis without values takes the workload's defaults.
    """

    shape: Annotated[
        Texts,
        Flag(
            "--shape",
            "SHAPE",
            "the inputs of your own model: [NAME=]B,3,224,224[:TYPE]",
            section="model",
            argparse_settings=LIST_ARGUMENT,
        ),
    ] = []
    script_args: Annotated[
        list[str],
        BeforeValidator(_as_words, list[str] | str),
        Flag(
            "--script-args",
            '"..."',
            "flags for the workload or script",
            section="model",
            argparse_settings={"action": "append"},
        ),
    ] = []
    inputs: Annotated[list[Input], BeforeValidator(_inputs_as_list, list[Input] | dict[str, Input | str])] = []
    batch_axis: Annotated[
        BatchAxis | None,
        Flag("--batch-axis", "N|none", "which axis of the inputs is the batch", _parse_batch_axis, section="model"),
    ] = None
    architecture: Annotated[
        str | None,
        Flag(
            "--architecture",
            "NAME",
            "for a file of weights: a torchvision or timm name, or module:callable",
            section="model",
        ),
    ] = None
    data: Annotated[
        str | None,
        Flag(
            "--data",
            "PATH",
            "a folder of images, audio or Parquet shards; a .txt, a table or an .npz",
            section="quality",
        ),
    ] = None
    calibration: Annotated[
        str | None,
        Flag(
            "--calibration",
            "PATH",
            "data for static int8 (default: a part of --data that is not scored)",
            section="quality",
        ),
    ] = None
    columns: Annotated[
        Columns,
        BeforeValidator(_parse_columns, Columns | list[str] | str),
        Flag(
            "--columns",
            "ROLE=NAME",
            "a table's columns for text, text_pair, file, label and transcript",
            section="quality",
            argparse_settings=LIST_ARGUMENT,
        ),
    ] = {}
    kwargs: dict[str, Any] = {}
    runtime_options: dict[str, RuntimeOptions] = {}
    rates: dict[str, Rate] = {}
    budget: Annotated[
        dict[str, Limit],
        BeforeValidator(_parse_budget, dict[str, float] | list[str] | str),
        Flag("--budget", "METRIC=LIMIT", "a cell that misses a limit is a FAIL", argparse_settings=LIST_ARGUMENT),
    ] = {}


class Entry(Choices):
    """One model, with its own axes and settings."""

    model: str = ""
    script: str | None = None  # the user's benchmark script, which receives `model`
    name: str | None = None  # its label in results
    when: Literal["gpu", "cpu"] | None = None  # measure it only if cells run on a GPU, or only if they do not

    def is_named(self, name: str) -> bool:
        """Return whether `name` refers to this entry.

        It may be the entry's label, its model, its path as the config wrote it, or its path from the working folder.
        """
        path = self.model or self.script or ""
        is_end_of_path = os.path.isabs(path) and path.endswith(os.sep + os.path.normpath(name))
        return is_end_of_path or name in (self.name, path) or os.path.abspath(name) == os.path.normpath(path)


class Slurm(StrictSchema):
    """The settings of Slurm jobs. Each combination of a partition and a constraint gets its own run."""

    partition: Names = []
    constraint: Names = []
    gpus: Count = 0
    time: Annotated[PositiveInt, BeforeValidator(_as_minutes, PositiveInt | str)] = 120  # minutes for each job
    parallelism: PositiveInt = 4  # jobs at once, for each kind of hardware
    exclusive: bool = True
    retries: Count = 1
    cpus: PositiveInt | None = None
    mem: str | None = None
    account: str | None = None
    qos: str | None = None


class _Selection(Choices):
    """The settings that choose what to measure."""

    preset: Annotated[str | None, Flag("--preset", "NAME", "quick, default or full", section="selection")] = None
    model: Texts = []
    models: Annotated[
        list[Annotated[Entry, AfterValidator(_require_model_or_script)]],
        BeforeValidator(_as_entries, list[Entry | str]),
    ] = []
    script: Annotated[
        Texts,
        Flag("--script", "FILE.py", "your own benchmark script", section="selection", argparse_settings=LIST_ARGUMENT),
    ] = []
    variants: dict[str, str] = {}  # from a name for --variant to its `file.py:Class` or `module:Class`


if TYPE_CHECKING:  # As for the axes, this lists only the generated fields that code reads by name.

    class _OptionValues(_Selection):
        rounds: int | None = None
        iterations: int | None = None
        min_time: float | None = None
        timeout: float | None = None
        parity_bound: float | None = None
        max_quality_loss: float | None = None
        power: bool = False
        python: str | None = None
        downloads: Downloads = "all"
        find_capacity: bool = False

else:
    # A config file may come from anyone, so only `Request` has trust_code.
    _OptionValues = create_model(
        "_OptionValues",
        __base__=_Selection,
        **{option.key: _option_field(name) for name, option in OPTIONS.items() if name != "trust_code"},
    )


class Config(_OptionValues):
    """A Veribench config file. Keys are named as the flags of benchmark.py are."""

    max_samples: Annotated[
        PositiveInt | None,
        Flag(
            "--max-samples", "N", "score a seeded sample of this size (default 2000)", positive_int, section="quality"
        ),
    ] = None
    reference: Annotated[
        str | None,
        Flag("--reference", "MODEL", "rank the other models against this one, in speed and quality", section="quality"),
    ] = None
    export: Annotated[
        str | None,
        Flag("--export", "DIR", "export the winner to this folder; also with --report", section="quality"),
    ] = None
    settle: Annotated[
        bool | PositiveNumber,
        Flag(
            "--settle",
            "SECONDS",
            "decide a lead that is too close to call, in live pairs",
            positive_number,
            argparse_settings={"nargs": "?", "const": True},
        ),
    ] = False
    tune: Annotated[
        bool | PositiveNumber,
        Flag(
            "--tune",
            "SECONDS",
            f"search for the fastest way to run the model that keeps its quality (default {DEFAULT_TUNE_SECONDS} s)",
            positive_number,
            argparse_settings={"nargs": "?", "const": True},
        ),
    ] = False
    skip_vram_check: Annotated[
        bool, Flag("--skip-vram-check", None, "try cells that seem too large for the memory or the disk")
    ] = False
    executor: Annotated[Literal["local", "slurm"], Flag("--executor", "WHERE", "local (the default) or slurm")] = (
        "local"
    )
    slurm: Annotated[
        Slurm | None, Flag("--slurm", "KEY=VALUE", ", ".join(Slurm.model_fields), argparse_settings=LIST_ARGUMENT)
    ] = None
    server: Annotated[
        Annotated[str, AfterValidator(without_secrets)] | None,
        Flag(
            "--server",
            "URL",
            "load-test an OpenAI-compatible server; its key goes in VERIBENCH_API_KEY",
            section="servers",
        ),
    ] = None
    llama_server: Annotated[
        str | None,
        Flag(
            "--llama-server",
            "PATH",
            "llama.cpp's server program (default: VERIBENCH_LLAMA_SERVER, or llama-server on PATH)",
            section="servers",
        ),
    ] = None
    comfyui: Annotated[
        Annotated[str, AfterValidator(_without_login)] | None,
        Flag(
            "--comfyui",
            "URL|DIR",
            "a ComfyUI server, or a checkout to start (default: VERIBENCH_COMFYUI, or port 8188)",
            section="servers",
        ),
    ] = None
    tag: Annotated[Label | None, Flag("--tag", "TAG", "a name by which to find the run again", section="output")] = None
    machine_name: Annotated[
        Label | None,
        Flag("--machine-name", "NAME", "what to call this machine; also VERIBENCH_MACHINE_NAME", section="output"),
    ] = None
    max_latency_ms: Annotated[
        PositiveNumber | None,
        Flag(
            "--max-latency-ms",
            "MS",
            "choose the best cell among those whose median latency is within this",
            positive_number,
            section="output",
        ),
    ] = None


class Request(Config):
    """Everything that the user asked for: the config, with the flags and the settings that no file may give."""

    trust_code: Annotated[bool, OPTIONS["trust_code"]] = False
    trusted_files: list[str] = []  # the files that the API wrote from the caller's in-memory objects

    def resolved(self) -> dict[str, Any]:
        """Return a config that asks for the same run again. It grants no trust."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"trust_code", "trusted_files"})

    def spec_options(self, supported: Collection[str] = ()) -> dict[str, Any]:
        """Return the options that the user set, as fields of a `Spec`.

        An option that does not apply to all cells is included only if its key is in `supported`.
        """
        return {
            name: getattr(self, option.key)
            for name, option in OPTIONS.items()
            if option.scope == "all" or option.key in supported
            if getattr(self, option.key) != Request.model_fields[option.key].default
        }
